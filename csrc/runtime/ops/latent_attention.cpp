#include "runtime/ops/latent_attention.h"

#include <cstring>

#include "runtime/ops/linear.h"

namespace ebbtide {
namespace {

constexpr int kRowsPerTask = 2;

// A product writes whole panels. This is room for those that one head's outputs lie in.
int head_room(int num_outputs) {
  return round_up(num_outputs, kPanelWidth) + (num_outputs % kPanelWidth ? kPanelWidth : 0);
}

// Moves a head's outputs from their place among those panels. `to` may overlap them.
void move_head(const float* room, int head, int num_outputs, float* to) {
  const float* from = room + head * num_outputs % kPanelWidth;
  if (from != to) std::memmove(to, from, num_outputs * sizeof(float));
}

// Leaves the pairs' first elements, then their second ones, and zeros up to `padded_size`.
void apply_rope(const LatentLayer& latent, const float* from, const float* angles, int padded_size,
                float* to) {
  const int half = latent.rope_size / 2;
  const int step = latent.interleaved ? 2 : 1;
  const float* seconds = from + (latent.interleaved ? 1 : half);
  for (int pair = 0; pair < half; ++pair) {
    const float cosine = angles[pair];
    const float sine = angles[half + pair];
    to[pair] = from[pair * step] * cosine - seconds[pair * step] * sine;
    to[half + pair] = seconds[pair * step] * cosine + from[pair * step] * sine;
  }
  std::fill(to + latent.rope_size, to + padded_size, 0.0f);
}

// Kernels take rows that end in zeros.
void copy_padded(const float* from, int size, float* to) {
  std::fill(std::copy_n(from, size, to), to + round_up(size, kPanelWidth), 0.0f);
}

}  // namespace

int LatentLayer::floats_width() const {
  return num_heads * std::max(head_room(latent_size) + kMaxRopeSize, head_room(value_size));
}

int LatentLayer::activations_width() const {
  return num_heads * round_up(std::max(key_size, latent_size), kPanelWidth);
}

AttentionLayer LatentLayer::attention_layer(int block_size, int element_bytes, float scale) const {
  const KvLayer cache = {.block_size = block_size,
                         .num_kv_heads = 1,
                         .head_size = latent_size,
                         .element_bytes = element_bytes};
  AttentionLayer layer = {cache.as_latent(rope_size), num_heads, scale};
  layer.latent_query_stride = head_room(latent_size) + kMaxRopeSize;
  return layer;
}

void run_latent_write(Workers& workers, const Step& step, const Attention& attention,
                      const LatentLayer& latent) {
  const KvLayer& cache = attention.layer.cache;
  const Norm norm = {latent.norm_weight, nullptr, latent.latent_size, latent.epsilon};
  workers.run_rows(step.num_rows(false), 8, [&](int row) {
    const float* given = latent.latents.row<float>(row);
    float stored[kMaxHeadSize + kMaxRopeSize];
    copy_padded(given, latent.latent_size, stored);
    workers.kernels.normalize(norm, stored, NormResult::kFloats, stored);
    apply_rope(latent, given + latent.latent_size, attention.angles.row<float>(row),
               cache.rope_size, stored + cache.head_size);
    const TokenRow& token = step.rows[row];
    const int32_t* blocks = step.batch.blocks[attention.group].row(token.slot);
    workers.kernels.write_cache(attention.layer,
                                {stored, nullptr, blocks, token.position, token.is_last, 1});
  });
}

void LatentWave::project_queries() {
  const Kernels& kernels = workers_.kernels;
  const KvLayer& cache = attention_.layer.cache;
  const int query_size = latent_.key_size + latent_.rope_size;
  const int input_stride = round_up(latent_.key_size, kPanelWidth);
  const int output_stride = attention_.layer.latent_query_stride;
  workers_.run_rows(num_rows_, kRowsPerTask, [&](int row) {
    const float* query = attention_.qkv.row<float>(first_row_ + row);
    char* input = latent_.activations.row<char>(row);
    for (int head = 0; head < latent_.num_heads; ++head, query += query_size) {
      float padded[kMaxHeadSize];
      copy_padded(query, latent_.key_size, padded);
      kernels.to_activations(padded, input_stride, input);
      input += input_stride * kernels.activation_bytes;
    }
  });
  multiply_heads(latent_.key_up, latent_.latent_size, input_stride, output_stride);
  workers_.run_rows(num_rows_, kRowsPerTask, [&](int row) {
    const int index = first_row_ + row;
    const int step_row = attention_.outputs_only ? step_.batch.output_rows[index] : index;
    const float* angles = attention_.angles.row<float>(step_row);
    for (int head = 0; head < latent_.num_heads; ++head) {
      const float* given = attention_.qkv.row<float>(index) + head * query_size;
      float* query = latent_.floats.row<float>(row) + head * output_stride;
      move_head(query, head, latent_.latent_size, query);
      std::fill(query + latent_.latent_size, query + cache.head_size, 0.0f);
      apply_rope(latent_, given + latent_.key_size, angles, cache.rope_size,
                 query + cache.head_size);
    }
  });
}

void LatentWave::attend() {
  std::vector<QueryRun> runs;
  for (const QueryRun& run : attention_.outputs_only ? step_.output_runs : step_.all_runs) {
    const int first = std::max(run.first_result_row, first_row_);
    const int end = std::min(run.first_result_row + run.num_rows, first_row_ + num_rows_);
    const int position = run.first_position + first - run.first_result_row;
    const int row = first - first_row_;
    if (first < end) runs.push_back({run.slot, position, row, row, end - first});
  }
  Attention in_scratch = attention_;
  in_scratch.qkv = latent_.floats;
  in_scratch.output = latent_.activations;
  run_attention(workers_, step_, in_scratch, runs);
}

void LatentWave::project_results() {
  const int size = latent_.value_size;
  const int width = latent_.num_heads * size;
  multiply_heads(latent_.value_up, size, attention_.layer.cache.head_size, head_room(size));
  workers_.run_rows(num_rows_, kRowsPerTask, [&](int row) {
    float* results = latent_.floats.row<float>(row);
    for (int head = 0; head < latent_.num_heads; ++head) {
      move_head(results + head * head_room(size), head, size, results + head * size);
    }
    std::fill(results + width, results + round_up(width, kStripWidth), 0.0f);
    workers_.kernels.to_activations(results, width, attention_.output.row<char>(first_row_ + row));
  });
}

// Each head's part of the activations meets that head's rows of the weight, and goes to the floats.
void LatentWave::multiply_heads(const PackedMatrix& weight, int head_outputs, int input_stride,
                                int output_stride) {
  std::vector<Product> products;
  products.reserve(latent_.num_heads);
  for (int head = 0; head < latent_.num_heads; ++head) {
    const int first_panel = head * head_outputs / kPanelWidth;
    const int end_panel = divide_up((head + 1) * head_outputs, kPanelWidth);
    Linear linear = {weight, Epilogue::kStore, latent_.activations, latent_.floats};
    linear.input.data += head * input_stride * workers_.kernels.activation_bytes;
    linear.output.data += (head * output_stride - first_panel * kPanelWidth) * sizeof(float);
    products.push_back({linear, num_rows_, first_panel, end_panel});
  }
  run_products(workers_, products);
}

}  // namespace ebbtide
