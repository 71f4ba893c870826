// Rounds one output's bf16 weights to integers, from those weights alone.
#pragma once

#include "kernels/quantized/rotation.h"

namespace ebbtide::EBBTIDE_ISA {

// Rounding each of two neighbours adds at most a half, so their sum stays within 128.
constexpr float kByteLimit = 127;

inline float round_to_bytes(const uint16_t* weights, int width, bool rotated, int8_t* bytes) {
  const int num_blocks = divide_up(width, kBlockInputs);
  Floats magnitudes = {};
  for (int index = 0; index < num_blocks; ++index) {
    const Block block = read_block(weights, width, index, rotated);
    Block pair_sums;
    for (int at = 0; at < kBlockInputs; ++at) {
      pair_sums.values[at] = block.values[at] + block.values[at ^ 1];
    }
    magnitudes = block.largest_magnitudes(0, Block::kVectors, magnitudes);
    magnitudes = pair_sums.largest_magnitudes(0, Block::kVectors, magnitudes);
  }
  const float largest = max_of_lanes(magnitudes);
  const float factor = factor_to(kByteLimit, largest);
  for (int index = 0; index < num_blocks; ++index, bytes += kBlockInputs) {
    const Block block = read_block(weights, width, index, rotated);
    for (int at = 0; at < kBlockInputs; ++at)
      bytes[at] = int8_t(nearest(block.values[at] * factor));
  }
  return largest / kByteLimit;
}

// Codes counted from their middle value. A NaN becomes the lowest.
EBBTIDE_INLINE Floats nearest_levels(Floats scaled, float middle) {
  const Floats bounded = smaller(larger(scaled, splat(-middle)), splat(middle - 1));
  return bounded + kRounder - kRounder;
}

// Tries a lane's worth of scales at once, around those that put the largest weight on the lowest
// code, which has no positive twin. Each is then fitted to its codes by least squares.
inline float round_group(const float* weights, int size, int bits, uint8_t* codes) {
  constexpr int kCandidates = 16;
  const float middle = float(1 << (bits - 1));
  float extreme = 0;
  for (int at = 0; at < size; ++at) {
    extreme = __builtin_fabsf(weights[at]) > __builtin_fabsf(extreme) ? weights[at] : extreme;
  }
  const float unit_factor = factor_to(extreme > 0 ? -1 : 1, __builtin_fabsf(extreme));

  float best_factor = 0;
  float best_scale = 0;
  float best_gain = 0;
  for (int first = 0; first < kCandidates; first += kLanes) {
    const Floats reaches = middle - 1.0f + to_floats(lane_numbers() + first) * (2.0f / kCandidates);
    const Floats factors = reaches * unit_factor;
    Floats products = {};
    Floats squares = {};
    for (int at = 0; at < size; ++at) {
      const Floats levels = nearest_levels(weights[at] * factors, middle);
      products += levels * weights[at];
      squares += levels * levels;
    }
    const Floats scales = products / larger(squares, splat(1));
    const Floats gains = scales * products;  // by which the squared error is below that of zeros
    for (int lane = 0; lane < kLanes; ++lane) {
      if (!(gains[lane] > best_gain)) continue;
      best_gain = gains[lane];
      best_factor = factors[lane];
      best_scale = scales[lane];
    }
  }
  for (int at = 0; at < size; at += kLanes) {
    const Floats levels = nearest_levels(load<Floats>(weights + at) * best_factor, middle);
    for (int lane = 0; lane < kLanes; ++lane) codes[at + lane] = uint8_t(levels[lane] + middle);
  }
  return best_scale;
}

inline void round_to_groups(const uint16_t* weights, int width, const WeightFormat& format,
                            uint8_t* codes, float* scales) {
  for (int index = 0; index < divide_up(width, kBlockInputs); ++index) {
    const Block block = read_block(weights, width, index, format.rotated);
    for (int first = 0; first < kBlockInputs; first += format.group_size) {
      *scales++ = round_group(block.values + first, format.group_size, format.bits, codes);
      codes += format.group_size;
    }
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
