#include "memory/ledger.h"

#include <algorithm>
#include <chrono>

#include "memory/page_pool.h"

namespace ebbtide {
namespace {

// Under load the thread looks in this often, so that no step pays a system call to wake it.
constexpr std::chrono::milliseconds kTick{100};

}  // namespace

Nanoseconds monotonic_now() {
  const auto since_boot = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(since_boot).count();
}

Ledger::Ledger(int64_t limit, Nanoseconds release_delay, bool background)
    : limit_(limit), release_delay_(release_delay) {
  if (background) thread_ = std::thread(&Ledger::run, this);
}

Ledger::~Ledger() { stop(); }

void Ledger::stop() {
  if (!thread_.joinable()) return;
  {
    const Lock held = lock();
    stopping_ = true;
  }
  roused_.notify_one();
  thread_.join();
}

int64_t Ledger::available() const {
  int64_t bytes = limit_ - charges_;
  for (const PagePool* pool : pools_) bytes -= pool->pinned_bytes();
  return bytes;
}

void Ledger::set_limit(Lock& lock, int64_t limit) {
  limit_ = limit;
  note_activity();
  enforce_limit(lock);
}

bool Ledger::charge(Lock& lock, int64_t bytes, bool force) {
  if (!force && bytes > std::max<int64_t>(available(), 0)) return false;
  charges_ += bytes;
  used_ += bytes;
  enforce_limit(lock);
  return true;
}

void Ledger::refund(int64_t bytes) {
  charges_ -= bytes;
  used_ -= bytes;
  for (const PagePool* pool : pools_) {
    if (pool->wants_reserve()) note_activity();
  }
}

int64_t Ledger::give_back(Lock& lock, int64_t bytes) {
  wait_for_background(lock);
  for (PagePool* pool : pools_) pool->refill_ = false;
  const int64_t before = used_;
  while (before - used_ < bytes && release_one(nullptr, kNever)) continue;
  return before - used_;
}

Verdict Ledger::assess(std::span<const Want> wants, int64_t share) const {
  int64_t to_open = 0, to_charge = 0, live = 0;
  for (const auto& [pool, count, blocks] : wants) {
    if (count > pool->options_.max_blocks - pool->live_blocks_) return {false};
    const int64_t bytes = pool->pages_to_open(count) * pool->options_.page_bytes;
    live += pool->live_bytes();
    to_open += bytes;
    if (!pool->fixed()) to_charge += bytes;
  }
  if (to_open > 0 && live + to_open > share) return {false};
  const int64_t missing = to_charge > 0 ? to_charge - available() : 0;
  return missing > 0 ? Verdict{false, missing} : Verdict{true};
}

Verdict Ledger::take(Lock& lock, std::span<const Want> wants, int64_t share) {
  // The page in transit may be just the one that is lacking. A short wait beats a preemption.
  if (in_transit_ && needs_reclaiming(wants)) wait_for_background(lock);
  if (const Verdict verdict = assess(wants, share); !verdict.granted) return verdict;
  note_activity();

  for (size_t index = 0; index < wants.size(); ++index) {
    const auto& [pool, count, blocks] = wants[index];
    // Reuse by age can make more pages live than the fewest. It may have what later pools leave.
    int64_t room = available();
    int64_t share_left = share;
    for (size_t other = 0; other < wants.size(); ++other) {
      const PagePool& peer = *wants[other].pool;
      const int64_t pages = other > index ? peer.pages_to_open(wants[other].count) : 0;
      share_left -= peer.live_bytes() + pages * peer.options_.page_bytes;
      if (!peer.fixed()) room -= pages * peer.options_.page_bytes;
    }
    room = pool->fixed() ? share_left : std::min(room, share_left);
    const int64_t may_open = std::clamp<int64_t>(room / pool->options_.page_bytes,
                                                 pool->pages_to_open(count), pool->num_pages_);
    const size_t taken =
        pool->take({blocks, static_cast<size_t>(count)}, pool->live_pages_ + may_open);
    if (!pool->untouched_pages_.empty()) roused_.notify_one();
    if (taken == static_cast<size_t>(count)) continue;

    // The backing refused a page that the ledger had room for.
    const Nanoseconds now = monotonic_now();
    for (size_t undone = 0; undone <= index; ++undone) {
      const Want& want = wants[undone];
      const size_t held = undone == index ? taken : want.count;
      for (size_t block = 0; block < held; ++block)
        want.pool->release(want.blocks[block], false, now);
    }
    return {false};
  }
  return {true};
}

void Ledger::after_release(Lock& lock) {
  note_activity();
  enforce_limit(lock);
}

bool Ledger::needs_reclaiming(std::span<const Want> wants) const {
  int64_t bytes = 0;
  for (const auto& [pool, count, blocks] : wants) {
    const int64_t pages = pool->pages_to_back(count);
    if (pages > pool->unbacked_pages()) return true;
    bytes += pages * pool->options_.page_bytes;
  }
  return bytes > 0 && bytes > limit_ - used_;
}

bool Ledger::make_room(int64_t bytes, const PagePool* asker, Nanoseconds cached_before) {
  while (bytes > limit_ - used_) {
    if (!release_one(asker, cached_before)) return false;
  }
  return true;
}

// Releases a spare page, or else the least recently used cached one, of any pool but the asker.
bool Ledger::release_one(const PagePool* asker, Nanoseconds cached_before) {
  PagePool* stalest = nullptr;
  int32_t stalest_page = kNone;
  for (PagePool* pool : pools_) {
    if (pool == asker || pool->fixed()) continue;
    if (!pool->spare_pages_.empty()) {
      pool->release_now(pool->spare_pages_.front());
      return true;
    }
    if (const auto [page, last_used] = pool->stalest_page(); last_used < cached_before) {
      cached_before = last_used;
      stalest = pool;
      stalest_page = page;
    }
  }
  if (stalest != nullptr) stalest->release_now(stalest_page);
  return stalest != nullptr;
}

void Ledger::enforce_limit(Lock& lock) {
  if (used_ <= limit_) return;
  wait_for_background(lock);
  make_room(0, nullptr, kNever);
}

// The background thread

void Ledger::note_activity() {
  active_ = true;
  if (!dozing_) return;
  dozing_ = false;
  roused_.notify_one();
}

void Ledger::wait_for_background(Lock& lock) {
  if (!in_transit_) return;
  note_activity();
  ++waiters_;
  arrived_.wait(lock, [this] { return !in_transit_; });
  --waiters_;
}

void Ledger::pause(Lock& lock) {
  ++pauses_;
  wait_for_background(lock);
}

void Ledger::resume() {
  --pauses_;
  note_activity();
}

void Ledger::settle(Lock& lock, Nanoseconds ahead, int64_t most_pages) {
  do {
    wait_for_background(lock);
  } while (most_pages-- > 0 &&
           tend_one_page(lock, later(std::max(monotonic_now(), last_stamp_), ahead)));
}

void Ledger::run() {
  Lock held = lock();
  while (!stopping_) {
    const bool may_tend = waiters_ == 0 && pauses_ == 0 && !in_transit_;
    if (may_tend && tend_one_page(held, monotonic_now())) continue;
    const Nanoseconds deadline = next_deadline();
    const std::chrono::nanoseconds until_due(deadline - monotonic_now());
    if (active_ || until_due < kTick) {
      active_ = false;
      roused_.wait_for(held, kTick);
      continue;
    }
    dozing_ = true;
    roused_.wait_for(held, std::min<std::chrono::nanoseconds>(until_due, std::chrono::hours(24)));
    dozing_ = false;
  }
}

bool Ledger::tend_one_page(Lock& lock, Nanoseconds now) {
  // A prompt takes all its pages at once, and its later steps find them resident. A page in transit
  // is never released: whoever would release one waits first.
  for (PagePool* pool : pools_) {
    if (const int32_t page = pool->untouched_pages_.front(); page != kNone) {
      pool->untouched_pages_.remove(page);
      without_lock(lock, [&] { pool->backing_->prefault_in_use(page); });
      return true;
    }
  }
  for (PagePool* pool : pools_) {
    pool->expire(now);
    // Room for two, so that a page is not prepared only to be given up to the next small charge.
    if (pool->wants_reserve() && limit_ - used_ >= 2 * pool->options_.page_bytes) {
      const int32_t page = pool->begin_backing();
      bool backed = false;
      without_lock(lock, [&] {
        backed = pool->backing_->back(page);
        if (backed) pool->backing_->prefault(page);
      });
      pool->finish_backing(page, backed);
      return true;
    }
  }
  for (PagePool* pool : pools_) {
    const Nanoseconds due = later(pool->surplus_since(), release_delay_);
    if (due == kNever || due > now) continue;
    const int32_t page = pool->spare_pages_.front();
    pool->begin_release(page);
    without_lock(lock, [&] { pool->backing_->release(page); });
    pool->finish_release(page);
    return true;
  }
  return false;
}

template <typename Call>
void Ledger::without_lock(Lock& lock, Call call) {
  in_transit_ = true;
  lock.unlock();
  call();
  lock.lock();
  in_transit_ = false;
  arrived_.notify_all();
}

Nanoseconds Ledger::next_deadline() const {
  Nanoseconds deadline = kNever;
  for (const PagePool* pool : pools_) {
    const Nanoseconds release = later(pool->surplus_since(), release_delay_);
    deadline = std::min({deadline, pool->next_expiry(), release});
  }
  return deadline;
}

}  // namespace ebbtide
