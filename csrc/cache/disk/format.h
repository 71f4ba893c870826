// How blocks lie on disk. Numbers are little-endian.
//
// A segment is a head, and then records of one cache group. A record is a block, zeros and a
// trailer, in whole sectors. The head only says where to look: a record is believed if its trailer
// has the whole hash that was asked for, and a checksum that fits its bytes, the key and the group.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>

#include "cache/block_hashes.h"
#include "cache/disk/block_memory.h"
#include "cache/disk/xxh64.h"

namespace ebbtide::disk {

constexpr uint32_t kFormatVersion = 1;
constexpr std::array<char, 16> kMagic = {"ebbtide prefix\n"};
constexpr int64_t kSectorBytes = 4096;  // direct I/O goes in these
constexpr int32_t kMostRecords = 500;   // in a segment

// Records are copied and summed in pieces, so that no lock is held for long.
constexpr int64_t kPieceBytes = 256 << 10;
constexpr int64_t kBufferBytes = 4 * kPieceBytes;

// A digest of all that a block's bits depend on, besides what its hash covers.
using Key = std::array<uint8_t, 32>;

struct alignas(kSectorBytes) Head {
  std::array<char, 16> magic = kMagic;
  uint32_t version = kFormatVersion;
  uint32_t group = 0;
  uint64_t seed = 0;
  uint64_t record_bytes = 0;
  uint64_t num_records = 0;
  std::array<uint64_t, kMostRecords> tags = {};
  std::array<uint8_t, 48> unused = {};
};
static_assert(sizeof(Head) == kSectorBytes);

struct Trailer {
  Hash hash;
  int64_t base;  // of a recurrent state
  uint64_t checksum;
};

struct alignas(kSectorBytes) Buffer {
  Buffer() {}  // leaves it untouched, and so not resident
  uint8_t bytes[kBufferBytes];
};

inline uint64_t tag_of(int32_t group, const Hash& hash) {
  return (uint64_t{hash[1]} << 32 | hash[0]) + group;
}

constexpr int64_t record_bytes_for(int64_t block_bytes) {
  const int64_t bytes = block_bytes + static_cast<int64_t>(sizeof(Trailer));
  return (bytes + kSectorBytes - 1) / kSectorBytes * kSectorBytes;
}

// A part of a record.
struct Piece {
  int64_t start, size;
  int64_t block_bytes;  // how many of its bytes are the block's
  bool is_last;

  // Takes the sum of the pieces before it. The sum of them all is the trailer's last field.
  uint64_t add_to(uint64_t sum, const uint8_t* bytes) const {
    return xxh64(bytes, size - (is_last ? sizeof(Trailer::checksum) : 0), sum);
  }
};

// A cache group's blocks.
struct Group {
  std::shared_ptr<const BlockMemory> memory;
  int64_t block_bytes;

  int64_t record_bytes() const { return record_bytes_for(block_bytes); }
  Piece piece_at(int64_t start) const {
    const int64_t size = std::min(kPieceBytes, record_bytes() - start);
    return {start, size, std::clamp<int64_t>(block_bytes - start, 0, size),
            start + size == record_bytes()};
  }
};

}  // namespace ebbtide::disk
