// How weights, and the inputs that meet integer weights, lie in memory.
#pragma once

#include <cstddef>
#include <cstdint>

#define EBBTIDE_INLINE inline __attribute__((always_inline))

namespace ebbtide {

// A line is a cache line: one 32-bit word for each output of a strip.
constexpr int kStripWidth = 16;
constexpr int kPanelStrips = 4;
constexpr int kPanelWidth = kPanelStrips * kStripWidth;
constexpr int kPairsMultiple = 4;  // the inputs are padded so that loops unroll with no tail
// Integer formats take their inputs in blocks, which are also what is rotated.
constexpr int kBlockInputs = 64;
constexpr int kBlockQuads = kBlockInputs / 4;
// A product's sums start from zero in each segment of its inputs, and the segments' sums are added
// in order. So threads can share a panel (split-K) and give the bits that one thread would.
constexpr int kMaxSegmentInputs = 512;
constexpr int kGroupedSegmentInputs = 256;

EBBTIDE_INLINE constexpr int divide_up(int value, int unit) { return (value + unit - 1) / unit; }
EBBTIDE_INLINE constexpr int round_up(int value, int unit) { return divide_up(value, unit) * unit; }

constexpr int kScalesPerWord = 4;  // in a format with byte scales
// Such a scale's byte, moved up by so many bits, and with this added, is a float32 of 0.5 to
// 30,720.
constexpr int kScaleShift = 20;
constexpr uint32_t kScaleBias = 126u << 23;

// What goes with the bytes of each group in a row of quantised inputs.
struct InputGroup {
  float scale;    // or what the instruction set's `input_group` makes of it
  int32_t start;  // what a sum starts from, so that codes count from their middle value
  float sum;      // of the group's values, for the weights' offsets; of a whole row, of its bytes
  int32_t unused;
};

// What the words of one output hold, in order.
//
//   bf16         Pairs of weights.
//   float16      A float scale, which is a power of two; then the weights. Here a line has no
//                pairs: it is the strip's 16 weights for one input, and then those for the next.
//   8 bits       A float scale; the sum of the weights; quads of signed bytes. Two neighbours
//                add up to at most 128 either way, so that x86's 16-bit multiply-add cannot
//                saturate.
//   4 to 6 bits  A float unit; then for each block its groups' codes, and as 16-bit multiples of
//                the unit their scales and then their offsets. A weight is
//                scale * (code - 2^(bits - 1)) + offset. If those two span the block, it has
//                one of each.
//   a table      A float unit; then for each four groups a word of their scales, and their 4-bit
//                codes. A weight is scale * levels[code]. A scale is a multiple of the unit, as a
//                float of 4 bits of exponent and 3 of fraction, rounded down to a whole number.
//   a wide table As 4 bits with no offsets, but a weight is scale * levels[code].
//   2 or 3 bits  A float of 1; then for each span a float unit of its scales, with 2 bits one of
//                its offsets, and its blocks. A block is a byte for each group, and their codes.
//                With 2 bits a weight is scale * code + offset, and the byte's halves are the
//                multiples of those two. With 3 it is scale * (code - 4), and the byte has a sign.
//   bounded      A float scale; then pairs of 16-bit integers, or quads of bytes that count from
//                128. bounded.h has their limits. They are for products alone, not for looking up.
struct WeightFormat {
  int bits = 16;
  int group_size = 0;  // inputs: 32 for 4 and 5 bits, 16 for the others, either with a table
  bool has_offsets = false;
  // Each block of weights, and of inputs, goes through one orthogonal matrix. That cancels in the
  // product, and spreads an outlier over the block, so that its neighbours keep their precision.
  bool rotated = false;
  bool has_table = false;
  // Unless the table is wide, from -16 to 15, as 5-bit codes are, so that x86's 16-bit sums of a
  // group cannot overflow.
  int8_t levels[16] = {};
  bool spans_blocks = false;  // a block's groups have the same scale and the same offset
  bool table_is_wide = false;
  int span_blocks = 0;  // with 2 or 3 bits: 1, 2 or 4
  bool is_float16 = false;
  bool is_bounded = false;

  bool operator==(const WeightFormat&) const = default;

