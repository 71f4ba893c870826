#include "cache/disk/reader.h"

#include <cstring>
#include <system_error>
#include <utility>

namespace ebbtide::disk {

Reader::Reader(std::shared_ptr<Catalog> catalog, std::vector<Group> groups)
    : catalog_(std::move(catalog)), groups_(std::move(groups)) {}

// Calls from other threads

void Reader::stop() {
  Lock lock(mutex_);
  is_stopping_ = true;
  roused_.notify_one();
  while (!reads_.empty()) {
    const int64_t number = reads_.begin()->first;
    lock.unlock();
    end(number);
    lock.lock();
  }
}

void Reader::begin(int64_t number, std::vector<Wanted> blocks) {
  const Lock lock(mutex_);
  if (is_stopping_ || blocks.empty()) return;
  const auto read = reads_[number] = std::make_shared<Read>();
  read->blocks = std::move(blocks);
  turns_.push_back(read);
  roused_.notify_one();
}

Progress Reader::progress(int64_t number) {
  const Lock lock(mutex_);
  if (!reads_.contains(number)) return {};
  const Read& read = *reads_[number];
  return {read.next == read.blocks.size(), static_cast<int32_t>(read.bases.size()),
          read.bases.empty() ? 0 : read.bases.back()};
}

std::vector<int64_t> Reader::end(int64_t number) {
  const Lock lock(mutex_);
  const auto removed = reads_.extract(number);
  if (!removed) return {};
  Read& read = *removed.mapped();
  std::erase(turns_, removed.mapped());
  const Lock copying(read.copying);
  read.has_ended = true;
  return read.bases;
}

void Reader::add_to(Stats& stats) {
  const Lock lock(mutex_);
  stats.read_bytes = stats_.read_bytes;
  stats.read_failures = stats_.read_failures;
  // A disk that does not answer at all must count as slow too.
  stats.read_nanoseconds =
      stats_.read_nanoseconds + (busy_since_ == kNever ? 0 : monotonic_now() - busy_since_);
}

// The thread

void Reader::run() {
  Lock lock(mutex_);
  while (true) {
    roused_.wait(lock, [&] { return is_stopping_ || !turns_.empty(); });
    if (is_stopping_) return;
    const std::shared_ptr<Read> read = turns_.front();
    turns_.pop_front();
    busy_since_ = monotonic_now();
    lock.unlock();
    const std::vector<std::optional<int64_t>> bases = read_some(*read);
    lock.lock();
    stats_.read_nanoseconds += monotonic_now() - std::exchange(busy_since_, kNever);
    // It goes on after a bad block, so that one read finds all that must be written again.
    for (const std::optional<int64_t>& base : bases) {
      if (base && read->bases.size() == read->next) read->bases.push_back(*base);
      ++read->next;
    }
    if (!read->has_ended && read->next < read->blocks.size()) turns_.push_back(read);
  }
}

std::vector<std::optional<int64_t>> Reader::read_some(Read& read) {
  const Wanted& first = read.blocks[read.next];
  const std::optional<Place> place = catalog_->find(first.group, first.hash);
  if (!place) return {std::nullopt};
  const size_t count = count_adjacent(read, *place);
  std::vector<std::optional<int64_t>> bases;
  try {
    const int64_t end = place->offset + count * groups_[first.group].record_bytes();
    Run run = {catalog_->volume().open(place->segment), place->offset, end};
    if (!run.file) {
      give_up_segment(place->segment, false);
      return {std::nullopt};
    }
    while (bases.size() < count && (bases.empty() || bases.back())) {
      bases.push_back(read_record(read, read.blocks[read.next + bases.size()], run));
    }
  } catch (const std::system_error&) {
    bases.emplace_back();
    // In a file with no name, an evicted segment's place may hold another's records by now.
    give_up_segment(place->segment, catalog_->contains(first.group, first.hash));
  }
  return bases;
}

size_t Reader::count_adjacent(const Read& read, const Place& first) {
  const int32_t group = read.blocks[read.next].group;
  const int64_t record_bytes = groups_[group].record_bytes();
  const size_t most = std::min<size_t>(kBufferBytes / record_bytes, read.blocks.size() - read.next);
  size_t count = 1;
  for (; count < most && read.blocks[read.next + count].group == group; ++count) {
    const std::optional<Place> place = catalog_->find(group, read.blocks[read.next + count].hash);
    const int64_t offset = first.offset + count * record_bytes;
    if (!place || place->segment != first.segment || place->offset != offset) break;
  }
  return count;
}

std::optional<int64_t> Reader::read_record(Read& read, const Wanted& wanted, Run& run) {
  const Group& layout = groups_[wanted.group];
  layout.memory->settle();  // what the block held before may be on its way to swap
  uint64_t sum = catalog_->seed_of(wanted.group);
  Trailer trailer = {};
  for (int64_t start = 0; start < layout.record_bytes(); start += kPieceBytes) {
    const Piece piece = layout.piece_at(start);
    if (run.offset + piece.size > run.buffered_end) {
      run.buffered = run.offset;
      run.buffered_end = std::min(run.end, run.offset + kBufferBytes);
      run.file->read(buffer_->bytes, run.buffered_end - run.buffered, run.buffered);
      const Lock lock(mutex_);
      stats_.read_bytes += run.buffered_end - run.buffered;
    }
    const uint8_t* const bytes = buffer_->bytes + (run.offset - run.buffered);
    run.offset += piece.size;
    sum = piece.add_to(sum, bytes);
    if (piece.is_last) std::memcpy(&trailer, bytes + piece.size - sizeof trailer, sizeof trailer);
    const Lock copying(read.copying);
    if (read.has_ended) return std::nullopt;
    if (piece.block_bytes > 0)
      layout.memory->copy_in(wanted.block, start, piece.block_bytes, bytes);
  }
  if (trailer.checksum != sum || trailer.hash != wanted.hash) {
    throw std::system_error(EBADMSG, std::generic_category());
  }
  return trailer.base;
}

// One that is only gone was evicted, which is no failure.
void Reader::give_up_segment(const std::string& name, bool is_failure) {
  try {
    catalog_->discard(name);
  } catch (const std::system_error&) {
    // It has left the index, which is what matters.
  }
  const Lock lock(mutex_);
  stats_.read_failures += is_failure;
}

}  // namespace ebbtide::disk
