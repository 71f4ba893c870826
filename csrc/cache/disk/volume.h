// Where segments are kept: in a folder, or in one file that has no name.
//
// Any thread may make any call. What fails throws std::system_error. Nothing that is read or
// written stays in the page cache, which a container would count as its memory.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace ebbtide::disk {

// Nanoseconds on the clock of file times.
using FileTime = int64_t;
FileTime file_time_now();

// An open segment. Addresses, offsets and sizes are multiples of a sector.
class File {
 public:
  // Takes the descriptor over. The segment begins at `start`.
  File(int descriptor, int64_t start);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  void read(void* bytes, int64_t size, int64_t offset) const;
  void write(const void* bytes, int64_t size, int64_t offset) const;

 private:
  const int descriptor_;
  const int64_t start_;
  bool is_direct_;
};

struct Listed {
  std::string name;
  int64_t bytes;
  FileTime used;
};

class Volume {
 public:
  // Other models and other processes may use the folder too.
  static std::unique_ptr<Volume> in_folder(std::string path);
  // Keeps a copy of the descriptor. No segment has more than `most_bytes`.
  static std::unique_ptr<Volume> in_file(int descriptor, int64_t most_bytes);
  // The segments of one seed have names that begin alike.
  static std::string prefix_for(uint64_t seed);
  static std::string new_name(uint64_t seed);

  virtual ~Volume() = default;

  virtual bool outlives_process() const = 0;
  virtual int64_t free_bytes() = 0;
  virtual std::vector<Listed> list() = 0;
  // It counts as `bytes` long from the start.
  virtual void create(const std::string& name, int64_t bytes) = 0;
  // Null if the segment is gone.
  virtual std::unique_ptr<File> open(const std::string& name) = 0;
  // These do nothing if the segment is gone.
  virtual void touch(const std::string& name, FileTime used) = 0;
  virtual void shrink(const std::string& name, int64_t bytes) = 0;
  virtual void remove(const std::string& name) = 0;
  // Gives back what does not outlive the process. After this, segments may only be opened.
  virtual void release() {}
};

}  // namespace ebbtide::disk
