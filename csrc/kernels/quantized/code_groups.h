// Reads the groups of a panel one after another: their codes as bytes, their scales and offsets.
#pragma once

#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

constexpr int kSlabBlocks = kGroupedSegmentInputs / kBlockInputs;

// A reader has these, unless it says otherwise.
struct GroupTraits {
  static constexpr bool kMayHaveOffsets = false;
  static constexpr bool kHasOffsets = false;      // always
  static constexpr bool kHasFloatScales = false;  // in place of what `as_group_scale` gives
  static constexpr int kDigits = 1;               // of a level, each of which takes a pass
};

// What stands for zero in the bytes that a reader gives.
EBBTIDE_INLINE int middle_of(const WeightFormat& format) {
  return format.table_is_wide && !kHasNarrowSums ? kInputBias : format.middle();
}

typedef uint8_t TableBytes __attribute__((vector_size(16)));

// As `look_up_bytes` takes it.
EBBTIDE_INLINE Words repeated_table(TableBytes entries) {
  TableBytes copies[sizeof(Words) / sizeof(TableBytes)];
  for (TableBytes& copy : copies) copy = entries;
  return load<Words>(copies);
}

// A group's codes as they are stored. `column` counts from the outputs that the pointers are at.
template <int kBits>
struct PackedGroup : GroupTraits {
  static constexpr WeightFormat kFormat = {kBits, kBits == 6 ? 16 : 32};
  static constexpr int kSize = kFormat.group_size;
  static constexpr bool kMayHaveOffsets = kSize == 32;

  static EBBTIDE_INLINE PackedGroup first_of(const uint32_t* block, const PackedMatrix& matrix) {
    const WeightFormat& format = matrix.format;
    const int block_words = format.block_lines() * kStripWidth;
    return {{}, block, matrix.strip_stride(), block_words, 0, format.spans_blocks};
  }

  EBBTIDE_INLINE Words codes(int column, int quad) const {
    const uint32_t* from = block + at(column) + index * kFormat.group_lines() * kStripWidth;
    Words codes = {};
    for_each_code_piece(kFormat, quad, [&](int line, int shift, uint32_t mask) {
      codes |= load<Words>(from + line * kStripWidth) >> shift & mask;
    });
    return codes;
  }

  EBBTIDE_INLINE Ints scale(int column) const {
    return as_group_scale(multiple(column, stored_number(index)));
  }
  EBBTIDE_INLINE Floats offset(int column) const {
    return to_floats(multiple(column, stored_number(kFormat.block_groups() + index)));
  }

  EBBTIDE_INLINE void next() {
    if (++index < kFormat.block_groups()) return;
    index = 0;
    block += block_words;
  }

  EBBTIDE_INLINE void skip_columns(int count) { block += at(count); }
  EBBTIDE_INLINE size_t at(int column) const {
    return column / kStripWidth * strip_stride + column % kStripWidth;
  }
  EBBTIDE_INLINE unsigned stored_number(unsigned number) const {
    return kBits == 4 ? number >> spans_blocks : number;
  }
  EBBTIDE_INLINE Ints multiple(int column, unsigned number) const {
    const size_t line = kFormat.code_lines() + number / 2;
    return (Ints)(load<Words>(block + at(column) + line * kStripWidth) << (~number % 2 * 16)) >> 16;
  }

  const uint32_t* block;
  size_t strip_stride;
  int block_words;
  unsigned index;  // within the block
  bool spans_blocks = false;
};

// The same for a wide table. Sums of 16 bits cannot hold a group of its levels. There a level is
// taken as two digits of base 16, the high one first.
struct WideTableGroup : PackedGroup<4> {
  static constexpr bool kMayHaveOffsets = false;
  static constexpr int kDigits = kHasNarrowSums ? 2 : 1;

  static EBBTIDE_INLINE WideTableGroup first_of(const uint32_t* block, const PackedMatrix& matrix,
                                                int digit = 0) {
    typedef int8_t Levels __attribute__((vector_size(16)));
    Levels levels = load<Levels>(matrix.format.levels);
    if constexpr (kDigits > 1) levels = digit == 0 ? levels >> 4 : levels & 15;
    const TableBytes entries = (TableBytes)levels + uint8_t(middle_of(matrix.format));
    return {PackedGroup::first_of(block, matrix), repeated_table(entries)};
  }

  EBBTIDE_INLINE Words codes(int column, int quad) const {
    return look_up_bytes(table, PackedGroup::codes(column, quad));
  }

  Words table;
};

// The same for 2 or 3 bits, whose scales are small multiples of their span's unit.
template <int kBits>
struct NarrowGroup : GroupTraits {
  static constexpr WeightFormat kFormat = {kBits, 16, kBits == 2};
  static constexpr int kSize = kFormat.group_size;
  static constexpr bool kMayHaveOffsets = kFormat.has_offsets;
  static constexpr bool kHasOffsets = kFormat.has_offsets;
  static constexpr bool kHasFloatScales = true;
  static constexpr int kUnitWords = kFormat.unit_lines() * kStripWidth;
  static constexpr int kBlockWords = kFormat.block_lines() * kStripWidth;

  static EBBTIDE_INLINE NarrowGroup first_of(const uint32_t* span, const PackedMatrix& matrix) {
    const int span_words = kUnitWords + matrix.format.span_blocks * kBlockWords;
    return {{}, span + kUnitWords, matrix.strip_stride(), span_words, kUnitWords, 0};
  }

