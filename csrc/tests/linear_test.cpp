// Matrix products and embeddings against plain loops in double precision.
#include "runtime/ops/linear.h"

#include "tests/plain_weights.h"

namespace ebbtide::tests {
namespace {

void check_product(const Kernels& kernels, const Weights& weights, int num_rows, int num_outputs,
                   Epilogue epilogue, int num_threads, Nonlinearity nonlinearity) {
  const bool gated = epilogue == Epilogue::kGated;
  const int num_inputs = weights.num_inputs;
  const std::vector<float> inputs = random_values(size_t(num_rows) * num_inputs, 3);
  const std::vector<float> residual = random_values(size_t(num_rows) * num_outputs, 4);
  const bool is_activated = gated || epilogue == Epilogue::kActivated;
  const int output_bytes = is_activated ? kernels.activation_bytes : 4;
  Matrix input(inputs, num_inputs, kernels.activation_bytes);
  Matrix output(residual, num_outputs, output_bytes);
  ThreadPool pool(num_threads);
  Workers workers(kernels, pool);
  std::vector<float> partials(20'000, NAN);
  workers.partials = partials;
  run_linear(workers, {weights.packed, epilogue, input.rows(), output.rows(), nonlinearity},
             num_rows);

  for (int row = 0; row < num_rows; ++row) {
    const float* values = &inputs[size_t(row) * num_inputs];
    for (int column = 0; column < num_outputs; ++column) {
      double expected = weights.product(values, column);
      if (epilogue == Epilogue::kAdd) expected += residual[size_t(row) * num_outputs + column];
      if (is_activated) expected = plain_activation(nonlinearity, expected);
      if (gated) expected *= weights.product(values, num_outputs + column);
      const double tolerance = 2e-4 + std::abs(expected) * (output.rounding() + 1e-5);
      CHECK(std::abs(output.at(row, column) - expected) <= tolerance,
            "%d x %d x %d at (%d, %d): %g for %g", num_rows, num_outputs, num_inputs, row, column,
            output.at(row, column), expected);
    }
    for (int column = num_outputs; column < round_up(num_outputs, kStripWidth); ++column) {
      CHECK(output.at(row, column) == 0);
    }
  }

  Matrix alone(residual, num_outputs, output_bytes);
  for (int row = 0; row < num_rows; row += 1 + num_rows / 8) {
    run_linear(
        workers,
        {weights.packed, epilogue, input.rows().from(row), alone.rows().from(row), nonlinearity},
        1);
    for (int column = 0; column < num_outputs; ++column) {
      CHECK(alone.at(row, column) == output.at(row, column), "row %d of %d", row, num_rows);
    }
  }
}

void check_product(const Kernels& kernels, int num_rows, int num_outputs, int num_inputs,
                   Epilogue epilogue, int num_threads,
                   Nonlinearity nonlinearity = Nonlinearity::kSilu) {
  Weights weights(kernels, num_outputs, num_inputs, epilogue == Epilogue::kGated);
  check_product(kernels, weights, num_rows, num_outputs, epilogue, num_threads, nonlinearity);
  if (!kernels.takes_float16()) return;
  weights.to_float16(kernels, epilogue == Epilogue::kGated);
  check_product(kernels, weights, num_rows, num_outputs, epilogue, num_threads, nonlinearity);
}

KERNEL_TEST(a_product_is_right_at_every_row_count_and_equals_its_rows_done_alone) {
  for (int num_rows = 1; num_rows <= 20; ++num_rows) {
    check_product(kernels, num_rows, 130, 77, Epilogue(num_rows % 3), 1 + num_rows % 4);
  }
}

KERNEL_TEST(a_product_is_right_at_odd_shapes) {
  for (const Epilogue epilogue : {Epilogue::kStore, Epilogue::kAdd, Epilogue::kGated}) {
    check_product(kernels, 1, 1, 1, epilogue, 2);
    check_product(kernels, 5, 33, 1031, epilogue, 2);
    check_product(kernels, 13, 65, 1100, epilogue, 3);
    check_product(kernels, 3, 70, 1600, epilogue, 5);
    check_product(kernels, 40, 70, 1600, epilogue, 19);
    check_product(kernels, 27, 65, 600, epilogue, 1);
    check_product(kernels, 101, 70, 531, epilogue, 1);
    check_product(kernels, 193, 64, 10, epilogue, 2);
    check_product(kernels, 401, 161, 9, epilogue, 7);
  }
}

KERNEL_TEST(every_nonlinearity_is_right_with_and_without_a_gate) {
  using enum Nonlinearity;
  for (const Nonlinearity nonlinearity : {kSilu, kGelu, kGeluTanh, kRelu, kRelu2}) {
    check_product(kernels, 7, 150, 200, Epilogue::kActivated, 2, nonlinearity);
    check_product(kernels, 7, 150, 200, Epilogue::kGated, 2, nonlinearity);
  }
}

void check_embeddings(const Kernels& kernels, const PackedMatrix& table,
                      const std::vector<float>& expected) {
  const int width = table.num_inputs;
  for (int token = 0; token < int(expected.size()) / width; ++token) {
    Matrix output(1, width, 4);
    kernels.embed(table, token, output.rows().row<float>(0));
    for (int column = 0; column < round_up(width, kStripWidth); ++column) {
      CHECK(output.at(0, column) == (column < width ? expected[token * width + column] : 0),
            "token %d, column %d: %a", token, column, output.at(0, column));
    }
  }
}

KERNEL_TEST(an_embedding_is_its_row_of_the_packed_table) {
  for (const int width : {1, 37, 64}) {
    Weights table(kernels, 150, width, false);
    check_embeddings(kernels, table.packed, table.plain);
    if (!kernels.takes_float16()) continue;
    table.to_float16(kernels, false);
    check_embeddings(kernels, table.packed, table.plain);
  }
}

KERNEL_TEST(every_finite_float16_is_kept_as_it_is) {
  if (!kernels.takes_float16()) return;
  Weights table(kernels, 62, 1024, false);
  table.to_float16(kernels, false);
  std::vector<uint16_t> stored;
  std::vector<float> expected;
  for (int bits = 0; bits < 1 << 16; ++bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    if (exponent == 31) continue;
    const double size = std::ldexp(fraction + 1024 * (exponent > 0), std::max(exponent, 1) - 25);
    stored.push_back(uint16_t(bits));
    expected.push_back(float(bits >> 15 ? -size : size));
  }
  pack_rows(kernels, stored.data(), {0, 62, {}}, table.packed);
  check_embeddings(kernels, table.packed, expected);
}

KERNEL_TEST(floats_of_any_size_are_rounded_to_the_nearest_float16_of_their_row_s_scale) {
  if (!kernels.takes_float16()) return;
  constexpr int kRows = 40, kWidth = 333;
  Weights table(kernels, kRows, kWidth, false);
  table.to_float16(kernels, false);
  std::mt19937 random(5);
  std::vector<float> stored, expected;
  for (int row = 0; row < kRows; ++row) {
    const float scale = row == 0 ? 0 : std::ldexp(1.0f, 4 * row - 80);
    for (int column = 0; column < kWidth; ++column) {
      // 13 bits make many ties, and 45 octaves reach past the subnormals.
      const float size = std::ldexp(float(random() % 8192), 3 - int(random() % 45));
      const float value = column == 7 * row ? 65535.0f : random() % 2 ? size : -size;
      stored.push_back(value * scale);
      expected.push_back(rounded_to_float16(value / 2) * 2 * scale);
    }
  }
  pack_floats(kernels, stored.data(), {0, kRows, {}}, table.packed);
  check_embeddings(kernels, table.packed, expected);
}

}  // namespace
}  // namespace ebbtide::tests
