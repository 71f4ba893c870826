// Intel's matrix unit, beside AVX-512 with VNNI and BF16. One instruction multiplies up to 16 rows
// of inputs with 16 lines of a strip, just as they are packed.
//
// Of its eight registers, 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
#pragma once

#include "simd/avx512.h"

#define EBBTIDE_MATRIX_UNIT

namespace ebbtide::EBBTIDE_ISA {

constexpr int kUnitRows = 16;
constexpr int kUnitLines = 16;

// GCC does not know that the unit's instructions read memory.
EBBTIDE_INLINE void finish_stores() { asm volatile("" ::: "memory"); }

// Sets the registers' sizes, unless they have them: another library may use this thread's unit too.
inline void shape_unit(int upper_rows, int lower_rows, int num_lines) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  using Counts = uint16_t __attribute__((vector_size(32)));
  struct alignas(64) Shape {
    Bytes palette;
    Counts row_bytes;
    Bytes num_rows;
  } __attribute__((packed));
  const uint8_t upper = upper_rows, lower = lower_rows, lines = num_lines;
  const uint16_t input_bytes = num_lines * sizeof(uint32_t);
  const Shape wanted = {{1},
                        {64, 64, 64, 64, input_bytes, input_bytes, 64, 64},
                        {upper, upper, lower, lower, upper, lower, lines, lines}};
  Shape present;
  _tile_storeconfig(&present);
  asm volatile("" : "+m"(present) : "m"(wanted));
  if (__builtin_memcmp(&present, &wanted, sizeof(Shape)) != 0) _tile_loadconfig(&wanted);
}

// The intrinsics take only literal numbers of registers.
#define EBBTIDE_MULTIPLY(sums, inputs, weights)       \
  if constexpr (Products::kLineInputs == 2) {         \
    _tile_dpbf16ps(sums, inputs, weights);            \
  } else if constexpr (Products::kWeightsAreSigned) { \
    _tile_dpbusd(sums, inputs, weights);              \
  } else {                                            \
    _tile_dpbsud(sums, inputs, weights);              \
  }

// The sums of up to 16 rows by four strips, or with two layers of rows, of up to 32 by two strips.
// The second loads less for each product. Strides are in bytes.
template <class Products, int kLayers>
struct UnitTile {
  using Sum = typename Products::Sum;
  static constexpr int kStrips = kPanelStrips / kLayers;

  static EBBTIDE_INLINE void shape(int num_rows, int num_lines = kUnitLines) {
    const int upper_rows = kLayers == 1 ? num_rows : kUnitRows;
    shape_unit(upper_rows, kLayers == 1 ? num_rows : num_rows - kUnitRows, num_lines);
  }

  static EBBTIDE_INLINE void clear() {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }

  static EBBTIDE_INLINE void read(const Sum* from, size_t stride) {
    finish_stores();
    _tile_loadd(0, from, stride);
    _tile_loadd(1, from + kStripWidth, stride);
    _tile_loadd(2, from + second_half(stride), stride);
    _tile_loadd(3, from + second_half(stride) + kStripWidth, stride);
  }

  static EBBTIDE_INLINE void write(Sum* to, size_t stride) {
    _tile_stored(0, to, stride);
    _tile_stored(1, to + kStripWidth, stride);
    _tile_stored(2, to + second_half(stride), stride);
    _tile_stored(3, to + second_half(stride) + kStripWidth, stride);
  }

  // Adds as many lines as the shape has, from `offset` words into each strip.
  static EBBTIDE_INLINE void add_lines(const void* inputs, size_t input_stride,
                                       const uint32_t* const (&strips)[kStrips], size_t offset,
                                       size_t line_stride = sizeof(Words)) {
    finish_stores();
    _tile_loadd(4, inputs, input_stride);
    _tile_loadd(6, strips[0] + offset, line_stride);
    EBBTIDE_MULTIPLY(0, 4, 6)
    _tile_loadd(7, strips[1] + offset, line_stride);
    EBBTIDE_MULTIPLY(1, 4, 7)
    if constexpr (kLayers == 1) {
      _tile_loadd(6, strips[2] + offset, line_stride);
      EBBTIDE_MULTIPLY(2, 4, 6)
      _tile_loadd(7, strips[3] + offset, line_stride);
      EBBTIDE_MULTIPLY(3, 4, 7)
    } else {
      _tile_loadd(5, static_cast<const char*>(inputs) + kUnitRows * input_stride, input_stride);
      EBBTIDE_MULTIPLY(2, 5, 6)
      EBBTIDE_MULTIPLY(3, 5, 7)
    }
    finish_stores();
  }

  // Multiplies what the registers hold once more.
  static EBBTIDE_INLINE void repeat() {
    EBBTIDE_MULTIPLY(0, 4, 6)
    EBBTIDE_MULTIPLY(1, 4, 7)
    EBBTIDE_MULTIPLY(2, 4, 6)
    EBBTIDE_MULTIPLY(3, 4, 7)
  }

 private:
  static EBBTIDE_INLINE size_t second_half(size_t stride) {
    return kLayers == 1 ? 2 * kStripWidth : kUnitRows * stride / sizeof(Sum);
  }
};

#undef EBBTIDE_MULTIPLY

}  // namespace ebbtide::EBBTIDE_ISA
