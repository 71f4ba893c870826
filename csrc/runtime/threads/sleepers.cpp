#include "runtime/threads/sleepers.h"

#include <algorithm>
#include <bit>

namespace ebbtide {

void Sleepers::wake(int end, int most) {
  while (most > 0) {
    int thread = find(next_turn_.load(std::memory_order_relaxed), end);
    if (thread == end) thread = find(0, end);
    if (thread == end) return;
    if (!claim(thread)) continue;
    --most;
    ++num_waking_;
    next_turn_.store(thread + 1, std::memory_order_relaxed);
    Bed& bed = beds_[thread];
    {
      std::lock_guard lock(bed.mutex);
      bed.is_called = true;
    }
    bed.changed.notify_one();
  }
}

bool Sleepers::claim(int thread) {
  return asleep_[thread / kWordBits].bits.fetch_and(~bit_of(thread)) & bit_of(thread);
}

int Sleepers::find(int first, int end) const {
  for (; first < end; first += kWordBits - first % kWordBits) {
    const uint64_t later = asleep_[first / kWordBits].bits >> first % kWordBits;
    if (later != 0) return std::min(first + std::countr_zero(later), end);
  }
  return end;
}

void Sleepers::wait(int thread) {
  Bed& bed = beds_[thread];
  std::unique_lock lock(bed.mutex);
  bed.changed.wait(lock, [&] { return bed.is_called; });
  bed.is_called = false;
  --num_waking_;
}

}  // namespace ebbtide
