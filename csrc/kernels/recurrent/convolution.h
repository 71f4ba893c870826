// The causal convolution, and all else that a recurrent layer does to a row before its recurrence.
#pragma once

#include "kernels/matmul/epilogue.h"
#include "kernels/pieces.h"
#include "kernels/recurrent/recurrent_layer.h"

namespace ebbtide::EBBTIDE_ISA {

// One task. It reads and writes only its own segments' channels, also in the blocks.
class Convolving {
 public:
  Convolving(const RecurrentLayer& layer, const RecurrentRows& rows, const StateChunk& chunk,
             int first_segment, int end_segment)
      : layer_(layer),
        rows_(rows),
        chunk_(chunk),
        first_segment_(first_segment),
        end_segment_(end_segment),
        source_(chunk.source ? chunk.source : chunk.target) {}

  void run() const {
    if (!chunk_.source) clear_tail();
    const float* taps[kMaxConvSize];
    for (int row = 0; row < chunk_.num_rows; ++row) {
      for (int tap = 0; tap < layer_.conv_size; ++tap) {
        taps[tap] = input(row - (layer_.conv_size - 1) + tap);
      }
      for (int index = first_segment_; index < end_segment_; ++index) {
        if (layer_.has_matrices()) {
          mix(chunk_.first_row + row, index, taps);
        } else {
          gate(chunk_.first_row + row, segment(index), taps);
        }
      }
    }
    // In this order, because the target may be the source.
    for (int index = 0; index < chunk_.num_checkpoints; ++index) {
      write_tail(chunk_.checkpoints[index].row + 1, chunk_.checkpoints[index].block);
    }
    write_tail(chunk_.num_kept(), chunk_.target);
    for (int draft = 0; draft < chunk_.num_drafts; ++draft) {
      copy_channels(input(chunk_.num_kept() + draft), chunk_.target + layer_.log_start(draft));
    }
  }

 private:
  struct Segment {
    int channel;
    int size;
    int column;  // in a mixed row
  };

  EBBTIDE_INLINE Segment segment(int index) const {
    if (!layer_.has_matrices()) {
      const int channel = index * RecurrentLayer::kSegmentChannels;
      return {channel, smaller(layer_.value_size - channel, RecurrentLayer::kSegmentChannels), 0};
    }
    // The channels are queries, keys and values, and in Mamba2 the other way round.
    const bool is_reversed = layer_.kind == Recurrence::kMamba2;
    if (const int head = index - 2 * layer_.num_key_heads; head >= 0) {
      return {(is_reversed ? 0 : 2 * layer_.key_width()) + head * layer_.value_size,
              layer_.value_size, layer_.values_start() + head * layer_.head_strips() * kStripWidth};
    }
    int channel = index * layer_.key_size;
    if (is_reversed) {
      const bool is_query = index < layer_.num_key_heads;
      channel += layer_.value_width() + (is_query ? layer_.key_width() : -layer_.key_width());
    }
    return {channel, layer_.key_size, index * layer_.padded_key_size()};
  }

  // The channels of a row of the chunk. Before its first lie the accepted drafts, and the tail.
  EBBTIDE_INLINE const float* input(int row) const {
    if (row >= 0) {
      const int skipped = layer_.kind == Recurrence::kMamba2 ? layer_.value_width() : 0;
      return rows_.projected.row<float>(chunk_.first_row + row) + skipped;
    }
    const int draft = row + chunk_.num_replayed;
    if (draft >= 0) return source_ + layer_.log_start(draft);
    return source_ + layer_.tail_start(layer_.conv_size - 1 + draft);
  }

  // Calls `take(piece, sums)`. The addresses are copied, or each store would have them read again.
  template <int kTaps, class Take>
  EBBTIDE_INLINE void convolve_taps(const float* const* taps, Segment own, const Take& take) const {
    const int num_taps = kTaps == kMaxConvSize ? layer_.conv_size : kTaps;
    const float* bias = layer_.conv_bias ? layer_.conv_bias + own.channel : nullptr;
    const float *inputs[kTaps], *weights[kTaps];
    for (int tap = 0; tap < num_taps; ++tap) {
      inputs[tap] = taps[tap] + own.channel;
      weights[tap] = layer_.conv + tap * num_channels_ + own.channel;
    }
    for_each_piece(
        own.size, EBBTIDE_EACH_PIECE(piece) {
          Floats sums = bias ? piece.read(bias) : Floats{};
          for (int tap = 0; tap < num_taps; ++tap) {
            sums = multiply_add(piece.read(weights[tap]), piece.read(inputs[tap]), sums);
          }
          take(piece, sums);
        });
  }

