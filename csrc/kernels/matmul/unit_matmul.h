// Rows of inputs times a slab of weights, on the matrix unit.
//
// An instruction rounds its 16 lines' sum as a whole. They are counted from the panel's start, so a
// row's sums are the same among any other rows.
#pragma once

#include "kernels/matmul/epilogue.h"
#include "kernels/matmul/slab.h"

namespace ebbtide::EBBTIDE_ISA {

// Fetches the next slab into L2, in equal parts at each of so many steps.
class PacedFetch {
 public:
  EBBTIDE_INLINE PacedFetch(const Slab& slab, int num_passes)
      : next_(slab.next), strip_stride_(slab.stored_stride), num_passes_(num_passes) {}

  EBBTIDE_INLINE void step() {
    for (owed_ += kUnitLines; owed_ >= num_passes_; owed_ -= num_passes_, next_ += kStripWidth) {
      for (int strip = 0; strip < kPanelStrips; ++strip) {
        __builtin_prefetch(next_ + strip * strip_stride_, 0, 2);
      }
    }
  }

 private:
  const uint32_t* next_;
  size_t strip_stride_;
  int num_passes_;
  int owed_ = 0;  // lines, times the passes
};

// The last few lines of a width that is no multiple of 32, from copies that are filled with zeros.
template <class RowTile>
__attribute__((noinline)) void add_last_lines(Rows inputs, int num_rows,
                                              const uint32_t* const (&strips)[RowTile::kStrips],
                                              int first_line, int num_lines) {
  alignas(kLineBytes) uint32_t copied_inputs[2 * kUnitRows][kUnitLines] = {};
  alignas(kLineBytes) uint32_t weights[RowTile::kStrips][kUnitLines * kStripWidth] = {};
  for (int row = 0; row < num_rows; ++row) {
    __builtin_memcpy(copied_inputs[row], inputs.row<uint32_t>(row) + first_line,
                     num_lines * sizeof(uint32_t));
  }
  const uint32_t* copies[RowTile::kStrips];
  for (int strip = 0; strip < RowTile::kStrips; ++strip) {
    __builtin_memcpy(weights[strip], strips[strip] + first_line * kStripWidth,
                     num_lines * kLineBytes);
    copies[strip] = weights[strip];
  }
  RowTile::add_lines(copied_inputs, kLineBytes, copies, 0);
}

template <class RowTile>
__attribute__((noinline)) void multiply_rows(const Slab slab, Rows inputs, int num_rows,
                                             typename RowTile::Sum* sums, PacedFetch& shared) {
  constexpr size_t kSumStride = kPanelWidth * sizeof(*sums);
  PacedFetch fetch = shared;
  RowTile::shape(num_rows);
  for (int first = 0; first < kPanelStrips; first += RowTile::kStrips) {
    slab.is_first ? RowTile::clear() : RowTile::read(sums + first * kStripWidth, kSumStride);
    const uint32_t* strips[RowTile::kStrips];
    for (int strip = 0; strip < RowTile::kStrips; ++strip) {
      strips[strip] = slab.weights + (first + strip) * slab.strip_stride;
    }
    int line = 0;
    for (; line + kUnitLines <= slab.num_lines; line += kUnitLines) {
      RowTile::add_lines(inputs.row<uint32_t>(0) + line, inputs.stride, strips, line * kStripWidth);
      fetch.step();
    }
    if (line < slab.num_lines) {
      add_last_lines<RowTile>(inputs, num_rows, strips, line, slab.num_lines - line);
    }
    RowTile::write(sums + first * kStripWidth, kSumStride);
  }
  shared = fetch;
}

template <class Products, class Finish>
EBBTIDE_INLINE void multiply_on_unit(const MatmulTask& task, const Slab& slab, Rows inputs,
                                     typename Products::Sum (*sums)[kPanelWidth],
                                     const Finish& finish) {
  PacedFetch fetch(slab, divide_up(task.num_rows, kUnitRows));
  for (int first = 0; first < task.num_rows; first += 2 * kUnitRows) {
    const int count = smaller(2 * kUnitRows, task.num_rows - first);
    if (slab.ends_panel) prefetch_outputs(task, first, count);
    const auto multiply = count > kUnitRows ? multiply_rows<UnitTile<Products, 2>>
                                            : multiply_rows<UnitTile<Products, 1>>;
    const int place = slab.place_of(first);
    multiply(slab, inputs.from(first), count, sums[place], fetch);
    for (int row = 0; slab.is_last && row < count; ++row) finish(first + row, sums[place + row]);
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
