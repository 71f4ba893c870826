// LoRA adapters, and their part in a round of products.
//
// A pass before the products shrinks each adapted row's input. The expand is in the product's
// epilogue, so an adapter takes no further pass over the outputs, and works with any weights.
#pragma once

#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "runtime/workers.h"

namespace ebbtide {

// Floats. It holds the shrunk inputs of a round: 8,192 rows of four terms of rank 8.
constexpr size_t kLoraScratchSize = 256 << 10;

// It holds addresses. Whoever makes it owns that memory.
class LoraAdapter {
 public:
  void add(const PackedMatrix&, const LoraTerm&);
  void set_embedding(const PackedMatrix& table, const LoraTerm&);

  std::span<const LoraTerm> terms_of(const PackedMatrix&) const;
  // Adds to a row that was looked up in the table of tokens.
  void adapt_embedding(const Kernels&, int table_row, float* output) const;

 private:
  std::unordered_map<const uint32_t*, std::vector<LoraTerm>> terms_;  // by the matrix's words
  std::optional<LoraTerm> embedding_;
};

// One for each row, and null for a row of the base model. It is itself null if all are.
using RowAdapters = const LoraAdapter* const*;

// The adapted rows of the products that run between two barriers.
class LoraRound {
 public:
  explicit LoraRound(Workers& workers) : workers_(workers) {}

  int rows_that_fit(const PackedMatrix&, RowAdapters, int num_rows) const;
  // Returns the number that `rows_from` has for the first row.
  int add(const PackedMatrix&, RowAdapters, Rows input, int num_rows);
  void shrink();
  const LoraRow* rows_from(int number) const { return &rows_[number]; }
  void clear();

 private:
  // One group of a term's ranks, for neighbouring rows of one adapter.
  struct Shrink {
    const LoraTerm* term;
    int group;
    Rows input;
    int num_inputs;
    Rows shrunk;
    int num_rows;
  };

  Workers& workers_;
  std::vector<LoraRow> rows_;
  std::vector<Shrink> shrinks_;
  size_t scratch_used_ = 0;
};

// Asks for what these rows' expands will read at the end of a panel.
void prefetch_expands(std::span<const LoraRow>, int panel);

}  // namespace ebbtide
