// Rows of quantised inputs times one panel of weights of 2 to 6 bits, with the epilogue.
//
// The first tile of rows unpacks the codes in its registers. If it is full, it also stores the
// bytes, and that slab stays in L1 while the other tiles pass over it. The arithmetic is the same.
#pragma once

#include "kernels/quantized/code_groups.h"
#include "kernels/quantized/integer_matmul.h"

namespace ebbtide::EBBTIDE_ISA {

// The registers hold one group's integer sums. With AVX-512 they hold the totals too, in tiles of
// half the size, which on Zen 5 is 13% faster than leaving those in memory.
constexpr bool kHoldsTotals = kLanes == 16;
// A sum is shifted in place of a multiplication by a power of two. That gives the same bits, and on
// Zen 5 it is 7% faster, since shifts have ports of their own.
constexpr bool kShiftsSums = kHoldsTotals && !kHasNarrowSums;

struct GroupSlab {
  int num_groups;
  bool has_offsets;
  size_t strip_stride;  // of the stored weights
  bool has_shifts = false;
};

// Leaves each scale's exponent beside it, and returns whether they are all powers of two.
inline bool find_shifts(UnpackedGroup<32> group, int num_groups) {
  Words flaws = {};
  for (int left = num_groups; left > 0; --left, group.next()) {
    for (int column = 0; column < kPanelWidth; column += kLanes) {
      const Words above_one = (Words)group.scale(column) - (Words)splat(1);
      flaws |= above_one & 0x807fffffu;  // a fraction, or a scale of zero
      store(group.line(column, 1), above_one >> 23);
    }
  }
  return sum_of_lanes(to_floats(flaws != 0)) == 0;
}

// A reader that stores what it reads. Beside the multiplications that costs next to nothing, where
// a pass of its own takes a tenth of the time of 16 rows.
template <class Packed>
struct UnpackingGroup : Packed {
  EBBTIDE_INLINE Words codes(int column, int quad) const {
    return kept(Packed::codes(column, quad), column, 2 + quad);
  }
  EBBTIDE_INLINE Ints scale(int column) const { return kept(Packed::scale(column), column, 0); }
  EBBTIDE_INLINE Floats offset(int column) const { return kept(Packed::offset(column), column, 1); }

  EBBTIDE_INLINE void next() {
    Packed::next();
    copy.next();
  }
  EBBTIDE_INLINE void skip_columns(int count) {
    Packed::skip_columns(count);
    copy.skip_columns(count);
  }

  template <class Vector>
  EBBTIDE_INLINE Vector kept(Vector values, int column, int line) const {
    store(copy.line(column, line), values);
    return values;
  }

