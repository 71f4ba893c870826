// Products of 16-bit integers, and what they share with those of bounded bytes.
#pragma once

#include "kernels/encoder/bounded.h"
#include "kernels/matmul/epilogue.h"
#include "kernels/matmul/segments.h"
#include "kernels/matmul/slab.h"
#include "kernels/quantized/rotation.h"

namespace ebbtide::EBBTIDE_ISA {

// Rounds a strip of values, times the factor.
EBBTIDE_INLINE void store_halves(int16_t* to, const float* values, float factor) {
  for (int at = 0; at < kStripWidth; ++at) {
    to[at] = int16_t(nearest(__builtin_fmaf(values[at], factor, 0)));
  }
}

// A row's scale comes after its blocks.
EBBTIDE_INLINE size_t scale_offset(const PackedMatrix& weight) {
  return weight.num_blocks() * weight.format.input_block_bytes();
}

inline void quantize_halves(const float* input, const PackedMatrix& weight, char* output) {
  const int width = round_up(weight.num_inputs, kStripWidth);
  const int whole = width / kBlockInputs * kBlockInputs;
  Floats squares[4] = {};
  for (int at = 0; at < whole; at += 4 * kLanes) {
    unrolled<4>(EBBTIDE_EACH(chain) {
      const Floats values = load<Floats>(input + at + chain * kLanes);
      squares[chain] = multiply_add(values, values, squares[chain]);
    });
  }
  Floats total = (squares[0] + squares[1]) + (squares[2] + squares[3]);
  for (int at = whole; at < width; at += kLanes) {
    total = multiply_add(load<Floats>(input + at), load<Floats>(input + at), total);
  }
  const float length = __builtin_sqrtf(sum_of_lanes(total));
  const float limit = length_before_rounding(kHalfInputsLength, width);
  // Below this length, squares may have been lost as too small.
  const float factor = length > 1e-15f ? limit / length : 0;
  int16_t* halves = reinterpret_cast<int16_t*>(output);
  for (int at = 0; at < width; at += kStripWidth) store_halves(halves + at, input + at, factor);
  // The rest of the last block may hold anything, since its weights are zero.
  store(output + scale_offset(weight), length / limit);
}

// The task's epilogue for a row of integer sums. With so few inputs as an encoder has, it takes a
// good part of the time, and so the usual kinds have loops of their own.
class BoundedFinish {
 public:
  EBBTIDE_INLINE explicit BoundedFinish(const MatmulTask& task)
      : task_(task), scales_(task, 0), scale_offset_(scale_offset(task.weight)) {
    const float* bias = task.weight.bias;
    for (int at = 0; at < kPanelWidth; at += kLanes) {
      store(bias_ + at, bias ? load<Floats>(bias + task.panel * kPanelWidth + at) : Floats{});
    }
  }

  EBBTIDE_INLINE void operator()(int row, const int32_t* sums) const {
    const float input_scale = load<float>(task_.input.row<char>(row) + scale_offset_);
    const auto product_at = [&](int at) __attribute__((always_inline)) {
      return to_floats(load<Ints>(sums + at)) * load<Floats>(scales_.values + at);
    };
    const auto write = [&](const auto& result_of) __attribute__((always_inline)) {
      float* output = task_.output.row<float>(row) + task_.panel * kPanelWidth;
      unrolled<kPanelWidth / kLanes>(EBBTIDE_EACH(vector) {
        const int at = vector * kLanes;
        const Floats sum =
            multiply_add(product_at(at), splat(input_scale), load<Floats>(bias_ + at));
        store(output + at, result_of(sum, output + at));
      });
    };
    if (task_.epilogue == Epilogue::kActivated && task_.nonlinearity == Nonlinearity::kGelu) {
      return write([](Floats sum, const float*) { return gelu(sum); });
    }
    if (task_.epilogue == Epilogue::kStore && task_.scale == 1) {
      return write([](Floats sum, const float*) { return sum; });
    }
    if (task_.epilogue == Epilogue::kAdd && task_.scale == 1) {
      return write([](Floats sum, const float* before) { return sum + load<Floats>(before); });
    }
    alignas(kLineBytes) float values[kPanelWidth];
    for (int at = 0; at < kPanelWidth; at += kLanes)
      store(values + at, product_at(at) * input_scale);
    finish_sums(task_, row, values);
  }

