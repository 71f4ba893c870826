#include "memory/page_pool.h"

#include <algorithm>
#include <stdexcept>
#include <string>
#include <utility>

namespace ebbtide {
namespace {

// Not simply first in line: in a cache that is always full, none would ever live to be hit.
constexpr int64_t kMinorAging = 8;

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the page pool is corrupt: ") + what);
}

}  // namespace

int32_t PoolOptions::num_pages() const {
  if (page_bytes < 1 || blocks_per_page < 1 || blocks_per_page >= kMaxBlocks || max_blocks < 1 ||
      max_blocks > kMaxBlocks) {
    throw std::invalid_argument("a pool needs at least one block, and at most 2**30");
  }
  return (max_blocks - 1) / blocks_per_page + 1;
}

PagePool::PagePool(std::shared_ptr<Ledger> ledger, std::shared_ptr<Backing> backing,
                   PoolOptions options)
    : ledger_(std::move(ledger)),
      backing_(std::move(backing)),
      options_(options),
      num_pages_(options.num_pages()),
      // The backing's own pages stay unbacked here and are in no list, so they are never chosen.
      pages_(backing_->first_page()),
      blocks_(pages_.size() * options.blocks_per_page) {
  const Ledger::Lock lock = ledger_->lock();
  ledger_->pools_.push_back(this);
}

PagePool::~PagePool() {
  Ledger::Lock lock = ledger_->lock();
  ledger_->wait_for_background(lock);
  for (size_t page = 0; page < pages_.size(); ++page) {
    if (pages_[page].state == State::live) backing_->note_idle(static_cast<int32_t>(page));
    if (pages_[page].state != State::unbacked) backing_->release(static_cast<int32_t>(page));
  }
  ledger_->used_ -= charged_bytes();
  std::erase(ledger_->pools_, this);
}

// Blocks

void PagePool::retain(int32_t block) {
  if (blocks_[block].references++ > 0) return;
  const int32_t page = block / options_.blocks_per_page;
  cached_blocks_.remove(block);
  minor_blocks_.set(block, false);
  --pages_[page].cached;
  ++pages_[page].live;
  ++live_blocks_;
  refile(page);
}

void PagePool::release(int32_t block, bool keep, Nanoseconds now, bool minor) {
  if (--blocks_[block].references > 0) return;
  const int32_t page = block / options_.blocks_per_page;
  blocks_[block].last_used = pages_[page].last_used = ledger_->stamp(now);
  --pages_[page].live;
  --live_blocks_;
  if (keep) {
    cached_blocks_.push_back(block);
    if (minor) minor_blocks_.push_back(block);
    ++pages_[page].cached;
  } else {
    make_free(block);
  }
  refile(page);
}

void PagePool::drop_cached() {
  while (!cached_blocks_.empty()) evict(cached_blocks_.front());
}

size_t PagePool::take(std::span<int32_t> blocks, int64_t max_live_pages) {
  refill_ = true;
  bool may_grow = true;
  size_t taken = 0;
  while (taken < blocks.size()) {
    const bool may_open = live_pages_ < max_live_pages;
    if (live_blocks_ + cached_blocks() < options_.max_blocks) {
      if (const int32_t page = page_with_free_block(may_open); page != kNone) {
        blocks[taken++] = take_from(page);
        continue;
      }
      // A refusal to grow stands for as long as there are cached blocks to reuse instead.
      if (may_open && (may_grow || cached_blocks_.empty())) {
        may_grow = grow();
        if (may_grow) continue;
      }
    }
    if (cached_blocks_.empty()) break;
    evict(choose_victim(may_open));
  }
  return taken;
}

// The fullest page first, so that the emptiest ones drain and can be given back.
int32_t PagePool::page_with_free_block(bool may_open) const {
  for (int level = kFullnessLevels - 1; level >= 0; --level) {
    if (!live_with_free_[level].empty()) return live_with_free_[level].front();
  }
  if (!may_open) return kNone;
  return cached_with_free_.empty() ? spare_pages_.back() : cached_with_free_.back();
}

