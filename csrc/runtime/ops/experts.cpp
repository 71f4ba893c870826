#include "runtime/ops/experts.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace ebbtide {
namespace {

// A row takes about as long as handing over a task.
constexpr int kRowsPerTask = 4;
// Of the sum of a row's experts, where threads share that.
constexpr int kColumnsPerPart = 256;

struct Choice {
  int expert = 0;
  float weight = 0;
  int place = 0;  // among all the choices of all rows, in order of expert
};

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Best first. They are distinct even if merits are NaN.
void pick_best(std::span<const float> merits, std::span<Choice> choices) {
  const int top_k = int(choices.size());
  for (int expert = 0; expert < int(merits.size()); ++expert) {
    int rank = std::min(expert, top_k);
    for (; rank > 0 && merits[expert] > merits[choices[rank - 1].expert]; --rank) {
      if (rank < top_k) choices[rank] = choices[rank - 1];
    }
    if (rank < top_k) choices[rank].expert = expert;
  }
}

void choose_by_softmax(const MoE& moe, const float* scores, std::span<Choice> choices) {
  const int num_experts = int(moe.experts.size());
  pick_best({scores, moe.experts.size()}, choices);
  const float best = scores[choices[0].expert];
  const auto odds_of = [&](int expert) { return std::exp(scores[expert] - best); };
  float total = 0;
  if (moe.renormalize) {
    for (const Choice& choice : choices) total += odds_of(choice.expert);
  } else {
    for (int expert = 0; expert < num_experts; ++expert) total += odds_of(expert);
  }
  for (Choice& choice : choices) choice.weight = odds_of(choice.expert) / total;
}

// A group's merit is the sum of its two best. Ties go to the lower group.
void rule_out_groups(const SigmoidScoring& scoring, std::span<float> merits, float* of_groups) {
  const size_t size = merits.size() / scoring.num_groups;
  for (int group = 0; group < scoring.num_groups; ++group) {
    const std::span<const float> own = merits.subspan(group * size, size);
    Choice best[2];
    pick_best(own, best);
    of_groups[group] = own[best[0].expert] + own[best[1].expert];
  }
  for (int group = 0; group < scoring.num_groups; ++group) {
    int num_ahead = 0;
    for (int other = 0; other < scoring.num_groups; ++other) {
      num_ahead += other < group ? of_groups[other] >= of_groups[group]
                                 : of_groups[other] > of_groups[group];
    }
    if (num_ahead >= scoring.top_groups) std::fill_n(&merits[group * size], size, -kInfinity);
  }
}

void choose_by_sigmoid(const MoE& moe, const float* scores, float* scratch,
                       std::span<Choice> choices) {
  const SigmoidScoring& scoring = *moe.sigmoid;
  const std::span<float> merits(scratch, moe.experts.size());
  for (size_t expert = 0; expert < merits.size(); ++expert) {
    const float bias = scoring.choice_bias ? scoring.choice_bias[expert] : 0;
    merits[expert] = sigmoid(scores[expert]) + bias;
  }
  if (scoring.top_groups < scoring.num_groups) {
    rule_out_groups(scoring, merits, scratch + merits.size());
  }
  pick_best(merits, choices);
  float total = 0;
  for (Choice& choice : choices) total += choice.weight = sigmoid(scores[choice.expert]);
  if (!moe.renormalize) return;
  for (Choice& choice : choices) choice.weight /= total + scoring.epsilon;
}

Linear up_product(const Expert& expert, Activating activating, Rows input, Rows inner) {
  return {expert.up, activating.epilogue, input, inner, activating.nonlinearity,
          1,         activating.clamp};
}

// Its inputs are in the first rows of the scratch, and so are its results.
Product shared_down_product(const MoE& moe, const MoeScratch& scratch, int num_rows) {
  Linear down = {moe.shared->expert.down, Epilogue::kStore, scratch.inner, scratch.grouped};
  down.adapters = scratch.adapters;
  return {down, num_rows};
}

float shared_weight(const MoE& moe, const MoeScratch& scratch, int row) {
  const float* scores = scratch.scores.row<float>(row);
  return (moe.shared->has_gate ? sigmoid(scores[moe.experts.size()]) : 1) * moe.scale;
}

// The choices are worked off in order of expert, in waves of as many as the scratch has rows. So
// the scratch does not grow with top_k, an expert's rows go through it together, and a row's
// results are added in order of expert wherever the waves are cut.
//
// A shared expert that adds to the same sums ends in the first wave, where it has the first places.
class Routing {
 public:
  // The scratch holds the router's scores. `scale` multiplies every weight.
  Routing(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows input, float scale,
          int num_rows)
      : workers_(workers),
        moe_(moe),
        scratch_(scratch),
        input_(input),
        num_rows_(num_rows),
        num_shared_(moe.shared && !moe.latent ? num_rows : 0),
        choices_(size_t(num_rows) * moe.top_k),
        first_places_(moe.experts.size() + 1) {
    workers.run_rows(num_rows, kRowsPerTask, [&](int row) {
      const float* scores = scratch.scores.row<float>(row);
      const std::span<Choice> choices = choices_of(row);
      if (moe.sigmoid) {
        choose_by_sigmoid(moe, scores, scratch.merits.row<float>(row), choices);
      } else {
        choose_by_softmax(moe, scores, choices);
      }
      for (Choice& choice : choices) {
        choice.weight *= moe.expert_scales ? scale * moe.expert_scales[choice.expert] : scale;
      }
      std::ranges::sort(choices, {}, &Choice::expert);
    });
    for (Choice& choice : choices_) choice.place = first_places_[choice.expert + 1]++;
    first_places_[0] = num_shared_;
    std::partial_sum(first_places_.begin(), first_places_.end(), first_places_.begin());
    for (Choice& choice : choices_) choice.place += first_places_[choice.expert];
  }

