// The sampler against a plain one that sorts, in double precision.
#include "runtime/sampling/sampler.h"

#include <algorithm>
#include <numeric>

#include "tests/harness.h"

namespace ebbtide::tests {
namespace {

class Rig {
 public:
  Rig(const Kernels& kernels, std::vector<float> values)
      : logits(std::move(values)),
        sampler(kernels, int(logits.size())),
        scratch_(Sampler::scratch_bytes(int(logits.size()))) {}

  Sampled sample(const SamplerSpec& spec, std::vector<int32_t> history = {0}, int num_top = -1,
                 int target = -1) {
    std::vector<float> row = logits;
    row.resize(round_up(int(row.size()), kPanelWidth), 1e9f);  // the padding must not win
    top_ids.assign(std::max(num_top, 0), -1);
    top_logprobs.assign(top_ids.size(), NAN);
    return sampler.sample({row.data(), &spec, choice, history, target, num_top, top_ids.data(),
                           top_logprobs.data(), mask.empty() ? nullptr : mask.data()},
                          scratch_.data(), workers);
  }

  std::vector<int> ranking() const {
    std::vector<int> ids(logits.size());
    std::iota(ids.begin(), ids.end(), 0);
    std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) { return logits[a] > logits[b]; });
    return ids;
  }

  std::vector<double> plain_probabilities(const SamplerSpec& spec) const {
    const std::vector<int> ids = ranking();
    std::vector<double> weights(logits.size());
    for (size_t place = 0; place < (spec.top_k ? size_t(spec.top_k) : ids.size()); ++place) {
      const double weight = std::exp((logits[ids[place]] - logits[ids[0]]) / spec.temperature);
      if (weight >= spec.min_p) weights[ids[place]] = weight;
    }
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    double kept = 0;
    for (const int id : ids) {
      if (kept >= spec.top_p * total) weights[id] = 0;
      kept += weights[id];
    }
    for (double& weight : weights) weight /= kept;
    return weights;
  }

  std::vector<float> logits;
  int choice = 0;
  Workers* workers = nullptr;
  Sampler sampler;
  std::vector<int32_t> mask;
  std::vector<int32_t> top_ids;
  std::vector<float> top_logprobs;

 private:
  std::vector<char> scratch_;
};

SamplerSpec sampling(double temperature, int top_k = 0, double top_p = 1, double min_p = 0) {
  SamplerSpec spec;
  spec.temperature = temperature;
  spec.top_k = top_k;
  spec.top_p = top_p;
  spec.min_p = min_p;
  return spec;
}

KERNEL_TEST(draws_follow_the_filtered_distribution) {
  constexpr int kDraws = 3000;
  Rig rig(kernels, random_values(70, 8, 1.5f));
  for (SamplerSpec spec : {sampling(1), sampling(2, 9), sampling(0.8, 0, 0.7),
                           sampling(1.5, 0, 1, 0.2), sampling(1.2, 20, 0.8, 0.05)}) {
    const std::vector<double> probabilities = rig.plain_probabilities(spec);
    std::vector<int> counts(rig.logits.size());
    for (int draw = 0; draw < kDraws; ++draw) {
      // Neighbouring seeds, choices and positions must all give independent noise.
      spec.seed = draw / 30;
      rig.choice = draw % 3;
      ++counts[rig.sample(spec, std::vector<int32_t>(1 + draw / 3 % 10)).token];
    }
    double chi_square = 0;
    int cells = 0;
    for (size_t id = 0; id < counts.size(); ++id) {
      const double expected = probabilities[id] * kDraws;
      if (expected == 0) CHECK(counts[id] == 0, "token %zu was filtered out", id);
      if (expected < 5) continue;
      chi_square += std::pow(counts[id] - expected, 2) / expected;
      ++cells;
    }
    CHECK(chi_square < cells + 4.5 * std::sqrt(2.0 * cells), "%g in %d cells", chi_square, cells);
  }
}

