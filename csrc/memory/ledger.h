// One limit for all page pools and other charges of a process, and the thread that tends them.
//
// One lock guards the ledger, its pools and whatever their eviction callbacks touch. Hold it for
// every call but the constructor and the destructor. Calls that are handed the lock may let go of
// it, before they change anything, to wait for the background thread.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <limits>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace ebbtide {

using Nanoseconds = int64_t;
constexpr Nanoseconds kNever = std::numeric_limits<int64_t>::max();
constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

Nanoseconds monotonic_now();

constexpr Nanoseconds later(Nanoseconds time, Nanoseconds delay) {
  return time > kNever - delay ? kNever : time + delay;
}

class PagePool;

// Blocks that are asked of one pool.
struct Want {
  PagePool* pool;
  int32_t count;
  int32_t* blocks;  // [count], written by `take`
};

struct Verdict {
  bool granted;
  int64_t missing_bytes = 0;  // of a refusal that more room in the ledger would lift
};

class Ledger {
 public:
  using Lock = std::unique_lock<std::mutex>;

  Ledger(int64_t limit, Nanoseconds release_delay, bool background);
  ~Ledger();

  // Ends the background thread, if there is one. Call it without the lock.
  void stop();

  Lock lock() const { return Lock(mutex_); }

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_; }
  // What could be had by giving up every spare and cached page.
  int64_t available() const;

  void set_limit(Lock& lock, int64_t limit);
  bool charge(Lock& lock, int64_t bytes, bool force);
  void refund(int64_t bytes);
  int64_t give_back(Lock& lock, int64_t bytes);

  // Takes all the blocks, each with one reference, or none. The pools must differ. No page is
  // made live that would put their live pages past `share` bytes.
  Verdict take(Lock& lock, std::span<const Want> wants, int64_t share = kUnlimited);
  // What `take` would say, unless a backing refused.
  Verdict assess(std::span<const Want> wants, int64_t share) const;
  // Call after releasing blocks. Over the limit, the pages that they leave go back at once.
  void after_release(Lock& lock);

  // Until as many calls of `resume`, the background thread leaves every backing alone.
  void pause(Lock& lock);
  void resume();

  // Does the background thread's work that is due `ahead` from now, or that of so many pages.
  void settle(Lock& lock, Nanoseconds ahead, int64_t most_pages = kUnlimited);

 private:
  friend class PagePool;

  // A time of use that no other block has, so that the order of release is the order of age.
  Nanoseconds stamp(Nanoseconds now) {
    return last_stamp_ = now > last_stamp_ ? now : last_stamp_ + 1;
  }
  bool needs_reclaiming(std::span<const Want> wants) const;
  bool make_room(int64_t bytes, const PagePool* asker, Nanoseconds cached_before);
  bool release_one(const PagePool* asker, Nanoseconds cached_before);
  void enforce_limit(Lock& lock);

  void note_activity();
  void wait_for_background(Lock& lock);
  void run();
  bool tend_one_page(Lock& lock, Nanoseconds now);
  template <typename Call>
  void without_lock(Lock& lock, Call call);
  Nanoseconds next_deadline() const;

  mutable std::mutex mutex_;
  std::vector<PagePool*> pools_;
  int64_t limit_;
  int64_t charges_ = 0;
  int64_t used_ = 0;  // the charges, and every page that is not unbacked
  Nanoseconds last_stamp_ = 0;
  const Nanoseconds release_delay_;

  bool in_transit_ = false;  // one page is being prepared or released, outside the lock
  int waiters_ = 0;
  std::condition_variable arrived_;

  int pauses_ = 0;
  bool active_ = false;
  bool dozing_ = false;
  bool stopping_ = false;
  std::condition_variable roused_;
  std::thread thread_;
};

}  // namespace ebbtide
