// Numbered threads that sleep, and are woken one by one. That costs nothing while none sleeps.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <vector>

namespace ebbtide {

// What different threads write lies this far apart, because CPUs fetch cache lines in pairs.
constexpr size_t kLinePairBytes = 128;

class alignas(kLinePairBytes) Sleepers {
 public:
  explicit Sleepers(int size) : asleep_((size + kWordBits - 1) / kWordBits), beds_(size) {}

  // Whoever makes the condition hold must call `wake` afterwards. Returns whether it was woken.
  template <class Condition>
  bool sleep_unless(int thread, const Condition& holds) {
    asleep_[thread / kWordBits].bits |= bit_of(thread);
    if (holds() && claim(thread)) return false;
    wait(thread);
    return true;
  }

  // Wakes at most so many of the threads below `end`. They take turns from call to call.
  void wake(int end, int most);

  bool is_asleep(int thread) const { return asleep_[thread / kWordBits].bits & bit_of(thread); }
  // Those that have been woken and have not run yet.
  int num_waking() const { return num_waking_.load(std::memory_order_relaxed); }

 private:
  static constexpr int kWordBits = 64;

  struct alignas(kLinePairBytes) Word {
    std::atomic<uint64_t> bits = 0;
  };

  struct Bed {
    std::mutex mutex;
    std::condition_variable changed;
    bool is_called = false;
  };

  static uint64_t bit_of(int thread) { return uint64_t(1) << thread % kWordBits; }
  // Counts the thread as awake. Of several callers, one gets true.
  bool claim(int thread);
  // The first sleeper from `first` on, or `end`.
  int find(int first, int end) const;
  void wait(int thread);

  std::vector<Word> asleep_;
  std::vector<Bed> beds_;
  std::atomic<int> num_waking_ = 0;
  std::atomic<int> next_turn_ = 0;
};

}  // namespace ebbtide
