// Products with integer weights against plain loops in double precision.
#include "runtime/ops/linear.h"
#include "runtime/packing.h"
#include "tests/harness.h"

namespace ebbtide::tests {
namespace {

constexpr WeightFormat kBytes = {8, 0, false, true};
constexpr WeightFormat kStoredFormats[] = {
    {4, 32, false},
    {4, 32, true},
    {.bits = 4, .group_size = 32, .has_offsets = true, .spans_blocks = true},
    {5, 32, false},
    {5, 32, true},
    {6, 16, false}};

// A packed matrix, and the [output][input] values that it should stand for.
struct Weights {
  Weights(WeightFormat format, int num_outputs, int num_inputs) : num_outputs(num_outputs) {
    const int num_panels = divide_up(num_outputs, kPanelWidth);
    words.resize(size_t(num_panels) * format.lines_for(num_inputs) * kPanelWidth);
    packed = {words.data(), nullptr, num_panels, num_inputs, format};
  }

  void round_from(const Kernels& kernels, std::vector<float> values) {
    plain = std::move(values);
    std::vector<uint16_t> halves;
    for (const float value : plain) halves.push_back(to_bf16(value));
    const int cut = num_outputs / 3;  // loading packs a few rows at a time
    pack_rows(kernels, halves.data(), {0, cut, {}}, packed);
    pack_rows(kernels, halves.data() + cut * packed.num_inputs, {cut, num_outputs - cut, {}},
              packed);
  }

  // Random codes, but the first two rows hold only the highest and only the lowest.
  void fill_with_codes() {
    const WeightFormat& format = packed.format;
    const size_t width = packed.num_inputs;
    const size_t num_groups = num_outputs * width / format.group_size;
    std::vector<float> scales = random_values(num_groups, 1, 0.02f);
    std::vector<float> offsets = random_values(num_groups, 2, 0.05f);
    for (size_t group = 0; format.spans_blocks && group < num_groups; ++group) {
      const size_t first = group - group % (width / format.group_size) % format.block_groups();
      scales[group] = scales[first];
      offsets[group] = offsets[first];
    }
    std::mt19937 random(3);
    std::vector<uint8_t> codes;
    for (size_t at = 0; at < num_outputs * width; ++at) {
      codes.push_back((at < width ? ~0u : at < 2 * width ? 0 : random()) % (1 << format.bits));
      const size_t group = at / format.group_size;
      plain.push_back(scales[group] * float(codes.back() - (1 << (format.bits - 1))) +
                      (format.has_offsets ? offsets[group] : 0));
    }
    pack_groups(codes.data(), scales.data(), format.has_offsets ? offsets.data() : nullptr,
                {0, num_outputs, {}}, packed);
  }

  // Random codes, but the first two rows hold only codes 7 and 15. Scales span 11 octaves, and one
  // in each row is too small to count.
  void fill_through_table(bool are_neighbours, int num_fractions) {
    const size_t width = packed.num_inputs, size = packed.format.group_size, half = size / 2;
    std::mt19937 random(5);
    std::vector<float> scales(num_outputs * width / size);
    for (float& scale : scales) {
      scale = 8.0f + random() % num_fractions;
      scale = std::ldexp(scale, -10 - int(random() % 11));
      if (packed.format.table_is_wide && random() % 2) scale = -scale;
    }
    for (int row = 0; row < num_outputs; ++row) scales[row * width / size + row % 3] = 1e-20f;
    std::vector<float> factors;  // of few bits, so that the products stay exact
    for (int row = 0; row < num_outputs; ++row) factors.push_back(0.25f * float(1 + row % 7));
    std::vector<uint8_t> bytes(num_outputs * width / 2);
    for (size_t at = 0; at < num_outputs * width; ++at) {
      const int code = at < width ? 7 : at < 2 * width ? 15 : random() % 16;
      plain.push_back(factors[at / width] * scales[at / size] * packed.format.levels[code]);
      const size_t byte = are_neighbours ? at / 2 : at / size * half + at % half;
      bytes[byte] |= code << (are_neighbours ? at % 2 : at / half % 2) * 4;
    }
    pack_table_groups(bytes.data(), are_neighbours, scales.data(), factors.data(),
                      {0, num_outputs, {}}, packed);
  }

