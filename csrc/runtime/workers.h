// What a step's ops run on: the kernels of one instruction set, the threads, and their scratch.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "kernels/kernels.h"
#include "runtime/threads/task_trace.h"
#include "runtime/threads/thread_pool.h"

namespace ebbtide {

// Tells the task that ends the last part of a result, which then finishes it with no barrier.
class alignas(64) PartCounter {
 public:
  // After returning true it counts from zero again.
  bool completes(int num_parts, int of_all) {
    if (num_parts == of_all) return true;
    if (num_done_.fetch_add(num_parts, std::memory_order_acq_rel) + num_parts < of_all)
      return false;
    num_done_.store(0, std::memory_order_relaxed);
    return true;
  }

 private:
  std::atomic<int> num_done_ = 0;
};

class Workers {
 public:
  // With a trace, the work is cut for its number of threads, and the pool's are left alone.
  Workers(const Kernels& kernels, ThreadPool& pool, std::span<char> quantized_inputs = {},
          TaskTrace* trace = nullptr)
      : kernels(kernels),
        quantized_inputs(quantized_inputs),
        node_starts(trace ? trace->node_starts() : pool.node_starts()),
        pool_(pool),
        trace_(trace) {}

  const Kernels& kernels;
  const std::span<char> quantized_inputs;  // scratch for products with integer weights
  const std::span<const int> node_starts;  // see `ThreadPool`
  std::span<float> lora_scratch = {};
  // Scratch for the parts of a result that threads share. Any size gives the same answer.
  std::span<float> partials = {};

  int size() const { return node_starts.back(); }
  // Whether a task was skipped because the pool was interrupted. All later ones then are.
  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }

  // For one job.
  std::span<PartCounter> counters(int count) {
    if (counters_.size() < size_t(count)) counters_ = std::vector<PartCounter>(count);
    return counters_;
  }

  // What the next job has to read from memory.
  void note_reads(int64_t num_bytes) {
    if (trace_) trace_->note_reads(num_bytes);
  }

  template <class Task>
  void run(int num_tasks, const Task& task) {
    run_to_end(num_tasks, [&](int index, int worker) {
      if (pool_.interrupted()) stopped_.store(true, std::memory_order_relaxed);
      if (!stopped()) task(index, worker);
    });
  }

  // Skips no task, for a short job whose results the caller relies on.
  template <class Task>
  void run_to_end(int num_tasks, const Task& task) {
    trace_ ? trace_->run(num_tasks, std::cref(task)) : pool_.run(num_tasks, task);
  }

  // For work on single rows. Up to `rows_per_task` of them stay on the calling thread.
  template <class RowTask>
  void run_rows(int num_rows, int rows_per_task, const RowTask& task) {
    run(divide_up(num_rows, rows_per_task), [&](int index, int) {
      const int end = std::min(num_rows, (index + 1) * rows_per_task);
      for (int row = index * rows_per_task; row < end; ++row) task(row);
    });
  }

  // The same for rows that have independent parts. While there are threads to spare, each row is
  // cut into runs of them, for `task(row, first part, end part)`.
  template <class PartTask>
  void run_row_parts(int num_rows, int rows_per_task, int num_parts, const PartTask& task) {
    if (num_rows == 0 || num_rows >= size() * rows_per_task) {
      return run_rows(num_rows, rows_per_task, [&](int row) { task(row, 0, num_parts); });
    }
    const int cuts = std::clamp(size() / num_rows, 1, num_parts);
    run(num_rows * cuts, [&](int index, int) {
      const int cut = index % cuts;
      task(index / cuts, share_start(num_parts, cut, cuts), share_start(num_parts, cut + 1, cuts));
    });
  }

 private:
  ThreadPool& pool_;
  TaskTrace* trace_;
  std::vector<PartCounter> counters_;
  alignas(kLinePairBytes) std::atomic<bool> stopped_ = false;
};

}  // namespace ebbtide
