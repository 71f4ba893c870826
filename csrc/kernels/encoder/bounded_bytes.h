// Products of bytes for AVX2 without VNNI, which take two instructions where others take three:
// a block's sums stay in 16 bits, and are widened once.
#pragma once

#include "kernels/encoder/bounded_matmul.h"

namespace ebbtide::EBBTIDE_ISA {

// A block of a row of inputs. Its words have a half for each of the two sums.
struct ByteBlock {
  int8_t bytes[kBlockInputs];
  uint32_t starts;     // what takes the weights' bias out again, modulo 2^16
  uint32_t multiples;  // of the row's scale
};

static_assert(sizeof(ByteBlock) == WeightFormat{.bits = 8, .is_bounded = true}.input_block_bytes());

EBBTIDE_INLINE Floats with_neighbours(Floats values) { return _mm256_permute_ps(values, 0xb1); }

// Gives each lane the result over all those that feed the same one of the two sums.
template <class Combine>
EBBTIDE_INLINE Floats over_half(Floats values, Combine combine) {
  values = combine(values, _mm256_permute2f128_ps(values, values, 1));
  return combine(values, with_neighbours(values));
}

// Of lanes 0 and 2.
EBBTIDE_INLINE uint32_t low_halves(Words values) { return values[2] << 16 | (values[0] & 0xffffu); }

// The least scale for each half of a block. x86 also saturates the sum of a pair's products, which
// it cannot do if the pair's magnitudes add up to at most 128.
EBBTIDE_INLINE Floats least_scales(const float* block) {
  Floats squares[2] = {}, pairs = {};
  unrolled<Block::kVectors>(EBBTIDE_EACH(at) {
    const Floats sizes = (Floats)(load<Words>(block + at * kLanes) & 0x7fffffffu);
    squares[at % 2] = multiply_add(sizes, sizes, squares[at % 2]);
    pairs = larger(sizes + with_neighbours(sizes), pairs);
  });
  const Floats lengths =
      _mm256_sqrt_ps(over_half(squares[0] + squares[1], [](Floats a, Floats b) { return a + b; }));
  pairs = over_half(pairs, [](Floats a, Floats b) { return larger(a, b); });
  const float limit = length_before_rounding(kByteInputsLength, kBlockInputs / 2);
  return larger(pairs * (1 / 126.9f), lengths * (1 / limit));
}

EBBTIDE_INLINE void round_block(const float* block, Floats factors, ByteBlock* to) {
  Words total = {};
  unrolled<2>(EBBTIDE_EACH(half) {
    __m256i codes[4];
    unrolled<4>(EBBTIDE_EACH(at) {
      codes[at] = _mm256_cvtps_epi32(load<Floats>(block + (4 * half + at) * kLanes) * factors);
      total += (Words)codes[at];
    });
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(codes[0], codes[1]),
                                             _mm256_packs_epi32(codes[2], codes[3]));
    const Ints order = {0, 4, 1, 5, 2, 6, 3, 7};
    store(to->bytes + half * sizeof bytes, _mm256_permutevar8x32_epi32(bytes, (__m256i)order));
  });
  const auto add = [](Floats a, Floats b) { return (Floats)((Words)a + (Words)b); };
  to->starts = low_halves(-(Words)over_half((Floats)total, add) * kByteWeightBias);
}

inline void quantize_bounded_bytes(const float* input, const PackedMatrix& weight, char* output) {
  const int num_blocks = weight.num_blocks();
  ByteBlock* blocks = reinterpret_cast<ByteBlock*>(output);
  Block last;
  const int num_whole = weight.num_inputs / kBlockInputs;
  if (num_whole < num_blocks) last = read_block(input, weight.num_inputs, num_whole, false);
  const auto block_at = [&](int index) {
    return index < num_whole ? input + index * kBlockInputs : last.values;
  };
  // Each block's scales wait where its bytes will be.
  Floats largest = {};
  for (int index = 0; index < num_blocks; ++index) {
    const Floats scales = least_scales(block_at(index));
    store(blocks[index].bytes, scales);
    largest = larger(scales, largest);
  }
  // With multiples up to this, the row's widened sums fit 32 bits.
  const float most = float(INT16_MAX / num_blocks);
  const float unit = larger(max_of_lanes(largest), 1e-15f) / most;
  const float per_unit = 1 / unit;
  for (int index = 0; index < num_blocks; ++index) {
    const Floats wanted = _mm256_ceil_ps(load<Floats>(blocks[index].bytes) * per_unit);
    const Floats multiples = smaller(larger(wanted, splat(1)), splat(most));
    round_block(block_at(index), per_unit / multiples, &blocks[index]);
    blocks[index].multiples = low_halves((Words)(multiples + kRounder));
  }
  store(output + scale_offset(weight), unit);
}

struct ByteFormat {
  static constexpr int kTurnInputs = kBlockInputs;
  static constexpr size_t kTurnBytes = sizeof(ByteBlock);

  template <int kRows>
  __attribute__((noinline)) static void multiply(BoundedTile& shared, Rows inputs,
                                                 int32_t (*sums)[kPanelWidth]) {
    BoundedTile tile = shared;
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      const uint32_t* lines = tile.weights + strip * tile.strip_stride;
      const auto wide = [&](int at) {
        return sums[at / 2] + strip * kStripWidth + at % 2 * kLanes;
      };
      unrolled<2 * kRows>(EBBTIDE_EACH(at) { store(wide(at), Ints{}); });
      const ByteBlock* blocks[kRows];
      unrolled<kRows>(EBBTIDE_EACH(row) { blocks[row] = inputs.row<ByteBlock>(row); });
      for (int turn = 0; turn < tile.num_turns; ++turn) {
        asm volatile("" ::: "memory");  // the wide sums stay in memory, having no registers
        tile.prefetch_share();
        Ints narrow[kRows][2];
        unrolled<kRows>(
            EBBTIDE_EACH(row) { narrow[row][0] = narrow[row][1] = repeated(blocks[row]->starts); });
        unrolled<kTurnLines>(EBBTIDE_EACH(line) {
          const uint32_t* words = lines + line * kStripWidth;
          const Ints codes[] = {load<Ints>(words), load<Ints>(words + kLanes)};
          unrolled<kRows>(EBBTIDE_EACH(row) {
            accumulate_codes(blocks[row]->bytes + 4 * line, codes, narrow[row]);
          });
        });
        unrolled<kRows>(EBBTIDE_EACH(row) {
          const Ints multiples = repeated(blocks[row]->multiples);
          unrolled<2>(EBBTIDE_EACH(half) {
            int32_t* sum = wide(2 * row + half);
            store(sum, load<Words>(sum) + (Words)multiply_halves(narrow[row][half], multiples));
          });
          advance(blocks[row], 1);
        });
        advance(lines, kTurnLines * kStripWidth);
      }
    }
    shared.ahead = tile.ahead;
  }

 private:
  // The compiler's choice, the integer broadcast, takes a vector pipe on AMD's cores.
  static EBBTIDE_INLINE Ints repeated(const uint32_t& word) {
    Ints lanes;
    asm("vbroadcastss %1, %0" : "=x"(lanes) : "m"(word));
    return lanes;
  }
};

}  // namespace ebbtide::EBBTIDE_ISA
