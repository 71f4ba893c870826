// Latent attention in its absorbed form, for prefill and decode alike.
//
// Each head's query goes into the latent space by the transpose of that head's projection of keys,
// attends to the cached latents, and its result comes out by the head's projection of values.
// `ops.attention.LatentAttention` in Python explains the fields.
#pragma once

#include "runtime/ops/attention.h"

namespace ebbtide {

struct LatentLayer {
  int num_heads;
  int latent_size;
  int rope_size;
  int key_size;  // of the part without RoPE
  int value_size;
  bool interleaved;

  const float* norm_weight = nullptr;
  float epsilon = 0;
  PackedMatrix key_up = {};
  PackedMatrix value_up = {};

  Rows latents = {};  // every row's, before the norm and RoPE
  // Queries in the latent space are several times as wide as any other row. So rows go in waves,
  // and these two have room for one.
  Rows floats = {};
  Rows activations = {};
  int wave_rows = 0;

  int floats_width() const;
  int activations_width() const;
  AttentionLayer attention_layer(int block_size, int element_bytes, float scale) const;
};

// In an `Attention` that goes with a `LatentLayer`, `qkv` has only queries, and the rows of the
// output.
void run_latent_write(Workers&, const Step&, const Attention&, const LatentLayer&);

// Some of the rows that attend. Its three stages are to be run in order.
class LatentWave {
 public:
  LatentWave(Workers& workers, const Step& step, const Attention& attention,
             const LatentLayer& latent, int first_row, int num_rows)
      : workers_(workers),
        step_(step),
        attention_(attention),
        latent_(latent),
        first_row_(first_row),
        num_rows_(num_rows) {}

  void project_queries();
  void attend();
  void project_results();

 private:
  void multiply_heads(const PackedMatrix& weight, int head_outputs, int input_stride,
                      int output_stride);

  Workers& workers_;
  const Step& step_;
  const Attention& attention_;
  const LatentLayer& latent_;
  int first_row_;
  int num_rows_;
};

}  // namespace ebbtide
