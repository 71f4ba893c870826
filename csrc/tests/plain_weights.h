// Random weights of 16 bits and nonlinearities, both as the kernels take them and in plain form.
#pragma once

#include <numbers>

#include "runtime/packing.h"
#include "tests/harness.h"

namespace ebbtide::tests {

inline double plain_activation(Nonlinearity nonlinearity, double x) {
  const double inner = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  if (nonlinearity == Nonlinearity::kGeluTanh) return x * (1 + std::tanh(inner)) / 2;
  if (nonlinearity == Nonlinearity::kGelu) return x * (1 + std::erf(x / std::sqrt(2))) / 2;
  if (nonlinearity == Nonlinearity::kRelu) return std::max(x, 0.0);
  if (nonlinearity == Nonlinearity::kRelu2) return x > 0 ? x * x : 0;
  return x / (1 + std::exp(-x));
}

// Random weights and a bias, both plain and packed. Gated ones have the ups after all the gates.
struct Weights {
  Weights(const Kernels& kernels, int num_outputs, int num_inputs, bool gated, unsigned seed = 1)
      : num_inputs(num_inputs),
        plain(random_values(size_t(num_outputs) * num_inputs * (1 + gated), seed, 0.2f)),
        plain_bias(random_values(num_outputs * (1 + gated), seed + 1)) {
    const int num_panels = divide_up(num_outputs * (1 + gated), kPanelWidth);
    words.resize(size_t(num_panels) * WeightFormat{}.lines_for(num_inputs) * kPanelWidth);
    bias.resize(num_panels * kPanelWidth);
    packed = {words.data(), bias.data(), num_panels, num_inputs};

    std::vector<uint16_t> halves;
    for (const float value : plain) halves.push_back(to_bf16(value));
    for (int part = 0; part <= int(gated); ++part) {
      const Placement placement = {part * kPanelWidth / 2, gated};
      const uint16_t* rows = halves.data() + size_t(part) * num_outputs * num_inputs;
      const int cut = num_outputs / 3;  // loading packs a few rows at a time
      pack_rows(kernels, rows, {0, cut, placement}, packed);
      pack_rows(kernels, rows + size_t(cut) * num_inputs, {cut, num_outputs - cut, placement},
                packed);
      for (int row = 0; row < num_outputs; ++row) {
        bias[placement.output_of(row)] = plain_bias[part * num_outputs + row];
      }
    }
  }

  // Gives the weights the bits that float16 has more, and packs them so.
  void to_float16(const Kernels& kernels, bool gated) {
    for (float& value : plain) value = rounded_to_float16(value * 1.37f);
    packed.format.is_float16 = true;
    words.assign(size_t(packed.num_panels) * packed.num_lines() * kPanelWidth, 0);
    packed.words = words.data();
    const int num_outputs = int(plain_bias.size()) / (1 + gated);
    for (int part = 0; part <= int(gated); ++part) {
      const float* rows = plain.data() + size_t(part) * num_outputs * num_inputs;
      pack_floats(kernels, rows, {0, num_outputs, {part * kPanelWidth / 2, gated}}, packed);
    }
  }

  double product(const float* input, int output) const {
    double sum = plain_bias[output];
    for (int index = 0; index < num_inputs; ++index) {
      sum += double(input[index]) * plain[size_t(output) * num_inputs + index];
    }
    return sum;
  }

  int num_inputs;
  std::vector<float> plain;
  std::vector<float> plain_bias;
  std::vector<uint32_t> words;
  std::vector<float> bias;
  PackedMatrix packed;
};

}  // namespace ebbtide::tests
