#include "runtime/encoder/steps.h"

#include <bit>
#include <cmath>

#include "kernels/encoder/bounded.h"
#include "runtime/ops/linear.h"
#include "runtime/step.h"

namespace ebbtide::encoder {
namespace {

// A row of a small op takes a fraction of a microsecond, and handing over a task about one.
constexpr int kRowsPerTask = 16;

// One row of a wave.
struct Row {
  const Wave& wave;
  int index;

  int in_batch() const { return wave.first_row + index; }
  const Kernels& kernels() const { return wave.workers.kernels; }
  float* of(Tensor tensor) const { return wave.rows(tensor).row<float>(index); }
  int width_of(int array) const { return wave.batch.arrays[array].width; }
  template <class Element>
  Element* in_array(int array) const {
    return wave.batch.arrays[array].row<Element>(in_batch());
  }
};

Step for_each_row(const char* kind, std::function<void(const Row&)> work,
                  int rows_per_task = kRowsPerTask) {
  return {
      kind, [work = std::move(work), rows_per_task](const Wave& wave, int) {
        wave.workers.run_rows(wave.num_rows, rows_per_task, [&](int row) { work({wave, row}); });
        return 1;
      }};
}

// See `Rows`.
void pad(float* row, int width) {
  std::fill(row + width, row + round_up(width, kStripWidth), 0.0f);
}

// `value(x, column)` gives each element of the result.
template <class Value>
Step for_each_element(const char* kind, int width, Tensor x, Tensor result, Value value) {
  return for_each_row(kind, [=](const Row& row) {
    const float* from = row.of(x);
    float* to = row.of(result);
    for (int column = 0; column < width; ++column) to[column] = value(from[column], column);
    pad(to, width);
  });
}

// Of rows `first` to `end`, where row 0 starts the sequence.
void pool_rows(PoolKind kind, Rows rows, int first, int end, int width, float* result) {
  if (kind == PoolKind::kCls) end = first + 1;
  if (kind == PoolKind::kLast) first = end - 1;
  std::fill_n(result, width, kind == PoolKind::kMax ? -kInfinity : 0.0f);
  double total = 0;
  for (int row = first; row < end; ++row) {
    const float* values = rows.row<float>(row);
    const float weight = kind == PoolKind::kWeightedMean ? float(row + 1) : 1;
    total += weight;
    if (kind == PoolKind::kMax) {
      for (int at = 0; at < width; ++at) result[at] = std::max(values[at], result[at]);
    } else {
      for (int at = 0; at < width; ++at) result[at] += weight * values[at];
    }
  }
  if (kind == PoolKind::kMax) return;
  const float divisor = float(kind == PoolKind::kMeanSqrtLen ? std::sqrt(total) : total);
  for (int at = 0; at < width; ++at) result[at] /= divisor;
}

// The layer, with its keys and values in that tensor.
AttentionLayer placed(AttentionLayer layer, Rows kv) {
  layer.cache.data = kv.data;
  layer.cache.page_bytes = layer.cache.block_bytes = kv.stride;
  layer.cache.blocks_per_page = 1;
  return layer;
}

// A sequence's tiles are neighbours, so this format lays all of them out as one.
BoundedKv bounded_kv(const AttentionLayer& layer, const int32_t* blocks, int length) {
  char* data = layer.cache.data + blocks[0] * layer.cache.block_bytes;
  return {data, round_up(length, kTileTokens), layer.cache.head_size};
}

std::vector<AttentionTask> plan_attention(const Wave& wave, const AttentionLayer& layer,
                                          int lookahead, int task_queries, Rows queries,
                                          Rows result) {
  const Sequences& sequences = wave.sequences;
  const int group = layer.heads_per_kv();
  std::vector<AttentionTask> tasks;
  int sequence = sequences.of_row(wave.first_row);
  for (int row = 0; row < wave.num_rows; ++sequence) {
    AttentionTask task = {};
    task.qkv = queries.from(row);
    task.output = result.from(row);
    task.blocks = sequences.blocks(sequence);
    task.first_position = wave.first_row + row - sequences.starts[sequence];
    task.lookahead = lookahead;
    task.last_position = sequences.length(sequence) - 1;
    const int count = std::min(task.last_position + 1 - task.first_position, wave.num_rows - row);
    for (task.kv_head = 0; task.kv_head < layer.cache.num_kv_heads; ++task.kv_head) {
      for (int first = 0; first < count * group; first += task_queries) {
        task.first_query = first;
        task.num_queries = std::min(task_queries, count * group - first);
        const int last = task.first_position + (first + task.num_queries - 1) / group;
        task.first_span =
            layer.cache.first_visible(task.first_position + first / group) / kSpanTokens;
        task.end_span = task.last_visible(last) / kSpanTokens + 1;
        tasks.push_back(task);
      }
    }
    row += count;
  }
  return tasks;
}

int count_pieces(const Wave& wave, int64_t products, int most) {
  return int(std::min<int64_t>(products / kPieceProducts / wave.workers.size() + 1, most));
}

}  // namespace

Step read_input(int input, Tensor result) {
  return for_each_row("row input", [=](const Row& row) {
    std::copy_n(row.in_array<float>(input), row.width_of(input), row.of(result));
    pad(row.of(result), row.width_of(input));
  });
}

Step write_output(int output, Tensor x) {
  return for_each_row("output", [=](const Row& row) {
    std::copy_n(row.of(x), row.width_of(output), row.in_array<float>(output));
  });
}

Step embed(PackedMatrix table, int ids, float scale, Tensor result) {
  require(!table.format.is_bounded, "a table needs the role of one");
  const auto look_up = [=](const Row& row) {
    float* values = row.of(result);
    row.kernels().look_up(table, *row.in_array<int32_t>(ids), values);
    if (scale == 1) return;
    for (int column = 0; column < table.num_inputs; ++column) values[column] *= scale;
  };
  return for_each_row("embed", look_up, 2);
}

Step add_table_rows(PackedMatrix table, int ids, int factors, Tensor spare, Tensor sums) {
  require(!table.format.is_bounded, "a table needs the role of one");
  return for_each_row("embed", [=](const Row& row) {
    for (int at = 0; at < row.width_of(ids); ++at) {
      const float factor = factors == kNoArray ? 1 : row.in_array<float>(factors)[at];
      row.kernels().look_up(table, row.in_array<int32_t>(ids)[at], row.of(spare));
      row.kernels().add_scaled(row.of(spare), factor, table.num_inputs, row.of(sums));
    }
  });
}

Step norm(Norm weights, NormResult kind, Tensor x, Tensor result) {
  return for_each_row("norm", [=](const Row& row) {
    row.kernels().normalize(weights, row.of(x), kind, row.of(result));
  });
}

Step to_activations(int width, Tensor x, Tensor result) {
  return for_each_row("to activations", [=](const Row& row) {
    row.kernels().to_activations(row.of(x), width, row.of(result));
  });
}

Step linear(std::vector<std::pair<int, PackedMatrix>> matrices, Epilogue epilogue,
            Nonlinearity nonlinearity, float scale, Tensor x, Tensor result) {
  int64_t num_weights = 0;
  for (const auto& [column, matrix] : matrices) {
    num_weights += int64_t(matrix.num_panels) * kPanelWidth * matrix.num_inputs;
  }
  const auto run = [=](const Wave& wave, int piece) {
    const int num_pieces = count_pieces(wave, num_weights * wave.num_rows, INT32_MAX);
    const bool gives_floats = epilogue == Epilogue::kStore || epilogue == Epilogue::kAdd;
    const size_t element_bytes = gives_floats ? 4 : wave.workers.kernels.activation_bytes;
    std::vector<Product> products;
    for (const auto& [column, matrix] : matrices) {
      Rows output = wave.rows(result);
      output.data += column * element_bytes;
      const Product product = {{matrix, epilogue, wave.rows(x), output, nonlinearity, scale},
                               wave.num_rows,
                               share_start(matrix.num_panels, piece, num_pieces),
                               share_start(matrix.num_panels, piece + 1, num_pieces)};
      if (product.first_panel < product.end_panel) products.push_back(product);
    }
    run_products(wave.workers, products);
    return num_pieces;
  };
  const bool activates = epilogue == Epilogue::kGated || epilogue == Epilogue::kActivated;
  return {activates ? "activated linear" : "linear", run, num_weights};
}

Step rope_angles(std::vector<float> frequencies, std::vector<int> axes, int sections, float scale,
                 int positions, Tensor result) {
  return for_each_row("rope angles", [=](const Row& row) {
    const size_t count = frequencies.size() / sections;
    for (size_t index = 0; index < frequencies.size(); ++index) {
      // The product is rounded to float32, as it was when the models were trained.
      const float angle = float(row.in_array<int32_t>(positions)[axes[index]]) * frequencies[index];
      float* cosine = row.of(result) + index / count * count + index;
      cosine[0] = std::cos(angle) * scale;
      cosine[count] = std::sin(angle) * scale;
    }
  });
}

Step split_qkv(AttentionLayer unplaced, bool is_bounded, Tensor qkv, Tensor angles, Tensor queries,
               Tensor kv) {
  return for_each_row("rope and kv", [=](const Row& row) {
    const AttentionLayer layer = placed(unplaced, row.wave.whole(kv));
    const Sequences& sequences = row.wave.sequences;
    const int sequence = sequences.of_row(row.in_batch());
    const int position = row.in_batch() - sequences.starts[sequence];
    const CacheWriteTask task = {
        .qkv = row.of(qkv),
        .angles = row.of(angles),
        .blocks = sequences.blocks(sequence),
        .position = position,
        .is_last = position + 1 == sequences.length(sequence),
        .query_scale = 1,
        .end_head = layer.cache.num_kv_heads,
    };
    if (is_bounded) {
      const BoundedKv own = bounded_kv(layer, task.blocks, sequences.length(sequence));
      char* rounded = reinterpret_cast<char*>(row.of(queries));
      return row.kernels().bounded->write_heads(layer, own, task, rounded);
    }
    row.kernels().write_cache(layer, task);
    std::copy_n(row.of(qkv), layer.num_heads * layer.cache.head_size, row.of(queries));
  });
}

Step attend(AttentionLayer unplaced, bool is_bounded, int lookahead, Tensor queries, Tensor kv,
            Tensor result) {
  const auto run = [=](const Wave& wave, int piece) {
    const AttentionLayer layer = placed(unplaced, wave.whole(kv));
    const int task_queries = is_bounded ? kMaxBoundedQueries : kMaxAttentionRows;
    const std::vector<AttentionTask> tasks =
        plan_attention(wave, layer, lookahead, task_queries, wave.rows(queries), wave.rows(result));
    int64_t num_scores = 0;
    for (const AttentionTask& task : tasks) {
      num_scores += int64_t(task.end_span - task.first_span) * kSpanTokens * task.num_queries;
    }
    const int num_tasks = int(tasks.size());
    const int num_pieces = count_pieces(wave, 2 * num_scores * layer.cache.head_size,
                                        divide_up(num_tasks, wave.workers.size()));
    const int first = share_start(num_tasks, piece, num_pieces);
    const int end = share_start(num_tasks, piece + 1, num_pieces);
    wave.workers.run(end - first, [&](int index, int) {
      const AttentionTask* task = &tasks[first + index];
      if (is_bounded) {
        const BoundedKv own = bounded_kv(layer, task->blocks, task->last_position + 1);
        return wave.workers.kernels.bounded->attend(layer, own, *task);
      }
      wave.workers.kernels.attend(layer, *task, first + index + 1 < end ? task + 1 : nullptr);
    });
    return num_pieces;
  };
  return {"attention", run, 0, 2 * unplaced.num_heads * unplaced.cache.head_size};
}

Step merge_rows(int width, int count, bool averages, Tensor x, Tensor result) {
  const auto merge = [=](const Row& row) {
    const Rows group = row.wave.whole(x).from(row.in_batch() * count);
    float* merged = row.of(result);
    if (averages) {
      pool_rows(PoolKind::kMean, group, 0, count, width, merged);
      return pad(merged, width);
    }
    for (int at = 0; at < count; ++at)
      std::copy_n(group.row<float>(at), width, merged + at * width);
    pad(merged, count * width);
  };
  return for_each_row("merge rows", merge, 2);
}

Step pool(int width, std::vector<PoolKind> kinds, int rows_per_result, Tensor x, Tensor result) {
  const auto pool_sequence = [=](const Row& row) {
    const int sequence = row.in_batch();
    const std::vector<int>& skipped = row.wave.batch.pool_starts;
    const Rows rows = row.wave.whole(x).from(row.wave.sequences.starts[sequence] / rows_per_result);
    const int end = row.wave.sequences.length(sequence) / rows_per_result;
    const int first = skipped.empty() ? 0 : std::clamp(skipped[sequence], 0, end - 1);
    float* pooled = row.of(result);
    for (size_t at = 0; at < kinds.size(); ++at) {
      pool_rows(kinds[at], rows, first, end, width, pooled + at * width);
    }
    pad(pooled, int(kinds.size()) * width);
  };
  return for_each_row("pool", pool_sequence, 1);
}

Step activate(int width, Nonlinearity nonlinearity, Tensor x, Tensor result) {
  return for_each_row("activation", [=](const Row& row) {
    row.kernels().activate_row(nonlinearity, row.of(x), width, row.of(result));
  });
}

Step tanh(int width, Tensor x, Tensor result) {
  return for_each_element("activation", width, x, result,
                          [](float value, int) { return std::tanh(value); });
}

Step sigmoid(int width, Tensor x, Tensor result) {
  return for_each_element("activation", width, x, result,
                          [](float value, int) { return 1 / (1 + std::exp(-value)); });
}

Step normalize(int width, Tensor x, Tensor result) {
  return for_each_row("normalize", [=](const Row& row) {
    const float* from = row.of(x);
    float* to = row.of(result);
    double squares = 0;
    for (int column = 0; column < width; ++column) squares += double(from[column]) * from[column];
    const float length = float(std::max(std::sqrt(squares), 1e-12));
    for (int column = 0; column < width; ++column) to[column] = from[column] / length;
    pad(to, width);
  });
}

Step scale(int width, const float* factor, Tensor x) {
  return for_each_element("layer scalar", width, x, x,
                          [=](float value, int) { return value * *factor; });
}

Step from_bf16(int width, Tensor x, Tensor result) {
  return for_each_row("to floats", [=](const Row& row) {
    const uint16_t* halves = reinterpret_cast<const uint16_t*>(row.of(x));
    std::transform(halves, halves + width, row.of(result),
                   [](uint16_t half) { return std::bit_cast<float>(uint32_t(half) << 16); });
    pad(row.of(result), width);
  });
}

Step clamp(int width, const float* bounds, Tensor x, Tensor result) {
  return for_each_element("clamp", width, x, result, [=](float value, int) {
    return std::min(std::max(value, bounds[0]), bounds[1]);
  });
}

Step multiply(int width, Tensor left, Tensor right, Tensor result) {
  return for_each_row("multiply", [=](const Row& row) {
    const float* first = row.of(left);
    std::transform(first, first + width, row.of(right), row.of(result), std::multiplies());
    pad(row.of(result), width);
  });
}

Step standardize(int width, const float* means, const float* scales, Tensor x, Tensor result) {
  return for_each_element("standardize", width, x, result, [=](float value, int column) {
    return (value - means[column]) * scales[column];
  });
}

Step copy_columns(int width, int column, Tensor x, Tensor result) {
  return for_each_row("join columns", [=](const Row& row) {
    std::copy_n(row.of(x), width, row.of(result) + column);
    pad(row.of(result), column + width);
  });
}

}  // namespace ebbtide::encoder
