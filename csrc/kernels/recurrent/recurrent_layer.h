// The interface of the recurrent kernels, and the layout of a state. `ops.recurrent` in Python has
// the arithmetic, and `StateRows` the meaning of a chunk's fields.
//
// Gated DeltaNet and Mamba2 are one recurrence, S = decay * S + outer(key, update), which is read
// by query @ S. They differ in how a row's update comes about.
#pragma once

#include "kernels/kernels.h"

namespace ebbtide {

constexpr int kMaxConvSize = 16;
// All of a task's strips take this many rows before the next ones, whose queries and keys they so
// find in L2 and in the TLB.
constexpr int kScanRows = 32;

enum class Recurrence { kShortConv, kGatedDelta, kMamba2 };

// Sizes and offsets count floats. One layer's part of a block is:
//
//   the tail      [conv_size - 1][channel]: the convolution's last inputs, oldest first
//   the matrices  [head][strip of 16 columns][element of a key][column]
//   the log       for each draft row, its input to the convolution and then its keys, updates
//                 and decays, laid out as in a mixed row
//
// A mixed row is scratch: a token's queries, keys and values after the convolution, each head
// padded with zeros to whole strips, and then a decay and a strength for each head. The recurrence
// puts its results in the values' place.
struct RecurrentLayer {
  Recurrence kind = Recurrence::kShortConv;
  int conv_size = 0;
  int value_size = 0;
  int num_heads = 1;
  int key_size = 0;
  int num_key_heads = 0;
  const float* conv = nullptr;  // [tap][channel]
  const float* conv_bias = nullptr;
  const float* decay_rates = nullptr;
  const float* step_bias = nullptr;
  const float* skip = nullptr;
  const float* norm_weight = nullptr;
  float epsilon = 0;
  float min_step = 0;
  float max_step = kInfinity;
  size_t offset = 0;  // of this layer in a block

  EBBTIDE_INLINE bool has_matrices() const { return kind != Recurrence::kShortConv; }
  EBBTIDE_INLINE int key_width() const { return num_key_heads * key_size; }
  EBBTIDE_INLINE int value_width() const { return num_heads * value_size; }
  EBBTIDE_INLINE int num_channels() const { return 2 * key_width() + value_width(); }
  EBBTIDE_INLINE int padded_channels() const { return round_up(num_channels(), kStripWidth); }
  EBBTIDE_INLINE int padded_key_size() const { return round_up(key_size, kStripWidth); }
  EBBTIDE_INLINE int head_strips() const { return divide_up(value_size, kStripWidth); }
  EBBTIDE_INLINE int num_strips() const { return num_heads * head_strips(); }
  EBBTIDE_INLINE int heads_per_norm() const {
    return kind == Recurrence::kMamba2 ? num_heads / num_key_heads : 1;
  }
  EBBTIDE_INLINE int strip_floats() const { return padded_key_size() * kStripWidth; }

  // The convolution is shared out in segments: the heads of the queries, of the keys and of the
  // values, or without matrices so many channels.
  static constexpr int kSegmentChannels = 128;
  EBBTIDE_INLINE int num_segments() const {
    return has_matrices() ? 2 * num_key_heads + num_heads : divide_up(value_size, kSegmentChannels);
  }

  // In a mixed row.
  EBBTIDE_INLINE int keys_start() const { return num_key_heads * padded_key_size(); }
  EBBTIDE_INLINE int values_start() const { return 2 * keys_start(); }
  EBBTIDE_INLINE int decays_start() const { return values_start() + num_strips() * kStripWidth; }
  EBBTIDE_INLINE int strengths_start() const {
    return decays_start() + round_up(num_heads, kStripWidth);
  }
  EBBTIDE_INLINE int mixed_width() const {
    return has_matrices() ? strengths_start() + num_heads : 0;
  }

  // In a block.
  EBBTIDE_INLINE size_t tail_start(int row) const { return offset + row * padded_channels(); }
  EBBTIDE_INLINE size_t strip_start(int strip) const {
    return tail_start(conv_size - 1) + size_t(strip) * strip_floats();
  }
  EBBTIDE_INLINE int log_row_floats() const {
    return padded_channels() + (has_matrices() ? strengths_start() - keys_start() : 0);
  }
  EBBTIDE_INLINE size_t log_start(int row) const {
    return strip_start(num_strips()) + size_t(row) * log_row_floats();
  }
  // Where a row of the log has this column of a mixed row.
  EBBTIDE_INLINE size_t logged(int row, int column) const {
    return log_start(row) + padded_channels() + (column - keys_start());
  }
};

struct StateCheckpoint {
  int row;  // of its chunk
  float* block;
};

// One sequence's rows of a step.
struct StateChunk {
  int first_row;
  int num_rows;
  int num_drafts;
  int num_replayed;
  const float* source;  // a block, or null for a state of zeros
  float* target;
  const StateCheckpoint* checkpoints;
  int num_checkpoints;

  EBBTIDE_INLINE int num_kept() const { return num_rows - num_drafts; }
};

// All from the step's first row.
struct RecurrentRows {
  Rows projected;
  Rows mixed;
  Rows output;  // activations
};

struct RecurrentKernels {
  // Takes a chunk's segments from `projected` to `mixed`, or without matrices to `output`. Writes
  // their part of the tails and of the log.
  void (*convolve)(const RecurrentLayer&, const RecurrentRows&, const StateChunk&,
                   int first_segment, int end_segment);
  // Runs the recurrence over a chunk, for some strips of the matrices. Of the log, it writes only
  // the updates: other tasks still read the keys and decays that the last step left there.
  void (*scan)(const RecurrentLayer&, const RecurrentRows&, const StateChunk&, int first_strip,
               int end_strip);
  // For Mamba2 with one group: gates a row's results, and returns what their norm divides by.
  float (*mean_square)(const RecurrentLayer&, const RecurrentRows&, int row);
  // Norms and gates some whole norms' heads. After the call above, it takes the mean square to use.
  void (*finish)(const RecurrentLayer&, const RecurrentRows&, int row, const float* mean_square,
                 int first_head, int end_head);
};

}  // namespace ebbtide
