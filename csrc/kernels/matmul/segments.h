// Split-K: a panel's sums over each segment of its inputs, and their total.
#pragma once

#include <type_traits>

#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

template <class Sum>
EBBTIDE_INLINE Sum* partial_of(const MatmulTask& task, int segment, int row) {
  return static_cast<Sum*>(task.partials) + (size_t(segment) * task.num_rows + row) * kPanelWidth;
}

// Of one row. The first segment's are added to zero, as in a tile.
template <class Sum>
EBBTIDE_INLINE void add_segment(const Sum* sums, bool is_first, Sum* totals) {
  using Sums = std::conditional_t<std::is_same_v<Sum, float>, Floats, Words>;
  for (int at = 0; at < kPanelWidth; at += kLanes) {
    store(totals + at, (is_first ? Sums{} : load<Sums>(totals + at)) + load<Sums>(sums + at));
  }
}

template <class Sum>
EBBTIDE_INLINE void merge_segments(const MatmulTask& task, int row, Sum* totals) {
  const int num_segments = task.weight.num_segments();
  for (int segment = 0; segment < num_segments; ++segment) {
    add_segment(partial_of<Sum>(task, segment, row), segment == 0, totals);
  }
}

// Does what the task asks of its segments, and calls `finish(row, totals)` if that ends the panel.
// `multiply(first segment, end segment, take)` must call `take(row, sums)` for each row.
template <class Sum, class Finish, class Multiply>
EBBTIDE_INLINE void sum_segments(const MatmulTask& task, const Finish& finish,
                                 const Multiply& multiply) {
  constexpr bool kIsExact = !std::is_same_v<Sum, float>;  // and so needs no segments when whole
  alignas(kLineBytes) Sum totals[kIsExact ? 1 : kMaxMatmulRows][kPanelWidth];
  if (task.merges) {
    for (int row = 0; row < task.num_rows; ++row) {
      merge_segments(task, row, totals[0]);
      finish(row, totals[0]);
    }
    return;
  }
  const int length = kIsExact && !task.partials ? task.end_segment : 1;
  for (int first = task.first_segment; first < task.end_segment; first += length) {
    multiply(first, first + length, [&](int row, const Sum* sums) {
      if (task.partials) {
        __builtin_memcpy(partial_of<Sum>(task, first, row), sums, sizeof totals[0]);
        return;
      }
      if constexpr (!kIsExact) {
        add_segment(sums, first == 0, totals[row]);
        sums = totals[row];
      }
      if (first + length == task.end_segment) finish(row, sums);
    });
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
