#include "cache/disk/store.h"

#include <bit>
#include <cstring>
#include <utility>

namespace ebbtide::disk {
namespace {

constexpr std::chrono::seconds kPatienceAtClose{1};

}  // namespace

template <typename Worker>
Store::Thread Store::start(std::shared_ptr<Worker> worker) {
  std::packaged_task<void()> task([worker] { worker->run(); });
  std::future<void> ended = task.get_future();
  return {std::thread(std::move(task)), std::move(ended)};
}

Store::Store(std::unique_ptr<Volume> volume, Capacity capacity, std::vector<Group> groups,
             int32_t rank)
    : capacity_(capacity),
      rank_(rank),
      catalog_(std::make_shared<Catalog>(std::move(volume), capacity)),
      writer_(std::make_shared<Writer>(catalog_, groups)),
      reader_(std::make_shared<Reader>(catalog_, groups)) {
  try {
    threads_[0] = start(writer_);
    threads_[1] = start(reader_);
  } catch (...) {
    close();
    throw;
  }
}

Store::~Store() { close(); }

void Store::close() {
  const std::lock_guard lock(closing_);
  writer_->stop();
  reader_->stop();
  for (auto& [thread, ended] : threads_) {
    if (!thread.joinable()) continue;
    const bool has_ended = ended.wait_for(kPatienceAtClose) == std::future_status::ready;
    has_ended ? thread.join() : thread.detach();
  }
}

int64_t Store::memory_bytes(const Capacity& capacity) {
  return 2 * sizeof(Buffer) + SegmentIndex::most_bytes(capacity.most_records);
}

void Store::open(const Key& key) {
  note({.call = Call::open, .hash = std::bit_cast<Hash>(key)});
  writer_->open(xxh64(key.data(), key.size(), rank_));
}

void Store::save(int32_t group, int32_t block, const Hash& hash, int32_t base) {
  note({.call = Call::save, .group = group, .block = block, .base = base, .hash = hash});
  const bool can_fit = capacity_.segment_bytes(group, 1) <= capacity_.most_bytes;
  if (can_fit) writer_->save(group, block, hash, base);
}

void Store::forget(int32_t group, int32_t block) {
  note({.call = Call::forget, .group = group, .block = block});
  writer_->forget(group, block);
}

void Store::forget_all() {
  note({.call = Call::forget_all});
  writer_->forget_all();
}

void Store::clear() {
  note({.call = Call::clear});
  writer_->clear();
}

int64_t Store::begin_read(std::vector<Wanted> blocks) {
  for (const auto& [group, block, hash] : blocks) {
    note({.call = Call::want, .group = group, .block = block, .hash = hash});
  }
  const int64_t number = num_reads_++;
  note({.call = Call::begin_read, .number = number});
  begin_read(number, std::move(blocks));
  return number;
}

void Store::begin_read(int64_t number, std::vector<Wanted> blocks) {
  for (const Wanted& each : blocks) catalog_->touch(each.group, each.hash);
  reader_->begin(number, std::move(blocks));
}

std::vector<int64_t> Store::end_read(int64_t number) {
  note({.call = Call::end_read, .number = number});
  return reader_->end(number);
}

Stats Store::stats() {
  Stats stats;
  stats.stored_bytes = catalog_->stored_bytes();
  writer_->add_to(stats);
  reader_->add_to(stats);
  return stats;
}

// Other ranks

void Store::note(const Entry& entry) {
  const std::lock_guard lock(journal_mutex_);
  if (journal_) journal_->append(reinterpret_cast<const char*>(&entry), sizeof entry);
}

std::string Store::take_journal() {
  const std::lock_guard lock(journal_mutex_);
  return std::exchange(journal_, "").value_or("");
}

void Store::replay(std::string_view journal) {
  std::vector<Wanted> wanted;
  for (Entry entry; journal.size() >= sizeof entry; journal.remove_prefix(sizeof entry)) {
    std::memcpy(&entry, journal.data(), sizeof entry);
    switch (entry.call) {
      case Call::open:
        open(std::bit_cast<Key>(entry.hash));
        break;
      case Call::save:
        save(entry.group, entry.block, entry.hash, entry.base);
        break;
      case Call::forget:
        forget(entry.group, entry.block);
        break;
      case Call::forget_all:
        forget_all();
        break;
      case Call::clear:
        clear();
        break;
      case Call::want:
        wanted.push_back({entry.group, entry.block, entry.hash});
        break;
      case Call::begin_read:
        replayed_reads_[entry.number] = std::exchange(wanted, {});
        break;
      case Call::end_read:
        replayed_reads_.erase(entry.number);
        end_read(entry.number);
        break;
    }
  }
}

void Store::begin_replayed_reads(int64_t end) {
  while (!replayed_reads_.empty() && replayed_reads_.begin()->first < end) {
    auto read = replayed_reads_.extract(replayed_reads_.begin());
    begin_read(read.key(), std::move(read.mapped()));
  }
}

}  // namespace ebbtide::disk
