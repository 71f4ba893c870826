#include "runtime/step.h"

#include <stdexcept>

#include "runtime/sampling/sampler.h"

namespace ebbtide {

void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

Step::Step(const Batch& batch, int max_tokens, int max_outputs, int vocab_size) : batch(batch) {
  const size_t num_chunks = batch.slots.size();
  require(batch.starts.size() == num_chunks && batch.counts.size() == num_chunks,
          "the batch's slots, starts and counts differ in length");
  for (size_t chunk = 0; chunk < num_chunks; ++chunk) {
    const int slot = batch.slots[chunk];
    const int start = batch.starts[chunk];
    const int count = batch.counts[chunk];
    require(size_t(slot) < batch.tokens.num_slots, "a chunk's slot is out of range");
    require(start >= 0 && count > 0 && size_t(start) + count <= batch.tokens.width,
            "a chunk lies outside the table of tokens");
    const int first_row = int(rows.size());
    require(count <= max_tokens - first_row, "the batch has more tokens than the step allows");
    all_runs.push_back({slot, start, first_row, first_row, count});
    for (int position = start; position < start + count; ++position) {
      const int token = batch.tokens.row(slot)[position];
      require(token >= 0 && token < vocab_size, "a token id is outside the vocabulary");
      rows.push_back({slot, position, position == start + count - 1});
    }
  }

  require(batch.rope_positions.empty() || batch.rope_positions.size() == rows.size() * kRopeAxes,
          "the batch needs three RoPE positions for each token");
  int first_free_row = 0;
  for (const ImageRows& image : batch.images) {
    require(image.first_row >= first_free_row && image.num_rows > 0 &&
                image.num_rows <= int(rows.size()) - image.first_row,
            "an image's rows overlap another's, or lie outside the step");
    first_free_row = image.end_row();
    for (int row = image.first_row; row + 1 < image.end_row(); ++row) {
      require(!rows[row].is_last, "an image's rows lie in two chunks");
    }
  }

  const size_t num_outputs = batch.output_rows.size();
  require(num_outputs <= size_t(max_outputs), "the batch has more outputs than the step allows");
  require(batch.output_slots.size() == num_outputs && batch.output_targets.size() == num_outputs &&
              batch.output_num_top.size() == num_outputs,
          "the batch's output arrays differ in length");
  require(
      batch.output_masks.empty() || (batch.output_masks.size() == num_outputs &&
                                     batch.masks.width * kTokensPerMaskWord >= size_t(vocab_size)),
      "the batch's masks do not cover its outputs and the vocabulary");
  for (const int mask : batch.output_masks) {
    require(mask < int(batch.masks.num_slots), "an output's mask is out of range");
  }
  for (size_t output = 0; output < num_outputs; ++output) {
    const int row = batch.output_rows[output];
    require(size_t(row) < rows.size(), "an output row is out of range");
    require(size_t(batch.output_slots[output]) < batch.tokens.num_slots,
            "an output's slot is out of range");
    require(batch.output_targets[output] < vocab_size,
            "a token to score is outside the vocabulary");
    if (output > 0 && row == batch.output_rows[output - 1] + 1 && !rows[row - 1].is_last) {
      ++output_runs.back().num_rows;
    } else {
      output_runs.push_back({rows[row].slot, rows[row].position, row, int(output), 1});
    }
  }
}

}  // namespace ebbtide
