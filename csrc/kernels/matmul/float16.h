// IEEE float16: rounding to it, and its products, which are those of float32.
#pragma once

#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

constexpr int kHalfLineBytes = kLineBytes / 2;

// To nearest, ties to even. What is too large becomes the largest value, not infinity.
EBBTIDE_INLINE Halves round_to_float16(Floats values) {
  const Floats magnitude = smaller(splat(65504.0f), (Floats)((Words)values & 0x7fffffffu));
  const Words bits = (Words)magnitude;
  const Words normal = (bits - kFloat16Rebias + 0xfffu + (bits >> 13 & 1u)) >> 13;
  // The last bit of 0.5 is worth 2^-24, as is that of a subnormal float16.
  const Words subnormal = (Words)(magnitude + 0.5f) - (Words)splat(0.5f);
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words rounded = magnitude == magnitude ? finite : Words{} + 0x7e00u;
  return __builtin_convertvector(rounded | ((Words)values >> 16 & 0x8000u), Halves);
}

// The scale brings the largest weight near the top of float16's range. So none overflows, and
// those down to 2^-28 of it keep all 11 bits.
inline float round_weights_to_float16(const float* weights, int width, uint16_t* rounded) {
  constexpr int kOctave = 1 << 23;  // in a float's bits
  const int whole = width / kLanes * kLanes;
  Floats rest = {};
  __builtin_memcpy(&rest, weights + whole, (width - whole) * sizeof(float));
  const auto values_at = [&](int at) { return at < whole ? load<Floats>(weights + at) : rest; };
  Floats largest = {};
  for (int at = 0; at < width; at += kLanes) {
    largest = larger((Floats)((Words)values_at(at) & 0x7fffffffu), largest);
  }
  const int power = __builtin_bit_cast(int, max_of_lanes(largest)) / kOctave;
  const float scale = __builtin_bit_cast(float, larger(power - 14, 1) * kOctave);
  for (int at = 0; at < whole; at += kLanes) {
    store(rounded + at, round_to_float16(values_at(at) * (1 / scale)));
  }
  const Halves last = round_to_float16(rest * (1 / scale));
  __builtin_memcpy(rounded + whole, &last, (width - whole) * sizeof(uint16_t));
  return scale;
}

#ifdef EBBTIDE_FLOAT16

struct Float16Products : Bf16Products {
  static EBBTIDE_INLINE Weights read(const uint32_t* words, int step, int place) {
    const char* line = reinterpret_cast<const char*>(words - place * kLanes);
    return load_float16(line + step * kHalfLineBytes + place * sizeof(Halves));
  }
};

inline void embed_float16(const PackedMatrix& table, int token, float* output) {
  const char* weights = table.float16_output(token);
  const float scale = load<float>(table.output(token));
  for (int first = 0; first < round_up(table.num_inputs, kPanelWidth); first += kLanes) {
    Halves halves = {};
    for (int lane = 0; lane < smaller(kLanes, table.num_inputs - first); ++lane) {
      halves[lane] = load<uint16_t>(weights + size_t(first + lane) * kHalfLineBytes);
    }
    store(output + first, load_float16(&halves) * scale);
  }
}

#endif

}  // namespace ebbtide::EBBTIDE_ISA
