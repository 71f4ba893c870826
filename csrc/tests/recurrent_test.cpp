// The recurrent layers against plain loops in double precision, over blocks that start as NaN.
#include "runtime/ops/recurrent.h"

#include <numeric>
#include <stdexcept>

#include "tests/harness.h"

namespace ebbtide::tests {
namespace {

using enum Recurrence;
using Doubles = std::vector<double>;

constexpr int kMaxDrafts = 5;
constexpr int kLength = 2 * kScanRows + 9;
constexpr int kNumBlocks = 12;

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * sigmoid(x); }
double squares_of(const double* values, int count) {
  return std::inner_product(values, values + count, values, 0.0);
}

// Each vector has its exact size, so that a sanitizer sees any read past its end.
struct Layer : RecurrentLayer {
  explicit Layer(const RecurrentLayer& shape) : RecurrentLayer(shape) {
    for (float& rate : rates) rate = -std::exp(2 * rate - 2);
    rates.back() = -500;  // forgets everything
    conv = taps.data();
    conv_bias = kind == kGatedDelta ? nullptr : biases.data();
    decay_rates = rates.data();
    step_bias = step_biases.data();
    skip = skips.data();
    norm_weight = gains.data();
    epsilon = 0.01f;
    offset = 32;
    if (kind == kMamba2) std::tie(min_step, max_step) = std::pair(0.1f, 2.0f);
  }

  int projected_width() const {
    if (kind == kShortConv) return 3 * value_size;
    return num_channels() + value_width() + (kind == kGatedDelta ? 2 : 1) * num_heads;
  }

  std::vector<float> taps = random_values(conv_size * num_channels(), 1, 0.5f);
  std::vector<float> biases = random_values(num_channels(), 2, 0.5f);
  std::vector<float> rates = random_values(num_heads, 3);
  std::vector<float> step_biases = random_values(num_heads, 4);
  std::vector<float> skips = random_values(num_heads, 5);
  std::vector<float> gains = random_values(kind == kMamba2 ? value_width() : value_size, 6);
};

// One sequence, written from the equations in `ops.recurrent`.
class Plain {
 public:
  explicit Plain(const Layer& layer) : layer_(layer) {}

  Doubles next(const float* row) {
    const int width = layer_.value_width();
    if (layer_.kind == kGatedDelta) return delta_rule(row);
    if (layer_.kind == kMamba2) return mamba(row);
    Doubles input(row, row + width);
    for (int at = 0; at < width; ++at) input[at] *= row[2 * width + at];
    Doubles result = convolve(input);
    for (int at = 0; at < width; ++at) result[at] *= row[width + at];
    return result;
  }

 private:
  Doubles convolve(const Doubles& input) {
    inputs_.push_back(input);
    Doubles sums(input.size());
    for (size_t at = 0; at < sums.size(); ++at) {
      sums[at] = layer_.conv_bias ? layer_.biases[at] : 0;
      for (int age = 0; age < std::min(layer_.conv_size, int(inputs_.size())); ++age) {
        sums[at] += layer_.taps[(layer_.conv_size - 1 - age) * sums.size() + at] *
                    inputs_.rbegin()[age][at];
      }
      if (layer_.kind != kShortConv) sums[at] = silu(sums[at]);
    }
    return sums;
  }

  double step_of(double raw, int head) const {
    return std::log(1 + std::exp(raw + layer_.step_biases[head]));
  }

  Doubles delta_rule(const float* row) {
    const int size = layer_.key_size, value_size = layer_.value_size;
    Doubles mixed = convolve({row, row + layer_.num_channels()});
    for (int start = 0; start < 2 * layer_.key_width(); start += size) {
      const double length = std::sqrt(squares_of(&mixed[start], size) + 1e-6);
      for (int at = start; at < start + size; ++at) mixed[at] /= length;
    }
    const float *z = row + layer_.num_channels(), *b = z + layer_.value_width();
    const float* a = b + layer_.num_heads;
    Doubles result(layer_.value_width());
    for (int head = 0; head < layer_.num_heads; ++head) {
      const double *q = &mixed[head / group_ * size], *k = q + layer_.key_width();
      const double decay = std::exp(layer_.rates[head] * step_of(a[head], head));
      const int first = head * value_size;
      for (int column = first; column < first + value_size; ++column) {
        double* state = &states_[column * size];
        for (int at = 0; at < size; ++at) state[at] *= decay;
        const double value = mixed[2 * layer_.key_width() + column];
        const double change =
            sigmoid(b[head]) * (value - std::inner_product(k, k + size, state, 0.0));
        for (int at = 0; at < size; ++at) state[at] += k[at] * change;
        result[column] = std::inner_product(q, q + size, state, 0.0) / std::sqrt(size);
      }
      const double rms =
          std::sqrt(squares_of(&result[first], value_size) / value_size + layer_.epsilon);
      for (int at = 0; at < value_size; ++at) {
        result[first + at] *= layer_.gains[at] / rms * silu(z[first + at]);
      }
    }
    return result;
  }

