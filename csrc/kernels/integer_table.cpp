// Compiled once for each instruction set, which EBBTIDE_ISA names.
#include EBBTIDE_SIMD_HEADER
// The kernels are written against the header above.
#include "kernels/probes.h"
#include "kernels/quantized/grouped_matmul.h"
#include "kernels/quantized/quantize_inputs.h"
#include "kernels/quantized/quantize_weights.h"
#ifdef EBBTIDE_WIDEN_CODES
#include "kernels/quantized/widened_matmul.h"
#endif

namespace ebbtide::EBBTIDE_ISA {
namespace {

void integer_matmul(const MatmulTask& task) {
#ifdef EBBTIDE_WIDEN_CODES
  if (is_widened(task.weight.format)) {
    return task.weight.format.bits == 4 ? matmul_widened_codes<4>(task)
                                        : matmul_widened_codes<5>(task);
  }
#endif
  task.weight.format.is_grouped() ? matmul_groups(task) : matmul_bytes(task);
}

// In multiples of the output's first word.
Block decode_block(const uint32_t* words, const WeightFormat& format) {
  const auto multiple = [&](int number) {
    const int index = number >> format.spans_blocks;
    return float(int16_t(words[(format.code_lines() + index / 2) * kStripWidth] >> index % 2 * 16));
  };
  Block block;
  for (int at = 0; at < kBlockInputs; ++at) {
    if (!format.is_grouped()) {
      block.values[at] = int8_t(words[at / 4 * kStripWidth] >> at % 4 * 8);
      continue;
    }
    const int group = at / format.group_size;
    const uint32_t* lines = words + group * format.group_lines() * kStripWidth;
    int code = 0;
    for_each_code_piece(
        format, at % format.group_size / 4, [&](int line, int shift, uint32_t mask) {
          code |= uint8_t((lines[line * kStripWidth] >> shift & mask) >> at % 4 * 8);
        });
    const int level = format.has_table ? format.levels[code] : code - format.middle();
    block.values[at] = multiple(group) * float(level);
    if (format.has_offsets) block.values[at] += multiple(format.block_groups() + group);
  }
  return block;
}

// `words` follow the header.
Block decode_table_block(const uint32_t* words, const WeightFormat& format, int index) {
  const int half = format.group_size / 2;
  Block block;
  for (int at = 0; at < kBlockInputs; ++at) {
    const int group = (index * kBlockInputs + at) / format.group_size;
    const int place = group % kScalesPerWord;
    const uint32_t* frame = words + group / kScalesPerWord * format.frame_lines() * kStripWidth;
    const uint32_t scale = (uint8_t(frame[0] >> 8 * place) << kScaleShift) + kScaleBias;
    const int line = 1 + place * format.group_lines() + at % half / 4;
    const int code = frame[line * kStripWidth] >> (at % 4 * 8 + at / half % 2 * 4) & 15;
    block.values[at] = float(int(__builtin_bit_cast(float, scale)) * format.levels[code]);
  }
  return block;
}

// Likewise.
Block decode_narrow_block(const uint32_t* words, const WeightFormat& format, int index) {
  const uint32_t* lines = words + format.block_start(index) * kStripWidth;
  const uint32_t* units = words + format.lines_of(index - index % format.span_blocks) * kStripWidth;
  Block block;
  for (int at = 0; at < kBlockInputs; ++at) {
    const int group = at / format.group_size;
    int code = 0;
    const auto add_piece = [&](int line, int shift, uint32_t mask, int half) {
      code |= uint8_t((lines[line * kStripWidth] >> (half + shift) & mask) >> at % 4 * 8);
    };
    for_each_narrow_piece(format.bits, group, at % format.group_size / 4, add_piece);
    const uint8_t multiples = lines[0] >> 8 * group;
    const int multiple = format.has_offsets ? multiples & 15 : int8_t(multiples);
    block.values[at] = load<float>(units) * float(multiple * (code - format.middle()));
    if (format.has_offsets) block.values[at] += load<float>(units + kStripWidth) * (multiples >> 4);
  }
  return block;
}

Block decode_any_block(const uint32_t* words, const WeightFormat& format, int index) {
  if (format.has_spans()) return decode_narrow_block(words, format, index);
  if (format.has_byte_scales()) return decode_table_block(words, format, index);
  return decode_block(words + format.lines_of(index) * kStripWidth, format);
}

void integer_embed(const PackedMatrix& table, int token, float* output) {
  const WeightFormat& format = table.format;
  const uint32_t* words = table.output(token);
  const float unit = load<float>(words);
  const uint32_t* blocks = words + format.header_lines() * kStripWidth;
  for (int index = 0; index < table.num_blocks(); ++index) {
    Block block = decode_any_block(blocks, format, index);
    if (format.rotated) block.rotate_back();
    for (int at = 0; at < kBlockInputs; ++at) {
      const int column = index * kBlockInputs + at;
      output[column] = column < table.num_inputs ? block.values[at] * unit : 0;
    }
  }
}

}  // namespace

extern const IntegerKernels integer_kernels = {
    .matmul = integer_matmul,
    .embed = integer_embed,
    .quantize_inputs = quantize_inputs,
    .round_to_bytes = round_to_bytes,
    .round_to_groups = round_to_groups,
    .int8_rate = int8_rate,
    .int4_rate = int4_rate,
};

}  // namespace ebbtide::EBBTIDE_ISA