  EBBTIDE_INLINE Words codes(int column, int quad) const {
    Words codes = {};
    for_each_narrow_piece(kBits, index, quad, [&](size_t line, int shift, uint32_t mask, int half) {
      codes |= load<Words>(block + at(column) + line * kStripWidth) >> (half + shift) & mask;
    });
    return codes;
  }

  EBBTIDE_INLINE Ints scale(int column) const {
    const Words bytes = load<Words>(block + at(column));
    const Ints multiple =
        kBits == 2 ? (Ints)(bytes >> 8 * index & 15) : (Ints)(bytes << (24 - 8 * index)) >> 24;
    return (Ints)(to_floats(multiple) * unit(column, 0));
  }
  EBBTIDE_INLINE Floats offset(int column) const {
    const Words multiple = load<Words>(block + at(column)) >> (8 * index + 4) & 15;
    return to_floats((Ints)multiple) * unit(column, 1);
  }

  EBBTIDE_INLINE void next() {
    if (++index < kFormat.block_groups()) return;
    index = 0;
    block += kBlockWords;
    into_span += kBlockWords;
    if (into_span < span_words) return;
    block += kUnitWords;
    into_span = kUnitWords;
  }

  EBBTIDE_INLINE void skip_columns(int count) { block += at(count); }
  EBBTIDE_INLINE size_t at(int column) const {
    return column / kStripWidth * strip_stride + column % kStripWidth;
  }
  EBBTIDE_INLINE Floats unit(int column, int line) const {
    return load<Floats>(block - into_span + at(column) + line * kStripWidth);
  }

  const uint32_t* block;
  size_t strip_stride;
  int span_words;
  int into_span;   // the words before `block`
  unsigned index;  // within the block
};

// The same for a table with byte scales. Once looked up, its codes are like any others.
template <int kGroupSize>
struct TableGroup : GroupTraits {
  static constexpr WeightFormat kFormat = {.bits = 4, .group_size = kGroupSize, .has_table = true};
  static constexpr int kSize = kGroupSize;
  static_assert(kSlabBlocks * kFormat.block_groups() % kScalesPerWord == 0);

  static EBBTIDE_INLINE TableGroup first_of(const uint32_t* block, const PackedMatrix& matrix) {
    const TableBytes entries = load<TableBytes>(matrix.format.levels) + uint8_t(kFormat.middle());
    return {{}, repeated_table(entries), block, matrix.strip_stride(), 0};
  }

  EBBTIDE_INLINE Words codes(int column, int quad) const {
    const uint32_t* from = block + at(column) + (1 + index * kFormat.group_lines()) * kStripWidth;
    const Words both = load<Words>(from + quad % kFormat.group_lines() * kStripWidth);
    return look_up_bytes(table, (quad < kFormat.group_lines() ? both : both >> 4) & 0x0f0f0f0fu);
  }

  EBBTIDE_INLINE Ints scale(int column) const {
    const Words byte = load<Words>(block + at(column)) >> 8 * index & 0xffu;
    const Floats multiple = (Floats)((byte << kScaleShift) + kScaleBias);
    return as_group_scale(__builtin_convertvector(multiple, Ints));
  }

  EBBTIDE_INLINE void next() {
    if (++index < kScalesPerWord) return;
    index = 0;
    block += kFormat.frame_lines() * kStripWidth;
  }

  EBBTIDE_INLINE void skip_columns(int count) { block += at(count); }
  EBBTIDE_INLINE size_t at(int column) const {
    return column / kStripWidth * strip_stride + column % kStripWidth;
  }

  Words table;
  const uint32_t* block;  // at a line of scales
  size_t strip_stride;
  unsigned index;  // among the groups of that line
};

// Any of them, as a line of scales, a line of offsets or of shifts, and a line for each quad.
template <int kGroupSize, bool kFloatScales = false>
struct UnpackedGroup : GroupTraits {
  static constexpr int kSize = kGroupSize;
  static constexpr bool kMayHaveOffsets = kSize == 32 || kFloatScales;
  static constexpr bool kHasFloatScales = kFloatScales;
  static constexpr int kLines = 2 + kSize / 4;
  // An odd number of lines, so that the strips fall in different cache sets.
  static constexpr int kStripStride =
      (kSlabBlocks * kBlockInputs / kSize * kLines + 1) * kStripWidth;

  EBBTIDE_INLINE Words codes(int column, int quad) const {
    return load<Words>(line(column, 2 + quad));
  }
  EBBTIDE_INLINE Ints scale(int column) const { return load<Ints>(line(column, 0)); }
  EBBTIDE_INLINE Floats offset(int column) const { return load<Floats>(line(column, 1)); }
  EBBTIDE_INLINE Ints shift(int column) const { return load<Ints>(line(column, 1)); }
  EBBTIDE_INLINE void next() { advance(block, kLines * kStripWidth); }

  EBBTIDE_INLINE void skip_columns(int count) { block += at(count); }
  EBBTIDE_INLINE size_t at(int column) const {
    return column / kStripWidth * kStripStride + column % kStripWidth;
  }
  EBBTIDE_INLINE uint32_t* line(int column, int index) const {
    return block + at(column) + index * kStripWidth;
  }

  uint32_t* block;
};

}  // namespace ebbtide::EBBTIDE_ISA
