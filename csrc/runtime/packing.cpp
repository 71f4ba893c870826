#include "runtime/packing.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "kernels/encoder/bounded.h"

namespace ebbtide {
namespace {

// Copies `row_bytes` of each row to its output's words. It is a transposition, done in squares
// whose lines are read and written whole.
void scatter(const void* rows, size_t row_bytes, RowRun run, const PackedMatrix& matrix) {
  constexpr int kSide = kStripWidth;
  constexpr size_t kWordBytes = sizeof(uint32_t);
  const size_t whole_words = row_bytes / kWordBytes;
  for (int top = 0; top < run.num_rows; top += kSide) {
    const int height = std::min(kSide, run.num_rows - top);
    const char* sources[kSide];
    uint32_t* outputs[kSide];
    for (int row = 0; row < height; ++row) {
      sources[row] = static_cast<const char*>(rows) + (top + row) * row_bytes;
      outputs[row] = matrix.output(run.placement.output_of(run.first_row + top + row));
    }
    for (size_t left = 0; left < whole_words; left += kSide) {
      const size_t right = std::min(whole_words, left + kSide);
      for (int row = 0; row < height; ++row) {
        const char* source = sources[row];
        uint32_t* output = outputs[row];
        for (size_t word = left; word < right; ++word) {
          std::memcpy(output + word * kStripWidth, source + word * kWordBytes, kWordBytes);
        }
      }
    }
    if (row_bytes % kWordBytes == 0) continue;
    for (int row = 0; row < height; ++row) {
      std::memcpy(outputs[row] + whole_words * kStripWidth, sources[row] + whole_words * kWordBytes,
                  row_bytes % kWordBytes);
    }
  }
}

// As `scatter`, for float16. `scale_of(row)` goes into the header.
template <class ScaleOf>
void scatter_float16(const uint16_t* rows, const ScaleOf& scale_of, RowRun run,
                     const PackedMatrix& matrix) {
  constexpr size_t kSide = 64;  // inputs, whose lines stay in L1 until each row has been there
  constexpr size_t kInputBytes = kStripWidth * sizeof(uint16_t);
  const size_t width = matrix.num_inputs;
  std::vector<char*> outputs(run.num_rows);
  for (int row = 0; row < run.num_rows; ++row) {
    const int output = run.placement.output_of(run.first_row + row);
    *matrix.output(output) = std::bit_cast<uint32_t>(scale_of(row));
    outputs[row] = matrix.float16_output(output);
  }
  for (size_t left = 0; left < width; left += kSide) {
    const size_t right = std::min(width, left + kSide);
    for (int row = 0; row < run.num_rows; ++row) {
      char* output = outputs[row];
      for (size_t input = left; input < right; ++input) {
        std::memcpy(output + input * kInputBytes, rows + row * width + input, sizeof(uint16_t));
      }
    }
  }
}

// Calls `encode(row, words)` to fill each row's zeroed words, and puts them in place.
template <class Encode>
void pack_encoded(RowRun run, const PackedMatrix& matrix, const Encode& encode) {
  const size_t num_lines = matrix.num_lines();
  std::vector<uint32_t> words;
  for (int top = 0; top < run.num_rows; top += kStripWidth) {
    const int height = std::min(kStripWidth, run.num_rows - top);
    words.assign(height * num_lines, 0);
    for (int row = 0; row < height; ++row) encode(top + row, &words[row * num_lines]);
    const RowRun strip = {run.first_row + top, height, run.placement};
    scatter(words.data(), num_lines * sizeof(uint32_t), strip, matrix);
  }
}

template <int kBits, int kGroupSize>
void encode_codes(const uint8_t* codes, uint32_t* words) {
  for (int quad = 0; quad < kGroupSize / 4; ++quad) {
    uint32_t four;
    std::memcpy(&four, codes + 4 * quad, sizeof four);
    for_each_code_piece({kBits, kGroupSize}, quad, [&](int word, int shift, uint32_t mask) {
      words[word] |= (four & mask) << shift;
    });
  }
}

using CodeEncoder = void (*)(const uint8_t* codes, uint32_t* words);  // of one group

CodeEncoder code_encoder(const WeightFormat& format) {
  if (format.bits == 4) return encode_codes<4, 32>;
  return format.bits == 5 ? encode_codes<5, 32> : encode_codes<6, 16>;
}

// A last block with too few groups keeps scales of zero for the rest.
void encode_groups(const uint8_t* codes, const float* scales, const float* offsets, int num_groups,
                   const WeightFormat& format, CodeEncoder encode, uint32_t* words) {
  constexpr float kLargestMultiple = 32767;
  float largest = 0;
  for (int group = 0; group < num_groups; ++group) {
    largest = std::max({largest, std::abs(scales[group]), offsets ? std::abs(offsets[group]) : 0});
  }
  words[0] = std::bit_cast<uint32_t>(largest / kLargestMultiple);

  const int block_groups = format.block_groups();
  const int group_bytes = format.group_size >> format.has_table;
  uint32_t* block = words + format.header_lines();
  const auto put_multiple = [&](int number, float value) {
    const int index = number >> format.spans_blocks;
    const long multiple = largest > 0 ? std::lrint(value / largest * kLargestMultiple) : 0;
    block[format.code_lines() + index / 2] |= uint32_t(uint16_t(multiple)) << index % 2 * 16;
  };
  for (int first = 0; first < num_groups; first += block_groups, block += format.block_lines()) {
    const int count = std::min(block_groups, num_groups - first);
    for (int group = 0; group < count; ++group, codes += group_bytes) {
      encode(codes, block + group * format.group_lines());
      put_multiple(group, scales[first + group]);
      if (offsets) put_multiple(block_groups + group, offsets[first + group]);
    }
  }
}

// The unit is `factor` times a power of two, so that the scales' own bits serve.
void encode_table_scales(const float* scales, int num_groups, float factor,
                         const WeightFormat& format, uint32_t* words) {
  constexpr int kOctave = 1 << 23;   // in a float's bits
  constexpr int kLargestPower = 14;  // of a multiple
  int largest = 0;
  for (int group = 0; group < num_groups; ++group) {
    largest = std::max(largest, std::bit_cast<int>(scales[group]));
  }
  const int unit = std::max(largest / kOctave - kLargestPower, 0) * kOctave;
  words[0] = std::bit_cast<uint32_t>(std::bit_cast<float>(unit) * factor);
  uint32_t* frames = words + format.header_lines();
  for (int group = 0; group < num_groups; ++group) {
    const int above_half = std::max(std::bit_cast<int>(scales[group]) - unit + kOctave, 0);
    frames[group / kScalesPerWord * format.frame_lines()] |= uint32_t(above_half >> kScaleShift)
                                                             << group % kScalesPerWord * 8;
  }
}

// Gives a group the order that the kernels read, where a byte's codes are half a group apart.
template <int kGroupSize>
void part_neighbours(const uint8_t* codes, uint32_t* words) {
  using Bytes = uint8_t __attribute__((vector_size(8)));
  using Pairs = uint16_t __attribute__((vector_size(16)));
  uint64_t halves[2] = {};  // GCC 12 for Arm crashes on a copy into part of a vector
  std::memcpy(&halves[0], codes, kGroupSize / 4);
  std::memcpy(&halves[1], codes + kGroupSize / 4, kGroupSize / 4);
  const Pairs first = __builtin_convertvector((Bytes)halves[0], Pairs);
  const Pairs second = __builtin_convertvector((Bytes)halves[1], Pairs);
  const Pairs parted = ((first | first << 4) & 0x0f0f) | ((second << 4 | second << 8) & 0xf0f0);
  std::memcpy(words, &parted, kGroupSize / 2);
}

template <int kGroupSize>
void copy_codes(const uint8_t* codes, uint32_t* words) {
  std::memcpy(words, codes, kGroupSize / 2);
}

template <int kGroupSize>
void encode_table_codes(const uint8_t* codes, bool are_neighbours, int num_groups,
                        uint32_t* words) {
  constexpr WeightFormat kFormat = {.bits = 4, .group_size = kGroupSize, .has_table = true};
  for (int group = 0; group < num_groups; ++group, codes += kGroupSize / 2) {
    uint32_t* frame =
        words + kFormat.header_lines() + group / kScalesPerWord * kFormat.frame_lines();
    uint32_t* to = frame + 1 + group % kScalesPerWord * kFormat.group_lines();
    if (are_neighbours) {
      part_neighbours<kGroupSize>(codes, to);
    } else {
      copy_codes<kGroupSize>(codes, to);
    }
  }
}

template <int kBits>
void encode_narrow_block(const uint8_t* codes, const float* scales, const float* offsets,
                         uint32_t* block) {
  for (int group = 0; group < 4; ++group) {
    const int multiples = int(scales[group]) | (offsets ? int(offsets[group]) << 4 : 0);
    block[0] |= uint32_t(uint8_t(multiples)) << 8 * group;
    for (int quad = 0; quad < 4; ++quad, codes += 4) {
      uint32_t four;
      std::memcpy(&four, codes, sizeof four);
      for_each_narrow_piece(kBits, group, quad, [&](int word, int shift, uint32_t mask, int half) {
        block[word] |= (four & mask) << (half + shift);
      });
    }
  }
}

// The least scale at which a row's weights fit their integers, and their lengths the bounds.
// `weights` are whole blocks.
float bounded_scale(const std::vector<float>& weights, int bits) {
  double squares = 0;
  float largest = 0, largest_squares = 0;  // of an element, and of half a block
  for (size_t first = 0; first < weights.size(); first += kBlockInputs) {
    float sums[4] = {}, sizes[4] = {};
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      for (int at = 0; at < 4; ++at) {
        const float weight = weights[first + 4 * quad + at];
        sums[at] += weight * weight;
        sizes[at] = std::max(sizes[at], std::abs(weight));
      }
    }
    squares += sums[0] + sums[1] + sums[2] + sums[3];
    largest = std::max({largest, sizes[0], sizes[1], sizes[2], sizes[3]});
    largest_squares = std::max({largest_squares, sums[0] + sums[1], sums[2] + sums[3]});
  }
  if (bits == 8) {
    const float limit = length_before_rounding(kByteWeightsLength, kBlockInputs / 2);
    return std::max(largest / INT8_MAX, std::sqrt(largest_squares) / limit);
  }
  const float limit = length_before_rounding(kHalfWeightsLength, int(weights.size()));
  return std::max(float(std::sqrt(squares)) / limit, largest / INT16_MAX);
}

void pack_bounded(const float* rows, RowRun run, const PackedMatrix& matrix) {
  std::vector<float> weights(matrix.num_blocks() * kBlockInputs);
  pack_encoded(run, matrix, [&](size_t row, uint32_t* words) {
    std::copy_n(rows + row * matrix.num_inputs, matrix.num_inputs, weights.begin());
    // The floor covers weights whose squares are too small for a float.
    const float scale = std::max(bounded_scale(weights, matrix.format.bits), 1e-20f);
    words[0] = std::bit_cast<uint32_t>(scale);
    // Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
    const auto code = [factor = 1 / scale](float weight) {
      return std::bit_cast<uint32_t>(weight * factor + 12582912.0f);
    };
    char* bytes = reinterpret_cast<char*>(words + matrix.format.header_lines());
    if (matrix.format.bits == 8) {
      std::ranges::transform(weights, bytes,
                             [&](float weight) { return char(code(weight) + kByteWeightBias); });
      return;
    }
    for (const float weight : weights) {
      const uint16_t half = uint16_t(code(weight));
      bytes = static_cast<char*>(std::memcpy(bytes, &half, sizeof half)) + sizeof half;
    }
  });
}

}  // namespace

