// What one model has on a volume, and which segments give way when it is full.
//
// The least recently used segment goes first, whatever model or process wrote it. That needs no
// lock between processes: a reader that finds a segment gone has a miss.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <span>

#include "cache/disk/format.h"
#include "cache/disk/segment_index.h"
#include "cache/disk/volume.h"

namespace ebbtide::disk {

// What follows from the most bytes that may be kept, and the sizes of the groups' blocks.
struct Capacity {
  Capacity(int64_t most_bytes, std::span<const int64_t> block_bytes);

  int64_t segment_bytes(int32_t group, int64_t num_records) const {
    return kSectorBytes + num_records * record_bytes[group];
  }
  int64_t largest_segment_bytes() const;

  int64_t most_bytes;
  int64_t most_records;
  std::vector<int64_t> record_bytes;     // by group, as is the next
  std::vector<int32_t> segment_records;  // in a full segment
};

struct Place {
  std::string segment;
  int64_t offset = 0;
};

struct Stats {
  int64_t stored_bytes = 0;
  int64_t written_bytes = 0;
  int64_t read_bytes = 0;
  int64_t read_nanoseconds = 0;
  int64_t write_failures = 0;
  int64_t read_failures = 0;
  std::string problem;  // of the last write that failed
};

class Catalog {
 public:
  Catalog(std::unique_ptr<Volume> volume, Capacity capacity);

  // For any thread. These never wait for the disk.

  // Until `open` has returned, nothing is found.
  bool is_open() const { return is_open_; }
  uint64_t seed_of(int32_t group) const { return seed_ + group; }
  bool contains(int32_t group, const Hash& hash);
  std::optional<Place> find(int32_t group, const Hash& hash);
  // Counts the block as just used. Returns whether it is there.
  bool touch(int32_t group, const Hash& hash);
  // Nothing is found any more, and the next `tend` empties the volume.
  void clear();
  int64_t stored_bytes();

  // For the reader's thread and the writer's.

  Volume& volume() { return *volume_; }
  void discard(const std::string& name);

  // For the writer's thread.

  void open(uint64_t seed);
  // Brings the volume up to date with `touch` and `clear`.
  void tend();
  // Where the group's next records go, and how many fit there.
  std::pair<Place, int32_t> make_room(int32_t group);
  // Says that they are written.
  void append(const Place& place, const File& file, std::span<const uint64_t> tags);
  // The group's next records begin a new segment, and the last one takes only what it has.
  void seal(int32_t group);

 private:
  // Returns the volume's segments, the least recently used first.
  std::vector<Listed> scan();
  void adopt(const Listed& listed);
  void evict_for(int64_t bytes, int32_t num_records);
  void mark_used(Segment& segment);

  const std::unique_ptr<Volume> volume_;
  const Capacity capacity_;
  std::atomic<bool> is_open_ = false;
  uint64_t seed_ = 0;
  std::vector<std::string> growing_;  // by group: the segment that is being written, if any

  std::mutex mutex_;  // guards the rest, and is never held during a call to the volume
  SegmentIndex index_;
  FileTime last_used_ = 0;
  bool must_empty_ = false;
};

}  // namespace ebbtide::disk
