#include "cache/block_manager.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "cache/require.h"

namespace ebbtide {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the block manager is corrupt: ") + what);
}

Ledger& ledger_of(const std::vector<GroupOptions>& groups,
                  const std::optional<StateOptions>& state) {
  const PagePool* pool = state            ? state->pool.get()
                         : groups.empty() ? nullptr
                                          : groups[0].pool.get();
  require(pool != nullptr, "a model needs a cache group");
  return pool->ledger();
}

}  // namespace

BlockManager::BlockManager(std::vector<GroupOptions> groups, Table tokens, int32_t block_size,
                           bool caching, std::optional<StateOptions> state)
    : ledger_(ledger_of(groups, state)),
      tokens_(tokens),
      block_size_(block_size),
      caching_(caching),
      sequences_(tokens.rows) {
  require(block_size > 0, "the block size must be positive");
  const Ledger::Lock lock = ledger_.lock();
  for (const GroupOptions& group : groups) {
    const auto shares_pool = [&](const Group& other) { return other.pool == group.pool; };
    require(group.pool && &group.pool->ledger() == &ledger_, "the pools must share a ledger");
    require(!group.pool->on_evict && std::none_of(groups_.begin(), groups_.end(), shares_pool),
            "a pool serves one cache group of one model");
    require(group.window >= 0, "a sliding window cannot be negative");
    require(group.blocks.rows == tokens.rows && group.blocks.columns >= blocks_for(tokens.columns),
            "a block table is too small for the token table");
    groups_.push_back({group, {}});
    wants_.push_back({group.pool.get(), 0, nullptr});
  }
  if (state) {
    require(
        !state->pool->on_evict && std::ranges::count(wants_, state->pool.get(), &Want::pool) == 0,
        "a pool serves one cache group of one model");
    states_.emplace(*state, tokens.rows, block_size);
    wants_.push_back({state->pool.get(), 0, nullptr});
    state->pool->on_evict = [this](int32_t block) { states_->forget(block); };
  }
  for (int32_t index = 0; index < std::ssize(groups_); ++index) {
    groups_[index].pool->on_evict = [this, index](int32_t block) {
      groups_[index].index.erase(block);
      if (disk_) disk_->forget(index, block);
    };
  }
}

BlockManager::~BlockManager() {
  Ledger::Lock lock = ledger_.lock();
  for (int32_t slot = 0; slot < tokens_.rows; ++slot) {
    if (sequences_[slot].hashes) close(slot);
  }
  for (const Want& each : wants_) {
    each.pool->drop_cached();
    each.pool->on_evict = nullptr;
  }
  ledger_.after_release(lock);
}

// Admission

int32_t BlockManager::open(int32_t slot, std::shared_ptr<BlockHashes> hashes, int32_t num_tokens,
                           int32_t max_cached) {
  require_closed(slot);
  require_length(num_tokens);
  require(hashes != nullptr, "a sequence needs its hashes");
  if (caching_ && !hashes->bypass_cache) {
    // A few more, so that a short output does not move the whole chain.
    if (hashes->chain.empty()) hashes->chain.reserve(num_tokens / block_size_ + 8);
    hashes->extend(tokens_.row(slot), num_tokens / block_size_, block_size_);
  }
  const Ledger::Lock lock = ledger_.lock();
  return open_hashed(slot, std::move(hashes), num_tokens, std::clamp(max_cached, 0, num_tokens));
}

int32_t BlockManager::open_hashed(int32_t slot, std::shared_ptr<BlockHashes> hashes, int32_t known,
                                  int32_t max_hit) {
  Sequence& sequence = sequences_[slot] = {
      .hashes = std::move(hashes), .known = known, .max_hit = max_hit, .generation = generation_};
  ++open_slots_;
  if (!publishes(sequence)) return 0;
  const std::vector<Hash>& chain = sequence.hashes->chain;
  Hit hit = longest_hit(sequence, Tiers::memory);
  sequence.end = hit.usable;
  sequence.committed = sequence.end * block_size_;
  if (states_) {
    if (disk_) hit.seen = longest_hit(sequence, Tiers::memory_and_disk).seen;
    states_->open(slot, *sequence.hashes, known, sequence.committed, hit.seen * block_size_);
  }
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    for (int32_t entry = first_needed(index, sequence.committed); entry < sequence.end; ++entry) {
      const int32_t block = group.blocks.row(slot)[entry] = group.index.find(chain[entry]);
      group.pool->retain(block);
    }
  }
  return sequence.committed;
}

