// An encoder's attention in 16-bit integers. Each lane is a query, and keys and values are
// broadcast, so the softmax has no sums across lanes and a short sequence costs little.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/encoder/bounded_matmul.h"
#include "kernels/heads.h"

namespace ebbtide::EBBTIDE_ISA {

constexpr int kQueryLanes = 2 * kLanes;
constexpr int kBroadcastRows = 4;  // keys, or elements of values, in a tile
// The softmax is taken over each run of keys alone, counted from position 0, and runs are merged in
// order. 64 weights below 2^14, times values up to 2^11, sum to less than 2^31.
constexpr int kRunKeys = 64;
constexpr float kWeightBits = 13.96f;
constexpr int kValueBits = 11;
constexpr int kLengthBits = 15;  // of a query or a key, with a little room for rounding

// The least n with value < 2^n, but no less than `least`.
EBBTIDE_INLINE int exponent_above(float value, int least) {
  return larger(int(__builtin_bit_cast(uint32_t, value) >> 23 & 255) - 126, least);
}

EBBTIDE_INLINE float two_to(int exponent) {
  return __builtin_bit_cast(float, uint32_t(exponent + 127) << 23);
}

// A head as whole strips. It is copied only if it has to be padded.
EBBTIDE_INLINE const float* whole_strips(const float* head, int head_size, float* spare) {
  if (head_size % kStripWidth == 0) return head;
  for (int at = 0; at < round_up(head_size, kStripWidth); at += kLanes) {
    store(spare + at, load_head(head, at, head_size));
  }
  return spare;
}

// Of a query or a key. Returns its scale, which is NaN if it is not finite.
EBBTIDE_INLINE float round_by_length(const float* head, int size, int16_t* rounded) {
  Floats squares = {};
  for (int at = 0; at < size; at += kLanes) {
    squares = multiply_add(load<Floats>(head + at), load<Floats>(head + at), squares);
  }
  const float total = sum_of_lanes(squares) * 1.001f;
  const int exponent = ((exponent_above(total, -80) + 1) >> 1) - kLengthBits;
  for (int at = 0; at < size; at += kStripWidth) {
    store_halves(rounded + at, head + at, two_to(-exponent));
  }
  return two_to(exponent) + total * 0;
}

// Writes every other half, as another thread may be doing beside it. Returns the scale's exponent.
EBBTIDE_INLINE int round_values(const float* head, int size, int16_t* pairs) {
  Floats largest = {};
  for (int at = 0; at < size; at += kLanes) {
    largest = larger((Floats)(load<Words>(head + at) & 0x7fffffffu), largest);
  }
  const int exponent = exponent_above(max_of_lanes(largest), -30) - kValueBits;
  for (int first = 0; first < size; first += kStripWidth) {
    int16_t rounded[kStripWidth];
    store_halves(rounded, head + first, two_to(-exponent));
    asm("" : "+m"(rounded));  // loading them is quicker than taking them out of a vector
    unrolled<kStripWidth>(EBBTIDE_EACH(at) { pairs[2 * (first + at)] = rounded[at]; });
  }
  return exponent;
}

inline void write_bounded_heads(const AttentionLayer& layer, const BoundedKv& kv,
                                const CacheWriteTask& task, char* queries) {
  const int head_size = kv.head_size, size = kv.padded_size(), token = task.position;
  alignas(kLineBytes) float spare[kMaxHeadSize];
  float* head = task.qkv;
  for (int index = 0; index < layer.num_heads; ++index, head += head_size) {
    prepare_head(layer, layer.query_norm, task.angles, head);
    int16_t* rounded = reinterpret_cast<int16_t*>(queries + index * kv.query_bytes());
    store(rounded + size, round_by_length(whole_strips(head, head_size, spare), size, rounded));
  }
  for (int index = 0; index < layer.cache.num_kv_heads; ++index, head += head_size) {
    prepare_head(layer, layer.key_norm, task.angles, head);
    int16_t* key = kv.keys(index) + size_t(token) * size;
    const float key_scale = round_by_length(whole_strips(head, head_size, spare), size, key);
    float* value = head + layer.cache.num_kv_heads * head_size;
    if (layer.value_norm_epsilon >= 0) {
      const float scale = inverse_rms(value, head_size, layer.value_norm_epsilon);
      for (int at = 0; at < head_size; ++at) value[at] *= scale;
    }
    int16_t* pairs = kv.values(index) + size_t(token / 2) * 2 * size + token % 2;
    const int exponent = round_values(whole_strips(value, head_size, spare), size, pairs);
    BoundedKv::Scales* scales = kv.scales(index);
    scales[token] = {key_scale, float(exponent), two_to(-exponent), 0};
    // The keys that fill the last tile may hold anything, and get no weight.
    for (int past = token + 1; task.is_last && past % kBroadcastRows != 0; ++past) {
      scales[past] = {0, -kInfinity, 0, 0};
    }
  }
}

// Up to kQueryLanes queries of one KV head.
class QueryLanes {
 public:
  QueryLanes(const AttentionLayer& layer, const BoundedKv& kv, const AttentionTask& task, int first)
      : layer_(layer),
        kv_(kv),
        task_(task),
        size_(kv.padded_size()),
        count_(smaller(kQueryLanes, task.first_query + task.num_queries - first)) {
    const int group = layer.heads_per_kv();
    int token = first / group, head = first % group;
    // Lanes past the last query repeat it.
    for (int lane = 0; lane < kQueryLanes; ++lane) {
      positions_[lane] = task.first_position + token;
      heads_[lane] = task.kv_head * group + head;
      if (lane + 1 >= count_ || ++head < group) continue;
      head = 0;
      ++token;
    }
  }

