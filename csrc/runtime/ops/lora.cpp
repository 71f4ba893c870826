#include "runtime/ops/lora.h"

#include <bit>

#include "runtime/step.h"

namespace ebbtide {
namespace {

// They find the group's weights in L1, and together take a few microseconds.
constexpr int kRowsPerShrink = 16;

void check_term(const LoraTerm& term, int num_panels) {
  require(term.rank > 0 && term.rank <= kMaxLoraRank && term.rank % kLoraRankGroup == 0,
          "a LoRA term's rank is not whole groups, or is too large");
  require(term.first_panel >= 0 && term.end_panel <= num_panels && term.first_half >= 0 &&
              term.end_half <= 2,
          "a LoRA term lies outside its matrix");
}

int total_rank(std::span<const LoraTerm> terms) {
  int total = 0;
  for (const LoraTerm& term : terms) total += term.rank;
  return total;
}

// Calls `work(first row, rows, their terms)` for each run of rows that have one adapter.
template <class Work>
void for_each_run(const PackedMatrix& weight, RowAdapters adapters, int num_rows,
                  const Work& work) {
  for (int first = 0, end = 0; first < num_rows; first = end) {
    const LoraAdapter* adapter = adapters[first];
    while (end < num_rows && adapters[end] == adapter) ++end;
    work(first, end - first, adapter ? adapter->terms_of(weight) : std::span<const LoraTerm>());
  }
}

}  // namespace

void LoraAdapter::add(const PackedMatrix& matrix, const LoraTerm& term) {
  check_term(term, matrix.num_panels);
  terms_[matrix.words].push_back(term);
}

void LoraAdapter::set_embedding(const PackedMatrix& table, const LoraTerm& term) {
  check_term(term, divide_up(table.num_inputs, kPanelWidth));
  embedding_ = term;
}

std::span<const LoraTerm> LoraAdapter::terms_of(const PackedMatrix& matrix) const {
  const auto found = terms_.find(matrix.words);
  return found == terms_.end() ? std::span<const LoraTerm>() : found->second;
}

void LoraAdapter::adapt_embedding(const Kernels& kernels, int table_row, float* output) const {
  if (!embedding_) return;
  const LoraTerm& term = *embedding_;
  const uint32_t* pairs = term.a + size_t(table_row) * term.rank / 2;
  float shrunk[kMaxLoraRank];
  for (int pair = 0; pair < term.rank / 2; ++pair) {
    shrunk[2 * pair] = term.scale * std::bit_cast<float>(pairs[pair] << 16);
    shrunk[2 * pair + 1] = term.scale * std::bit_cast<float>(pairs[pair] & 0xffff0000u);
  }
  for (int panel = term.first_panel; panel < term.end_panel; ++panel) {
    kernels.lora_expand({&term, 1, shrunk}, panel, output + panel * kPanelWidth);
  }
}

int LoraRound::rows_that_fit(const PackedMatrix& weight, RowAdapters adapters, int num_rows) const {
  int widest = 0;
  for_each_run(weight, adapters, num_rows, [&](int, int, std::span<const LoraTerm> terms) {
    widest = std::max(widest, total_rank(terms));
  });
  if (widest == 0) return num_rows;
  return std::min(num_rows, int(workers_.lora_scratch.size() - scratch_used_) / widest);
}

int LoraRound::add(const PackedMatrix& weight, RowAdapters adapters, Rows input, int num_rows) {
  const int number = int(rows_.size());
  const auto add_run = [&](int first, int count, std::span<const LoraTerm> terms) {
    const int width = total_rank(terms);
    float* shrunk = workers_.lora_scratch.data() + scratch_used_;
    scratch_used_ += size_t(count) * width;
    for (int row = 0; row < count; ++row) {
      rows_.push_back({terms.data(), int(terms.size()), shrunk + row * width});
    }
    for (int row = 0; row < count; row += kRowsPerShrink) {
      float* own = shrunk + row * width;
      for (const LoraTerm& term : terms) {
        const Rows results = {reinterpret_cast<char*>(own), width * sizeof(float)};
        for (int group = 0; group < term.rank / kLoraRankGroup; ++group) {
          shrinks_.push_back({&term, group, input.from(first + row), weight.num_inputs, results,
                              std::min(kRowsPerShrink, count - row)});
        }
        own += term.rank;
      }
    }
  };
  for_each_run(weight, adapters, num_rows, add_run);
  return number;
}

void LoraRound::shrink() {
  if (shrinks_.empty()) return;
  workers_.run(int(shrinks_.size()), [&](int index, int) {
    const Shrink& task = shrinks_[index];
    for (int row = 0; row < task.num_rows; ++row) {
      workers_.kernels.lora_shrink(*task.term, task.group, task.input.row<char>(row),
                                   task.num_inputs, task.shrunk.row<float>(row));
    }
  });
}

void LoraRound::clear() {
  rows_.clear();
  shrinks_.clear();
  scratch_used_ = 0;
}

void prefetch_expands(std::span<const LoraRow> rows, int panel) {
  const LoraTerm* last = nullptr;
  for (const LoraRow& row : rows) {
    if (row.terms == last) continue;
    last = row.terms;
    for (const LoraTerm& term : std::span(row.terms, row.num_terms)) {
      if (!term.covers(panel)) continue;
      const uint32_t* words = term.panel(panel);
      for (int at = 0; at < term.panel_words(); at += kStripWidth) {
        __builtin_prefetch(words + at, 0, 2);
      }
    }
  }
  asm volatile("");  // GCC drops the call of a function that only prefetches
}

}  // namespace ebbtide
