#include "cache/disk/catalog.h"

#include <ranges>
#include <set>
#include <system_error>
#include <utility>

namespace ebbtide::disk {
namespace {

// A full volume has about this many. More would waste less on eviction, and take longer to list.
constexpr int64_t kSegments = 256;
// A tiny model's blocks count as this large, or their index would take more memory than they do.
constexpr int64_t kLeastCountedBytes = 64 << 10;
constexpr int64_t kLeastRecords = 1 << 14, kMostRecordsInAll = 1 << 26;

}  // namespace

Capacity::Capacity(int64_t most_bytes, std::span<const int64_t> block_bytes)
    : most_bytes(most_bytes) {
  for (const int64_t bytes : block_bytes) record_bytes.push_back(record_bytes_for(bytes));
  most_records =
      std::min(most_bytes / std::ranges::min(record_bytes),
               std::clamp(most_bytes / kLeastCountedBytes, kLeastRecords, kMostRecordsInAll));
  for (const int64_t bytes : record_bytes) {
    const int64_t records = std::min(most_bytes / bytes, most_records) / kSegments;
    segment_records.push_back(static_cast<int32_t>(std::clamp<int64_t>(records, 1, kMostRecords)));
  }
}

int64_t Capacity::largest_segment_bytes() const {
  int64_t largest = 0;
  for (int32_t group = 0; group < std::ssize(record_bytes); ++group) {
    largest = std::max(largest, segment_bytes(group, segment_records[group]));
  }
  return largest;
}

Catalog::Catalog(std::unique_ptr<Volume> volume, Capacity capacity)
    : volume_(std::move(volume)),
      capacity_(std::move(capacity)),
      growing_(capacity_.record_bytes.size()),
      index_(capacity_.most_records) {}

// Looking

bool Catalog::contains(int32_t group, const Hash& hash) {
  const std::lock_guard lock(mutex_);
  return index_.find(tag_of(group, hash)).segment != nullptr;
}

std::optional<Place> Catalog::find(int32_t group, const Hash& hash) {
  const std::lock_guard lock(mutex_);
  const auto [segment, record] = index_.find(tag_of(group, hash));
  if (segment == nullptr) return std::nullopt;
  return Place{segment->name, capacity_.segment_bytes(group, record)};
}

bool Catalog::touch(int32_t group, const Hash& hash) {
  const std::lock_guard lock(mutex_);
  Segment* const segment = index_.find(tag_of(group, hash)).segment;
  if (segment != nullptr) mark_used(*segment);
  return segment != nullptr;
}

void Catalog::mark_used(Segment& segment) {
  segment.used = last_used_ = std::max(file_time_now(), last_used_ + 1);
  segment.is_touched = true;
}

int64_t Catalog::stored_bytes() {
  const std::lock_guard lock(mutex_);
  int64_t bytes = 0;
  for (const Segment& segment : index_.segments()) {
    bytes += std::ssize(segment.tags) * capacity_.record_bytes[segment.group];
  }
  return bytes;
}

// Forgetting

void Catalog::clear() {
  const std::lock_guard lock(mutex_);
  index_.clear();
  must_empty_ = true;
}

void Catalog::discard(const std::string& name) {
  {
    const std::lock_guard lock(mutex_);
    if (Segment* segment = index_.named(name)) index_.erase(*segment);
  }
  volume_->remove(name);
}

void Catalog::tend() {
  std::unique_lock lock(mutex_);
  if (must_empty_) {
    lock.unlock();
    for (const Listed& listed : volume_->list()) discard(listed.name);
    lock.lock();
    must_empty_ = false;
  }
  std::vector<std::pair<std::string, FileTime>> touched;
  for (Segment& segment : index_.segments()) {
    if (std::exchange(segment.is_touched, false)) touched.emplace_back(segment.name, segment.used);
  }
  lock.unlock();
  for (const auto& [name, used] : touched) volume_->touch(name, used);
}

// What is on the volume

void Catalog::open(uint64_t seed) {
  seed_ = seed;
  try {
    evict_for(0, 0);  // the limit may have been lowered
  } catch (const std::system_error&) {
    // The first write meets the same error, and reports it.
  }
  is_open_ = true;
}

std::vector<Listed> Catalog::scan() {
  tend();
  std::vector<Listed> listing = volume_->list();
  std::ranges::sort(listing, {}, &Listed::used);
  if (!volume_->outlives_process()) return listing;
  std::set<std::string_view> names;
  for (const Listed& listed : listing) names.insert(listed.name);
  {
    const std::lock_guard lock(mutex_);
    for (Segment& segment : index_.segments()) {
      if (!segment.name.empty() && !names.contains(segment.name)) index_.erase(segment);
    }
  }
  const std::string prefix = Volume::prefix_for(seed_);
  for (const Listed& listed : listing | std::views::reverse) {
    if (listed.name.starts_with(prefix)) adopt(listed);
  }
  return listing;
}

// Takes in a segment of an earlier process, or what another has added to one.
void Catalog::adopt(const Listed& listed) {
  std::unique_lock lock(mutex_);
  if (const Segment* known = index_.named(listed.name)) {
    const bool is_full = capacity_.segment_bytes(known->group, known->tags.size()) >= listed.bytes;
    if (is_full || listed.used <= known->used || growing_[known->group] == listed.name) return;
  } else if (!index_.has_room(1)) {
    return;
  }
  lock.unlock();
  Head head;
  try {
    if (const auto file = volume_->open(listed.name)) file->read(&head, sizeof head, 0);
  } catch (const std::system_error&) {
    return;
  }
  if (head.magic != kMagic || head.version != kFormatVersion || head.seed != seed_ ||
      head.group >= growing_.size() || head.num_records > kMostRecords ||
      std::cmp_not_equal(head.record_bytes, capacity_.record_bytes[head.group])) {
    return;
  }
  const int64_t fitting = (listed.bytes - kSectorBytes) / capacity_.record_bytes[head.group];
  const auto count = static_cast<int32_t>(std::min<int64_t>(head.num_records, fitting));
  lock.lock();
  if (Segment* known = index_.named(listed.name)) index_.erase(*known);
  if (count <= 0 || must_empty_ || !index_.has_room(count)) return;
  Segment& segment = index_.add(listed.name, head.group, count);
  segment.used = listed.used;
  for (int32_t record = 0; record < count; ++record) index_.append(segment, head.tags[record]);
}

void Catalog::evict_for(int64_t bytes, int32_t num_records) {
  const std::vector<Listed> listing = scan();
  // A file that is longer than the limit cannot be allowed to overflow the sum.
  const auto size_of = [&](const Listed& listed) {
    return std::min(listed.bytes, capacity_.most_bytes + 1);
  };
  int64_t total = 0;
  for (const Listed& listed : listing) total += size_of(listed);
  // Others need the disk too: the cache takes at most half of what would be free without it.
  const int64_t limit = std::min(capacity_.most_bytes, (volume_->free_bytes() + total) / 2);
  if (bytes > limit) throw std::system_error(ENOSPC, std::generic_category());
  for (const Listed& listed : listing) {
    std::unique_lock lock(mutex_);
    const bool crowds_index = num_records > 0 && !index_.has_room(num_records);
    if (total + bytes <= limit && !(crowds_index && index_.named(listed.name))) continue;
    lock.unlock();
    discard(listed.name);
    total -= size_of(listed);
  }
}

// Writing

std::pair<Place, int32_t> Catalog::make_room(int32_t group) {
  std::string& name = growing_[group];
  const int32_t capacity = capacity_.segment_records[group];
  {
    const std::lock_guard lock(mutex_);
    const Segment* segment = index_.named(name);
    if (segment != nullptr && std::ssize(segment->tags) < capacity) {
      const auto count = static_cast<int32_t>(segment->tags.size());
      return {{name, capacity_.segment_bytes(group, count)}, capacity - count};
    }
  }
  const int64_t bytes = capacity_.segment_bytes(group, capacity);
  evict_for(bytes, capacity);
  name = Volume::new_name(seed_);
  volume_->create(name, bytes);
  {
    const std::lock_guard lock(mutex_);
    if (!index_.has_room(capacity)) throw std::system_error(ENOSPC, std::generic_category());
    mark_used(index_.add(name, group, capacity));
  }
  if (volume_->outlives_process()) evict_for(0, 0);  // another process may have taken the same room
  return {{name, kSectorBytes}, capacity};
}

void Catalog::append(const Place& place, const File& file, std::span<const uint64_t> tags) {
  Head head;
  {
    const std::lock_guard lock(mutex_);
    Segment* const segment = index_.named(place.segment);
    if (segment == nullptr || must_empty_) return;
    for (const uint64_t tag : tags) index_.append(*segment, tag);
    mark_used(*segment);
    head.group = segment->group;
    head.num_records = segment->tags.size();
    std::ranges::copy(segment->tags, head.tags.begin());
  }
  if (!volume_->outlives_process()) return;
  head.seed = seed_;
  head.record_bytes = capacity_.record_bytes[head.group];
  file.write(&head, sizeof head, 0);
}

void Catalog::seal(int32_t group) {
  const std::string name = std::exchange(growing_[group], {});
  std::unique_lock lock(mutex_);
  const Segment* const segment = index_.named(name);
  if (segment == nullptr) return;
  const int64_t count = std::ssize(segment->tags);
  const FileTime used = segment->used;
  lock.unlock();
  if (count == 0) return discard(name);
  volume_->shrink(name, capacity_.segment_bytes(group, count));
  volume_->touch(name, used);
}

}  // namespace ebbtide::disk
