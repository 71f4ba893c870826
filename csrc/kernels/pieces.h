// Vector loops over a head that may start and end anywhere in a row that other threads share.
#pragma once

#include "kernels/heads.h"

namespace ebbtide::EBBTIDE_ISA {

// The elements of a head that one vector holds.
struct Piece {
  int start;
  int count;  // the other lanes read as zeros, and are not written

  EBBTIDE_INLINE Floats read(const float* head) const {
    return count == kLanes ? load<Floats>(head + start) : load_head(head + start, 0, count);
  }

  EBBTIDE_INLINE void write(float* head, Floats values) const {
    __builtin_memcpy(head + start, &values, count * sizeof(float));
  }

  EBBTIDE_INLINE void write_activations(Activation* head, Floats values) const {
    if (count == kLanes) return store_activations(head + start, values);
    Activation all[kLanes];
    store_activations(all, values);
    __builtin_memcpy(head + start, all, count * sizeof(Activation));
  }
};

#define EBBTIDE_EACH_PIECE(piece) [&](Piece piece) __attribute__((always_inline))

// Goes on to the end of a strip, with pieces that may be empty.
template <class Work>
EBBTIDE_INLINE void for_each_piece(int size, Work&& work) {
  int start = 0;
  for (; start + kLanes <= size; start += kLanes) work(Piece{start, kLanes});
  for (; start < round_up(size, kStripWidth); start += kLanes) {
    work(Piece{start, larger(size - start, 0)});
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
