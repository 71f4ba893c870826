#include "runtime/ops/linear.h"

#include <stdexcept>
#include <vector>

#include "kernels/encoder/bounded.h"
#include "runtime/ops/cells.h"

namespace ebbtide {
namespace {

// Reading a panel from memory takes about as long as multiplying it by so many rows.
constexpr int kRowsPerRead = 6;
// With so many cells for each worker, whole ones share out evenly enough.
constexpr int kEnoughCellsPerWorker = 16;
// Threads share the rounding of a row in parts of this size, if it takes longer than a barrier.
constexpr int kInputsPerPart = 512;
constexpr int kLeastInputsToShare = 6144;

// Only where each group of a row is rounded with no regard to the others.
int parts_to_quantize(const PackedMatrix& weight) {
  const bool can_share =
      weight.format.is_grouped() && !weight.format.rotated && !weight.input_order;
  return can_share && weight.num_inputs >= kLeastInputsToShare ? weight.num_inputs / kInputsPerPart
                                                               : 1;
}

// Products that run between two barriers.
class Round {
 public:
  Round(Workers& workers, size_t num_products) : workers_(workers), lora_(workers) {
    parts_.reserve(num_products);
    grids_.reserve(num_products);
  }

  // Takes as many of the rows as the scratch has room for, and returns their number.
  int add(const Product& product, int first_row) {
    const Linear& linear = product.linear;
    const PackedMatrix& weight = linear.weight;
    Part part = {&linear, first_row, product.num_rows - first_row, linear.input.from(first_row)};
    const Rows input = part.operands;
    const RowAdapters adapters = linear.adapters ? linear.adapters + first_row : nullptr;
    if (adapters) part.num_rows = lora_.rows_that_fit(weight, adapters, part.num_rows);
    if (part.num_rows > 0 && weight.format.is_integer()) plan_quantizing(part);
    if (part.num_rows == 0) return 0;
    if (adapters) part.first_lora_row = lora_.add(weight, adapters, input, part.num_rows);

    const int tile_rows = workers_.kernels.tile_rows;
    const int least_blocks = divide_up(part.num_rows, kMaxMatmulRows);
    part.block_rows = round_up(divide_up(part.num_rows, least_blocks), tile_rows);
    const int cell_rows = std::min(part.block_rows, part.num_rows);
    parts_.push_back(part);
    grids_.push_back({
        .num_panels = weight.num_panels,
        .first_panel = product.first_panel,
        .end_panel = product.end_panel,
        .num_blocks = divide_up(part.num_rows, part.block_rows),
        .cell_cost = int64_t(weight.num_lines()) * (kRowsPerRead + cell_rows),
        .num_slices = part.block_rows / tile_rows,
    });
    return part.num_rows;
  }

  bool empty() const { return parts_.empty(); }

  void run() {
    quantize();
    lora_.shrink();
    counters_ = workers_.counters(split_inputs());
    const Cells cells(grids_, workers_.node_starts);
    workers_.note_reads(weight_bytes());
    workers_.run(cells.num_tasks(), [&](int task, int) {
      cells.for_each_cell(task, [&](const Cell& cell, const Cell& next) { multiply(cell, next); });
    });
    parts_.clear();
    grids_.clear();
    quantized_.clear();
    lora_.clear();
    scratch_used_ = rows_to_quantize_ = 0;
  }

 private:
  // Some rows of a product.
  struct Part {
    const Linear* linear;
    int first_row;
    int num_rows;
    Rows operands;  // from the first row on, as the kernel reads them
    int block_rows = 0;
    int first_lora_row = 0;
    // With these, a cell's slices are segments of its inputs (split-K). Without, tiles of its rows.
    float* partials = nullptr;
    int first_counter = 0;
  };

  struct Quantized {
    const PackedMatrix* weight;
    Rows input;
    Rows output;
    int first_row;  // among those of the round
  };

  // Cuts the part's rows to those that fit. The experts of a single row share one copy of it.
  void plan_quantizing(Part& part) {
    const PackedMatrix& weight = part.linear->weight;
    if (!quantized_.empty()) {
      const Quantized& last = quantized_.back();
      const PackedMatrix& other = *last.weight;
      if (last.input.data == part.operands.data && last.input.stride == part.operands.stride &&
          rows_to_quantize_ - last.first_row == part.num_rows && other.format == weight.format &&
          other.num_inputs == weight.num_inputs && other.input_order == weight.input_order) {
        part.operands = last.output;
        return;
      }
    }
    const std::span<char> free = workers_.quantized_inputs.subspan(scratch_used_);
    const Rows output = {free.data(), weight.format.input_stride(weight.num_inputs)};
    const int room = int(free.size() / output.stride);
    part.num_rows = room == 0 ? 0 : divide_up(part.num_rows, divide_up(part.num_rows, room));
    if (part.num_rows == 0) return;
    quantized_.push_back(
        {&weight, std::exchange(part.operands, output), output, rows_to_quantize_});
    rows_to_quantize_ += part.num_rows;
    scratch_used_ += part.num_rows * output.stride;
  }

