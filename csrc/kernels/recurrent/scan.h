// The recurrence of Gated DeltaNet and Mamba2, token by token in prefill and in decode alike.
//
// A matrix's columns are independent. So a strip of 16 of them, 8 KiB for keys of 128, goes through
// many rows while it stays in L1, and memory sees one read and one write of the state a step.
#pragma once

#include "kernels/matmul/tile.h"
#include "kernels/recurrent/recurrent_layer.h"

namespace ebbtide::EBBTIDE_ISA {

// One value for each column of a strip.
struct Columns {
  Floats vectors[kVectorsPerStrip];
};

// A vector times a strip. The strip's lines take turns among a few sums, so that each instruction
// set has four vectors of them to hide an FMA's latency. Every caller adds in this one order.
struct StripProduct {
  static constexpr int kTurns = 4 / kVectorsPerStrip;

  Floats sums[kTurns][kVectorsPerStrip] = {};

  EBBTIDE_INLINE void add(int turn, int vector, Floats factor, Floats line) {
    sums[turn][vector] = multiply_add(factor, line, sums[turn][vector]);
  }

  EBBTIDE_INLINE Columns total() const {
    Columns result;
    unrolled<kVectorsPerStrip>(EBBTIDE_EACH(vector) {
      result.vectors[vector] = sums[0][vector];
      unrolled<kTurns - 1>(
          EBBTIDE_EACH(turn) { result.vectors[vector] += sums[turn + 1][vector]; });
    });
    return result;
  }
};

// Calls `work(line, turn)` for each line of a strip.
template <class Work>
EBBTIDE_INLINE void for_each_line(int num_lines, Work&& work) {
  constexpr int kUnrolled = 4;
  for (size_t first = 0; first < size_t(num_lines); first += kUnrolled) {
    unrolled<kUnrolled>(EBBTIDE_EACH(index) { work(first + index, index % StripProduct::kTurns); });
  }
}

// key @ strip.
EBBTIDE_INLINE Columns recall(const float* strip, int num_lines, const float* key) {
  StripProduct product;
  for_each_line(num_lines, [&](size_t line, int turn) __attribute__((always_inline)) {
    unrolled<kVectorsPerStrip>(EBBTIDE_EACH(vector) {
      const Floats values = load<Floats>(strip + line * kStripWidth + vector * kLanes);
      product.add(turn, vector, splat(key[line]), values);
    });
  });
  return product.total();
}

// One token's pass over a strip.
struct Pass {
  const float* from;
  float* to;
  int num_lines;
  float decay;
  const float* key;
  Columns update;
  const float* query = nullptr;
  const float* next_key = nullptr;
  const float* next_strip = nullptr;