  Doubles mamba(const float* row) {
    const int size = layer_.key_size, width = layer_.value_width();
    const float* dt = row + width + layer_.num_channels();
    const Doubles mixed = convolve({row + width, dt});
    Doubles result(width);
    for (int column = 0; column < width; ++column) {
      const int head = column / layer_.value_size;
      const double *b = &mixed[width + head / group_ * size], *c = b + layer_.key_width();
      const double step =
          std::clamp<double>(step_of(dt[head], head), layer_.min_step, layer_.max_step);
      const double decay = std::exp(layer_.rates[head] * step);
      double* state = &states_[column * size];
      for (int at = 0; at < size; ++at)
        state[at] = state[at] * decay + b[at] * step * mixed[column];
      const double answer = std::inner_product(c, c + size, state, 0.0);
      result[column] = (answer + layer_.skips[head] * mixed[column]) * silu(row[column]);
    }
    const int together = width / layer_.num_key_heads;
    for (int first = 0; first < width; first += together) {
      const double rms =
          std::sqrt(squares_of(&result[first], together) / together + layer_.epsilon);
      for (int at = first; at < first + together; ++at) result[at] *= layer_.gains[at] / rms;
    }
    return result;
  }

  const Layer& layer_;
  const int group_ = layer_.num_heads / std::max(layer_.num_key_heads, 1);
  std::vector<Doubles> inputs_;
  Doubles states_ = Doubles(layer_.value_width() * layer_.key_size);  // [column][element of a key]
};

struct Chunk {
  std::vector<float> projected;
  int source;
  int target;
  int num_drafts = 0;
  int num_replayed = 0;
  std::vector<std::pair<int, int>> checkpoints = {};  // its row, and a block
};

// A layer with its blocks.
class Rig {
 public:
  Rig(const Kernels& kernels, const Layer& layer) : kernels_(kernels), layer_(layer) {}

  // The results of each chunk. With `averages`, the norm's squares take the path of split groups.
  std::vector<std::vector<float>> step(const std::vector<Chunk>& chunks, int num_threads,
                                       bool averages = false) {
    std::vector<int32_t> counts, sources, targets, drafts, replayed, saved_rows, saved_blocks;
    std::vector<float> values;
    const int width = layer_.projected_width();
    for (const Chunk& chunk : chunks) {
      for (const auto& [row, block] : chunk.checkpoints) {
        saved_rows.push_back(int(values.size()) / width + row);
        saved_blocks.push_back(block);
      }
      values.insert(values.end(), chunk.projected.begin(), chunk.projected.end());
      counts.push_back(int(chunk.projected.size()) / width);
      sources.push_back(chunk.source);
      targets.push_back(chunk.target);
      drafts.push_back(chunk.num_drafts);
      replayed.push_back(chunk.num_replayed);
    }
    const int num_rows = int(values.size()) / width;
    const std::vector<int32_t> tokens(num_rows), zeros(chunks.size());
    Batch batch = {};
    batch.tokens = {tokens.data(), 1, tokens.size()};
    batch.slots = batch.starts = zeros;
    batch.counts = counts;
    batch.states = {sources, targets, drafts, replayed, saved_rows, saved_blocks};
    const Step step(batch, num_rows, 0, 1);
    const CacheRegion region = {memory_.data(), memory_.size(), page_bytes_, block_bytes_, 3};
    const StateChunks states(step, region, kMaxDrafts);

    Matrix projected(values, width, 4), mixed(num_rows, layer_.mixed_width(), 4);
    Matrix output(num_rows, layer_.value_width(), kernels_.activation_bytes),
        squares(num_rows, 1, 4);
    const RecurrentRows rows = {projected.rows(), mixed.rows(), output.rows()};
    ThreadPool pool(num_threads);
    Workers workers(kernels_, pool);
    run_convolution(workers, layer_, rows, states);
    if (layer_.has_matrices()) {
      const bool fuses_norm = !averages && num_threads > 1;
      run_scan(workers, layer_, rows, states, fuses_norm);
      if (averages) run_mean_squares(workers, layer_, rows, num_rows, squares.rows());
      if (!fuses_norm)
        run_gated_norm(workers, layer_, rows, num_rows, averages ? squares.rows() : Rows{});
    }

    std::vector<std::vector<float>> results;
    for (const StateChunk& chunk : states.all()) {
      results.emplace_back();
      for (int row = chunk.first_row; row < chunk.first_row + chunk.num_rows; ++row) {
        int at = 0;
        for (; at < layer_.value_width(); ++at) results.back().push_back(output.at(row, at));
        for (; at % kStripWidth; ++at) CHECK(output.at(row, at) == 0);
      }
    }
    return results;
  }

