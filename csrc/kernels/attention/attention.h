// Paged attention. Prefill and decode are the same code, with more queries or fewer.
#pragma once

#include "kernels/attention/attention_products.h"
#include "kernels/attention/float16_cache.h"
#include "kernels/attention/kv_formats.h"
#include "kernels/attention/latent_products.h"
#include "kernels/matmul/epilogue.h"
#include "kernels/pieces.h"
#ifdef EBBTIDE_MATRIX_UNIT
#include "kernels/attention/unit_attention.h"
#endif

namespace ebbtide::EBBTIDE_ISA {

constexpr int kSpanTiles = kSpanTokens / kTileTokens;
constexpr int kMaxPartialFloats = kMaxHeadSize + kStripWidth;
// Prefetching runs this far ahead, in whole halves of tiles: past the latency of memory, and within
// the first-level cache.
constexpr int kLeadBytes = 8192;
constexpr int kMostLeadHalves = kSpanTiles;

EBBTIDE_INLINE int lead_halves(const KvLayer& cache) {
  if (cache.is_latent()) return kSpanTiles;  // its span is read twice, and the next comes meanwhile
  const int in_bytes = kLeadBytes / int(cache.half_tile() * sizeof(uint32_t));
  return smaller(larger(in_bytes, kRunTiles), kMostLeadHalves);
}

// The part of a span that some query of a task sees, from the start of a tile.
struct Extent {
  int start;
  int num_tokens;

  EBBTIDE_INLINE int num_tiles() const { return divide_up(num_tokens, kTileTokens); }
};

inline Extent extent_of(const AttentionLayer& layer, const AttentionTask& task, int span) {
  const int group = layer.heads_per_kv();
  const int first = task.first_position + task.first_query / group;
  const int last = task.first_position + (task.first_query + task.num_queries - 1) / group;
  const int first_tile = layer.cache.first_visible(first) / kTileTokens;
  const int start = larger(first_tile * kTileTokens, span * kSpanTokens);
  return {start, smaller(task.last_visible(last) + 1, (span + 1) * kSpanTokens) - start};
}

// The first `count` halves of tiles in the order of their use: all the keys, and then the values.
inline void list_halves(const KvLayer& cache, const AttentionTask& task, Extent extent, int count,
                        const uint32_t** halves) {
  const int num_tiles = extent.num_tiles();
  for (int index = 0; index < smaller(count, num_tiles); ++index) {
    halves[index] = cache.tile(task.blocks, task.kv_head, extent.start + index * kTileTokens);
  }
  for (int index = num_tiles; index < count; ++index) {
    halves[index] = halves[smaller(index - num_tiles, num_tiles - 1)] + cache.half_tile();
  }
}

// Calls `work(index, token, column)` for each query of a task, with its head's first column.
template <class Work>
EBBTIDE_INLINE void for_each_query(const AttentionLayer& layer, const AttentionTask& task,
                                   Work&& work) {
  const int group = layer.heads_per_kv();
  int token = task.first_query / group;
  int head = task.first_query % group;
  for (int index = 0; index < task.num_queries; ++index) {
    work(index, token, (task.kv_head * group + head) * layer.cache.head_size);
    if (++head < group) continue;
    head = 0;
    ++token;
  }
}

EBBTIDE_INLINE const float* query_of(const AttentionLayer& layer, const AttentionTask& task,
                                     int token, int column) {
  const float* row = task.qkv.row<float>(token);
  if (!layer.cache.is_latent()) return row + column;
  return row + column / layer.cache.head_size * layer.latent_query_stride;
}

// What turns a query's sums into its result.
EBBTIDE_INLINE float normalizer_of(const AttentionLayer& layer, Totals totals, int head) {
  if (!layer.sinks) return 1.0f / totals.weight;
  const float sink = layer.sinks[head] * kLog2E;
  const float ceiling = larger(__builtin_ceilf(sink), totals.ceiling);
  const float kept = power_of_two(splat(totals.ceiling - ceiling))[0];
  return kept / (totals.weight * kept + power_of_two(splat(sink - ceiling))[0]);
}

inline void write_output(const AttentionLayer& layer, const AttentionTask& task, float* whole,
                         int token, int column) {
  const int head_size = layer.cache.head_size;
  if (layer.cache.is_latent() && layer.cache.has_scales()) Int8Cache::rotate_back(whole, head_size);
  Activation* row = task.output.row<Activation>(token);
  const float* gates = task.qkv.row<float>(token) + layer.gates_start();
  const Totals totals = load<Totals>(whole + layer.cache.padded_head_size());
  float scale = normalizer_of(layer, totals, column / head_size);
  if (layer.gate == AttentionGate::kHead) {
    scale = times_sigmoid(splat(scale), splat(gates[column / head_size]))[0];
  }
  const bool gates_elements = layer.gate == AttentionGate::kElement;
  for_each_piece(
      head_size, EBBTIDE_EACH_PIECE(piece) {
        Floats values = load<Floats>(whole + piece.start) * scale;
        if (gates_elements) values = times_sigmoid(values, piece.read(gates + column));
        piece.write_activations(row + column, values);
      });
  const int width = layer.num_heads * head_size;
  if (column + head_size < width) return;
  for (int past = width; past < round_up(width, kStripWidth); ++past) row[past] = 0;
}

// One task, with its scratch.
template <class Format>
class Attending {
 public:
  Attending(const AttentionLayer& layer, const AttentionTask& task, const AttentionTask* next)
      : layer_(layer), cache_(layer.cache), task_(task), next_(next) {}

