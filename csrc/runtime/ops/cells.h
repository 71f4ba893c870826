// Cuts matrices' work into an equal run for each worker, which so reads its weights in order.
//
// A cell is one panel by one block of rows. A memory node's workers get the cells of the panels
// that lie on it: its share of every matrix. A run may start or end inside a cell, at one of its
// slices. Each task works out its own cells, so the calling thread's part does not grow with the
// threads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/threads/thread_pool.h"

namespace ebbtide {

// The cells of one product.
struct Grid {
  int num_panels;  // of the matrix
  int first_panel;
  int end_panel;
  int num_blocks;
  int64_t cell_cost;  // in any unit
  int num_slices;     // of a cell

  int num_cells() const { return (end_panel - first_panel) * num_blocks; }
};

struct Cell {
  int grid;
  int panel;
  int block;
  int first_slice;
  int end_slice;
};

class Cells {
 public:
  Cells(std::span<const Grid>, std::span<const int> node_starts);

  int num_tasks() const { return num_workers_ * tasks_per_worker_; }

  // Calls `work(cell, next)`, where `next` is what the same worker has next, or else the same cell.
  template <class Work>
  void for_each_cell(int task, const Work& work) const {
    const Run run = run_of(task / tasks_per_worker_);
    const int count = run.end_cell - run.first.cell;
    const int turn = task % tasks_per_worker_;
    const int first = run.first.cell + share_start(count, turn, tasks_per_worker_);
    const int end = run.first.cell + share_start(count, turn + 1, tasks_per_worker_);
    for (int index = first; index < end; ++index) {
      work(cell_of(run, index), cell_of(run, std::min(index + 1, run.end_cell - 1)));
    }
  }

 private:
  // One grid's cells on one node. They are numbered, and their costs added, through all nodes.
  struct Patch {
    int grid;
    int first_panel;
    int num_panels;
    int num_slices;
    int64_t cell_cost;
    int first_cell;
    int64_t first_cost;
  };

  struct Node {
    int first_worker;
    int64_t first_cost;
  };

  struct Place {
    int cell;
    int slice;

    bool operator==(const Place&) const = default;
  };

  struct Run {
    Place first;
    Place end;
    int end_cell;  // past the last that it has any slice of
  };

  Place place_at(int64_t cost) const;
  Run run_of(int worker) const;
  Cell cell_of(const Run&, int index) const;

  // Each ends with an entry that only marks the end.
  std::vector<Patch> patches_;
  std::vector<Node> nodes_;
  int num_workers_;
  int tasks_per_worker_;
};

}  // namespace ebbtide
