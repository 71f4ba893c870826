// Turns one row of logits into a token and its logprobs.
//
// A draw depends on the logits, the settings, the sequence's tokens and nothing else. The sampler
// keeps no state between rows, and its scratch is a few rows for each thread, whatever the batch.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "runtime/sampling/logit_passes.h"

namespace ebbtide {

constexpr int kTokensPerMaskWord = 32;

// What all the choices of a request have in common. `SamplerSpec` in Python explains the fields.
struct SamplerSpec {
  int prompt_len = 0;
  uint64_t seed = 0;
  double temperature = 0;
  int top_k = 0;
  double top_p = 1;
  double min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  double repetition_penalty = 1;
  int min_tokens = 0;
  std::vector<int> end_token_ids;
  std::vector<std::pair<int, float>> logit_bias;
  std::vector<int> allowed_token_ids;
  std::vector<std::vector<int>> bad_words;

  bool fits(int vocab_size) const;
  bool operator==(const SamplerSpec&) const = default;
};

struct SamplerRow {
  float* logits;  // with room for the padded vocabulary; overwritten
  const SamplerSpec* spec;
  int choice;
  std::span<const int32_t> history;  // the sequence's tokens, up to and with this row's
  int target;                        // the token to score, or negative to draw one
  int num_top;                       // negative for no logprobs
  int32_t* top_token_ids;
  float* top_logprobs;
  const int32_t* mask = nullptr;  // a bit for each token that a grammar allows, or null for all
};

struct Sampled {
  int token;
  float logprob;
  int rank;
};

class Sampler {
 public:
  // The least logprob reported: JSON has no infinity.
  static constexpr float kLogprobFloor = -9999.0f;

  Sampler(const Kernels&, int vocab_size);

  // For each thread. It must be zeros at first.
  static size_t scratch_bytes(int vocab_size);

  // Ids that are never drawn nor listed among the best.
  void set_unknown_tokens(std::vector<int> ids);

  // With workers, it spreads its passes over them, and so must not be called from a task.
  Sampled sample(const SamplerRow&, char* scratch, Workers* = nullptr) const;

 private:
  struct Scratch;

  void list_top(const SamplerRow&, float log_total, Scratch&) const;
  void ban_within_mask(const SamplerRow&, float* logits, Scratch&) const;
  void ban(const SamplerRow&, float* logits, const Scratch&) const;
  void constrain(const SamplerRow&, float* logits, Scratch&) const;
  int draw(const SamplerRow&, const float* logits, Scratch&) const;

  const Kernels& kernels_;
  int vocab_size_;
  int padded_size_;
  std::vector<int> unknown_tokens_;
};

}  // namespace ebbtide
