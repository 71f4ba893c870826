#include "runtime/experts.h"

#include <cmath>
#include <cstring>
#include <numeric>

namespace ebbtide {
namespace {

// A row takes about as long as handing over a task.
constexpr int kRowsPerTask = 4;

struct Choice {
  int expert = 0;
  float weight = 0;
  int place = 0;  // among all the choices of all rows, in order of expert
};

// Leaves the choices in order of expert. They are distinct even if scores are NaN.
void choose(const MoE& moe, const float* scores, std::span<Choice> choices) {
  const int num_experts = int(moe.experts.size());
  for (int expert = 0; expert < num_experts; ++expert) {
    int rank = std::min(expert, moe.top_k);
    for (; rank > 0 && scores[expert] > scores[choices[rank - 1].expert]; --rank) {
      if (rank < moe.top_k) choices[rank] = choices[rank - 1];
    }
    if (rank < moe.top_k) choices[rank].expert = expert;
  }
  const float best = scores[choices[0].expert];
  const auto odds_of = [&](int expert) { return std::exp(scores[expert] - best); };
  float total = 0;
  if (moe.renormalize) {
    for (const Choice& choice : choices) total += odds_of(choice.expert);
  } else {
    for (int expert = 0; expert < num_experts; ++expert) total += odds_of(expert);
  }
  for (Choice& choice : choices) choice.weight = odds_of(choice.expert) / total;
  std::ranges::sort(choices, {}, &Choice::expert);
}

// The choices are worked off in order of expert, in waves of as many as the scratch has rows. So
// the scratch does not grow with top_k, an expert's rows go through it together, and a row's
// results are added in order of expert wherever the waves are cut.
class Routing {
 public:
  Routing(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows input, int num_rows)
      : workers_(workers),
        moe_(moe),
        scratch_(scratch),
        input_(input),
        num_rows_(num_rows),
        choices_(size_t(num_rows) * moe.top_k),
        first_places_(moe.experts.size() + 1) {
    run_linear(workers, {moe.router, Epilogue::kStore, input, scratch.scores}, num_rows);
    workers.run_rows(num_rows, kRowsPerTask, [&](int row) {
      choose(moe, scratch.scores.row<float>(row), choices_of(row));
    });
    for (Choice& choice : choices_) choice.place = first_places_[choice.expert + 1]++;
    std::partial_sum(first_places_.begin(), first_places_.end(), first_places_.begin());
    for (Choice& choice : choices_) choice.place += first_places_[choice.expert];
  }

  int num_choices() const { return int(choices_.size()); }

  void add_wave(int begin, int end, Rows output) {
    const Kernels& kernels = workers_.kernels;
    const int width = moe_.router.num_inputs;
    const size_t input_bytes = size_t(round_up(width, kStripWidth)) * kernels.activation_bytes;
    for_each_choice(begin, end, [&](int row, const Choice& choice) {
      std::memcpy(scratch_.grouped.row<char>(choice.place - begin), input_.row<char>(row),
                  input_bytes);
    });
    multiply(begin, end);
    for_each_choice(begin, end, [&](int row, const Choice& choice) {
      kernels.add_scaled(scratch_.grouped.row<float>(choice.place - begin), choice.weight, width,
                         output.row<float>(row));
    });
  }

 private:
  std::span<Choice> choices_of(int row) {
    return std::span(choices_).subspan(size_t(row) * moe_.top_k, moe_.top_k);
  }

  template <class Work>
  void for_each_choice(int begin, int end, const Work& work) {
    workers_.run_rows(num_rows_, kRowsPerTask, [&](int row) {
      for (const Choice& choice : choices_of(row)) {
        if (choice.place >= begin && choice.place < end) work(row, choice);
      }
    });
  }

  // The results take the place of the grouped inputs. All threads share each expert's panels.
  void multiply(int begin, int end) {
    std::vector<Product> ups, downs;
    for (size_t index = 0; index < moe_.experts.size(); ++index) {
      const int first = std::max(first_places_[index], begin);
      const int count = std::min(first_places_[index + 1], end) - first;
      if (count <= 0) continue;
      const Expert& expert = moe_.experts[index];
      const Rows grouped = scratch_.grouped.from(first - begin);
      const Rows inner = scratch_.inner.from(first - begin);
      ups.push_back(
          {{expert.gate_up, Epilogue::kGated, grouped, inner, moe_.nonlinearity}, count});
      downs.push_back({{expert.down, Epilogue::kStore, inner, grouped}, count});
    }
    run_products(workers_, ups);
    run_products(workers_, downs);
  }

  Workers& workers_;
  const MoE& moe_;
  const MoeScratch& scratch_;
  Rows input_;
  int num_rows_;
  std::vector<Choice> choices_;    // [row][top_k]
  std::vector<int> first_places_;  // by expert, and then the end
};

}  // namespace

void run_experts(Workers& workers, const MoE& moe, const MoeScratch& scratch, Rows input,
                 Rows output, bool adds, int num_rows) {
  if (!adds) {
    const int padded_width = round_up(moe.router.num_inputs, kStripWidth);
    workers.run_rows(num_rows, kRowsPerTask,
                     [&](int row) { std::fill_n(output.row<float>(row), padded_width, 0.0f); });
  }
  Routing routing(workers, moe, scratch, input, num_rows);
  for (int begin = 0; begin < routing.num_choices(); begin += scratch.num_rows) {
    routing.add_wave(begin, std::min(begin + scratch.num_rows, routing.num_choices()), output);
  }
}

}  // namespace ebbtide
