// The cost of each task of a step that is cut for any number of threads, and run one at a time.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/threads/thread_pool.h"

namespace ebbtide {

// What lies between two barriers. The calling thread's own work counts as a job of one task.
struct TracedJob {
  std::string_view kind;  // of its op
  int64_t bytes_read;     // of weights, KV and recurrent state
  std::vector<double> task_seconds;
};

// The caller does worker 0's tasks and a second thread does all the others', so that the caller's
// caches hold what they would among that many threads.
class TaskTrace {
 public:
  // The second thread's caches are colder than a real worker's when it starts a job. `turn` moves
  // that cost to another share, so that it is in no task's median over several turns.
  TaskTrace(int num_threads, int turn) : node_starts_{0, num_threads}, turn_(turn) {}

  std::span<const int> node_starts() const { return node_starts_; }

  // The time up to here goes to the last kind, if there is one.
  void set_kind(std::string_view kind);
  // For the next job.
  void note_reads(int64_t num_bytes) { bytes_read_ = num_bytes; }
  void run(int num_tasks, const std::function<void(int index, int worker)>& task);

  std::vector<TracedJob> take() { return std::exchange(jobs_, {}); }

 private:
  using Clock = std::chrono::steady_clock;

  // Seconds since the last call.
  double lap();

  int node_starts_[2];
  int turn_;
  ThreadPool pair_{2};
  std::string_view kind_;
  int64_t bytes_read_ = 0;
  Clock::time_point last_;
  std::vector<TracedJob> jobs_;
};

}  // namespace ebbtide