  // The loop is written out for the size that published models have.
  template <int kUsualTaps, class Take>
  EBBTIDE_INLINE void convolve(const float* const* taps, Segment own, const Take& take) const {
    if (layer_.conv_size == kUsualTaps) return convolve_taps<kUsualTaps>(taps, own, take);
    convolve_taps<kMaxConvSize>(taps, own, take);
  }

  // C * conv(B * x). The product takes B's place, where the next rows find it.
  void gate(int row, Segment own, const float* const* taps) const {
    float* b = rows_.projected.row<float>(row) + own.channel;
    const float* c = b + num_channels_;
    const float* x = c + num_channels_;
    Activation* output = rows_.output.row<Activation>(row) + own.channel;
    for_each_piece(
        own.size, EBBTIDE_EACH_PIECE(piece) { piece.write(b, piece.read(b) * piece.read(x)); });
    convolve<3>(taps, own, [&](Piece piece, Floats sums) {
      store_activations(output + piece.start, piece.read(c) * sums);
    });
  }

  void mix(int row, int index, const float* const* taps) const {
    const Segment own = segment(index);
    float* head = rows_.mixed.row<float>(row) + own.column;
    // Apart from SiLU, whose long chain of steps then overlaps with the next vectors'.
    convolve<4>(taps, own, [&](Piece piece, Floats sums) { store(head + piece.start, sums); });
    const int padded_size = round_up(own.size, kStripWidth);
    Floats squares = {};
    for (int start = 0; start < padded_size; start += kLanes) {
      const Floats sums = load<Floats>(head + start);
      const Floats values = times_sigmoid(sums, sums);
      squares = multiply_add(values, values, squares);
      store(head + start, values);
    }
    if (index >= 2 * layer_.num_key_heads) return set_gates(row, index - 2 * layer_.num_key_heads);
    if (layer_.kind != Recurrence::kGatedDelta) return;
    float squared_length = sum_of_lanes(squares) + 1e-6f;
    if (index < layer_.num_key_heads) squared_length *= float(layer_.key_size);
    const float scale = 1.0f / __builtin_sqrtf(squared_length);
    for (int start = 0; start < padded_size; start += kLanes) {
      store(head + start, load<Floats>(head + start) * scale);
    }
  }

  // A head's decay, and the strength of its update: Gated DeltaNet's beta, or Mamba2's step.
  void set_gates(int row, int head) const {
    const bool is_delta = layer_.kind == Recurrence::kGatedDelta;
    const float* gates = rows_.projected.row<float>(row) + num_channels_ + layer_.value_width();
    const float raw = gates[is_delta * layer_.num_heads + head] + layer_.step_bias[head];
    const float softplus = raw > 20 ? raw : __builtin_log1pf(__builtin_expf(raw));
    const float step = smaller(layer_.max_step, larger(layer_.min_step, softplus));
    const float exponent = step * layer_.decay_rates[head];
    float* mixed = rows_.mixed.row<float>(row);
    // A denormal here would slow a whole pass over the matrix down.
    mixed[layer_.decays_start() + head] = exponent < -80 ? 0 : __builtin_expf(exponent);
    mixed[layer_.strengths_start() + head] =
        is_delta ? 1 / (1 + __builtin_expf(-gates[head])) : step;
  }

  void clear_tail() const {
    for (int row = 0; row < layer_.conv_size - 1; ++row) {
      for (int index = first_segment_; index < end_segment_; ++index) {
        const Segment own = segment(index);
        __builtin_memset(chunk_.target + layer_.tail_start(row) + own.channel, 0,
                         own.size * sizeof(float));
      }
    }
  }

  // The tail after so many of the chunk's rows. Within one block, a row only moves to the front.
  void write_tail(int num_rows, float* block) const {
    const int length = layer_.conv_size - 1;
    for (int row = 0; row < length; ++row) {
      copy_channels(input(num_rows - length + row), block + layer_.tail_start(row));
    }
  }

  void copy_channels(const float* from, float* to) const {
    for (int index = first_segment_; index < end_segment_; ++index) {
      const Segment own = segment(index);
      __builtin_memmove(to + own.channel, from + own.channel, own.size * sizeof(float));
    }
  }

  const RecurrentLayer layer_;
  const RecurrentRows rows_;
  const StateChunk chunk_;
  const int first_segment_;
  const int end_segment_;
  const float* const source_;
  const int num_channels_ = layer_.num_channels();
};

inline void convolve(const RecurrentLayer& layer, const RecurrentRows& rows,
                     const StateChunk& chunk, int first_segment, int end_segment) {
  Convolving(layer, rows, chunk, first_segment, end_segment).run();
}

}  // namespace ebbtide::EBBTIDE_ISA
