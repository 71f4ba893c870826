// RoPE, the cache write and attention against plain loops, over a cache whose free space is NaN.
#include "runtime/ops/attention.h"

#include <algorithm>
#include <numbers>
#include <numeric>
#include <utility>

#include "tests/harness.h"

namespace ebbtide::tests {
namespace {

struct Shape {
  int num_heads;
  int num_kv_heads;
  int head_size;
  int window;
  int length;
  float rotated_share = 1;  // of a head
  float soft_cap = 0;
  bool has_norms = false;
  int element_bytes = 2;
  AttentionGate gate = AttentionGate::kNone;
  KvInRow kv_in_row = KvInRow::kKeysAndValues;  // the others leave room unused, and have no gates
  bool norms_values = false;
  bool has_sinks = false;
  float query_scale_beta = 0;
  bool is_float16 = false;
  std::vector<std::pair<int, int>> images = {};  // the first position of each, and its end

  int last_visible(int position) const {
    for (const auto& [first, end] : images) {
      if (first <= position && position < end) return end - 1;
    }
    return position;
  }
  bool rotates_keys() const { return element_bytes == 1 && head_size > 48; }
  int query_width() const { return num_heads * head_size; }
  int gates_start() const { return (num_heads + 2 * num_kv_heads) * head_size; }
  // Gates for heads leave the rest of their room unused.
  int qkv_width() const { return gates_start() + (gate != AttentionGate::kNone) * query_width(); }
};

// The kernels count scores in units of ln 2, where this adds no rounding of its own.
constexpr float kScale = 0.25f * std::numbers::ln2_v<float>;
constexpr float kRopeScale = 1.1f;
constexpr float kEpsilon = 0.01f;
constexpr int kQueryScalePeriod = 9;
// From one that takes no weight to one that takes it all.
constexpr float kSinks[] = {-200, 0.5f, 4, 200};

std::vector<float> norm_weights(const Shape& shape, bool of_keys) {
  return random_values(shape.head_size, 20 + of_keys);
}

std::vector<float> frequencies_of(const Shape& shape) {
  std::vector<float> frequencies;
  for (int index = 0; index < int(shape.head_size * shape.rotated_share) / 2; ++index)
    frequencies.push_back(std::pow(0.7f, index));
  return frequencies;
}

// Runs the sequence through the kernels in chunks of the given sizes, the last size repeating.
std::vector<float> attend(const Kernels& kernels, const Shape& shape, const std::vector<float>& qkv,
                          std::vector<int> chunks, int block_size, int num_threads) {
  const std::vector<float> frequencies = frequencies_of(shape);
  KvLayer cache = {.blocks_per_page = 3,
                   .block_size = block_size,
                   .num_kv_heads = shape.num_kv_heads,
                   .head_size = shape.head_size,
                   .window = shape.window,
                   .element_bytes = shape.element_bytes,
                   .is_float16 = shape.is_float16};
  cache.block_bytes = cache.layer_bytes();
  cache.page_bytes = cache.blocks_per_page * cache.block_bytes + 64;
  std::vector<int32_t> blocks(divide_up(shape.length, block_size));
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937(block_size));
  std::vector<char> memory(divide_up(int(blocks.size()), 3) * cache.page_bytes, char(0xff));
  cache.data = memory.data();

  AttentionLayer layer = {cache, shape.num_heads, kScale, int(frequencies.size()), shape.soft_cap};
  layer.gate = shape.gate;
  layer.kv_in_row = shape.kv_in_row;
  if (shape.norms_values) layer.value_norm_epsilon = kEpsilon;
  if (shape.has_sinks) layer.sinks = kSinks;
  layer.query_scale_beta = shape.query_scale_beta;
  layer.query_scale_period = kQueryScalePeriod;
  const std::vector<float> query_norm = norm_weights(shape, false);
  const std::vector<float> key_norm = norm_weights(shape, true);
  if (shape.has_norms) {
    layer.query_norm = query_norm.data();
    layer.key_norm = key_norm.data();
    layer.norm_epsilon = kEpsilon;
  }

