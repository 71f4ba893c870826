// The block manager's forks and swap.
#include <algorithm>

#include "cache/block_manager.h"
#include "cache/require.h"

namespace ebbtide {

std::shared_ptr<BlockHashes> BlockManager::fork(int32_t parent, int32_t child, int32_t num_tokens) {
  const Sequence& source = opened(parent);
  require_closed(child);
  require_length(num_tokens);
  require(num_tokens <= source.end * block_size_, "a fork cannot be longer than its parent");
  for (size_t index = 0; index < groups_.size(); ++index) {
    require(first_needed(index, num_tokens) >= first_needed(index, source.committed),
            "a fork cannot start behind its parent's window");
  }
  require(!states_ || states_->base_of(parent) <= num_tokens,
          "a fork cannot start behind its parent's state");
  const int32_t shared = num_tokens / block_size_;
  const int32_t end = blocks_for(num_tokens);
  const int32_t committed = std::min(num_tokens, source.committed);

  Ledger::Lock lock = ledger_.lock();
  want_blocks(child, shared, end);
  if (!note(take_wanted(lock, 0), *source.hashes)) return nullptr;
  if (states_) states_->fork(parent, child);
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    for (int32_t entry = first_needed(index, committed); entry < shared; ++entry) {
      group.pool->retain(group.blocks.row(child)[entry] = group.blocks.row(parent)[entry]);
    }
  }
  auto hashes = std::make_shared<BlockHashes>(*source.hashes);
  hashes->chain.resize(std::min<size_t>(hashes->chain.size(), shared));
  sequences_[child] = {.hashes = hashes,
                       .committed = committed,
                       .end = end,
                       .generation = source.generation,
                       .started = true};
  ++open_slots_;
  return hashes;
}

SavedSequence BlockManager::describe(int32_t slot) {
  const Sequence& sequence = opened(slot);
  return {sequence.hashes, sequence.committed, sequence.generation,
          states_ ? states_->base_of(slot) : 0};
}

std::optional<std::vector<std::vector<int32_t>>> BlockManager::restore(int32_t slot,
                                                                       const SavedSequence& saved) {
  require_closed(slot);
  require_length(saved.num_tokens);
  require(saved.hashes != nullptr, "a sequence needs its hashes");
  const int32_t end = blocks_for(saved.num_tokens);
  const Sequence restored = {.hashes = saved.hashes,
                             .committed = saved.num_tokens,
                             .end = end,
                             .generation = saved.generation,
                             .started = true};
  const int32_t hashed = publishes(restored) ? saved.num_tokens / block_size_ : 0;
  saved.hashes->extend(tokens_.row(slot), hashed, block_size_);

  Ledger::Lock lock = ledger_.lock();
  std::vector<std::vector<int32_t>> missing(groups_.size()), fresh(groups_.size());
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    for (int32_t entry = first_needed(index, saved.num_tokens); entry < end; ++entry) {
      const int32_t block = entry < hashed ? group.index.find(saved.hashes->chain[entry]) : kNone;
      group.blocks.row(slot)[entry] = block;
      block == kNone ? missing[index].push_back(entry) : group.pool->retain(block);
    }
    fresh[index].resize(missing[index].size());
    wants_[index].count = static_cast<int32_t>(missing[index].size());
    wants_[index].blocks = fresh[index].data();
  }
  sequences_[slot] = restored;
  sequences_[slot].generation = kUnpublished;
  ++open_slots_;
  const bool has_state = states_ && saved.num_tokens > 0;
  if (!note(take_wanted(lock, has_state), *saved.hashes)) {
    close(slot);
    ledger_.after_release(lock);
    return std::nullopt;
  }
  if (has_state) {
    states_->restore(slot, *saved.hashes, saved.num_tokens, taken_states_[0], saved.state_base);
  }
  for (size_t index = 0; index < groups_.size(); ++index) {
    for (size_t at = 0; at < fresh[index].size(); ++at) {
      groups_[index].blocks.row(slot)[missing[index][at]] = fresh[index][at];
    }
  }
  return missing;
}

void BlockManager::confirm_restored(int32_t slot, int64_t generation) {
  Sequence& sequence = opened(slot);
  sequence.generation = generation;
  if (!publishes(sequence)) return;
  const Ledger::Lock lock = ledger_.lock();
  for (size_t index = 0; index < groups_.size(); ++index) {
    Group& group = groups_[index];
    const int32_t full = sequence.committed / block_size_;
    for (int32_t entry = first_needed(index, sequence.committed); entry < full; ++entry) {
      group.index.insert(sequence.hashes->chain.at(entry), group.blocks.row(slot)[entry]);
    }
  }
}

}  // namespace ebbtide
