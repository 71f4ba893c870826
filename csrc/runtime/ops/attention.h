// Shares the cache write and the attention of one layer out among the threads.
#pragma once

#include <span>

#include "runtime/step.h"
#include "runtime/workers.h"

namespace ebbtide {

struct Attention {
  AttentionLayer layer;
  int group;  // which block table
  Rows qkv;
  Rows angles;
  Rows output;
  bool outputs_only;
  bool qkv_outputs_only = false;      // which only a layer that writes no cache can be
  bool bidirectional_images = false;  // an image's rows see up to its last
};

// Fills a row of `angles` for each row of the step: the cosines, then the sines. With M-RoPE,
// `axes` has the one of the batch's `rope_positions` that each frequency turns by.
void compute_angles(Workers&, const Step&, std::span<const float> frequencies, float scale,
                    Rows angles, std::span<const int> axes = {});

void run_cache_write(Workers&, const Step&, const Attention&);

void run_attention(Workers&, const Step&, const Attention&);
// The same for some of the step's rows.
void run_attention(Workers&, const Step&, const Attention&, std::span<const QueryRun>);

}  // namespace ebbtide
