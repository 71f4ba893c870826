#include "runtime/threads/task_trace.h"

namespace ebbtide {

void TaskTrace::set_kind(std::string_view kind) {
  const double seconds = lap();
  if (!kind_.empty()) jobs_.push_back({kind_, 0, {seconds}});
  kind_ = kind;
  lap();
}

void TaskTrace::run(int num_tasks, const std::function<void(int, int)>& task) {
  set_kind(kind_);
  TracedJob job = {kind_, std::exchange(bytes_read_, 0), std::vector<double>(num_tasks)};
  const int num_shares = std::clamp(num_tasks, 1, node_starts_[1]);
  const auto run_share = [&](int share) {
    const int end = share_start(num_tasks, share + 1, num_shares);
    lap();
    for (int index = share_start(num_tasks, share, num_shares); index < end; ++index) {
      task(index, 0);
      job.task_seconds[index] = lap();
    }
  };
  // Downwards, so that no share finds its weights fetched by the one before.
  const int num_others = num_shares - 1;
  std::atomic<bool> others_are_done = num_others == 0;
  pair_.run(std::min(num_shares, 2), [&](int index, int) {
    if (index == 0) {
      while (!others_are_done) std::this_thread::yield();
      return run_share(0);
    }
    for (int left = num_others; left > 0; --left) run_share(1 + (left + turn_) % num_others);
    others_are_done = true;
  });
  jobs_.push_back(std::move(job));
  lap();
}

double TaskTrace::lap() {
  const Clock::time_point start = std::exchange(last_, Clock::now());
  return std::chrono::duration<double>(last_ - start).count();
}

}  // namespace ebbtide
