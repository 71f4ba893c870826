// The kernels' interface: data layouts, and a table of functions for each instruction set.
//
// A kernel does one task on one thread. What it computes for a row never depends on the other rows
// or on how the work was cut, which is what makes an answer independent of the load.
//
// Kernels are compiled with flags that not every CPU can run. They call nothing from the standard
// library that could be emitted out of line, because the linker might give that copy to everyone.
#pragma once

#include "kernels/matmul/lora_terms.h"
#include "kernels/matmul/packed.h"

namespace ebbtide {

constexpr int kMaxMatmulRows = 192;  // of one task: its sums take 48 KiB of stack
constexpr int kTileTokens = kStripWidth;
// Attention takes the softmax of each span of positions alone, then merges the spans in order.
// Spans are anchored at position 0, so prefill, decode and a split among threads all agree.
constexpr int kSpanTokens = 256;
constexpr int kMaxAttentionRows = 48;  // of one task
constexpr int kMaxHeadSize = 512;
constexpr int kMaxRopeSize = 64;  // of the key that goes with a latent
constexpr float kInfinity = __builtin_inff();

// Rows of floats, or of activations: what a matrix product reads, bf16 or float32 by instruction
// set. A row has room up to a multiple of kPanelWidth, and holds zeros from its width to a multiple
// of kStripWidth, so no kernel needs a tail.
struct Rows {
  char* data = nullptr;
  size_t stride = 0;  // bytes

  template <class Element>
  EBBTIDE_INLINE Element* row(int index) const {
    return reinterpret_cast<Element*>(data + index * stride);
  }
  EBBTIDE_INLINE Rows from(int index) const { return {row<char>(index), stride}; }
};

enum class Epilogue {
  kStore,      // floats
  kAdd,        // floats, added to what is there
  kGated,      // activations, half as many: nonlinearity(gate) * up
  kActivated,  // activations: nonlinearity(sum)
};

enum class Nonlinearity { kSilu, kGelu, kGeluTanh, kRelu, kRelu2 };

// With a limit, it takes the place of a gated product's nonlinearity. See `ops.experts.Clamp`.
struct Clamp {
  float limit = 0;
  float gain = 1;
};

struct MatmulTask {
  PackedMatrix weight;
  Epilogue epilogue;
  Nonlinearity nonlinearity;
  Clamp clamp;
  float scale;  // multiplies floats, with their bias
  Rows input;   // quantised, if the weights are integers
  Rows output;
  int num_rows;
  int panel;
  const uint32_t* next_panel;     // what this thread will probably read next
  const LoraRow* lora = nullptr;  // one for each row, if any has an adapter
  // All of the weight's, unless there are partials.
  int first_segment = 0;
  int end_segment = weight.num_segments();
  // With these, the task only leaves its segments' sums, as [segment][row][output]. Once all are
  // there, one that `merges` adds them up, and does the epilogue.
  void* partials = nullptr;
  bool merges = false;
};

// With a bias it is a layer norm, which first takes away the mean. Without, it is an RMS norm.
struct Norm {
  const float* weight;  // padded with zeros, as a row is
  const float* bias;
  int width;
  float epsilon;
};

enum class NormResult { kActivations, kFloats, kAdded };

// See `ops.layer_inputs.GatedLayerInput`. The norm has no bias, and its width is the result's.
struct LayerInput {
  Norm norm;
  Nonlinearity nonlinearity;
  float table_scale;
  float scale;
};

// One layer of the KV cache. A block is [layer][KV head][tile of 16 tokens], and a tile is its keys
// as [pair of elements][token][2] and then its values as [pair of tokens][element][2]: both are
// strips of a packed matrix, so attention uses the matrix product's inner loop. With 8-bit codes a
// word holds four in place of a pair, and a line of scales follows: for each token, its key's and
// its value's in bf16. With float16, each line has the first of its 16 pairs and then the second.
//
// A latent cache has one head, which is both key and value. Its tile has the latents laid out as
// keys, and then in the same way the rest of the keys: the part that has RoPE.
struct KvLayer {
  char* data = nullptr;  // this layer's part of block 0
  size_t page_bytes = 0;
  size_t block_bytes = 0;
  int blocks_per_page = 0;
  int block_size = 0;
  int num_kv_heads = 0;
  int head_size = 0;
  int window = 0;         // 0 is full attention
  int element_bytes = 2;  // 1 for int8
  int rope_size = 0;      // of a latent cache alone
  bool is_float16 = false;