void pack_rows(const Kernels& kernels, const uint16_t* rows, RowRun run,
               const PackedMatrix& matrix) {
  const WeightFormat& format = matrix.format;
  const size_t width = matrix.num_inputs;
  const size_t padded_width = matrix.num_blocks() * kBlockInputs;
  if (format.is_float16)
    return scatter_float16(
        rows, [](int) { return 1.0f; }, run, matrix);
  if (!format.is_integer()) return scatter(rows, width * sizeof(uint16_t), run, matrix);
  if (!format.is_grouped()) {
    return pack_encoded(run, matrix, [&](int row, uint32_t* words) {
      int8_t* bytes = reinterpret_cast<int8_t*>(words + format.header_lines());
      const float scale =
          kernels.integers->round_to_bytes(rows + row * width, width, format.rotated, bytes);
      words[0] = std::bit_cast<uint32_t>(scale);
      words[1] = std::accumulate(bytes, bytes + padded_width, 0);
    });
  }
  std::vector<uint8_t> codes(padded_width);
  std::vector<float> scales(padded_width / format.group_size);
  pack_encoded(run, matrix, [&](int row, uint32_t* words) {
    kernels.integers->round_to_groups(rows + row * width, width, format, codes.data(),
                                      scales.data());
    encode_groups(codes.data(), scales.data(), nullptr, scales.size(), format, code_encoder(format),
                  words);
  });
}

