#include "runtime/encoder/program.h"

#include <numeric>

#include "runtime/step.h"

namespace ebbtide::encoder {

Sequences::Sequences(std::span<const int> lengths) {
  int num_tiles = 0;
  for (const int length : lengths) {
    starts.push_back(starts.back() + length);
    first_tiles.push_back(num_tiles);
    num_tiles += divide_up(length, kTileTokens);
  }
  tiles.resize(num_tiles);
  std::iota(tiles.begin(), tiles.end(), 0);
}

int Sequences::of_row(int row) const {
  return int(std::upper_bound(starts.begin(), starts.end(), row) - starts.begin()) - 1;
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
    run_piece(workers);
    if (workers.stopped()) return Progress::kInterrupted;
    if (double(now_ns() - start) >= seconds * 1e9) break;
  }
  return next_.phase < phases_.size() ? Progress::kPaused : Progress::kFinished;
}

void Program::run_piece(Workers& workers) {
  const Phase& phase = phases_[next_.phase];
  const int all_rows = phase.rows_per_result == kPerSequence
                           ? sequences_.size()
                           : sequences_.num_rows() / phase.rows_per_result;
  // Waves are nearly equal, and all but the last are whole tiles of rows.
  const int rows_left = all_rows - next_.row;
  const int share = divide_up(rows_left, divide_up(rows_left, wave_rows_));
  const int num_rows = std::min({round_up(share, kernels_.tile_rows), wave_rows_, rows_left});

  const Step& step = phase.steps[next_.step].first;
  int num_pieces = 1;
  if (phase.steps[next_.step].second & batch_.outputs) {
    const Wave wave = {workers, batch_, sequences_, next_.row, num_rows};
    profile.time(step.kind, [&] { num_pieces = step.run(wave, next_.piece); });
  }
  if (++next_.piece < num_pieces) return;
  next_.piece = 0;
  if (++next_.step < phase.steps.size()) return;
  next_.step = 0;
  next_.row += num_rows;
  if (next_.row == all_rows) next_ = {.phase = next_.phase + 1};
}

}  // namespace ebbtide::encoder