  // Reads the new strip with the query if kAnswers. If kRecalls it also does so with the next
  // token's key, which saves that token a pass, and if not it fetches the next strip meanwhile.
  template <bool kAnswers, bool kRecalls>
  EBBTIDE_INLINE void run(Columns* answer = nullptr, Columns* recalled = nullptr) const {
    StripProduct by_query, by_next_key;
    for_each_line(num_lines, [&](size_t line, int turn) __attribute__((always_inline)) {
      if constexpr (!kRecalls) prefetch(next_strip + line * kStripWidth);
      // Read before the stores, which the compiler must assume to change them.
      const Floats of_key = splat(key[line]);
      const Floats of_query = splat(kAnswers ? query[line] : 0);
      const Floats of_next_key = splat(kRecalls ? next_key[line] : 0);
      unrolled<kVectorsPerStrip>(EBBTIDE_EACH(vector) {
        const size_t at = line * kStripWidth + vector * kLanes;
        // The decay's product stays inside the FMA, where it cannot become a denormal.
        const Floats values =
            multiply_add(load<Floats>(from + at), splat(decay), update.vectors[vector] * of_key);
        store(to + at, values);
        if constexpr (kAnswers) by_query.add(turn, vector, of_query, values);
        if constexpr (kRecalls) by_next_key.add(turn, vector, of_next_key, values);
      });
    });
    if constexpr (kAnswers) *answer = by_query.total();
    if constexpr (kRecalls) *recalled = by_next_key.total();
  }
};

// The rows before `first_row` have been done, and none of them is a draft.
template <bool kIsDelta>
void scan_strip(const RecurrentLayer layer, const Rows mixed, const StateChunk chunk, int strip,
                int first_row, int end_row) {
  // Rows lie far apart, where the hardware does not foresee them.
  constexpr int kRowsAhead = 2;
  alignas(kLineBytes) float with_drafts[kMaxHeadSize * kStripWidth];
  const int num_lines = layer.padded_key_size();
  const size_t num_bytes = layer.strip_floats() * sizeof(float);
  const size_t start = layer.strip_start(strip);
  const int head = strip / layer.head_strips();
  const int query_at = head / (layer.num_heads / layer.num_key_heads) * num_lines;
  const int key_at = layer.keys_start() + query_at;
  const int values_at = layer.values_start() + strip * kStripWidth;
  const int decay_at = layer.decays_start() + head;
  const int strength_at = layer.strengths_start() + head;

  float* const kept = chunk.target + start;
  if (first_row == 0 && !chunk.source) __builtin_memset(kept, 0, num_bytes);
  const float* state = first_row == 0 && chunk.source ? chunk.source + start : kept;
  const float* const next_strip = state + layer.strip_floats();

  for (int draft = 0; first_row == 0 && draft < chunk.num_replayed; ++draft) {
    const auto logged = [&](int column) { return chunk.source + layer.logged(draft, column); };
    Pass pass = {state,          kept,
                 num_lines,      *logged(decay_at),
                 logged(key_at), load<Columns>(logged(values_at))};
    pass.next_strip = next_strip;
    pass.run<false, false>();
    state = kept;
  }
  if (chunk.num_kept() == 0 && state != kept) __builtin_memcpy(kept, state, num_bytes);

  Columns recalled = {};
  if constexpr (kIsDelta) recalled = recall(state, num_lines, mixed.row<float>(first_row) + key_at);
  int checkpoint = 0;
  for (int row = first_row; row < end_row; ++row) {
    if (row + kRowsAhead < end_row) {
      const float* later = mixed.row<float>(row + kRowsAhead);
      for (int line = 0; line < num_lines; line += kStripWidth) {
        prefetch(later + query_at + line);
        prefetch(later + key_at + line);
      }
      prefetch(later + values_at);
      prefetch(later + decay_at);
      prefetch(later + strength_at);
    }
    float* const own = mixed.row<float>(row);
    const Columns values = load<Columns>(own + values_at);
    const int draft = row - chunk.num_kept();
    Pass pass = {state, draft < 0 ? kept : with_drafts, num_lines, own[decay_at], own + key_at, {}};
    unrolled<kVectorsPerStrip>(EBBTIDE_EACH(vector) {
      Floats wanted = values.vectors[vector];
      if constexpr (kIsDelta) wanted -= recalled.vectors[vector] * pass.decay;
      pass.update.vectors[vector] = wanted * own[strength_at];
    });
    pass.query = own + query_at;
    Columns answer;
    if (kIsDelta && row + 1 < end_row) {
      pass.next_key = mixed.row<float>(row + 1) + key_at;
      pass.run<true, true>(&answer, &recalled);
    } else {
      pass.next_strip = next_strip;
      pass.run<true, false>(&answer);
    }
    state = pass.to;
    unrolled<kVectorsPerStrip>(EBBTIDE_EACH(vector) {
      Floats result = answer.vectors[vector];
      if constexpr (!kIsDelta) result += values.vectors[vector] * layer.skip[head];
      store(own + values_at + vector * kLanes, result);
    });
    if (draft >= 0) store(chunk.target + layer.logged(draft, values_at), pass.update);
    for (; checkpoint < chunk.num_checkpoints && chunk.checkpoints[checkpoint].row <= row;
         ++checkpoint) {
      const StateCheckpoint& wanted = chunk.checkpoints[checkpoint];
      if (wanted.row == row) __builtin_memcpy(wanted.block + start, kept, num_bytes);
    }
  }
}

inline void scan(const RecurrentLayer& layer, const RecurrentRows& rows, const StateChunk& chunk,
                 int first_strip, int end_strip) {
  const auto scan_one =
      layer.kind == Recurrence::kGatedDelta ? scan_strip<true> : scan_strip<false>;
  for (int first = 0, end = 0; first < chunk.num_rows; first = end) {
    end = first + kScanRows < chunk.num_kept() ? first + kScanRows : chunk.num_rows;
    for (int strip = first_strip; strip < end_strip; ++strip) {
      scan_one(layer, rows.mixed.from(chunk.first_row), chunk, strip, first, end);
    }
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
