#include "runtime/ops/recurrent.h"

namespace ebbtide {
namespace {

// Segments or strips. Eight are 4 KiB of a row of channels, or one head's matrix.
constexpr int kMostUnitsPerTask = 8;
// With fewer tasks than this for each thread, the threads would finish far apart.
constexpr int kEnoughTasksPerThread = 4;

// Calls `work(chunk, first, end)` for runs of each chunk's units. A long chunk may be nearly all of
// a step's work, so each is cut as if it were alone.
template <class Work>
void run_units(Workers& workers, std::span<const StateChunk> chunks, int num_units,
               const Work& work) {
  const int length =
      std::clamp(num_units / (kEnoughTasksPerThread * workers.size()), 1, kMostUnitsPerTask);
  const int num_runs = divide_up(num_units, length);
  workers.run(int(chunks.size()) * num_runs, [&](int task, int) {
    const int first = task % num_runs * length;
    work(chunks[task / num_runs], first, std::min(first + length, num_units));
  });
}

// Tasks of two chunks would race for a block that one of them writes.
void check_owners(const StateRows& states) {
  std::vector<int32_t> written(states.targets.begin(), states.targets.end());
  written.insert(written.end(), states.checkpoint_blocks.begin(), states.checkpoint_blocks.end());
  std::ranges::sort(written);
  require(std::ranges::adjacent_find(written) == written.end(), "a state is written twice");
  for (size_t chunk = 0; chunk < states.sources.size(); ++chunk) {
    const int source = states.sources[chunk];
    require(source == states.targets[chunk] || !std::ranges::binary_search(written, source),
            "a chunk's state is overwritten by another chunk or by a checkpoint");
  }
}

}  // namespace

StateChunks::StateChunks(const Step& step, const CacheRegion& region, int max_drafts) {
  const StateRows& states = step.batch.states;
  const size_t num_chunks = step.all_runs.size();
  require(states.sources.size() == num_chunks && states.targets.size() == num_chunks &&
              states.num_drafts.size() == num_chunks && states.num_replayed.size() == num_chunks,
          "a model with recurrent layers needs a state for each chunk");
  const std::span<const int32_t> checkpoint_rows = states.checkpoint_rows;
  require(checkpoint_rows.size() == states.checkpoint_blocks.size(),
          "the checkpoints' rows and blocks differ in length");
  require(std::ranges::is_sorted(checkpoint_rows) &&
              (checkpoint_rows.empty() ||
               (checkpoint_rows.front() >= 0 && checkpoint_rows.back() < step.num_rows(false))),
          "the checkpoints' rows are out of order or out of range");
  check_owners(states);
  const auto block = [&](int id) {
    require(id >= 0 && id < region.num_blocks(), "a state's block id is outside the cache");
    return reinterpret_cast<float*>(region.block(id));
  };

  checkpoints_.resize(checkpoint_rows.size());
  size_t next = 0;
  for (size_t index = 0; index < num_chunks; ++index) {
    const QueryRun& run = step.all_runs[index];
    StateChunk chunk = {
        .first_row = run.first_row,
        .num_rows = run.num_rows,
        .num_drafts = states.num_drafts[index],
        .num_replayed = states.num_replayed[index],
        .source = states.sources[index] == kNoState ? nullptr : block(states.sources[index]),
        .target = block(states.targets[index]),
        .checkpoints = checkpoints_.data() + next,
        .num_checkpoints = 0,
    };
    require(chunk.num_drafts >= 0 && chunk.num_drafts <= std::min(max_drafts, chunk.num_rows),
            "a chunk has more drafts than rows, or than a state can log");
    require(chunk.num_replayed >= 0 && chunk.num_replayed <= (chunk.source ? max_drafts : 0),
            "a chunk replays more drafts than its state can have logged");
    for (; next < checkpoints_.size() && checkpoint_rows[next] < run.first_row + run.num_rows;
         ++next, ++chunk.num_checkpoints) {
      const int row = checkpoint_rows[next] - run.first_row;
      require(row < chunk.num_kept(), "a checkpoint lies on a draft's row");
      checkpoints_[next] = {row, block(states.checkpoint_blocks[next])};
    }
    chunks_.push_back(chunk);
  }
}

void run_convolution(Workers& workers, const RecurrentLayer& layer, const RecurrentRows& rows,
                     const StateChunks& chunks) {
  run_units(workers, chunks.all(), layer.num_segments(),
            [&](const StateChunk& chunk, int first, int end) {
              workers.kernels.recurrent->convolve(layer, rows, chunk, first, end);
            });
}

void run_scan(Workers& workers, const RecurrentLayer& layer, const RecurrentRows& rows,
              const StateChunks& chunks, bool fuses_norm) {
  const RecurrentKernels& kernels = *workers.kernels.recurrent;
  const int num_chunks = int(chunks.all().size());
  const int heads = layer.heads_per_norm();
  const int strips = heads * layer.head_strips();  // of one norm
  const int num_norms = layer.num_heads / heads;
  const std::span<PartCounter> counters = workers.counters(fuses_norm ? num_chunks * num_norms : 0);
  const auto scan = [&](const StateChunk& chunk, int first, int end) {
    kernels.scan(layer, rows, chunk, first, end);
    if (!fuses_norm) return;
    PartCounter* own = &counters[(&chunk - chunks.all().data()) * num_norms];
    for (int norm = first / strips; norm * strips < end; ++norm) {
      const int num_done = std::min(end, (norm + 1) * strips) - std::max(first, norm * strips);
      if (!own[norm].completes(num_done, strips)) continue;
      for (int row = chunk.first_row; row < chunk.first_row + chunk.num_rows; ++row) {
        kernels.finish(layer, rows, row, nullptr, norm * heads, (norm + 1) * heads);
      }
    }
  };
  workers.note_reads(sizeof(float) * num_chunks * layer.num_strips() * layer.strip_floats());
  run_units(workers, chunks.all(), layer.num_strips(), scan);
  if (std::ranges::none_of(chunks.all(), &StateChunk::num_drafts)) return;
  // Strips share keys and decays, so the log takes these only when none of them needs the old ones.
  workers.run(num_chunks, [&](int index, int) {
    const StateChunk& chunk = chunks.all()[index];
    for (int draft = 0; draft < chunk.num_drafts; ++draft) {
      const float* mixed = rows.mixed.row<float>(chunk.first_row + chunk.num_kept() + draft);
      const auto log = [&](int column, int count) {
        std::copy_n(mixed + column, count, chunk.target + layer.logged(draft, column));
      };
      log(layer.keys_start(), layer.values_start() - layer.keys_start());
      log(layer.decays_start(), layer.num_heads);
    }
  });
}

void run_mean_squares(Workers& workers, const RecurrentLayer& layer, const RecurrentRows& rows,
                      int num_rows, Rows mean_squares) {
  workers.run_rows(num_rows, 1, [&](int row) {
    *mean_squares.row<float>(row) = workers.kernels.recurrent->mean_square(layer, rows, row);
  });
}

void run_gated_norm(Workers& workers, const RecurrentLayer& layer, const RecurrentRows& rows,
                    int num_rows, Rows mean_squares) {
  workers.run_rows(num_rows, 1, [&](int row) {
    const float* mean_square = mean_squares.data ? mean_squares.row<float>(row) : nullptr;
    workers.kernels.recurrent->finish(layer, rows, row, mean_square, 0, layer.num_heads);
  });
}

}  // namespace ebbtide
