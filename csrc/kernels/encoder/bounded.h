// Fixed-point kernels for encoders, which spend their time multiplying and not reading memory.
//
// A dot product is at most the product of its two vectors' lengths. So vectors are scaled to a
// bounded length, and not by their largest element, and then narrow sums cannot overflow: those of
// 16-bit numbers fit 32 bits, and those of a block of bytes fit 16.
#pragma once

#include "kernels/kernels.h"

namespace ebbtide {

// With 16 bits, of a whole row. Inputs and weights each have a scale for their row.
constexpr float kHalfInputsLength = 32767;
constexpr float kHalfWeightsLength = 65535;
// With 8 bits, of the half of a block that one 16-bit sum takes: the first pair of each quad, or
// the second. Weights have a scale for their row, and inputs one for each such half.
constexpr float kByteInputsLength = 163;
constexpr float kByteWeightsLength = 201;
static_assert(kByteInputsLength * kByteWeightsLength <= INT16_MAX);
constexpr int kByteWeightBias = 128;  // the first factor of a product of bytes is unsigned

// What is left of a length when so many elements may each be rounded up by a half.
EBBTIDE_INLINE float length_before_rounding(float length, int num_elements) {
  return length * 0.9999f - 0.5f * __builtin_sqrtf(float(num_elements));
}

constexpr int kMaxBoundedQueries = 64;  // of one task

// One sequence's keys and values in 16 bits, head after head.
struct BoundedKv {
  // Of one token. A value's scale joins its score as a power of two.
  struct Scales {
    float key;
    float value_exponent;
    float value_factor;  // the inverse of its scale
    float unused;
  };

  char* data;
  int capacity;  // tokens, a multiple of kTileTokens
  int head_size;

  EBBTIDE_INLINE int padded_size() const { return round_up(head_size, kStripWidth); }
  // For one KV head.
  EBBTIDE_INLINE size_t token_bytes() const { return 4 * padded_size() + sizeof(Scales); }
  // Of one head in a row of queries: its elements, and then a float scale.
  EBBTIDE_INLINE size_t query_bytes() const { return 2 * padded_size() + sizeof(float); }

  // [token][element]
  EBBTIDE_INLINE int16_t* keys(int head) const {
    return reinterpret_cast<int16_t*>(data + head * token_bytes() * capacity);
  }
  // [pair of tokens][element][2]
  EBBTIDE_INLINE int16_t* values(int head) const {
    return keys(head) + size_t(capacity) * padded_size();
  }
  EBBTIDE_INLINE Scales* scales(int head) const {
    return reinterpret_cast<Scales*>(values(head) + size_t(capacity) * padded_size());
  }
};

struct BoundedKernels {
  // As those of `IntegerKernels`. Only AVX2 has them for 8 bits.
  void (*matmul)(const MatmulTask&);
  void (*quantize_inputs)(const void* input, const PackedMatrix&, char* output);

  // As `write_cache` and `attend`, with no block table, spans, softcap, gate or sink. The task's
  // `qkv` has the rows of queries, and a relative bias goes by the query's position less the key's.
  void (*write_heads)(const AttentionLayer&, const BoundedKv&, const CacheWriteTask&,
                      char* queries);
  void (*attend)(const AttentionLayer&, const BoundedKv&, const AttentionTask&);
};

}  // namespace ebbtide
