// One model's sequences, block tables and prefix cache. kv_cache/manager.py has the contract.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "cache/block_hashes.h"
#include "cache/disk/store.h"
#include "cache/prefix_index.h"
#include "cache/state_cache.h"
#include "memory/page_pool.h"

namespace ebbtide {

// A view of [slots, columns] entries, which the caller keeps alive.
struct Table {
  int32_t* data;
  int32_t rows;
  int32_t columns;

  int32_t* row(int32_t slot) const { return data + static_cast<size_t>(slot) * columns; }
};

struct GroupOptions {
  std::shared_ptr<PagePool> pool;
  int32_t window;  // 0 is full attention
  Table blocks;
};

// What must be remembered of a sequence while its KV is in swap.
struct SavedSequence {
  std::shared_ptr<BlockHashes> hashes;
  int32_t num_tokens;
  int64_t generation;
  int32_t state_base = 0;  // see state_cache.h
};

// Every call takes the ledger's lock. Misuse throws std::invalid_argument.
class BlockManager {
 public:
  BlockManager(std::vector<GroupOptions> groups, Table tokens, int32_t block_size, bool caching,
               std::optional<StateOptions> state = {});
  ~BlockManager();
  BlockManager(const BlockManager&) = delete;
  BlockManager& operator=(const BlockManager&) = delete;

  int32_t open(int32_t slot, std::shared_ptr<BlockHashes> hashes, int32_t num_tokens,
               int32_t max_cached);
  int32_t tokens_in_flight(int32_t slot);
  size_t reserve(std::span<const int32_t> slots, std::span<const int32_t> num_tokens);
  // Whether all the open slots could reserve for the tokens that they were opened with.
  bool has_room_for_prompts();
  // Has pages made ready for those tokens and for `queued_tokens` more, in the groups that keep
  // all.
  void map_ahead(int64_t queued_tokens);
  // For a model with state. Each chunk is from `starts` to `ends`, and has `num_rows` with drafts.
  StateRows plan_states(std::span<const int32_t> slots, std::span<const int32_t> starts,
                        std::span<const int32_t> ends, std::span<const int32_t> num_rows);
  StateRows plan_guesses(std::span<const int32_t> slots, std::span<const int32_t> starts);
  void commit(std::span<const int32_t> slots, std::span<const int32_t> num_tokens);
  void rollback(std::span<const int32_t> slots);
  // Null if there is no room. The caller copies the partial block.
  std::shared_ptr<BlockHashes> fork(int32_t parent, int32_t child, int32_t num_tokens);
  void free(int32_t slot);

  SavedSequence describe(int32_t slot);
  // Opens the slot, and lists for each group the table entries that the caller must fill.
  std::optional<std::vector<std::vector<int32_t>>> restore(int32_t slot,
                                                           const SavedSequence& saved);
  // Says that they are filled. Until then nothing of the slot is published.
  void confirm_restored(int32_t slot, int64_t generation);

  // Its groups are the manager's, with the states last. A state logs at most `max_drafts` tokens.
  void attach_disk(std::shared_ptr<disk::Store> store, int32_t max_drafts);
  // For a slot that was just opened: the length of its hit with what is on disk, and the bytes to
  // be read for that.
  std::tuple<int32_t, int64_t> disk_hit(int32_t slot);
  // Takes blocks for that hit and has them filled. Returns the read's number, or none for no room.
  std::optional<int64_t> begin_read(int32_t slot, int32_t num_tokens);
  // Caches the read's first `num_good` blocks, opens the slot anew, and returns its length.
  int32_t finish_read(int32_t slot, int32_t num_good);

  // Forgets the prefixes in memory.
  void drop_cached();
  void set_share(int64_t bytes) { share_ = bytes; }

  // The first block that position `num_tokens` attends to.
  int32_t first_needed(size_t group, int32_t num_tokens) const;
  int32_t state_block(int32_t slot);
  // The checkpoints that there are, and `StateCache::missed_tokens`.
  std::tuple<int32_t, int64_t> state_counts();
  double usage() const;
  bool is_open(int32_t slot) { return at(slot).hashes != nullptr; }
  // What the ledger lacked at the last refusal; 0 if a cap, the share or the backing was the cause.
  int64_t missing_bytes() const { return missing_bytes_; }
  void check() const;

