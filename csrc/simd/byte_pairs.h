// Integer products for instruction sets that add the products of only two bytes, into 16 bits. The
// header that includes this gives `multiply_bytes`, which does that, and `multiply_halves`, which
// adds the products of two 16-bit numbers into 32.
#pragma once

namespace ebbtide::EBBTIDE_ISA {

EBBTIDE_INLINE Ints dot_bytes(Ints a, Ints b, Ints sum) {
  return sum + multiply_halves(multiply_bytes(a, b), Ints{} + 0x00010001);
}

constexpr bool kHasNarrowSums = true;

// A group of codes of 2 to 6 bits, counted from their middle value, sums to less than 2^15 in each
// half of a lane. Its sum is so widened only once, by the multiplication with its scale.
EBBTIDE_INLINE Ints dot_codes(Ints codes, Ints inputs, Ints sum) {
  return (Ints)((WideHalves)sum + (WideHalves)multiply_bytes(codes, inputs));
}

EBBTIDE_INLINE int32_t group_sum_of(int first_pairs, int second_pairs) {
  return int32_t(uint32_t(second_pairs) << 16 | uint16_t(first_pairs));
}

EBBTIDE_INLINE Ints as_group_scale(Ints scale) {
  return (Ints)((Words)scale << 16 | ((Words)scale & 0xffffu));
}

EBBTIDE_INLINE Floats scaled_group_sum(Ints sum, Ints scale) {
  return to_floats(multiply_halves(sum, scale));
}

EBBTIDE_INLINE Floats widened_group_sum(Ints sum) {
  return scaled_group_sum(sum, Ints{} + 0x00010001);
}

}  // namespace ebbtide::EBBTIDE_ISA
