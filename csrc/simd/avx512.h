// AVX-512: 32 registers of 16 lanes. With the BF16 and VNNI extensions it has dot products too.
#pragma once

#include <immintrin.h>

#define EBBTIDE_LANES 16
#include "simd/vectors.h"

namespace ebbtide::EBBTIDE_ISA {

// 6 rows of a whole panel are 24 sums, which leaves four registers for weights.
constexpr int kTileRows = 6;
constexpr int tile_strips(int /*rows*/) { return 4; }

EBBTIDE_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  return _mm512_fmadd_ps(a, b, sum);
}

#ifdef EBBTIDE_DOT_PRODUCTS

// The instruction takes a pair of inputs at once, and both of its operands are bf16.
using Activation = uint16_t;
using Operand = Words;
constexpr int kStepsPerPair = 1;

EBBTIDE_INLINE Floats dot_pairs(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

EBBTIDE_INLINE Operand load_weights(const uint32_t* pairs, int /*step*/, bool /*starts_line*/) {
  return load<Words>(pairs);
}

template <int kCount>
EBBTIDE_INLINE void accumulate_row(const Activation* pair, int /*step*/,
                                   const Operand (&weights)[kCount], Floats* sums) {
  const Words input = Words{} + load<uint32_t>(pair);
  unrolled<kCount>(EBBTIDE_EACH(at) { sums[at] = dot_pairs(weights[at], input, sums[at]); });
}

EBBTIDE_INLINE void store_activations(Activation* to, Floats values) {
  store(to, _mm512_cvtneps_pbh(values));
}

EBBTIDE_INLINE void store_activations(Activation* to, Floats first, Floats second) {
  store(to, _mm512_cvtne2ps_pbh(second, first));
}

#else

// On Intel's cores, widening a vector of this size takes a turn of one of the two FMA ports.
#define EBBTIDE_WIDEN_SLABS

EBBTIDE_INLINE Floats load_float16(const void* from) {
  asm volatile("" ::: "memory");  // or the next step's are converted early, and spill sums
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
}

#endif

#define EBBTIDE_HALF_PRODUCTS

// The low bytes of the halves, or their high bytes, with their signs.
EBBTIDE_INLINE Ints load_bytes_as_halves(const uint32_t* words, int step) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Words))));
  asm volatile("" ::: "memory");  // loads the words again, since keeping them would spill sums
  const WideHalves halves = load<WideHalves>(words);
  return (Ints)((Signed)(step == 0 ? halves << 8 : halves) >> 8);
}

// Adds the products of a pair of 16-bit inputs with the two halves of each lane.
template <int kCount>
EBBTIDE_INLINE void accumulate_halves(const int16_t* pair, const Ints (&weights)[kCount],
                                      Ints* sums) {
  const __m512i input = (__m512i)(Ints{} + load<int32_t>(pair));
  unrolled<kCount>(EBBTIDE_EACH(at) {
#ifdef EBBTIDE_VNNI
    sums[at] = (Ints)_mm512_dpwssd_epi32((__m512i)sums[at], (__m512i)weights[at], input);
#else
    sums[at] = (Ints)((Words)sums[at] + (Words)_mm512_madd_epi16((__m512i)weights[at], input));
#endif
  });
}

// Each byte of `indices`, which is below 16, picks one of the table's, which repeat after 16.
EBBTIDE_INLINE Words look_up_bytes(Words table, Words indices) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}

// The first factor of a product of bytes is unsigned, so signed inputs get this added.
constexpr int kInputBias = 128;

#ifdef EBBTIDE_VNNI

// Vectors of this size widen codes about as fast as memory brings them.
#define EBBTIDE_WIDEN_CODES

// The high halves of the products of signed halves.
EBBTIDE_INLINE WideHalves high_products(WideHalves a, WideHalves b) {
  return (WideHalves)_mm512_mulhi_epi16((__m512i)a, (__m512i)b);
}

EBBTIDE_INLINE Ints dot_bytes(Ints a, Ints b, Ints sum) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
}

#else

EBBTIDE_INLINE Ints multiply_bytes(Ints a, Ints b) {
  return (Ints)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
}

EBBTIDE_INLINE Ints multiply_halves(Ints a, Ints b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#endif

}  // namespace ebbtide::EBBTIDE_ISA

#ifndef EBBTIDE_DOT_PRODUCTS
#include "simd/widening.h"
#endif
#ifdef EBBTIDE_VNNI
#include "simd/byte_quads.h"
#else
#include "simd/byte_pairs.h"
#endif
