// A mixture of experts against a plain loop over rows, in double precision.
#include "runtime/experts.h"

#include <deque>
#include <numeric>

#include "tests/plain_weights.h"

namespace ebbtide::tests {
namespace {

constexpr int kWidth = 70;
constexpr int kInner = 37;

class Layer {
 public:
  Layer(const Kernels& kernels, int num_experts, int top_k, bool renormalize)
      : kernels_(kernels), router_(kernels, num_experts, kWidth, false, 100) {
    moe = {router_.packed, {}, Nonlinearity::kSilu, top_k, renormalize};
    for (int index = 0; index < num_experts; ++index) {
      ups_.emplace_back(kernels, kInner, kWidth, true, 200 + 2 * index);
      downs_.emplace_back(kernels, kWidth, kInner, false, 400 + 2 * index);
      moe.experts.push_back({ups_.back().packed, downs_.back().packed});
    }
  }

  // Without a residual the output starts as NaN.
  Matrix run(const std::vector<float>& inputs, const std::vector<float>& residual, int scratch_rows,
             int num_threads) const {
    const int num_rows = int(inputs.size()) / kWidth;
    Matrix input(inputs, kWidth, kernels_.activation_bytes);
    Matrix output = residual.empty() ? Matrix(num_rows, kWidth, 4) : Matrix(residual, kWidth, 4);
    Matrix scores(scratch_rows, int(ups_.size()), 4), grouped(scratch_rows, kWidth, 4);
    Matrix inner(scratch_rows, kInner, kernels_.activation_bytes);
    ThreadPool pool(num_threads);
    Workers workers(kernels_, pool);
    run_experts(workers, moe, {scores.rows(), grouped.rows(), inner.rows(), scratch_rows},
                input.rows(), output.rows(), !residual.empty(), num_rows);
    return output;
  }

  std::vector<int> ranking(const float* input) const {
    std::vector<int> experts(ups_.size());
    std::iota(experts.begin(), experts.end(), 0);
    std::ranges::stable_sort(experts, {}, [&](int each) { return -router_.product(input, each); });
    return experts;
  }

  std::vector<double> expected(const float* input) const {
    const std::vector<int> ranked = ranking(input);
    const auto odds_at = [&](int rank) { return std::exp(router_.product(input, ranked[rank])); };
    double total = 0;
    for (int rank = 0; rank < (moe.renormalize ? moe.top_k : int(ranked.size())); ++rank) {
      total += odds_at(rank);
    }
    std::vector<double> sums(kWidth);
    for (int rank = 0; rank < moe.top_k; ++rank) {
      const Weights& up = ups_[ranked[rank]];
      float inner[kInner];
      for (int at = 0; at < kInner; ++at) {
        const double gate = plain_activation(Nonlinearity::kSilu, up.product(input, at));
        inner[at] = float(gate * up.product(input, kInner + at));
      }
      for (int at = 0; at < kWidth; ++at) {
        sums[at] += odds_at(rank) / total * downs_[ranked[rank]].product(inner, at);
      }
    }
    return sums;
  }

  MoE moe;

 private:
  const Kernels& kernels_;
  Weights router_;
  std::deque<Weights> ups_, downs_;
};

void check_mixture(const Kernels& kernels, int num_experts, int top_k, bool renormalize, bool adds,
                   int num_rows) {
  const Layer layer(kernels, num_experts, top_k, renormalize);
  const std::vector<float> inputs = random_values(size_t(num_rows) * kWidth, 7);
  const std::vector<float> residual = random_values(adds ? inputs.size() : 0, 8);
  const auto row_of = [](const std::vector<float>& rows, int row) {
    return rows.empty() ? rows : std::vector(&rows[row * kWidth], &rows[row * kWidth] + kWidth);
  };
  Matrix in_waves = layer.run(inputs, residual, num_rows, 3);
  const double tolerance = kernels.activation_bytes == 2 ? 0.1 : 1e-3;
  for (int row = 0; row < num_rows; ++row) {
    const std::vector<double> expected = layer.expected(&inputs[row * kWidth]);
    Matrix alone = layer.run(row_of(inputs, row), row_of(residual, row), top_k, 1);
    for (int at = 0; at < kWidth; ++at) {
      const double sum = expected[at] + (adds ? residual[row * kWidth + at] : 0);
      CHECK(std::abs(in_waves.at(row, at) - sum) < tolerance, "%d of %d at (%d, %d): %g for %g",
            top_k, num_experts, row, at, in_waves.at(row, at), sum);
      CHECK(alone.at(0, at) == in_waves.at(row, at));
    }
    for (int at = kWidth; at < round_up(kWidth, kStripWidth); ++at)
      CHECK(in_waves.at(row, at) == 0);
  }
}

KERNEL_TEST(a_mixture_is_right_and_equals_its_rows_done_alone) {
  check_mixture(kernels, 1, 1, true, true, 3);
  check_mixture(kernels, 8, 2, true, true, 23);
  check_mixture(kernels, 5, 5, false, false, 7);
  check_mixture(kernels, 11, 3, false, true, 1);
}

KERNEL_TEST(an_expert_that_no_row_takes_is_not_read) {
  Layer layer(kernels, 6, 2, true);
  const std::vector<float> input = random_values(kWidth, 9);
  const float before = layer.run(input, {}, 2, 2).at(0, 0);
  const std::vector<int> ranked = layer.ranking(input.data());
  for (int rank = 2; rank < 6; ++rank) {
    Expert& unused = layer.moe.experts[ranked[rank]];
    unused.gate_up.words = unused.down.words = nullptr;
  }
  CHECK(layer.run(input, {}, 2, 2).at(0, 0) == before);
}

KERNEL_TEST(a_row_of_nan_spoils_no_other) {
  const Layer layer(kernels, 6, 3, true);
  std::vector<float> inputs = random_values(2 * kWidth, 10);
  const float before = layer.run(inputs, {}, 2, 2).at(1, 0);
  inputs[0] = NAN;
  CHECK(layer.run(inputs, {}, 2, 2).at(1, 0) == before);
}

}  // namespace
}  // namespace ebbtide::tests
