// How a LoRA adapter's matrices lie in memory. A term adds scale * B (A x) to a product's sums.
#pragma once

#include "kernels/matmul/packed.h"

namespace ebbtide {

constexpr int kLoraRankGroup = 8;  // ranks are padded with zeros to a multiple of this
constexpr int kMaxLoraRank = 512;
constexpr int kHalfPanel = kPanelWidth / 2;

// Each word is a pair of bf16, of two neighbouring ranks.
struct LoraTerm {
  // [group of ranks][strip of inputs][pair of ranks][input]. For embeddings, [token][pair].
  const uint32_t* a;
  const uint32_t* b;  // [panel][half][pair of ranks][output]
  int rank;
  float scale;
  int first_panel;
  int end_panel;
  // Of each of those panels. In a gated matrix the gates have the first, and the ups the second.
  int first_half;
  int end_half;

  EBBTIDE_INLINE bool covers(int panel) const { return panel >= first_panel && panel < end_panel; }
  EBBTIDE_INLINE int panel_words() const { return (end_half - first_half) * rank / 2 * kHalfPanel; }
  EBBTIDE_INLINE const uint32_t* panel(int index) const {
    return b + size_t(index - first_panel) * panel_words();
  }
};

// What one row's adapter adds to one matrix.
struct LoraRow {
  const LoraTerm* terms = nullptr;
  int num_terms = 0;
  const float* shrunk = nullptr;  // scale * A x, for one term after another
};

}  // namespace ebbtide
