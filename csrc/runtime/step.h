// One step's batch, and where each of its rows belongs. `StepBatch` in Python explains the fields.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace ebbtide {

// Rows by slot.
struct Table {
  const int32_t* data = nullptr;
  size_t num_slots = 0;
  size_t width = 0;

  const int32_t* row(int slot) const { return data + slot * width; }
};

// Where a cache group's blocks lie.
struct CacheRegion {
  char* data;
  size_t size;
  size_t page_bytes;
  size_t block_bytes;
  int blocks_per_page;

  int64_t num_blocks() const {
    const size_t in_last_page = std::min(size % page_bytes / block_bytes, size_t(blocks_per_page));
    return size / page_bytes * blocks_per_page + in_last_page;
  }
  char* block(int id) const {
    return data + id / blocks_per_page * page_bytes + id % blocks_per_page * block_bytes;
  }
};

constexpr int kNoState = -1;

// All empty for a model without recurrent layers.
struct StateRows {
  std::span<const int32_t> sources;
  std::span<const int32_t> targets;
  std::span<const int32_t> num_drafts;
  std::span<const int32_t> num_replayed;
  std::span<const int32_t> checkpoint_rows;
  std::span<const int32_t> checkpoint_blocks;
};

// Contiguous rows that the caller owns.
struct HiddenRows {
  float* data = nullptr;
  size_t num_rows = 0;
  size_t width = 0;
};

struct ImageRows {
  int first_row;
  int num_rows;
  const float* encoded;
  size_t width;

  int end_row() const { return first_row + num_rows; }
};

constexpr int kRopeAxes = 3;

struct Batch {
  Table tokens;
  std::vector<Table> blocks;
  std::span<const int32_t> slots;
  std::span<const int32_t> starts;
  std::span<const int32_t> counts;
  std::span<const int32_t> output_rows;
  std::span<const int32_t> output_slots;
  std::span<const int32_t> output_targets;
  std::span<const int32_t> output_num_top;
  // `TokenMasks` in Python. Both are empty in a step that has none.
  std::span<const int32_t> output_masks = {};
  Table masks = {};
  StateRows states = {};
  HiddenRows hidden_input = {};
  HiddenRows hidden_output = {};
  std::span<const int32_t> adapters = {};  // by chunk; empty if none has one
  std::vector<ImageRows> images = {};
  std::span<const int32_t> rope_positions = {};  // [rows][kRopeAxes], or empty

  const int32_t* mask_of(int output) const {
    return output_masks.empty() || output_masks[output] < 0 ? nullptr
                                                            : masks.row(output_masks[output]);
  }
};

struct TokenRow {
  int slot;
  int position;
  bool is_last;  // of its chunk
};

// Consecutive positions of one sequence that attend, and the rows that their results go to.
struct QueryRun {
  int slot;
  int first_position;
  int first_row;
  int first_result_row;
  int num_rows;
  int image_end = 0;  // if they are an image's that see one another, the position after its last
};

struct Step {
  // Throws std::invalid_argument if the batch points outside its tables or passes the limits.
  Step(const Batch& batch, int max_tokens, int max_outputs, int vocab_size);

  int num_rows(bool outputs_only) const {
    return int(outputs_only ? batch.output_rows.size() : rows.size());
  }

  const Batch& batch;
  std::vector<TokenRow> rows;
  std::vector<QueryRun> all_runs;
  std::vector<QueryRun> output_runs;
};

// Throws std::invalid_argument with the complaint unless the condition holds.
void require(bool condition, const char* complaint);

}  // namespace ebbtide
