// Which record of which segment has a tag. Its size is fixed, so that the memory plan can hold it.
#pragma once

#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "cache/disk/volume.h"

namespace ebbtide::disk {

struct Segment {
  std::string name;  // empty if its number is free
  int32_t group = 0;
  int32_t capacity = 0;
  std::vector<uint64_t> tags;  // by record
  FileTime used = 0;
  bool is_touched = false;  // since the volume was told of `used`
};

class SegmentIndex {
 public:
  struct Found {
    Segment* segment = nullptr;
    int32_t record = 0;
  };

  explicit SegmentIndex(int64_t most_records);
  static int64_t most_bytes(int64_t most_records);

  // What these return holds until the next `add`.
  Found find(uint64_t tag);
  Segment* named(const std::string& name);
  // Free numbers are among them, with no name and no tags.
  std::vector<Segment>& segments() { return segments_; }

  bool has_room(int32_t capacity) const;
  Segment& add(const std::string& name, int32_t group, int32_t capacity);
  void append(Segment& segment, uint64_t tag);
  void erase(Segment& segment);
  void clear();

 private:
  // 0 is none. Otherwise one more than a segment's number, and a record in the low bits.
  using Entry = uint32_t;
  static constexpr int kRecordBits = 9;

  static int64_t most_segments(int64_t most_records);
  Entry entry_for(const Segment& segment, size_t record) const;
  Found resolve(Entry entry);
  uint64_t tag_in(Entry entry);
  size_t home_of(uint64_t tag) const;
  size_t after(size_t place) const { return place + 1 == table_size_ ? 0 : place + 1; }

  const int64_t most_records_;
  const size_t table_size_;
  // Open-addressed, and half empty. A tag may be in it twice, if two processes wrote the block.
  std::unique_ptr<Entry[], void (*)(void*)> table_;
  uint64_t scatter_;  // random, so that no prompt can be made to crowd one place
  std::vector<Segment> segments_;
  std::vector<int32_t> free_numbers_;
  std::map<std::string, int32_t> numbers_;
  int64_t capacity_ = 0;  // of all the segments
};

}  // namespace ebbtide::disk
