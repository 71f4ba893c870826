// Copies published blocks to disk, on a thread of its own.
//
// It holds no reference to a block, so a slow disk costs no memory: a block that is evicted before
// its turn is simply not written. Any thread may make any call, and only `flush` waits.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "cache/disk/catalog.h"
#include "memory/index_list.h"

namespace ebbtide::disk {

class Writer {
 public:
  Writer(std::shared_ptr<Catalog> catalog, std::vector<Group> groups);

  // The thread's work. It returns after `stop`.
  void run();
  void stop();

  // Nothing is written before this.
  void open(uint64_t seed);
  // A block that is on disk already counts as just used.
  void save(int32_t group, int32_t block, const Hash& hash, int32_t base);
  // Once these return, the memory of the block, or of any, is not read again.
  void forget(int32_t group, int32_t block);
  void forget_all();
  void clear();
  // Returns whether all is written, and gives up early if writes fail.
  bool flush(std::chrono::nanoseconds patience);
  void add_to(Stats& stats);

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Job {
    Hash hash;
    int32_t base;
  };
  struct Queue {
    IndexList blocks;
    std::vector<Job> jobs;    // by block
    int32_t current = kNone;  // the block that is being copied
  };
  // Records on their way through the buffer.
  struct Batch {
    const File& file;
    int64_t offset;  // of the buffer's start in the segment
    int64_t filled = 0;
  };

  void rouse();
  bool has_queued() const;
  void work();
  void write_some(int32_t group);
  bool has_job(int32_t group);
  std::optional<Job> take_job(int32_t group);
  // Returns false if the block was forgotten meanwhile.
  bool add_record(int32_t group, const Job& job, Batch& batch);
  void send(Batch& batch);

  const std::shared_ptr<Catalog> catalog_;
  const std::vector<Group> groups_;
  const std::unique_ptr<Buffer> buffer_ = std::make_unique<Buffer>();

  std::mutex mutex_;  // guards the rest. It is taken before the catalog's, and never held for I/O.
  std::condition_variable roused_, rested_;
  std::vector<Queue> queues_;
  std::optional<uint64_t> seed_;
  bool must_tend_ = false;
  bool is_busy_ = false;
  bool has_failed_ = false;  // and is pausing
  bool is_stopping_ = false;
  Stats stats_;
};

}  // namespace ebbtide::disk
