#include "cache/disk/xxh64.h"

#include <bit>
#include <cstring>
#include <initializer_list>

namespace ebbtide::disk {
namespace {

constexpr uint64_t kPrime1 = 0x9E3779B185EBCA87, kPrime2 = 0xC2B2AE3D27D4EB4F,
                   kPrime3 = 0x165667B19E3779F9, kPrime4 = 0x85EBCA77C2B2AE63,
                   kPrime5 = 0x27D4EB2F165667C5;

template <typename Word>
uint64_t take(const uint8_t*& next) {
  Word word;
  std::memcpy(&word, next, sizeof word);
  next += sizeof word;
  return word;
}

uint64_t mix(uint64_t lane, uint64_t word) {
  lane = std::rotl(lane + word * kPrime2, 31) * kPrime1;
  asm("" : "+r"(lane));  // or the lanes become a vector, whose 64-bit products are far slower
  return lane;
}

}  // namespace

uint64_t xxh64(const void* data, size_t size, uint64_t seed) {
  const auto* next = static_cast<const uint8_t*>(data);
  const uint8_t* const end = next + size;
  uint64_t sum = seed + kPrime5;
  if (size >= 32) {
    uint64_t a = seed + kPrime1 + kPrime2, b = seed + kPrime2, c = seed, d = seed - kPrime1;
    while (end - next >= 32) {
      a = mix(a, take<uint64_t>(next));
      b = mix(b, take<uint64_t>(next));
      c = mix(c, take<uint64_t>(next));
      d = mix(d, take<uint64_t>(next));
    }
    sum = std::rotl(a, 1) + std::rotl(b, 7) + std::rotl(c, 12) + std::rotl(d, 18);
    for (const uint64_t lane : {a, b, c, d}) sum = (sum ^ mix(0, lane)) * kPrime1 + kPrime4;
  }
  sum += size;
  while (end - next >= 8) {
    sum = std::rotl(sum ^ mix(0, take<uint64_t>(next)), 27) * kPrime1 + kPrime4;
  }
  if (end - next >= 4) {
    sum = std::rotl(sum ^ take<uint32_t>(next) * kPrime1, 23) * kPrime2 + kPrime3;
  }
  while (next != end) sum = std::rotl(sum ^ take<uint8_t>(next) * kPrime5, 11) * kPrime1;
  sum = (sum ^ sum >> 33) * kPrime2;
  sum = (sum ^ sum >> 29) * kPrime3;
  return sum ^ sum >> 32;
}

}  // namespace ebbtide::disk
