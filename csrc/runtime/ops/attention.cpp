#include "runtime/ops/attention.h"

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
  tasks.reserve(runs.size() * layer.cache.num_kv_heads);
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
            .end_span = std::max(last_position, run.image_end - 1) / kSpanTokens + 1,
            .partials = nullptr,
            .lookahead = run.image_end,
            .last_position = run.image_end ? run.image_end - 1 : INT32_MAX,
        });
      }
    }
  }
  return tasks;
}

// The same rows, with those of each image in a run of their own that sees to the image's end.
std::vector<QueryRun> cut_at_images(const Step& step, std::span<const QueryRun> runs) {
  const std::vector<ImageRows>& images = step.batch.images;
  std::vector<QueryRun> pieces;
  for (const QueryRun& run : runs) {
    for (int done = 0; done < run.num_rows;) {
      const int row = run.first_row + done;
      QueryRun piece = {run.slot, run.first_position + done, row, run.first_result_row + done,
                        run.num_rows - done};
      const auto image = std::ranges::upper_bound(images, row, {}, &ImageRows::end_row);
      if (image != images.end()) {
        const bool is_inside = image->first_row <= row;
        const int end_row = is_inside ? image->end_row() : image->first_row;
        piece.num_rows = std::min(piece.num_rows, end_row - row);
        if (is_inside) piece.image_end = step.rows[end_row - 1].position + 1;
      }
      pieces.push_back(piece);
      done += piece.num_rows;
    }
  }
  return pieces;
}

size_t span_floats(const AttentionLayer& layer, const AttentionTask& task) {
  return size_t(task.num_queries) * layer.partial_floats();
}

int num_spans(const AttentionTask& task) { return task.end_span - task.first_span; }

// Tasks that run between two barriers.
class Round {
 public:
  Round(Workers& workers, const AttentionLayer& layer, size_t num_tasks, size_t num_pieces)
      : workers_(workers), layer_(layer) {
    splits_.reserve(num_tasks);
    pieces_.reserve(num_pieces);
  }

  void add(const AttentionTask& task) { pieces_.push_back({task, kUnsplit}); }

  // Split-KV: a task for each span from `first_span` on. The last to end merges all of the whole's.
  void add_spans(const AttentionTask& whole, int first_span) {
    AttentionTask piece = whole;
    for (piece.first_span = first_span; piece.first_span < whole.end_span; ++piece.first_span) {
      piece.end_span = piece.first_span + 1;
      piece.partials =
          whole.partials + (piece.first_span - whole.first_span) * span_floats(layer_, whole);
      pieces_.push_back({piece, int(splits_.size())});
    }
    splits_.push_back({whole, whole.end_span - first_span});
  }

  void run() {
    const std::span<PartCounter> counters = workers_.counters(int(splits_.size()));
    workers_.run(int(pieces_.size()), [&](int index, int) {
      const auto& [task, split] = pieces_[index];
      const bool is_last = size_t(index) + 1 == pieces_.size();
      workers_.kernels.attend(layer_, task, is_last ? nullptr : &pieces_[index + 1].task);
      if (split != kUnsplit && counters[split].completes(1, splits_[split].num_pieces)) {
        workers_.kernels.merge_spans(layer_, splits_[split].whole);
      }
    });
  }

 private:
  static constexpr int kUnsplit = -1;

  struct Piece {
    AttentionTask task;
    int split;
  };

  struct Split {
    AttentionTask whole;
    int num_pieces;
  };

  Workers& workers_;
  const AttentionLayer& layer_;
  std::vector<Piece> pieces_;
  std::vector<Split> splits_;
};

// Split-KV for a context whose partial results do not all fit. The first place in the scratch
// carries what is merged so far from each round to the next.
void run_in_rounds(Workers& workers, const AttentionLayer& layer, const AttentionTask& task) {
  const int num_places = int(workers.partials.size() / span_floats(layer, task));
  const int spans_per_round = (num_places - 1) / workers.size() * workers.size();
  for (int first = task.first_span; first < task.end_span; first += spans_per_round) {
    AttentionTask whole = task;
    whole.first_span = first - (first > task.first_span);
    whole.end_span = std::min(first + spans_per_round, task.end_span);
    whole.partials = workers.partials.data();
    whole.keeps_partial = whole.end_span < task.end_span;
    Round round(workers, layer, 1, spans_per_round);
    round.add_spans(whole, first);
    round.run();
  }
}