  void run() {
    for_each_query(layer_, task_, [&](int index, int token, int column) {
      positions_[index] = task_.first_position + token;
      const float* query = query_of(layer_, task_, token, column);
      const float factor = layer_.scale * kLog2E;
      scales_[index] = Format::read_query(cache_, query, factor, queries_[index]);
      if (!cache_.is_latent()) return;
      rope_scales_[index] = Format::read_query(cache_.rope_part(), query + cache_.head_size, factor,
                                               queries_[index] + cache_.head_size);
    });
    if (task_.partials) return leave_partials();

    // Merging the first span into nothing would change no value.
    attend_to(task_.first_span, wholes_);
    for (int span = task_.first_span + 1; span < task_.end_span; ++span) {
      attend_to(span, parts_);
      for (int start = 0; start < task_.num_queries * part_stride_; start += part_stride_) {
        merge_partial(parts_ + start, cache_.padded_head_size(), wholes_ + start);
      }
    }
    for_each_query(layer_, task_, [&](int index, int token, int column) {
      write_output(layer_, task_, wholes_ + index * part_stride_, token, column);
    });
  }

 private:
  using Products = typename Format::Products;
  using Input = typename Format::Input;

  void leave_partials() {
    const size_t num_bytes = cache_.padded_head_size() * sizeof(float) + sizeof(Totals);
    float* partial = task_.partials;
    for (int span = task_.first_span; span < task_.end_span; ++span) {
      attend_to(span, parts_);
      for (int index = 0; index < task_.num_queries; ++index, partial += layer_.partial_floats()) {
        __builtin_memcpy(partial, parts_ + index * part_stride_, num_bytes);
      }
    }
  }

