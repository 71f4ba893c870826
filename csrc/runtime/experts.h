// A mixture of experts: routes the rows, groups them by expert, and adds up the results.
#pragma once

#include <vector>

#include "runtime/linear.h"

namespace ebbtide {

struct Expert {
  PackedMatrix gate_up;
  PackedMatrix down;
};

// `ops.trace.MoE` in Python explains the fields. The output is as wide as the input.
struct MoE {
  PackedMatrix router;
  std::vector<Expert> experts;
  Nonlinearity nonlinearity;
  int top_k;
  bool renormalize;
};

// Each has `num_rows` rows, which must be at least as many as the op has.
struct MoeScratch {
  Rows scores;   // floats, one for each expert
  Rows grouped;  // floats, as wide as the input
  Rows inner;    // activations, as wide as an expert's MLP
  int num_rows;
};

// Reads activations and writes floats, or adds to them. An expert that no row takes is not read.
void run_experts(Workers&, const MoE&, const MoeScratch&, Rows input, Rows output, bool adds,
                 int num_rows);

}  // namespace ebbtide
