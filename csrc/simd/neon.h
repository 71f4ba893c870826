// Arm NEON with dot products: 32 registers of 4 lanes.
#pragma once

#include <arm_neon.h>

#define EBBTIDE_LANES 4
#include "simd/vectors.h"

namespace ebbtide::EBBTIDE_ISA {

// 6 rows of one strip are 24 sums. Cores with four FMA pipes need 16 to stay busy.
constexpr int kTileRows = 6;
constexpr int tile_strips(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

EBBTIDE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return (Floats)vfmaq_f32((float32x4_t)sum, (float32x4_t)a, (float32x4_t)b);
}

EBBTIDE_INLINE Floats load_float16(const void* from) {
  return (Floats)vcvt_f32_f16(load<float16x4_t>(from));
}

EBBTIDE_INLINE Words look_up_bytes(Words table, Words indices) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}

constexpr int kInputBias = 0;

EBBTIDE_INLINE Ints dot_bytes(Ints a, Ints b, Ints sum) {
  return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)b);
}

}  // namespace ebbtide::EBBTIDE_ISA

#include "simd/byte_quads.h"
#include "simd/widening.h"