int64_t kv_bytes_read(const KvLayer& cache, std::span<const QueryRun> runs) {
  int64_t num_tokens = 0;
  for (const QueryRun& run : runs) {
    num_tokens += run.first_position + run.num_rows - cache.first_visible(run.first_position);
  }
  return num_tokens * cache.layer_bytes() / cache.block_size;
}

float query_scale_at(const AttentionLayer& layer, int position) {
  const int periods = position / layer.query_scale_period;
  return layer.query_scale_beta == 0 ? 1 : 1 + layer.query_scale_beta * std::log(1.0f + periods);
}

}  // namespace

void compute_angles(Workers& workers, const Step& step, std::span<const float> frequencies,
                    float scale, Rows angles, std::span<const int> axes) {
  const std::span<const int32_t> by_axis = step.batch.rope_positions;
  const bool has_axes = !axes.empty() && !by_axis.empty();
  workers.run_rows(step.num_rows(false), 16, [&](int row) {
    float* cosines = angles.row<float>(row);
    float* sines = cosines + frequencies.size();
    for (size_t index = 0; index < frequencies.size(); ++index) {
      const int position =
          has_axes ? by_axis[row * kRopeAxes + axes[index]] : step.rows[row].position;
      // The product is rounded to float32, as it was when the models were trained.
      const float angle = float(position) * frequencies[index];
      cosines[index] = std::cos(angle) * scale;
      sines[index] = std::sin(angle) * scale;
    }
  });
}

void run_cache_write(Workers& workers, const Step& step, const Attention& attention) {
  const int num_rows = step.num_rows(attention.qkv_outputs_only);
  const int num_kv_heads = attention.layer.cache.num_kv_heads;
  workers.run_row_parts(num_rows, 4, num_kv_heads, [&](int index, int first_head, int end_head) {
    const int row = attention.qkv_outputs_only ? step.batch.output_rows[index] : index;
    const TokenRow& token = step.rows[row];
    const CacheWriteTask task = {
        .qkv = attention.qkv.row<float>(index),
        .angles = attention.angles.row<float>(row),
        .blocks = step.batch.blocks[attention.group].row(token.slot),
        .position = token.position,
        .is_last = token.is_last,
        .query_scale = query_scale_at(attention.layer, token.position),
        .first_head = first_head,
        .end_head = end_head,
    };
    workers.kernels.write_cache(attention.layer, task);
  });
}

void run_attention(Workers& workers, const Step& step, const Attention& attention) {
  const std::vector<QueryRun>& runs = attention.outputs_only ? step.output_runs : step.all_runs;
  if (attention.bidirectional_images && !step.batch.images.empty()) {
    return run_attention(workers, step, attention, cut_at_images(step, runs));
  }
  run_attention(workers, step, attention, runs);
}

void run_attention(Workers& workers, const Step& step, const Attention& attention,
                   std::span<const QueryRun> runs) {
  const AttentionLayer& layer = attention.layer;
  const int num_threads = workers.size();
  std::vector<AttentionTask> tasks = plan_tasks(step, attention, runs);
  const bool splits = num_threads > 1 && int(tasks.size()) < kEnoughTasksPerThread * num_threads;
  std::span<float> free = workers.partials;
  std::vector<AttentionTask> too_long;
  size_t num_pieces = 0;
  for (const AttentionTask& task : tasks) num_pieces += splits ? num_spans(task) : 1;
  Round round(workers, layer, splits ? tasks.size() : 0, num_pieces);
  for (AttentionTask& task : tasks) {
    const size_t num_floats = num_spans(task) * span_floats(layer, task);
    const size_t num_places = workers.partials.size() / span_floats(layer, task);
    if (splits && num_spans(task) > 1 && num_floats <= free.size()) {
      task.partials = free.data();
      free = free.subspan(num_floats);
      round.add_spans(task, task.first_span);
    } else if (splits && num_spans(task) >= num_threads && num_places > size_t(num_threads)) {
      too_long.push_back(task);
    } else {
      round.add(task);
    }
  }
  if (int(too_long.size()) >= num_threads) {  // they keep every thread busy as they are
    for (const AttentionTask& task : std::exchange(too_long, {})) round.add(task);
  }
  workers.note_reads(kv_bytes_read(layer.cache, runs));
  round.run();
  for (const AttentionTask& task : too_long) run_in_rounds(workers, layer, task);
}

}  // namespace ebbtide
