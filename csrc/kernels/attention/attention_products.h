// The two products of attention: a few queries with a run of tiles' keys, and then with its values.
//
// For each line that they multiply, they prefetch a line, or their share of one, a few tiles ahead.
#pragma once

#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

// All the queries of a task meet a run before the next, so it is read from afar only once.
constexpr int kRunTiles = kPanelStrips;
constexpr int kRunTokens = kRunTiles * kTileTokens;

// Rows of scratch are kept off powers of two, so that they do not compete for sets of the cache.
constexpr int kScoreStride = kSpanTokens + kStripWidth;
constexpr int kQueryStride = kMaxHeadSize + kMaxRopeSize + 2 * kStripWidth;

// Rows of scratch at a stride that is known when compiling, so that they take one register.
template <class Input, int kStride>
struct ScratchRows {
  const Input* first;
  EBBTIDE_INLINE const Input* operator[](int row) const { return first + row * kStride; }
};

// The keys, or the values, of up to kRunTiles tiles. For values, it may be a whole span.
struct TileRun {
  const uint32_t* const* halves;
  const uint32_t* const* upcoming;  // for each, a half of a tile to prefetch
  int num_tokens;
  int padded_size;
  // Each tile of rows prefetches a share of those: from this byte, and so many bytes to a line.
  size_t prefetch_start;
  size_t prefetch_step;

  EBBTIDE_INLINE const char* to_prefetch(int index) const {
    return reinterpret_cast<const char*>(upcoming[index]) + prefetch_start;
  }
};

// Scores of whole tiles, and garbage from there to the end of a full run.
template <class Products, int kRows>
__attribute__((noinline)) void score_keys(const TileRun& run,
                                          const typename Products::Input* queries, float* scores) {
  using RowTile = Tile<kRows, Products>;
  const size_t half_tile = run.padded_size * kTileTokens / Products::kLineInputs;
  const size_t step = run.prefetch_step;
  const int last_tile = (run.num_tokens - 1) / kTileTokens;
  for (int first = 0; first <= last_tile; first += RowTile::kStrips) {
    typename RowTile::Strips keys;
    const char* upcoming[RowTile::kStrips];
    unrolled<RowTile::kStrips>(EBBTIDE_EACH(strip) {
      keys[strip] = run.halves[smaller(first + strip, last_tile)];
      upcoming[strip] = run.to_prefetch(smaller(first + strip, last_tile));
    });
    RowTile tile;
    tile.clear();
    ScratchRows<typename Products::Input, kQueryStride> inputs = {queries};
    for (size_t offset = 0, fetched = 0; offset < half_tile; offset += kTileTokens) {
      unrolled<RowTile::kStrips>(EBBTIDE_EACH(strip) { prefetch(upcoming[strip] + fetched); });
      tile.add_line(inputs, 0, keys, offset);
      advance(inputs.first, Products::kLineInputs);
      fetched += step;
    }
    tile.write(reinterpret_cast<typename Products::Sum*>(scores + first * kTileTokens),
               kScoreStride);
  }
}

// Whether a head is one panel wide, and a full tile takes all of it in one pass.
EBBTIDE_INLINE constexpr bool tile_spans(int padded_size) {
  return padded_size == kPanelWidth && tile_strips(kTileRows) == kPanelStrips;
}

// Adds the values of such a head, kRunTiles whole tiles at a time, and returns the tiles done. They
// are fetched as four streams, as keys are, which memory serves faster than one.
template <class Products, class RowTile, class Inputs>
EBBTIDE_INLINE int add_whole_runs(const TileRun& run, RowTile& tile, Inputs& inputs) {
  constexpr int kTileLines = kTileTokens / Products::kLineInputs;
  const size_t step = run.prefetch_step;
  const int num_tiles = run.num_tokens / kRunTokens * kRunTiles;
  for (int first = 0; first < num_tiles; first += kRunTiles) {
    const char* upcoming[kRunTiles];
    unrolled<kRunTiles>(EBBTIDE_EACH(at) { upcoming[at] = run.to_prefetch(first + at); });
    size_t fetched = 0;
    for (int index = first; index < first + kRunTiles; ++index) {
      const uint32_t* words = run.halves[index];
      unrolled<kTileLines>(EBBTIDE_EACH(/*line*/) {
        typename RowTile::Strips values;
        unrolled<kPanelStrips>(EBBTIDE_EACH(strip) {
          prefetch(upcoming[strip] + fetched);
          values[strip] = words + strip * kStripWidth;
        });
        tile.add_line(inputs, 0, values, 0);
        advance(inputs.first, Products::kLineInputs);
        advance(words, kPanelWidth);
        fetched += step;
      });
    }
  }
  return num_tiles;
}

// Adds the weighted values to the sums, or starts the sums, from `element` to the head's end. They
// overhang that by less than a panel. The weights lie where their scores did.
template <class Products, int kRows, int kStrips = tile_strips(kRows)>
__attribute__((noinline)) void sum_values(const TileRun& run,
                                          const typename Products::Input* weights, bool starts,
                                          float* sums, int stride, int element = 0) {
  using Input = typename Products::Input;
  using RowTile = Tile<kRows, Products, kStrips>;
  constexpr int kTileLines = kTileTokens / Products::kLineInputs;
  constexpr bool kCanHalve = kStrips > 1 && kStrips == tile_strips(kRows);
  const int padded_size = run.padded_size;
  const size_t step = run.prefetch_step;
  const int num_lines = divide_up(run.num_tokens, Products::kLineInputs);
  for (; element < padded_size; element += RowTile::kWidth) {
    if constexpr (kCanHalve) {
      if (padded_size - element <= RowTile::kWidth / 2) {  // the end of a head of 80 or 96
        return sum_values<Products, kRows, kStrips / 2>(run, weights, starts, sums, stride,
                                                        element);
      }
    }
    auto* columns = reinterpret_cast<typename Products::Sum*>(sums + element);
    RowTile tile;
    if (starts) {
      tile.clear();
    } else {
      tile.read(columns, stride);
    }
    ScratchRows<Input, kScoreStride * sizeof(float) / sizeof(Input)> inputs = {weights};
    int index = 0;
    if constexpr (tile_spans(RowTile::kWidth)) {
      if (tile_spans(padded_size)) index = add_whole_runs<Products>(run, tile, inputs);
    }
    for (; index * kTileLines < num_lines; ++index) {
      typename RowTile::Strips values;
      unrolled<kStrips>(EBBTIDE_EACH(strip) {
        const int column = smaller(element + strip * kStripWidth, padded_size - kStripWidth);
        values[strip] = run.halves[index] + column;
      });
      const char* upcoming = run.to_prefetch(index) + element / kStripWidth * kTileLines * step;
      const int lines_left = num_lines - index * kTileLines;
      const size_t end = size_t(smaller(lines_left, kTileLines)) * padded_size;
      for (size_t offset = 0; offset < end; offset += padded_size) {
        unrolled<kStrips>(EBBTIDE_EACH(strip) { prefetch(upcoming + strip * step); });
        tile.add_line(inputs, 0, values, offset);
        advance(inputs.first, Products::kLineInputs);
        advance(upcoming, kStrips * step);
      }
      // The last tile is read only as far as the sequence goes.
      for (int line = lines_left * kStrips; line < kTileLines * kStrips; ++line, upcoming += step) {
        prefetch(upcoming);
      }
    }
    tile.write(columns, stride);
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