  void free(int block) {
    std::fill_n(&memory_[block / 3 * page_bytes_ + block % 3 * block_bytes_], block_bytes_, 0xff);
  }

 private:
  const Kernels& kernels_;
  const Layer& layer_;
  const size_t block_bytes_ = layer_.log_start(kMaxDrafts) * sizeof(float);
  const size_t page_bytes_ = 3 * block_bytes_ + 64;
  std::vector<char> memory_ = std::vector<char>(kNumBlocks / 3 * page_bytes_, char(0xff));
};

std::vector<float> rows_of(const std::vector<float>& all, int first, int count) {
  const size_t width = all.size() / kLength;
  return {all.begin() + first * width, all.begin() + (first + count) * width};
}

const RecurrentLayer kShapes[] = {
    // kind, taps, value size, heads, key size, key heads
    {kShortConv, 3, 293},           {kShortConv, 1, 7},        {kGatedDelta, 4, 21, 6, 11, 2},
    {kGatedDelta, 2, 32, 2, 48, 2}, {kMamba2, 4, 7, 6, 19, 3}, {kMamba2, 7, 35, 3, 16, 1},
};

void check_against_plain(const Kernels& kernels, const Layer& layer, int length) {
  const int width = layer.projected_width();
  const std::vector<float> inputs = random_values(size_t(length) * width, 7);
  const std::vector<float> found = Rig(kernels, layer).step({{inputs, kNoState, 4}}, 2)[0];
  Plain plain(layer);
  const double tolerance = kernels.activation_bytes == 2 ? 1.0 / 200 : 1e-4;
  for (int row = 0; row < length; ++row) {
    const Doubles expected = plain.next(&inputs[size_t(row) * width]);
    for (size_t at = 0; at < expected.size(); ++at) {
      const double own = found[row * expected.size() + at];
      CHECK(std::abs(own - expected[at]) <= tolerance * (std::abs(expected[at]) + 0.1),
            "kind %d at (%d, %zu): %g for %g", int(layer.kind), row, at, own, expected[at]);
    }
  }
}

KERNEL_TEST(a_recurrent_layer_is_right_at_odd_shapes) {
  for (const RecurrentLayer& shape : kShapes) check_against_plain(kernels, Layer(shape), kLength);
  check_against_plain(kernels, Layer({kGatedDelta, kMaxConvSize, 3, 2, kMaxHeadSize, 1}), 20);
}

KERNEL_TEST(a_recurrent_state_does_not_drift) {
  for (const Recurrence kind : {kGatedDelta, kMamba2}) {
    Layer layer({kind, 4, 5, 2, 9, 1});
    layer.rates[0] = -1e-3f;
    check_against_plain(kernels, layer, 2000);
  }
}

// Two sequences go through random steps. Each may move to another block, leave a checkpoint and
// go back to it, and draft rows of which only some were right.
void check_random_steps(const Kernels& kernels, const Layer& layer, unsigned seed) {
  struct Sequence {
    int first_block;  // it owns four: two to move between, and two for checkpoints
    std::vector<float> inputs, solo;
    int position = 0, block = kNoState, accepted = 0;
    int saved_position = 0, saved_block = kNoState;
  };
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return int(random() % (most + 1)); };
  const int width = layer.projected_width();
  Rig rig(kernels, layer);
  std::vector<Sequence> sequences;
  for (const int first_block : {0, 4}) {
    const std::vector<float> inputs = random_values(size_t(kLength) * width, seed + first_block);
    sequences.push_back({first_block, inputs, rig.step({{inputs, kNoState, 11}}, 1)[0]});
  }
  for (int turn = 0; turn < 10; ++turn) {
    std::vector<Chunk> chunks;
    std::vector<int> num_right;
    for (Sequence& own : sequences) {
      if (own.position == kLength || up_to(5) == 0) {
        std::tie(own.position, own.block, own.accepted) =
            std::tuple(own.saved_position, own.saved_block, 0);
      }
      if (own.position == kLength) std::tie(own.position, own.block) = std::pair(0, kNoState);
      const int count = 1 + up_to(std::min(up_to(2) ? 5 : kLength, kLength - own.position - 1));
      Chunk chunk = {rows_of(own.inputs, own.position, count), own.block,
                     own.first_block + up_to(1), up_to(std::min(count, kMaxDrafts)), own.accepted};
      if (chunk.target != chunk.source) rig.free(chunk.target);
      own.accepted = up_to(chunk.num_drafts);
      const int num_kept = count - chunk.num_drafts;
      num_right.push_back(num_kept + own.accepted);
      for (int at = num_right.back() * width; at < count * width; ++at) chunk.projected[at] += 1;
      if (num_kept > 0 && up_to(1)) {
        own.saved_block = own.first_block + 2 + (own.saved_block == own.first_block + 2);
        rig.free(own.saved_block);
        chunk.checkpoints = {{up_to(num_kept - 1), own.saved_block}};
        own.saved_position = own.position + chunk.checkpoints[0].first + 1;
      }
      own.block = chunk.target;
      chunks.push_back(chunk);
    }
    const auto results = rig.step(chunks, 1 + up_to(3));
    for (size_t index = 0; index < sequences.size(); ++index) {
      Sequence& own = sequences[index];
      const std::vector<float> expected = rows_of(own.solo, own.position, num_right[index]);
      CHECK(std::equal(expected.begin(), expected.end(), results[index].begin()),
            "kind %d, seed %u, turn %d", int(layer.kind), seed, turn);
      own.position += num_right[index];
    }
  }
}

