// A model's forward pass as a flat list of ops, recorded once and replayed for every step.
//
// The ops hold addresses. Whoever records them owns that memory and keeps it mapped.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "runtime/ops/attention.h"
#include "runtime/ops/experts.h"
#include "runtime/ops/latent_attention.h"
#include "runtime/ops/linear.h"
#include "runtime/ops/recurrent.h"
#include "runtime/profile.h"
#include "runtime/sampling/sampler.h"
#include "runtime/step.h"

namespace ebbtide {

struct EmbedOp {
  PackedMatrix table;
  Rows output;
  float scale = 1;
  // The tokens that the table holds. Any other gives zeros.
  int first_token = 0;
  int end_token = INT32_MAX;
};

// Adds each token's row of the table to `sums`.
struct PositionsOp {
  PackedMatrix table;
  int num_positions;
  Rows scratch;
  Rows sums;
};

struct AnglesOp {
  std::vector<float> frequencies;
  float scale;
  Rows output;
  std::vector<int> axes = {};  // see `compute_angles`
};

// Part 0 of an image's encoded rows replaces theirs in `rows`, and any other part is added.
struct ImageInputOp {
  int width;
  int part;
  Rows rows;
};

struct NormOp {
  Norm norm;
  NormResult result;
  Rows input;
  Rows output;
  bool outputs_only;
};

struct ScaleOp {
  int width;
  const float* factor;
  Rows rows;
  bool outputs_only;
};

struct LayerInputOp {
  LayerInput input;
  Rows gate;
  Rows projected;  // these two start at the layer's columns, and have a row for every token
  Rows looked_up;
  Rows output;
  bool outputs_only;
};

struct ToActivationsOp {
  int width;
  Rows input;
  Rows output;
  bool outputs_only;
};

// A weight is several matrices if its parts are stored in different formats.
struct LinearOp {
  std::vector<Linear> linears;
  bool outputs_only;
};

struct ExpertsOp {
  MoE moe;
  MoeScratch scratch;
  Rows input;
  Rows output;
  bool adds;
  bool outputs_only;
};

struct AttentionOp {
  Attention attention;  // its cache's address comes from `attach_cache`
  int layer_index;      // within its group
  std::optional<LatentLayer> latent = {};
};

struct RecurrentOp {
  RecurrentLayer layer;  // its offset comes from `attach_states`
  int layer_index;
  RecurrentRows rows;
  // Where ranks share a group of heads, the `Host` call that averages their mean squares.
  int average_call = -1;
  Rows mean_squares = {};
};

// These two copy floats from and to the batch.
struct HiddenInputOp {
  int width;
  Rows output;
};

struct HiddenOutputOp {
  int width;
  Rows input;
  bool outputs_only;
};

// Of activations.
struct ConcatOp {
  Rows left;
  int left_width;
  Rows right;
  int right_width;
  Rows output;
  bool outputs_only;
};

struct OutputRowsOp {
  Rows input;
  Rows output;
};

// Calls `Host` between two ops, which is where the ranks of a split model exchange their rows.
struct HostOp {
  int call;
  bool outputs_only;
};

struct AddOp {
  int width;
  Rows input;
  Rows sums;
  bool outputs_only;
};

// The logits are made and sampled in slices, so their memory does not grow with the batch.
struct HeadOp {
  PackedMatrix weight;
  Rows input;
  Rows logits;
  int slice_rows;
  float cap = 0;  // above 0, a logit becomes cap * tanh(logit / cap)
  // With a split vocabulary, the `Host` call that brings each slice to the one rank that samples.
  int gather_call = -1;
  bool samples = true;
  float scale = 1;
};

using Op =
    std::variant<EmbedOp, PositionsOp, AnglesOp, NormOp, ToActivationsOp, LinearOp, ExpertsOp,
                 AttentionOp, RecurrentOp, HiddenInputOp, HiddenOutputOp, ConcatOp, OutputRowsOp,
                 HostOp, AddOp, ScaleOp, LayerInputOp, ImageInputOp, HeadOp>;

// Returns whether the step goes on. Other ranks wait for each call, so it is made even in a step
// that has `stopped`, until one returns false.
using Host = std::function<bool(int call, int num_rows, bool stopped)>;

// An entry, or a row, for each output row of the batch.
struct Results {
  int32_t* token_ids;
  float* logprobs;
  int32_t* ranks;
  int32_t* top_token_ids;
  float* top_logprobs;
  int top_width;
  float* logits = nullptr;  // [outputs, vocabulary], for those who want them all
};

struct ProgramShape {
  int vocab_size;
  int max_tokens;
  int max_outputs;
  int max_slots;
};

struct ProgramScratch {
  char* sampler;              // Sampler::scratch_bytes for each thread
  std::span<float> partials;  // see `Workers`
  std::span<char> quantized_inputs = {};
};

class Program {
 public:
  Program(const Kernels&, ThreadPool&, ProgramShape, ProgramScratch);

  void add(Op op) { ops_.push_back(std::move(op)); }
  void attach_cache(int group, const CacheRegion&);
  // For the recurrent group, which has no block table.
  void attach_states(const CacheRegion&, size_t layer_bytes, int max_drafts);
  void attach_input_scratch(std::span<char> memory) { scratch_.quantized_inputs = memory; }
  // A batch names each chunk's LoRA adapter by its number, which is not negative.
  void set_adapter(int number, LoraAdapter);
  void drop_adapter(int number);
  void set_sampler(int slot, SamplerSpec, int choice);
  void set_unknown_tokens(std::vector<int> ids) { sampler_.set_unknown_tokens(std::move(ids)); }

  // Returns false, with the results and the step's part of the cache undefined, if interrupted.
  bool run(const Batch&, const Results&, const Host& host = {});

  // Until the trace stops, steps are cut for so many threads, and their tasks run one at a time.
  void start_trace(int num_threads);
  std::vector<TracedJob> stop_trace();

  Profile profile;

 private:
  class Replay;

  struct CacheGroup {
    KvLayer shape;
    int64_t num_blocks = 0;
  };

  void check(const Step&, const Results&) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  ProgramShape shape_;
  ProgramScratch scratch_;
  Sampler sampler_;
  std::vector<Op> ops_;
  std::vector<CacheGroup> groups_;
  std::optional<CacheRegion> states_;
  int max_drafts_ = 0;
  // By slot. A spec's lists can take a megabyte, so the slots of one request share it.
  std::vector<std::shared_ptr<const SamplerSpec>> specs_;
  std::vector<int> choices_;
  std::unordered_map<int, LoraAdapter> adapters_;
  std::vector<float> lora_scratch_;  // empty while there is no adapter
  std::optional<TaskTrace> trace_;
  int num_traces_ = 0;
  std::vector<float> traced_partials_;  // as much for each thread as the pool's own have
};

}  // namespace ebbtide
