#include "runtime/attention.h"

#include <cmath>

namespace ebbtide {
namespace {

// With fewer tasks than this for each thread, the threads would finish far apart.
constexpr int kEnoughTasksPerThread = 4;

std::vector<AttentionTask> plan_tasks(const Step& step, const Attention& attention) {
  const AttentionLayer& layer = attention.layer;
  const int group_size = layer.heads_per_kv();
  std::vector<AttentionTask> tasks;
  for (const QueryRun& run : attention.outputs_only ? step.output_runs : step.all_runs) {
    const int num_queries = run.num_rows * group_size;
    const int first_row = attention.qkv_outputs_only ? run.first_result_row : run.first_row;
    for (int head = 0; head < layer.cache.num_kv_heads; ++head) {
      for (int first = 0; first < num_queries; first += kMaxAttentionRows) {
        const int count = std::min(kMaxAttentionRows, num_queries - first);
        const int first_position = run.first_position + first / group_size;
        const int last_position = run.first_position + (first + count - 1) / group_size;
        tasks.push_back({
            .qkv = attention.qkv.from(first_row),
            .output = attention.output.from(run.first_result_row),
            .blocks = step.batch.blocks[attention.group].row(run.slot),
            .first_position = run.first_position,
            .kv_head = head,
            .first_query = first,
            .num_queries = count,
            .first_span = layer.cache.first_visible(first_position) / kSpanTokens,
            .end_span = last_position / kSpanTokens + 1,
            .partials = nullptr,
        });
      }
    }
  }
  return tasks;
}

// Split-KV: cuts tasks into one for each span, while their partial results fit. Returns those cut.
std::vector<AttentionTask> split_by_span(const AttentionLayer& layer, std::span<float> partials,
                                         std::vector<AttentionTask>& tasks) {
  std::vector<AttentionTask> pieces;
  std::vector<AttentionTask> were_split;
  for (AttentionTask task : tasks) {
    const int num_spans = task.end_span - task.first_span;
    const size_t span_floats = size_t(task.num_queries) * layer.partial_floats();
    if (num_spans == 1 || num_spans * span_floats > partials.size()) {
      pieces.push_back(task);
      continue;
    }
    task.partials = partials.data();
    partials = partials.subspan(num_spans * span_floats);
    were_split.push_back(task);
    for (int span = 0; span < num_spans; ++span) {
      AttentionTask piece = task;
      piece.first_span += span;
      piece.end_span = piece.first_span + 1;
      piece.partials += span * span_floats;
      pieces.push_back(piece);
    }
  }
  tasks = std::move(pieces);
  return were_split;
}

float query_scale_at(const AttentionLayer& layer, int position) {
  const int periods = position / layer.query_scale_period;
  return layer.query_scale_beta == 0 ? 1 : 1 + layer.query_scale_beta * std::log(1.0f + periods);
}

}  // namespace

void compute_angles(Workers& workers, const Step& step, std::span<const float> frequencies,
                    float scale, Rows angles) {
  workers.run_rows(step.num_rows(false), 16, [&](int row) {
    float* cosines = angles.row<float>(row);
    float* sines = cosines + frequencies.size();
    for (size_t index = 0; index < frequencies.size(); ++index) {
      // The product is rounded to float32, as it was when the models were trained.
      const float angle = float(step.rows[row].position) * frequencies[index];
      cosines[index] = std::cos(angle) * scale;
      sines[index] = std::sin(angle) * scale;
    }
  });
}

void run_cache_write(Workers& workers, const Step& step, const Attention& attention) {
  workers.run_rows(step.num_rows(attention.qkv_outputs_only), 4, [&](int index) {
    const int row = attention.qkv_outputs_only ? step.batch.output_rows[index] : index;
    const TokenRow& token = step.rows[row];
    const CacheWriteTask task = {
        .qkv = attention.qkv.row<float>(index),
        .angles = attention.angles.row<float>(row),
        .blocks = step.batch.blocks[attention.group].row(token.slot),
        .position = token.position,
        .is_last = token.is_last,
        .query_scale = query_scale_at(attention.layer, token.position),
    };
    workers.kernels.write_cache(attention.layer, task);
  });
}

void run_attention(Workers& workers, const Step& step, const Attention& attention,
                   std::span<float> partials) {
  const AttentionLayer& layer = attention.layer;
  std::vector<AttentionTask> tasks = plan_tasks(step, attention);
  std::vector<AttentionTask> were_split;
  if (workers.size() > 1 && int(tasks.size()) < kEnoughTasksPerThread * workers.size()) {
    were_split = split_by_span(layer, partials, tasks);
  }
  workers.run(int(tasks.size()), [&](int index, int) {
    const bool is_last = size_t(index) + 1 == tasks.size();
    workers.kernels.attend(layer, tasks[index], is_last ? nullptr : &tasks[index + 1]);
  });
  workers.run_rows(int(were_split.size()), 8,
                   [&](int index) { workers.kernels.merge_spans(layer, were_split[index]); });
}

}  // namespace ebbtide
