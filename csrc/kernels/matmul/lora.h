// A LoRA adapter's two products, for one row: the shrink, A x, and the expand, B times that.
//
// A row goes through them alone, so its sums depend on no other row's adapter.
#pragma once

#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

EBBTIDE_INLINE Floats first_of_pairs(Words pairs) { return (Floats)(pairs << 16); }
EBBTIDE_INLINE Floats second_of_pairs(Words pairs) { return (Floats)(pairs & 0xffff0000u); }

EBBTIDE_INLINE Floats widened_inputs(const float* from) { return load<Floats>(from); }
EBBTIDE_INLINE Floats widened_inputs(const uint16_t* from) {
  return first_of_pairs(__builtin_convertvector(load<Halves>(from), Words));
}

inline void lora_shrink(const LoraTerm& term, int group, const void* input, int num_inputs,
                        float* shrunk) {
  constexpr int kPairs = kLoraRankGroup / 2;
  constexpr int kAheadWords = 512;  // 2 KiB
  const int padded_inputs = round_up(num_inputs, kStripWidth);
  const uint32_t* words = term.a + size_t(group) * padded_inputs * kPairs;
  Floats sums[kLoraRankGroup] = {};
  for (int first = 0; first < padded_inputs; first += kStripWidth, words += kPairs * kStripWidth) {
    unrolled<kPairs>(EBBTIDE_EACH(pair) { prefetch(words + kAheadWords + pair * kStripWidth); });
    for (int at = 0; at < kStripWidth; at += kLanes) {
      const Floats inputs = widened_inputs(static_cast<const Activation*>(input) + first + at);
      unrolled<kPairs>(EBBTIDE_EACH(pair) {
        const Words both = load<Words>(words + pair * kStripWidth + at);
        sums[2 * pair] = multiply_add(inputs, first_of_pairs(both), sums[2 * pair]);
        sums[2 * pair + 1] = multiply_add(inputs, second_of_pairs(both), sums[2 * pair + 1]);
      });
    }
  }
  unrolled<kLoraRankGroup>(EBBTIDE_EACH(rank) {
    shrunk[group * kLoraRankGroup + rank] = term.scale * sum_of_lanes(sums[rank]);
  });
}

EBBTIDE_INLINE void expand_half(const uint32_t* words, const float* shrunk, int rank, float* sums) {
  constexpr int kVectors = kHalfPanel / kLanes;
  Floats added[kVectors] = {};
  for (int pair = 0; pair < rank / 2; ++pair, words += kHalfPanel) {
    const Floats first = splat(shrunk[2 * pair]), second = splat(shrunk[2 * pair + 1]);
    unrolled<kVectors>(EBBTIDE_EACH(vector) {
      const Words both = load<Words>(words + vector * kLanes);
      added[vector] += multiply_add(first, first_of_pairs(both), second * second_of_pairs(both));
    });
  }
  unrolled<kVectors>(EBBTIDE_EACH(vector) {
    store(sums + vector * kLanes, load<Floats>(sums + vector * kLanes) + added[vector]);
  });
}

inline void lora_expand(const LoraRow& row, int panel, float* sums) {
  const float* shrunk = row.shrunk;
  for (int index = 0; index < row.num_terms; shrunk += row.terms[index++].rank) {
    const LoraTerm& term = row.terms[index];
    if (!term.covers(panel)) continue;
    const uint32_t* words = term.panel(panel);
    for (int half = term.first_half; half < term.end_half; ++half) {
      expand_half(words, shrunk, term.rank, sums + half * kHalfPanel);
      words += term.rank / 2 * kHalfPanel;
    }
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