KERNEL_TEST(top_k_and_top_p_draw_what_a_list_of_their_tokens_would) {
  Rig rig(kernels, random_values(1500, 9, 2));  // bf16 values, so with many ties
  for (SamplerSpec spec : {sampling(1, 0, 0.3), sampling(3, 400), sampling(2, 700, 0.5)}) {
    SamplerSpec listed = sampling(spec.temperature);
    const std::vector<double> probabilities = rig.plain_probabilities(spec);
    for (int id = 0; id < 1500; ++id) {
      if (probabilities[id] > 0) listed.allowed_token_ids.push_back(id);
    }
    for (int seed = 0; seed < 60; ++seed) {
      spec.seed = listed.seed = seed;
      CHECK(rig.sample(spec).token == rig.sample(listed).token);
    }
  }
}

KERNEL_TEST(a_mask_draws_what_a_list_of_its_tokens_would) {
  std::vector<float> logits(203);
  for (size_t id = 0; id < logits.size(); ++id) logits[id] = 3 * std::sin(float(id * id));
  Rig masked(kernels, logits);
  Rig listed(kernels, logits);
  masked.mask = {-1, 0, 0x5a5a5a5a, INT32_MIN, 1, 0, -1};  // the last word passes the vocabulary
  for (SamplerSpec spec : {sampling(0), sampling(1), sampling(2, 5), sampling(1, 0, 0.6, 0.05)}) {
    spec.logit_bias = {{40, 100.0f}, {127, 1.0f}};
    for (spec.seed = 0; spec.seed < 100; ++spec.seed) {
      SamplerSpec with_list = spec;
      for (int id = 0; id < int(logits.size()); ++id) {
        if (masked.mask[id / 32] >> id % 32 & 1) with_list.allowed_token_ids.push_back(id);
      }
      const Sampled drawn = masked.sample(spec, {0}, 3);
      const Sampled expected = listed.sample(with_list, {0}, 3);
      CHECK(drawn.token == expected.token && drawn.logprob == expected.logprob);
      CHECK(masked.top_ids == listed.top_ids);
    }
  }
}

KERNEL_TEST(bans_give_way_only_where_they_leave_nothing_of_a_mask) {
  Rig rig(kernels, {5, 4, 3, 2, 1});
  rig.mask = {0b01110};
  SamplerSpec spec;
  spec.prompt_len = 1;
  spec.bad_words = {{1}};
  CHECK(rig.sample(spec).token == 2);
  spec.min_tokens = 1;
  spec.end_token_ids = {2};
  CHECK(rig.sample(spec).token == 3);
  spec.allowed_token_ids = {0, 4};
  CHECK(rig.sample(spec).token == 1);
}

KERNEL_TEST(the_best_token_survives_any_setting) {
  Rig rig(kernels, random_values(333, 10));
  rig.logits[130] = rig.logits[332] = 9;
  for (const SamplerSpec& spec : {sampling(0), sampling(1e-40), sampling(5, 1),
                                  sampling(1e30, 0, 1e-9), sampling(2, 0, 1e-300)}) {
    CHECK(rig.sample(spec).token == 130);
  }
  rig.logits[332] = 8.9f;
  CHECK(rig.sample(sampling(1e-4)).token == 130);
  CHECK(rig.sample(sampling(9, 0, 1, 1)).token == 130);
  for (const float broken : {NAN, kInfinity, -kInfinity}) {
    for (const int count : {1, 333}) {
      std::fill_n(rig.logits.begin(), count, broken);
      const Sampled sampled = rig.sample(sampling(1, 5, 0.5, 0.1), {0}, 2);
      CHECK(sampled.token >= 0 && sampled.token < 333);
      CHECK(std::isfinite(sampled.logprob) && std::isfinite(rig.top_logprobs[1]));
    }
  }
}

