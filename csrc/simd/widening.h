// bf16 products for instruction sets that have none: each half of a pair of weights is widened in
// a register and meets a float32 activation.
#pragma once

// Such activations also serve float16, for which the instruction set gives `load_float16`.
#define EBBTIDE_FLOAT16

namespace ebbtide::EBBTIDE_ISA {

using Activation = float;
using Operand = Floats;
constexpr int kStepsPerPair = 2;

#ifndef EBBTIDE_OWN_INNER_LOOP

EBBTIDE_INLINE Operand load_weights(const uint32_t* pairs, int step, bool /*starts_line*/) {
  // Makes the compiler load a pair again for its second half. Keeping it would spill sums.
  asm volatile("" ::: "memory");
  const Words both = load<Words>(pairs);
  return (Floats)(step == 0 ? both << 16 : both & 0xffff0000u);
}

template <int kCount>
EBBTIDE_INLINE void accumulate_row(const Activation* pair, int step,
                                   const Operand (&weights)[kCount], Floats* sums) {
  const Floats input = splat(pair[step]);
  unrolled<kCount>(EBBTIDE_EACH(at) { sums[at] = multiply_add(input, weights[at], sums[at]); });
}

#endif

EBBTIDE_INLINE void store_activations(Activation* to, Floats values) { store(to, values); }

EBBTIDE_INLINE void store_activations(Activation* to, Floats first, Floats second) {
  store(to, first);
  store(to + kLanes, second);
}

}  // namespace ebbtide::EBBTIDE_ISA
