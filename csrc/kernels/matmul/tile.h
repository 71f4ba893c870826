// The inner loop of every product: a few rows of activations times a few strips of packed weights.
//
// Each lane owns one output and adds its inputs in order, so a sum is the same in a tile of any
// shape, and the same when it is stored half way and taken up again.
#pragma once

namespace ebbtide::EBBTIDE_ISA {

constexpr int kVectorsPerStrip = kStripWidth / kLanes;
// The vectors of weights that fit in registers beside a full tile's sums.
constexpr int kWeightsHeld = tile_strips(kTileRows) * kVectorsPerStrip;
constexpr int kLineBytes = 64;

EBBTIDE_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // GCC drops the call of a function that only prefetches
}

// Moves a pointer where the compiler cannot follow. It would otherwise keep an offset for each
// address that an unrolled loop reads, and run out of registers.
template <class Element>
EBBTIDE_INLINE void advance(Element*& pointer, size_t count) {
  pointer += count;
  asm("" : "+r"(pointer));
}

// How a tile multiplies a line of weights, each word of which is here a pair of bf16.
struct Bf16Products {
  using Sum = float;
  using Sums = Floats;
  using Input = Activation;
  using Weights = Operand;
  static constexpr int kLineInputs = 2;
  static constexpr int kSteps = kStepsPerPair;

  // `words` are vector number `place` of their line.
  static EBBTIDE_INLINE Weights read(const uint32_t* words, int step, int place) {
    return load_weights(words, step, place == 0);
  }
  template <int kCount>
  static EBBTIDE_INLINE void accumulate(const Input* pair, int step,
                                        const Weights (&weights)[kCount], Sums* sums) {
    accumulate_row(pair, step, weights, sums);
  }
};

template <int kRows, class Products = Bf16Products, int kNumStrips = tile_strips(kRows)>
struct Tile {
  static constexpr int kStrips = kNumStrips;
  static constexpr int kVectors = kStrips * kVectorsPerStrip;
  static constexpr int kHeld = kVectors < kWeightsHeld ? kVectors : kWeightsHeld;
  static constexpr int kWidth = kStrips * kStripWidth;
  using Strips = const uint32_t* [kStrips];
  using Sums = typename Products::Sums;

  Sums sums[kRows][kVectors];

  EBBTIDE_INLINE void clear() {
    unrolled<kRows * kVectors>(EBBTIDE_EACH(at) { sums[at / kVectors][at % kVectors] = Sums{}; });
  }

  EBBTIDE_INLINE void read(const typename Products::Sum* from, int stride) {
    unrolled<kRows>(EBBTIDE_EACH(row) {
      unrolled<kVectors>(EBBTIDE_EACH(vector) {
        sums[row][vector] = load<Sums>(from + row * stride + vector * kLanes);
      });
    });
  }

  EBBTIDE_INLINE void write(typename Products::Sum* to, int stride) const {
    unrolled<kRows>(EBBTIDE_EACH(row) {
      unrolled<kVectors>(
          EBBTIDE_EACH(vector) { store(to + row * stride + vector * kLanes, sums[row][vector]); });
    });
  }

  // Adds line number `line` of each row's inputs, whose weights are at `offset` in each strip.
  template <class Inputs>
  EBBTIDE_INLINE void add_line(const Inputs& inputs, int line, const Strips& strips,
                               size_t offset) {
    unrolled<Products::kSteps>(EBBTIDE_EACH(step) {
      unrolled<kVectors / kHeld>(EBBTIDE_EACH(group) {
        const int first = group * kHeld;
        typename Products::Weights weights[kHeld];
        unrolled<kHeld>(EBBTIDE_EACH(index) {
          const int vector = first + index;
          weights[index] =
              Products::read(address(strips, vector) + offset, step, vector % kVectorsPerStrip);
        });
        unrolled<kRows>(EBBTIDE_EACH(row) {
          Products::accumulate(&inputs[row][Products::kLineInputs * line], step, weights,
                               &sums[row][first]);
        });
      });
    });
  }

  static EBBTIDE_INLINE const uint32_t* address(const Strips& strips, int vector) {
    return strips[vector / kVectorsPerStrip] + vector % kVectorsPerStrip * kLanes;
  }
};

// Calls `work.operator()<rows>()`.
template <int kRows = kTileRows, class Work>
EBBTIDE_INLINE void with_row_count(int rows, Work&& work) {
  if (rows == kRows) {
    work.template operator()<kRows>();
  } else if constexpr (kRows > 1) {
    with_row_count<kRows - 1>(rows, work);
  }
}

// Calls `work(first_row, rows)` for tiles of nearly equal height. 7 rows go as 3 and 4, because a
// tile of one row would spend its time on loads.
template <class Work>
EBBTIDE_INLINE void for_each_row_range(int num_rows, Work&& work) {
  int row = 0;
  for (int left = divide_up(num_rows, kTileRows); left > 0; --left) {
    const int rows = (num_rows - row) / left;
    work(row, rows);
    row += rows;
  }
}

// Calls `work.operator()<rows>(first_row)` for the same.
template <class Work>
EBBTIDE_INLINE void for_each_tile(int num_rows, Work&& work) {
  for_each_row_range(num_rows, [&](int row, int rows) __attribute__((always_inline)) {
    with_row_count(rows, [&]<int kRows>() { work.template operator()<kRows>(row); });
  });
}

}  // namespace ebbtide::EBBTIDE_ISA
