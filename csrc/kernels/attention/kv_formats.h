// The number formats of the KV cache. Each says how a token is stored, and how queries and softmax
// weights become the inputs of its products. Those come with a scale, by which their sums are to be
// multiplied.
#pragma once

#include "kernels/attention/softmax.h"
#include "kernels/heads.h"
#include "kernels/matmul/tile.h"
#include "kernels/quantized/rotation.h"

namespace ebbtide::EBBTIDE_ISA {

// Of one query's weights over a span.
struct Weighing {
  float total;
  float scale;
};

// What the caches of 16 bits share. They have no scales.
struct FloatCache {
  using Input = Activation;

  static EBBTIDE_INLINE float read_query(const KvLayer& cache, const float* query, float factor,
                                         Input* inputs) {
    for (int element = 0; element < cache.padded_head_size(); element += kLanes) {
      store_activations(inputs + element, load_head(query, element, cache.head_size) * factor);
    }
    return 1;
  }

  static EBBTIDE_INLINE void scale_scores(const KvLayer&, const uint32_t* const* /*tiles*/,
                                          int /*count*/, float /*scale*/, float* /*scores*/) {}

  static EBBTIDE_INLINE void join_scores(const KvLayer&, const uint32_t* const* /*tiles*/,
                                         int count, float /*scale*/, float /*rope_scale*/,
                                         const float* rope_scores, float* scores) {
    for (int token = 0; token < count; token += kLanes) {
      store(scores + token, load<Floats>(scores + token) + load<Floats>(rope_scores + token));
    }
  }

  // Overwrites the scores with their weights, as inputs. They are masked to the end of a group.
  static EBBTIDE_INLINE Weighing weigh(const KvLayer&, const uint32_t* const* /*tiles*/, int count,
                                       float ceiling, float* scores) {
    Floats total = {};
    for (int token = 0; token < count; token += kScoreGroup) {
      Floats weights[kScoreVectors];
      unrolled<kScoreVectors>(
          EBBTIDE_EACH(at) { weights[at] = load<Floats>(scores + token + at * kLanes) - ceiling; });
      powers_of_two(weights);
      unrolled<kScoreVectors>(EBBTIDE_EACH(at) { total += weights[at]; });
      unrolled<kScoreVectors / 2>(EBBTIDE_EACH(pair) {
        Input* inputs = reinterpret_cast<Input*>(scores) + token + 2 * pair * kLanes;
        store_activations(inputs, weights[2 * pair], weights[2 * pair + 1]);
      });
    }
    return {sum_of_lanes(total), 1};
  }

  static EBBTIDE_INLINE void scale_sums(int /*count*/, float /*scale*/, float* /*sums*/) {}
};

struct Bf16Cache : FloatCache {
  using Products = Bf16Products;
  using Element = uint16_t;

  static void write(const KvLayer& cache, const float* key, const float* value, uint32_t* tile,
                    int token, bool is_last) {
    const int padded_size = cache.padded_head_size();
    write_key(cache, key, tile, token);
    uint16_t rounded[kMaxHeadSize];
    round_head(value, cache, rounded);
    uint32_t* pairs = tile + cache.half_tile() + token / 2 * padded_size;
    // Values are multiplied two tokens at a time, and zero times a stale NaN would be NaN.
    if (is_last && token % 2 == 0) {
      for (int element = 0; element < padded_size; ++element) pairs[element] = rounded[element];
      return;
    }
    // Another thread may be writing the other half of each pair.
    char* halves = reinterpret_cast<char*>(pairs) + token % 2 * sizeof(uint16_t);
    for (int element = 0; element < padded_size; ++element) {
      store(halves + element * sizeof(uint32_t), rounded[element]);
    }
  }

  static void write_latent(const KvLayer& cache, const float* latent, uint32_t* tile, int token,
                           bool is_last) {
    write_key(cache, latent, tile, token);
    write_key(cache.rope_part(), latent + cache.head_size, tile + cache.half_tile(), token);
    if (!is_last || token % 2 != 0) return;
    for (int word = token + 1; word < cache.half_tile(); word += kTileTokens) tile[word] = 0;
  }

