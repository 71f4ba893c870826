// What follows the recurrence: an RMS norm and a SiLU gate, in either order.
#pragma once

#include "kernels/matmul/epilogue.h"
#include "kernels/pieces.h"
#include "kernels/recurrent/recurrent_layer.h"

namespace ebbtide::EBBTIDE_ISA {

class GatedNorm {
 public:
  GatedNorm(const RecurrentLayer& layer, const RecurrentRows& rows, int row)
      : layer_(layer),
        results_(rows.mixed.row<float>(row) + layer.values_start()),
        gates_(rows.projected.row<float>(row) + (gates_first_ ? 0 : layer.num_channels())),
        output_(rows.output.row<Activation>(row)) {}

  // Of the heads that are normed together, from this one. Mamba2's are gated first, in place.
  float prepare(int first_head) const {
    Floats squares = {};
    for (int head = first_head; head < first_head + group_size_; ++head) {
      float* results = results_ + head * padded_size_;
      for_each_piece(
          layer_.value_size, EBBTIDE_EACH_PIECE(piece) {
            Floats values = load<Floats>(results + piece.start);
            if (gates_first_) {
              values *= gate(head, piece);
              store(results + piece.start, values);
            }
            squares = multiply_add(values, values, squares);
          });
    }
    return sum_of_lanes(squares) / float(group_size_ * layer_.value_size);
  }

  // With a mean square, the row has been through `prepare`.
  void write(const float* mean_square, int first_head, int end_head) const {
    for (int first = first_head; first < end_head; first += group_size_) {
      const float variance = mean_square ? *mean_square : prepare(first);
      const float scale = 1.0f / __builtin_sqrtf(variance + layer_.epsilon);
      for (int head = first; head < first + group_size_; ++head) write_head(head, scale);
    }
    if (end_head < layer_.num_heads) return;
    const int width = layer_.value_width();
    for (int past = width; past < round_up(width, kStripWidth); ++past) output_[past] = 0;
  }

 private:
  EBBTIDE_INLINE Floats gate(int head, Piece piece) const {
    const Floats values = piece.read(gates_ + head * layer_.value_size);
    return times_sigmoid(values, values);
  }

  void write_head(int head, float scale) const {
    const int column = head * layer_.value_size;
    const float* results = results_ + head * padded_size_;
    const float* weights = layer_.norm_weight + (gates_first_ ? column : 0);
    for_each_piece(
        layer_.value_size, EBBTIDE_EACH_PIECE(piece) {
          Floats values = load<Floats>(results + piece.start) * scale * piece.read(weights);
          if (!gates_first_) values *= gate(head, piece);
          piece.write_activations(output_ + column, values);
        });
  }

  const RecurrentLayer layer_;
  const bool gates_first_ = layer_.kind == Recurrence::kMamba2;
  const int group_size_ = layer_.heads_per_norm();
  const int padded_size_ = layer_.head_strips() * kStripWidth;
  float* const results_;
  const float* const gates_;
  Activation* const output_;
};

inline float mean_square(const RecurrentLayer& layer, const RecurrentRows& rows, int row) {
  return GatedNorm(layer, rows, row).prepare(0);
}

inline void finish(const RecurrentLayer& layer, const RecurrentRows& rows, int row,
                   const float* mean_square, int first_head, int end_head) {
  GatedNorm(layer, rows, row).write(mean_square, first_head, end_head);
}

}  // namespace ebbtide::EBBTIDE_ISA