// A length is a hit if every group has the blocks that the next position attends to. With a window,
// a longer one can be a hit where a shorter one is not.
BlockManager::Hit BlockManager::longest_hit(const Sequence& sequence, Tiers tiers) const {
  const int32_t max_blocks = sequence.max_hit / block_size_;
  Hit hit;
  std::vector<int32_t> run_start(groups_.size(), 0);  // blocks from here on are all present
  for (int32_t entry = 0; entry < max_blocks; ++entry) {
    const Hash& hash = sequence.hashes->chain[entry];
    const auto is_on_disk = [&](size_t group) {
      return tiers == Tiers::memory_and_disk && disk_->contains(static_cast<int32_t>(group), hash);
    };
    bool usable = true;
    for (size_t index = 0; index < groups_.size(); ++index) {
      if (groups_[index].index.find(hash) == kNone && !is_on_disk(index)) {
        if (entry >= first_needed(index, max_blocks * block_size_)) return hit;
        run_start[index] = entry + 1;
      }
      // A window of one needs no block, but what was never computed should not count as a hit.
      usable &= run_start[index] <= std::min(first_needed(index, (entry + 1) * block_size_), entry);
    }
    if (!usable) continue;
    if (!states_ || states_->has_checkpoint(hash) || is_on_disk(groups_.size())) {
      hit.usable = entry + 1;
    }
    if (!groups_.empty() || hit.usable > entry || states_->has_seen(hash)) hit.seen = entry + 1;
  }
  return hit;
}

int32_t BlockManager::tokens_in_flight(int32_t slot) {
  const Sequence& sequence = opened(slot);
  if (!publishes(sequence)) return 0;
  const std::vector<Hash>& chain = sequence.hashes->chain;
  const int32_t hit = sequence.committed / block_size_;
  int32_t reach = hit, helper = kNone;
  for (int32_t other = prefilling_.front(); other != kNone; other = prefilling_.next(other)) {
    const Sequence& peer = sequences_[other];
    if (other == slot || !publishes(peer)) continue;
    const int32_t limit = std::min(sequence.max_hit, peer.known) / block_size_;
    int32_t common = hit;
    while (common < limit && peer.hashes->chain[common] == chain[common]) ++common;
    // What the peer has already committed would have been a hit, if waiting could make it one.
    if (common <= peer.committed / block_size_) continue;
    // A read publishes nothing until it ends, which is too long to wait for a small part of it.
    const int32_t shared = common * block_size_ - peer.committed;
    if (peer.read && 2 * shared < peer.read->num_tokens - peer.committed) continue;
    if (states_)
      common = states_->offer(other, sequence.committed, common * block_size_) / block_size_;
    if (common > reach) {
      reach = common;
      helper = other;
    }
  }
  if (states_ && helper != kNone) states_->promise(helper, reach * block_size_);
  return (reach - hit) * block_size_;
}

// Steps

size_t BlockManager::reserve(std::span<const int32_t> slots, std::span<const int32_t> num_tokens) {
  require(slots.size() == num_tokens.size(), "each slot needs one length");
  Ledger::Lock lock = ledger_.lock();
  size_t done = 0;
  while (done < slots.size() && reserve_one(lock, slots[done], num_tokens[done])) ++done;
  return done;
}

bool BlockManager::reserve_one(Ledger::Lock& lock, int32_t slot, int32_t num_tokens) {
  Sequence& sequence = opened(slot);
  require_length(num_tokens);
  if (num_tokens > sequence.end * block_size_ || (states_ && states_->lacking(slot, false) > 0)) {
    const int32_t end = std::max(blocks_for(num_tokens), sequence.end);
    want_blocks(slot, sequence.end, end);
    const Verdict verdict = states_ ? take_with_states(lock, slot) : take_wanted(lock, 0);
    if (!note(verdict, *sequence.hashes)) return false;
    sequence.end = end;
  }
  if (!sequence.started) start(slot);
  return true;
}

// Under a steady overload, newcomers that made do without a shared checkpoint would each compute
// its prefix again, and never leave room to save it. So they wait, unless there is none to wait
// for.
Verdict BlockManager::take_with_states(Ledger::Lock& lock, int32_t slot) {
  Verdict verdict = take_wanted(lock, states_->lacking(slot, false));
  const bool may_wait = !sequences_[slot].started && open_slots_ > 1;
  if (!verdict.granted && !(may_wait && states_->guards_shared_prefix(slot))) {
    states_->give_up_spares(slot, monotonic_now());
    verdict = take_wanted(lock, states_->lacking(slot, true));
  }
  if (verdict.granted) states_->give(slot, taken_states_);
  return verdict;
}

