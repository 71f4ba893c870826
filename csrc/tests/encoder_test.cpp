// An encoder's products and attention against plain loops in double precision.
#include "kernels/encoder/bounded.h"
#include "runtime/encoder/steps.h"
#include "runtime/ops/linear.h"
#include "tests/plain_weights.h"

namespace ebbtide::tests {
namespace {

double length_of(const float* values, int count) {
  double squares = 0;
  for (int at = 0; at < count; ++at) squares += double(values[at]) * values[at];
  return std::sqrt(squares);
}

// Rows 0 to 3 of the inputs are those of the weights, which takes each sum to its bound: a constant
// row, a single value, a single pair, and a random row. Row 4 is zero.
void check_bounded_product(const Kernels& kernels, int bits, int num_rows, int width,
                           Epilogue epilogue) {
  constexpr int kOutputs = 70;
  Weights weights(kernels, kOutputs, width, false);
  std::fill_n(weights.plain.begin(), width, -0.3f);
  std::fill_n(weights.plain.begin() + width, 2 * width, 0.0f);
  weights.plain[width] = weights.plain[2 * width] = weights.plain[2 * width + 1] = 2;
  std::vector<float> inputs = random_values(size_t(num_rows) * width, 3);
  std::copy_n(weights.plain.begin(), 4 * width, inputs.begin());
  std::fill_n(inputs.begin() + 4 * width, width, 0.0f);
  PackedMatrix matrix = weights.packed;
  matrix.format = {.bits = bits, .is_bounded = true};
  std::vector<uint32_t> words(size_t(matrix.num_panels) * matrix.num_lines() * kPanelWidth);
  matrix.words = words.data();
  pack_floats(kernels, weights.plain.data(), {0, kOutputs, {}}, matrix);

  const std::vector<float> residual = random_values(size_t(num_rows) * kOutputs, 4);
  Matrix input(inputs, width, 4), output(residual, kOutputs, 4), alone(residual, kOutputs, 4);
  ThreadPool pool(3);
  std::vector<char> quantized(num_rows * matrix.format.input_stride(width), char(0x7f));
  std::vector<float> partials(4000, NAN);
  Workers workers(kernels, pool, quantized);
  workers.partials = partials;
  const Nonlinearity nonlinearity = bits == 8 ? Nonlinearity::kSilu : Nonlinearity::kGelu;
  run_linear(workers, {matrix, epilogue, input.rows(), output.rows(), nonlinearity}, num_rows);
  for (int row = 0; row < num_rows; ++row) {
    const Rows from = input.rows().from(row), to = alone.rows().from(row);
    run_linear(workers, {matrix, epilogue, from, to, nonlinearity}, 1);
    const float* values = &inputs[size_t(row) * width];
    for (int column = 0; column < kOutputs; ++column) {
      double expected = weights.product(values, column);
      if (epilogue == Epilogue::kAdd) expected += residual[row * kOutputs + column];
      if (epilogue == Epilogue::kActivated) expected = plain_activation(nonlinearity, expected);
      const double bound =
          length_of(values, width) * length_of(&weights.plain[column * width], width);
      // Errors cancel, unless the rows have few values or those are equal.
      const double share = bits == 8 ? 0.03 : 3e-5 * std::sqrt(width);
      const double uncancelled = row < 3 || column < 3 ? 1 : 3 / std::sqrt(width);
      CHECK(std::abs(output.at(row, column) - expected) <= 1e-5 + bound * share * uncancelled,
            "%d bits, %d inputs, at (%d, %d): %g for %g", bits, width, row, column,
            output.at(row, column), expected);
      CHECK(alone.at(row, column) == output.at(row, column));
    }
  }
}

KERNEL_TEST(a_bounded_product_is_right_at_its_bounds_and_equals_its_rows_done_alone) {
  if (!kernels.bounded) return;
  for (const int bits : {16, 8}) {
    if (bits == 8 && std::strcmp(kernels.name, "avx2") != 0) continue;
    check_bounded_product(kernels, bits, 5, 3, Epilogue::kStore);
    check_bounded_product(kernels, bits, 7, 77, Epilogue::kActivated);
    check_bounded_product(kernels, bits, 12, 128, Epilogue::kAdd);
    check_bounded_product(kernels, bits, 8, 1100, Epilogue::kStore);
  }
}

struct Heads {
  int num_heads, num_kv_heads, size;
  int window, lookahead;
  int bias_reach = 0;

