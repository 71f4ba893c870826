// An encoder's pass: recorded once, and run in pieces, between which the caller may do other work.
//
// A phase is a run of steps that need no row but their own. It takes the rows a wave at a time,
// through all of its steps, so only what passes between phases takes memory for every row.
#pragma once

#include <functional>
#include <vector>

#include "runtime/profile.h"
#include "runtime/workers.h"

namespace ebbtide::encoder {

constexpr int kPerSequence = 0;  // in place of the batch's rows that make one row of a phase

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

  // From the wave's first row.
  Rows rows(Tensor tensor) const { return whole(tensor).from(tensor.is_whole ? first_row : 0); }
  Rows whole(Tensor tensor) const {
    return tensor.room < 0 ? Rows{} : Rows{batch.rooms[tensor.room], tensor.stride};
  }
  // The multiply-adds of a piece: some 20 ms with AVX2.
  int64_t piece_products() const { return int64_t(workers.size()) << 30; }
};

struct Step {
  const char* kind;
  // Does one piece of the wave's work, and returns how many pieces that has.
  std::function<int(const Wave&, int piece)> run;
};

enum class Progress { kPaused, kFinished, kInterrupted };

class Program {
 public:
  Program(const Kernels& kernels, ThreadPool& pool, int wave_rows)
      : kernels_(kernels), pool_(pool), wave_rows_(wave_rows) {}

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

  void run_piece(Workers&);

  const Kernels& kernels_;
  ThreadPool& pool_;
  const int wave_rows_;
  std::vector<Phase> phases_;
  Batch batch_ = {};
  Sequences sequences_{{}};
  Cursor next_;
};

}  // namespace ebbtide::encoder