 private:
  static constexpr int64_t kUnpublished = -1;

  struct Group : GroupOptions {
    PrefixIndex index;
  };

  // The blocks of a hit that is partly on disk. It has a reference to each.
  struct Read {
    int64_t number = 0;
    int32_t num_tokens = 0;
    std::vector<disk::Wanted> present, missing;
    std::vector<int64_t> bases = {};  // of the missing ones that were read, once it has ended
  };

  // In each group it holds the blocks from first_needed(committed) up to `end`.
  struct Sequence {
    std::shared_ptr<BlockHashes> hashes;  // null while the slot is closed
    int32_t committed = 0;                // tokens
    int32_t end = 0;
    int32_t known = 0;    // tokens that it had when it was opened
    int32_t max_hit = 0;  // how many of them may come from the cache
    int64_t generation = kUnpublished;
    bool started = false;  // a `reserve` has succeeded, or a read has begun
    std::optional<Read> read = {};
  };

  Sequence& at(int32_t slot);
  Sequence& opened(int32_t slot);
  void require_closed(int32_t slot);
  void require_length(int32_t num_tokens) const;
  int32_t blocks_for(int32_t num_tokens) const {
    return (num_tokens + block_size_ - 1) / block_size_;
  }
  bool publishes(const Sequence& sequence) const;

  // Null unless it publishes.
  const BlockHashes* published_hashes(const Sequence& sequence) const;
  StateCache& states();

  // In blocks. With state, `usable` needs a checkpoint, and `seen` does not.
  struct Hit {
    int32_t usable = 0;
    int32_t seen = 0;
  };
  enum class Tiers { memory, memory_and_disk };
  Hit longest_hit(const Sequence& sequence, Tiers tiers) const;
  int32_t open_hashed(int32_t slot, std::shared_ptr<BlockHashes> hashes, int32_t known,
                      int32_t max_hit);
  Verdict take_with_states(Ledger::Lock& lock, int32_t slot);
  int64_t unreserved_blocks() const;
  void want_blocks(int32_t slot, int32_t first, int32_t end);
  Verdict take_wanted(Ledger::Lock& lock, int32_t num_states);
  bool reserve_one(Ledger::Lock& lock, int32_t slot, int32_t num_tokens);
  void start(int32_t slot);
  void commit_one(int32_t slot, int32_t num_tokens, Nanoseconds now);
  void publish(int32_t slot, int32_t first, int32_t end);
  void give_up(int32_t slot, size_t group, int32_t entry, Nanoseconds now);
  void give_up_from(int32_t slot, int32_t first, Nanoseconds now);
  void close(int32_t slot);
  bool note(const Verdict& verdict, BlockHashes& hashes);

  void save(int32_t slot, size_t group, int32_t entry);
  Read plan_read(const Sequence& sequence, int32_t num_tokens) const;
  Read end_read(int32_t slot);
  void release_read(const Read& read, Nanoseconds now);
  std::vector<int32_t> held_by_reads(size_t group) const;

  std::vector<Group> groups_;
  Ledger& ledger_;
  const Table tokens_;
  const int32_t block_size_;
  const bool caching_;

  std::vector<Sequence> sequences_;
  std::optional<StateCache> states_;
  std::shared_ptr<disk::Store> disk_;  // null if there is no disk tier
  int32_t max_drafts_ = 0;
  IndexList prefilling_;     // started slots that have yet to publish full blocks of known tokens
  std::vector<Want> wants_;  // one for each pool, the states' last; kept to spare an allocation
  std::vector<int32_t> taken_states_;
  int32_t open_slots_ = 0;
  int64_t generation_ = 0;  // counts resets of the prefix cache
  int64_t share_ = kUnlimited;
  int64_t missing_bytes_ = 0;
};

}  // namespace ebbtide
