// The KV cache in float16: a format as those of kv_formats.h, with lines that have no pairs.
#pragma once

#include "kernels/attention/kv_formats.h"
#include "kernels/attention/latent_products.h"
#include "kernels/matmul/float16.h"

namespace ebbtide::EBBTIDE_ISA {

#ifdef EBBTIDE_FLOAT16

struct Float16Cache : FloatCache {
  using Products = Float16Products;

  // Values are multiplied two tokens at a time, and zero times a stale NaN would be NaN. So the
  // last token of a sequence zeroes the other of its pair.
  static void write(const KvLayer& cache, const float* key, const float* value, uint32_t* tile,
                    int token, bool is_last) {
    write_key(cache, key, tile, token);
    for (int start = 0; start < cache.padded_head_size(); start += kLanes) {
      char* to = value_in(tile + cache.half_tile(), cache.padded_head_size(), token, start);
      store(to, round_to_float16(load_head(value, start, cache.head_size)));
      if (is_last && token % 2 == 0) store(to + kHalfLineBytes, Halves{});
    }
  }

  static void write_latent(const KvLayer& cache, const float* latent, uint32_t* tile, int token,
                           bool is_last) {
    write_key(cache, latent, tile, token);
    write_key(cache.rope_part(), latent + cache.head_size, tile + cache.half_tile(), token);
    if (!is_last || token % 2 != 0) return;
    for (int element = 0; element < cache.head_size; ++element) {
      store(reinterpret_cast<char*>(tile) + key_offset(token + 1, element), uint16_t{});
    }
  }

  // As `KeysAsValues`, in squares of 8 tokens by 8 elements.
  struct Converter {
    static constexpr int kWords = kPanelWidth * kTileTokens / 2;
    static constexpr int kSide = 8;
    typedef uint16_t Side __attribute__((vector_size(kSide * sizeof(uint16_t))));

    template <bool kIsSecond>
    struct Zip {
      static constexpr uint16_t source(int lane) {
        return uint16_t(lane % 2 * kSide + lane / 2 + kIsSecond * kSide / 2);
      }
    };

    static EBBTIDE_INLINE void convert(const uint32_t* keys, uint32_t* values) {
      const char* from = reinterpret_cast<const char*>(keys);
      for (int element = 0; element < kPanelWidth; element += kSide) {
        for (int token = 0; token < kTileTokens; token += kSide) {
          Side square[kSide];
          unrolled<kSide>(EBBTIDE_EACH(at) {
            square[at] = load<Side>(from + key_offset(token, element + at));
          });
          transpose(square);
          unrolled<kSide>(EBBTIDE_EACH(at) {
            store(value_in(values, kPanelWidth, token + at, element), square[at]);
          });
        }
      }
    }

    // Interleaving the upper rows with the lower ones, three times over, transposes them.
    static EBBTIDE_INLINE void transpose(Side (&square)[kSide]) {
      unrolled<3>(EBBTIDE_EACH(/*round*/) {
        Side zipped[kSide];
        unrolled<kSide / 2>(EBBTIDE_EACH(at) {
          constexpr auto kAll = std::make_integer_sequence<int, kSide>();
          zipped[2 * at] = shuffled<Zip<false>>(square[at], square[at + kSide / 2], kAll);
          zipped[2 * at + 1] = shuffled<Zip<true>>(square[at], square[at + kSide / 2], kAll);
        });
        unrolled<kSide>(EBBTIDE_EACH(at) { square[at] = zipped[at]; });
      });
    }
  };

 private:
  // In bytes.
  static EBBTIDE_INLINE size_t key_offset(int token, int element) {
    return element * kHalfLineBytes + token * sizeof(uint16_t);
  }

  static EBBTIDE_INLINE char* value_in(uint32_t* values, int padded_size, int token, int element) {
    const int column = element % kStripWidth;
    char* line = reinterpret_cast<char*>(values + token / 2 * padded_size + element - column);
    return line + token % 2 * kHalfLineBytes + column * sizeof(uint16_t);
  }

  static void write_key(const KvLayer& cache, const float* key, uint32_t* tile, int token) {
    char* bytes = reinterpret_cast<char*>(tile);
    for (int start = 0; start < cache.padded_head_size(); start += kLanes) {
      const Halves rounded = round_to_float16(load_head(key, start, cache.head_size));
      for (int lane = 0; lane < kLanes; ++lane) {
        store(bytes + key_offset(token, start + lane), rounded[lane]);
      }
    }
  }
};

template <>
struct ConverterOf<Float16Cache> : Float16Cache::Converter {};

#endif

// Calls `work.operator()<Format>()` with the cache's format.
template <class Work>
EBBTIDE_INLINE auto with_format(const KvLayer& cache, Work&& work) {
#ifdef EBBTIDE_FLOAT16
  if (cache.is_float16) return work.template operator()<Float16Cache>();
#endif
  if (cache.has_scales()) return work.template operator()<Int8Cache>();
  return work.template operator()<Bf16Cache>();
}

}  // namespace ebbtide::EBBTIDE_ISA