int32_t PagePool::take_from(int32_t page) {
  const int32_t block = pages_[page].first_free;
  pages_[page].first_free = blocks_[block].next_free;
  blocks_[block].references = 1;
  ++pages_[page].live;
  ++live_blocks_;
  refile(page);
  return block;
}

// Another pool's cache gives way only if it is staler than the block that this one would reuse.
bool PagePool::grow() {
  if (unbacked_pages() == 0) return false;
  if (!ledger_->make_room(options_.page_bytes, this, stalest_block().last_used)) return false;
  const int32_t page = begin_backing();
  const bool backed = backing_->back(page);
  finish_backing(page, backed);
  if (backed && options_.elastic && options_.reserve_pages > 0) untouched_pages_.push_back(page);
  return backed;
}

int32_t PagePool::choose_victim(bool may_open) const {
  const int32_t oldest = stalest_block().index;
  const bool in_live_page = pages_[oldest / options_.blocks_per_page].state == State::live;
  if (may_open || in_live_page || live_with_cached_.empty()) return oldest;
  int32_t block = live_with_cached_.front() * options_.blocks_per_page;
  while (!is_cached(block)) ++block;
  return block;
}

void PagePool::evict(int32_t block) {
  if (on_evict) on_evict(block);
  const int32_t page = block / options_.blocks_per_page;
  cached_blocks_.remove(block);
  minor_blocks_.set(block, false);
  --pages_[page].cached;
  make_free(block);
  refile(page);
}

void PagePool::make_free(int32_t block) {
  Page& page = pages_[block / options_.blocks_per_page];
  blocks_[block].next_free = page.first_free;
  page.first_free = block;
}

// Brings a backed page's state, and the lists that it is in, into line with its counts.
void PagePool::refile(int32_t index) {
  Page& page = pages_[index];
  const State state = page.live > 0 ? State::live : page.cached > 0 ? State::cached : State::spare;
  const bool has_free = page.first_free != kNone;
  if (state != page.state) {
    if (page.state == State::live) backing_->note_idle(index);
    live_pages_ += (state == State::live) - (page.state == State::live);
    spare_pages_.set(index, state == State::spare);
    cached_pages_.set(index, state == State::cached);
    if (state != State::live) untouched_pages_.set(index, false);
    page.state = state;
  }
  cached_with_free_.set(index, state == State::cached && has_free);
  live_with_cached_.set(index, state == State::live && page.cached > 0);

  int64_t fullness = kNone;
  if (state == State::live && has_free) {
    fullness = int64_t{page.live} * kFullnessLevels / options_.blocks_per_page;
  }
  if (fullness != page.fullness) {
    if (page.fullness != kNone) live_with_free_[page.fullness].remove(index);
    if (fullness != kNone) live_with_free_[fullness].push_back(index);
    page.fullness = static_cast<int8_t>(fullness);
  }
}

// Pages

int32_t PagePool::begin_backing() {
  int32_t page = released_pages_.back();
  if (page == kNone) {
    page = static_cast<int32_t>(pages_.size());
    pages_.emplace_back();
    blocks_.resize(pages_.size() * options_.blocks_per_page);
  } else {
    released_pages_.remove(page);
  }
  pages_[page].state = State::preparing;
  ++charged_pages_;
  ledger_->used_ += options_.page_bytes;
  return page;
}

void PagePool::finish_backing(int32_t page, bool backed) {
  if (!backed) {
    refill_ = false;
    mark_unbacked(page);
    return;
  }
  if (changes_) changes_->push_back(page);
  // Downwards, so that blocks are handed out in the order of their addresses.
  pages_[page].first_free = kNone;
  pages_[page].last_used = monotonic_now();
  for (int32_t offset = options_.blocks_per_page - 1; offset >= 0; --offset) {
    make_free(page * options_.blocks_per_page + offset);
  }
  refile(page);
}

void PagePool::begin_release(int32_t page) {
  for (int32_t block = page * options_.blocks_per_page; pages_[page].cached > 0; ++block) {
    if (is_cached(block)) evict(block);
  }
  spare_pages_.remove(page);
  pages_[page].state = State::releasing;
  ++releasing_pages_;
}

