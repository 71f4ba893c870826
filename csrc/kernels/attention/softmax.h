// One query's softmax over a span. Scores are in units of ln 2, so a weight is a power of two.
#pragma once

#include "kernels/exponential.h"

namespace ebbtide::EBBTIDE_ISA {

constexpr float kLog2E = 1.44269504f;

// A row of scores is taken so many vectors at a time, which do not wait for one another.
constexpr int kScoreVectors = kLanes == 16 ? 4 : 2;  // more would spill 16 registers
constexpr int kScoreGroup = kScoreVectors * kLanes;

// 2^x in place, for x up to 0: within 3e-6 relatively, and exact at integers. Exactly 0 for NaN and
// below -90, which keeps later products away from denormals.
template <int kCount>
EBBTIDE_INLINE void powers_of_two(Floats (&x)[kCount]) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  constexpr float kShift = 12582912.0f;
  // The polynomial with the least relative error from -0.5 to 0.5.
  constexpr float kTerms[] = {0.00958284f, 0.05590654f, 0.24024099f, 0.69312417f, 1.0f};
  Floats shifted[kCount], rest[kCount], series[kCount];
  unrolled<kCount>(EBBTIDE_EACH(at) { shifted[at] = x[at] + kShift; });
  unrolled<kCount>(EBBTIDE_EACH(at) {
    rest[at] = x[at] - (shifted[at] - kShift);
    series[at] = splat(kTerms[0]);
  });
  unrolled<4>(EBBTIDE_EACH(term) {
    unrolled<kCount>(EBBTIDE_EACH(at) {
      series[at] = multiply_add(series[at], rest[at], splat(kTerms[term + 1]));
    });
  });
  unrolled<kCount>(EBBTIDE_EACH(at) {
    const Floats result = (Floats)((Words)series[at] + ((Words)shifted[at] << 23));
    x[at] = x[at] > -90.0f ? result : Floats{};
  });
}

EBBTIDE_INLINE Floats power_of_two(Floats x) {
  Floats one[] = {x};
  powers_of_two(one);
  return one[0];
}

// score = cap * tanh(score / cap).
inline void cap_scores(float* scores, int count, float cap) {
  for (int token = 0; token < count; token += kLanes) {
    store(scores + token, soft_capped(load<Floats>(scores + token), cap));
  }
}

// Adds bias[d] to each score, where d counts up from `distance` and is held within the reach.
__attribute__((noinline)) inline void add_by_distance(float* scores, int count, const float* bias,
                                                      int reach, int distance) {
  for (int token = 0; token < count; token += kLanes, distance += kLanes) {
    Floats added = splat(bias[distance < 0 ? -reach : reach]);
    if (distance >= -reach && distance + kLanes <= reach) {
      added = load<Floats>(bias + distance);
    } else if (distance + kLanes > -reach && distance < reach) {
      for (int lane = 0; lane < kLanes; ++lane) {
        added[lane] = bias[smaller(larger(distance + lane, -reach), reach)];
      }
    }
    store(scores + token, load<Floats>(scores + token) + added);
  }
}

// Replaces the scores before `begin`, and those from `end` on, whatever they were.
EBBTIDE_INLINE void mask_scores(float* scores, int count, int begin, int end) {
  const Floats never = splat(-kInfinity);
  for (int token = 0; token < smaller(begin, count); token += kLanes) {
    store(scores + token, lane_numbers() < begin - token ? never : load<Floats>(scores + token));
  }
  for (int token = larger(end, 0) / kLanes * kLanes; token < count; token += kLanes) {
    store(scores + token, lane_numbers() < end - token ? load<Floats>(scores + token) : never);
  }
}

// The least integer that no score is above. Weights are taken relative to it, so that spans are
// brought to a common scale with no rounding. `count` is of whole groups.
EBBTIDE_INLINE float ceiling_of(const float* scores, int count) {
  Floats best[kScoreVectors];
  unrolled<kScoreVectors>(EBBTIDE_EACH(at) { best[at] = splat(-kInfinity); });
  for (int token = 0; token < count; token += kScoreGroup) {
    unrolled<kScoreVectors>(EBBTIDE_EACH(at) {
      best[at] = larger(load<Floats>(scores + token + at * kLanes), best[at]);
    });
  }
  unrolled<kScoreVectors - 1>(EBBTIDE_EACH(at) { best[0] = larger(best[at + 1], best[0]); });
  return __builtin_ceilf(max_of_lanes(best[0]));
}

// A partial result is a query's unnormalised values over some spans, and then these.
struct Totals {
  float ceiling;
  float weight;  // the sum of the weights
};

inline void clear_partial(float* partial, int padded_size) {
  for (int element = 0; element < padded_size; element += kLanes)
    store(partial + element, Floats{});
  store(partial + padded_size, Totals{-kInfinity, 0});
}

inline void merge_partial(const float* part, int padded_size, float* whole) {
  const Totals added = load<Totals>(part + padded_size);
  const Totals before = load<Totals>(whole + padded_size);
  if (added.weight == 0) return;  // the query sees nothing in that span
  const float ceiling = larger(added.ceiling, before.ceiling);
  const Floats whole_scale = power_of_two(splat(before.ceiling - ceiling));
  const Floats part_scale = power_of_two(splat(added.ceiling - ceiling));
  for (int element = 0; element < padded_size; element += kLanes) {
    const Floats kept = load<Floats>(whole + element) * whole_scale;
    store(whole + element, multiply_add(load<Floats>(part + element), part_scale, kept));
  }
  const float weight = before.weight * whole_scale[0] + added.weight * part_scale[0];
  store(whole + padded_size, Totals{ceiling, weight});
}

}  // namespace ebbtide::EBBTIDE_ISA
