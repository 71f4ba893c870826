// Rounds one token's activations to the bytes that meet integer weights.
#pragma once

#include "kernels/quantized/code_groups.h"
#include "kernels/quantized/rotation.h"

namespace ebbtide::EBBTIDE_ISA {

constexpr float kInputLimit = 127;

// Whether grouped weights are multiplied as bytes, by widened_matmul.h.
EBBTIDE_INLINE bool is_widened([[maybe_unused]] const WeightFormat& format) {
#ifdef EBBTIDE_WIDEN_CODES
  return format.rotated && format.group_size == 32 && !format.has_offsets;
#else
  return false;
#endif
}

// The scale needs the whole row. This many of its rotated blocks wait in L1 for it, and any more
// are rotated again.
constexpr int kKeptBlocks = 64;

// One of the two factors of a product carries kInputBias. If the weights do, the group has what
// takes it out again, and neighbours change places, as widened weights do.
template <bool kInputsAreBiased>
void quantize_row(const Activation* input, const PackedMatrix& weight, char* output) {
  const int num_blocks = weight.num_blocks();
  const auto read = [input, width = weight.num_inputs, rotated = weight.format.rotated](int index) {
    return read_block(input, width, index, rotated);
  };
  Block kept[kKeptBlocks];
  Floats magnitudes = {};
  for (int index = 0; index < num_blocks; ++index) {
    const Block block = read(index);
    magnitudes = block.largest_magnitudes(0, Block::kVectors, magnitudes);
    if (index < kKeptBlocks) kept[index] = block;
  }
  const float largest = max_of_lanes(magnitudes);
  const float factor = factor_to(kInputLimit, largest);
  Ints total = {};
  uint8_t* bytes = reinterpret_cast<uint8_t*>(output);
  for (int index = 0; index < num_blocks; ++index, bytes += kBlockInputs) {
    const Block block = index < kKeptBlocks ? kept[index] : read(index);
    for (int at = 0; at < kBlockInputs; ++at) {
      bytes[at] = uint8_t(nearest(block.values[at] * factor)) + kInputsAreBiased * kInputBias;
    }
    if constexpr (!kInputsAreBiased) {
      for (int at = 0; at < kBlockInputs; at += sizeof(WideHalves)) {
        const WideHalves pairs = load<WideHalves>(bytes + at);
        store(bytes + at, pairs << 8 | pairs >> 8);
      }
      unrolled<Block::kVectors>(EBBTIDE_EACH(at) {
        total += (Ints)(block.vector(at) * factor + kRounder) - (Ints)splat(kRounder);
      });
    }
  }
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
  store(bytes,
        InputGroup{largest / kInputLimit, int32_t(-sum * kInputBias), float(int32_t(sum)), 0});
}

// The sums of the first two bytes of each quad, and of the last two.
struct PairSums {
  int first;
  int second;
};

// Eight bytes at a time, made unsigned. The compiler would take them out of a vector one by one.
template <int kCount>
EBBTIDE_INLINE PairSums sum_pairs(const int8_t (&bytes)[kCount]) {
  constexpr uint64_t kEvenBytes = 0x00ff00ff00ff00ffu;
  uint64_t sums = 0;
  for (int at = 0; at < kCount; at += 8) {
    const uint64_t eight = load<uint64_t>(bytes + at) ^ 0x8080808080808080u;
    sums += (eight & kEvenBytes) + (eight >> 8 & kEvenBytes);
  }
  sums += sums >> 32;
  return {uint16_t(sums) - 64 * kCount, uint16_t(sums >> 16) - 64 * kCount};
}

// With zeros past the row's end.
inline Block gather_block(const Activation* input, const PackedMatrix& weight, int index) {
  const int32_t* order = weight.input_order + index * kBlockInputs;
  const int count = smaller(kBlockInputs, weight.num_inputs - index * kBlockInputs);
  Block block = {};
  for (int at = 0; at < count; ++at) block.values[at] = widened(input[order[at]]);
  return block;
}

template <int kGroupSize>
void quantize_groups(const Activation* input, const PackedMatrix& weight, char* output) {
  constexpr int kGroupVectors = kGroupSize / kLanes;
  const int middle_code = middle_of(weight.format);
  for (int index = 0; index < weight.num_blocks(); ++index) {
    const Block block = weight.input_order
                            ? gather_block(input, weight, index)
                            : read_block(input, weight.num_inputs, index, weight.format.rotated);
    for (int first = 0; first < kBlockInputs; first += kGroupSize) {
      const float largest = max_of_lanes(block.largest_magnitudes(first / kLanes, kGroupVectors));
      const float range = input_range_for<kGroupSize>(largest);
      const float factor = factor_to(kInputLimit, range), scale = range / kInputLimit;
      int8_t bytes[kGroupSize];
      for (int at = 0; at < kGroupSize; ++at) {
        bytes[at] = int8_t(nearest(block.values[first + at] * factor));
      }
      const auto [first_pairs, second_pairs] = sum_pairs(bytes);
      InputGroup group =
          input_group<kGroupSize>(scale, -middle_code * first_pairs, -middle_code * second_pairs);
      group.sum = scale * float(first_pairs + second_pairs);
      store(output, group);
      __builtin_memcpy(output + sizeof(InputGroup), bytes, kGroupSize);
      output += sizeof(InputGroup) + kGroupSize;
    }
  }
}

inline void quantize_inputs(const void* input, const PackedMatrix& weight, char* output) {
  const Activation* activations = static_cast<const Activation*>(input);
  if (!weight.format.is_grouped()) return quantize_row<true>(activations, weight, output);
  if (is_widened(weight.format)) return quantize_row<false>(activations, weight, output);
  if (weight.format.group_size == 16) return quantize_groups<16>(activations, weight, output);
  quantize_groups<32>(activations, weight, output);
}

}  // namespace ebbtide::EBBTIDE_ISA
