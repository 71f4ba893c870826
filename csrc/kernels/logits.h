// Passes over one row of logits, from which the sampler is built.
#pragma once

#include "kernels/exponential.h"
#include "kernels/matmul/tile.h"

namespace ebbtide::EBBTIDE_ISA {

// The searches test this many tokens at once, and look at them one by one only on a hit.
constexpr int kScanWidth = kPanelWidth;

EBBTIDE_INLINE Floats max_of_scan(const float* values) {
  Floats best = splat(-kInfinity);
  for (int id = 0; id < kScanWidth; id += kLanes) {
    best = larger(load<Floats>(values + id), best);
  }
  return best;
}

EBBTIDE_INLINE bool any_lane(Ints mask) {
  uint64_t words[kLanes / 2];
  store(words, mask);
  uint64_t any = 0;
  for (const uint64_t word : words) any |= word;
  return any != 0;
}

inline void cap_logits(float* logits, int size, float cap) {
  for (int id = 0; id < size; id += kLanes) {
    store(logits + id, soft_capped(load<Floats>(logits + id), cap));
  }
}

inline float max_logit(const float* logits, int size) {
  Floats best = splat(-kInfinity);
  for (int id = 0; id < size; id += kScanWidth) best = larger(max_of_scan(logits + id), best);
  return max_of_lanes(best);
}

inline int next_above(const float* logits, int start, int size, float floor) {
  for (int scan = start / kScanWidth * kScanWidth; scan < size; scan += kScanWidth) {
    if (!any_lane(max_of_scan(logits + scan) > floor)) continue;
    for (int id = larger(scan, start); id < scan + kScanWidth; ++id) {
      if (logits[id] > floor) return id;
    }
  }
  return size;
}

inline float exponentiate(const float* logits, int size, float max, float scale, float* weights) {
  // Two levels, so that many small weights are not lost beside one large one.
  Floats total = {};
  for (int scan = 0; scan < size; scan += kScanWidth) {
    Floats sum = {};
    for (int id = scan; id < scan + kScanWidth; id += kLanes) {
      const Floats weight = exponential((load<Floats>(logits + id) - max) * scale);
      store(weights + id, weight);
      sum += weight;
    }
    total += sum;
  }
  return sum_of_lanes(total);
}

EBBTIDE_INLINE Ints kept_by(Cut cut, const float* logits, int first_id) {
  const Floats values = load<Floats>(logits + first_id);
  return (values > cut.logit) | ((values == cut.logit) & (lane_numbers() + first_id < cut.id));
}

inline Tally tally(const float* logits, const float* weights, int size, Cut cut) {
  Floats total = {};
  Ints counts = {};
  for (int scan = 0; scan < size; scan += kScanWidth) {
    Floats sum = {};
    for (int id = scan; id < scan + kScanWidth; id += kLanes) {
      const Ints kept = kept_by(cut, logits, id);
      sum += (Floats)(load<Ints>(weights + id) & kept);
      counts -= kept;
    }
    total += sum;
  }
  int count = 0;
  for (int lane = 0; lane < kLanes; ++lane) count += counts[lane];
  return {sum_of_lanes(total), count};
}

// 31 uniform bits for each token id under a key. Odd multipliers and shifts, twice, with half of
// the key let in before each round.
template <class Bits>
EBBTIDE_INLINE Bits noise_bits(Bits ids, uint64_t key) {
  Bits bits = (ids ^ uint32_t(key)) * 0x9e3779b1u;
  bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
  bits = (bits ^ (bits >> 13) ^ uint32_t(key >> 32)) * 0xc2b2ae35u;
  bits = (bits ^ (bits >> 16)) * 0x27d4eb2fu;
  return bits >> 1;
}

// Gumbel-max in its exponential form: the token with the least -log(1 - u) / weight is sampled.
// That numerator is at least u, so nearly every token is ruled out without a logarithm.
inline Drawn gumbel_max(const float* logits, const float* weights, int first, int end, Cut cut,
                        uint64_t key) {
  constexpr double kUnit = 0x1p-31;
  int winner = -1;
  double best_speed = 0;
  float bar = 0;  // a little under best_speed * kUnit, to allow for rounding in the vector test
  for (int scan = first; scan < end; scan += kScanWidth) {
    Ints may_win = {};
    for (int id = scan; id < scan + kScanWidth; id += kLanes) {
      const Ints bits = (Ints)noise_bits((Words)(lane_numbers() + id), key);
      const Floats needed = __builtin_convertvector(bits, Floats) * bar;
      may_win |= (load<Floats>(weights + id) > needed) & (load<Floats>(logits + id) >= cut.logit);
    }
    if (!any_lane(may_win)) continue;
    for (int id = scan; id < scan + kScanWidth; ++id) {
      if (!(logits[id] > cut.logit || (logits[id] == cut.logit && id < cut.id))) continue;
      const double uniform = (noise_bits(uint32_t(id), key) + 0.5) * kUnit;
      if (weights[id] <= best_speed * uniform) continue;
      const double speed = weights[id] / -__builtin_log1p(-uniform);
      if (speed <= best_speed) continue;
      winner = id;
      best_speed = speed;
      bar = float(speed * kUnit * 0.999);
    }
  }
  return {winner, best_speed};
}

}  // namespace ebbtide::EBBTIDE_ISA