void pack_floats(const Kernels& kernels, const float* rows, RowRun run,
                 const PackedMatrix& matrix) {
  if (matrix.format.is_bounded) return pack_bounded(rows, run, matrix);
  const size_t width = matrix.num_inputs;
  std::vector<uint16_t> rounded(run.num_rows * width);
  std::vector<float> scales(run.num_rows);
  for (int row = 0; row < run.num_rows; ++row) {
    scales[row] = kernels.round_to_float16(rows + row * width, width, &rounded[row * width]);
  }
  scatter_float16(
      rounded.data(), [&](int row) { return scales[row]; }, run, matrix);
}

void pack_groups(const uint8_t* codes, const float* scales, const float* offsets, RowRun run,
                 const PackedMatrix& matrix) {
  const size_t width = matrix.num_inputs;
  const size_t num_groups = width / matrix.format.group_size;
  pack_encoded(run, matrix, [&](int row, uint32_t* words) {
    encode_groups(codes + row * width, scales + row * num_groups,
                  offsets ? offsets + row * num_groups : nullptr, num_groups, matrix.format,
                  code_encoder(matrix.format), words);
  });
}

void pack_spans(const uint8_t* codes, const float* scales, const float* offsets, const float* units,
                RowRun run, const PackedMatrix& matrix) {
  const WeightFormat& format = matrix.format;
  const int num_blocks = matrix.num_blocks(), num_units = format.unit_lines();
  const auto encode = format.bits == 2 ? encode_narrow_block<2> : encode_narrow_block<3>;
  pack_encoded(run, matrix, [&](size_t row, uint32_t* words) {
    words[0] = std::bit_cast<uint32_t>(1.0f);
    for (int index = 0; index < num_blocks; ++index) {
      const size_t number = row * num_blocks + index, group = number * format.block_groups();
      uint32_t* block = words + format.header_lines() + format.block_start(index);
      if (index % format.span_blocks == 0) {
        std::memcpy(block - num_units, units + number * num_units, num_units * sizeof(float));
      }
      encode(codes + number * kBlockInputs, scales + group, offsets ? offsets + group : nullptr,
             block);
    }
  });
}

void pack_table_groups(const uint8_t* codes, bool are_neighbours, const float* scales,
                       const float* factors, RowRun run, const PackedMatrix& matrix) {
  const WeightFormat& format = matrix.format;
  const int num_groups = matrix.num_inputs / format.group_size;
  const auto encode = format.group_size == 16 ? encode_table_codes<16> : encode_table_codes<32>;
  pack_encoded(run, matrix, [&](size_t row, uint32_t* words) {
    const float factor = factors ? factors[row] : 1;
    const uint8_t* row_codes = codes + row * (matrix.num_inputs / 2);
    const float* row_scales = scales + row * num_groups;
    if (format.table_is_wide) {
      encode_groups(row_codes, row_scales, nullptr, num_groups, format,
                    are_neighbours ? part_neighbours<32> : copy_codes<32>, words);
      words[0] = std::bit_cast<uint32_t>(std::bit_cast<float>(words[0]) * factor);
      return;
    }
    encode_table_scales(row_scales, num_groups, factor, format, words);
    encode(row_codes, are_neighbours, num_groups, words);
  });
}

}  // namespace ebbtide