  int width() const { return num_heads * size; }
  int qkv_width() const { return (num_heads + 2 * num_kv_heads) * size; }
  // In units of ln 2, by the key's position less the query's.
  float bias(int head, int distance) const {
    return bias_reach ? std::sin(float(head + std::clamp(distance, -bias_reach, bias_reach))) : 0;
  }
};

std::vector<float> attend_packed(const Kernels& kernels, const Heads& heads, bool is_bounded,
                                 std::vector<int> lengths, float* qkv, int wave_rows,
                                 int num_threads) {
  using namespace encoder;
  AttentionLayer layer = {.cache = {.block_size = kTileTokens,
                                    .num_kv_heads = heads.num_kv_heads,
                                    .head_size = heads.size,
                                    .window = heads.window},
                          .num_heads = heads.num_heads,
                          .scale = 0.25f};
  std::vector<float> bias;
  for (int head = 0; head < heads.num_heads; ++head) {
    for (int at = -heads.bias_reach; at <= heads.bias_reach; ++at) {
      bias.push_back(heads.bias(head, is_bounded ? -at : at));
    }
  }
  layer.relative_bias = heads.bias_reach ? bias.data() : nullptr;
  layer.bias_reach = heads.bias_reach;
  const Sequences sequences(lengths);
  const int num_rows = sequences.num_rows();
  const size_t tile_bytes = kTileTokens * BoundedKv{nullptr, 0, heads.size}.token_bytes();
  Matrix rows(wave_rows, heads.qkv_width(), 4), queries(num_rows, heads.qkv_width(), 4);
  Matrix kv(int(sequences.tiles.size()), int(heads.num_kv_heads * tile_bytes / 4), 4);
  Matrix output(num_rows, heads.width(), kernels.activation_bytes);
  const Tensor in_rows = {0, rows.rows().stride}, in_queries = {1, queries.rows().stride, true};
  const Tensor in_kv = {2, kv.rows().stride, true}, in_output = {3, output.rows().stride, true};

  ThreadPool pool(num_threads);
  Program program(kernels, pool, wave_rows);
  program.add_phase(1);
  program.add(read_input(0, in_rows), 1);
  program.add(split_qkv(layer, is_bounded, in_rows, {}, in_queries, in_kv), 1);
  program.add_phase(1);
  program.add(attend(layer, is_bounded, heads.lookahead, in_queries, in_kv, in_output), 1);
  const std::vector<char*> rooms = {rows.rows().data, queries.rows().data, kv.rows().data,
                                    output.rows().data};
  program.start({lengths, {}, {{qkv, heads.qkv_width()}}, rooms, 1, {}, {}});
  while (program.advance(0) == Progress::kPaused) continue;
  std::vector<float> results;
  for (int at = 0; at < num_rows * heads.width(); ++at) {
    results.push_back(output.at(at / heads.width(), at % heads.width()));
  }
  return results;
}

// Of one head of one query. `qkv` starts at its sequence.
std::vector<double> attend_plainly(const Heads& heads, const float* qkv, int length, int position,
                                   int head) {
  const int kv_head = head / (heads.num_heads / heads.num_kv_heads);
  const float* query = qkv + position * heads.qkv_width() + head * heads.size;
  std::vector<double> sums(heads.size);
  double total = 0;
  const int first = heads.window ? std::max(position + 1 - heads.window, 0) : 0;
  for (int other = first; other < length && other - position <= heads.lookahead; ++other) {
    const float* key = qkv + other * heads.qkv_width() + heads.width() + kv_head * heads.size;
    const float* value = key + heads.num_kv_heads * heads.size;
    double score = 0;
    for (int at = 0; at < heads.size; ++at) score += double(query[at]) * key[at];
    const double weight = std::exp(score / 4) * std::exp2(heads.bias(head, other - position));
    total += weight;
    for (int at = 0; at < heads.size; ++at) sums[at] += weight * value[at];
  }
  for (double& sum : sums) sum /= total;
  return sums;
}

void check_attention(const Kernels& kernels, const Heads& heads, const std::vector<int>& lengths) {
  const encoder::Sequences sequences(lengths);
  std::vector<float> qkv = random_values(size_t(sequences.num_rows()) * heads.qkv_width(), 7);
  // Equal scores and the largest values take a run's integer sums to their bound.
  std::fill_n(qkv.begin(), lengths[0] * heads.qkv_width(), -0.99609375f);
  for (int is_bounded = 0; is_bounded <= (kernels.bounded != nullptr); ++is_bounded) {
    const auto results = attend_packed(kernels, heads, is_bounded, lengths, qkv.data(), 50, 3);
    for (int row = 0; row < sequences.num_rows(); row += 3) {
      const int sequence = sequences.of_row(row), start = sequences.starts[sequence];
      const int head = row / 3 % heads.num_heads;
      const std::vector<double> expected = attend_plainly(heads, &qkv[start * heads.qkv_width()],
                                                          lengths[sequence], row - start, head);
      for (int at = 0; at < heads.size; ++at) {
        const float result = results[row * heads.width() + head * heads.size + at];
        CHECK(std::abs(result - expected[at]) < (kernels.takes_float16() ? 3e-3 : 4e-2),
              "heads of %d, bounded %d, row %d: %g for %g", heads.size, is_bounded, row, result,
              expected[at]);
      }
    }
    const int start = sequences.starts[lengths.size() - 1];
    const auto alone = attend_packed(kernels, heads, is_bounded, {lengths.back()},
                                     &qkv[start * heads.qkv_width()], 1000, 1);
    CHECK(std::equal(alone.begin(), alone.end(), results.begin() + start * heads.width()));
  }
}

KERNEL_TEST(packed_sequences_attend_within_themselves_with_the_bits_that_they_have_alone) {
  constexpr int kAll = 1 << 30;
  check_attention(kernels, {2, 2, 32, 0, kAll, 9}, {65, 1, 38});
  check_attention(kernels, {1, 1, 72, 0, kAll}, {2, 67});
  check_attention(kernels, {3, 1, 10, 0, 0}, {3, 70});
  check_attention(kernels, {1, 1, 16, 8, 7}, {5, 270});
}

}  // namespace
}  // namespace ebbtide::tests
