#include "runtime/attention.h"

#include <cmath>

namespace ebbtide {
namespace {

// With fewer tasks than this for each thread, the threads would finish far apart.
constexpr int kEnoughTasksPerThread = 4;

std::vector<AttentionTask> plan_tasks(const Step& step, const Attention& attention,
                                      std::span<const QueryRun> runs) {
  const AttentionLayer& layer = attention.layer;
  const int group_size = layer.heads_per_kv();
  std::vector<AttentionTask> tasks;
  for (const QueryRun& run : runs) {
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

size_t span_floats(const AttentionLayer& layer, const AttentionTask& task) {
  return size_t(task.num_queries) * layer.partial_floats();
}

int num_spans(const AttentionTask& task) { return task.end_span - task.first_span; }

// Adds a task for each span, whose partial results follow one another from `task.partials`.
void add_pieces(const AttentionLayer& layer, AttentionTask task,
                std::vector<AttentionTask>& pieces) {
  for (const int end = task.end_span; task.first_span < end; ++task.first_span) {
    task.end_span = task.first_span + 1;
    pieces.push_back(task);
    task.partials += span_floats(layer, task);
  }
}

// Split-KV: cuts tasks into one for each span, while their partial results fit. Returns those cut.
std::vector<AttentionTask> split_by_span(const AttentionLayer& layer, std::span<float> partials,
                                         std::vector<AttentionTask>& tasks) {
  std::vector<AttentionTask> pieces;
  std::vector<AttentionTask> were_split;
  for (AttentionTask task : tasks) {
    const size_t num_floats = num_spans(task) * span_floats(layer, task);
    if (num_spans(task) == 1 || num_floats > partials.size()) {
      pieces.push_back(task);
      continue;
    }
    task.partials = partials.data();
    partials = partials.subspan(num_floats);
    were_split.push_back(task);
    add_pieces(layer, task, pieces);
  }
  tasks = std::move(pieces);
  return were_split;
}

void run_tasks(Workers& workers, const AttentionLayer& layer,
               std::span<const AttentionTask> tasks) {
  workers.run(int(tasks.size()), [&](int index, int) {
    const bool is_last = size_t(index) + 1 == tasks.size();
    workers.kernels.attend(layer, tasks[index], is_last ? nullptr : &tasks[index + 1]);
  });
}

// Split-KV for a context whose partial results do not all fit. The first place in `partials`
// carries what is merged so far from each round to the next.
void run_in_rounds(Workers& workers, const AttentionLayer& layer, const AttentionTask& task,
                   std::span<float> partials) {
  const int num_places = int(partials.size() / span_floats(layer, task));
  const int spans_per_round = (num_places - 1) / workers.size() * workers.size();
  std::vector<AttentionTask> pieces;
  for (int first = task.first_span; first < task.end_span; first += spans_per_round) {
    const int num_carried = first > task.first_span;
    AttentionTask round = task;
    round.first_span = first;
    round.end_span = std::min(first + spans_per_round, task.end_span);
    round.partials = partials.data() + num_carried * span_floats(layer, task);
    pieces.clear();
    add_pieces(layer, round, pieces);
    run_tasks(workers, layer, pieces);
    round.first_span -= num_carried;
    round.partials = partials.data();
    round.keeps_partial = round.end_span < task.end_span;
    workers.run(1, [&](int, int) { workers.kernels.merge_spans(layer, round); });
  }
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
  const auto& runs = attention.outputs_only ? step.output_runs : step.all_runs;
  run_attention(workers, step, attention, runs, partials);
}

void run_attention(Workers& workers, const Step& step, const Attention& attention,
                   std::span<const QueryRun> runs, std::span<float> partials) {
  const AttentionLayer& layer = attention.layer;
  std::vector<AttentionTask> tasks = plan_tasks(step, attention, runs);
  std::vector<AttentionTask> were_split;
  std::vector<AttentionTask> too_long;
  if (workers.size() > 1 && int(tasks.size()) < kEnoughTasksPerThread * workers.size()) {
    were_split = split_by_span(layer, partials, tasks);
    const auto wants_rounds = [&](const AttentionTask& task) {
      const size_t num_places = partials.size() / span_floats(layer, task);
      return num_spans(task) >= workers.size() && num_places > size_t(workers.size());
    };
    std::ranges::copy_if(tasks, std::back_inserter(too_long), wants_rounds);
    if (int(too_long.size()) < workers.size()) {
      std::erase_if(tasks, wants_rounds);
    } else {
      too_long.clear();  // they keep every thread busy as they are
    }
  }
  run_tasks(workers, layer, tasks);
  workers.run_rows(int(were_split.size()), 8,
                   [&](int index) { workers.kernels.merge_spans(layer, were_split[index]); });
  for (const AttentionTask& task : too_long) run_in_rounds(workers, layer, task, partials);
}

}  // namespace ebbtide
