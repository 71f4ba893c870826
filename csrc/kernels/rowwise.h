// The small ops that work on one token: its embedding, norms, and sums of rows.
#pragma once

#include "kernels/matmul/epilogue.h"
#include "kernels/matmul/float16.h"

namespace ebbtide::EBBTIDE_ISA {

inline void embed(const PackedMatrix& table, int token, float* output) {
#ifdef EBBTIDE_FLOAT16
  if (table.format.is_float16) return embed_float16(table, token, output);
#endif
  const uint32_t* pairs = table.output(token);
  const int num_pairs = table.num_lines();
  for (int pair = 0; pair < num_pairs; ++pair) {
    const uint32_t both = pairs[size_t(pair) * kStripWidth];
    store(output + 2 * pair, both << 16);
    store(output + 2 * pair + 1, both & 0xffff0000u);
  }
  const int width = 2 * num_pairs;
  for (int column = width; column < round_up(width, kPanelWidth); ++column) output[column] = 0;
}

// Of a row of whole strips, in sums that do not wait for one another.
template <class Term>
EBBTIDE_INLINE float sum_over_strips(int padded_width, const Term& term) {
  constexpr int kChains = 4;
  Floats sums[kChains] = {};
  int column = 0;
  for (; column + kChains * kLanes <= padded_width; column += kChains * kLanes) {
    unrolled<kChains>(EBBTIDE_EACH(chain) { sums[chain] += term(column + chain * kLanes); });
  }
  for (; column < padded_width; column += kLanes) sums[0] += term(column);
  return sum_of_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <bool kCentered>
void normalize_row(const Norm norm, const float* input, NormResult result, void* output) {
  const int padded_width = round_up(norm.width, kStripWidth);
  const auto stored_at = [&](int column) { return load<Floats>(input + column); };
  const float mean = kCentered ? sum_over_strips(padded_width, stored_at) / float(norm.width) : 0;
  const auto values_at = [&](int column) {
    if constexpr (!kCentered) return stored_at(column);
    if (column + kLanes <= norm.width) return stored_at(column) - mean;
    return lane_numbers() + column < norm.width ? stored_at(column) - mean : Floats{};
  };
  const auto square_at = [&](int column) { return values_at(column) * values_at(column); };
  const float variance = sum_over_strips(padded_width, square_at) / float(norm.width);
  const float scale = 1.0f / __builtin_sqrtf(variance + norm.epsilon);
  for (int column = 0; column < padded_width; column += kLanes) {
    Floats values = values_at(column) * scale * load<Floats>(norm.weight + column);
    if constexpr (kCentered) values += load<Floats>(norm.bias + column);
    if (result == NormResult::kActivations) {
      store_activations(static_cast<Activation*>(output) + column, values);
      continue;
    }
    float* floats = static_cast<float*>(output) + column;
    store(floats, result == NormResult::kAdded ? values + load<Floats>(floats) : values);
  }
}

inline void normalize(const Norm& norm, const float* input, NormResult result, void* output) {
  (norm.bias ? normalize_row<true> : normalize_row<false>)(norm, input, result, output);
}

inline void to_activations(const float* input, int width, void* output) {
  for (int column = 0; column < round_up(width, kStripWidth); column += kLanes) {
    store_activations(static_cast<Activation*>(output) + column, load<Floats>(input + column));
  }
}

inline void activate_row(Nonlinearity nonlinearity, const float* input, int width, float* output) {
  for (int column = 0; column < round_up(width, kStripWidth); column += kLanes) {
    store(output + column, activate(nonlinearity, load<Floats>(input + column)));
  }
}

inline void add_scaled(const float* input, float scale, int width, float* output) {
  for (int column = 0; column < width; column += kLanes) {
    const Floats sum = load<Floats>(output + column);
    store(output + column, multiply_add(load<Floats>(input + column), splat(scale), sum));
  }
}

inline void gate_layer_input(const LayerInput& input, const float* gate, const float* projected,
                             const float* looked_up, void* output) {
  const Norm& norm = input.norm;
  const int padded_width = round_up(norm.width, kStripWidth);
  const auto own = [&](const float* run, int column) {
    return lane_numbers() + column < norm.width ? load<Floats>(run + column) : Floats{};
  };
  Floats squares = {};
  for (int column = 0; column < padded_width; column += kLanes) {
    const Floats values = own(projected, column);
    squares = multiply_add(values, values, squares);
  }
  const float variance = sum_of_lanes(squares) / float(norm.width);
  const float scale = 1.0f / __builtin_sqrtf(variance + norm.epsilon);
  for (int column = 0; column < padded_width; column += kLanes) {
    const Floats normed = own(projected, column) * scale * load<Floats>(norm.weight + column);
    const Floats sum = multiply_add(own(looked_up, column), splat(input.table_scale), normed);
    const Floats opening = activate(input.nonlinearity, own(gate, column));
    store_activations(static_cast<Activation*>(output) + column, opening * sum * input.scale);
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
