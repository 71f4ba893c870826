// x86's multiplications done lane by lane, as Intel's manual defines them, under the header that
// EBBTIDE_IMITATED_HEADER names. The compiler splits the wide vectors, so a CPU with only AVX2 can
// test the logic of the AVX-512, VNNI and AMX kernels.
#pragma once

#include <immintrin.h>

#include "kernels/kernels.h"

namespace ebbtide::EBBTIDE_ISA::imitation {

using Floats = float __attribute__((vector_size(64)));
using Words = uint32_t __attribute__((vector_size(64)));

__attribute__((noinline)) inline Floats fmadd(Floats a, Floats b, Floats sum) {
  for (int lane = 0; lane < 16; ++lane) sum[lane] = __builtin_fmaf(a[lane], b[lane], sum[lane]);
  return sum;
}

// The odd elements' product is added first, and each addition rounds.
__attribute__((noinline)) inline Floats dpbf16(Floats sum, Words a, Words b) {
  sum = fmadd((Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u), sum);
  return fmadd((Floats)(a << 16), (Floats)(b << 16), sum);
}

// Each Sum of the result is that of the products of the factors in its place, saturated.
template <class Sum, class First, class Second, class Vector>
__attribute__((noinline)) Vector sum_products(Vector a, Vector b) {
  constexpr size_t kTerms = sizeof(Sum) / sizeof(First);
  constexpr int64_t kLargest = (int64_t(1) << (8 * sizeof(Sum) - 1)) - 1;
  First firsts[sizeof(Vector) / sizeof(First)];
  Second seconds[sizeof(Vector) / sizeof(Second)];
  Sum sums[sizeof(Vector) / sizeof(Sum)];
  __builtin_memcpy(firsts, &a, sizeof a);
  __builtin_memcpy(seconds, &b, sizeof b);
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(Sum); ++lane) {
    int64_t sum = 0;
    for (size_t at = lane * kTerms; at < (lane + 1) * kTerms; ++at) sum += firsts[at] * seconds[at];
    sums[lane] = Sum(sum > kLargest ? kLargest : sum < -kLargest ? -kLargest - 1 : sum);
  }
  __builtin_memcpy(&a, sums, sizeof a);
  return a;
}

template <class First, class Second, class Vector>
__attribute__((noinline)) Vector add_products(Vector sum, Vector a, Vector b) {
  typedef uint32_t Lanes __attribute__((vector_size(sizeof(Vector))));
  return (Vector)((Lanes)sum + (Lanes)sum_products<int32_t, First, Second>(a, b));
}

__attribute__((noinline)) inline __m512i mulhi(__m512i a, __m512i b) {
  typedef int16_t Halves __attribute__((vector_size(64)));
  Halves high = {};
  for (int lane = 0; lane < 32; ++lane) high[lane] = ((Halves)a)[lane] * ((Halves)b)[lane] >> 16;
  return (__m512i)high;
}

// Within each 16 bytes. An index with its top bit set gives zero.
template <class Vector>
__attribute__((noinline)) Vector shuffle_bytes(Vector table, Vector indices) {
  uint8_t entries[sizeof(Vector)], bytes[sizeof(Vector)];
  __builtin_memcpy(entries, &table, sizeof table);
  __builtin_memcpy(bytes, &indices, sizeof indices);
  for (size_t at = 0; at < sizeof(Vector); ++at) {
    bytes[at] = bytes[at] & 0x80 ? 0 : entries[at / 16 * 16 + bytes[at] % 16];
  }
  __builtin_memcpy(&table, bytes, sizeof table);
  return table;
}

// To nearest, ties to even. Denormals become zero.
__attribute__((noinline)) inline auto cvtneps(Floats values) {
  typedef uint16_t Halves __attribute__((vector_size(32)));
  Halves rounded;
  for (int lane = 0; lane < 16; ++lane) {
    uint32_t bits = ((Words)values)[lane];
    if ((bits & 0x7f800000u) == 0) bits &= 0x80000000u;
    rounded[lane] = uint16_t((bits + 0x7fffu + (bits >> 16 & 1)) >> 16);
  }
  return rounded;
}

inline Words cvtne2ps(Floats high, Floats low) {
  const decltype(cvtneps(low)) halves[] = {cvtneps(low), cvtneps(high)};
  return __builtin_bit_cast(Words, halves);
}