  UnpackedGroup<Packed::kSize, Packed::kHasFloatScales> copy;
};

// Adds one group's products to a tile of totals, whose rows are `stride` apart.
template <int kRows, int kVectors, class Group>
EBBTIDE_INLINE void add_group(const Group& group, const GroupSlab& slab,
                              const InputGroup* const (&inputs)[kRows], float* totals, int stride) {
  Ints sums[kRows][kVectors];
  unrolled<kRows>(EBBTIDE_EACH(row) {
    unrolled<kVectors>(EBBTIDE_EACH(at) { sums[row][at] = Ints{} + inputs[row]->start; });
  });
  unrolled<Group::kSize / 4>(EBBTIDE_EACH(quad) {
    // Makes the compiler load a word again for each piece of it. Keeping it would spill sums.
    asm volatile("" ::: "memory");
    Ints codes[kVectors];
    unrolled<kVectors>(EBBTIDE_EACH(at) { codes[at] = (Ints)group.codes(at * kLanes, quad); });
    unrolled<kRows>(EBBTIDE_EACH(row) {
      const int8_t* bytes = reinterpret_cast<const int8_t*>(inputs[row] + 1);
      accumulate_codes(bytes + 4 * quad, codes, sums[row]);
    });
  });
  // Row by row, so that a total is stored once and a row's factors are broadcast once. On Zen 3
  // that is 7% faster than a pass for the scales and one for the offsets.
  const auto add = [&]<bool kWithOffsets, bool kByShifts>() __attribute__((always_inline)) {
    Ints scales[kVectors];
    Floats offsets[kVectors] = {};
    unrolled<kVectors>(EBBTIDE_EACH(at) {
      if constexpr (kByShifts) {
        scales[at] = group.shift(at * kLanes);
      } else {
        scales[at] = group.scale(at * kLanes);
      }
      if constexpr (kWithOffsets) offsets[at] = group.offset(at * kLanes);
    });
    unrolled<kRows>(EBBTIDE_EACH(row) {
      const Floats scale = splat(inputs[row]->scale), sum = splat(inputs[row]->sum);
      unrolled<kVectors>(EBBTIDE_EACH(at) {
        float* place = totals + row * stride + at * kLanes;
        Floats total = load<Floats>(place);
        if constexpr (kByShifts) {
          total = multiply_add(to_floats(sums[row][at] << scales[at]), scale, total);
        } else {
          total = add_group_sum<Group::kSize, Group::kHasFloatScales>(sums[row][at], scales[at],
                                                                      scale, total);
        }
        store(place, kWithOffsets ? multiply_add(offsets[at], sum, total) : total);
      });
    });
  };
  if constexpr (Group::kMayHaveOffsets) {
    if (Group::kHasOffsets || slab.has_offsets) return add.template operator()<true, false>();
  }
  if constexpr (kShiftsSums && std::is_same_v<Group, UnpackedGroup<32>>) {
    if (slab.has_shifts) return add.template operator()<false, true>();
  }
  add.template operator()<false, false>();
}

// Adds the slab's sums to the totals. `ahead.pace` is what to fetch of each strip during one group
// of the whole panel.
template <int kRows, class Group>
__attribute__((noinline)) void multiply_groups(const Group first, const GroupSlab slab, Rows input,
                                               float* totals, const Lookahead ahead) {
  constexpr int kGroupHeaders = 1 + Group::kSize / sizeof(InputGroup);  // a group's size in those
  constexpr int kVectors = kHoldsTotals && 2 * kRows > kTileRows ? kWeightsHeld / 2 : kWeightsHeld;
  constexpr int kWidth = kVectors * kLanes;
  // Each pass fetches a part of all four strips. With one row on Zen 3, they come in at 24 GB/s a
  // core, and one strip at a time at 19.
  const size_t pace = divide_up(ahead.pace, kPanelWidth / kWidth);
  const uint32_t* next = ahead.next;
  const uint32_t* due = next;
  for (int column = 0; column < kPanelWidth; column += kWidth) {
    Group group = first;
    group.skip_columns(column);
    const InputGroup* inputs[kRows];
    for (int row = 0; row < kRows; ++row) inputs[row] = input.row<InputGroup>(row);
    const auto add_groups = [&](float* to, int stride) __attribute__((always_inline)) {
      for (int left = slab.num_groups; left > 0; --left, group.next()) {
        for (due += pace; next < due; next += kStripWidth) {
          unrolled<kPanelStrips>(
              EBBTIDE_EACH(strip) { prefetch(next + strip * slab.strip_stride); });
        }
        add_group<kRows, kVectors>(group, slab, inputs, to, stride);
        for (int row = 0; row < kRows; ++row) advance(inputs[row], kGroupHeaders);
      }
    };
    alignas(kLineBytes) Floats sums[kRows][kVectors];
    unrolled<kRows * kVectors>(EBBTIDE_EACH(at) { sums[at / kVectors][at % kVectors] = Floats{}; });
    float* to = reinterpret_cast<float*>(sums);
    if constexpr (!kHoldsTotals) advance(to, 0);  // keeps them in memory
    add_groups(to, kWidth);
    unrolled<kRows * kVectors>(EBBTIDE_EACH(at) {
      float* total = totals + at / kVectors * kPanelWidth + column + at % kVectors * kLanes;
      store(total, load<Floats>(total) + sums[at / kVectors][at % kVectors]);
    });
  }
}

// One pass over a slab. It moves `ahead` past what it has fetched.
template <class Packed>
EBBTIDE_INLINE void multiply_group_slab(const Packed& packed, GroupSlab slab, Rows inputs,
                                        int num_rows, float (*totals)[kPanelWidth],
                                        Lookahead& ahead) {
  const size_t tile_words = slab.num_groups * ahead.pace;
  if (num_rows < kTileRows) {
    with_row_count<kTileRows - 1>(num_rows, [&]<int kRows>() {
      multiply_groups<kRows>(packed, slab, inputs, totals[0], ahead);
    });
    ahead.next += tile_words;
    return;
  }
  using Unpacked = decltype(UnpackingGroup<Packed>::copy);
  alignas(kLineBytes) uint32_t bytes[kPanelStrips * Unpacked::kStripStride];
  const Unpacked unpacked = {{}, bytes};
  multiply_groups<kTileRows>(UnpackingGroup<Packed>{packed, unpacked}, slab, inputs, totals[0],
                             ahead);
  ahead.next += tile_words;
  if constexpr (kShiftsSums && std::is_same_v<Packed, TableGroup<32>>) {
    slab.has_shifts = num_rows > kTileRows && find_shifts(unpacked, slab.num_groups);
  }
  for_each_tile(num_rows - kTileRows, [&]<int kRows>(int later) {
    const int row = kTileRows + later;
    multiply_groups<kRows>(unpacked, slab, inputs.from(row), totals[row], ahead);
    ahead.next += tile_words;
  });
}

inline void scale_totals(float (*totals)[kPanelWidth], int num_rows, float factor) {
  for (int row = 0; row < num_rows; ++row) {
    for (float& total : totals[row]) total *= factor;
  }
}

// A slab is a segment. Its sums are added to the totals, or else left among the partials.
template <class Packed>
void multiply_grouped_panel(const MatmulTask& task, float (*totals)[kPanelWidth]) {
  const WeightFormat& format = task.weight.format;
  const size_t strip_stride = task.weight.strip_stride();
  const int num_blocks = task.weight.num_blocks();
  const int num_tiles = divide_up(task.num_rows, kTileRows);
  const int slab_groups = kSlabBlocks * Packed::kFormat.block_groups();
  const int slab_words = format.lines_of(kSlabBlocks) * kStripWidth;
  const size_t pace = divide_up(slab_words, slab_groups * num_tiles * Packed::kDigits);
  const uint32_t* blocks = task.weight.panel(task.panel) + kStripWidth;

  for (int segment = task.first_segment; segment < task.end_segment; ++segment) {
    if (task.partials) {
      totals = reinterpret_cast<float (*)[kPanelWidth]>(partial_of<float>(task, segment, 0));
      __builtin_memset(totals, 0, task.num_rows * sizeof totals[0]);
    }
    const int first = segment * kSlabBlocks;
    const int num_groups =
        smaller(kSlabBlocks, num_blocks - first) * Packed::kFormat.block_groups();
    const GroupSlab slab = {num_groups, format.has_offsets, strip_stride};
    const uint32_t* stored = blocks + segment * slab_words;
    const Rows inputs = {task.input.data + first * format.input_block_bytes(), task.input.stride};
    const int wanted = first + kSlabBlocks;
    const uint32_t* next = wanted < num_blocks ? blocks : task.next_panel + kStripWidth;
    Lookahead ahead = {next + format.lines_of(wanted % num_blocks) * kStripWidth, pace};
    if constexpr (Packed::kDigits == 1) {
      const Packed packed = Packed::first_of(stored, task.weight);
      multiply_group_slab(packed, slab, inputs, task.num_rows, totals, ahead);
    } else {
      alignas(kLineBytes) float sums[kMaxMatmulRows][kPanelWidth];
      __builtin_memset(sums, 0, task.num_rows * sizeof sums[0]);
      for (int digit = 0; digit < Packed::kDigits; ++digit) {
        if (digit > 0) scale_totals(sums, task.num_rows, 16);  // the high digits come first
        const Packed packed = Packed::first_of(stored, task.weight, digit);
        multiply_group_slab(packed, slab, inputs, task.num_rows, sums, ahead);
      }
      for (int row = 0; row < task.num_rows; ++row) add_segment(sums[row], false, totals[row]);
    }
  }
}

inline void matmul_groups(const MatmulTask& task) {
  alignas(kLineBytes) float totals[kMaxMatmulRows][kPanelWidth];
  __builtin_memset(totals, 0, task.num_rows * sizeof totals[0]);
  prefetch_next_header(task);
  const WeightFormat& format = task.weight.format;
  if (task.merges) {
    for (int row = 0; row < task.num_rows; ++row) merge_segments(task, row, totals[row]);
  } else if (format.bits == 2) {
    multiply_grouped_panel<NarrowGroup<2>>(task, totals);
  } else if (format.bits == 3) {
    multiply_grouped_panel<NarrowGroup<3>>(task, totals);
  } else if (format.table_is_wide) {
    multiply_grouped_panel<WideTableGroup>(task, totals);
  } else if (format.has_table && format.group_size == 16) {
    multiply_grouped_panel<TableGroup<16>>(task, totals);
  } else if (format.has_table) {
    multiply_grouped_panel<TableGroup<32>>(task, totals);
  } else if (format.bits == 4) {
    multiply_grouped_panel<PackedGroup<4>>(task, totals);
  } else if (format.bits == 5) {
    multiply_grouped_panel<PackedGroup<5>>(task, totals);
  } else {
    multiply_grouped_panel<PackedGroup<6>>(task, totals);
  }
  if (task.partials && !task.merges) return;
  const HeaderLine<float> units(task, 0);
  for (int row = 0; row < task.num_rows; ++row) {
    for (int at = 0; at < kPanelWidth; ++at) totals[row][at] *= units.values[at];
    finish_row(task, row, totals[row]);
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
