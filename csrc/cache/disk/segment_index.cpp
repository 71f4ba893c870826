#include "cache/disk/segment_index.h"

#include <new>
#include <random>

#include "cache/disk/format.h"

namespace ebbtide::disk {
namespace {

// Its names here and in a listing, and its places in the containers.
constexpr int64_t kBytesPerSegment = 512;

}  // namespace

SegmentIndex::SegmentIndex(int64_t most_records)
    : most_records_(most_records),
      table_size_(2 * most_records + 1),
      // Fresh zeros are not resident until they are written to.
      table_(static_cast<Entry*>(std::calloc(table_size_, sizeof(Entry))), std::free) {
  static_assert(kMostRecords <= 1 << kRecordBits);
  if (!table_) throw std::bad_alloc();
  std::random_device random;
  scatter_ = uint64_t{random()} << 32 | random() | 1;
}

int64_t SegmentIndex::most_segments(int64_t most_records) {
  return 1024 + most_records / kMostRecords;
}

int64_t SegmentIndex::most_bytes(int64_t most_records) {
  return most_records * (2 * sizeof(Entry) + sizeof(uint64_t)) +
         most_segments(most_records) * kBytesPerSegment;
}

SegmentIndex::Found SegmentIndex::find(uint64_t tag) {
  for (size_t place = home_of(tag); table_[place] != 0; place = after(place)) {
    if (tag_in(table_[place]) == tag) return resolve(table_[place]);
  }
  return {};
}

Segment* SegmentIndex::named(const std::string& name) {
  const auto found = numbers_.find(name);
  return found == numbers_.end() ? nullptr : &segments_[found->second];
}

bool SegmentIndex::has_room(int32_t capacity) const {
  return capacity_ + capacity <= most_records_ &&
         std::ssize(numbers_) < most_segments(most_records_);
}

Segment& SegmentIndex::add(const std::string& name, int32_t group, int32_t capacity) {
  if (free_numbers_.empty()) {
    free_numbers_.push_back(static_cast<int32_t>(segments_.size()));
    segments_.emplace_back();
  }
  Segment& segment = segments_[numbers_[name] = free_numbers_.back()];
  free_numbers_.pop_back();
  segment.name = name;
  segment.group = group;
  segment.capacity = capacity;
  segment.tags.reserve(capacity);
  capacity_ += capacity;
  return segment;
}

void SegmentIndex::append(Segment& segment, uint64_t tag) {
  size_t place = home_of(tag);
  while (table_[place] != 0) place = after(place);
  table_[place] = entry_for(segment, segment.tags.size());
  segment.tags.push_back(tag);
}

// Later entries move up into each gap, so that no tombstones build up.
void SegmentIndex::erase(Segment& segment) {
  const auto distance = [&](size_t from, size_t to) {
    return (to + table_size_ - from) % table_size_;
  };
  for (size_t record = 0; record < segment.tags.size(); ++record) {
    size_t gap = home_of(segment.tags[record]);
    while (table_[gap] != entry_for(segment, record)) gap = after(gap);
    for (size_t place = after(gap); table_[place] != 0; place = after(place)) {
      if (distance(home_of(tag_in(table_[place])), place) < distance(gap, place)) continue;
      table_[gap] = table_[place];
      gap = place;
    }
    table_[gap] = 0;
  }
  capacity_ -= segment.capacity;
  free_numbers_.push_back(numbers_.extract(segment.name).mapped());
  segment = {};
}

void SegmentIndex::clear() {
  for (Segment& segment : segments_) {
    if (!segment.name.empty()) erase(segment);
  }
}

SegmentIndex::Entry SegmentIndex::entry_for(const Segment& segment, size_t record) const {
  return static_cast<Entry>((&segment - segments_.data() + 1) << kRecordBits | record);
}

SegmentIndex::Found SegmentIndex::resolve(Entry entry) {
  const auto record = static_cast<int32_t>(entry % (1 << kRecordBits));
  return {&segments_[(entry >> kRecordBits) - 1], record};
}

uint64_t SegmentIndex::tag_in(Entry entry) {
  const auto [segment, record] = resolve(entry);
  return segment->tags[record];
}

size_t SegmentIndex::home_of(uint64_t tag) const {
  return (tag * scatter_ >> 32) * table_size_ >> 32;
}

}  // namespace ebbtide::disk
