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

// What a byte of 127 stands for, in a group of inputs with this largest magnitude.
template <int /*kGroupSize*/>
EBBTIDE_INLINE float input_range_for(float largest) {
  return largest;
}

// The sums are what the first and the second halves of the lanes are to start from.
template <int /*kGroupSize*/>
EBBTIDE_INLINE InputGroup input_group(float scale, int first_sum, int second_sum) {
  return {scale, int32_t(uint32_t(second_sum) << 16 | uint16_t(first_sum)), 0, 0};
}

EBBTIDE_INLINE Ints as_group_scale(Ints scale) {
  return (Ints)((Words)scale << 16 | ((Words)scale & 0xffffu));
}

template <int /*kGroupSize*/, bool kScaleIsFloat>
EBBTIDE_INLINE Floats add_group_sum(Ints sum, Ints scale, Floats input_scale, Floats total) {
  const Floats term = to_floats(multiply_halves(sum, kScaleIsFloat ? Ints{} + 0x00010001 : scale));
  return multiply_add(kScaleIsFloat ? term * (Floats)scale : term, input_scale, total);
}

}  // namespace ebbtide::EBBTIDE_ISA