  // Random codes and multiples, but the first two rows hold only the extremes of both.
  void fill_spans() {
    const WeightFormat& format = packed.format;
    const size_t width = packed.num_inputs, num_blocks = packed.num_blocks();
    std::mt19937 random(6);
    const auto draw = [&](size_t at, int lowest, int count) {
      return lowest + int(at < width ? count - 1 : at < 2 * width ? 0 : random() % count);
    };
    const size_t num_units = format.unit_lines();
    std::vector<float> units = random_values(num_outputs * num_blocks * num_units, 7, 0.01f);
    std::vector<float> scales, offsets;
    std::vector<uint8_t> codes;
    for (size_t at = 0; at < num_outputs * width; ++at) {
      const size_t block = at / kBlockInputs;
      float* unit = &units[block * num_units];
      if (at % kBlockInputs == 0 && block % num_blocks % format.span_blocks > 0) {
        std::copy(unit - num_units, unit, unit);
      }
      if (at % format.group_size == 0) {
        scales.push_back(format.has_offsets ? draw(at, 0, 16) : draw(at, -128, 256));
        offsets.push_back(draw(at, 0, 16));
      }
      codes.push_back(draw(at, 0, 1 << format.bits));
      plain.push_back(format.has_offsets
                          ? unit[0] * scales.back() * codes.back() + unit[1] * offsets.back()
                          : unit[0] * scales.back() * (codes.back() - 4));
    }
    pack_spans(codes.data(), scales.data(), format.has_offsets ? offsets.data() : nullptr,
               units.data(), {0, num_outputs, {}}, packed);
  }