  void attend() {
    read_queries();
    const int first_key = layer_.cache.first_visible(positions_[0]) / kRunKeys * kRunKeys;
    const int end_key = round_up(task_.last_visible(positions_[count_ - 1]) + 1, kBroadcastRows);
    for (int start = first_key; start < end_key; start += kRunKeys) {
      const int num_keys = smaller(kRunKeys, end_key - start);
      score(start, num_keys);
      if (layer_.relative_bias) add_bias(start, num_keys);
      if (hides_any(start, num_keys)) mask(start, num_keys);
      weigh(start, num_keys);
      add_values(start, num_keys, start == first_key);
    }
    write_results();
  }

 private:
  using TileSums = Ints[kBroadcastRows][2];

  // Adds one line of pairs, times the pair at `inputs + row * stride` for each row.
  static EBBTIDE_INLINE void add_line(const Ints (&line)[2], const int16_t* inputs, size_t stride,
                                      TileSums& sums) {
    const Ints held[] = {line[0], line[1]};
    unrolled<kBroadcastRows>(
        EBBTIDE_EACH(row) { accumulate_halves(inputs + row * stride, held, sums[row]); });
  }

  // 2^x for x up to 14, within 1e-4 relatively, and exactly 0 below -127.
  static EBBTIDE_INLINE Floats rough_power(Floats x) {
    constexpr float kShift = kRounder + 127;
    x = larger(splat(-127), x);
    const Floats shifted = x + kShift, rest = x - (shifted - kShift);
    Floats series = multiply_add(splat(0.05517167f), rest, splat(0.24261113f));
    series = multiply_add(series, rest, splat(0.69326097f));
    return multiply_add(series, rest, splat(0.99992806f)) * (Floats)((Words)shifted << 23);
  }

  // Eight of them, through integer registers, which is quicker than gathering them into a vector.
  static EBBTIDE_INLINE void copy_words(const char* from, size_t from_stride, void* to,
                                        size_t to_stride) {
    unrolled<8>(EBBTIDE_EACH(at) {
      uint32_t word = load<uint32_t>(from + at * from_stride);
      asm("" : "+r"(word));
      store(static_cast<char*>(to) + at * to_stride, word);
    });
  }