  // Writes each query's partial result.
  __attribute__((noinline)) void attend_to(int span, float* parts) {
    const Extent extent = extent_of(layer_, task_, span);
    const int num_tiles = extent.num_tiles();
    const int count = num_tiles * kTileTokens;
    const int in_groups = round_up(count, kScoreGroup);
    list_halves(cache_, task_, extent, 2 * num_tiles, halves_);
    list_upcoming(span, halves_ + 2 * num_tiles);

    if (cache_.is_latent()) {
      score_latents(extent, parts);
    } else {
      score(extent);
    }
    // Two loops, so that a row's weights do not wait for its reduction.
    float ceilings[kMaxAttentionRows];
    for (int row = 0; row < task_.num_queries; ++row) {
      if (!cache_.is_latent())
        Format::scale_scores(cache_, halves_, count, scales_[row], scores_[row]);
      if (layer_.relative_bias) add_bias(row, extent.start, count);
      if (layer_.soft_cap > 0) cap_scores(scores_[row], count, layer_.soft_cap * kLog2E);
      mask_scores(scores_[row], in_groups, cache_.first_visible(positions_[row]) - extent.start,
                  smaller(task_.last_visible(positions_[row]) + 1 - extent.start, count));
      ceilings[row] = ceiling_of(scores_[row], in_groups);
    }
    Weighing weighings[kMaxAttentionRows];
    for (int row = 0; row < task_.num_queries; ++row) {
      weighings[row] = Format::weigh(cache_, halves_, count, ceilings[row], scores_[row]);
    }
    sum(extent, parts);
    for (int row = 0; row < task_.num_queries; ++row) {
      float* part = parts + row * part_stride_;
      Format::scale_sums(cache_.padded_head_size(), weighings[row].scale, part);
      store(part + cache_.padded_head_size(), Totals{ceilings[row], weighings[row].total});
    }
  }

  EBBTIDE_INLINE void add_bias(int row, int first_position, int count) {
    const int group = layer_.heads_per_kv(), reach = layer_.bias_reach;
    const int head = task_.kv_head * group + (task_.first_query + row) % group;
    const float* bias = layer_.relative_bias + head * (2 * reach + 1) + reach;
    add_by_distance(scores_[row], count, bias, reach, first_position - positions_[row]);
  }

  EBBTIDE_INLINE void score(Extent extent) {
#ifdef EBBTIDE_MATRIX_UNIT
    if (UnitSpan::suits(cache_)) return on_unit(halves_, extent).score(queries_, scores_[0]);
#endif
    for_each_run(halves_, extent, kRunTiles,
                 [&]<int kRows>(const TileRun& run, int row, int token) {
                   score_keys<Products, kRows>(run, queries_[row], scores_[row] + token);
                 });
  }

  EBBTIDE_INLINE LatentSpan<Format> latents_in(Extent extent) const {
    return {cache_, extent.num_tokens, task_.num_queries};
  }

  // With their scales. `spare` has room for as many scores again.
  void score_latents(Extent extent, float* spare) {
    static_assert(kScoreStride <= kMaxPartialFloats);
    const LatentSpan<Format> span = latents_in(extent);
    const int num_tiles = extent.num_tiles();
    span.score(halves_, cache_.head_size, queries_[0], scores_[0]);
    span.score(halves_ + num_tiles, cache_.rope_size, queries_[0] + cache_.head_size, spare);
    for (int row = 0; row < task_.num_queries; ++row) {
      Format::join_scores(cache_, halves_, num_tiles * kTileTokens, scales_[row], rope_scales_[row],
                          spare + row * kScoreStride, scores_[row]);
    }
  }

  EBBTIDE_INLINE void sum(Extent extent, float* parts) {
    if (cache_.is_latent()) {
      const uint32_t* const* upcoming = halves_ + 2 * extent.num_tiles();
      return latents_in(extent).sum(halves_, upcoming, scores_[0], parts, part_stride_);
    }
    const uint32_t* const* values = halves_ + extent.num_tiles();
#ifdef EBBTIDE_MATRIX_UNIT
    if (UnitSpan::suits(cache_))
      return on_unit(values, extent).sum(scores_[0], parts, part_stride_);
#endif
    // A tile that spans the head keeps its sums in registers to the end.
    const int run_tiles = tile_spans(cache_.padded_head_size()) ? kSpanTiles : kRunTiles;
    for_each_run(values, extent, run_tiles, [&]<int kRows>(const TileRun& run, int row, int token) {
      const Input* weights = reinterpret_cast<const Input*>(scores_[row]) + token;
      sum_values<Products, kRows>(run, weights, token == 0, parts + row * part_stride_,
                                  part_stride_);
    });
  }

#ifdef EBBTIDE_MATRIX_UNIT
  EBBTIDE_INLINE UnitSpan on_unit(const uint32_t* const* halves, Extent extent) const {
    return {halves, lead_, extent.num_tokens, cache_.padded_head_size(), task_.num_queries};
  }
#endif

