// Puts a checkpoint's rows into a packed matrix, which must start out as zeros. Threads may pack
// different rows of one matrix at once.
#pragma once

#include "kernels/kernels.h"

namespace ebbtide {

// Where the rows of a checkpoint's matrix go among the outputs of a packed one.
struct Placement {
  int first_output = 0;
  bool gated = false;  // in runs of half a panel, one to each panel

  int output_of(int row) const {
    constexpr int kHalf = kPanelWidth / 2;
    return first_output + (gated ? row / kHalf * kPanelWidth + row % kHalf : row);
  }
};

// The source's rows from `first_row` on, and their place.
struct RowRun {
  int first_row;
  int num_rows;
  Placement placement;
};

// From the matrix's own type of 16 bits. If it holds integers, from bf16, which is rounded; such a
// matrix has no offsets.
void pack_rows(const Kernels&, const uint16_t* rows, RowRun, const PackedMatrix&);

// From float32, into float16 or a bounded format.
void pack_floats(const Kernels&, const float* rows, RowRun, const PackedMatrix&);

// From rows that are already in the matrix's format: a byte for each code, and a float for each
// group's scale and offset. Where those span blocks, they are given for each group all the same.
void pack_groups(const uint8_t* codes, const float* scales, const float* offsets, RowRun,
                 const PackedMatrix&);

// The same for 2 or 3 bits, with whole blocks. Scales and offsets are whole multiples of `units`,
// which has those of its span for each block.
void pack_spans(const uint8_t* codes, const float* scales, const float* offsets, const float* units,
                RowRun, const PackedMatrix&);

// The same for a format with a table, with two codes to a byte, the earlier in its low half. They
// are those of neighbouring inputs, or else half a group apart. Byte scales may not be negative,
// and keep 3 bits of fraction. With `factors`, each row is multiplied by its own.
void pack_table_groups(const uint8_t* codes, bool are_neighbours, const float* scales,
                       const float* factors, RowRun, const PackedMatrix&);

}  // namespace ebbtide
