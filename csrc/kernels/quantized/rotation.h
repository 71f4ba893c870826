// The orthogonal matrix that a block of inputs and its weights both go through: fixed changes of
// sign, and then a Hadamard transform. Without the signs, inputs that are all positive, as after a
// ReLU, would pile up in one place.
#pragma once

namespace ebbtide::EBBTIDE_ISA {

struct Block {
  static constexpr int kVectors = kBlockInputs / kLanes;

  EBBTIDE_INLINE void rotate() {
    change_signs();
    transform();
  }

  EBBTIDE_INLINE void rotate_back() {
    transform();
    change_signs();
  }

  EBBTIDE_INLINE Floats vector(int index) const { return load<Floats>(values + index * kLanes); }

  // Lane by lane, over `count` vectors from `first`, and `largest`.
  EBBTIDE_INLINE Floats largest_magnitudes(int first, int count, Floats largest = Floats{}) const {
    for (int index = first; index < first + count; ++index) {
      largest = larger((Floats)((Words)vector(index) & 0x7fffffffu), largest);
    }
    return largest;
  }

  alignas(64) float values[kBlockInputs];

 private:
  // With the factor that makes the transform orthonormal.
  struct Signs {
    constexpr Signs() {
      constexpr uint64_t kPattern = 0x9e3779b97f4a7c15u;
      for (int at = 0; at < kBlockInputs; ++at) factors[at] = kPattern >> at & 1 ? -0.125f : 0.125f;
    }
    float factors[kBlockInputs] = {};
  };

  EBBTIDE_INLINE void change_signs() {
    static constexpr Signs kSigns;
    unrolled<kVectors>(EBBTIDE_EACH(index) {
      store(values + index * kLanes, vector(index) * load<Floats>(kSigns.factors + index * kLanes));
    });
  }

  template <int kDistance = 1>
  static EBBTIDE_INLINE Floats transform_lanes(Floats own) {
    if constexpr (kDistance == kLanes) {
      return own;
    } else {
      Floats partner;
      Floats sign;
      unrolled<kLanes>(EBBTIDE_EACH(lane) {
        partner[lane] = own[lane ^ kDistance];
        sign[lane] = lane & kDistance ? -1 : 1;
      });
      return transform_lanes<2 * kDistance>(multiply_add(own, sign, partner));
    }
  }

  EBBTIDE_INLINE void transform() {
    Floats vectors[kVectors];
    unrolled<kVectors>(EBBTIDE_EACH(index) { vectors[index] = transform_lanes(vector(index)); });
    unrolled<__builtin_ctz(kVectors)>(EBBTIDE_EACH(stage) {
      unrolled<kVectors>(EBBTIDE_EACH(index) {
        const int partner = index ^ 1 << stage;
        if (partner < index) return;
        const Floats sum = vectors[index] + vectors[partner];
        vectors[partner] = vectors[index] - vectors[partner];
        vectors[index] = sum;
      });
    });
    unrolled<kVectors>(EBBTIDE_EACH(index) { store(values + index * kLanes, vectors[index]); });
  }
};

EBBTIDE_INLINE float widened(float value) { return value; }
EBBTIDE_INLINE float widened(uint16_t bf16) {
  return __builtin_bit_cast(float, uint32_t(bf16) << 16);
}

// A block of a row of floats or bf16, with zeros past the row's end.
template <class Element>
EBBTIDE_INLINE Block read_block(const Element* row, int width, int index, bool rotated) {
  Block block;
  const Element* from = row + index * kBlockInputs;
  const int left = width - index * kBlockInputs;
  if (left >= kBlockInputs) {
    for (int at = 0; at < kBlockInputs; ++at) block.values[at] = widened(from[at]);
  } else {
    for (int at = 0; at < kBlockInputs; ++at) block.values[at] = at < left ? widened(from[at]) : 0;
  }
  if (rotated) block.rotate();
  return block;
}

// Adding this leaves the nearest integer in a float's low bits, for magnitudes below 2^22.
constexpr float kRounder = 12582912.0f;

EBBTIDE_INLINE int32_t nearest(float value) {
  return int32_t(__builtin_bit_cast(uint32_t, value + kRounder) -
                 __builtin_bit_cast(uint32_t, kRounder));
}

// What takes values of up to `largest` to at most `limit`. Next to nothing counts as zero.
EBBTIDE_INLINE float factor_to(float limit, float largest) {
  return largest > 1e-30f ? limit / largest : 0;
}

}  // namespace ebbtide::EBBTIDE_ISA
