// Latent attention against the plain form, which makes every head's keys and values.
#include "runtime/ops/latent_attention.h"

#include <algorithm>
#include <numeric>

#include "tests/plain_weights.h"

namespace ebbtide::tests {
namespace {

constexpr float kEpsilon = 0.01f;

class Case {
 public:
  Case(const Kernels& kernels, LatentLayer shape, int length, KvLayer format)
      : kernels_(kernels), shape_(shape), length_(length), format_(format) {
    for (int pair = 0; pair < shape.rope_size / 2; ++pair) {
      frequencies_.push_back(std::pow(0.7f, pair));
    }
    norm_.resize(round_up(shape.latent_size, kPanelWidth));
    key_up_.packed.bias = value_up_.packed.bias = nullptr;
  }

  // Goes in chunks of the given sizes, the last size repeating, over a cache that is full of NaN.
  std::vector<float> attend(std::vector<int> chunks, int wave_rows, int block_size,
                            int num_threads) const {
    AttentionLayer layer = shape_.attention_layer(block_size, format_.element_bytes, scale_);
    layer.cache.is_float16 = format_.is_float16;
    std::vector<int32_t> blocks(divide_up(length_, block_size));
    std::iota(blocks.rbegin(), blocks.rend(), 0);
    std::vector<char> memory(blocks.size() * layer.cache.layer_bytes(), char(0xff));
    layer.cache.data = memory.data();
    layer.cache.page_bytes = layer.cache.block_bytes = layer.cache.layer_bytes();
    layer.cache.blocks_per_page = 1;

    Matrix queries(queries_, shape_.num_heads * query_size_, 4);
    Matrix latents(latents_, stored_size_, 4);
    Matrix angles(length_, shape_.rope_size, 4);
    Matrix floats(wave_rows, shape_.floats_width(), 4);
    Matrix activations(wave_rows, shape_.activations_width(), kernels_.activation_bytes);
    Matrix output(length_, width_, kernels_.activation_bytes);
    LatentLayer latent = shape_;
    latent.norm_weight = norm_.data();
    latent.epsilon = kEpsilon;
    latent.key_up = key_up_.packed;
    latent.value_up = value_up_.packed;
    latent.floats = floats.rows();
    latent.activations = activations.rows();

    ThreadPool pool(num_threads);
    Workers workers(kernels_, pool);
    // Three spans of one token, so that a longer context is split in rounds.
    std::vector<float> partials(3 * shape_.num_heads * layer.partial_floats(), NAN);
    workers.partials = partials;
    const std::vector<int32_t> tokens(length_, 0);
    const int32_t slot = 0;
    int32_t start = 0;
    for (size_t turn = 0; start < length_; ++turn) {
      const int32_t count = std::min(chunks[std::min(turn, chunks.size() - 1)], length_ - start);
      Batch batch = {};
      batch.tokens = {tokens.data(), 1, tokens.size()};
      batch.blocks = {{blocks.data(), 1, blocks.size()}};
      batch.slots = {&slot, 1};
      batch.starts = {&start, 1};
      batch.counts = {&count, 1};
      const Step step(batch, length_, 0, 1);
      const Attention attention = {
          layer, 0, queries.rows().from(start), angles.rows(), output.rows().from(start), false};
      latent.latents = latents.rows().from(start);
      compute_angles(workers, step, frequencies_, 1, angles.rows());
      run_latent_write(workers, step, attention, latent);
      for (int first = 0; first < count; first += wave_rows) {
        LatentWave wave(workers, step, attention, latent, first,
                        std::min(wave_rows, count - first));
        wave.project_queries();
        wave.attend();
        wave.project_results();
      }
      start += count;
    }
    std::vector<float> result;
    for (int row = 0; row < length_; ++row) {
      for (int column = 0; column < width_; ++column) result.push_back(output.at(row, column));
      for (int column = width_; column % kStripWidth; ++column) CHECK(output.at(row, column) == 0);
    }
    return result;
  }

  void check() const {
    const std::vector<float> whole = attend({length_}, length_, 16, 1);
    for (int head = 0; head < shape_.num_heads; ++head) check_head(head, whole);
    CHECK(attend({7, 1, 1, length_ - 13, 1}, 11, 32, 2) == whole);
  }

 private:
  using Vector = std::vector<double>;