  void quantize() {
    if (quantized_.empty()) return;
    // A row takes about as long as handing over a task.
    constexpr int kRowsPerTask = 4;
    int num_parts = INT32_MAX;
    for (const Quantized& each : quantized_) {
      num_parts = std::min(num_parts, parts_to_quantize(*each.weight));
    }
    const auto quantize_parts = [&](int index, int first, int end) {
      const Quantized& own =
          std::ranges::upper_bound(quantized_, index, {}, &Quantized::first_row)[-1];
      PackedMatrix weight = *own.weight;
      const int first_block = share_start(weight.num_blocks(), first, num_parts);
      const int end_input = share_start(weight.num_blocks(), end, num_parts) * kBlockInputs;
      const int first_input = first_block * kBlockInputs;
      weight.num_inputs = std::min(weight.num_inputs, end_input) - first_input;
      const Kernels& kernels = workers_.kernels;
      const int row = index - own.first_row;
      const auto quantize_inputs = weight.format.is_bounded ? kernels.bounded->quantize_inputs
                                                            : kernels.integers->quantize_inputs;
      quantize_inputs(own.input.row<char>(row) + first_input * kernels.activation_bytes, weight,
                      own.output.row<char>(row) + first_block * weight.format.input_block_bytes());
    };
    workers_.run_row_parts(rows_to_quantize_, kRowsPerTask, num_parts, quantize_parts);
  }

  // A single tile of rows can only be cut along its inputs. Returns the counters that this needs.
  int split_inputs() {
    int num_cells = 0;
    for (const Grid& grid : grids_) num_cells += grid.num_cells();
    if (workers_.size() == 1 || num_cells >= kEnoughCellsPerWorker * workers_.size()) return 0;
    std::span<float> free = workers_.partials;
    int num_counters = 0;
    for (size_t index = 0; index < parts_.size(); ++index) {
      Part& part = parts_[index];
      Grid& grid = grids_[index];
      const size_t num_floats = grid.num_cells() * partial_floats(part);
      if (part.num_rows > workers_.kernels.tile_rows || num_floats > free.size()) continue;
      grid.num_slices = part.linear->weight.num_segments();
      part.partials = free.data();
      part.first_counter = num_counters;
      free = free.subspan(num_floats);
      num_counters += grid.num_cells();
    }
    return num_counters;
  }

  // Of one cell.
  static size_t partial_floats(const Part& part) {
    return size_t(part.linear->weight.num_segments()) * part.num_rows * kPanelWidth;
  }

  int64_t weight_bytes() const {
    int64_t num_words = 0;
    for (size_t index = 0; index < parts_.size(); ++index) {
      const int64_t num_panels = grids_[index].end_panel - grids_[index].first_panel;
      num_words += num_panels * parts_[index].linear->weight.num_lines() * kPanelWidth;
    }
    return num_words * sizeof(uint32_t);
  }

  void multiply(const Cell& cell, const Cell& next) const {
    const Part& part = parts_[cell.grid];
    const Grid& grid = grids_[cell.grid];
    const Linear& linear = *part.linear;
    int first_row = cell.block * part.block_rows;
    int num_rows = std::min(part.block_rows, part.num_rows - first_row);
    if (!part.partials) {
      const int skipped = share_start(num_rows, cell.first_slice, grid.num_slices);
      first_row += skipped;
      num_rows = share_start(num_rows, cell.end_slice, grid.num_slices) - skipped;
      if (num_rows == 0) return;
    }
    MatmulTask task = {
        .weight = linear.weight,
        .epilogue = linear.epilogue,
        .nonlinearity = linear.nonlinearity,
        .clamp = linear.clamp,
        .scale = linear.scale,
        .input = part.operands.from(first_row),
        .output = linear.output.from(part.first_row + first_row),
        .num_rows = num_rows,
        .panel = cell.panel,
        .next_panel = parts_[next.grid].linear->weight.panel(next.panel),
    };
    if (linear.adapters) {
      task.lora = lora_.rows_from(part.first_lora_row + first_row);
      prefetch_expands({task.lora, size_t(num_rows)}, cell.panel);
    }
    const Kernels& kernels = workers_.kernels;
    auto matmul = linear.weight.format.is_integer() ? kernels.integers->matmul : kernels.matmul;
    if (linear.weight.format.is_bounded) matmul = kernels.bounded->matmul;
    const int num_slices = cell.end_slice - cell.first_slice;
    if (!part.partials || num_slices == grid.num_slices) return matmul(task);

    const int index = cell.panel - grid.first_panel;
    task.partials = part.partials + index * partial_floats(part);
    task.first_segment = cell.first_slice;
    task.end_segment = cell.end_slice;
    matmul(task);
    if (!counters_[part.first_counter + index].completes(num_slices, grid.num_slices)) return;
    task.merges = true;
    matmul(task);
  }

  Workers& workers_;
  std::vector<Part> parts_;
  std::vector<Grid> grids_;  // by part
  std::vector<Quantized> quantized_;
  std::span<PartCounter> counters_;
  LoraRound lora_;
  size_t scratch_used_ = 0;
  int rows_to_quantize_ = 0;
};

}  // namespace

void run_products(Workers& workers, std::span<const Product> products) {
  Round round(workers, products.size());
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