void PagePool::finish_release(int32_t page) {
  if (changes_) changes_->push_back(~page);
  --releasing_pages_;
  mark_unbacked(page);
}

void PagePool::mark_unbacked(int32_t page) {
  pages_[page].state = State::unbacked;
  released_pages_.push_back(page);
  --charged_pages_;
  ledger_->used_ -= options_.page_bytes;
}

void PagePool::release_now(int32_t page) {
  begin_release(page);
  backing_->release(page);
  finish_release(page);
}

void PagePool::prefault(int32_t page) {
  if (spare_pages_.contains(page)) backing_->prefault(page);
}

void PagePool::map_ahead(int64_t blocks) {
  const int64_t pages = pages_for(blocks);
  if (pages < expected_pages_) ledger_->note_activity();  // some may now be due for release
  expected_pages_ = pages;
  if (wants_reserve()) ledger_->roused_.notify_one();
}

void PagePool::sleep(Ledger::Lock& lock) {
  ledger_->wait_for_background(lock);
  asleep_ = true;
  drop_cached();
  while (!spare_pages_.empty()) release_now(spare_pages_.front());
}

bool PagePool::wake(Ledger::Lock& lock) {
  if (!asleep_) return true;
  if (!options_.elastic) {
    ledger_->wait_for_background(lock);
    if (num_pages_ * options_.page_bytes - live_bytes() > ledger_->available()) return false;
    drop_cached();
    while (unbacked_pages() > 0) {
      if (grow()) continue;
      sleep(lock);
      return false;
    }
  }
  asleep_ = false;
  refill_ = true;
  ledger_->note_activity();
  return true;
}

std::vector<int32_t> PagePool::take_changes() {
  if (!changes_) {
    changes_.emplace();
    for (int32_t page = 0; page < static_cast<int32_t>(pages_.size()); ++page) {
      const State state = pages_[page].state;
      if (state != State::unbacked && state != State::preparing) changes_->push_back(page);
    }
  }
  return std::exchange(*changes_, {});
}

bool PagePool::follow(std::span<const int32_t> changes) {
  for (const int32_t change : changes) {
    const int32_t page = change < 0 ? ~change : change;
    if (page < backing_->first_page() || page - backing_->first_page() >= num_pages_) {
      throw std::out_of_range("the pool has no such page");
    }
    if (change < 0) {
      backing_->note_idle(page);
      backing_->release(page);
      continue;
    }
    if (!backing_->back(page)) return false;
    backing_->prefault(page);
  }
  return true;
}

// Time

PagePool::Stalest PagePool::stalest_block() const {
  if (cached_blocks_.empty()) return {};
  const Stalest oldest = {cached_blocks_.front(), blocks_[cached_blocks_.front()].last_used};
  if (minor_blocks_.empty()) return oldest;
  const Stalest minor = {minor_blocks_.front(), aged(blocks_[minor_blocks_.front()].last_used)};
  return minor.last_used < oldest.last_used ? minor : oldest;
}

PagePool::Stalest PagePool::stalest_page() const {
  if (cached_pages_.empty()) return {};
  const Stalest oldest = {cached_pages_.front(), pages_[cached_pages_.front()].last_used};
  if (minor_blocks_.empty()) return oldest;
  const int32_t page = minor_blocks_.front() / options_.blocks_per_page;
  if (pages_[page].live > 0 || pages_[page].cached > 1) return oldest;
  const Stalest minor = {page, aged(pages_[page].last_used)};
  return minor.last_used < oldest.last_used ? minor : oldest;
}

Nanoseconds PagePool::aged(Nanoseconds last_used) const {
  return last_used - (kMinorAging - 1) * std::max<Nanoseconds>(monotonic_now() - last_used, 0);
}

Nanoseconds PagePool::next_expiry() const {
  if (cached_blocks_.empty()) return kNever;
  return later(blocks_[cached_blocks_.front()].last_used, options_.ttl);
}