int64_t BlockManager::unreserved_blocks() const {
  int64_t blocks = 0;
  for (const Sequence& sequence : sequences_) {
    if (sequence.hashes) blocks += std::max(blocks_for(sequence.known) - sequence.end, 0);
  }
  return blocks;
}

bool BlockManager::has_room_for_prompts() {
  const Ledger::Lock lock = ledger_.lock();
  const auto blocks = static_cast<int32_t>(std::min<int64_t>(unreserved_blocks(), kMaxBlocks));
  for (size_t index = 0; index < wants_.size(); ++index) {
    wants_[index].count = index < groups_.size() ? blocks : 0;
  }
  const Verdict verdict = ledger_.assess(wants_, share_);
  missing_bytes_ = verdict.missing_bytes;
  return verdict.granted;
}

void BlockManager::map_ahead(int64_t queued_tokens) {
  const Ledger::Lock lock = ledger_.lock();
  const int64_t blocks = unreserved_blocks() + queued_tokens / block_size_;
  for (Group& group : groups_) group.pool->map_ahead(group.window == 0 ? blocks : 0);
  if (states_) wants_.back().pool->map_ahead(0);
}

// Asks each group for these entries of the slot's table.
void BlockManager::want_blocks(int32_t slot, int32_t first, int32_t end) {
  for (size_t index = 0; index < groups_.size(); ++index) {
    wants_[index].count = end - first;
    wants_[index].blocks = groups_[index].blocks.row(slot) + first;
  }
}

// The states go to `taken_states_`.
Verdict BlockManager::take_wanted(Ledger::Lock& lock, int32_t num_states) {
  if (states_) {
    taken_states_.resize(num_states);
    wants_.back().count = num_states;
    wants_.back().blocks = taken_states_.data();
  }
  return ledger_.take(lock, wants_, share_);
}

void BlockManager::start(int32_t slot) {
  Sequence& sequence = sequences_[slot];
  sequence.started = true;
  if (publishes(sequence) && sequence.committed / block_size_ < sequence.known / block_size_) {
    prefilling_.push_back(slot);
  }
}

// Records the verdict on `wants_`, which are for a sequence whose slot is open.
bool BlockManager::note(const Verdict& verdict, BlockHashes& hashes) {
  missing_bytes_ = verdict.missing_bytes;
  if (verdict.granted || open_slots_ > 1 || missing_bytes_ == 0) return verdict.granted;
  // Hits, and reuse by age, can scatter one group's blocks over the pages that another group needs.
  // If that alone stops a lone sequence, its next try must start packed, or it would never finish.
  int64_t scattered = 0;
  for (const Want& want : wants_) scattered += want.pool->scattered_bytes(want.count);
  if (scattered >= missing_bytes_) {
    hashes.bypass_cache = true;
    for (const Want& want : wants_) want.pool->drop_cached();
  }
  return false;
}

StateRows BlockManager::plan_states(std::span<const int32_t> slots, std::span<const int32_t> starts,
                                    std::span<const int32_t> ends,
                                    std::span<const int32_t> num_rows) {
  require(starts.size() == slots.size() && ends.size() == slots.size() &&
              num_rows.size() == slots.size(),
          "each slot needs one chunk");
  Ledger::Lock lock = ledger_.lock();
  // Checkpoints get only what the step's sequences have left.
  const StateCache::TakeBlock take = [&] {
    want_blocks(0, 0, 0);
    return take_wanted(lock, 1).granted ? taken_states_[0] : kNone;
  };
  StateRows rows;
  int32_t first_row = 0;
  for (size_t index = 0; index < slots.size(); ++index) {
    const StateChunk chunk = {slots[index], starts[index], ends[index], first_row, num_rows[index]};
    require(chunk.start < chunk.end && chunk.end - chunk.start <= chunk.num_rows,
            "a chunk needs a token, and a row for each");
    states().plan(chunk, published_hashes(opened(chunk.slot)), take, rows);
    first_row += chunk.num_rows;
  }
  return rows;
}

