#include "runtime/linear.h"

#include <numeric>
#include <stdexcept>
#include <vector>

namespace ebbtide {
namespace {

// The product is cut into cells of one panel by one block of rows. Each worker gets an equal run of
// cells, so that it reads the weights in order. The cells left over are cut again by rows: 15
// panels on 2 threads would otherwise leave one idle for an eighth of the time.
class Cells {
 public:
  struct Piece {
    int panel;
    int first_row;
    int num_rows;  // 0 for a task with nothing to do
  };

  Cells(const Product& product, int num_rows, int tile_rows, int num_workers)
      : first_panel_(product.first_panel),
        num_panels_(product.end_panel - product.first_panel),
        num_rows_(num_rows),
        num_workers_(num_workers) {
    block_rows_ = round_up(divide_up(num_rows, divide_up(num_rows, kMaxMatmulRows)), tile_rows);
    const int num_cells = num_panels_ * divide_up(num_rows, block_rows_);
    whole_cells_ = num_cells / num_workers;
    const int left_over = num_cells % num_workers;
    cuts_ = std::min(block_rows_ / tile_rows, num_workers / std::gcd(num_workers, left_over));
    num_cut_pieces_ = left_over * cuts_;
    tasks_per_worker_ = whole_cells_ + divide_up(num_cut_pieces_, num_workers);
  }

  int tasks_per_worker() const { return tasks_per_worker_; }

  Piece piece(int worker, int turn) const {
    if (turn < whole_cells_) return cell(worker * whole_cells_ + turn);
    const int index = (turn - whole_cells_) * num_workers_ + worker;
    if (index >= num_cut_pieces_) return {};
    const Piece whole = cell(whole_cells_ * num_workers_ + index / cuts_);
    const int begin = whole.num_rows * (index % cuts_) / cuts_;
    const int end = whole.num_rows * (index % cuts_ + 1) / cuts_;
    return {whole.panel, whole.first_row + begin, end - begin};
  }

 private:
  Piece cell(int index) const {
    const int first_row = index / num_panels_ * block_rows_;
    const int panel = first_panel_ + index % num_panels_;
    return {panel, first_row, std::min(block_rows_, num_rows_ - first_row)};
  }

  int first_panel_;
  int num_panels_;
  int num_rows_;
  int num_workers_;
  int block_rows_;
  int whole_cells_;  // for each worker
  int cuts_;         // of each cell left over
  int num_cut_pieces_;
  int tasks_per_worker_;
};

// Products that run between two barriers.
class Round {
 public:
  explicit Round(Workers& workers) : workers_(workers), lora_(workers) {}

  // Takes as many of the rows as the scratch has room for, and returns their number.
  int add(const Product& product, int first_row) {
    const Linear& linear = product.linear;
    int num_rows = product.num_rows - first_row;
    const PackedMatrix& weight = linear.weight;
    const RowAdapters adapters = linear.adapters ? linear.adapters + first_row : nullptr;
    if (adapters) num_rows = lora_.rows_that_fit(weight, adapters, num_rows);
    if (num_rows == 0) return 0;
    Rows operands = linear.input.from(first_row);
    if (weight.format.is_integer()) {
      const std::span<char> free = workers_.quantized_inputs.subspan(scratch_used_);
      operands = {free.data(), weight.format.input_stride(weight.num_inputs)};
      const int room = int(free.size() / operands.stride);
      if (room == 0) return 0;
      num_rows = divide_up(num_rows, divide_up(num_rows, room));
      scratch_used_ += num_rows * operands.stride;
    }
    const Cells cells(product, num_rows, workers_.kernels.tile_rows, workers_.size());
    parts_.push_back({&linear, first_row, operands, cells, rows_to_quantize_, tasks_per_worker_});
    if (weight.format.is_integer()) rows_to_quantize_ += num_rows;
    tasks_per_worker_ += cells.tasks_per_worker();
    if (adapters) {
      const Rows input = linear.input.from(first_row);
      parts_.back().first_lora_row = lora_.add(weight, adapters, input, num_rows);
    }
    return num_rows;
  }