 private:
  static void write_key(const KvLayer& cache, const float* key, uint32_t* tile, int token) {
    uint16_t rounded[kMaxHeadSize];
    round_head(key, cache, rounded);
    for (int pair = 0; pair < cache.padded_head_size() / 2; ++pair) {
      tile[pair * kTileTokens + token] = load<uint32_t>(rounded + 2 * pair);
    }
  }

  static void round_head(const float* head, const KvLayer& cache, uint16_t* rounded) {
    for (int start = 0; start < cache.padded_head_size(); start += kLanes) {
      const Words bits = round_to_bf16(load_head(head, start, cache.head_size));
      store(rounded + start, __builtin_convertvector(bits, Halves));
    }
  }
};

// A word of the 8-bit cache holds four codes in the order 0, 2, 1, 3, so that the low bytes of its
// halves are the first two and the high bytes the others.
EBBTIDE_INLINE constexpr int byte_of_code(int index) { return index % 2 * 2 + index % 4 / 2; }

#ifdef EBBTIDE_HALF_PRODUCTS

// Codes times 16-bit integers, two to a lane.
struct CodeProducts {
  using Sum = int32_t;
  using Sums = Ints;
  using Input = int16_t;
  using Weights = Ints;
  static constexpr int kLineInputs = 4;
  static constexpr int kSteps = 2;

  static EBBTIDE_INLINE Weights read(const uint32_t* words, int step, int /*place*/) {
    return load_bytes_as_halves(words, step);
  }
  template <int kCount>
  static EBBTIDE_INLINE void accumulate(const Input* quad, int step, const Weights (&codes)[kCount],
                                        Sums* sums) {
    accumulate_halves(quad + 2 * step, codes, sums);
  }
  static EBBTIDE_INLINE void store_inputs(Input* to, Floats values, float factor) {
    const Floats rounded = multiply_add(values, splat(factor), splat(kRounder));
    store(to, __builtin_convertvector((Words)rounded, Halves));
  }
  static EBBTIDE_INLINE Floats load_sums(const float* from) { return to_floats(load<Ints>(from)); }
};

#else

// Codes widened to float32, where 16-bit products are no faster.
struct CodeProducts {
  using Sum = float;
  using Sums = Floats;
  using Input = float;
  using Weights = Floats;
  static constexpr int kLineInputs = 4;
  static constexpr int kSteps = 4;

  static EBBTIDE_INLINE Weights read(const uint32_t* words, int step, int /*place*/) {
    asm volatile("" ::: "memory");  // loads the word again, since keeping it would spill sums
    return to_floats((Ints)(load<Words>(words) << (24 - 8 * byte_of_code(step))) >> 24);
  }
  template <int kCount>
  static EBBTIDE_INLINE void accumulate(const Input* quad, int step, const Weights (&codes)[kCount],
                                        Sums* sums) {
    accumulate_row(quad, step, codes, sums);
  }
  static EBBTIDE_INLINE void store_inputs(Input* to, Floats values, float factor) {
    store(to, values * factor);
  }
  static EBBTIDE_INLINE Floats load_sums(const float* from) { return load<Floats>(from); }
};

#endif

// Only what is stored is rounded to 8 bits. Queries and weights keep 16, and add next to no error.
struct Int8Cache {
  using Products = CodeProducts;
  using Input = Products::Input;
  using Element = uint8_t;

  static void write(const KvLayer& cache, const float* key, const float* value, uint32_t* tile,
                    int token, bool /*is_last*/) {
    const int padded_size = cache.padded_head_size();
    alignas(kLineBytes) float head[kMaxHeadSize];
    alignas(kLineBytes) uint32_t codes[kMaxHeadSize];
    const uint32_t key_scale = write_key(cache, key, tile, token);
    copy_head(value, cache, head);
    const uint32_t value_scale = quantize(head, padded_size, codes);
    // Other threads may be writing the other bytes of each word.
    uint8_t* bytes = reinterpret_cast<uint8_t*>(tile + cache.half_tile() + token / 4 * padded_size);
    bytes += byte_of_code(token);
    for (int first = 0; first < padded_size; first += 4, bytes += 4 * sizeof(uint32_t)) {
      unrolled<4>(EBBTIDE_EACH(at) { bytes[at * sizeof(uint32_t)] = uint8_t(codes[first + at]); });
    }
    tile[cache.scales_start() + token] = value_scale | key_scale >> 16;
  }