__attribute__((noinline)) inline Floats cvtph(int /*mask*/, __m256i halves) {
  typedef uint16_t Halves __attribute__((vector_size(32)));
  Floats values;
  for (int lane = 0; lane < 16; ++lane) values[lane] = _cvtsh_ss(((Halves)halves)[lane]);
  return values;
}

// The matrix unit. It traps where the hardware would: on registers whose sizes do not match.
struct MatrixUnit {
  struct Config {
    uint8_t palette[16];
    uint16_t row_bytes[16];
    uint8_t num_rows[16];
  } config;
  char registers[8][16][64];

  void configure(const void* from) {
    *this = {};
    __builtin_memcpy(&config, from, sizeof config);
  }

  void load(int index, const void* from, size_t stride) {
    for (int row = 0; row < config.num_rows[index]; ++row) {
      const char* source = static_cast<const char*>(from) + row * stride;
      __builtin_memcpy(registers[index][row], source, config.row_bytes[index]);
    }
  }

  void store(int index, void* to, size_t stride) const {
    for (int row = 0; row < config.num_rows[index]; ++row) {
      char* target = static_cast<char*>(to) + row * stride;
      __builtin_memcpy(target, registers[index][row], config.row_bytes[index]);
    }
  }

  // Each word of a row of inputs meets a line of weights, in `add(sums, inputs, weights)`.
  template <class Add>
  __attribute__((noinline)) void multiply(int sums, int inputs, int weights, Add add) {
    const int num_lines = config.num_rows[weights];
    if (config.num_rows[sums] != config.num_rows[inputs] || num_lines == 0 ||
        config.row_bytes[inputs] != 4 * num_lines) {
      __builtin_trap();
    }
    for (int row = 0; row < config.num_rows[sums]; ++row) {
      Words total, line_words, row_words;
      __builtin_memcpy(&total, registers[sums][row], sizeof total);
      __builtin_memcpy(&row_words, registers[inputs][row], sizeof row_words);
      for (int line = 0; line < num_lines; ++line) {
        __builtin_memcpy(&line_words, registers[weights][line], sizeof line_words);
        total = add(total, Words{} + row_words[line], line_words);
      }
      __builtin_memcpy(registers[sums][row], &total, sizeof total);
    }
  }
};

inline thread_local MatrixUnit unit;

inline Words add_bf16(Words sum, Words a, Words b) { return (Words)dpbf16((Floats)sum, a, b); }

}  // namespace ebbtide::EBBTIDE_ISA::imitation

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 imitation::add_products<uint8_t, int8_t>
#define _mm512_dpbusd_epi32 imitation::add_products<uint8_t, int8_t>
#define _mm512_dpwssd_epi32 imitation::add_products<int16_t, int16_t>
#define _mm512_cvtneps_pbh imitation::cvtneps
#define _mm512_cvtne2ps_pbh imitation::cvtne2ps
#define _mm512_maskz_cvtph_ps imitation::cvtph
#define _mm512_mulhi_epi16 imitation::mulhi
#define _mm512_shuffle_epi8 imitation::shuffle_bytes
#define _mm512_fmadd_ps imitation::fmadd
#define _mm512_dpbf16_ps(sum, a, b) imitation::dpbf16(sum, (Words)(a), (Words)(b))
#define _mm512_maddubs_epi16 imitation::sum_products<int16_t, uint8_t, int8_t>
#define _mm512_madd_epi16 imitation::sum_products<int32_t, int16_t, int16_t>

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#undef _tile_dpbusd
#undef _tile_dpbsud
#define _tile_loadconfig imitation::unit.configure
#define _tile_storeconfig(to) __builtin_memcpy(to, &imitation::unit.config, 64)
#define _tile_loadd imitation::unit.load
#define _tile_stored imitation::unit.store
#define _tile_zero(index) __builtin_memset(imitation::unit.registers[index], 0, 1024)
#define _tile_dpbf16ps(...) imitation::unit.multiply(__VA_ARGS__, imitation::add_bf16)
#define _tile_dpbusd(...) \
  imitation::unit.multiply(__VA_ARGS__, imitation::add_products<uint8_t, int8_t, imitation::Words>)
#define _tile_dpbsud(...) \
  imitation::unit.multiply(__VA_ARGS__, imitation::add_products<int8_t, uint8_t, imitation::Words>)

#include EBBTIDE_IMITATED_HEADER