  void append_rotated(const float* from, int position, Vector& to) const {
    const int half = shape_.rope_size / 2;
    for (int pair = 0; pair < half; ++pair) {
      const double first = from[shape_.interleaved ? 2 * pair : pair];
      const double second = from[shape_.interleaved ? 2 * pair + 1 : half + pair];
      const double angle = position * frequencies_[pair];
      to.push_back(first * std::cos(angle) - second * std::sin(angle));
      to.push_back(second * std::cos(angle) + first * std::sin(angle));
    }
  }

  std::pair<Vector, Vector> key_and_value(int head, int position) const {
    const int size = shape_.latent_size;
    const float* given = &latents_[size_t(position) * stored_size_];
    const double rms =
        std::sqrt(std::inner_product(given, given + size, given, 0.0) / size + kEpsilon);
    Vector key(shape_.key_size), value(shape_.value_size);
    for (int at = 0; at < size; ++at) {
      const double element = given[at] / rms * norm_[at];
      for (size_t index = 0; index < key.size(); ++index) {
        key[index] += element * key_up_.plain[(head * size + at) * key.size() + index];
      }
      for (size_t index = 0; index < value.size(); ++index) {
        value[index] += element * value_up_.plain[(head * value.size() + index) * size + at];
      }
    }
    append_rotated(given + size, position, key);
    return {key, value};
  }

  void check_head(int head, const std::vector<float>& found) const {
    std::vector<std::pair<Vector, Vector>> cached;
    for (int position = 0; position < length_; ++position) {
      cached.push_back(key_and_value(head, position));
      if (position % 7 != 0) continue;
      const float* given = &queries_[(size_t(position) * shape_.num_heads + head) * query_size_];
      Vector query(given, given + shape_.key_size);
      append_rotated(given + shape_.key_size, position, query);
      Vector sums(shape_.value_size);
      double total = 0;
      for (const auto& [key, value] : cached) {
        const double weight =
            std::exp(scale_ * std::inner_product(key.begin(), key.end(), query.begin(), 0.0));
        total += weight;
        for (size_t at = 0; at < sums.size(); ++at) sums[at] += weight * value[at];
      }
      const float* results = &found[size_t(position) * width_ + head * shape_.value_size];
      for (size_t at = 0; at < sums.size(); ++at) {
        // The reference rounds nothing.
        const double tolerance = format_.has_scales() ? 0.05 : format_.is_float16 ? 0.003 : 0.025;
        CHECK(std::abs(results[at] - sums[at] / total) <= tolerance,
              "position %d, head %d, latent of %d: %g for %g", position, head, shape_.latent_size,
              results[at], sums[at] / total);
      }
    }
  }

  const Kernels& kernels_;
  const LatentLayer shape_;
  const int length_;
  const KvLayer format_;
  const int query_size_ = shape_.key_size + shape_.rope_size;
  const int stored_size_ = shape_.latent_size + shape_.rope_size;
  const int width_ = shape_.num_heads * shape_.value_size;
  const float scale_ = 1.5f / std::sqrt(float(query_size_));
  const std::vector<float> queries_ = random_values(length_ * shape_.num_heads * query_size_, 1);
  const std::vector<float> latents_ = random_values(length_ * stored_size_, 2);
  // With the weights' spread of 0.2, keys and values have a spread of 1.
  std::vector<float> norm_ =
      random_values(shape_.latent_size, 3, 5 / std::sqrt(shape_.latent_size));
  Weights key_up_ = {kernels_, shape_.num_heads * shape_.latent_size, shape_.key_size, false, 4};
  Weights value_up_ = {kernels_, width_, shape_.latent_size, false, 6};
  std::vector<float> frequencies_;
};

KERNEL_TEST(latent_attention_is_right_and_the_same_however_it_is_cut) {
  for (const KvLayer format : {KvLayer{}, {.element_bytes = 1}, {.is_float16 = true}}) {
    if (format.is_float16 && !kernels.takes_float16()) continue;
    // Heads; then the sizes of the latent, of a key with and without RoPE, and of a value.
    Case(kernels, {7, 70, 6, 13, 21, true}, 40, format).check();
    Case(kernels, {2, kMaxHeadSize, kMaxRopeSize, 16, 64, false}, 21, format).check();
    Case(kernels, {1, 24, 8, 8, 5, true}, 780, format).check();
  }
}

}  // namespace
}  // namespace ebbtide::tests
