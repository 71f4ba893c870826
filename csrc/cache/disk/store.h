// One rank's part of a model's prefix cache on disk (docs/internals/kv-cache.md).
//
// Any thread may make any call, and only `flush` and `close` wait for the disk. Other ranks do
// what rank 0 does, by replaying its journal before their memory changes.
#pragma once

#include <future>
#include <thread>

#include "cache/disk/reader.h"
#include "cache/disk/writer.h"

namespace ebbtide::disk {

class Store {
 public:
  Store(std::unique_ptr<Volume> volume, Capacity capacity, std::vector<Group> groups, int32_t rank);
  ~Store();

  // Its buffers and its index, at their worst.
  static int64_t memory_bytes(const Capacity& capacity);

  // Call it once. Blocks that were saved before wait for it.
  void open(const Key& key);
  bool is_open() const { return catalog_->is_open(); }
  int32_t num_groups() const { return static_cast<int32_t>(capacity_.record_bytes.size()); }
  int64_t record_bytes(int32_t group) const { return capacity_.record_bytes[group]; }
  bool contains(int32_t group, const Hash& hash) const { return catalog_->contains(group, hash); }

  // The block must stay as it is until it is forgotten. See `Writer` for these.
  void save(int32_t group, int32_t block, const Hash& hash, int32_t base = 0);
  void forget(int32_t group, int32_t block);
  void forget_all();
  void clear();
  bool flush(std::chrono::nanoseconds patience) { return writer_->flush(patience); }

  // Returns the read's number. See `Reader` for these.
  int64_t begin_read(std::vector<Wanted> blocks);
  Progress progress(int64_t number) { return reader_->progress(number); }
  std::vector<int64_t> end_read(int64_t number);

  Stats stats();
  // No block's memory is touched after this. Safe to repeat.
  void close();

  // The calls since the last of these. Nothing is noted before the first.
  std::string take_journal();
  // Its reads wait for the next call. Their pages may have yet to be backed, which wipes them.
  void replay(std::string_view journal);
  void begin_replayed_reads(int64_t end);  // those with lower numbers
  int64_t num_reads() const { return num_reads_; }

 private:
  enum class Call : int32_t { open, save, forget, forget_all, clear, want, begin_read, end_read };
  struct Entry {
    Call call;
    int32_t group = 0, block = 0, base = 0;
    int64_t number = 0;
    Hash hash = {};  // or the key
  };
  // One that is stuck on a disk is left behind. It keeps alive all that it uses.
  struct Thread {
    std::thread thread;
    std::future<void> ended;
  };

  template <typename Worker>
  static Thread start(std::shared_ptr<Worker> worker);
  void note(const Entry& entry);
  void begin_read(int64_t number, std::vector<Wanted> blocks);

  const Capacity capacity_;
  const int32_t rank_;
  const std::shared_ptr<Catalog> catalog_;
  const std::shared_ptr<Writer> writer_;
  const std::shared_ptr<Reader> reader_;
  std::mutex closing_;  // guards the next
  std::array<Thread, 2> threads_;
  std::atomic<int64_t> num_reads_ = 0;
  std::map<int64_t, std::vector<Wanted>> replayed_reads_;  // by number

  std::mutex journal_mutex_;
  std::optional<std::string> journal_;
};

}  // namespace ebbtide::disk