StateRows BlockManager::plan_guesses(std::span<const int32_t> slots,
                                     std::span<const int32_t> starts) {
  require(starts.size() == slots.size(), "each slot needs one position");
  StateRows rows;
  for (size_t index = 0; index < slots.size(); ++index) {
    states().plan_guess(slots[index], starts[index], opened(slots[index]).committed, rows);
  }
  return rows;
}

void BlockManager::commit(std::span<const int32_t> slots, std::span<const int32_t> num_tokens) {
  require(slots.size() == num_tokens.size(), "each slot needs one length");
  Ledger::Lock lock = ledger_.lock();
  const Nanoseconds now = monotonic_now();
  for (size_t row = 0; row < slots.size(); ++row) commit_one(slots[row], num_tokens[row], now);
  ledger_.after_release(lock);
}

void BlockManager::commit_one(int32_t slot, int32_t num_tokens, Nanoseconds now) {
  Sequence& sequence = opened(slot);
  require_length(num_tokens);
  require(num_tokens >= sequence.committed, "committed positions cannot be taken back");
  require(num_tokens <= sequence.end * block_size_, "positions must be reserved to be committed");
  const int32_t before = sequence.committed;
  sequence.committed = num_tokens;
  const int32_t full = num_tokens / block_size_;
  if (full * block_size_ > before) {
    publish(slot, before / block_size_, full);
    if (full >= sequence.known / block_size_) prefilling_.set(slot, false);
  }
  if (states_) states_->commit(slot, published_hashes(sequence), num_tokens, now);
  for (size_t index = 0; index < groups_.size(); ++index) {
    const int32_t first = first_needed(index, num_tokens);
    for (int32_t entry = first_needed(index, before); entry < first; ++entry) {
      give_up(slot, index, entry, now);
    }
  }
}

void BlockManager::publish(int32_t slot, int32_t first, int32_t end) {
  const Sequence& sequence = sequences_[slot];
  if (!publishes(sequence)) return;
  sequence.hashes->extend(tokens_.row(slot), end, block_size_);
  const std::vector<Hash>& chain = sequence.hashes->chain;
  for (Group& group : groups_) {
    const int32_t* row = group.blocks.row(slot);
    for (int32_t entry = first; entry < end; ++entry) group.index.prefetch(chain[entry]);
    for (int32_t entry = first; entry < end; ++entry) group.index.insert(chain[entry], row[entry]);
  }
  for (int32_t entry = first; disk_ && entry < end; ++entry) {
    for (size_t index = 0; index < groups_.size(); ++index) save(slot, index, entry);
  }
  if (!groups_.empty()) return;
  for (int32_t entry = first; entry < end; ++entry) states_->note_seen(chain[entry]);
}

void BlockManager::rollback(std::span<const int32_t> slots) {
  Ledger::Lock lock = ledger_.lock();
  const Nanoseconds now = monotonic_now();
  for (const int32_t slot : slots) give_up_from(slot, blocks_for(opened(slot).committed), now);
  ledger_.after_release(lock);
}

// Giving blocks up

void BlockManager::free(int32_t slot) {
  if (!at(slot).hashes) return;
  Ledger::Lock lock = ledger_.lock();
  close(slot);
  ledger_.after_release(lock);
}

void BlockManager::close(int32_t slot) {
  const Sequence& sequence = sequences_[slot];
  const Nanoseconds now = monotonic_now();
  if (sequence.read) release_read(end_read(slot), now);
  // First, so that a checkpoint is evicted before the KV that it is useless without.
  if (states_) states_->close(slot, published_hashes(sequence), sequence.committed, now);
  give_up_from(slot, 0, now);
  prefilling_.set(slot, false);
  sequences_[slot] = {};
  --open_slots_;
}

// Backwards, so that tails are evicted before the heads that they are useless without.
void BlockManager::give_up_from(int32_t slot, int32_t first, Nanoseconds now) {
  Sequence& sequence = sequences_[slot];
  for (size_t index = 0; index < groups_.size(); ++index) {
    const int32_t first_held = std::max(first, first_needed(index, sequence.committed));
    for (int32_t entry = sequence.end - 1; entry >= first_held; --entry) {
      give_up(slot, index, entry, now);
    }
  }
  sequence.end = first;
}

