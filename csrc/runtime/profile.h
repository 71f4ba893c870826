// When each op of a program ran.
#pragma once

#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

namespace ebbtide {

// On the monotonic clock.
inline int64_t now_ns() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

struct Timing {
  const char* kind;
  int64_t start_ns;
  int64_t end_ns;
};

class Profile {
 public:
  void start() {
    timings_.clear();
    is_running_ = true;
  }

  std::vector<Timing> stop() {
    is_running_ = false;
    return std::exchange(timings_, {});
  }

  bool is_running() const { return is_running_; }

  template <class Work>
  void time(const char* kind, const Work& work) {
    if (!is_running_ || timings_.size() >= kMaxTimings) return work();
    const int64_t start = now_ns();
    work();
    timings_.push_back({kind, start, now_ns()});
  }

 private:
  // 12 MiB. A profile that is left running keeps its beginning.
  static constexpr size_t kMaxTimings = 500'000;

  bool is_running_ = false;
  std::vector<Timing> timings_;
};

}  // namespace ebbtide