  EBBTIDE_INLINE int token_of(int lane) const { return positions_[lane] - task_.first_position; }

  EBBTIDE_INLINE void read_queries() {
    for (int lane = 0; lane < kQueryLanes; ++lane) {
      const char* query = task_.qkv.row<char>(token_of(lane)) + heads_[lane] * kv_.query_bytes();
      char* to = reinterpret_cast<char*>(queries_) + lane * sizeof(uint32_t);
      for (int first = 0; first < size_ / 2; first += 8) {
        copy_words(query + 4 * first, 4, to + first * sizeof queries_[0], sizeof queries_[0]);
      }
      query_scales_[lane] = load<float>(query + 2 * size_) * (layer_.scale * kLog2E);
    }
  }

  // In units of ln 2, with the values' exponents.
  __attribute__((noinline)) void score(int start, int num_keys) {
    const size_t size = size_;
    const int16_t* keys = kv_.keys(task_.kv_head) + start * size;
    const BoundedKv::Scales* scales = kv_.scales(task_.kv_head) + start;
    for (int first = 0; first < num_keys; first += kBroadcastRows, keys += kBroadcastRows * size) {
      TileSums sums = {};
      const int16_t* inputs = keys;
      for (size_t pair = 0; pair < size / 2; pair += 8) {
        unrolled<8>(
            EBBTIDE_EACH(at) { add_line(queries_[pair + at], inputs + 2 * at, size, sums); });
        advance(inputs, 16);
      }
      unrolled<2 * kBroadcastRows>(EBBTIDE_EACH(at) {
        const int key = first + at / 2, half = at % 2;
        const Floats scale = load<Floats>(query_scales_ + half * kLanes) * scales[key].key;
        scores_[key][half] =
            multiply_add(to_floats(sums[at / 2][half]), scale, splat(scales[key].value_exponent));
      });
    }
  }

  // Only for a layer without grouped heads, whose lanes are successive positions.
  EBBTIDE_INLINE void add_bias(int start, int num_keys) {
    const int reach = layer_.bias_reach;
    const float* bias = layer_.relative_bias + heads_[0] * (2 * reach + 1) + reach;
    for (int key = 0; key < num_keys; ++key) {
      float* scores = reinterpret_cast<float*>(scores_[key]);
      add_by_distance(scores, kQueryLanes, bias, reach, positions_[0] - start - key);
    }
  }

  EBBTIDE_INLINE bool hides_any(int start, int num_keys) const {
    const int last_key = smaller(start + num_keys - 1, task_.last_position);
    return layer_.cache.first_visible(positions_[count_ - 1]) > start ||
           task_.last_visible(positions_[0]) < last_key;
  }

  EBBTIDE_INLINE void mask(int start, int num_keys) {
    const int window = layer_.cache.window > 0 ? layer_.cache.window : INT32_MAX;
    for (int at = 0; at < 2 * num_keys; ++at) {
      const Ints distances = start + at / 2 - load<Ints>(positions_ + at % 2 * kLanes);
      Floats& scores = scores_[at / 2][at % 2];
      scores = (distances > task_.lookahead) | (distances <= -window) ? splat(-kInfinity) : scores;
    }
  }

