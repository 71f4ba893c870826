// Rotated weights of 4 or 5 bits on AVX-512 with VNNI.
//
// There, scaling each group's sums costs a quarter as much again as the sums. So each weight, its
// code times its group's scale, is rounded to a byte of its output's range, and the loop is the one
// for 8-bit weights. The rotation is what lets one range serve a whole row of weights, or of
// inputs.
#pragma once

#include "kernels/quantized/grouped_matmul.h"

namespace ebbtide::EBBTIDE_ISA {

// The weights are the first factor of `dot_bytes`, so here they carry the bias, not the inputs.
struct WidenedCodeProducts : ByteProducts {
  static constexpr bool kWeightsAreSigned = false;

  static EBBTIDE_INLINE void accumulate(const Input* quad, int /*step*/,
                                        const Ints (&weights)[kWeightsHeld], Ints* sums) {
    accumulate_codes(quad, weights, sums);
  }
};

// Takes a group's codes to bytes, which is most of the work for one row. It so takes the fewest
// instructions: the bytes are rounded down, and neighbours change places, as those of the inputs
// do.
template <int kBits>
class Widening {
 public:
  // What a byte counts in, as a multiple of the output's unit. The largest weight becomes 127.
  static constexpr float kUnits = 256.0f * (64 << kBits) / 127;
  // What rounding down takes from a byte, on average over all codes and scales.
  static constexpr float kMeanLoss = float((1 << kBits) - kBits - 1) / (2 << kBits);

  Widening() = default;
  EBBTIDE_INLINE explicit Widening(Ints multiple) {
    const Words reach = (Words)(((multiple << 7) - multiple + (1 << 14)) >> 15);  // of code 0
    const WideHalves both = (WideHalves)(reach << 16 | (reach & 0xffffu));
    step_ = both << (9 - kBits);  // with 8 bits of fraction
    start_ = (Bytes)((uint16_t(kInputBias) - both) * 0x0101);
  }

  EBBTIDE_INLINE Ints bytes(Words codes) const {
    constexpr uint32_t kLowBytes = 0x00ff00ffu;
    const Words first = (Words)((WideHalves)(codes & kLowBytes) * step_);
    const Words second = (Words)high_products((WideHalves)(codes & ~kLowBytes), step_);
    return (Ints)((Bytes)(first ^ ((first ^ second) & kLowBytes)) + start_);
  }

 private:
  typedef uint8_t Bytes __attribute__((vector_size(sizeof(Words))));