void PagePool::expire(Nanoseconds now) {
  while (!cached_blocks_.empty() && next_expiry() <= now) evict(cached_blocks_.front());
}

Nanoseconds PagePool::surplus_since() const {
  if (fixed() || spare_pages_.size() <= (asleep_ ? 0 : ready_pages())) return kNever;
  return pages_[spare_pages_.front()].last_used;
}

bool PagePool::wants_reserve() const {
  return refill_ && !asleep_ && spare_pages_.size() < ready_pages() && unbacked_pages() > 0;
}

// Counts

int64_t PagePool::pages_for(int64_t blocks) const {
  return (blocks + options_.blocks_per_page - 1) / options_.blocks_per_page;
}

int64_t PagePool::pages_to_open(int32_t count) const {
  return std::max<int64_t>(pages_for(int64_t{live_blocks_} + count) - live_pages_, 0);
}

int64_t PagePool::pages_to_back(int32_t count) const {
  const int64_t usable_pages = live_pages_ + cached_pages_.size() + spare_pages_.size();
  const int64_t blocks = int64_t{live_blocks_} + cached_blocks() + count;
  return std::max<int64_t>(pages_for(blocks) - usable_pages, 0);
}

int64_t PagePool::reachable_blocks() const {
  if (fixed()) return options_.max_blocks;
  const int64_t more_pages = std::max<int64_t>(ledger_->available(), 0) / options_.page_bytes;
  const int64_t pages = std::min<int64_t>(live_pages_ + more_pages, num_pages_);
  return std::min<int64_t>(pages * options_.blocks_per_page, options_.max_blocks);
}

int64_t PagePool::scattered_bytes(int32_t more) const {
  if (fixed()) return 0;
  const int64_t packed_pages = pages_for(int64_t{live_blocks_} + more);
  return std::max<int64_t>(live_pages_ - packed_pages, 0) * options_.page_bytes;
}

PageCounts PagePool::page_counts() const {
  const int32_t spare = charged_pages_ - live_pages_ - cached_pages_.size() - releasing_pages_;
  return {unbacked_pages(), spare, live_pages_, cached_pages_.size(), releasing_pages_};
}

void PagePool::check() const {
  int32_t live_blocks = 0, live_pages = 0, charged_pages = 0;
  for (int32_t index = 0; index < static_cast<int32_t>(pages_.size()); ++index) {
    const Page& page = pages_[index];
    int32_t live = 0, cached = 0, free = 0;
    for (int32_t offset = 0; offset < options_.blocks_per_page; ++offset) {
      const int32_t block = index * options_.blocks_per_page + offset;
      expect(references(block) >= 0, "a block was released too often");
      expect(references(block) == 0 || !is_cached(block), "a live block can be evicted");
      live += references(block) > 0;
      cached += is_cached(block);
    }
    expect(live == page.live && cached == page.cached, "a page miscounts its blocks");
    expect((live > 0) == (page.state == State::live), "a live block is outside the live pages");
    expect((live == 0 && cached > 0) == cached_pages_.contains(index), "a cached page is misfiled");
    expect((page.state == State::spare) == spare_pages_.contains(index),
           "a spare page is misfiled");
    expect(live > 0 || !untouched_pages_.contains(index), "an empty page waits to be faulted in");
    if (live + cached > 0 || page.state == State::spare) {
      for (int32_t block = page.first_free; block != kNone; block = blocks_[block].next_free) {
        expect(references(block) == 0 && !is_cached(block), "a block in use can be handed out");
        expect(++free <= options_.blocks_per_page, "a block was freed twice");
      }
      expect(live + cached + free == options_.blocks_per_page, "a block is lost");
    }
    live_blocks += live;
    live_pages += live > 0;
    charged_pages += page.state != State::unbacked;
  }
  expect(live_blocks == live_blocks_ && live_pages == live_pages_, "the live counts are off");
  expect(charged_pages == charged_pages_, "the ledger is charged for other pages than are backed");
  expect(live_blocks_ + cached_blocks() <= options_.max_blocks, "it holds more than its cap");
}

}  // namespace ebbtide
