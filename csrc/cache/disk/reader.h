// Fills blocks from disk, on a thread of its own. Any thread may make any call, and none waits for
// the disk. Reads take turns, so that a short one passes a long one.
#pragma once

#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "cache/disk/catalog.h"
#include "memory/ledger.h"

namespace ebbtide::disk {

struct Wanted {
  int32_t group, block;
  Hash hash;
};

struct Progress {
  bool is_done = true;
  int32_t num_good = 0;   // how many of the first blocks are filled, and as they were written
  int64_t last_base = 0;  // of those
};

class Reader {
 public:
  Reader(std::shared_ptr<Catalog> catalog, std::vector<Group> groups);

  // The thread's work. It returns after `stop`.
  void run();
  void stop();

  void begin(int64_t number, std::vector<Wanted> blocks);
  Progress progress(int64_t number);
  // Once this returns, none of the blocks is written to. Gives the base of each good one.
  std::vector<int64_t> end(int64_t number);
  void add_to(Stats& stats);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Read {
    std::vector<Wanted> blocks;
    size_t next = 0;
    std::vector<int64_t> bases;  // of the good blocks before the first bad one
    // Held while a piece is copied, which may have to fault a page in.
    std::mutex copying;
    bool has_ended = false;
  };
  // Records that follow one another in a segment, and the part of them that is in the buffer.
  struct Run {
    std::unique_ptr<File> file;
    int64_t offset, end;  // of the next piece, and of the last record's end
    int64_t buffered = 0, buffered_end = 0;
  };

  // Returns the base of each block that it has dealt with, or none for a bad one.
  std::vector<std::optional<int64_t>> read_some(Read& read);
  size_t count_adjacent(const Read& read, const Place& first);
  // Returns none if the read has ended, and throws std::system_error if the record is bad.
  std::optional<int64_t> read_record(Read& read, const Wanted& wanted, Run& run);
  void give_up_segment(const std::string& name, bool is_failure);

  const std::shared_ptr<Catalog> catalog_;
  const std::vector<Group> groups_;
  const std::unique_ptr<Buffer> buffer_ = std::make_unique<Buffer>();

  std::mutex mutex_;  // guards the rest, and each read's `next` and `bases`
  std::condition_variable roused_;
  std::map<int64_t, std::shared_ptr<Read>> reads_;
  std::deque<std::shared_ptr<Read>> turns_;
  Nanoseconds busy_since_ = kNever;
  bool is_stopping_ = false;
  Stats stats_;
};

}  // namespace ebbtide::disk
