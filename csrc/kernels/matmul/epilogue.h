// What becomes of a row of a panel's sums, whatever the format of the weights that gave them.
#pragma once

#include "kernels/exponential.h"
#include "kernels/matmul/lora.h"
#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

// x * sigmoid(y).
EBBTIDE_INLINE Floats times_sigmoid(Floats x, Floats y) {
  return x / (1.0f + exponential(smaller(-y, splat(80.0f))));
}

// x times the normal distribution function, within 2e-6. That function's tail is the eighth power
// of the polynomial with the least error in the result, up to 5.
EBBTIDE_INLINE Floats gelu(Floats x) {
  constexpr float kTerms[] = {-0.000191078946f, 0.00194078611f, -0.00111169668f,
                              -0.0317167393f,   -0.0914939269f, 0.917004043f};
  const Floats size = smaller((Floats)((Words)x & 0x7fffffffu), splat(5));
  Floats tail = splat(kTerms[0]);
  unrolled<5>(EBBTIDE_EACH(term) { tail = multiply_add(tail, size, splat(kTerms[term + 1])); });
  unrolled<3>(EBBTIDE_EACH(/*squaring*/) { tail *= tail; });
  return multiply_add(-size, tail, larger(Floats{}, x));
}

EBBTIDE_INLINE Floats activate(Nonlinearity nonlinearity, Floats x) {
  if (nonlinearity == Nonlinearity::kSilu) return times_sigmoid(x, x);
  if (nonlinearity == Nonlinearity::kRelu) return larger(Floats{}, x);
  if (nonlinearity == Nonlinearity::kRelu2) return larger(Floats{}, x) * larger(Floats{}, x);
  if (nonlinearity == Nonlinearity::kGelu) return gelu(x);
  // (1 + tanh(u)) / 2 is sigmoid(2u), and u is sqrt(2 / pi) * (x + 0.044715 x^3).
  return times_sigmoid(x, x * multiply_add(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

// A NaN passes both limits.
EBBTIDE_INLINE Floats clamped_swiglu(Clamp clamp, Floats gate, Floats up) {
  const Floats limit = splat(clamp.limit);
  gate = smaller(limit, gate);
  return times_sigmoid(gate, gate * clamp.gain) * (larger(-limit, smaller(limit, up)) + 1.0f);
}

EBBTIDE_INLINE bool gives_activations(Epilogue epilogue) {
  return epilogue == Epilogue::kGated || epilogue == Epilogue::kActivated;
}

// A panel's outputs are a few lines of each row, far apart, which the hardware does not foresee.
EBBTIDE_INLINE void prefetch_outputs(const MatmulTask& task, int first_row, int num_rows) {
  const int width = task.epilogue == Epilogue::kGated ? kPanelWidth / 2 : kPanelWidth;
  const int bytes = width * (gives_activations(task.epilogue) ? sizeof(Activation) : sizeof(float));
  for (int row = first_row; row < first_row + num_rows; ++row) {
    const char* output = task.output.row<char>(row) + size_t(task.panel) * bytes;
    for (int at = 0; at < bytes; at += kLineBytes) prefetch(output + at);
  }
}

EBBTIDE_INLINE void finish_sums(const MatmulTask& task, int row, const float* sums) {
  const float* bias = task.weight.bias;
  const auto sum_at = [&](int column) {
    const Floats sum = load<Floats>(sums + column);
    return bias ? sum + load<Floats>(bias + task.panel * kPanelWidth + column) : sum;
  };
  if (gives_activations(task.epilogue)) {
    const bool is_gated = task.epilogue == Epilogue::kGated;
    const int width = is_gated ? kPanelWidth / 2 : kPanelWidth;
    Activation* output = task.output.row<Activation>(row) + task.panel * width;
    for (int column = 0; column < width; column += kLanes) {
      Floats value = sum_at(column);
      if (task.clamp.limit > 0) {
        value = clamped_swiglu(task.clamp, value, sum_at(width + column));
      } else {
        value = activate(task.nonlinearity, value);
        if (is_gated) value *= sum_at(width + column);
      }
      store_activations(output + column, value);
    }
    return;
  }
  const float scale = task.scale;
  float* output = task.output.row<float>(row) + task.panel * kPanelWidth;
  for (int column = 0; column < kPanelWidth; column += kLanes) {
    Floats value = sum_at(column) * scale;
    if (task.epilogue == Epilogue::kAdd) value += load<Floats>(output + column);
    store(output + column, value);
  }
}

__attribute__((noinline)) inline void finish_adapted_row(const MatmulTask& task, int row,
                                                         const float* sums) {
  alignas(kLineBytes) float adapted[kPanelWidth];
  __builtin_memcpy(adapted, sums, sizeof adapted);
  lora_expand(task.lora[row], task.panel, adapted);
  finish_sums(task, row, adapted);
}

inline void finish_row(const MatmulTask& task, int row, const float* sums) {
  if (task.lora && task.lora[row].num_terms > 0) return finish_adapted_row(task, row, sums);
  finish_sums(task, row, sums);
}

}  // namespace ebbtide::EBBTIDE_ISA