  EBBTIDE_INLINE constexpr bool is_integer() const { return bits < 16 || is_bounded; }
  EBBTIDE_INLINE constexpr bool is_grouped() const { return bits < 8; }
  EBBTIDE_INLINE constexpr bool has_spans() const { return bits < 4; }
  EBBTIDE_INLINE constexpr bool has_byte_scales() const { return has_table && !table_is_wide; }
  // The kernels multiply unsigned bytes, in which this stands for zero.
  EBBTIDE_INLINE constexpr int middle() const {
    return has_table ? 16 : bits == 2 ? 0 : 1 << (bits - 1);
  }
  EBBTIDE_INLINE constexpr bool has_kernel() const {
    for (const int level : levels) {
      if (has_byte_scales() && (level < -middle() || level >= middle())) return false;
    }
    if (is_float16 && is_integer()) return false;
    if (is_bounded && (is_grouped() || rotated)) return false;
    if (spans_blocks && (bits != 4 || !has_offsets)) return false;
    if (has_spans() != (span_blocks != 0) || (table_is_wide && !has_table)) return false;
    if (has_table) {
      const bool has_groups = group_size == 32 || (group_size == 16 && !table_is_wide);
      return bits == 4 && !has_offsets && !rotated && has_groups;
    }
    if (has_spans()) {
      const bool divides_slab = span_blocks > 0 && 4 % span_blocks == 0;
      return bits == 3 - has_offsets && group_size == 16 && !rotated && divides_slab;
    }
    if (bits == 4 || bits == 5) return group_size == 32;
    return !has_offsets && (bits == 6 ? group_size == 16 : bits == 8 || bits == 16);
  }
  EBBTIDE_INLINE constexpr int header_lines() const {
    return is_grouped() || is_float16 || is_bounded ? 1 : is_integer() ? 2 : 0;
  }
  EBBTIDE_INLINE constexpr int code_lines() const { return 2 * bits; }  // of a block
  EBBTIDE_INLINE constexpr int group_lines() const { return group_size * bits / 32; }
  EBBTIDE_INLINE constexpr int block_groups() const { return kBlockInputs / group_size; }
  EBBTIDE_INLINE constexpr int block_lines() const {
    if (!is_grouped() || has_byte_scales()) return code_lines();
    if (has_spans()) return 1 + code_lines();
    return code_lines() + (block_groups() * (1 + has_offsets) >> spans_blocks) / 2;
  }
  // That so many blocks take, after the header.
  EBBTIDE_INLINE constexpr int lines_of(int num_blocks) const {
    const int own = num_blocks * block_lines();
    if (has_spans()) return own + divide_up(num_blocks, span_blocks) * unit_lines();
    return own + (has_byte_scales() ? divide_up(num_blocks * block_groups(), kScalesPerWord) : 0);
  }
  EBBTIDE_INLINE constexpr int unit_lines() const { return 1 + has_offsets; }  // of a span
  // Where this block of a format with spans starts, after the header.
  EBBTIDE_INLINE constexpr int block_start(int index) const {
    return index * block_lines() + (index / span_blocks + 1) * unit_lines();
  }
  // With byte scales: from one word of scales to the next.
  EBBTIDE_INLINE constexpr int frame_lines() const { return 1 + kScalesPerWord * group_lines(); }
  EBBTIDE_INLINE constexpr int lines_for(int num_inputs) const {
    if (!is_integer()) return header_lines() + round_up(divide_up(num_inputs, 2), kPairsMultiple);
    return header_lines() + lines_of(divide_up(num_inputs, kBlockInputs));
  }

