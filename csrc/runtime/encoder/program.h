// An encoder's pass: recorded once, and run in pieces, between which the caller may do other work.
//
// A phase is a run of steps that need no row but their own. It takes the rows a wave at a time,
// through all of its steps, so only what passes between phases takes memory for every row.
// Where a phase is short, each thread takes a wave of its own through it, and meets no barrier.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "runtime/profile.h"
#include "runtime/workers.h"

namespace ebbtide::encoder {

constexpr int kPerSequence = 0;  // in place of the batch's rows that make one row of a phase
// The multiply-adds that a thread does between two chances to pause: some 20 ms with AVX2.
constexpr int64_t kPieceProducts = 1 << 30;

// Rows in one of a pass's rooms of scratch.
struct Tensor {
  int room = -1;
  size_t stride = 0;      // bytes
  bool is_whole = false;  // or it has only a wave's rows
};

// Contiguous rows of int32 or float32, which the caller owns and has checked.
struct BatchArray {
  void* data;
  int width;

  template <class Element>
  Element* row(int index) const {
    return static_cast<Element*>(data) + size_t(index) * width;
  }
};

struct Batch {
  std::vector<int> lengths;
  std::vector<int> pool_starts;    // by sequence, or empty
  std::vector<BatchArray> arrays;  // inputs and outputs, by the numbers that the steps have
  std::vector<char*> rooms;
  uint64_t outputs;  // a bit for each that is wanted
  std::span<char> quantized_inputs;
  std::span<float> partials;
};

// Where a batch's sequences lie. Each starts a new tile of keys and values.
struct Sequences {
  explicit Sequences(std::span<const int> lengths);

  int size() const { return int(starts.size()) - 1; }
  int num_rows() const { return starts.back(); }
  int length(int sequence) const { return starts[sequence + 1] - starts[sequence]; }
  int of_row(int row) const;
  // The sequence's block table, for blocks of one tile.
  const int32_t* blocks(int sequence) const { return &tiles[first_tiles[sequence]]; }

  int longest = 0;
  std::vector<int> starts = {0};
  std::vector<int> first_tiles;
  std::vector<int32_t> tiles;
};

struct Wave {
  Workers& workers;
  const Batch& batch;
  const Sequences& sequences;
  int first_row;
  int num_rows;
  int first_scratch_row = 0;  // in the tensors that are not whole

  // From the wave's first row.
  Rows rows(Tensor tensor) const {
    return whole(tensor).from(tensor.is_whole ? first_row : first_scratch_row);
  }
  Rows whole(Tensor tensor) const {
    return tensor.room < 0 ? Rows{} : Rows{batch.rooms[tensor.room], tensor.stride};
  }
};

struct Step {
  const char* kind;
  // Does one piece of the wave's work, and returns how many pieces that has.
  std::function<int(const Wave&, int piece)> run;
  // The multiply-adds of a row, and those for each key that it attends to.
  int64_t products = 0;
  int64_t products_per_key = 0;
};

enum class Progress { kPaused, kFinished, kInterrupted };

class Program {
 public:
  Program(const Kernels&, ThreadPool&, int wave_rows);
  Program(const Program&) = delete;

  void add_phase(int rows_per_result) { phases_.push_back({rows_per_result, {}}); }
  // To the last phase. `outputs` has a bit for each that needs the step.
  void add(Step, uint64_t outputs);

  void start(Batch);
  // Runs at least one piece, and stops at the first that ends after so long.
  Progress advance(double seconds);

  Profile profile;

 private:
  struct Phase {
    int rows_per_result;
    std::vector<std::pair<Step, uint64_t>> steps;
  };

  // The next piece to run.
  struct Cursor {
    size_t phase = 0;
    int row = 0;
    size_t step = 0;
    int piece = 0;
  };

  int rows_left() const;
  void end_rows(int count);
  void run_piece(Workers&);
  // Returns false, having done nothing, if there are too few rows or they would take too long.
  bool run_own_waves(Workers&);

  const Kernels& kernels_;
  ThreadPool& pool_;
  const int wave_rows_;
  std::vector<std::unique_ptr<ThreadPool>> pools_of_one_;  // by worker
  std::vector<Phase> phases_;
  Batch batch_ = {};
  Sequences sequences_{{}};
  Cursor next_;
};

}  // namespace ebbtide::encoder