  ThreadPool pool(num_threads);
  Workers workers(kernels, pool);
  Matrix rows(qkv, shape.qkv_width(), 4);
  Matrix writer_rows(qkv, shape.qkv_width(), 4);
  Matrix angles(shape.length, shape.head_size, 4);
  Matrix output(shape.length, shape.query_width(), kernels.activation_bytes);
  const std::vector<int32_t> tokens(shape.length, 0);
  std::vector<float> partials(20'000, NAN);
  workers.partials = partials;
  const int32_t slot = 0;
  int32_t start = 0;
  for (size_t turn = 0; start < shape.length; ++turn) {
    const int wanted = std::min(chunks[std::min(turn, chunks.size() - 1)], shape.length - start);
    const int32_t count = shape.last_visible(start + wanted - 1) + 1 - start;
    // Blocks behind the window have been given away, and reading them would go out of bounds.
    std::fill_n(blocks.begin(), cache.first_visible(start) / block_size, 1 << 28);
    Batch batch = {};
    batch.tokens = {tokens.data(), 1, tokens.size()};
    batch.blocks = {{blocks.data(), 1, blocks.size()}};
    batch.slots = {&slot, 1};
    batch.starts = {&start, 1};
    batch.counts = {&count, 1};
    for (const auto& [first, end] : shape.images) {
      if (first >= start && end <= start + count)
        batch.images.push_back({first - start, end - first, nullptr, 0});
    }
    const Step step(batch, shape.length, 0, 1);
    Attention attention = {
        layer, 0, rows.rows().from(start), angles.rows(), output.rows().from(start), false};
    attention.bidirectional_images = true;
    compute_angles(workers, step, frequencies, kRopeScale, angles.rows());
    if (shape.kv_in_row == KvInRow::kNone) {
      Attention writer = attention;
      writer.layer.kv_in_row = KvInRow::kKeysAndValues;
      writer.qkv = writer_rows.rows().from(start);
      run_cache_write(workers, step, writer);
      for (int row = start; row < start + count; ++row) {
        float* floats = rows.rows().row<float>(row);
        std::fill(floats + shape.query_width(), floats + shape.qkv_width(), NAN);
      }
    }
    run_cache_write(workers, step, attention);
    run_attention(workers, step, attention);
    start += count;
  }

  std::vector<float> result;
  for (int row = 0; row < shape.length; ++row) {
    for (int column = 0; column < round_up(shape.query_width(), kStripWidth); ++column) {
      if (column < shape.query_width()) {
        result.push_back(output.at(row, column));
      } else {
        CHECK(output.at(row, column) == 0);
      }
    }
  }
  return result;
}

void normalize_heads(const Shape& shape, std::vector<float>& qkv) {
  for (int head = 0; head < shape.num_heads + shape.num_kv_heads; ++head) {
    const std::vector<float> weights = norm_weights(shape, head >= shape.num_heads);
    for (int position = 0; position < shape.length; ++position) {
      float* elements = &qkv[size_t(position) * shape.qkv_width() + head * shape.head_size];
      const double squares =
          std::inner_product(elements, elements + shape.head_size, elements, 0.0);
      const double scale = 1 / std::sqrt(squares / shape.head_size + kEpsilon);
      for (int index = 0; index < shape.head_size; ++index)
        elements[index] *= scale * weights[index];
    }
  }
}

void make_values(const Shape& shape, std::vector<float>& qkv) {
  const int kv_width = shape.num_kv_heads * shape.head_size;
  for (size_t row = 0; row < qkv.size(); row += shape.qkv_width()) {
    for (int start = 0; start < kv_width; start += shape.head_size) {
      const float* key = &qkv[row + shape.query_width() + start];
      const std::span<float> value(&qkv[row + shape.query_width() + kv_width + start],
                                   shape.head_size);
      if (shape.kv_in_row == KvInRow::kKeys) std::copy_n(key, shape.head_size, value.begin());
      if (!shape.norms_values) continue;
      const double squares = std::inner_product(value.begin(), value.end(), value.begin(), 0.0);
      for (float& element : value) element /= std::sqrt(squares / shape.head_size + kEpsilon);
    }
  }
}

std::vector<float> rotated(const Shape& shape, std::vector<float> qkv) {
  make_values(shape, qkv);
  if (shape.has_norms) normalize_heads(shape, qkv);
  const std::vector<float> frequencies = frequencies_of(shape);
  const size_t half = frequencies.size();
  for (int position = 0; position < shape.length; ++position) {
    for (size_t index = 0; index < half; ++index) {
      const float cosine = std::cos(position * frequencies[index]) * kRopeScale;
      const float sine = std::sin(position * frequencies[index]) * kRopeScale;
      for (int head = 0; head < shape.num_heads + shape.num_kv_heads; ++head) {
        float* pair = &qkv[size_t(position) * shape.qkv_width() + head * shape.head_size + index];
        const float first = std::exchange(pair[0], pair[0] * cosine - pair[half] * sine);
        pair[half] = pair[half] * cosine + first * sine;
      }
    }
  }
  return qkv;
}

// Rounds keys and values as the cache does. Keys that it rotates first are left exact.
std::vector<float> cached(const Shape& shape, std::vector<float> qkv) {
  const int first_value = shape.num_heads + shape.num_kv_heads;
  for (size_t start = 0; start < qkv.size(); start += shape.head_size) {
    const int head = int(start % shape.qkv_width()) / shape.head_size;
    if (head < (shape.rotates_keys() ? first_value : shape.num_heads)) continue;
    if (head >= first_value + shape.num_kv_heads) continue;
    const std::span<float> elements(&qkv[start], shape.head_size);
    float largest = 0;
    for (const float element : elements) largest = std::max(largest, std::abs(element));
    float scale = rounded(largest / 127);
    if (scale < largest / 127) scale = from_bf16(to_bf16(scale) + 1);
    for (float& element : elements) {
      const float code = std::nearbyint(element * (1 / scale));
      const float in_16_bits = shape.is_float16 ? rounded_to_float16(element) : rounded(element);
      element = shape.element_bytes == 2 ? in_16_bits : code * scale;
    }
  }
  return qkv;
}

std::vector<double> plain_attention(const Shape& shape, const std::vector<float>& qkv, int position,
                                    int head, bool rounds_queries) {
  const auto element = [&](int token, int any_head, int index) {
    return qkv[size_t(token) * shape.qkv_width() + any_head * shape.head_size + index];
  };
  const int key_head = shape.num_heads + head / (shape.num_heads / shape.num_kv_heads);
  std::vector<double> query;
  for (int index = 0; index < shape.head_size; ++index) {
    const float growth = shape.query_scale_beta * std::log(1.0f + position / kQueryScalePeriod);
    const float value = element(position, head, index) * (1 + growth);
    query.push_back(kScale * (rounds_queries ? rounded(value) : value));
  }
  std::vector<double> sums(shape.head_size);
  double total = shape.has_sinks ? std::exp(double(kSinks[head])) : 0;
  for (int token = shape.last_visible(position);
       token >= 0 && (!shape.window || position - token < shape.window); --token) {
    double score = 0;
    for (int index = 0; index < shape.head_size; ++index)
      score += query[index] * element(token, key_head, index);
    if (shape.soft_cap > 0) score = shape.soft_cap * std::tanh(score / shape.soft_cap);
    const double weight = std::exp(score);
    total += weight;
    for (int index = 0; index < shape.head_size; ++index) {
      sums[index] += weight * element(token, key_head + shape.num_kv_heads, index);
    }
  }
  for (double& sum : sums) sum /= total;
  for (int index = 0; shape.gate != AttentionGate::kNone && index < shape.head_size; ++index) {
    const int gate = shape.gate == AttentionGate::kHead ? head : head * shape.head_size + index;
    sums[index] /= 1 + std::exp(-element(position, 0, shape.gates_start() + gate));
  }
  return sums;
}

double tolerance_of(const Kernels& kernels, const Shape& shape) {
  // Here the reference does not round its keys, and a score adds up their errors.
  if (shape.rotates_keys()) return 0.008 * std::sqrt(shape.head_size);
  // A norm's last bit can tip a key to the next number that the cache holds.
  if (kernels.activation_bytes == 2 || shape.has_norms || shape.norms_values) return 0.02;
  return shape.element_bytes == 1 || shape.is_float16 ? 1e-3 : 1e-4;
}

void check_attention(const Kernels& kernels, const Shape& shape, const std::vector<float>& qkv) {
  const std::vector<float> whole = attend(kernels, shape, qkv, {shape.length}, 16, 1);

  const bool bf16_operands = kernels.activation_bytes == 2 && shape.element_bytes == 2;
  const double tolerance = tolerance_of(kernels, shape);
  const std::vector<float> turned = cached(shape, rotated(shape, qkv));
  for (int position = 0; position < shape.length; position += position < 260 ? 3 : 17) {
    for (int head = 0; head < shape.num_heads; ++head) {
      const std::vector<double> expected =
          plain_attention(shape, turned, position, head, bf16_operands);
      const float* found = &whole[size_t(position) * shape.query_width() + head * shape.head_size];
      for (int index = 0; index < shape.head_size; ++index) {
        CHECK(std::abs(found[index] - expected[index]) <= tolerance,
              "position %d, head %d of size %d: %g for %g", position, head, shape.head_size,
              found[index], expected[index]);
      }
    }
  }
  // Many threads and few tokens at a time split each context by span.
  CHECK(attend(kernels, shape, qkv, {7, 1, 1, 18, shape.length - 35, 1, 1, 3}, 32, 3) == whole);
  CHECK(attend(kernels, shape, qkv, {1, 5, 23}, 128, 2) == whole);
}

void check_attention(const Kernels& kernels, Shape shape) {
  const std::vector<float> qkv = random_values(size_t(shape.length) * shape.qkv_width(), 7);
  for (const int element_bytes : {2, 1}) {
    shape.element_bytes = element_bytes;
    check_attention(kernels, shape, qkv);
  }
  if (!kernels.takes_float16()) return;
  shape.element_bytes = 2;
  shape.is_float16 = true;
  check_attention(kernels, shape, qkv);
}

KERNEL_TEST(a_float16_cache_holds_its_largest_value_for_one_that_overflows) {
  if (!kernels.takes_float16()) return;
  Shape shape = {1, 1, 48, 0, 21, /*rotated_share=*/0};
  shape.is_float16 = true;
  std::vector<float> qkv(size_t(shape.length) * shape.qkv_width(), -1e6f);
  for (size_t row = 0; row < qkv.size(); row += shape.qkv_width()) {
    std::fill_n(&qkv[row], shape.query_width(), 0.0f);
  }
  for (const float found : attend(kernels, shape, qkv, {shape.length}, 16, 1)) {
    CHECK(std::abs(found + 65504) < 0.1, "%g", found);
  }
}

// Unrotated, such a key would leave its other elements five codes each way.
KERNEL_TEST(an_8_bit_cache_keeps_keys_that_have_an_outlier) {
  const Shape shape = {2, 1, 80, 0, 40, /*rotated_share=*/0, 0, false, /*element_bytes=*/1};
  std::vector<float> qkv = random_values(size_t(shape.length) * shape.qkv_width(), 8);
  for (size_t row = 0; row < qkv.size(); row += shape.qkv_width()) {
    qkv[row + 70] = qkv[row + shape.head_size + 70] = 0;
    qkv[row + shape.query_width() + 70] = 24;
  }
  check_attention(kernels, shape, qkv);
}

// The largest sums that integers must hold, and heads that have no scale.
KERNEL_TEST(an_8_bit_cache_takes_constant_heads) {
  const Shape shape = {1, 1, 48, 0, 260, /*rotated_share=*/0, 0, false, /*element_bytes=*/1};
  for (const float value : {0.0f, -127.0f}) {
    const std::vector<float> qkv(size_t(shape.length) * shape.qkv_width(), value);
    for (const float found : attend(kernels, shape, qkv, {shape.length}, 16, 1)) {
      CHECK(std::abs(found - value) < 0.01, "%g for %g", found, value);
    }
  }
}

KERNEL_TEST(attention_is_right_and_the_same_however_it_is_cut) {
  check_attention(kernels,
                  {.num_heads = 3, .num_kv_heads = 1, .head_size = 64, .window = 0, .length = 270});
  check_attention(kernels, {2, 2, 14, 0, 531});
  check_attention(kernels, {14, 2, 7, 0, 40});
  check_attention(kernels, {2, 1, 80, 0, 70});
  check_attention(kernels, {1, 1, 256, 0, 70});
  check_attention(kernels, {53, 1, 16, 0, 37});
  check_attention(kernels, {19, 1, 32, 0, 21});
  check_attention(kernels, {1, 1, kMaxHeadSize, 0, 40});
}

KERNEL_TEST(attention_takes_norms_a_soft_cap_and_little_or_no_rope) {
  check_attention(kernels, {4, 2, 22, 0, 40, /*rotated_share=*/0.5f, /*soft_cap=*/1.5f});
  check_attention(kernels, {2, 1, 96, 0, 40, /*rotated_share=*/0, /*soft_cap=*/0.02f});
  check_attention(kernels, {4, 2, 22, 0, 40, 1, 0, /*has_norms=*/true});
}

KERNEL_TEST(attention_takes_a_gate_for_each_element_or_head) {
  for (const AttentionGate gate : {AttentionGate::kElement, AttentionGate::kHead}) {
    check_attention(kernels, {4, 2, 22, 0, 40, 0.25f, 0, false, 2, gate});
    check_attention(kernels, {2, 1, 16, 0, 270, 0.25f, 0, false, 2, gate});
  }
}

KERNEL_TEST(attention_takes_sinks_and_a_query_scale) {
  Shape shape = {4, 2, 22, 37, 270};
  shape.has_sinks = true;
  check_attention(kernels, shape);
  shape = {2, 1, 32, 0, 40};
  shape.query_scale_beta = 0.3f;
  check_attention(kernels, shape);
}

KERNEL_TEST(attention_takes_normed_values_keys_as_values_and_another_layers_cache) {
  for (const KvInRow kv_in_row : {KvInRow::kKeysAndValues, KvInRow::kKeys, KvInRow::kNone}) {
    Shape shape = {4, 2, 22, 0, 40, 1, 0, /*has_norms=*/true};
    shape.kv_in_row = kv_in_row;
    shape.norms_values = true;
    check_attention(kernels, shape);
  }
}

KERNEL_TEST(attention_sees_its_window_and_reads_nothing_behind_it) {
  check_attention(
      kernels, {.num_heads = 4, .num_kv_heads = 2, .head_size = 16, .window = 37, .length = 330});
  check_attention(kernels, {1, 1, 10, 1, 270});
  check_attention(kernels, {2, 1, 32, 270, 600});
}

// One image is longer than the window, one crosses a span, and two touch.
KERNEL_TEST(attention_sees_to_the_end_of_an_image) {
  for (const int window : {0, 37}) {
    Shape shape = {2, 1, 16, window, 300};
    shape.images = {{0, 5}, {20, 81}, {81, 84}, {251, 263}, {293, 300}};
    check_attention(kernels, shape);
  }
}

}  // namespace
}  // namespace ebbtide::tests