  // The latent's scale stands where a value's does. Being a key too, it is stored rotated.
  static void write_latent(const KvLayer& cache, const float* latent, uint32_t* tile, int token,
                           bool /*is_last*/) {
    const uint32_t scale = write_key(cache, latent, tile, token);
    const uint32_t rope_scale =
        write_key(cache.rope_part(), latent + cache.head_size, tile + cache.half_tile(), token);
    tile[cache.scales_start() + token] = scale | rope_scale >> 16;
  }

  // For a sum of latents, which are whole blocks.
  static void rotate_back(float* sums, int size) {
    for (int start = 0; start < size; start += kBlockInputs) {
      Block block = read_block(sums + start, kBlockInputs, 0, false);
      block.rotate_back();
      __builtin_memcpy(sums + start, block.values, sizeof block.values);
    }
  }

  static float read_query(const KvLayer& cache, const float* query, float factor, Input* inputs) {
    const int padded_size = cache.padded_head_size();
    alignas(kLineBytes) float head[kMaxHeadSize];
    copy_head(query, cache, head);
    spread_outliers(head, padded_size);
    return factor * store_inputs(head, padded_size, largest_magnitude(head, padded_size), inputs);
  }

  static EBBTIDE_INLINE void scale_scores(const KvLayer& cache, const uint32_t* const* tiles,
                                          int count, float scale, float* scores) {
    for_each_scale(cache, tiles, count, [&](int token, Words scales) {
      store(scores + token, Products::load_sums(scores + token) * ((Floats)(scales << 16) * scale));
    });
  }

  // As `scale_scores`, for the two parts of a latent cache's keys.
  static EBBTIDE_INLINE void join_scores(const KvLayer& cache, const uint32_t* const* tiles,
                                         int count, float scale, float rope_scale,
                                         const float* rope_scores, float* scores) {
    for_each_scale(cache, tiles, count, [&](int token, Words scales) {
      const Floats of_latent = (Floats)(scales & 0xffff0000u) * scale;
      const Floats of_rope = (Floats)(scales << 16) * rope_scale;
      store(scores + token, Products::load_sums(scores + token) * of_latent +
                                Products::load_sums(rope_scores + token) * of_rope);
    });
  }

  // Each weight takes on its value's scale.
  static EBBTIDE_INLINE Weighing weigh(const KvLayer& cache, const uint32_t* const* tiles,
                                       int count, float ceiling, float* scores) {
    Floats total = {};
    Floats largest = {};
    for_each_scale(cache, tiles, count, [&](int token, Words scales) {
      const Floats weight = power_of_two(load<Floats>(scores + token) - ceiling);
      total += weight;
      // Past the sequence's end a scale may be NaN, which loses here.
      const Floats scaled = larger(weight * (Floats)(scales & 0xffff0000u), Floats{});
      largest = larger(scaled, largest);
      store(scores + token, scaled);
    });
    Input* inputs = reinterpret_cast<Input*>(scores);
    return {sum_of_lanes(total), store_inputs(scores, count, max_of_lanes(largest), inputs)};
  }

  static EBBTIDE_INLINE void scale_sums(int count, float scale, float* sums) {
    for (int at = 0; at < count; at += kLanes)
      store(sums + at, Products::load_sums(sums + at) * scale);
  }

 private:
  static constexpr float kLargestCode = 127;
  static constexpr float kLargestInput = 32767;
  // A stale code can be -128, but it meets a zero weight or makes a score that is masked.
  static_assert(int64_t(kLargestCode* kLargestInput) * kMaxHeadSize <= INT32_MAX &&
                kSpanTokens <= kMaxHeadSize);