  // What this thread reads after `span`: the task's next span, or the next task's first.
  void list_upcoming(int span, const uint32_t** halves) const {
    const AttentionTask* task = &task_;
    if (span + 1 < task_.end_span) {
      ++span;
    } else if (next_) {
      task = next_;
      span = next_->first_span;
      for_each_query(layer_, *next_, [&](int, int token, int column) {
        const float* query = query_of(layer_, *next_, token, column);
        for (int at = 0; at < cache_.head_size; at += kStripWidth) prefetch(query + at);
      });
    }
    list_halves(cache_, *task, extent_of(layer_, *task, span), lead_, halves);
  }

  // Calls `work.operator()<rows>(run, first_row, first_token)` for each run and tile of rows.
  template <class Work>
  EBBTIDE_INLINE void for_each_run(const uint32_t* const* halves, Extent extent, int run_tiles,
                                   Work&& work) const {
    const size_t step = divide_up(kLineBytes, divide_up(task_.num_queries, kTileRows));
    const size_t share = cache_.half_tile() / kStripWidth * step;
    const int run_tokens = run_tiles * kTileTokens;
    for (int token = 0; token < extent.num_tokens; token += run_tokens, halves += run_tiles) {
      const int num_tokens = smaller(extent.num_tokens - token, run_tokens);
      TileRun run = {halves, halves + lead_, num_tokens, cache_.padded_head_size(), 0, step};
      // The scales follow a tile's values, and are needed once the keys are done.
      if (cache_.has_scales() && halves < halves_ + extent.num_tiles()) {
        for (int index = 0; index * kTileTokens < num_tokens; ++index) {
          prefetch(halves[index] + cache_.scales_start());
        }
      }
      for_each_tile(task_.num_queries, [&]<int kRows>(int row) {
        work.template operator()<kRows>(run, row, token);
        run.prefetch_start += share;
      });
    }
  }

  const AttentionLayer& layer_;
  const KvLayer cache_;
  const AttentionTask& task_;
  const AttentionTask* next_;
  const int lead_ = lead_halves(cache_);
  const int part_stride_ = round_up(cache_.padded_head_size(), kPanelWidth) + kStripWidth;

  const uint32_t* halves_[2 * kSpanTiles + kMostLeadHalves];
  int positions_[kMaxAttentionRows];
  float scales_[kMaxAttentionRows];  // of the queries
  float rope_scales_[kMaxAttentionRows];
  alignas(kLineBytes) Input queries_[kMaxAttentionRows][kQueryStride];
  alignas(kLineBytes) float scores_[kMaxAttentionRows][kScoreStride];  // and then the weights
  alignas(kLineBytes) float parts_[kMaxAttentionRows * kMaxPartialFloats];
  alignas(kLineBytes) float wholes_[kMaxAttentionRows * kMaxPartialFloats];
};

inline void attend(const AttentionLayer& layer, const AttentionTask& task,
                   const AttentionTask* next) {
  with_format(layer.cache, [&]<class Format>() { Attending<Format>(layer, task, next).run(); });
}

inline void merge_spans(const AttentionLayer& layer, const AttentionTask& task) {
  const int padded_size = layer.cache.padded_head_size();
  alignas(kLineBytes) float whole[kMaxPartialFloats];
  for_each_query(layer, task, [&](int index, int token, int column) {
    clear_partial(whole, padded_size);
    for (int span = 0; span < task.end_span - task.first_span; ++span) {
      const size_t part = size_t(span) * task.num_queries + index;
      merge_partial(task.partials + part * layer.partial_floats(), padded_size, whole);
    }
    if (!task.keeps_partial) return write_output(layer, task, whole, token, column);
    __builtin_memcpy(task.partials + index * layer.partial_floats(), whole,
                     padded_size * sizeof(float) + sizeof(Totals));
  });
}

}  // namespace ebbtide::EBBTIDE_ISA
