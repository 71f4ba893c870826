// The recurrent states of one model's sequences, and the checkpoints that prefix hits start from.
//
// A block holds the state at some position, its base, and a log of the draft tokens that followed.
// So it stands for every position from its base to the last token that was accepted. No state is
// ever copied: a sequence that shares its block with a fork or the cache takes its next step from
// there into a block of its own.
//
// Only the block manager calls this, under the ledger's lock. Positions are in tokens. Where a call
// takes `hashes`, null says that the sequence adds nothing to the cache.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache/block_hashes.h"
#include "cache/disk/store.h"
#include "cache/prefix_index.h"
#include "memory/page_pool.h"

namespace ebbtide {

struct StateOptions {
  std::shared_ptr<PagePool> pool;
  int32_t interval;      // between the checkpoints along a prompt; a multiple of the block size
  bool guesses = false;  // each sequence has a second block, for a draft model's guesses
};

// The columns of `StateRows` in types/step.py.
struct StateRows {
  std::vector<int32_t> sources, targets, num_drafts, num_replayed;
  std::vector<int32_t> checkpoint_rows, checkpoint_blocks;
};

// A sequence's part of a step. Its rows past `end` are drafts.
struct StateChunk {
  int32_t slot, start, end;
  int32_t first_row, num_rows;
};

class StateCache {
 public:
  // Returns a block with one reference, or kNone.
  using TakeBlock = std::function<int32_t()>;

  StateCache(StateOptions options, int32_t num_slots, int32_t block_size);

  PagePool& pool() const { return *options_.pool; }
  // Computed again, though they had been before, for lack of a checkpoint.
  int64_t missed_tokens() const { return missed_tokens_; }
  int32_t num_checkpoints() const { return index_.size(); }
  int32_t checkpoint_of(const Hash& hash) const { return index_.find(hash); }
  bool has_checkpoint(const Hash& hash) const { return checkpoint_of(hash) != kNone; }
  // For a model with no KV, which would otherwise tell what prefixes have been computed before.
  void note_seen(const Hash& hash);
  bool has_seen(const Hash& hash) const { return seen_.find(hash) != kNone; }

  // Starts from the checkpoint at `hit`. Up to `seen`, an earlier sequence had the same tokens.
  // A sequence that has no part in the cache needs no opening.
  void open(int32_t slot, const BlockHashes& hashes, int32_t known, int32_t hit, int32_t seen);
  // Opens the slot on a block whose contents come back from swap.
  void restore(int32_t slot, const BlockHashes& hashes, int32_t known, int32_t block, int32_t base);
  void fork(int32_t parent, int32_t child);
  void close(int32_t slot, const BlockHashes* hashes, int32_t committed, Nanoseconds now);
  int32_t block_of(int32_t slot) const { return sequences_[slot].block; }
  int32_t base_of(int32_t slot) const;

  // The best checkpoint past `hit` that the slot can still leave for a sequence with which it has
  // `common` tokens in common, or 0. `promise` then makes it do so.
  int32_t offer(int32_t slot, int32_t hit, int32_t common) const;
  void promise(int32_t slot, int32_t position);

  // The blocks that the slot lacks for its next step. A frugal step may write over the checkpoint
  // that it starts from, and is sure of no new one.
  int32_t lacking(int32_t slot, bool frugal) const;
  // Whether a frugal first step would cost a checkpoint that several requests start from.
  bool guards_shared_prefix(int32_t slot) const;
  void give(int32_t slot, std::span<const int32_t> blocks);
  // Keeps only those that a frugal step needs.
  void give_up_spares(int32_t slot, Nanoseconds now);

  void plan(const StateChunk& chunk, const BlockHashes* hashes, const TakeBlock& take,
            StateRows& rows);
  // For a step whose one token is a guess. It leaves the sequence's own state as it is.
  void plan_guess(int32_t slot, int32_t start, int32_t committed, StateRows& rows) const;
  void commit(int32_t slot, const BlockHashes* hashes, int32_t committed, Nanoseconds now);

  // Checkpoints are then saved there too, as blocks of this group.
  void attach_disk(disk::Store* store, int32_t group);
  // Makes a checkpoint of a block that was read from disk, unless the hash has one by now.
  void adopt(const Hash& hash, int32_t block, int32_t base);
  void release(int32_t block, Nanoseconds now);

  void forget(int32_t block);
  void reset();
  // `others` has a block for each reference that is no sequence's.
  void check(std::span<const int32_t> others) const;

 private:
  enum class Worth : uint8_t {
    minor,   // along a prompt, or left behind by the conversation that went on from it
    plain,   // where one conversation is likely to go on
    shared,  // where several requests have started, or parted
  };
  struct Place {
    int32_t position;
    Worth worth;
  };
  // A block that a planned step reads or writes, and that the sequence then has no more use for.
  struct Pending {
    int32_t block;
    int32_t step_end;
    std::optional<Place> place = {};  // as a checkpoint
    bool is_rolling = false;
  };
  struct Block {
    int32_t base = 0;
    Worth worth = Worth::plain;
  };
  struct Sequence {
    int32_t block = kNone;
    int32_t guess_block = kNone;
    std::vector<int32_t> spares;  // reserved for its next step
    std::vector<Pending> pending;
    std::vector<Place> places;  // for checkpoints that are still to be planned, the last first
    int32_t latest = 0;         // the last of those that has one, or the hit
    int32_t planned = 0;
    std::vector<Place> passed;  // the other places, the first first
    Nanoseconds minor_renewed = 0;
    // Until its first step:
    std::optional<Worth> worth_of_hit;
    int32_t missed = 0;
    bool has_junction = false;
    // Nobody knows where the output will end, so one checkpoint follows it from block to block.
    int32_t rolls_from = kNoPosition;
    std::optional<Hash> rolling;
  };

  static constexpr int32_t kNoPosition = std::numeric_limits<int32_t>::max();

  int32_t aligned(int32_t position) const { return position / block_size_ * block_size_; }
  std::vector<Place> hinted_places(const CheckpointHints& hints) const;
  void choose_places(Sequence& sequence, const CheckpointHints& hints, int32_t known, int32_t from);
  static bool add_place(std::vector<Place>& places, Place place, int32_t from);
  bool holds_alone(const Sequence& sequence) const;
  bool should_roll(const Sequence& sequence, int32_t position) const;
  void begin(Sequence& sequence);
  int32_t obtain(Sequence& sequence, const TakeBlock& take);
  int32_t choose_target(Sequence& sequence, Pending source, const TakeBlock& take);
  bool renew(const BlockHashes& hashes, Place place, Nanoseconds now);
  void renew_passed(Sequence& sequence, const BlockHashes& hashes, Nanoseconds now, bool closing);
  void drop_rolling(Sequence& sequence);
  void settle(Sequence& sequence, const Pending& pending, const BlockHashes* hashes,
              int32_t committed, Nanoseconds now);
  void save(int32_t block);
  Block& info(int32_t block);

  const StateOptions options_;
  const int32_t block_size_;
  std::vector<Sequence> sequences_;
  std::vector<Block> blocks_;
  PrefixIndex index_;
  PrefixIndex seen_;  // its blocks are places in a ring
  int32_t next_seen_ = 0;
  int64_t missed_tokens_ = 0;
  disk::Store* disk_ = nullptr;
  int32_t disk_group_ = 0;
};

}  // namespace ebbtide
