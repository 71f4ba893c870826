// Integer products for instruction sets whose `dot_bytes` is one instruction.
#pragma once

namespace ebbtide::EBBTIDE_ISA {

constexpr bool kHasNarrowSums = false;

EBBTIDE_INLINE Ints dot_codes(Ints codes, Ints inputs, Ints sum) {
  return dot_bytes(codes, inputs, sum);
}

// A group's sum needs the scales of its inputs and of its weights, and multiplying by those takes
// turns from the dot products. For groups of 16 the first is so a power of two, and the sum is kept
// in the low bits of a float whose last place is worth that much. A subtraction then both converts
// and scales it. That costs the inputs half a bit, which for groups of 32 would gain only a tenth.
template <int kGroupSize>
constexpr bool kSumsInFloats = kGroupSize == 16;

// What a byte of 127 stands for, in a group of inputs with this largest magnitude.
template <int kGroupSize>
EBBTIDE_INLINE float input_range_for(float largest) {
  if constexpr (!kSumsInFloats<kGroupSize>) return largest;
  constexpr uint32_t kFraction = (1u << 23) - 1;
  constexpr uint32_t kFractionOf127 = __builtin_bit_cast(uint32_t, 127.0f) & kFraction;
  const uint32_t bits = __builtin_bit_cast(uint32_t, larger(largest, 1e-30f));
  const uint32_t exponent = (bits + kFraction - kFractionOf127) & ~kFraction;
  return __builtin_bit_cast(float, exponent + kFractionOf127);
}

// With sums in floats, its `scale` is the one that stands for zero, with room for 2^22 either way.
template <int kGroupSize>
EBBTIDE_INLINE InputGroup input_group(float scale, int first_sum, int second_sum) {
  if constexpr (!kSumsInFloats<kGroupSize>) return {scale, first_sum + second_sum, 0, 0};
  const float zero = scale * (3 << 22);
  return {zero, int32_t(__builtin_bit_cast(uint32_t, zero) + first_sum + second_sum), 0, 0};
}

EBBTIDE_INLINE Ints as_group_scale(Ints scale) { return (Ints)to_floats(scale); }

template <int kGroupSize, bool /*kScaleIsFloat*/>
EBBTIDE_INLINE Floats add_group_sum(Ints sum, Ints scale, Floats input_scale, Floats total) {
  if constexpr (kSumsInFloats<kGroupSize>) {
    return multiply_add((Floats)sum - input_scale, (Floats)scale, total);
  }
  return multiply_add(to_floats(sum) * (Floats)scale, input_scale, total);
}

}  // namespace ebbtide::EBBTIDE_ISA
