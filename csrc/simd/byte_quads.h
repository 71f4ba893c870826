// Integer products for instruction sets whose `dot_bytes` is one instruction.
#pragma once

namespace ebbtide::EBBTIDE_ISA {

constexpr bool kHasNarrowSums = false;

EBBTIDE_INLINE Ints dot_codes(Ints codes, Ints inputs, Ints sum) {
  return dot_bytes(codes, inputs, sum);
}

EBBTIDE_INLINE int32_t group_sum_of(int first_pairs, int second_pairs) {
  return first_pairs + second_pairs;
}

EBBTIDE_INLINE Ints as_group_scale(Ints scale) { return (Ints)to_floats(scale); }

EBBTIDE_INLINE Floats scaled_group_sum(Ints sum, Ints scale) {
  return to_floats(sum) * (Floats)scale;
}

EBBTIDE_INLINE Floats widened_group_sum(Ints sum) { return to_floats(sum); }

}  // namespace ebbtide::EBBTIDE_ISA