  WideHalves step_;
  Bytes start_;
};

constexpr int kGroupQuads = 8;
constexpr int kWidenedBlocks = 8;  // of a slab, whose bytes then stay in L1
constexpr int kWidenedStride = (kWidenedBlocks * kBlockQuads + 1) * kStripWidth;
static_assert(kWeightsHeld == kPanelStrips && kLanes == kStripWidth);

// Calls `use(line, its bytes in each strip)` for the lines of a slab, and fetches the slab at
// `next` unless that is null.
template <int kBits, class Use>
EBBTIDE_INLINE void widen_lines(PackedGroup<kBits> group, int num_groups, const uint32_t* next,
                                const Use& use) {
  constexpr int kFetchedLines = PackedGroup<kBits>::kFormat.group_lines() + 1;
  for (int index = 0; index < num_groups; ++index, group.next()) {
    Widening<kBits> widenings[kPanelStrips];
    unrolled<kPanelStrips>(EBBTIDE_EACH(strip) {
      widenings[strip] = Widening<kBits>(group.multiple(strip * kStripWidth, group.index));
    });
    if (next) {
      Lookahead ahead = {next + index * group.block_words / 2, kStripWidth};
      unrolled<kFetchedLines>(EBBTIDE_EACH(/*line*/) { ahead.step(group.strip_stride); });
    }
    unrolled<kGroupQuads>(EBBTIDE_EACH(quad) {
      asm volatile("" ::: "memory");  // loads the words again, since keeping them would spill
      Ints bytes[kPanelStrips];
      unrolled<kPanelStrips>(EBBTIDE_EACH(strip) {
        bytes[strip] = widenings[strip].bytes(group.codes(strip * kStripWidth, quad));
      });
      use(index * kGroupQuads + quad, bytes);
    });
  }
}

#define EBBTIDE_EACH_LINE(line, bytes) \
  [&](int line, const Ints(&bytes)[kPanelStrips]) __attribute__((always_inline))

template <int kBits>
__attribute__((noinline)) void widen_slab(const PackedGroup<kBits> first, int num_groups,
                                          const uint32_t* next, uint32_t* widened) {
  widen_lines(
      first, num_groups, next, EBBTIDE_EACH_LINE(line, bytes) {
        unrolled<kPanelStrips>(EBBTIDE_EACH(strip) {
          store(widened + strip * kWidenedStride + line * kStripWidth, bytes[strip]);
        });
      });
}

// So many rows multiply the bytes as they are made. The sums of more would not stay in registers.
constexpr int kMostUnstoredRows = 4;

template <int kRows, int kBits>
__attribute__((noinline)) void multiply_unstored(const PackedGroup<kBits> first, int num_groups,
                                                 const Slab& slab, Rows inputs, int32_t* sums) {
  Tile<kRows, WidenedCodeProducts> tile;
  slab.is_first ? tile.clear() : tile.read(sums, kPanelWidth);
  widen_lines(
      first, num_groups, slab.next, EBBTIDE_EACH_LINE(line, bytes) {
        unrolled<kRows>(EBBTIDE_EACH(row) {
          accumulate_codes(inputs.row<int8_t>(row) + 4 * line, bytes, tile.sums[row]);
        });
      });
  tile.write(sums, kPanelWidth);
}

// Calls `finish(row, its sums over those blocks)` for each row.
template <int kBits, class Finish>
void multiply_widened_blocks(const MatmulTask& task, int first_block, int end_block,
                             const Finish& finish) {
  alignas(kLineBytes) int32_t sums[kMaxMatmulRows][kPanelWidth];
  alignas(kLineBytes) uint32_t widened[kPanelStrips * kWidenedStride];
  const size_t strip_stride = task.weight.strip_stride();
  const int block_words = task.weight.format.block_lines() * kStripWidth;
  const int num_blocks = task.weight.num_blocks();
  const int num_tiles = divide_up(task.num_rows, kTileRows);
  const int most_blocks = num_tiles > 1 ? kWidenedBlocks : kSlabBlocks;
  end_block = smaller(end_block, num_blocks);
  const int num_slabs = divide_up(end_block - first_block, most_blocks);
  const int slab_blocks = divide_up(end_block - first_block, num_slabs);

  for (int first = first_block; first < end_block; first += slab_blocks) {
    const uint32_t* stored = task.weight.panel(task.panel) + kStripWidth + first * block_words;
    const PackedGroup<kBits> packed = {{}, stored, strip_stride, block_words, 0};
    const int count = smaller(slab_blocks, end_block - first);
    const int num_groups = count * kBlockQuads / kGroupQuads;
    const bool ends_panel = first + count == num_blocks;
    const Slab slab = {
        .weights = widened,
        .strip_stride = kWidenedStride,
        .stored_stride = strip_stride,
        .num_lines = count * kBlockQuads,
        .num_tiles = num_tiles,
        .is_first = first == first_block,
        .is_last = first + count == end_block,
        .ends_panel = ends_panel,
        .next = ends_panel ? task.next_panel + kStripWidth : stored + count * block_words,
    };
    const Rows inputs = {task.input.data + first * kBlockInputs, task.input.stride};
    if (task.num_rows <= kMostUnstoredRows) {
      with_row_count<kMostUnstoredRows>(task.num_rows, [&]<int kRows>() {
        multiply_unstored<kRows>(packed, num_groups, slab, inputs, sums[0]);
      });
      for (int row = 0; slab.is_last && row < task.num_rows; ++row) finish(row, sums[row]);
      continue;
    }
    // Beside a few tiles the widening takes long, and memory should not stand idle meanwhile.
    widen_slab(packed, num_groups, num_tiles < kManyTiles ? slab.next : nullptr, widened);
    multiply_tiles<WidenedCodeProducts>(task, slab, inputs, sums, finish);
  }
}

template <int kBits>
void matmul_widened_codes(const MatmulTask& task) {
  const HeaderLine<float> units(task, 0);
  const auto finish = [&](int row, const int32_t* sums) {
    const InputGroup input = whole_row_group(task, row);
    const float scale = input.scale * Widening<kBits>::kUnits;
    const float loss = input.sum * Widening<kBits>::kMeanLoss;
    alignas(kLineBytes) float values[kPanelWidth];
    for (int at = 0; at < kPanelWidth; at += kLanes) {
      const Words sum = load<Words>(sums + at) + uint32_t(input.start);
      store(values + at, (to_floats((Ints)sum) + loss) * load<Floats>(units.values + at) * scale);
    }
    finish_row(task, row, values);
  };
  prefetch_next_header(task);
  sum_segments<int32_t>(task, finish, [&](int first, int end, const auto& take) {
    multiply_widened_blocks<kBits>(task, first * kSlabBlocks, end * kSlabBlocks, take);
  });
}

}  // namespace ebbtide::EBBTIDE_ISA
