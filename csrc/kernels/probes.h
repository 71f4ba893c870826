// Loops that do nothing but load or multiply, to find what the hardware can do.
#pragma once

#include "kernels/quantized/integer_matmul.h"

namespace ebbtide::EBBTIDE_ISA {

// As many independent chains as a full tile has sums.
constexpr int kChains = kTileRows * Tile<kTileRows>::kVectors;

inline uint32_t read_memory(const char* data, size_t bytes, int streams) {
  constexpr size_t kBurst = 2 * kLineBytes;
  constexpr size_t kAhead = 1024;  // the hardware's prefetcher alone gets a quarter less on Zen 3
  const size_t stream_bytes = bytes / streams / kBurst * kBurst;
  Words seen = {};
  for (size_t offset = 0; offset < stream_bytes; offset += kBurst) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* burst = data + stream * stream_bytes + offset;
      Words part = {};
      for (size_t at = 0; at < kBurst; at += kLineBytes) prefetch(burst + at + kAhead);
      for (size_t at = 0; at < kBurst; at += sizeof(Words)) {
        part |= load<Words>(burst + at);
      }
      seen |= part;
    }
  }
  uint32_t any = 0;
  for (int lane = 0; lane < kLanes; ++lane) any |= seen[lane];
  return any;
}

// Runs `sum = step(sum)` on every chain. The chains start from and end in volatile memory, so the
// compiler can neither merge nor drop them.
template <class Vector, class Step>
EBBTIDE_INLINE double run_chains(int64_t rounds, int operations_per_lane, Step step) {
  volatile Vector opaque = {};
  Vector sums[kChains];
  unrolled<kChains>(EBBTIDE_EACH(chain) { sums[chain] = opaque; });
  for (int64_t round = 0; round < rounds; ++round) {
    unrolled<kChains>(EBBTIDE_EACH(chain) { sums[chain] = step(sums[chain]); });
  }
  unrolled<kChains>(EBBTIDE_EACH(chain) { opaque = sums[chain]; });
  return double(rounds) * kChains * kLanes * operations_per_lane;
}

#ifdef EBBTIDE_MATRIX_UNIT

template <class Products>
double unit_rate(int64_t rounds) {
  using RowTile = UnitTile<Products, 1>;
  RowTile::shape(kUnitRows);
  RowTile::clear();
  for (int64_t round = 0; round < rounds; ++round) RowTile::repeat();
  return 2.0 * rounds * kUnitRows * kPanelWidth * kUnitLines * Products::kLineInputs;
}

inline double float_rate(int64_t rounds) { return unit_rate<Bf16Products>(rounds); }
inline double int8_rate(int64_t rounds) { return unit_rate<ByteProducts>(rounds); }
inline double int4_rate(int64_t rounds) { return int8_rate(rounds); }

#else

inline double float_rate(int64_t rounds) {
#ifdef EBBTIDE_DOT_PRODUCTS
  return run_chains<Floats>(rounds, 4,
                            [](Floats sum) { return dot_pairs((Words)sum, (Words)sum, sum); });
#else
  return run_chains<Floats>(rounds, 2, [](Floats sum) { return multiply_add(sum, sum, sum); });
#endif
}

inline double int8_rate(int64_t rounds) {
  return run_chains<Ints>(rounds, 8, [](Ints sum) { return dot_bytes(sum, sum, sum); });
}

// Without a dot product of bytes, narrower codes take two instructions where bytes take three.
inline double int4_rate(int64_t rounds) {
  return run_chains<Ints>(rounds, 8, [](Ints sum) { return dot_codes(sum, sum, sum); });
}

#endif

}  // namespace ebbtide::EBBTIDE_ISA