KERNEL_TEST(logprobs_and_ranks_come_from_the_unfiltered_logits) {
  Rig rig(kernels, random_values(1000, 11, 3));
  const std::vector<int> ranking = rig.ranking();
  double total = 0;
  for (const float logit : rig.logits) total += std::exp(double(logit));
  const auto is_logprob_of = [&](float value, int id) {
    return std::abs(value - (rig.logits[id] - std::log(total))) < 1e-5;
  };
  SamplerSpec spec = sampling(0.3, 1);
  spec.logit_bias = {{ranking[600], 100.0f}};
  for (const int num_top : {0, 1, 20, 1000}) {
    const Sampled drawn = rig.sample(spec, {0}, num_top);
    CHECK(drawn.token == ranking[600] && drawn.rank == 601 &&
          is_logprob_of(drawn.logprob, drawn.token));
    for (int place = 0; place < num_top; ++place) {
      CHECK(rig.top_ids[place] == ranking[place] &&
            is_logprob_of(rig.top_logprobs[place], ranking[place]));
    }
  }
  rig.sampler.set_unknown_tokens({ranking[0]});
  CHECK(rig.sample(sampling(0), {0}, 1).token == ranking[1] && rig.top_ids[0] == ranking[1]);
  const Sampled scored = rig.sample(spec, {0}, 0, ranking[0]);
  CHECK(scored.token == ranking[0] && is_logprob_of(scored.logprob, ranking[0]));
}

KERNEL_TEST(penalties_and_bans_read_the_right_part_of_the_history) {
  Rig rig(kernels, {4, 3, 2.5f, -1, -1.5f});
  SamplerSpec spec;
  spec.prompt_len = 1;
  const auto best_after = [&](std::vector<int32_t> history) {
    return rig.sample(spec, history).token;
  };

  spec.presence_penalty = 1.1f;
  CHECK(best_after({0, 4}) == 0);  // the prompt does not count
  CHECK(best_after({4, 0}) == 1);
  CHECK(best_after({4, 0, 0, 1, 1, 2}) == 0);  // nor does a second use
  spec.presence_penalty = 0;
  spec.frequency_penalty = 0.4f;
  CHECK(best_after({0, 0, 0}) == 0);
  CHECK(best_after({4, 0, 0, 0}) == 1);
  spec.frequency_penalty = 0;
  spec.repetition_penalty = 2;
  CHECK(best_after({0}) == 1);  // here the prompt counts
  CHECK(best_after({0, 1, 2, 0}) == 0);
  spec.allowed_token_ids = {3, 4};
  CHECK(best_after({0}) == 3 && best_after({3}) == 4);  // a negative logit is multiplied

  spec = {};
  spec.prompt_len = 1;
  spec.bad_words = {{3, 4, 0}};
  CHECK(best_after({1, 3, 4}) == 1 && best_after({3, 4}) == 0 && best_after({1, 4, 4}) == 0);
  spec.bad_words = {};
  spec.min_tokens = 2;
  spec.end_token_ids = {0, 1};
  CHECK(best_after({4, 4}) == 2 && best_after({4, 4, 4}) == 0);
}

// The logits are coarse, so that chunks far apart have ties.
KERNEL_TEST(a_row_that_is_spread_over_threads_gives_the_same_draw_and_logprobs) {
  const std::vector<float> logits = random_values(9001, 5, 2);
  Rig alone(kernels, logits), spread(kernels, logits);
  const std::vector<int> ranking = alone.ranking();
  for (const int num_threads : {2, 5, 16}) {
    ThreadPool pool(num_threads);
    Workers workers(kernels, pool);
    spread.workers = &workers;
    for (SamplerSpec spec : {sampling(0), sampling(1), sampling(2, 7), sampling(1, 0, 0.6, 0.01)}) {
      for (const int num_top : {1, 6, 40}) {
        spec.seed = num_threads * num_top;
        const Sampled expected = alone.sample(spec, {0}, num_top);
        const Sampled drawn = spread.sample(spec, {0}, num_top);
        CHECK(drawn.token == expected.token && drawn.logprob == expected.logprob);
        CHECK(ranking[drawn.rank - 1] == drawn.token && spread.top_logprobs == alone.top_logprobs);
        CHECK(std::equal(spread.top_ids.begin(), spread.top_ids.end(), ranking.begin()));
      }
    }
  }
}

}  // namespace
}  // namespace ebbtide::tests