 private:
  const MatmulTask& task_;
  const HeaderLine<float> scales_;
  const size_t scale_offset_;
  alignas(kLineBytes) float bias_[kPanelWidth];
};

// A tile passes over its panel several times, for two vectors of outputs each.
constexpr int kPassWidth = 2 * kLanes;
constexpr int kTurnLines = 16;  // of a turn of its loop
// If a single tile is to prefetch the next panel, each turn fetches so many lines of each strip.
constexpr int kTurnFetches = kTurnLines * kPassWidth / kPanelWidth;

// The same lines of each of a panel's strips.
struct BoundedTile {
  const uint32_t* weights;
  size_t strip_stride;
  int num_turns;
  int num_fetches;  // in a turn
  Lookahead ahead;

  EBBTIDE_INLINE void prefetch_share() {
#pragma GCC unroll 1
    for (int fetch = 0; fetch < num_fetches; ++fetch) ahead.step(strip_stride);
  }
};

// The sums are exact, so a tile takes all of its task's lines at once. `Format` gives the inputs of
// a turn and their bytes, and multiplies a tile.
template <class Format>
void matmul_bounded(const MatmulTask& task) {
  const PackedMatrix& weight = task.weight;
  const int segment_turns = weight.segment_inputs() / Format::kTurnInputs;
  const int all_turns = divide_up(weight.num_inputs, Format::kTurnInputs);
  prefetch_next_header(task);
  sum_segments<int32_t>(task, BoundedFinish(task), [&](int first, int end, const auto& take) {
    const int first_turn = first * segment_turns;
    const size_t skipped = (weight.format.header_lines() + first_turn * kTurnLines) * kStripWidth;
    const Rows inputs = {task.input.data + first_turn * Format::kTurnBytes, task.input.stride};
    const int num_turns = smaller(end * segment_turns, all_turns) - first_turn;
    const int num_tiles = divide_up(task.num_rows, kTileRows);
    const int num_fetches = divide_up(kTurnFetches, num_tiles);
    const size_t pace = divide_up(kTurnFetches * kStripWidth, num_fetches * num_tiles);
    BoundedTile tile = {weight.panel(task.panel) + skipped,
                        weight.strip_stride(),
                        num_turns,
                        num_fetches,
                        {task.next_panel + skipped, pace}};
    for_each_row_range(task.num_rows, [&](int first_row, int count) {
      alignas(kLineBytes) int32_t sums[kTileRows][kPanelWidth];
      prefetch_outputs(task, first_row, count);
      with_row_count(count, [&]<int kRows>() {
        Format::template multiply<kRows>(tile, inputs.from(first_row), sums);
      });
      for (int row = 0; row < count; ++row) take(first_row + row, sums[row]);
    });
  });
}

struct HalfFormat {
  static constexpr int kTurnInputs = 2 * kTurnLines;
  static constexpr size_t kTurnBytes = kTurnInputs * sizeof(int16_t);

  template <int kRows>
  __attribute__((noinline)) static void multiply(BoundedTile& shared, Rows inputs,
                                                 int32_t (*sums)[kPanelWidth]) {
    BoundedTile tile = shared;
    for (int column = 0; column < kPanelWidth; column += kPassWidth) {
      const uint32_t* lines = tile.weights + column / kStripWidth * tile.strip_stride;
      const int16_t* pairs[kRows];
      unrolled<kRows>(EBBTIDE_EACH(row) { pairs[row] = inputs.row<int16_t>(row); });
      Ints held[kRows][2] = {};
      for (int turn = 0; turn < tile.num_turns; ++turn) {
        tile.prefetch_share();
        unrolled<kTurnLines>(EBBTIDE_EACH(line) {
          const uint32_t* words = lines + line * kStripWidth;
          const size_t second = kLanes < kStripWidth ? kLanes : tile.strip_stride;
          const Ints weights[] = {load<Ints>(words), load<Ints>(words + second)};
          unrolled<kRows>(
              EBBTIDE_EACH(row) { accumulate_halves(pairs[row] + 2 * line, weights, held[row]); });
        });
        advance(lines, kTurnLines * kStripWidth);
        unrolled<kRows>(EBBTIDE_EACH(row) { advance(pairs[row], kTurnInputs); });
      }
      unrolled<2 * kRows>(EBBTIDE_EACH(at) {
        store(sums[at / 2] + column + at % 2 * kLanes, held[at / 2][at % 2]);
      });
    }
    shared.ahead = tile.ahead;
  }
};

}  // namespace ebbtide::EBBTIDE_ISA
