// Norms and the other passes over a row against plain loops in double precision.
#include <numeric>

#include "tests/harness.h"

namespace ebbtide::tests {
namespace {

constexpr int kWidths[] = {1, 15, 112, 961};

void check_norm(const Kernels& kernels, int width, bool centered, NormResult result) {
  std::vector<float> values = random_values(width, 5, 0.3f);
  for (float& value : values) value += 2;  // far from the zeros of the padding
  Matrix input(values, width, 4);
  Matrix weight(random_values(width, 6), width, 4), bias(random_values(width, 7), width, 4);
  Matrix residual(random_values(width, 8), width, 4);
  const int output_bytes = result == NormResult::kActivations ? kernels.activation_bytes : 4;
  Matrix output = result == NormResult::kAdded ? residual : Matrix(1, width, output_bytes);
  const Norm norm = {weight.rows().row<float>(0), centered ? bias.rows().row<float>(0) : nullptr,
                     width, 0.01f};
  kernels.normalize(norm, input.rows().row<float>(0), result, output.rows().data);

  const double mean = centered ? std::accumulate(values.begin(), values.end(), 0.0) / width : 0;
  double squares = 0;
  for (const float value : values) squares += (value - mean) * (value - mean);
  for (int at = 0; at < width; ++at) {
    double expected = (values[at] - mean) * weight.at(0, at) / std::sqrt(squares / width + 0.01);
    if (centered) expected += bias.at(0, at);
    if (result == NormResult::kAdded) expected += residual.at(0, at);
    CHECK(std::abs(output.at(0, at) - expected) <= 2e-5 + std::abs(expected) * output.rounding(),
          "%d of %d: %g for %g", at, width, output.at(0, at), expected);
  }
  for (int at = width; at < round_up(width, kStripWidth); ++at) CHECK(output.at(0, at) == 0);
}

KERNEL_TEST(both_norms_are_right_at_any_width) {
  for (const int width : kWidths) {
    for (const auto result : {NormResult::kActivations, NormResult::kFloats, NormResult::kAdded}) {
      check_norm(kernels, width, false, result);
      check_norm(kernels, width, true, result);
    }
  }
}

KERNEL_TEST(a_row_is_added_and_made_into_activations) {
  for (const int width : kWidths) {
    Matrix first(random_values(width, 1), width, 4), second(random_values(width, 2), width, 4);
    Matrix sum = first, activations(1, width, kernels.activation_bytes);
    kernels.add_scaled(second.rows().row<float>(0), 0.5f, width, sum.rows().row<float>(0));
    kernels.to_activations(sum.rows().row<float>(0), width, activations.rows().data);
    for (int at = 0; at < round_up(width, kStripWidth); ++at) {
      const float expected = first.at(0, at) + second.at(0, at) / 2;
      CHECK(sum.at(0, at) == expected);
      CHECK(activations.at(0, at) ==
            (kernels.activation_bytes == 2 ? rounded(expected) : expected));
    }
  }
}

KERNEL_TEST(a_layers_input_uses_only_its_own_columns) {
  for (const int width : kWidths) {
    Matrix projected(random_values(3 * width + kStripWidth, 1), 3 * width + kStripWidth, 4);
    Matrix looked_up(random_values(3 * width + kStripWidth, 2), 3 * width + kStripWidth, 4);
    Matrix gate(random_values(width, 3), width, 4), weight(random_values(width, 4), width, 4);
    Matrix output(1, width, kernels.activation_bytes);
    const Norm norm = {weight.rows().row<float>(0), nullptr, width, 0.01f};
    kernels.gate_layer_input({norm, Nonlinearity::kSilu, 3, 0.7f}, gate.rows().row<float>(0),
                             projected.rows().row<float>(0) + width,
                             looked_up.rows().row<float>(0) + width, output.rows().data);
    double squares = 0;
    for (int at = 0; at < width; ++at) squares += std::pow(projected.at(0, width + at), 2);
    for (int at = 0; at < width; ++at) {
      const double normed =
          projected.at(0, width + at) * weight.at(0, at) / std::sqrt(squares / width + 0.01);
      const double opening = gate.at(0, at) / (1 + std::exp(-gate.at(0, at)));
      const double expected = opening * (normed + 3 * looked_up.at(0, width + at)) * 0.7;
      CHECK(std::abs(output.at(0, at) - expected) <= 5e-5 + std::abs(expected) * output.rounding(),
            "%d of %d: %g for %g", at, width, output.at(0, at), expected);
    }
    for (int at = width; at < round_up(width, kStripWidth); ++at) CHECK(output.at(0, at) == 0);
  }
}

KERNEL_TEST(capped_logits_follow_tanh) {
  std::vector<float> logits = random_values(2 * kPanelWidth, 3, 40);
  logits[0] = 1e30f;
  logits[1] = -1e30f;
  std::vector<float> capped = logits;
  kernels.cap_logits(capped.data(), int(capped.size()), 30);
  for (size_t at = 0; at < logits.size(); ++at) {
    CHECK(std::abs(capped[at] - 30 * std::tanh(logits[at] / 30.0)) < 2e-5, "%g", logits[at]);
  }
}

}  // namespace
}  // namespace ebbtide::tests
