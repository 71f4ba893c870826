// The two products of attention with a latent cache, whose keys are also its values.
//
// A word must hold neighbours along the axis that a product sums over: elements for the scores, and
// tokens for the values. The cache has the first layout. The second is made from it a panel at a
// time, in the first-level cache, and all the queries of a task share that work.
#pragma once

#include <utility>

#include "kernels/attention/attention_products.h"
#include "kernels/attention/kv_formats.h"
#ifdef EBBTIDE_MATRIX_UNIT
#include "kernels/attention/unit_attention.h"
#endif

namespace ebbtide::EBBTIDE_ISA {

// Lane i of the result is lane Choice::source(i) of the two vectors, taken as one.
template <class Choice, class Vector, int... kLane>
EBBTIDE_INLINE Vector shuffled(Vector first, Vector second, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(first, second, Choice::source(kLane)...);
#else
  return __builtin_shuffle(first, second, Vector{Choice::source(kLane)...});
#endif
}

// One stage of a transposition: two vectors trade every other run of kRun words.
template <int kRun, bool kIsSecond>
struct Trade {
  static constexpr uint32_t source(int lane) {
    return (lane & kRun ? kLanes + lane - kRun : lane) + kIsSecond * kRun;
  }
};

// Lays keys out as values. Both consist of squares of 2 by 2 bf16, or 4 by 4 codes, in as many
// words. Each square is transposed, and so is their arrangement.
template <class Element>
struct KeysAsValues {
  static constexpr int kSide = sizeof(uint32_t) / sizeof(Element);
  static constexpr int kSquares = kLanes / kSide;                   // in a vector
  static constexpr int kWords = kPanelWidth * kTileTokens / kSide;  // of a tile's panel
  typedef Element Elements __attribute__((vector_size(sizeof(Words))));

  static constexpr int place_of(int index) { return kSide == 4 ? byte_of_code(index) : index; }
  static constexpr Element source(int lane) {
    const int square = lane / (kSide * kSide) * (kSide * kSide);
    return Element(square + place_of(lane % kSide) * kSide + place_of(lane / kSide % kSide));
  }

  static EBBTIDE_INLINE void convert(const uint32_t* keys, uint32_t* values) {
    for (int element = 0; element < kPanelWidth; element += kLanes) {
      for (int token = 0; token < kTileTokens; token += kLanes) {
        const uint32_t* from = keys + element / kSide * kTileTokens + token;
        uint32_t* to = values + token / kSide * kPanelWidth + element;
        Words vectors[kSquares];
        unrolled<kSquares>(
            EBBTIDE_EACH(at) { vectors[at] = load<Words>(from + at * kTileTokens); });
        transpose_squares(vectors);
        unrolled<kSquares>(EBBTIDE_EACH(at) {
          const Elements squares = (Elements)vectors[at];
          constexpr auto kAll = std::make_integer_sequence<int, kLanes * kSide>();
          store(to + at * kPanelWidth, shuffled<KeysAsValues>(squares, squares, kAll));
        });
      }
    }
  }

  template <int kDistance = 1>
  static EBBTIDE_INLINE void transpose_squares(Words (&vectors)[kSquares]) {
    if constexpr (kDistance < kSquares) {
      unrolled<kSquares>(EBBTIDE_EACH(at) {
        if (at & kDistance) return;
        constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
        const Words first = vectors[at], second = vectors[at | kDistance];
        vectors[at] = shuffled<Trade<kDistance * kSide, false>>(first, second, kAll);
        vectors[at | kDistance] = shuffled<Trade<kDistance * kSide, true>>(first, second, kAll);
      });
      transpose_squares<2 * kDistance>(vectors);
    }
  }
};

template <class Format>
struct ConverterOf : KeysAsValues<typename Format::Element> {};

template <class Format>
struct LatentSpan {
  using Products = typename Format::Products;
  using Input = typename Format::Input;
  using Converter = ConverterOf<Format>;
  static constexpr int kMostTiles = kSpanTokens / kTileTokens;

  const KvLayer& cache;
  int num_tokens;
  int num_queries;

  // With `size` elements of the keys, which start at `halves`.
  __attribute__((noinline)) void score(const uint32_t* const* halves, int size,
                                       const Input* queries, float* scores) const {
#ifdef EBBTIDE_MATRIX_UNIT
    if (UnitSpan::suits(cache)) {
      return UnitSpan{halves, 0, num_tokens, size, num_queries}.score(queries, scores);
    }
#endif
    // The span is in the second-level cache by now, so prefetching runs only a few lines ahead.
    constexpr size_t kLead = 8 * kLineBytes;
    for (int token = 0; token < num_tokens; token += kRunTokens, halves += kRunTiles) {
      const int count = smaller(num_tokens - token, kRunTokens);
      const TileRun run = {halves, halves, count, size, kLead, kLineBytes};
      for_each_tile(num_queries, [&]<int kRows>(int row) {
        score_keys<Products, kRows>(run, queries + row * kQueryStride,
                                    scores + row * kScoreStride + token);
      });
    }
  }

  // Meanwhile each panel prefetches its share of the `upcoming` tiles.
  __attribute__((noinline)) void sum(const uint32_t* const* tiles, const uint32_t* const* upcoming,
                                     const float* weights, float* sums, int stride) const {
    alignas(kLineBytes) uint32_t values[kMostTiles][Converter::kWords];
    const uint32_t* halves[2 * kMostTiles];
    const int num_panels = cache.head_size / kPanelWidth;
    const int share_words = divide_up(cache.tile_words(), num_panels);
    for (int panel = 0; panel < num_panels; ++panel) {
      for (int tile = 0; tile * kTileTokens < num_tokens; ++tile) {
        Converter::convert(tiles[tile] + panel * Converter::kWords, values[tile]);
        halves[tile] = values[tile];
        halves[kMostTiles + tile] = upcoming[tile] + panel * share_words;
      }
      sum_panel(halves, share_words * sizeof(uint32_t), weights, sums + panel * kPanelWidth,
                stride);
    }
  }

  EBBTIDE_INLINE void sum_panel(const uint32_t* const* halves, int prefetched_bytes,
                                const float* weights, float* sums, int stride) const {
#ifdef EBBTIDE_MATRIX_UNIT
    if (UnitSpan::suits(cache)) {
      const UnitSpan span = {halves, kMostTiles, num_tokens, kPanelWidth, num_queries};
      return span.sum(weights, sums, stride);
    }
#endif
    constexpr int kLines = Converter::kWords / kStripWidth;
    const size_t step = divide_up(prefetched_bytes, kLines * divide_up(num_queries, kTileRows));
    TileRun run = {halves, halves + kMostTiles, num_tokens, kPanelWidth, 0, step};
    for_each_tile(num_queries, [&]<int kRows>(int row) {
      const Input* inputs = reinterpret_cast<const Input*>(weights + row * kScoreStride);
      sum_values<Products, kRows>(run, inputs, true, sums + row * stride, stride);
      run.prefetch_start += kLines * step;
    });
  }
};

}  // namespace ebbtide::EBBTIDE_ISA
