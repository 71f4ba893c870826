// One cache group's blocks and the pages that hold them.
//
// A block is free, live (it has references) or cached (it has none, and its contents are kept).
// Blocks are taken through `Ledger::take`. Hold the ledger's lock for every call but the
// constructor and the destructor.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "memory/backing.h"
#include "memory/index_list.h"
#include "memory/ledger.h"

namespace ebbtide {

// Leaves room in an int32 for the rest of the last page.
constexpr int32_t kMaxBlocks = 1 << 30;

struct PoolOptions {
  int64_t page_bytes = 0;
  int32_t blocks_per_page = 0;
  int32_t max_blocks = 0;  // live and cached together
  bool elastic = true;     // if not, every page is backed while the pool is awake
  Nanoseconds ttl = kNever;
  int32_t reserve_pages = 0;

  // Throws std::invalid_argument if the sizes make no sense.
  int32_t num_pages() const;
};

struct PageCounts {
  int32_t unbacked, spare, live, cached, releasing;
};

class PagePool {
 public:
  // The pool starts asleep.
  PagePool(std::shared_ptr<Ledger> ledger, std::shared_ptr<Backing> backing, PoolOptions options);
  ~PagePool();
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  // Told of each cached block as it is evicted, on any thread, under the ledger's lock.
  std::function<void(int32_t block)> on_evict;

  // Adds a reference to a live or cached block.
  void retain(int32_t block);
  // Drops a reference. With the last one the block is cached if `keep`, and free if not. A
  // `minor` one ages faster where room is needed, but expires no sooner.
  void release(int32_t block, bool keep, Nanoseconds now, bool minor = false);
  void evict(int32_t block);  // a cached one
  void drop_cached();

  // The background thread keeps pages ready for this many blocks, beside the reserve.
  void map_ahead(int64_t blocks);

  void sleep(Ledger::Lock& lock);
  bool wake(Ledger::Lock& lock);
  // Faults the page in if it is spare.
  void prefault(int32_t page);

  // For keeping another process's pages like these. Returns what has happened since the last call,
  // in order: a page's number if it was backed, and the complement if it was released. Nothing is
  // noted before the first call, which returns the pages that are backed then.
  std::vector<int32_t> take_changes();
  // Does to this pool's backing what happened to another's. This pool must hand out no blocks.
  // Returns false if a page was refused.
  bool follow(std::span<const int32_t> changes);

  Ledger& ledger() const { return *ledger_; }
  const PoolOptions& options() const { return options_; }
  int32_t live_blocks() const { return live_blocks_; }
  int32_t cached_blocks() const { return cached_blocks_.size(); }
  bool is_cached(int32_t block) const { return cached_blocks_.contains(block); }
  int32_t references(int32_t block) const { return blocks_.at(block).references; }
  // No block from here on has ever been used.
  int32_t block_id_limit() const { return static_cast<int32_t>(blocks_.size()); }
  int64_t live_bytes() const { return live_pages_ * options_.page_bytes; }
  // What could be live at once, if this pool got all that the ledger has available.
  int64_t reachable_blocks() const;
  // What packing the live blocks would save, once there are `more` of them.
  int64_t scattered_bytes(int32_t more) const;
  PageCounts page_counts() const;

  // Recounts everything, and throws std::runtime_error at the first mismatch.
  void check() const;

 private:
  friend class Ledger;

  // `preparing` is a spare page that the background thread is still faulting in.
  enum class State : uint8_t { unbacked, preparing, spare, live, cached, releasing };
  static constexpr int kFullnessLevels = 8;

  struct Block {
    int32_t references = 0;
    int32_t next_free = kNone;
    Nanoseconds last_used = 0;
  };
  struct Page {
    State state = State::unbacked;
    int8_t fullness = kNone;  // which of `live_with_free_` it is in
    int32_t live = 0;
    int32_t cached = 0;
    int32_t first_free = kNone;
    Nanoseconds last_used = 0;
  };

  struct Stalest {
    int32_t index = kNone;
    Nanoseconds last_used = kNever;  // or as it counts for a minor block
  };

  bool fixed() const { return !options_.elastic && !asleep_; }
  int64_t pages_for(int64_t blocks) const;
  int32_t unbacked_pages() const { return num_pages_ - charged_pages_; }
  int64_t charged_bytes() const { return charged_pages_ * options_.page_bytes; }
  // What no other user of the ledger can have.
  int64_t pinned_bytes() const { return fixed() ? charged_bytes() : live_bytes(); }
  // The fewest further pages that must become live, for `count` more live blocks.
  int64_t pages_to_open(int32_t count) const;
  // The pages that must be backed, for `count` more live blocks and no eviction.
  int64_t pages_to_back(int32_t count) const;

  // Fills `blocks`, never with more than `max_live_pages` live. Returns how many it got.
  size_t take(std::span<int32_t> blocks, int64_t max_live_pages);
  int32_t page_with_free_block(bool may_open) const;
  int32_t take_from(int32_t page);
  bool grow();
  int32_t choose_victim(bool may_open) const;
  void make_free(int32_t block);
  void refile(int32_t page);

  // The cached block, and the cached page, that give way first.
  Stalest stalest_block() const;
  Stalest stalest_page() const;
  Nanoseconds aged(Nanoseconds last_used) const;
  void expire(Nanoseconds now);
  Nanoseconds next_expiry() const;
  // Since when the oldest spare page beyond the reserve has been empty.
  Nanoseconds surplus_since() const;
  bool wants_reserve() const;
  int64_t ready_pages() const { return options_.reserve_pages + expected_pages_; }

  // The backing is called between each `begin` and its `finish`, with or without the lock.
  int32_t begin_backing();
  void finish_backing(int32_t page, bool backed);
  void begin_release(int32_t page);
  void finish_release(int32_t page);
  void mark_unbacked(int32_t page);
  void release_now(int32_t page);

  const std::shared_ptr<Ledger> ledger_;
  const std::shared_ptr<Backing> backing_;
  const PoolOptions options_;
  const int32_t num_pages_;

  // These grow to the most pages ever backed at once: unused addresses cost nothing.
  std::vector<Page> pages_;
  std::vector<Block> blocks_;
  std::optional<std::vector<int32_t>> changes_;

  IndexList cached_blocks_;  // least recently used first, as are the next three
  IndexList minor_blocks_;   // some of those
  IndexList cached_pages_;
  IndexList spare_pages_;
  IndexList released_pages_;
  IndexList untouched_pages_;  // live, backed on a step's path and not yet faulted in; oldest first
  IndexList cached_with_free_;
  IndexList live_with_cached_;
  std::array<IndexList, kFullnessLevels> live_with_free_;

  int32_t live_blocks_ = 0;
  int32_t live_pages_ = 0;
  int32_t charged_pages_ = 0;
  int32_t releasing_pages_ = 0;
  int64_t expected_pages_ = 0;
  bool asleep_ = true;
  bool refill_ = false;
};

}  // namespace ebbtide
