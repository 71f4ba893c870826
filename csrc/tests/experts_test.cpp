// A mixture of experts against a plain loop over rows, in double precision.
#include "runtime/ops/experts.h"

#include <deque>
#include <numeric>

#include "tests/plain_weights.h"

namespace ebbtide::tests {
namespace {

constexpr int kWidth = 70;
constexpr int kInner = 37;
constexpr int kSharedInner = 81;
constexpr int kLatentWidth = 21;

struct Design {
  int num_experts;
  int top_k;
  bool renormalize = true;
  bool gated = true;  // with SiLU, or else squared ReLU alone
  std::optional<SigmoidScoring> sigmoid = {};
  bool has_choice_bias = false;
  bool has_shared = false;
  bool has_shared_gate = false;
  bool has_latent = false;
  float routed_scale = 1;
  float scale = 1;
  Clamp clamp = {};  // of the routed experts
  float score_scale = 1;
  bool has_expert_scales = false;
  bool router_reads_negated = false;  // the input, as one of its own

  Activating activating() const {
    return gated ? Activating{} : Activating{Epilogue::kActivated, Nonlinearity::kRelu2};
  }
};

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

std::vector<float> product(const Weights& weights, const float* input, int num_outputs) {
  std::vector<float> outputs;
  for (int at = 0; at < num_outputs; ++at) outputs.push_back(float(weights.product(input, at)));
  return outputs;
}

// The indices, best first.
std::vector<int> ranked_by(const std::vector<double>& merits) {
  std::vector<int> indices(merits.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::ranges::stable_sort(indices, {}, [&](int each) { return -merits[each]; });
  return indices;
}

struct Mlp {
  Mlp(const Kernels& kernels, int width, int inner, bool gated, unsigned seed)
      : gated(gated),
        up(kernels, inner, width, gated, seed),
        down(kernels, width, inner, false, seed + 200) {}

  std::vector<float> of(const float* input, Clamp clamp = {}) const {
    std::vector<float> inner = product(up, input, down.num_inputs);
    for (int at = 0; at < down.num_inputs; ++at) {
      if (const double limit = clamp.limit; limit > 0) {
        const double gate = std::min(double(inner[at]), limit);
        const double linear = std::clamp(up.product(input, down.num_inputs + at), -limit, limit);
        inner[at] = gate * sigmoid(clamp.gain * gate) * (linear + 1);
        continue;
      }
      inner[at] = gated ? inner[at] * sigmoid(inner[at]) * up.product(input, down.num_inputs + at)
                        : std::pow(std::max(inner[at], 0.0f), 2);
    }
    return product(down, inner.data(), up.num_inputs);
  }

  bool gated;
  Weights up, down;
};

class Layer {
 public:
  Layer(const Kernels& kernels, const Design& design) : kernels_(kernels), design_(design) {
    moe = {router_.packed, {}, design.activating(), design.top_k, design.renormalize,
           design.sigmoid};
    for (int index = 0; index < design.num_experts; ++index) {
      experts_.emplace_back(kernels, routed_width_, kInner, design.gated, 200 + 2 * index);
      moe.experts.push_back({experts_.back().up.packed, experts_.back().down.packed});
    }
    if (design.has_choice_bias) moe.sigmoid->choice_bias = choice_bias_.data();
    if (design.has_shared) {
      moe.shared = {
          {shared_.up.packed, shared_.down.packed}, design.activating(), design.has_shared_gate};
    }
    if (design.has_latent) moe.latent = {into_.packed, out_of_.packed};
    moe.routed_scale = design.routed_scale;
    moe.scale = design.scale;
    moe.activating.clamp = design.clamp;
    moe.score_scale = design.score_scale;
    if (design.has_expert_scales) moe.expert_scales = expert_scales_.data();
  }

  // Without a residual the output starts as NaN.
  Matrix run(const std::vector<float>& inputs, const std::vector<float>& residual, int scratch_rows,
             int num_threads) const {
    const int num_rows = int(inputs.size()) / kWidth;
    Matrix input(inputs, kWidth, kernels_.activation_bytes);
    Matrix output = residual.empty() ? Matrix(num_rows, kWidth, 4) : Matrix(residual, kWidth, 4);
    Matrix scores(scratch_rows, design_.num_experts + 1, 4), grouped(scratch_rows, kWidth, 4);
    Matrix inner(scratch_rows, kSharedInner, kernels_.activation_bytes);
    Matrix merits(scratch_rows, 2 * design_.num_experts, 4);
    Matrix latent_inputs(scratch_rows, kLatentWidth, kernels_.activation_bytes);
    Matrix latent_sums(scratch_rows, kLatentWidth, 4);
    const MoeScratch scratch = {scores.rows(),     grouped.rows(), inner.rows(),
                                scratch_rows,      merits.rows(),  latent_inputs.rows(),
                                latent_sums.rows()};
    ThreadPool pool(num_threads);
    Workers workers(kernels_, pool);
    std::vector<float> negated = inputs;
    for (float& value : negated) value = -value;
    Matrix router_input(negated, kWidth, kernels_.activation_bytes);
    MoE op = moe;
    if (design_.router_reads_negated) op.router_input = router_input.rows();
    run_experts(workers, op, scratch, input.rows(), output.rows(), !residual.empty(), num_rows);
    return output;
  }

  std::vector<int> ranking(const float* input) const {
    std::vector<double> merits;
    for (int expert = 0; expert < design_.num_experts; ++expert) {
      merits.push_back(odds(input, expert) + (design_.has_choice_bias ? choice_bias_[expert] : 0));
    }
    if (!design_.sigmoid) return ranked_by(merits);
    const int size = design_.num_experts / design_.sigmoid->num_groups;
    std::vector<double> of_groups;
    for (auto first = merits.begin(); first != merits.end(); first += size) {
      const std::vector<int> best = ranked_by({first, first + size});
      of_groups.push_back(first[best[0]] + first[best[1]]);
    }
    const std::vector<int> groups = ranked_by(of_groups);
    for (size_t rank = design_.sigmoid->top_groups; rank < groups.size(); ++rank) {
      std::fill_n(&merits[groups[rank] * size], size, -1e9);
    }
    return ranked_by(merits);
  }

  std::vector<float> expected(const float* input) const {
    const std::vector<int> ranked = ranking(input);
    double total = design_.sigmoid ? design_.sigmoid->epsilon : 0;
    for (int rank = 0; rank < (moe.renormalize ? moe.top_k : int(ranked.size())); ++rank) {
      total += odds(input, ranked[rank]);
    }
    if (design_.sigmoid && !moe.renormalize) total = 1;
    const std::vector<float> latent = product(into_, input, kLatentWidth);
    std::vector<float> sums(routed_width_);
    for (int rank = 0; rank < moe.top_k; ++rank) {
      double weight = design_.routed_scale * odds(input, ranked[rank]) / total;
      if (design_.has_expert_scales) weight *= expert_scales_[ranked[rank]];
      const auto own =
          experts_[ranked[rank]].of(design_.has_latent ? latent.data() : input, design_.clamp);
      for (int at = 0; at < routed_width_; ++at) sums[at] += weight * own[at];
    }
    if (design_.has_latent) sums = product(out_of_, sums.data(), kWidth);
    const std::vector<float> shared = shared_.of(input);
    double gate = design_.has_shared;
    if (design_.has_shared_gate) gate = sigmoid(router_.product(input, design_.num_experts));
    for (int at = 0; at < kWidth; ++at) sums[at] = design_.scale * (sums[at] + gate * shared[at]);
    return sums;
  }

  MoE moe;

 private:
  double odds(const float* input, int expert) const {
    double score = router_.product(input, expert);
    if (design_.router_reads_negated) score = 2 * router_.plain_bias[expert] - score;
    score *= design_.score_scale;
    return design_.sigmoid ? sigmoid(score) : std::exp(score);
  }

  const Kernels& kernels_;
  const Design design_;
  const int routed_width_ = design_.has_latent ? kLatentWidth : kWidth;
  const std::vector<float> choice_bias_ = random_values(design_.num_experts, 99, 0.3f);
  const std::vector<float> expert_scales_ = random_values(design_.num_experts, 98);
  Weights router_ = {kernels_, design_.num_experts + design_.has_shared_gate, kWidth, false, 100};
  Weights into_ = {kernels_, kLatentWidth, kWidth, false, 102};
  Weights out_of_ = {kernels_, kWidth, kLatentWidth, false, 104};
  Mlp shared_ = {kernels_, kWidth, kSharedInner, design_.gated, 106};
  std::deque<Mlp> experts_;
};

void check_mixture(const Kernels& kernels, const Design& design, bool adds, int num_rows) {
  const Layer layer(kernels, design);
  const int num_experts = design.num_experts, top_k = design.top_k;
  const std::vector<float> inputs = random_values(size_t(num_rows) * kWidth, 7);
  const std::vector<float> residual = random_values(adds ? inputs.size() : 0, 8);
  const auto row_of = [](const std::vector<float>& rows, int row) {
    return rows.empty() ? rows : std::vector(&rows[row * kWidth], &rows[row * kWidth] + kWidth);
  };
  Matrix in_waves = layer.run(inputs, residual, num_rows, 3);
  const double tolerance = kernels.activation_bytes == 2 ? 0.1 : 1e-3;
  for (int row = 0; row < num_rows; ++row) {
    const std::vector<float> expected = layer.expected(&inputs[row * kWidth]);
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
  check_mixture(kernels, {.num_experts = 1, .top_k = 1}, true, 3);
  check_mixture(kernels, {8, 2}, true, 23);
  check_mixture(kernels, {5, 5, /*renormalize=*/false}, false, 7);
  check_mixture(kernels, {11, 3, /*renormalize=*/false}, true, 1);
}

KERNEL_TEST(sigmoid_routing_takes_a_bias_groups_and_a_scale) {
  Design design = {.num_experts = 15, .top_k = 4, .sigmoid = SigmoidScoring{.epsilon = 0.5f}};
  check_mixture(kernels, design, true, 9);
  design.has_choice_bias = true;
  design.sigmoid = {.num_groups = 5, .top_groups = 2};
  design.routed_scale = 1.5f;
  check_mixture(kernels, design, true, 9);
  design.renormalize = false;
  check_mixture(kernels, design, false, 9);
}

KERNEL_TEST(a_mixture_takes_a_shared_expert_a_latent_space_and_experts_without_a_gate) {
  Design design = {.num_experts = 7, .top_k = 3, .has_shared = true, .scale = 0.3f};
  check_mixture(kernels, design, true, 9);
  design.has_shared_gate = true;
  check_mixture(kernels, design, false, 9);
  design.gated = false;
  design.has_latent = true;
  design.routed_scale = 0.7f;
  check_mixture(kernels, design, true, 9);
}

KERNEL_TEST(a_mixture_takes_a_clamp_and_a_router_with_its_own_input_and_scales) {
  check_mixture(kernels, {.num_experts = 5, .top_k = 2, .clamp = {1.25f, 1.702f}}, true, 9);
  Design design = {.num_experts = 7, .top_k = 3, .score_scale = 0.4f, .has_expert_scales = true};
  design.router_reads_negated = true;
  check_mixture(kernels, design, false, 9);
}

KERNEL_TEST(an_expert_that_no_row_takes_is_not_read) {
  Layer layer(kernels, {6, 2});
  const std::vector<float> input = random_values(kWidth, 9);
  const float before = layer.run(input, {}, 2, 2).at(0, 0);
  const std::vector<int> ranked = layer.ranking(input.data());
  for (int rank = 2; rank < 6; ++rank) {
    Expert& unused = layer.moe.experts[ranked[rank]];
    unused.up.words = unused.down.words = nullptr;
  }
  CHECK(layer.run(input, {}, 2, 2).at(0, 0) == before);
}

KERNEL_TEST(a_row_of_nan_spoils_no_other) {
  const Layer layer(kernels, {6, 3});
  std::vector<float> inputs = random_values(2 * kWidth, 10);
  const float before = layer.run(inputs, {}, 2, 2).at(1, 0);
  inputs[0] = NAN;
  CHECK(layer.run(inputs, {}, 2, 2).at(1, 0) == before);
}

}  // namespace
}  // namespace ebbtide::tests