  // Pads a latent to whole panels, and the rest to what the matrix unit takes at once.
  EBBTIDE_INLINE KvLayer as_latent(int unpadded_rope_size) const {
    KvLayer padded = *this;
    padded.head_size = round_up(head_size, kPanelWidth);
    padded.rope_size = round_up(unpadded_rope_size, 2 * kStripWidth);
    return padded;
  }
  // Describes the second half of a latent cache's tile as keys.
  EBBTIDE_INLINE KvLayer rope_part() const {
    return {.head_size = rope_size, .element_bytes = element_bytes};
  }
  EBBTIDE_INLINE bool is_latent() const { return rope_size > 0; }
  EBBTIDE_INLINE int padded_head_size() const { return round_up(head_size, kStripWidth); }
  EBBTIDE_INLINE bool has_scales() const { return element_bytes == 1; }
  // The keys of a tile, and also its values, in 32-bit words.
  EBBTIDE_INLINE int half_tile() const {
    return padded_head_size() * (kTileTokens / 4) * element_bytes;
  }
  EBBTIDE_INLINE int scales_start() const {
    return half_tile() + (is_latent() ? rope_part().half_tile() : half_tile());
  }
  EBBTIDE_INLINE int tile_words() const { return scales_start() + has_scales() * kTileTokens; }
  EBBTIDE_INLINE int head_words() const { return block_size / kTileTokens * tile_words(); }
  // This layer's part of a block.
  EBBTIDE_INLINE size_t layer_bytes() const {
    return sizeof(uint32_t) * num_kv_heads * head_words();
  }
  EBBTIDE_INLINE int first_visible(int position) const {
    return window > 0 && position >= window ? position - window + 1 : 0;
  }
  EBBTIDE_INLINE uint32_t* tile(const int32_t* blocks, int head, int position) const {
    const int block = blocks[position / block_size];
    char* start =
        data + block / blocks_per_page * page_bytes + block % blocks_per_page * block_bytes;
    const int tile_in_block = position % block_size / kTileTokens;
    return reinterpret_cast<uint32_t*>(start) + head * head_words() + tile_in_block * tile_words();
  }
};

// What each of the gates that follow a row's values is for.
enum class AttentionGate { kNone, kElement, kHead };

// What follows the queries in a row. The value of each is the number of parts.
enum class KvInRow {
  kNone = 0,  // another layer has written the cache
  kKeys = 1,  // which are also the values
  kKeysAndValues = 2,
};

struct AttentionLayer {
  KvLayer cache;
  int num_heads = 0;
  float scale = 1;
  int num_frequencies = 0;  // with none there is no RoPE, and the angles are not read
  float soft_cap = 0;       // attention logit softcap; above 0, s becomes cap * tanh(s / cap)
  // Weights of head_size, or none, for an RMS norm of each head before RoPE.
  const float* query_norm = nullptr;
  const float* key_norm = nullptr;
  float norm_epsilon = 0;
  AttentionGate gate = AttentionGate::kNone;
  KvInRow kv_in_row = KvInRow::kKeysAndValues;
  float value_norm_epsilon = -1;  // from 0 up, each head of values has an RMS norm without weights
  const float* sinks = nullptr;   // by head: one more score in its softmax, which has no value
  // A query at position p is multiplied by 1 + beta * ln(1 + floor(p / period)).
  float query_scale_beta = 0;
  int query_scale_period = 1;
  int latent_query_stride = 0;  // floats from one head's query to the next, with a latent cache
  int rope_sections = 1;        // equal runs of a head, each with its own cosines and then sines
  // As [head][2 * bias_reach + 1], in units of ln 2. It is added to a score, by the key's position
  // less the query's.
  const float* relative_bias = nullptr;
  int bias_reach = 0;

  EBBTIDE_INLINE int gates_start() const {
    return (num_heads + int(kv_in_row) * cache.num_kv_heads) * cache.head_size;
  }
  EBBTIDE_INLINE int heads_per_kv() const { return num_heads / cache.num_kv_heads; }
  // A query's result over some spans: unnormalised values, and then their totals.
  EBBTIDE_INLINE int partial_floats() const { return cache.padded_head_size() + kStripWidth; }
};

struct CacheWriteTask {
  float* qkv;           // one token's queries, keys and values, rotated in place; or its latent
  const float* angles;  // its cosines, then its sines
  const int32_t* blocks;
  int position;
  bool is_last;  // no later position of the sequence is in the cache or in this step
  float query_scale;
  int first_head = 0;  // of the KV heads, each with its queries
  int end_head = 1;
};

// Queries that share a KV head. Query q is head q % heads_per_kv of token q / heads_per_kv.
struct AttentionTask {
  Rows qkv;     // from token 0
  Rows output;  // from token 0
  const int32_t* blocks;
  int first_position;  // of token 0
  int kv_head;
  int first_query;
  int num_queries;
  int first_span;
  int end_span;
  // With this, `attend` stops at [span - first_span][query] partial results, for `merge_spans`.
  float* partials;
  // With this, `merge_spans` leaves its result in the first span's place, for more to be added.
  bool keeps_partial = false;
  // A query also sees so many keys after its own, as far as `last_position`.
  int lookahead = 0;
  int last_position = INT32_MAX;