  // Returns the bits of its scale.
  static uint32_t write_key(const KvLayer& cache, const float* key, uint32_t* tile, int token) {
    const int padded_size = cache.padded_head_size();
    alignas(kLineBytes) float head[kMaxHeadSize];
    alignas(kLineBytes) uint32_t codes[kMaxHeadSize];
    copy_head(key, cache, head);
    spread_outliers(head, padded_size);
    const uint32_t scale = quantize(head, padded_size, codes);
    uint8_t* bytes = reinterpret_cast<uint8_t*>(tile + token);
    for (int first = 0; first < padded_size; first += 4, bytes += kLineBytes) {
      unrolled<4>(EBBTIDE_EACH(at) { bytes[byte_of_code(at)] = uint8_t(codes[first + at]); });
    }
    return scale;
  }

  static EBBTIDE_INLINE void copy_head(const float* from, const KvLayer& cache, float* to) {
    for (int start = 0; start < cache.padded_head_size(); start += kLanes) {
      store(to + start, load_head(from, start, cache.head_size));
    }
  }

  // A few elements of a key are far larger than the rest, and would leave them few codes. Keys and
  // queries so go through the same rotation, which their product does not notice. Where the size is
  // no multiple of a block the last two blocks overlap, and a head smaller than one stays as it is.
  static void spread_outliers(float* head, int padded_size) {
    if (padded_size < kBlockInputs) return;
    for (int start = 0; start < padded_size; start += kBlockInputs) {
      float* values = head + smaller(start, padded_size - kBlockInputs);
      Block block;
      unrolled<Block::kVectors>(EBBTIDE_EACH(at) {
        store(block.values + at * kLanes, load<Floats>(values + at * kLanes));
      });
      block.rotate();
      unrolled<Block::kVectors>(
          EBBTIDE_EACH(at) { store(values + at * kLanes, block.vector(at)); });
    }
  }

  static EBBTIDE_INLINE float largest_magnitude(const float* values, int count) {
    Floats largest = {};
    for (int at = 0; at < count; at += kLanes) {
      largest = larger((Floats)(load<Words>(values + at) & 0x7fffffffu), largest);
    }
    return max_of_lanes(largest);
  }

  // Leaves a code in the low byte of each word. Returns the bits of a scale that bf16 holds.
  static EBBTIDE_INLINE uint32_t quantize(const float* head, int count, uint32_t* codes) {
    const float least_scale = largest_magnitude(head, count) / kLargestCode;
    const uint32_t scale = (__builtin_bit_cast(uint32_t, least_scale) + 0xffffu) & 0xffff0000u;
    const float factor = factor_to(1, __builtin_bit_cast(float, scale));
    for (int at = 0; at < count; at += kLanes) {
      store(codes + at, load<Floats>(head + at) * factor + kRounder);
    }
    return scale;
  }

  // Returns the inputs' scale. They may overwrite the values.
  static EBBTIDE_INLINE float store_inputs(const float* values, int count, float largest,
                                           Input* inputs) {
    const float factor = factor_to(kLargestInput, largest);
    for (int at = 0; at < count; at += kLanes) {
      Products::store_inputs(inputs + at, load<Floats>(values + at), factor);
    }
    return largest * (1 / kLargestInput);
  }

  // Calls `work(token, scales)` for each vector of `count` tokens.
  template <class Work>
  static EBBTIDE_INLINE void for_each_scale(const KvLayer& cache, const uint32_t* const* tiles,
                                            int count, Work&& work) {
    const int offset = cache.scales_start();
    for (int token = 0; token < count; token += kTileTokens, ++tiles) {
      const uint32_t* scales = *tiles + offset;
      unrolled<kVectorsPerStrip>(EBBTIDE_EACH(vector) {
        work(token + vector * kLanes, load<Words>(scales + vector * kLanes));
      });
    }
  }
};

}  // namespace ebbtide::EBBTIDE_ISA