  // Makes the weights, and the factors that merge this run with those before it. For a query that
  // sees none of the run they are 0 and 1, so it does not matter whether another query sees it.
  __attribute__((noinline)) void weigh(int start, int num_keys) {
    const BoundedKv::Scales* scales = kv_.scales(task_.kv_head) + start;
    for (int half = 0; half < 2; ++half) {
      Floats best[kBroadcastRows];
      unrolled<kBroadcastRows>(EBBTIDE_EACH(at) { best[at] = splat(kNoScore); });
      for (int key = 0; key < num_keys; key += kBroadcastRows) {
        unrolled<kBroadcastRows>(
            EBBTIDE_EACH(at) { best[at] = larger(scores_[key + at][half], best[at]); });
      }
      const Floats top = larger(larger(best[0], best[1]), larger(best[2], best[3]));
      const Floats offset = kWeightBits - top;
      Floats totals[2] = {};
      for (int key = 0; key < num_keys; key += 2) {
        Words codes[2];
        unrolled<2>(EBBTIDE_EACH(at) {
          const Floats weights = rough_power(scores_[key + at][half] + offset);
          totals[at] = multiply_add(weights, splat(scales[key + at].value_factor), totals[at]);
          codes[at] = (Words)(weights + 0x1p23f);
        });
        weights_[key / 2][half] = (Ints)((codes[0] & 0xffffu) | codes[1] << 16);
      }
      const Floats highest = larger(top, highest_[half]);
      kept_[half] = power_of_two(highest_[half] - highest);
      added_[half] = power_of_two(top - highest);
      totals_[half] =
          multiply_add(totals[0] + totals[1], added_[half], totals_[half] * kept_[half]);
      highest_[half] = highest;
    }
  }

  __attribute__((noinline)) void add_values(int start, int num_keys, bool is_first) {
    const size_t size = size_;
    const int16_t* values = kv_.values(task_.kv_head) + start * size;
    for (int element = 0; element < kv_.head_size; element += kBroadcastRows) {
      TileSums sums = {};
      const int16_t* inputs = values + 2 * element;
      for (int pair = 0; pair < num_keys / 2; pair += 2) {
        add_line(weights_[pair], inputs, 2, sums);
        add_line(weights_[pair + 1], inputs + 2 * size, 2, sums);
        advance(inputs, 4 * size);
      }
      unrolled<2 * kBroadcastRows>(EBBTIDE_EACH(at) {
        const int half = at % 2;
        Floats& sum = sums_[element + at / 2][half];
        sum = multiply_add(to_floats(sums[at / 2][half]), added_[half],
                           is_first ? Floats{} : sum * kept_[half]);
      });
    }
  }

  EBBTIDE_INLINE void write_results() {
    const int head_size = kv_.head_size, width = layer_.num_heads * head_size;
    const Floats factors[] = {1.0f / totals_[0], 1.0f / totals_[1]};
    for (int at = 0; at < 2 * head_size; ++at) sums_[at / 2][at % 2] *= factors[at % 2];
    for (int lane = 0; lane < count_; ++lane) {
      float* row = task_.output.row<Activation>(token_of(lane));
      float* result = row + heads_[lane] * head_size;
      const char* from = reinterpret_cast<const char*>(sums_) + lane * sizeof(float);
      int at = 0;
      for (; at + 8 <= head_size; at += 8) {
        copy_words(from + at * sizeof sums_[0], sizeof sums_[0], result + at, sizeof(float));
      }
      for (; at < head_size; ++at) result[at] = load<float>(from + at * sizeof sums_[0]);
      if (heads_[lane] + 1 < layer_.num_heads) continue;
      for (int past = width; past < round_up(width, kStripWidth); ++past) row[past] = 0;
    }
  }

  static constexpr float kNoScore = -1e30f;

  const AttentionLayer& layer_;
  const BoundedKv kv_;
  const AttentionTask& task_;
  const int size_;
  const int count_;

  int positions_[kQueryLanes];
  int heads_[kQueryLanes];
  float query_scales_[kQueryLanes];
  Floats highest_[2] = {splat(kNoScore), splat(kNoScore)};
  Floats totals_[2] = {};
  Floats kept_[2];
  Floats added_[2];
  Floats scores_[kRunKeys][2];
  Ints weights_[kRunKeys / 2][2];
  Ints queries_[kMaxHeadSize / 2][2];
  Floats sums_[kMaxHeadSize][2];
};

inline void attend_bounded(const AttentionLayer& layer, const BoundedKv& kv,
                           const AttentionTask& task) {
  const int end = task.first_query + task.num_queries;
  for (int first = task.first_query; first < end; first += kQueryLanes) {
    QueryLanes(layer, kv, task, first).attend();
  }
}

}  // namespace ebbtide::EBBTIDE_ISA
