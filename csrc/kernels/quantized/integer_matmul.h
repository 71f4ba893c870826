// Rows of quantised inputs times one panel of integer weights, with the epilogue.
#pragma once

#include "kernels/matmul/matmul.h"

namespace ebbtide::EBBTIDE_ISA {

#ifndef EBBTIDE_OWN_INTEGER_LOOP

EBBTIDE_INLINE void accumulate_bytes(const int8_t* quad, const Ints (&weights)[kWeightsHeld],
                                     Ints* sums) {
  const Ints inputs = Ints{} + load<int32_t>(quad);
  unrolled<kWeightsHeld>(EBBTIDE_EACH(at) { sums[at] = dot_bytes(inputs, weights[at], sums[at]); });
}

template <int kCount>
EBBTIDE_INLINE void accumulate_codes(const int8_t* quad, const Ints (&codes)[kCount], Ints* sums) {
  const Ints inputs = Ints{} + load<int32_t>(quad);
  unrolled<kCount>(EBBTIDE_EACH(at) { sums[at] = dot_codes(codes[at], inputs, sums[at]); });
}

#endif

// How a tile multiplies a line of quads of signed bytes.
struct ByteProducts {
  using Sum = int32_t;
  using Sums = Ints;
  using Input = int8_t;
  using Weights = Ints;
  static constexpr int kLineInputs = 4;
  static constexpr int kSteps = 1;
  static constexpr bool kWeightsAreSigned = true;

  static EBBTIDE_INLINE Ints read(const uint32_t* words, int /*step*/, int /*place*/) {
    return load<Ints>(words);
  }
  static EBBTIDE_INLINE void accumulate(const Input* quad, int /*step*/,
                                        const Ints (&weights)[kWeightsHeld], Ints* sums) {
    accumulate_bytes(quad, weights, sums);
  }
};

// Where one group spans the row, it comes after the bytes, which so start a cache line.
EBBTIDE_INLINE InputGroup whole_row_group(const MatmulTask& task, int row) {
  return load<InputGroup>(task.input.row<char>(row) + task.weight.num_blocks() * kBlockInputs);
}

inline void matmul_bytes(const MatmulTask& task) {
  const HeaderLine<float> scales(task, 0);
  const HeaderLine<uint32_t> weight_sums(task, 1);
  const auto finish = [&](int row, const int32_t* sums) {
    const float input_scale = whole_row_group(task, row).scale;
    alignas(kLineBytes) float values[kPanelWidth];
    for (int at = 0; at < kPanelWidth; at += kLanes) {
      const Words sum = load<Words>(sums + at) - load<Words>(weight_sums.values + at) * kInputBias;
      store(values + at, to_floats((Ints)sum) * load<Floats>(scales.values + at) * input_scale);
    }
    finish_row(task, row, values);
  };
  multiply_panel<ByteProducts>(task, finish);
}

}  // namespace ebbtide::EBBTIDE_ISA