KERNEL_TEST(recurrent_bits_do_not_depend_on_chunks_threads_checkpoints_or_drafts) {
  for (const RecurrentLayer& shape : kShapes) {
    for (unsigned seed = 0; seed < 2; ++seed) {
      check_random_steps(kernels, Layer(shape), 10 * shape.value_size + seed);
    }
  }
}

KERNEL_TEST(a_recurrent_norm_gives_the_same_when_its_squares_are_handed_back) {
  const Layer layer({kMamba2, 4, 9, 3, 5, 1});
  const Chunk chunk = {random_values(5 * layer.projected_width(), 8), kNoState, 0};
  Rig rig(kernels, layer);
  CHECK(rig.step({chunk}, 2, /*averages=*/true) == rig.step({chunk}, 2));
}

KERNEL_TEST(recurrent_states_that_break_the_rules_are_refused) {
  const Layer layer({kShortConv, 3, 4});
  const std::vector<float> rows = random_values(8 * layer.projected_width(), 9);
  Rig rig(kernels, layer);
  const auto refuses = [&](const std::vector<Chunk>& chunks) {
    try {
      rig.step(chunks, 1);
    } catch (const std::invalid_argument&) {
      return true;
    }
    return false;
  };
  CHECK(!refuses({{rows, kNoState, 0, kMaxDrafts, 0, {{0, 1}, {2, kNumBlocks - 1}}}}));
  CHECK(!refuses({{rows, 0, 2, 0, kMaxDrafts}, {rows, 0, 3}}));
  CHECK(refuses({{rows, kNumBlocks, 0}}) && refuses({{rows, -2, 0}}) && refuses({{rows, 0, -1}}));
  CHECK(refuses({{rows, 0, 0, kMaxDrafts + 1}}) && refuses({{rows, 0, 0, 0, kMaxDrafts + 1}}));
  CHECK(refuses({{rows, kNoState, 0, 0, 1}}));
  CHECK(refuses({{rows, 0, 1}, {rows, 2, 1}}) && refuses({{rows, 0, 0}, {rows, 0, 1}}));
  CHECK(refuses({{rows, 0, 0, 2, 0, {{6, 1}}}}) && refuses({{rows, 0, 0, 0, 0, {{8, 1}}}}));
  CHECK(refuses({{rows, 0, 1, 0, 0, {{3, 0}}}}) && refuses({{rows, 0, 0, 0, 0, {{3, 1}, {2, 2}}}}));
}

}  // namespace
}  // namespace ebbtide::tests
