// What the kernels' tests share: checks, random data, and the instruction sets to run on.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <vector>

#include "kernels/kernels.h"

#define CHECK(condition, ...)                                           \
  do {                                                                  \
    if (condition) break;                                               \
    std::printf("%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
    __VA_OPT__(std::printf(__VA_ARGS__); std::puts("");)                \
    std::exit(1);                                                       \
  } while (false)

// Defines a test that runs once on each instruction set, with `kernels` in scope.
#define KERNEL_TEST(name)                    \
  void name(const Kernels& kernels);         \
  const Test registered_##name(#name, name); \
  void name(const Kernels& kernels)

namespace ebbtide::tests {

struct Test {
  Test(const char* name, std::function<void(const Kernels&)> body);
};

inline uint16_t to_bf16(float value) {
  int exponent;
  const double mantissa = std::frexp(value, &exponent);
  const float rounded = float(std::ldexp(std::nearbyint(mantissa * 256), exponent - 8));
  uint32_t bits;
  std::memcpy(&bits, &rounded, sizeof bits);
  return uint16_t(bits >> 16);
}

inline float from_bf16(uint16_t half) {
  const uint32_t bits = uint32_t(half) << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline float rounded(float value) { return from_bf16(to_bf16(value)); }

// To the nearest float16, by arithmetic. What is too large becomes the largest.
inline float rounded_to_float16(float value) {
  int exponent;
  std::frexp(value, &exponent);
  const double unit = std::ldexp(1.0, std::max(exponent - 11, -24));
  return float(std::clamp(std::nearbyint(value / unit) * unit, -65504.0, 65504.0));
}

// Normal values that bf16 holds exactly, so that every instruction set starts from the same ones.
inline std::vector<float> random_values(size_t count, unsigned seed, float spread = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, spread);
  std::vector<float> values(count);
  for (float& value : values) value = rounded(normal(random));
  return values;
}

// Rows as the kernels expect them. Whatever they are not promised holds NaN.
class Matrix {
 public:
  Matrix(int num_rows, int width, int element_bytes)
      : element_bytes_(element_bytes),
        stride_(size_t(round_up(width, kPanelWidth)) * element_bytes),
        bytes_(num_rows * stride_, char(0xff)) {}

  Matrix(const std::vector<float>& values, int width, int element_bytes)
      : Matrix(int(values.size()) / width, width, element_bytes) {
    for (int row = 0; row < int(values.size()) / width; ++row) {
      for (int column = 0; column < round_up(width, kStripWidth); ++column) {
        set(row, column, column < width ? values[size_t(row) * width + column] : 0);
      }
    }
  }

  Rows rows() { return {bytes_.data(), stride_}; }

  float at(int row, int column) {
    if (element_bytes_ == 2) return from_bf16(rows().row<uint16_t>(row)[column]);
    return rows().row<float>(row)[column];
  }

  void set(int row, int column, float value) {
    if (element_bytes_ == 2) {
      rows().row<uint16_t>(row)[column] = to_bf16(value);
    } else {
      rows().row<float>(row)[column] = value;
    }
  }

  // The relative error that storing a value may add.
  double rounding() const { return element_bytes_ == 2 ? 1.0 / 256 : 1e-6; }

 private:
  int element_bytes_;
  size_t stride_;
  std::vector<char> bytes_;
};

}  // namespace ebbtide::tests