  int num_places() const { return first_places_.back(); }

  void add_wave(int begin, int end, Rows output) {
    const bool has_shared = begin < num_shared_;
    if (num_rows_ > 1) gather(begin, end);
    multiply(begin, end, has_shared);
    const int width = moe_.experts[0].up.num_inputs;
    const auto add_parts = [&](int row, int first_part, int end_part) {
      const int first = first_part * kColumnsPerPart;
      const int count = std::min(width, end_part * kColumnsPerPart) - first;
      const auto add = [&](int place, float weight) {
        workers_.kernels.add_scaled(scratch_.grouped.row<float>(place - begin) + first, weight,
                                    count, output.row<float>(row) + first);
      };
      if (has_shared) add(row, shared_weight(moe_, scratch_, row));
      for (const Choice& choice : choices_of(row)) {
        if (choice.place >= begin && choice.place < end) add(choice.place, choice.weight);
      }
    };
    workers_.run_row_parts(num_rows_, kRowsPerTask, divide_up(width, kColumnsPerPart), add_parts);
  }

 private:
  std::span<Choice> choices_of(int row) {
    return std::span(choices_).subspan(size_t(row) * moe_.top_k, moe_.top_k);
  }

  // Brings each expert's rows together. A single row is read where it is.
  void gather(int begin, int end) {
    const int width = round_up(moe_.experts[0].up.num_inputs, kStripWidth);
    const size_t num_bytes = size_t(width) * workers_.kernels.activation_bytes;
    if (scratch_.adapters) wave_adapters_.resize(end - begin);
    workers_.run_rows(num_rows_, kRowsPerTask, [&](int row) {
      for (const Choice& choice : choices_of(row)) {
        if (choice.place < begin || choice.place >= end) continue;
        const int place = choice.place - begin;
        if (scratch_.adapters) wave_adapters_[place] = scratch_.adapters[row];
        std::memcpy(scratch_.grouped.row<char>(place), input_.row<char>(row), num_bytes);
      }
    });
  }

  // The results take the place of the grouped inputs.
  void multiply(int begin, int end, bool has_shared) {
    std::vector<Product> ups, downs;
    ups.reserve(std::min(choices_.size(), moe_.experts.size()));
    downs.reserve(ups.capacity() + 1);
    if (has_shared) downs.push_back(shared_down_product(moe_, scratch_, num_rows_));
    for (int first = std::max(begin, num_shared_), count = 0; first < end; first += count) {
      const auto next = std::ranges::upper_bound(first_places_, first);
      count = std::min(*next, end) - first;
      const Expert& expert = moe_.experts[next - first_places_.begin() - 1];
      const Rows grouped = scratch_.grouped.from(first - begin);
      const Rows inner = scratch_.inner.from(first - begin);
      const Rows input = num_rows_ > 1 ? grouped : input_;
      ups.push_back({up_product(expert, moe_.activating, input, inner), count});
      downs.push_back({{expert.down, Epilogue::kStore, inner, grouped}, count});
      if (!scratch_.adapters) continue;
      ups.back().linear.adapters = downs.back().linear.adapters =
          num_rows_ > 1 ? &wave_adapters_[first - begin] : scratch_.adapters;
    }
    run_products(workers_, ups);
    run_products(workers_, downs);
  }

