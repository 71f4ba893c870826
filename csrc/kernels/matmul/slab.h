// The parts in which a panel of weights is read and fetched.
#pragma once

#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

// The rows that one pass over a slab serves, and what a slab's lines are a multiple of.
#ifdef EBBTIDE_MATRIX_UNIT
constexpr int kProductRows = kUnitRows;
constexpr int kSlabMultiple = kUnitLines;
#else
constexpr int kProductRows = kTileRows;
constexpr int kSlabMultiple = kPairsMultiple;
#endif

// A panel is read in slabs of lines, and the next slab is fetched during the work on this one.
// Many tiles want a long slab, to store their sums seldom: 64 KiB still stays in L2 while they pass
// over it. A single tile only streams, and memory is quickest when fetched just ahead.
constexpr int kLongSlabLines = 256;
EBBTIDE_INLINE int slab_lines_for(int num_rows) {
  return num_rows > kProductRows ? kLongSlabLines : 32;
}

static_assert(2 * kLongSlabLines == kMaxSegmentInputs);

struct Slab {
  const uint32_t* weights;  // of its first strip
  size_t strip_stride;
  size_t stored_stride;  // of the matrix, which differs where the slab is a copy
  int num_lines;
  int num_tiles;  // that pass over it
  bool is_first;  // these two of the slabs that are summed together
  bool is_last;
  bool ends_panel;
  const uint32_t* next;  // the slab to fetch meanwhile

  // Where a tile's sums lie. Those that no other slab needs all take one place, which stays in L1.
  EBBTIDE_INLINE int place_of(int first_row) const { return is_first && is_last ? 0 : first_row; }
};

// Fetches the next slab, a line of each strip at a time, at a pace that spreads it evenly over the
// work on this one. Without it, loading and arithmetic take turns.
struct Lookahead {
  const uint32_t* next;
  size_t pace;  // words

  EBBTIDE_INLINE void step(size_t strip_stride) {
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      prefetch(next + strip * strip_stride);
    }
    next += pace;
  }
};

// A line of the panel's header, with its four strips side by side.
template <class Element>
struct HeaderLine {
  EBBTIDE_INLINE HeaderLine(const MatmulTask& task, int line) {
    const uint32_t* words = task.weight.panel(task.panel) + line * kStripWidth;
    for (int strip = 0; strip < kPanelStrips; ++strip) {
      __builtin_memcpy(values + strip * kStripWidth, words + strip * task.weight.strip_stride(),
                       kLineBytes);
    }
  }

  alignas(kLineBytes) Element values[kPanelWidth];
};

// The slabs leave out the few lines that come before a panel's weights.
EBBTIDE_INLINE void prefetch_next_header(const MatmulTask& task) {
  Lookahead ahead = {task.next_panel, kStripWidth};
  for (int line = 0; line < task.weight.format.header_lines(); ++line) {
    ahead.step(task.weight.strip_stride());
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