  int num_outputs;
  std::vector<float> plain;
  std::vector<uint32_t> words;
  PackedMatrix packed;
};

// Whole numbers with 127 in every group, which bytes hold exactly. The first two rows are the
// extremes, at which a sum would overflow if any did.
std::vector<float> exact_inputs(int num_rows, int width) {
  std::mt19937 random(4);
  std::vector<float> inputs;
  for (int row = 0; row < num_rows; ++row) {
    for (int at = 0; at < width; ++at) {
      const int value = row == 1 ? -127 : row == 0 || at % 16 == 0 ? 127 : random() % 255 - 127;
      inputs.push_back(float(value) / 64);
    }
  }
  return inputs;
}

// `tolerance` is a share of the product of the two vectors' lengths.
void check_product(const Kernels& kernels, const Weights& weights, const std::vector<float>& inputs,
                   double tolerance, int scratch_rows = 500) {
  const int width = weights.packed.num_inputs;
  const int num_rows = int(inputs.size()) / width;
  Matrix input(inputs, width, kernels.activation_bytes);
  Matrix output(num_rows, weights.num_outputs, 4);
  Matrix alone(1, weights.num_outputs, 4);
  std::vector<char> scratch(scratch_rows * weights.packed.format.input_stride(width), char(0xff));
  ThreadPool pool(1 + num_rows % 3);
  Workers workers(kernels, pool, scratch);
  run_linear(workers, {weights.packed, Epilogue::kStore, input.rows(), output.rows()}, num_rows);

  for (int row = 0; row < num_rows; ++row) {
    for (int column = 0; column < weights.num_outputs; ++column) {
      double expected = 0, input_squares = 0, weight_squares = 0;
      for (int at = 0; at < width; ++at) {
        const double value = inputs[row * width + at];
        const double weight = weights.plain[column * width + at];
        expected += value * weight;
        input_squares += value * value;
        weight_squares += weight * weight;
      }
      const double error = std::abs(output.at(row, column) - expected);
      CHECK(error <= tolerance * std::sqrt(input_squares * weight_squares),
            "%d bits, %d x %d at (%d, %d): %g for %g", weights.packed.format.bits, num_rows, width,
            row, column, output.at(row, column), expected);
    }
    for (int column = weights.num_outputs; column % kStripWidth; ++column) {
      CHECK(output.at(row, column) == 0);
    }
  }
  // Alone, and with each panel cut along its inputs.
  ThreadPool larger_pool(5);
  Workers splitting(kernels, larger_pool, scratch);
  std::vector<float> partials(20'000, NAN);
  splitting.partials = partials;
  for (int row = 0; row < num_rows; row += 1 + num_rows / 3) {
    run_linear(splitting, {weights.packed, Epilogue::kStore, input.rows().from(row), alone.rows()},
               1);
    for (int column = 0; column < weights.num_outputs; ++column) {
      CHECK(alone.at(0, column) == output.at(row, column), "row %d of %d", row, num_rows);
    }
  }
}

// The root mean square of what the embeddings lack, over that of the weights.
double embedding_error(const Kernels& kernels, const Weights& weights) {
  const int width = weights.packed.num_inputs;
  double errors = 0, squares = 0;
  for (int token = 0; token < weights.num_outputs; ++token) {
    Matrix output(1, width, 4);
    kernels.integers->embed(weights.packed, token, output.rows().row<float>(0));
    for (int at = 0; at < width; ++at) {
      const double expected = weights.plain[token * width + at];
      errors += std::pow(output.at(0, at) - expected, 2);
      squares += expected * expected;
    }
    for (int at = width; at % kStripWidth; ++at) CHECK(output.at(0, at) == 0);
  }
  return std::sqrt(errors / squares);
}

KERNEL_TEST(stored_codes_give_exact_products_and_embeddings) {
  int num_rows = 0;
  for (const WeightFormat& format : kStoredFormats) {
    Weights weights(format, 70, 352);
    weights.fill_with_codes();
    CHECK(embedding_error(kernels, weights) < 1e-4);
    for (const int rows : {++num_rows, 13}) {
      check_product(kernels, weights, exact_inputs(rows, 352), 1e-4);
    }
  }
}

// FP4's levels, and the widest that a table may have. The widths end at each place of a word of
// scales. Most have only powers of two, which may take another path among many rows.
KERNEL_TEST(codes_with_a_table_give_exact_products_and_embeddings) {
  constexpr WeightFormat kFormats[] = {
      {4, 32, false, false, true, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}},
      {4, 32, false, false, true, {9, -3, 5, 0, -7, 2, 11, 15, 1, -1, 4, -9, 13, -13, 7, -16}}};
  for (const int num_rows : {1, 2, 3, 4, 5, 6, 7, 9, 17}) {
    const int width = 320 + num_rows % 4 * 32;
    Weights weights(kFormats[num_rows / 2 % 2], 70, width);
    CHECK(weights.packed.format.has_kernel());
    weights.fill_through_table(/*are_neighbours=*/num_rows % 2, num_rows % 4 == 3 ? 8 : 1);
    CHECK(embedding_error(kernels, weights) < 1e-9);
    check_product(kernels, weights, exact_inputs(num_rows, width), 1e-6);
  }
}

KERNEL_TEST(a_table_with_groups_of_16_gives_exact_products_and_embeddings) {
  constexpr WeightFormat kFormat = {
      4, 16, false, false, true, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}};
  for (const int num_rows : {1, 2, 3, 4, 5, 6, 7, 17}) {
    const int width = 320 + num_rows % 4 * 16;
    Weights weights(kFormat, 70, width);
    weights.fill_through_table(/*are_neighbours=*/num_rows != 2, 8);
    CHECK(embedding_error(kernels, weights) < 1e-9);
    check_product(kernels, weights, exact_inputs(num_rows, width), 1e-6);
  }
}

// The widest levels are at codes 7 and 15. Its scales keep 15 bits of their row's largest.
KERNEL_TEST(a_wide_table_gives_exact_products_and_embeddings) {
  constexpr WeightFormat kFormat = {
      .bits = 4,
      .group_size = 32,
      .has_table = true,
      .levels = {-127, -104, -83, -65, -49, -35, -17, 127, 1, 13, 0, 38, 53, 64, 95, -128},
      .table_is_wide = true};
  static_assert(kFormat.has_kernel());
  for (const int num_rows : {1, 2, 3, 4, 5, 6, 7, 17}) {
    const int width = 320 + num_rows % 2 * 32;
    Weights weights(kFormat, 70, width);
    weights.fill_through_table(/*are_neighbours=*/num_rows % 3 == 0, 8);
    CHECK(embedding_error(kernels, weights) < 1e-4);
    check_product(kernels, weights, exact_inputs(num_rows, width), 1e-4);
  }
}

// The widths end within a span and within a slab, and at the end of both.
KERNEL_TEST(two_and_three_bits_give_exact_products_and_embeddings) {
  for (const int bits : {2, 3}) {
    for (const int num_rows : {1, 2, 3, 4, 5, 6, 7, 11, 17}) {
      const WeightFormat format = {.bits = bits,
                                   .group_size = 16,
                                   .has_offsets = bits == 2,
                                   .span_blocks = 1 << (num_rows + 1) % 3};
      CHECK(format.has_kernel());
      const int width = 320 + num_rows % 4 * 64;
      Weights weights(format, 70, width);
      weights.fill_spans();
      CHECK(embedding_error(kernels, weights) < 1e-7);
      check_product(kernels, weights, exact_inputs(num_rows, width), 1e-6);
    }
  }
}

// Each 16th input keeps its place, so that every group still has one of 127.
KERNEL_TEST(groups_may_be_of_inputs_in_any_order) {
  constexpr int kWidth = 352;
  Weights weights({4, 32, true}, 70, kWidth);
  weights.fill_with_codes();
  std::vector<int32_t> order;
  for (int at = 0; at < kWidth; ++at) order.push_back(at % 16 ? at * 7 % kWidth : at);
  const std::vector<float> stored = weights.plain;
  for (size_t at = 0; at < stored.size(); ++at) {
    weights.plain[at / kWidth * kWidth + order[at % kWidth]] = stored[at];
  }
  weights.packed.input_order = order.data();
  for (const int rows : {3, 13}) check_product(kernels, weights, exact_inputs(rows, kWidth), 1e-4);
}

KERNEL_TEST(rounded_weights_lose_no_more_than_their_bits_should) {
  const std::pair<WeightFormat, double> errors[] = {
      {kBytes, 0.011}, {{4, 32, false, true}, 0.084}, {{5, 32, false, true}, 0.042}};
  for (const auto& [format, error] : errors) {
    for (const int width : {1, 77, 1100}) {
      Weights weights(format, 35, width);
      weights.round_from(kernels, random_values(35 * width, 5, 0.1f));
      CHECK(embedding_error(kernels, weights) < error, "%d bits", format.bits);
      const double tolerance = 5 * (error + 0.01) / std::sqrt(width);
      check_product(kernels, weights, random_values(7 * width, 6), tolerance);
    }
  }
}

KERNEL_TEST(bytes_are_right_at_every_row_count_with_any_scratch) {
  Weights weights(kBytes, 130, 64);
  weights.round_from(kernels, random_values(130 * 64, 7));
  for (const int num_rows : {1, 2, 3, 4, 5, 6, 11, 200}) {
    check_product(kernels, weights, random_values(num_rows * 64, 8), 0.01, num_rows % 2 ? 4 : 500);
  }
}

// Wide enough for several slabs, with each number of rows that has a loop of its own.
KERNEL_TEST(rounded_groups_are_right_at_every_row_count) {
  for (const int bits : {4, 5}) {
    Weights weights({bits, 32, false, true}, 20, 600);
    weights.round_from(kernels, random_values(20 * 600, 12));
    for (const int num_rows : {2, 3, 4, 5, 6, 13, 23}) {
      check_product(kernels, weights, random_values(num_rows * 600, 13), 0.3 / (1 << bits));
    }
  }
}

// Inputs that are all equal once they are rotated add up any error that the weights have in common.
KERNEL_TEST(products_of_rounded_groups_lean_to_neither_side) {
  constexpr int kWidth = 1024, kOutputs = 128;
  for (const int bits : {4, 5}) {
    const WeightFormat format = {bits, 32, false, true};
    Weights level(format, 1, kWidth), weights(format, kOutputs, kWidth);
    const std::vector<uint8_t> codes(kWidth, (1 << (bits - 1)) + 1);
    const std::vector<float> scales(kWidth / 32, 1);
    pack_groups(codes.data(), scales.data(), nullptr, {0, 1, {}}, level.packed);
    std::vector<float> inputs(kWidth);
    kernels.integers->embed(level.packed, 0, inputs.data());
    for (float& input : inputs) input = rounded(input);
    weights.round_from(kernels, random_values(kOutputs * kWidth, 14));
    for (int row = 0; row < kOutputs; ++row) {
      kernels.integers->embed(weights.packed, row, &weights.plain[row * kWidth]);
    }
    check_product(kernels, weights, inputs, 0.003);  // a third of a byte in each would be 0.01
  }
}

// Unrotated, so that equal weights meet equal inputs at the ends of their ranges.
KERNEL_TEST(bytes_do_not_saturate) {
  Weights weights({8}, 2, 128);
  std::vector<float> values(128, 1);
  values.resize(256, -1);
  weights.round_from(kernels, values);
  check_product(kernels, weights, exact_inputs(3, 128), 0.01);
}

KERNEL_TEST(rotation_keeps_an_outlier_from_drowning_its_row) {
  std::vector<float> values = random_values(16 * 256, 9);
  for (int output = 0; output < 16; ++output) values[output * 256] = 0;
  std::vector<float> inputs = random_values(256, 10);
  inputs[0] = 128;  // with no rotation, the others would be rounded to whole numbers
  Weights weights(kBytes, 16, 256);
  weights.round_from(kernels, values);
  check_product(kernels, weights, inputs, 0.002);
}

KERNEL_TEST(zeros_give_zeros) {
  for (const WeightFormat& format : {kBytes, WeightFormat{4, 32, false, true}}) {
    Weights weights(format, 3, 70);
    std::vector<float> values = random_values(70, 11);
    values.resize(3 * 70);
    weights.round_from(kernels, values);
    values.resize(2 * 70);
    check_product(kernels, weights, values, 0.1);
  }
}

}  // namespace
}  // namespace ebbtide::tests
