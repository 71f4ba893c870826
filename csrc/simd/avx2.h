// AVX2 with FMA and F16C, and perhaps VNNI: 16 registers of 8 lanes.
#pragma once

#include <immintrin.h>

#define EBBTIDE_LANES 8
#include "simd/vectors.h"

namespace ebbtide::EBBTIDE_ISA {

// 6 rows of one strip are 12 sums, which leaves two registers for weights and one for the input.
// Fewer rows take more strips: it needs 8 sums to hide an FMA's latency.
constexpr int kTileRows = 6;
constexpr int tile_strips(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

EBBTIDE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm256_fmadd_ps(a, b, sum);
}

// The inner loop is spelt out. It needs 15 of the 16 registers, and given the choice among the
// three forms of an FMA, GCC shuffles the sums about and spills some, at half the speed.
#define EBBTIDE_OWN_INNER_LOOP

// A load with a mask is one operation, and with a shift two. So the low halves are read from two
// bytes earlier, where that stays within their cache line.
EBBTIDE_INLINE Floats load_weights(const uint32_t* pairs, int step, bool starts_line) {
  using Bytes = const char[sizeof(Words)];
  const char* bytes = reinterpret_cast<const char*>(pairs);
  Floats weights;
  if (step == 0 && starts_line) {
    asm volatile("vmovdqu %1, %0; vpslld $16, %0, %0"
                 : "=x"(weights)
                 : "m"(*reinterpret_cast<Bytes*>(bytes)));
  } else {
    asm volatile("vpand %1, %2, %0"
                 : "=x"(weights)
                 : "m"(*reinterpret_cast<Bytes*>(step == 0 ? bytes - 2 : bytes)),
                   "x"(Words{} + 0xffff0000u));
  }
  return weights;
}

EBBTIDE_INLINE Floats load_float16(const void* from) {
  Floats values;
  asm volatile("vcvtph2ps %1, %0"
               : "=x"(values)
               : "m"(*static_cast<const char(*)[sizeof(Halves)]>(from)));
  return values;
}

// The weights get fixed registers, or a tile of three rows spills a sum. All operands are read
// before those are set, because a sanitizer's call would overwrite them.
#define EBBTIDE_ACCUMULATE(Vector, code, input, ...)                \
  const Vector first = weights[0], second = weights[1];             \
  Vector first_sum = sums[0], second_sum = sums[1];                 \
  const auto* address = &(input);                                   \
  register Vector fixed_first asm("ymm12") = first;                 \
  register Vector fixed_second asm("ymm13") = second;               \
  asm volatile("vbroadcastss %4, %%ymm15;" code                     \
               : "+&x"(first_sum), "+&x"(second_sum)                \
               : "x"(fixed_first), "x"(fixed_second), "m"(*address) \
               : __VA_ARGS__);                                      \
  sums[0] = first_sum;                                              \
  sums[1] = second_sum

EBBTIDE_INLINE void accumulate_row(const float* pair, int step, const Floats (&weights)[2],
                                   Floats* sums) {
  EBBTIDE_ACCUMULATE(Floats, "vfmadd231ps %%ymm15, %2, %0; vfmadd231ps %%ymm15, %3, %1", pair[step],
                     "xmm15");
}

#define EBBTIDE_HALF_PRODUCTS

// The low bytes of the halves, or their high bytes, with their signs.
EBBTIDE_INLINE Ints load_bytes_as_halves(const uint32_t* words, int step) {
  const auto& both = *reinterpret_cast<const uint32_t(*)[kLanes]>(words);
  Ints halves;
  if (step == 0) {
    asm volatile("vmovdqu %1, %0; vpsllw $8, %0, %0; vpsraw $8, %0, %0" : "=x"(halves) : "m"(both));
  } else {
    asm volatile("vmovdqu %1, %0; vpsraw $8, %0, %0" : "=x"(halves) : "m"(both));
  }
  return halves;
}

// Adds the products of a pair of 16-bit inputs with the two halves of each lane. With both
// multiplications first, it is 3% quicker on Zen 3.
EBBTIDE_INLINE void accumulate_halves(const int16_t* pair, const Ints (&weights)[2], Ints* sums) {
  EBBTIDE_ACCUMULATE(Ints,
                     "vpmaddwd %2, %%ymm15, %%ymm14; vpmaddwd %3, %%ymm15, %%ymm15;"
                     "vpaddd %%ymm14, %0, %0; vpaddd %%ymm15, %1, %1",
                     *reinterpret_cast<const int16_t(*)[2]>(pair), "xmm14", "xmm15");
}

// Each byte of `indices`, which is below 16, picks one of the table's, which repeat after 16.
EBBTIDE_INLINE Words look_up_bytes(Words table, Words indices) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}

// The first factor of a product of bytes is unsigned, so signed inputs get this added.
constexpr int kInputBias = 128;

#ifdef EBBTIDE_VNNI

EBBTIDE_INLINE Ints dot_bytes(Ints a, Ints b, Ints sum) {
  return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
}

#else

EBBTIDE_INLINE Ints multiply_bytes(Ints a, Ints b) {
  return (Ints)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
}

EBBTIDE_INLINE Ints multiply_halves(Ints a, Ints b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

// `dot_bytes` and `dot_codes` for a row of a tile. They need all 16 registers.
#define EBBTIDE_OWN_INTEGER_LOOP

EBBTIDE_INLINE void accumulate_bytes(const int8_t* quad, const Ints (&weights)[2], Ints* sums) {
  static constexpr Ints kOnes = Ints{} + 0x00010001;
  asm volatile(
      "vbroadcastss %4, %%ymm15;"
      "vpmaddubsw %2, %%ymm15, %%ymm14; vpmaddwd %5, %%ymm14, %%ymm14; vpaddd %%ymm14, %0, %0;"
      "vpmaddubsw %3, %%ymm15, %%ymm15; vpmaddwd %5, %%ymm15, %%ymm15; vpaddd %%ymm15, %1, %1"
      : "+&x"(sums[0]), "+&x"(sums[1])
      : "x"(weights[0]), "x"(weights[1]), "m"(*reinterpret_cast<const int8_t(*)[4]>(quad)),
        "m"(kOnes)
      : "xmm14", "xmm15");
}

EBBTIDE_INLINE void accumulate_codes(const int8_t* quad, const Ints (&codes)[2], Ints* sums) {
  asm volatile(
      "vbroadcastss %4, %%ymm15;"
      "vpmaddubsw %%ymm15, %2, %%ymm14; vpmaddubsw %%ymm15, %3, %%ymm15;"
      "vpaddw %%ymm14, %0, %0; vpaddw %%ymm15, %1, %1"
      : "+&x"(sums[0]), "+&x"(sums[1])
      : "x"(codes[0]), "x"(codes[1]), "m"(*reinterpret_cast<const int8_t(*)[4]>(quad))
      : "xmm14", "xmm15");
}

#endif

}  // namespace ebbtide::EBBTIDE_ISA

#include "simd/widening.h"
#ifdef EBBTIDE_VNNI
#include "simd/byte_quads.h"
#else
#include "simd/byte_pairs.h"
#endif