  bool empty() const { return parts_.empty(); }

  void run() {
    // A row takes about as long as handing over a task.
    constexpr int kRowsPerTask = 4;
    if (rows_to_quantize_ > 0) {
      workers_.run_rows(rows_to_quantize_, kRowsPerTask, [&](int row) { quantize(row); });
    }
    lora_.shrink();
    workers_.run(tasks_per_worker_ * workers_.size(), [&](int task, int) { multiply(task); });
    parts_.clear();
    lora_.clear();
    scratch_used_ = rows_to_quantize_ = tasks_per_worker_ = 0;
  }

 private:
  struct Part {
    const Linear* linear;
    int first_row;
    Rows operands;  // from that row on, as the kernel reads them
    Cells cells;
    int first_quantized_row;
    int first_turn;
    int first_lora_row = 0;
  };

  const Part& last_part_up_to(int value, int Part::* start) const {
    const auto is_before = [&](const Part& part) { return part.*start <= value; };
    return std::partition_point(parts_.begin(), parts_.end(), is_before)[-1];
  }

  void quantize(int index) const {
    const Part& part = last_part_up_to(index, &Part::first_quantized_row);
    const int row = index - part.first_quantized_row;
    workers_.kernels.integers->quantize_inputs(part.linear->input.row<char>(part.first_row + row),
                                               part.linear->weight, part.operands.row<char>(row));
  }

  std::pair<const Part&, Cells::Piece> piece_of(int worker, int turn) const {
    const Part& part = last_part_up_to(turn, &Part::first_turn);
    return {part, part.cells.piece(worker, turn - part.first_turn)};
  }

  // That of the worker's next task, which may be the next expert's, or else this task's own.
  const uint32_t* next_panel(int worker, int turn) const {
    const bool has_next =
        turn + 1 < tasks_per_worker_ && piece_of(worker, turn + 1).second.num_rows > 0;
    const auto [part, piece] = piece_of(worker, turn + has_next);
    return part.linear->weight.panel(piece.panel);
  }

  void multiply(int task) const {
    const int worker = task / tasks_per_worker_;
    const int turn = task % tasks_per_worker_;
    const auto [part, piece] = piece_of(worker, turn);
    if (piece.num_rows == 0) return;
    const Linear& linear = *part.linear;
    const Kernels& kernels = workers_.kernels;
    const auto matmul =
        linear.weight.format.is_integer() ? kernels.integers->matmul : kernels.matmul;
    const LoraRow* lora = nullptr;
    if (linear.adapters) {
      lora = lora_.rows_from(part.first_lora_row + piece.first_row);
      prefetch_expands({lora, size_t(piece.num_rows)}, piece.panel);
    }
    matmul({
        .weight = linear.weight,
        .epilogue = linear.epilogue,
        .nonlinearity = linear.nonlinearity,
        .clamp = linear.clamp,
        .scale = linear.scale,
        .input = part.operands.from(piece.first_row),
        .output = linear.output.from(part.first_row + piece.first_row),
        .num_rows = piece.num_rows,
        .panel = piece.panel,
        .next_panel = next_panel(worker, turn),
        .lora = lora,
    });
  }

  Workers& workers_;
  std::vector<Part> parts_;
  LoraRound lora_;
  size_t scratch_used_ = 0;
  int rows_to_quantize_ = 0;
  int tasks_per_worker_ = 0;
};

}  // namespace

void run_products(Workers& workers, std::span<const Product> products) {
  Round round(workers);
  for (const Product& product : products) {
    for (int row = 0; row < product.num_rows;) {
      row += round.add(product, row);
      if (row == product.num_rows) break;
      if (round.empty()) throw std::invalid_argument("the scratch cannot hold a row of inputs");
      round.run();
    }
  }
  if (!round.empty()) round.run();
}

}  // namespace ebbtide
