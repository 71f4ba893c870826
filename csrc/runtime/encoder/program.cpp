#include "runtime/encoder/program.h"

#include <numeric>

#include "runtime/step.h"

namespace ebbtide::encoder {
namespace {

// With fewer, a thread would spend too much of its time reading every weight.
constexpr int kLeastOwnRows = 48;

}  // namespace

Sequences::Sequences(std::span<const int> lengths) {
  int num_tiles = 0;
  for (const int length : lengths) {
    starts.push_back(starts.back() + length);
    longest = std::max(longest, length);
    first_tiles.push_back(num_tiles);
    num_tiles += divide_up(length, kTileTokens);
  }
  tiles.resize(num_tiles);
  std::iota(tiles.begin(), tiles.end(), 0);
}

int Sequences::of_row(int row) const {
  return int(std::upper_bound(starts.begin(), starts.end(), row) - starts.begin()) - 1;
}

Program::Program(const Kernels& kernels, ThreadPool& pool, int wave_rows)
    : kernels_(kernels), pool_(pool), wave_rows_(wave_rows) {
  for (int worker = 0; worker < pool.size(); ++worker) {
    pools_of_one_.push_back(std::make_unique<ThreadPool>(1));
  }
}

void Program::add(Step step, uint64_t outputs) {
  require(!phases_.empty(), "a step needs a phase");
  phases_.back().steps.emplace_back(std::move(step), outputs);
}

void Program::start(Batch batch) {
  sequences_ = Sequences(batch.lengths);
  batch_ = std::move(batch);
  next_ = {};
}

Progress Program::advance(double seconds) {
  const int64_t start = now_ns();
  pool_.move_caller();
  Workers workers(kernels_, pool_, batch_.quantized_inputs);
  workers.partials = batch_.partials;
  while (next_.phase < phases_.size()) {
    if (!run_own_waves(workers)) run_piece(workers);
    if (workers.stopped()) return Progress::kInterrupted;
    if (double(now_ns() - start) >= seconds * 1e9) break;
  }
  return next_.phase < phases_.size() ? Progress::kPaused : Progress::kFinished;
}

int Program::rows_left() const {
  const int rows_per_result = phases_[next_.phase].rows_per_result;
  if (rows_per_result == kPerSequence) return sequences_.size() - next_.row;
  return sequences_.num_rows() / rows_per_result - next_.row;
}

void Program::end_rows(int count) {
  next_ = {.phase = next_.phase, .row = next_.row + count};
  if (rows_left() == 0) next_ = {.phase = next_.phase + 1};
}

bool Program::run_own_waves(Workers& workers) {
  // A profile times each step, and a memory node's workers should read only its share of a matrix.
  const bool has_one_node = workers.node_starts.size() == 2;
  if (next_.step > 0 || next_.piece > 0 || profile.is_running() || !has_one_node) return false;
  const auto& steps = phases_[next_.phase].steps;
  int64_t products = 1;
  for (const auto& [step, outputs] : steps) {
    products += step.products + step.products_per_key * sequences_.longest;
  }
  const int num_threads = workers.size();
  const int64_t most_rows = 2 * kPieceProducts / products * num_threads;
  const int left = rows_left();
  if (num_threads == 1 || std::min<int64_t>(most_rows, left) < kLeastOwnRows * num_threads)
    return false;
  const int num_rows = divide_up(left, int((left + most_rows - 1) / most_rows));

  // Each thread has its share of the scratch of one wave.
  const int own_rows = std::min(left + next_.row, wave_rows_) / num_threads;
  const size_t own_bytes = batch_.quantized_inputs.size() / num_threads / 64 * 64;
  const int num_waves = round_up(divide_up(num_rows, own_rows), num_threads);
  workers.run(num_waves, [&](int index, int worker) {
    Workers alone(kernels_, *pools_of_one_[worker],
                  batch_.quantized_inputs.subspan(worker * own_bytes, own_bytes));
    const int first = share_start(num_rows, index, num_waves);
    const int count = share_start(num_rows, index + 1, num_waves) - first;
    const Wave wave = {alone, batch_, sequences_, next_.row + first, count, worker * own_rows};
    for (const auto& [step, outputs] : steps) {
      int num_pieces = outputs & batch_.outputs ? 1 : 0;
      for (int piece = 0; piece < num_pieces; ++piece) num_pieces = step.run(wave, piece);
    }
  });
  end_rows(num_rows);
  return true;
}

void Program::run_piece(Workers& workers) {
  const Phase& phase = phases_[next_.phase];
  // Waves are nearly equal, and all but the last are whole tiles of rows.
  const int left = rows_left();
  const int share = divide_up(left, divide_up(left, wave_rows_));
  const int num_rows = std::min({round_up(share, kernels_.tile_rows), wave_rows_, left});

  const Step& step = phase.steps[next_.step].first;
  int num_pieces = 1;
  if (phase.steps[next_.step].second & batch_.outputs) {
    const Wave wave = {workers, batch_, sequences_, next_.row, num_rows};
    profile.time(step.kind, [&] { num_pieces = step.run(wave, next_.piece); });
  }
  if (++next_.piece < num_pieces) return;
  next_.piece = 0;
  if (++next_.step == phase.steps.size()) end_rows(num_rows);
}

}  // namespace ebbtide::encoder