  Workers& workers_;
  const MoE& moe_;
  const MoeScratch& scratch_;
  Rows input_;
  int num_rows_;
  int num_shared_;
  std::vector<Choice> choices_;                    // [row][top_k]
  std::vector<int> first_places_;                  // by expert, and then the end
  std::vector<const LoraAdapter*> wave_adapters_;  // of the grouped rows
};

void clear(Workers& workers, Rows rows, int width, int num_rows) {
  workers.run_rows(num_rows, kRowsPerTask, [&](int row) {
    std::fill_n(rows.row<float>(row), round_up(width, kStripWidth), 0.0f);
  });
}

// All the products that read the op's own input go between the same two barriers.
void multiply_input(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows input,
                    int num_rows) {
  const Rows router_input = moe.router_input.data ? moe.router_input : input;
  Linear router = {moe.router, Epilogue::kStore, router_input, scratch.scores};
  router.scale = moe.score_scale;
  std::vector<Product> products = {{router, num_rows}};
  if (const auto& shared = moe.shared) {
    products.push_back(
        {up_product(shared->expert, shared->activating, input, scratch.inner), num_rows});
  }
  if (moe.latent) {
    products.push_back(
        {{moe.latent->into, Epilogue::kStore, input, scratch.latent_sums}, num_rows});
  }
  for (Product& product : products) product.linear.adapters = scratch.adapters;
  run_products(workers, products);
}

void add_shared(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows output,
                int num_rows) {
  const Product down = shared_down_product(moe, scratch, num_rows);
  run_products(workers, {&down, 1});
  workers.run_rows(num_rows, kRowsPerTask, [&](int row) {
    workers.kernels.add_scaled(scratch.grouped.row<float>(row), shared_weight(moe, scratch, row),
                               moe.router.num_inputs, output.row<float>(row));
  });
}

void add_routed(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows input,
                Rows output, float scale, int num_rows) {
  Routing routing(workers, moe, scratch, input, scale * moe.routed_scale, num_rows);
  if (workers.stopped()) return;  // the choices may not have been made
  for (int begin = 0; begin < routing.num_places(); begin += scratch.num_rows) {
    routing.add_wave(begin, std::min(begin + scratch.num_rows, routing.num_places()), output);
  }
}

void add_latent(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows output,
                int num_rows) {
  const int width = moe.latent->out_of.num_inputs;
  const auto sums_to_inputs = [&] {
    workers.run_rows(num_rows, kRowsPerTask, [&](int row) {
      workers.kernels.to_activations(scratch.latent_sums.row<float>(row), width,
                                     scratch.latent_inputs.row<char>(row));
    });
  };
  sums_to_inputs();
  clear(workers, scratch.latent_sums, width, num_rows);
  add_routed(workers, moe, scratch, scratch.latent_inputs, scratch.latent_sums, 1, num_rows);
  sums_to_inputs();
  Linear out_of = {moe.latent->out_of, Epilogue::kAdd, scratch.latent_inputs, output};
  out_of.scale = moe.scale;
  out_of.adapters = scratch.adapters;
  run_linear(workers, out_of, num_rows);
}

}  // namespace

void run_experts(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows input,
                 Rows output, bool adds, int num_rows) {
  if (!adds) clear(workers, output, moe.router.num_inputs, num_rows);
  multiply_input(workers, moe, scratch, input, num_rows);
  if (moe.latent) {
    if (moe.shared) add_shared(workers, moe, scratch, output, num_rows);
    add_latent(workers, moe, scratch, output, num_rows);
  } else {
    add_routed(workers, moe, scratch, input, output, moe.scale, num_rows);
  }
}

}  // namespace ebbtide
