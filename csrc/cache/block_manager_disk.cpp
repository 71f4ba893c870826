// The block manager's side of the disk tier: which blocks go there, and reading a hit back.
//
// A read fills blocks of its own, which nobody else can see until they have been checked. They then
// enter the prefix cache, and the slot finds them there as it would any hit.
#include <algorithm>
#include <ranges>
#include <utility>

#include "cache/block_manager.h"
#include "cache/require.h"

namespace ebbtide {

void BlockManager::attach_disk(std::shared_ptr<disk::Store> store, int32_t max_drafts) {
  require(store->num_groups() == std::ssize(wants_), "the disk store has other cache groups");
  const Ledger::Lock lock = ledger_.lock();
  disk_ = std::move(store);
  max_drafts_ = max_drafts;
  if (states_) states_->attach_disk(disk_.get(), static_cast<int32_t>(groups_.size()));
}

// The block that is listed for the entry's hash, which may be a twin of the slot's.
void BlockManager::save(int32_t slot, size_t group, int32_t entry) {
  const Hash& hash = sequences_[slot].hashes->chain.at(entry);
  const int32_t block = groups_[group].index.find(hash);
  if (block != kNone) disk_->save(static_cast<int32_t>(group), block, hash);
}

std::tuple<int32_t, int64_t> BlockManager::disk_hit(int32_t slot) {
  const Sequence& sequence = opened(slot);
  if (!disk_ || !publishes(sequence)) return {sequence.committed, 0};
  const Ledger::Lock lock = ledger_.lock();
  const int32_t num_tokens = longest_hit(sequence, Tiers::memory_and_disk).usable * block_size_;
  if (num_tokens <= sequence.committed) return {sequence.committed, 0};
  int64_t bytes = 0;
  for (const disk::Wanted& each : plan_read(sequence, num_tokens).missing) {
    bytes += disk_->record_bytes(each.group);
  }
  return {num_tokens, bytes};
}

// The missing blocks have no ids yet. They come group by group, with the state last.
BlockManager::Read BlockManager::plan_read(const Sequence& sequence, int32_t num_tokens) const {
  Read read = {.num_tokens = num_tokens, .present = {}, .missing = {}};
  const auto add = [&](size_t group, int32_t block, const Hash& hash) {
    (block == kNone ? read.missing : read.present)
        .push_back({static_cast<int32_t>(group), block, hash});
  };
  const std::vector<Hash>& chain = sequence.hashes->chain;
  const int32_t end = num_tokens / block_size_;
  for (size_t group = 0; group < groups_.size(); ++group) {
    // As in `longest_hit`, a window of one needs its last block too.
    for (int32_t entry = std::min(first_needed(group, num_tokens), end - 1); entry < end; ++entry) {
      add(group, groups_[group].index.find(chain[entry]), chain[entry]);
    }
  }
  if (states_) add(groups_.size(), states_->checkpoint_of(chain[end - 1]), chain[end - 1]);
  return read;
}

std::optional<int64_t> BlockManager::begin_read(int32_t slot, int32_t num_tokens) {
  Sequence& sequence = opened(slot);
  require(disk_ && publishes(sequence) && !sequence.read, "the slot cannot read from disk");
  require(num_tokens > sequence.committed && num_tokens <= sequence.max_hit &&
              num_tokens % block_size_ == 0,
          "a read must lengthen the slot's hit by whole blocks");
  Ledger::Lock lock = ledger_.lock();
  Read read = plan_read(sequence, num_tokens);
  for (const disk::Wanted& each : read.present) wants_[each.group].pool->retain(each.block);

  std::vector<int32_t> fresh(read.missing.size());
  int32_t* next = fresh.data();
  for (int32_t group = 0; group < std::ssize(wants_); ++group) {
    Want& want = wants_[group];
    want.count =
        static_cast<int32_t>(std::ranges::count(read.missing, group, &disk::Wanted::group));
    want.blocks = std::exchange(next, next + want.count);
  }
  const Verdict verdict = ledger_.take(lock, wants_, share_);
  missing_bytes_ = verdict.missing_bytes;
  if (!verdict.granted) {
    read.missing.clear();
    release_read(read, monotonic_now());
    ledger_.after_release(lock);
    return std::nullopt;
  }
  for (size_t index = 0; index < fresh.size(); ++index) read.missing[index].block = fresh[index];
  read.number = disk_->begin_read(read.missing);
  sequence.read = std::move(read);
  // So that those with the same prefix wait for it.
  if (!sequence.started) start(slot);
  return sequence.read->number;
}

int32_t BlockManager::finish_read(int32_t slot, int32_t num_good) {
  require(opened(slot).read.has_value(), "the slot is not reading");
  Ledger::Lock lock = ledger_.lock();
  const Read read = end_read(slot);
  const Sequence before = sequences_[slot];
  if (publishes(before)) {
    for (int32_t index = 0; index < std::min<int64_t>(num_good, read.bases.size()); ++index) {
      const auto& [group, block, hash] = read.missing[index];
      const int64_t base = read.bases[index];
      if (group < std::ssize(groups_)) {
        groups_[group].index.insert(hash, block);
      } else if (base <= read.num_tokens && base >= std::max(read.num_tokens - max_drafts_, 0)) {
        states_->adopt(hash, block, static_cast<int32_t>(base));
      }
    }
    close(slot);
    open_hashed(slot, before.hashes, before.known, before.max_hit);
    start(slot);
  }
  release_read(read, monotonic_now());
  ledger_.after_release(lock);
  return sequences_[slot].committed;
}

BlockManager::Read BlockManager::end_read(int32_t slot) {
  Read read = *std::exchange(sequences_[slot].read, std::nullopt);
  read.bases = disk_->end_read(read.number);
  return read;
}

// Backwards, as when a sequence gives up its blocks.
void BlockManager::release_read(const Read& read, Nanoseconds now) {
  for (const auto* blocks : {&read.missing, &read.present}) {
    for (const auto& [group, block, hash] : *blocks | std::views::reverse) {
      if (group == std::ssize(groups_)) {
        states_->release(block, now);
      } else {
        groups_[group].pool->release(block, groups_[group].index.contains(block), now);
      }
    }
  }
}

std::vector<int32_t> BlockManager::held_by_reads(size_t group) const {
  std::vector<int32_t> held;
  for (const Sequence& sequence : sequences_) {
    if (!sequence.read) continue;
    for (const auto* blocks : {&sequence.read->missing, &sequence.read->present}) {
      for (const disk::Wanted& each : *blocks) {
        if (std::cmp_equal(each.group, group)) held.push_back(each.block);
      }
    }
  }
  return held;
}

}  // namespace ebbtide
