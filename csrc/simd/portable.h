// Any CPU: four lanes, which the compiler maps to whatever the baseline has.
#pragma once

#define EBBTIDE_LANES 4
#include "simd/vectors.h"

namespace ebbtide::EBBTIDE_ISA {

// A multiply and an add need a temporary, so 16 registers leave room for only 8 sums.
constexpr int kTileRows = 2;
constexpr int tile_strips(int /*rows*/) { return 1; }

EBBTIDE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

// With no float32 that is subnormal on the way, since some CPUs are very slow at those.
EBBTIDE_INLINE Floats load_float16(const void* from) {
  const Words bits = __builtin_convertvector(load<Halves>(from), Words);
  const Ints magnitude = (Ints)(bits & 0x7fffu);
  const Words normal = ((Words)magnitude << 13) + kFloat16Rebias;
  const Words finite = magnitude < 0x400 ? (Words)(to_floats(magnitude) * 0x1p-24f) : normal;
  const Words infinite = (Words)(magnitude >= 0x7c00) & 0x7f800000u;
  return (Floats)(finite | infinite | (bits & 0x8000u) << 16);
}

// Out of line, since a baseline without such an instruction takes it a byte at a time.
__attribute__((noinline)) inline Words look_up_bytes(Words table, Words indices) {
  uint8_t entries[sizeof(Words)], bytes[sizeof(Words)];
  store(entries, table);
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = entries[byte];
  return load<Words>(bytes);
}

constexpr int kInputBias = 0;

EBBTIDE_INLINE Ints multiply_bytes(Ints a, Ints b) {
  using Shorts = int16_t __attribute__((vector_size(sizeof(Ints))));
  const auto low = [](Ints bytes) { return (Shorts)((WideHalves)bytes << 8) >> 8; };
  const auto high = [](Ints bytes) { return (Shorts)bytes >> 8; };
  return (Ints)(low(a) * low(b) + high(a) * high(b));
}

EBBTIDE_INLINE Ints multiply_halves(Ints a, Ints b) {
  const auto low = [](Ints halves) { return (Ints)((Words)halves << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
}

}  // namespace ebbtide::EBBTIDE_ISA

#include "simd/byte_pairs.h"
#include "simd/widening.h"
