// The two products of attention on the matrix unit, for a bf16 cache and heads of 32n elements.
//
// Queries go 16 at a time. Rows past the last query hold garbage, which stays in those rows.
#pragma once

#include "kernels/attention/attention_products.h"

namespace ebbtide::EBBTIDE_ISA {

static_assert(kMaxAttentionRows % kUnitRows == 0);

// The keys, or the values, of a span.
struct UnitSpan {
  using RowTile = UnitTile<Bf16Products, 1>;

  const uint32_t* const* halves;
  int lead;  // so many halves further on is one to prefetch
  int num_tokens;
  int padded_size;
  int num_queries;

  static EBBTIDE_INLINE bool suits(const KvLayer& cache) {
    return !cache.has_scales() && cache.padded_head_size() % (2 * kUnitLines) == 0;
  }

  // As `score_keys`, for the whole span.
  __attribute__((noinline)) void score(const void* rows, float* scores) const {
    const Activation* queries = static_cast<const Activation*>(rows);
    const int last_tile = (num_tokens - 1) / kTileTokens;
    RowTile::shape(smaller(num_queries, kUnitRows));
    for (int first = 0; first <= last_tile; first += kRunTiles) {
      const uint32_t* keys[kRunTiles];
      for (int strip = 0; strip < kRunTiles; ++strip) {
        keys[strip] = halves[smaller(first + strip, last_tile)];
      }
      for (int row = 0; row < num_queries; row += kUnitRows) {
        RowTile::clear();
        for (int line = 0; line < padded_size / 2; line += kUnitLines) {
          RowTile::add_lines(queries + row * kQueryStride + 2 * line,
                             kQueryStride * sizeof(Activation), keys, line * kTileTokens);
          for (int tile = first; row == 0 && tile <= smaller(first + 3, last_tile); ++tile) {
            fetch(tile, line, kUnitLines);
          }
        }
        RowTile::write(scores + row * kScoreStride + first * kTileTokens,
                       kScoreStride * sizeof(float));
      }
    }
  }

  // As `sum_values`, for the whole span.
  __attribute__((noinline)) void sum(const float* weights, float* sums, int stride) const {
    constexpr int kTileLines = kTileTokens / 2;
    const int last_tile = (num_tokens - 1) / kTileTokens;
    alignas(kLineBytes) uint32_t spare[kTileLines * kMaxHeadSize];
    const uint32_t* last_values = without_stale_values(last_tile, spare);
    RowTile::shape(smaller(num_queries, kUnitRows), kTileLines);
    for (int row = 0; row < num_queries; row += kUnitRows) {
      const auto* inputs = reinterpret_cast<const Activation*>(weights + row * kScoreStride);
      for (int element = 0; element < padded_size; element += kPanelWidth) {
        RowTile::clear();
        for (int tile = 0; tile <= last_tile; ++tile) {
          const uint32_t* values = tile == last_tile ? last_values : halves[tile];
          const uint32_t* strips[kPanelStrips];
          unrolled<kPanelStrips>(EBBTIDE_EACH(strip) {
            strips[strip] =
                values + smaller(element + strip * kStripWidth, padded_size - kStripWidth);
          });
          RowTile::add_lines(inputs + tile * kTileTokens, kScoreStride * sizeof(float), strips, 0,
                             padded_size * sizeof(uint32_t));
          if (row == 0 && element == 0) fetch(tile, 0, padded_size / 2);
        }
        RowTile::write(sums + row * stride + element, stride * sizeof(float));
      }
    }
  }

 private:
  EBBTIDE_INLINE void fetch(int tile, int first_line, int num_lines) const {
    const uint32_t* words = halves[tile + lead] + first_line * kStripWidth;
    for (int line = 0; line < num_lines; line += kUnitLines) {
      unrolled<kUnitLines>(
          EBBTIDE_EACH(at) { __builtin_prefetch(words + (line + at) * kStripWidth, 0, 2); });
    }
  }

  // The unit reads a whole tile, and zero times a stale NaN would be NaN.
  EBBTIDE_INLINE const uint32_t* without_stale_values(int tile, uint32_t* spare) const {
    const int num_written = divide_up(num_tokens - tile * kTileTokens, 2) * padded_size;
    const int num_words = kTileTokens / 2 * padded_size;
    if (num_written == num_words) return halves[tile];
    for (int at = 0; at < num_words; at += kLanes) {
      store(spare + at, at < num_written ? load<Words>(halves[tile] + at) : Words{});
    }
    return spare;
  }
};

}  // namespace ebbtide::EBBTIDE_ISA
