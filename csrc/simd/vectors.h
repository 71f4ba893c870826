// Vector types, and the operations that the compiler can express on any instruction set. The header
// of an instruction set defines EBBTIDE_LANES, includes this, and adds its multiplications.
#pragma once

#include "kernels/kernels.h"

namespace ebbtide::EBBTIDE_ISA {

constexpr int kLanes = EBBTIDE_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using WideHalves = uint16_t __attribute__((vector_size(4 * kLanes)));  // two to a lane

// Calls `work(index)` for each index below kCount, written out. An array that a real loop indexes
// cannot live in registers, and GCC's unroll pragma can slip to the enclosing loop.
template <int kCount, class Work>
EBBTIDE_INLINE void unrolled(Work&& work) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(work);
    work(kCount - 1);
  }
}

#define EBBTIDE_EACH(index) [&](int index) __attribute__((always_inline))

template <class Value>
EBBTIDE_INLINE Value load(const void* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Value>
EBBTIDE_INLINE void store(void* to, Value value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// Subtracting zero changes no float, not even -0, so this compiles to a bare broadcast.
EBBTIDE_INLINE Floats splat(float value) { return value - Floats{}; }

EBBTIDE_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// A NaN in `candidate` loses.
template <class Value>
EBBTIDE_INLINE Value larger(Value candidate, Value best) {
  return candidate > best ? candidate : best;
}

template <class Value>
EBBTIDE_INLINE Value smaller(Value candidate, Value best) {
  return candidate < best ? candidate : best;
}

EBBTIDE_INLINE Ints lane_numbers() {
  Ints numbers = {};
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// Combines the two halves of a vector, and then of the result, until one lane is left.
template <class Vector, class Combine>
EBBTIDE_INLINE float fold_lanes(Vector values, Combine combine) {
  if constexpr (sizeof(Vector) == 4 * sizeof(float)) {
    return combine(combine(values[0], values[2]), combine(values[1], values[3]));
  } else {
    typedef float Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half halves[2];
    store(halves, values);
    return fold_lanes(combine(halves[0], halves[1]), combine);
  }
}

EBBTIDE_INLINE float sum_of_lanes(Floats values) {
  return fold_lanes(values, [](auto a, auto b) { return a + b; });
}

// No lane may be NaN.
EBBTIDE_INLINE float max_of_lanes(Floats values) {
  return fold_lanes(values, [](auto a, auto b) { return larger(a, b); });
}

// The difference between the exponents' biases of float32 and float16, in a float's bits.
constexpr uint32_t kFloat16Rebias = (127u - 15u) << 23;

// To nearest, ties to even. The result is in the low half of each lane.
EBBTIDE_INLINE Words round_to_bf16(Floats values) {
  const Words bits = (Words)values;
  return (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
}

}  // namespace ebbtide::EBBTIDE_ISA