  // A row of quantised inputs is its groups, or for 8 bits one group that spans it.
  EBBTIDE_INLINE constexpr int input_block_bytes() const {
    if (is_bounded) return bits == 8 ? kBlockInputs + 8 : 2 * kBlockInputs;
    return kBlockInputs + (is_grouped() ? block_groups() * int(sizeof(InputGroup)) : 0);
  }
  // An odd number of cache lines, so that a tile's rows fall in different cache sets.
  EBBTIDE_INLINE constexpr size_t input_stride(int num_inputs) const {
    const int bytes = divide_up(num_inputs, kBlockInputs) * input_block_bytes();
    return size_t(divide_up(bytes + sizeof(InputGroup), 64) | 1) * 64;
  }
};

// A group has fewer words than quads. Each of the first quads has the low bits of a word's bytes,
// where one AND finds it. The bits left over, word after word, make up the others. Calls
// `piece(word, shift, mask)` for the terms `word >> shift & mask` that this quad is the OR of.
template <class Piece>
EBBTIDE_INLINE void for_each_code_piece(const WeightFormat& format, int quad, const Piece& piece) {
  constexpr uint32_t kEachByte = 0x01010101u;
  const uint32_t code_mask = (1u << format.bits) - 1;
  if (quad < format.group_lines()) return piece(quad, 0, code_mask * kEachByte);
  const int spare_bits = 8 - format.bits;
  const int first_bit = (quad - format.group_lines()) * format.bits;
  for (int word = first_bit / spare_bits; word * spare_bits < first_bit + format.bits; ++word) {
    const int shift = format.bits + first_bit - word * spare_bits;
    piece(word, shift, ((0xffu & ~code_mask) >> shift & code_mask) * kEachByte);
  }
}

// The same for 2 and 3 bits, where the word counts from a block's start. Each group has a word of
// its own. With 3 bits it also has half of each byte of a word that it shares with a neighbour,
// which `piece` is to shift by its last argument first.
template <class Piece>
EBBTIDE_INLINE void for_each_narrow_piece(int bits, unsigned group, int quad, const Piece& piece) {
  constexpr uint32_t kEachByte = 0x01010101u;
  const unsigned own = 1 + group, shared = 5 + group / 2, half = group % 2 * 4;
  if (bits == 2) return piece(own, 2 * quad, 3 * kEachByte, 0u);
  if (quad < 2) return piece(own, 3 * quad, 7 * kEachByte, 0u);
  if (quad == 3) return piece(shared, 0, 7 * kEachByte, half);
  piece(own, 5, 6 * kEachByte, 0u);
  piece(shared, 3, kEachByte, half);
}

// Weights as [strip of the panel][panel][line][output of the strip], padded with zeros. A thread
// that goes from panel to panel so reads four sequential streams, which on Zen 3 come in at 38 GB/s
// where one comes in at 32. A panel of a gated matrix holds half a panel of gates and then their
// ups.
struct PackedMatrix {
  uint32_t* words = nullptr;
  const float* bias = nullptr;  // by output, or none
  int num_panels = 0;
  int num_inputs = 0;
  WeightFormat format = {};
  // Which input each place of a row is for, where the groups are not runs of neighbours. Only with
  // a grouped format, and not for embeddings.
  const int32_t* input_order = nullptr;

  EBBTIDE_INLINE int num_lines() const { return format.lines_for(num_inputs); }
  EBBTIDE_INLINE int num_blocks() const { return divide_up(num_inputs, kBlockInputs); }
  // Without groups they are nearly equal, and whole operands of the matrix unit.
  EBBTIDE_INLINE int segment_inputs() const {
    if (format.is_grouped()) return kGroupedSegmentInputs;
    return round_up(divide_up(num_inputs, num_segments()), kBlockInputs / (format.bits / 8));
  }
  EBBTIDE_INLINE int num_segments() const {
    return format.is_grouped() ? divide_up(num_inputs, kGroupedSegmentInputs)
                               : divide_up(num_inputs, kMaxSegmentInputs);
  }
  // From one strip of a panel to the next, in words.
  EBBTIDE_INLINE size_t strip_stride() const {
    return size_t(num_panels) * num_lines() * kStripWidth;
  }
  EBBTIDE_INLINE uint32_t* panel(int index) const {
    return words + size_t(index) * num_lines() * kStripWidth;
  }
  // Word w of this output is at [w * kStripWidth].
  EBBTIDE_INLINE uint32_t* output(int index) const {
    const int column = index % kPanelWidth;
    return panel(index / kPanelWidth) + column / kStripWidth * strip_stride() +
           column % kStripWidth;
  }
  // With float16: the bytes of this output's first weight. Each next one is half a line on.
  EBBTIDE_INLINE char* float16_output(int index) const {
    const int column = index % kStripWidth;
    uint32_t* first_line = output(index - column) + format.header_lines() * kStripWidth;
    return reinterpret_cast<char*>(first_line) + column * sizeof(uint16_t);
  }
};

}  // namespace ebbtide
