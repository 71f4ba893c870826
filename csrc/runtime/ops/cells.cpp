#include "runtime/ops/cells.h"

#include "kernels/matmul/packed.h"

namespace ebbtide {

Cells::Cells(std::span<const Grid> grids, std::span<const int> node_starts) {
  int64_t num_slices = 0;
  for (const Grid& grid : grids) num_slices += int64_t(grid.num_cells()) * grid.num_slices;
  // Too little for every worker is also too little for its node to matter.
  num_workers_ = int(std::min<int64_t>(node_starts.back(), num_slices));
  const int as_one_node[] = {0, num_workers_};
  if (num_workers_ < node_starts.back()) node_starts = as_one_node;

  patches_.reserve(grids.size() * (node_starts.size() - 1) + 1);
  nodes_.reserve(node_starts.size());
  int num_cells = 0;
  int64_t cost = 0;
  for (size_t node = 0; node + 1 < node_starts.size(); ++node) {
    nodes_.push_back({node_starts[node], cost});
    for (int index = 0; index < int(grids.size()); ++index) {
      const Grid& grid = grids[index];
      const auto bound = [&](int worker) {
        const int panel = share_start(grid.num_panels, worker, num_workers_);
        return std::clamp(panel, grid.first_panel, grid.end_panel);
      };
      const int first = bound(node_starts[node]);
      const int count = bound(node_starts[node + 1]) - first;
      if (count == 0) continue;
      patches_.push_back({index, first, count, grid.num_slices, grid.cell_cost, num_cells, cost});
      num_cells += count * grid.num_blocks;
      cost += count * grid.num_blocks * grid.cell_cost;
    }
  }
  nodes_.push_back({num_workers_, cost});
  patches_.push_back({0, 0, 1, 1, 1, num_cells, cost});
  tasks_per_worker_ = divide_up(num_cells, std::max(num_workers_, 1));
}

// The nearest start of a slice.
Cells::Place Cells::place_at(int64_t cost) const {
  const Patch& patch = std::ranges::upper_bound(patches_, cost, {}, &Patch::first_cost)[-1];
  const int64_t scaled = (cost - patch.first_cost) * patch.num_slices;
  const int64_t slice = (scaled + patch.cell_cost / 2) / patch.cell_cost;
  return {patch.first_cell + int(slice / patch.num_slices), int(slice % patch.num_slices)};
}

Cells::Run Cells::run_of(int worker) const {
  const auto next = std::ranges::upper_bound(nodes_, worker, {}, &Node::first_worker);
  const Node& node = next[-1];
  const auto start_of = [&](int taker) {
    const int64_t scaled = (next->first_cost - node.first_cost) * (taker - node.first_worker);
    return place_at(node.first_cost + scaled / (next->first_worker - node.first_worker));
  };
  const Place first = start_of(worker);
  const Place end = start_of(worker + 1);
  return {first, end, end.cell + (end.slice > 0 && end != first)};
}

Cell Cells::cell_of(const Run& run, int index) const {
  const Patch& patch = std::ranges::upper_bound(patches_, index, {}, &Patch::first_cell)[-1];
  const int within = index - patch.first_cell;
  return {
      .grid = patch.grid,
      .panel = patch.first_panel + within % patch.num_panels,
      .block = within / patch.num_panels,
      .first_slice = index == run.first.cell ? run.first.slice : 0,
      .end_slice = index == run.end.cell ? run.end.slice : patch.num_slices,
  };
}

}  // namespace ebbtide
