// The cost of each task of a step that is cut for any number of threads, and run on one.
#pragma once

#include <chrono>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/thread_pool.h"

namespace ebbtide {

// What lies between two barriers. The calling thread's own work counts as a job of one task.
struct TracedJob {
  std::string_view kind;  // of its op
  int64_t bytes_read;     // of weights, KV and recurrent state
  std::vector<double> task_seconds;
};

class TaskTrace {
 public:
  explicit TaskTrace(int num_threads) : node_starts_{0, num_threads} {}

  std::span<const int> node_starts() const { return node_starts_; }

  // The time up to here goes to the last kind, if there is one.
  void set_kind(std::string_view kind) {
    if (!kind_.empty()) jobs_.push_back({kind_, 0, {lap()}});
    kind_ = kind;
    lap();
  }
  // For the next job.
  void note_reads(int64_t num_bytes) { bytes_read_ = num_bytes; }

  // The shares go last to first, so that none finds its weights fetched by the one before.
  template <class Task>
  void run(int num_tasks, const Task& task) {
    set_kind(kind_);
    TracedJob job = {kind_, std::exchange(bytes_read_, 0), std::vector<double>(num_tasks)};
    const int num_shares = std::min(num_tasks, node_starts_[1]);
    lap();
    for (int share = num_shares - 1; share >= 0; --share) {
      const int end = share_start(num_tasks, share + 1, num_shares);
      for (int index = share_start(num_tasks, share, num_shares); index < end; ++index) {
        task(index, 0);
        job.task_seconds[index] = lap();
      }
    }
    jobs_.push_back(std::move(job));
    lap();
  }

  std::vector<TracedJob> take() { return std::exchange(jobs_, {}); }

 private:
  using Clock = std::chrono::steady_clock;

  // Seconds since the last call.
  double lap() {
    const Clock::time_point start = std::exchange(last_, Clock::now());
    return std::chrono::duration<double>(last_ - start).count();
  }

  int node_starts_[2];
  std::string_view kind_;
  int64_t bytes_read_ = 0;
  Clock::time_point last_;
  std::vector<TracedJob> jobs_;
};

}  // namespace ebbtide
