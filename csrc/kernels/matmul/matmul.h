// Rows of activations times one panel of weights that need no unpacking: of 16 bits, or of 8.
#pragma once

#include <type_traits>

#include "kernels/matmul/epilogue.h"
#include "kernels/matmul/float16.h"
#include "kernels/matmul/segments.h"
#include "kernels/matmul/slab.h"
#ifdef EBBTIDE_MATRIX_UNIT
#include "kernels/matmul/unit_matmul.h"
#endif

namespace ebbtide::EBBTIDE_ISA {

// With this many tiles, each has at most a line of each strip to fetch for so many that it
// multiplies. A turn of its loop then takes that many, and spends fewer instructions on addresses.
constexpr int kManyTiles = kPairsMultiple;

template <int kRows, class Products, int kLeastLinesPerTurn>
__attribute__((noinline)) void multiply_slab(const Slab slab, Rows input,
                                             typename Products::Sum* sums, const uint32_t*& next) {
  using RowTile = Tile<kRows, Products>;
  using Input = typename Products::Input;
  constexpr int kPasses = kPanelStrips / RowTile::kStrips;
  constexpr int kLinesPerTurn = kPasses > kLeastLinesPerTurn ? kPasses : kLeastLinesPerTurn;
  const size_t pace = divide_up(kStripWidth * kLinesPerTurn / kPasses, slab.num_tiles);
  Lookahead ahead = {next, pace};
  for (int first = 0; first < kPanelStrips; first += RowTile::kStrips) {
    RowTile tile;
    if (slab.is_first) {
      tile.clear();
    } else {
      tile.read(sums + first * kStripWidth, kPanelWidth);
    }
    const Input* inputs[kRows];
    for (int row = 0; row < kRows; ++row) inputs[row] = input.row<Input>(row);
    typename RowTile::Strips strips;
    for (int strip = 0; strip < RowTile::kStrips; ++strip) {
      strips[strip] = slab.weights + (first + strip) * slab.strip_stride;
    }
    const uint32_t* const end = strips[0] + slab.num_lines * kStripWidth;
    while (strips[0] < end) {
      ahead.step(slab.stored_stride);
      unrolled<kLinesPerTurn>(
          EBBTIDE_EACH(line) { tile.add_line(inputs, line, strips, line * kStripWidth); });
      for (int row = 0; row < kRows; ++row) {
        advance(inputs[row], Products::kLineInputs * kLinesPerTurn);
      }
      for (int strip = 0; strip < RowTile::kStrips; ++strip) {
        advance(strips[strip], kLinesPerTurn * kStripWidth);
      }
    }
    tile.write(sums + first * kStripWidth, kPanelWidth);
  }
  next = ahead.next;
}

template <class Products>
void multiply_tile(const Slab& slab, Rows inputs, int num_rows, typename Products::Sum* sums,
                   const uint32_t*& next) {
  with_row_count(num_rows, [&]<int kRows>() {
    if constexpr (kRows + 1 >= kTileRows && tile_strips(kRows) > 1) {
      if (slab.num_tiles >= kManyTiles) {
        return multiply_slab<kRows, Products, kManyTiles>(slab, inputs, sums, next);
      }
    }
    multiply_slab<kRows, Products, 1>(slab, inputs, sums, next);
  });
}

// A tile's rows are finished as soon as their sums are whole, while those are in L1.
template <class Products, class Finish>
EBBTIDE_INLINE void multiply_tiles(const MatmulTask& task, const Slab& slab, Rows inputs,
                                   typename Products::Sum (*sums)[kPanelWidth],
                                   const Finish& finish) {
#ifdef EBBTIDE_MATRIX_UNIT
  // Sums of integers are the same either way. Floats round otherwise, and so always go there.
  if (std::is_same_v<Products, Bf16Products> || task.num_rows > kTileRows) {
    return multiply_on_unit<Products>(task, slab, inputs, sums, finish);
  }
#endif
  const uint32_t* next = slab.next;
  for_each_row_range(task.num_rows, [&](int first, int count) {
    if (slab.ends_panel) prefetch_outputs(task, first, count);
    const int place = slab.place_of(first);
    multiply_tile<Products>(slab, inputs.from(first), count, sums[place], next);
    if (!slab.is_last) return;
    for (int row = 0; row < count; ++row) finish(first + row, sums[place + row]);
  });
}

#ifdef EBBTIDE_WIDEN_SLABS

// From this many rows, writing a slab out as floats costs less than widening it in every tile.
constexpr int kLeastRowsToWiden = 96;
// A widened strip has the first weights of its pairs, and from here the second. An odd number of
// lines, so that they fall in different cache sets.
constexpr int kSecondWeights = (kLongSlabLines + 1) * kStripWidth;

struct WidenedProducts : Bf16Products {
  static EBBTIDE_INLINE Weights read(const uint32_t* words, int step, int /*place*/) {
    return load<Weights>(words + step * kSecondWeights);
  }
};

// Gives the same sums as the stored slab would.
template <class Products, class Finish>
__attribute__((noinline)) void multiply_widened(const MatmulTask& task, Slab slab, Rows inputs,
                                                float (*sums)[kPanelWidth], const Finish& finish) {
  constexpr int kStride = 2 * kSecondWeights;
  alignas(kLineBytes) uint32_t widened[kPanelStrips * kStride];
  for (int at = 0; at < slab.num_lines * kStripWidth; at += kLanes) {
    unrolled<kPanelStrips>(EBBTIDE_EACH(strip) {
      const uint32_t* line = slab.weights + strip * slab.strip_stride + at;
      store(widened + strip * kStride + at, Products::read(line, 0, 0));
      store(widened + strip * kStride + kSecondWeights + at, Products::read(line, 1, 0));
    });
  }
  slab.weights = widened;
  slab.strip_stride = kStride;
  multiply_tiles<WidenedProducts>(task, slab, inputs, sums, finish);
}

#endif

// Calls `finish(row, its sums over those lines)` for each row.
template <class Products, class Finish>
EBBTIDE_INLINE void multiply_lines(const MatmulTask& task, int first_line, int end_line,
                                   const Finish& finish) {
  alignas(kLineBytes) typename Products::Sum sums[kMaxMatmulRows][kPanelWidth];
  const int header_words = task.weight.format.header_lines() * kStripWidth;
  const uint32_t* weights = task.weight.panel(task.panel) + header_words;
  const size_t strip_stride = task.weight.strip_stride();
  const int num_lines = task.weight.num_lines() - task.weight.format.header_lines();
  end_line = smaller(end_line, num_lines);
  const int num_slabs = divide_up(end_line - first_line, slab_lines_for(task.num_rows));
  const int slab_lines = round_up(divide_up(end_line - first_line, num_slabs), kSlabMultiple);
  const int num_tiles = divide_up(task.num_rows, kTileRows);

  for (int line = first_line; line < end_line; line += slab_lines) {
    const uint32_t* first = weights + size_t(line) * kStripWidth;
    const int count = smaller(slab_lines, end_line - line);
    const bool ends_panel = line + count == num_lines;
    // A short slab fetches as far ahead as a whole one, or some lines would be left out.
    const uint32_t* after =
        ends_panel ? task.next_panel + header_words : first + count * kStripWidth;
    const Slab slab = {
        .weights = first,
        .strip_stride = strip_stride,
        .stored_stride = strip_stride,
        .num_lines = count,
        .num_tiles = num_tiles,
        .is_first = line == first_line,
        .is_last = line + count == end_line,
        .ends_panel = ends_panel,
        .next = after + (slab_lines - count) * kStripWidth,
    };
    const size_t skipped = line * Products::kLineInputs * sizeof(typename Products::Input);
    const Rows slab_inputs = {task.input.data + skipped, task.input.stride};
#ifdef EBBTIDE_WIDEN_SLABS
    if constexpr (std::is_same_v<typename Products::Sum, float>) {
      if (task.num_rows >= kLeastRowsToWiden) {
        multiply_widened<Products>(task, slab, slab_inputs, sums, finish);
        continue;
      }
    }
#endif
    multiply_tiles<Products>(task, slab, slab_inputs, sums, finish);
  }
}

// Calls `finish(row, its sums)` for each row.
template <class Products, class Finish>
EBBTIDE_INLINE void multiply_panel(const MatmulTask& task, const Finish& finish) {
  const int lines = task.weight.segment_inputs() / Products::kLineInputs;
  prefetch_next_header(task);
  sum_segments<typename Products::Sum>(task, finish, [&](int first, int end, const auto& take) {
    multiply_lines<Products>(task, first * lines, end * lines, take);
  });
}

#ifdef EBBTIDE_FLOAT16

__attribute__((noinline)) inline void matmul_float16(const MatmulTask& task) {
  const HeaderLine<float> scales(task, 0);
  multiply_panel<Float16Products>(task, [&](int row, const float* sums) {
    alignas(kLineBytes) float values[kPanelWidth];
    for (int at = 0; at < kPanelWidth; at += kLanes) {
      store(values + at, load<Floats>(sums + at) * load<Floats>(scales.values + at));
    }
    finish_row(task, row, values);
  });
}

#endif

__attribute__((noinline)) inline void matmul_bf16(const MatmulTask& task) {
  multiply_panel<Bf16Products>(task,
                               [&](int row, const float* sums) { finish_row(task, row, sums); });
}

inline void matmul(const MatmulTask& task) {
#ifdef EBBTIDE_FLOAT16
  if (task.weight.format.is_float16) return matmul_float16(task);
#endif
  matmul_bf16(task);
}

}  // namespace ebbtide::EBBTIDE_ISA
