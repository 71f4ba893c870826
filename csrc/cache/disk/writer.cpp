#include "cache/disk/writer.h"

#include <cstring>
#include <system_error>

namespace ebbtide::disk {
namespace {

constexpr std::chrono::seconds kPauseAfterFailure{5};

}  // namespace

Writer::Writer(std::shared_ptr<Catalog> catalog, std::vector<Group> groups)
    : catalog_(std::move(catalog)), groups_(std::move(groups)), queues_(groups_.size()) {}

// Calls from other threads

void Writer::stop() {
  forget_all();
  const Lock lock(mutex_);
  is_stopping_ = true;
  rouse();
}

void Writer::open(uint64_t seed) {
  const Lock lock(mutex_);
  seed_ = seed;
  rouse();
}

void Writer::save(int32_t group, int32_t block, const Hash& hash, int32_t base) {
  const Lock lock(mutex_);
  if (is_stopping_) return;
  Queue& queue = queues_[group];
  if (!catalog_->touch(group, hash)) {
    if (block >= std::ssize(queue.jobs)) queue.jobs.resize(block + 1);
    queue.jobs[block] = {hash, base};
    queue.blocks.set(block, true);
  }
  rouse();
}

void Writer::forget(int32_t group, int32_t block) {
  const Lock lock(mutex_);
  Queue& queue = queues_[group];
  queue.blocks.set(block, false);
  if (queue.current == block) queue.current = kNone;
}

void Writer::forget_all() {
  const Lock lock(mutex_);
  for (Queue& queue : queues_) queue = {};
}

void Writer::clear() {
  forget_all();
  catalog_->clear();
  const Lock lock(mutex_);
  has_failed_ = false;  // there is about to be room
  rouse();
}

bool Writer::flush(std::chrono::nanoseconds patience) {
  Lock lock(mutex_);
  const auto is_done = [&] { return !is_busy_ && !must_tend_ && !has_queued(); };
  rested_.wait_for(lock, patience, [&] { return is_done() || has_failed_ || is_stopping_; });
  return is_done();
}

void Writer::add_to(Stats& stats) {
  const Lock lock(mutex_);
  stats.written_bytes = stats_.written_bytes;
  stats.write_failures = stats_.write_failures;
  stats.problem = stats_.problem;
}

void Writer::rouse() {
  must_tend_ = true;
  roused_.notify_one();
}

// The thread

bool Writer::has_queued() const {
  return std::ranges::any_of(queues_, [](const Queue& queue) { return !queue.blocks.empty(); });
}

void Writer::run() {
  Lock lock(mutex_);
  while (!is_stopping_) {
    roused_.wait(lock, [&] { return must_tend_ || (seed_ && has_queued()); });
    must_tend_ = false;
    is_busy_ = true;
    lock.unlock();
    std::optional<std::string> problem;
    try {
      work();
    } catch (const std::exception& error) {
      problem = error.what();
    }
    lock.lock();
    is_busy_ = false;
    if ((has_failed_ = problem.has_value())) {
      ++stats_.write_failures;
      stats_.problem = *problem;
    }
    rested_.notify_all();
    roused_.wait_for(lock, kPauseAfterFailure, [&] { return !has_failed_ || is_stopping_; });
    has_failed_ = false;
  }
  lock.unlock();
  try {
    catalog_->tend();
    for (int32_t group = 0; group < std::ssize(groups_); ++group) catalog_->seal(group);
  } catch (const std::exception&) {
    // An unsealed segment only counts as longer than it is.
  }
  catalog_->volume().release();  // a closed store may be referred to for long
}

void Writer::work() {
  Lock lock(mutex_);
  const std::optional<uint64_t> seed = seed_;
  lock.unlock();
  catalog_->tend();
  if (!seed) return;
  if (!catalog_->is_open()) catalog_->open(*seed);
  for (int32_t group = 0; group < std::ssize(groups_); ++group) {
    try {
      if (has_job(group)) write_some(group);
    } catch (const std::system_error&) {
      catalog_->seal(group);
      throw;
    }
  }
}

// Writes what one buffer holds, or one record that is larger.
void Writer::write_some(int32_t group) {
  const auto [place, room] = catalog_->make_room(group);
  const int64_t record_bytes = groups_[group].record_bytes();
  const int64_t most = std::clamp<int64_t>(kBufferBytes / record_bytes, 1, room);
  const std::unique_ptr<File> file = catalog_->volume().open(place.segment);
  // Another process may evict or clear a segment that is still being written.
  if (!file) return catalog_->discard(place.segment);
  Batch batch = {*file, place.offset};
  std::vector<uint64_t> tags;
  while (std::ssize(tags) < most) {
    const std::optional<Job> job = take_job(group);
    if (!job || !add_record(group, *job, batch)) break;
    tags.push_back(tag_of(group, job->hash));
  }
  if (tags.empty()) return;
  send(batch);
  catalog_->append(place, *file, tags);
  const Lock lock(mutex_);
  stats_.written_bytes += std::ssize(tags) * record_bytes;
  must_tend_ = true;
}

// Drops the jobs at the front whose blocks have reached the disk since they were asked for.
bool Writer::has_job(int32_t group) {
  const Lock lock(mutex_);
  Queue& queue = queues_[group];
  while (!queue.blocks.empty() && catalog_->touch(group, queue.jobs[queue.blocks.front()].hash)) {
    queue.blocks.remove(queue.blocks.front());
  }
  return !queue.blocks.empty();
}

std::optional<Writer::Job> Writer::take_job(int32_t group) {
  if (!has_job(group)) return std::nullopt;
  const Lock lock(mutex_);
  Queue& queue = queues_[group];
  if (queue.blocks.empty()) return std::nullopt;
  queue.blocks.remove(queue.current = queue.blocks.front());
  return queue.jobs[queue.current];
}

bool Writer::add_record(int32_t group, const Job& job, Batch& batch) {
  const Group& layout = groups_[group];
  layout.memory->settle();  // it may have come from swap
  uint64_t sum = catalog_->seed_of(group);
  for (int64_t start = 0; start < layout.record_bytes(); start += kPieceBytes) {
    const Piece piece = layout.piece_at(start);
    if (batch.filled + piece.size > kBufferBytes) send(batch);
    uint8_t* const bytes = buffer_->bytes + batch.filled;
    if (piece.block_bytes > 0) {
      const Lock lock(mutex_);
      const int32_t block = queues_[group].current;
      if (block == kNone) return false;
      layout.memory->copy_out(block, start, piece.block_bytes, bytes);
    }
    std::memset(bytes + piece.block_bytes, 0, piece.size - piece.block_bytes);
    if (piece.is_last) {
      uint8_t* const end = bytes + piece.size - sizeof(Trailer);
      Trailer trailer = {job.hash, job.base, 0};
      std::memcpy(end, &trailer, sizeof trailer);
      trailer.checksum = piece.add_to(sum, bytes);
      std::memcpy(end, &trailer, sizeof trailer);
    } else {
      sum = piece.add_to(sum, bytes);
    }
    batch.filled += piece.size;
  }
  return true;
}

void Writer::send(Batch& batch) {
  batch.file.write(buffer_->bytes, batch.filled, batch.offset);
  batch.offset += batch.filled;
  batch.filled = 0;
}

}  // namespace ebbtide::disk