void BlockManager::give_up(int32_t slot, size_t index, int32_t entry, Nanoseconds now) {
  const Sequence& sequence = sequences_[slot];
  Group& group = groups_[index];
  const int32_t block = group.blocks.row(slot)[entry];
  if (block == kNone) return;  // a restore that was refused
  const bool full = (entry + 1) * block_size_ <= sequence.committed;
  if (full && !group.index.contains(block) && publishes(sequence)) {
    // It was computed twice. It stands in for its twin if that has gone, and else renews the twin.
    const int32_t twin = group.index.insert(sequence.hashes->chain.at(entry), block);
    if (twin != block) {
      group.pool->retain(twin);
      group.pool->release(twin, true, now);
    }
  }
  // On disk too it counts as just used, and it is written again if it has been evicted there.
  if (disk_ && full && sequence.started && publishes(sequence)) save(slot, index, entry);
  group.pool->release(block, group.index.contains(block), now);
}

void BlockManager::drop_cached() {
  Ledger::Lock lock = ledger_.lock();
  ++generation_;
  if (disk_) disk_->forget_all();
  for (Group& group : groups_) {
    group.pool->drop_cached();
    group.index.clear();
  }
  if (states_) states_->reset();
  ledger_.after_release(lock);
}

// Looking

int32_t BlockManager::first_needed(size_t group, int32_t num_tokens) const {
  const int32_t window = groups_.at(group).window;
  return window == 0 || num_tokens < window ? 0 : (num_tokens - window + 1) / block_size_;
}

bool BlockManager::publishes(const Sequence& sequence) const {
  return caching_ && sequence.generation == generation_ && !sequence.hashes->bypass_cache;
}

const BlockHashes* BlockManager::published_hashes(const Sequence& sequence) const {
  return publishes(sequence) ? sequence.hashes.get() : nullptr;
}

StateCache& BlockManager::states() {
  require(states_.has_value(), "the model has no recurrent state");
  return *states_;
}

int32_t BlockManager::state_block(int32_t slot) {
  opened(slot);
  return states().block_of(slot);
}

std::tuple<int32_t, int64_t> BlockManager::state_counts() {
  const Ledger::Lock lock = ledger_.lock();
  return {states().num_checkpoints(), states().missed_tokens()};
}

BlockManager::Sequence& BlockManager::at(int32_t slot) {
  require(slot >= 0 && slot < tokens_.rows, "there is no such slot");
  return sequences_[slot];
}

BlockManager::Sequence& BlockManager::opened(int32_t slot) {
  require(at(slot).hashes != nullptr, "the slot is not open");
  return sequences_[slot];
}

void BlockManager::require_closed(int32_t slot) {
  require(at(slot).hashes == nullptr, "the slot is already open");
}

void BlockManager::require_length(int32_t num_tokens) const {
  require(num_tokens >= 0 && num_tokens <= tokens_.columns, "a length is outside the token table");
}

double BlockManager::usage() const {
  const Ledger::Lock lock = ledger_.lock();
  double fullest = 0;
  for (const Want& each : wants_) {
    const double live = each.pool->live_blocks();
    if (live > 0) fullest = std::max(fullest, live / each.pool->reachable_blocks());
  }
  return fullest;
}

void BlockManager::check() const {
  const Ledger::Lock lock = ledger_.lock();
  if (states_) states_->check(held_by_reads(groups_.size()));
  for (size_t index = 0; index < groups_.size(); ++index) {
    const Group& group = groups_[index];
    group.pool->check();
    std::vector<int32_t> holders(group.pool->block_id_limit(), 0);
    for (const int32_t block : held_by_reads(index)) ++holders.at(block);
    for (int32_t slot = 0; slot < tokens_.rows; ++slot) {
      const Sequence& sequence = sequences_[slot];
      for (int32_t entry = first_needed(index, sequence.committed); entry < sequence.end; ++entry) {
        const int32_t block = group.blocks.row(slot)[entry];
        expect(block >= 0 && block < group.pool->block_id_limit(), "a table names no block");
        ++holders[block];
      }
    }
    int32_t listed = 0;
    for (int32_t block = 0; block < group.pool->block_id_limit(); ++block) {
      expect(holders[block] == group.pool->references(block), "a block's references are off");
      if (!group.index.contains(block)) {
        expect(!group.pool->is_cached(block), "a cached block has no hash");
        continue;
      }
      expect(holders[block] > 0 || group.pool->is_cached(block), "a free block can be a hit");
      expect(group.index.find(group.index.hash_of(block)) == block, "a hash leads elsewhere");
      ++listed;
    }
    expect(listed == group.index.size(), "the prefix index miscounts");
  }
}

}  // namespace ebbtide