  EBBTIDE_INLINE int last_visible(int position) const {
    return last_position - position < lookahead ? last_position : position + lookahead;
  }
};

// Tokens are ranked by logit, ties to the lower id. A cut keeps those that rank ahead of this
// place.
struct Cut {
  float logit;
  int id;
};

// Of several runs of tokens, the draw is the first with the highest speed.
struct Drawn {
  int id;  // -1 if the cut keeps none
  double speed;
};

struct Tally {
  float weight;
  int count;
};

// For weights of 8 bits or fewer.
struct IntegerKernels {
  void (*matmul)(const MatmulTask&);
  void (*embed)(const PackedMatrix& table, int token, float* output);
  // Makes a row of activations into the input of a product with this matrix.
  void (*quantize_inputs)(const void* input, const PackedMatrix&, char* output);
  // These round one output's bf16 weights, and fill whole blocks. The first returns the scale.
  float (*round_to_bytes)(const uint16_t* weights, int width, bool rotated, int8_t* bytes);
  void (*round_to_groups)(const uint16_t* weights, int width, const WeightFormat&, uint8_t* codes,
                          float* scales);
  // As Kernels::float_rate, for codes of 8 bits and for narrower ones.
  double (*int8_rate)(int64_t rounds);
  double (*int4_rate)(int64_t rounds);
};

struct RecurrentKernels;  // in recurrent_layer.h
struct BoundedKernels;    // in bounded.h

struct Kernels {
  const char* name;
  int activation_bytes;
  int tile_rows;

  void (*matmul)(const MatmulTask&);
  void (*embed)(const PackedMatrix& table, int token, float* output);
  // Returns the scale of one output's weights: the power of two that they have been divided by.
  float (*round_to_float16)(const float* weights, int width, uint16_t* rounded);
  void (*normalize)(const Norm&, const float* input, NormResult, void* output);
  void (*to_activations)(const float* input, int width, void* output);
  void (*activate_row)(Nonlinearity, const float* input, int width, float* output);
  void (*add_scaled)(const float* input, float scale, int width, float* output);
  // `projected` and `looked_up` are runs within rows: up to a strip past them is read, and ignored.
  void (*gate_layer_input)(const LayerInput&, const float* gate, const float* projected,
                           const float* looked_up, void* output);
  // Fills one group of a term's ranks in `shrunk`, from a row of activations.
  void (*lora_shrink)(const LoraTerm&, int group, const void* input, int num_inputs, float* shrunk);
  void (*lora_expand)(const LoraRow&, int panel, float* sums);  // adds to that panel's sums
  void (*write_cache)(const AttentionLayer&, const CacheWriteTask&);
  // `next` is what this thread will probably do next, or null.
  void (*attend)(const AttentionLayer&, const AttentionTask&, const AttentionTask* next);
  void (*merge_spans)(const AttentionLayer&, const AttentionTask&);

  // Passes over a row of logits. `size` is a multiple of kPanelWidth.
  void (*cap_logits)(float* logits, int size, float cap);
  float (*max_logit)(const float* logits, int size);
  // The first id from `start` whose logit is above `floor`, or `size`.
  int (*next_above)(const float* logits, int start, int size, float floor);
  // weights = exp((logits - max) * scale). Returns their sum.
  float (*exponentiate)(const float* logits, int size, float max, float scale, float* weights);
  Tally (*tally)(const float* logits, const float* weights, int size, Cut);
  // Draws among the tokens of a run that the cut keeps, in proportion to their weights.
  Drawn (*gumbel_max)(const float* logits, const float* weights, int first, int end, Cut,
                      uint64_t key);

  // Loops that find the hardware's limits. The rate returns the operations that it did.
  uint32_t (*read_memory)(const char* data, size_t bytes, int streams);
  double (*float_rate)(int64_t rounds);

  const IntegerKernels* integers;
  const RecurrentKernels* recurrent;
  const BoundedKernels* bounded = nullptr;  // only where they are quicker

  // As weights or in the cache. Activations in bf16 would lose the bits that it has more.
  EBBTIDE_INLINE bool takes_float16() const { return activation_bytes == sizeof(float); }
  EBBTIDE_INLINE void look_up(const PackedMatrix& table, int row, float* output) const {
    (table.format.is_integer() ? integers->embed : embed)(table, row, output);
  }
};

}  // namespace ebbtide
