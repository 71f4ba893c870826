// A mixture of experts: routes the rows, groups them by expert, and adds up the results.
#pragma once

#include <optional>
#include <vector>

#include "runtime/ops/linear.h"

namespace ebbtide {

struct Expert {
  PackedMatrix up;
  PackedMatrix down;
};

struct Activating {
  Epilogue epilogue = Epilogue::kGated;  // or kActivated
  Nonlinearity nonlinearity = Nonlinearity::kSilu;
  Clamp clamp = {};
};

struct SigmoidScoring {
  const float* choice_bias = nullptr;
  int num_groups = 1;
  int top_groups = 1;
  float epsilon = 0;
};

struct SharedExpert {
  Expert expert;
  Activating activating;
  bool has_gate;
};

struct Latent {
  PackedMatrix into;
  PackedMatrix out_of;
};

// `ops.experts.MoE` in Python explains the fields. The output is as wide as the input.
struct MoE {
  PackedMatrix router;
  std::vector<Expert> experts;
  Activating activating;
  int top_k;
  bool renormalize;
  std::optional<SigmoidScoring> sigmoid = {};  // without it, a softmax
  std::optional<SharedExpert> shared = {};
  std::optional<Latent> latent = {};
  float routed_scale = 1;
  float scale = 1;
  Rows router_input = {};  // activations; without them, the router reads the op's input
  float score_scale = 1;
  const float* expert_scales = nullptr;
};

// Each has `num_rows` rows, which must be at least as many as the op has.
struct MoeScratch {
  Rows scores;   // floats, one for each output of the router
  Rows grouped;  // floats, as wide as the input and as any latent space
  Rows inner;    // activations, as wide as any expert's MLP
  int num_rows;
  Rows merits = {};                // for sigmoids: floats, one for each expert and each group
  Rows latent_inputs = {};         // activations, as wide as the latent space
  Rows latent_sums = {};           // floats, the same
  RowAdapters adapters = nullptr;  // of the op's rows
};

// Reads activations and writes floats, or adds to them. An expert that no row takes is not read.
void run_experts(Workers&, const MoE&, const MoeScratch&, Rows input, Rows output, bool adds,
                 int num_rows);

}  // namespace ebbtide
