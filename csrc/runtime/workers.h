// What an op runs on: the kernels of one instruction set, and the threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>

#include "kernels/kernels.h"
#include "runtime/thread_pool.h"

namespace ebbtide {

class Workers {
 public:
  Workers(const Kernels& kernels, ThreadPool& pool, std::span<char> quantized_inputs = {})
      : kernels(kernels), quantized_inputs(quantized_inputs), pool_(pool) {}

  const Kernels& kernels;
  const std::span<char> quantized_inputs;  // scratch for products with integer weights
  std::span<float> lora_scratch = {};

  int size() const { return pool_.size(); }
  // Whether a task was skipped because the pool was interrupted. All later ones then are.
  bool stopped() const { return stopped_.load(std::memory_order_relaxed); }

  template <class Task>
  void run(int num_tasks, const Task& task) {
    pool_.run(num_tasks, [&](int index, int worker) {
      if (pool_.interrupted()) stopped_.store(true, std::memory_order_relaxed);
      if (!stopped()) task(index, worker);
    });
  }

  // For work on single rows. Up to `rows_per_task` of them stay on the calling thread.
  template <class RowTask>
  void run_rows(int num_rows, int rows_per_task, const RowTask& task) {
    run(divide_up(num_rows, rows_per_task), [&](int index, int) {
      const int end = std::min(num_rows, (index + 1) * rows_per_task);
      for (int row = index * rows_per_task; row < end; ++row) task(row);
    });
  }

 private:
  ThreadPool& pool_;
  std::atomic<bool> stopped_ = false;
};

}  // namespace ebbtide
