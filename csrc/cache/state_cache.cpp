#include "cache/state_cache.h"

#include <algorithm>
#include <ranges>
#include <stdexcept>
#include <string>
#include <utility>

#include "cache/require.h"

namespace ebbtide {
namespace {

// A checkpoint is not worth its memory this few tokens after another. With blocks of 16, a hit then
// falls short of any place that was meant to have one by less than 64 tokens.
constexpr int32_t kNear = 32;
// Under 1 MiB, for a quarter of a million tokens in blocks of 16.
constexpr int32_t kSeenBlocks = 1 << 14;

void expect(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the state cache is corrupt: ") + what);
}

}  // namespace

StateCache::StateCache(StateOptions options, int32_t num_slots, int32_t block_size)
    : options_(std::move(options)), block_size_(block_size), sequences_(num_slots) {
  require(options_.interval > 0 && options_.interval % block_size == 0,
          "checkpoints must be whole blocks apart");
}

void StateCache::note_seen(const Hash& hash) {
  if (has_seen(hash)) return;
  if (seen_.contains(next_seen_)) seen_.erase(next_seen_);
  seen_.insert(hash, next_seen_);
  next_seen_ = (next_seen_ + 1) % kSeenBlocks;
}

// Opening and closing

void StateCache::open(int32_t slot, const BlockHashes& hashes, int32_t known, int32_t hit,
                      int32_t seen) {
  Sequence& sequence = sequences_[slot];
  sequence.latest = sequence.planned = hit;
  sequence.missed = seen - hit;
  if (hit > 0) {
    pool().retain(sequence.block = index_.find(hashes.chain[hit / block_size_ - 1]));
    // Its first hit is taken for its conversation's next turn, which will leave later ones.
    const std::vector<Place> hinted = hinted_places(hashes.hints);
    const bool is_left_behind = info(sequence.block).worth == Worth::plain &&
                                std::ranges::count(hinted, hit, &Place::position) == 0;
    sequence.worth_of_hit = is_left_behind ? Worth::minor : Worth::shared;
  }
  choose_places(sequence, hashes.hints, known, hit);
  if (seen > hit) sequence.has_junction = add_place(sequence.places, {seen, Worth::shared}, hit);
}

void StateCache::restore(int32_t slot, const BlockHashes& hashes, int32_t known, int32_t block,
                         int32_t base) {
  Sequence& sequence = sequences_[slot];
  sequence.block = block;
  sequence.planned = known;
  info(block).base = base;
  choose_places(sequence, hashes.hints, std::max(known, hashes.hints.prompt_len), known);
}

void StateCache::fork(int32_t parent, int32_t child) {
  const Sequence& source = sequences_[parent];
  Sequence& sequence = sequences_[child];
  sequence.block = source.block;
  sequence.latest = source.latest;
  sequence.planned = source.planned;
  sequence.passed = source.passed;
  sequence.rolls_from = source.rolls_from;
  if (sequence.block != kNone) pool().retain(sequence.block);
}

void StateCache::close(int32_t slot, const BlockHashes* hashes, int32_t committed,
                       Nanoseconds now) {
  Sequence& sequence = sequences_[slot];
  for (const Pending& each : sequence.pending) settle(sequence, each, hashes, committed, now);
  if (sequence.block != kNone) {
    Pending own = {sequence.block, committed};
    const int32_t position = aligned(committed);
    // This also saves the work of a prompt that is preempted between two chunks.
    if (hashes && hashes->hints.keeps_output && base_of(slot) <= position &&
        position > sequence.latest + kNear) {
      own.place = {position, Worth::plain};
      own.is_rolling = true;
    }
    settle(sequence, own, hashes, committed, now);
  }
  if (hashes) renew_passed(sequence, *hashes, now, true);
  if (sequence.rolling) save(index_.find(*sequence.rolling));
  for (const int32_t block : sequence.spares) release(block, now);
  if (sequence.guess_block != kNone) release(sequence.guess_block, now);
  sequence = {};
}

int32_t StateCache::base_of(int32_t slot) const {
  const int32_t block = sequences_[slot].block;
  return block == kNone ? 0 : blocks_[block].base;
}

// Where checkpoints go

// The last first. The same prompt again must compute its last token, and so needs one before that.
std::vector<StateCache::Place> StateCache::hinted_places(const CheckpointHints& hints) const {
  std::vector<Place> places;
  const int32_t last = aligned(std::max(hints.prompt_len - 1, 0));
  for (const int32_t hint : hints.positions) {
    const int32_t position = std::min(aligned(hint), last);
    if (position > 0 && std::ranges::count(places, position, &Place::position) == 0) {
      places.push_back({position, Worth::plain});
    }
  }
  std::ranges::sort(places, std::greater(), &Place::position);
  if (last > 0 && (places.empty() || last > places.front().position + kNear)) {
    places.insert(places.begin(), {last, Worth::plain});
  }
  return places;
}

void StateCache::choose_places(Sequence& sequence, const CheckpointHints& hints, int32_t known,
                               int32_t from) {
  sequence.places = hinted_places(hints);
  while (!sequence.places.empty() && sequence.places.back().position <= from) {
    sequence.passed.push_back(sequence.places.back());
    sequence.places.pop_back();
  }
  const int32_t interval = options_.interval;
  for (int32_t index = from / interval + 1; index <= (hints.prompt_len - 1) / interval; ++index) {
    add_place(sequence.places, {index * interval, Worth::minor}, from);
  }
  if (hints.keeps_output) sequence.rolls_from = aligned(std::max(known - 1, 0));
}

// A place just before it does as well, and gains its worth. Returns false if `from` does.
bool StateCache::add_place(std::vector<Place>& places, Place place, int32_t from) {
  const auto before =
      std::ranges::lower_bound(places, place.position, std::greater(), &Place::position);
  if (before != places.end() && place.position <= before->position + kNear) {
    before->worth = std::max(before->worth, place.worth);
    return true;
  }
  if (place.position <= from + kNear) return false;
  places.insert(before, place);
  return true;
}

int32_t StateCache::offer(int32_t slot, int32_t hit, int32_t common) const {
  const Sequence& sequence = sequences_[slot];
  int32_t best = hit;
  for (const Place& place : sequence.places) {
    if (place.position <= common) best = std::max(best, place.position);
  }
  for (const Pending& each : sequence.pending) {
    if (each.place && each.place->position <= common) best = std::max(best, each.place->position);
  }
  if (common > sequence.planned && common > best + kNear) return common;
  return best > hit ? best : 0;
}

void StateCache::promise(int32_t slot, int32_t position) {
  Sequence& sequence = sequences_[slot];
  if (position > sequence.planned) add_place(sequence.places, {position, Worth::shared}, 0);
}

bool StateCache::should_roll(const Sequence& sequence, int32_t position) const {
  return position >= sequence.rolls_from && position > sequence.latest + kNear;
}

// Reserving

bool StateCache::holds_alone(const Sequence& sequence) const {
  return sequence.block != kNone && pool().references(sequence.block) == 1;
}

int32_t StateCache::lacking(int32_t slot, bool frugal) const {
  const Sequence& sequence = sequences_[slot];
  const bool in_place = holds_alone(sequence) && (frugal || !index_.contains(sequence.block));
  const int32_t spares = !in_place + (sequence.has_junction && !frugal);
  return std::max(spares - static_cast<int32_t>(sequence.spares.size()), 0) +
         (options_.guesses && sequence.guess_block == kNone);
}

bool StateCache::guards_shared_prefix(int32_t slot) const {
  const Sequence& sequence = sequences_[slot];
  return sequence.has_junction || sequence.worth_of_hit == Worth::shared;
}

void StateCache::give(int32_t slot, std::span<const int32_t> blocks) {
  Sequence& sequence = sequences_[slot];
  for (const int32_t block : blocks) {
    if (options_.guesses && sequence.guess_block == kNone) {
      sequence.guess_block = block;
    } else {
      sequence.spares.push_back(block);
    }
  }
}

void StateCache::give_up_spares(int32_t slot, Nanoseconds now) {
  Sequence& sequence = sequences_[slot];
  while (sequence.spares.size() > (holds_alone(sequence) ? 0u : 1u)) {
    release(sequence.spares.back(), now);
    sequence.spares.pop_back();
  }
}

// Steps

void StateCache::plan(const StateChunk& chunk, const BlockHashes* hashes, const TakeBlock& take,
                      StateRows& rows) {
  Sequence& sequence = sequences_[chunk.slot];
  const int32_t source = sequence.block, base = base_of(chunk.slot);
  require(source == kNone ? chunk.start == 0 : base <= chunk.start,
          "the state is not at the chunk");
  require(holds_alone(sequence) || !sequence.spares.empty(), "a step's state must be reserved");
  const Nanoseconds now = monotonic_now();
  begin(sequence);

  // The last block boundary that the step leaves behind. The source may already stand for it.
  const int32_t boundary = aligned(chunk.end - 1);
  if (hashes && base <= boundary) renew_passed(sequence, *hashes, now, false);
  Pending used = {source, chunk.end};
  if (hashes && base <= boundary && boundary <= chunk.start && should_roll(sequence, boundary)) {
    used.place = {boundary, Worth::plain};
    used.is_rolling = true;
    drop_rolling(sequence);
  }
  sequence.block = choose_target(sequence, used, take);
  sequence.planned = info(sequence.block).base = chunk.end;
  rows.sources.push_back(source);
  rows.targets.push_back(sequence.block);
  rows.num_drafts.push_back(chunk.num_rows - (chunk.end - chunk.start));
  rows.num_replayed.push_back(chunk.start - base);

  // Room may run out, so the minor checkpoints get only what the step's others leave.
  const auto num_major = std::ranges::count_if(sequence.places, [&](Place place) {
    return place.position <= chunk.end && place.worth != Worth::minor;
  });
  while (hashes && std::ssize(sequence.spares) < num_major) {
    const int32_t block = take();
    if (block == kNone) break;
    sequence.spares.push_back(block);
  }
  const auto write_checkpoint = [&](Place place, bool is_rolling) {
    if (renew(*hashes, place, now)) return true;
    const int32_t block = place.worth == Worth::minor ? take() : obtain(sequence, take);
    if (block == kNone) return false;
    info(block).base = place.position;
    sequence.pending.push_back({block, chunk.end, place, is_rolling});
    rows.checkpoint_rows.push_back(chunk.first_row + place.position - chunk.start - 1);
    rows.checkpoint_blocks.push_back(block);
    return true;
  };
  while (!sequence.places.empty() && sequence.places.back().position <= chunk.end) {
    const Place place = sequence.places.back();
    sequence.places.pop_back();
    sequence.passed.push_back(place);
    if (hashes && write_checkpoint(place, false)) sequence.latest = place.position;
  }
  if (hashes && boundary > chunk.start && should_roll(sequence, boundary)) {
    drop_rolling(sequence);
    write_checkpoint({boundary, Worth::plain}, true);
  }
  for (const int32_t block : sequence.spares) release(block, now);
  sequence.spares.clear();
}

// A sequence may be opened many times while it waits, so its hit counts only once it runs.
void StateCache::begin(Sequence& sequence) {
  missed_tokens_ += std::exchange(sequence.missed, 0);
  sequence.has_junction = false;
  if (!sequence.worth_of_hit) return;
  Worth& worth = info(sequence.block).worth;
  const Worth found = *std::exchange(sequence.worth_of_hit, std::nullopt);
  worth = worth == Worth::plain ? found : Worth::shared;
}

int32_t StateCache::obtain(Sequence& sequence, const TakeBlock& take) {
  if (sequence.spares.empty()) return take();
  const int32_t block = sequence.spares.back();
  sequence.spares.pop_back();
  return block;
}

int32_t StateCache::choose_target(Sequence& sequence, Pending source, const TakeBlock& take) {
  const bool is_checkpoint = source.block != kNone && index_.contains(source.block);
  if (holds_alone(sequence) && !is_checkpoint && !source.place) return source.block;
  const int32_t target = obtain(sequence, take);
  if (target == kNone) {
    if (is_checkpoint) forget(source.block);
    return source.block;
  }
  if (source.block != kNone) sequence.pending.push_back(source);
  return target;
}

void StateCache::plan_guess(int32_t slot, int32_t start, int32_t committed, StateRows& rows) const {
  const Sequence& sequence = sequences_[slot];
  const bool is_first = start == committed;
  require(is_first ? base_of(slot) <= start : start > committed && sequence.guess_block != kNone,
          "a guess must follow the committed tokens, or a guess");
  rows.sources.push_back(is_first ? sequence.block : sequence.guess_block);
  rows.targets.push_back(sequence.guess_block);
  rows.num_drafts.push_back(0);
  rows.num_replayed.push_back(is_first ? start - base_of(slot) : 0);
}

void StateCache::commit(int32_t slot, const BlockHashes* hashes, int32_t committed,
                        Nanoseconds now) {
  Sequence& sequence = sequences_[slot];
  auto next = sequence.pending.begin();
  for (; next != sequence.pending.end() && next->step_end <= committed; ++next) {
    settle(sequence, *next, hashes, committed, now);
  }
  sequence.pending.erase(sequence.pending.begin(), next);
}

// Checkpoints

// If the place has a checkpoint, counts it as just used and returns true.
bool StateCache::renew(const BlockHashes& hashes, Place place, Nanoseconds now) {
  const size_t num_blocks = place.position / block_size_;
  if (num_blocks > hashes.chain.size()) return false;  // its tokens are not final yet
  const int32_t block = index_.find(hashes.chain[num_blocks - 1]);
  if (block == kNone) return false;
  info(block).worth = std::max(info(block).worth, place.worth);
  pool().retain(block);
  release(block, now);
  return true;
}

// Like its KV, a sequence's checkpoints are in use for as long as it runs, which can be longer than
// they take to expire. The minor ones are kept from expiring, and otherwise left to age.
void StateCache::renew_passed(Sequence& sequence, const BlockHashes& hashes, Nanoseconds now,
                              bool closing) {
  const bool with_minor = closing || now - sequence.minor_renewed > pool().options().ttl / 2;
  if (with_minor) sequence.minor_renewed = now;
  for (const Place& place : sequence.passed | std::views::reverse) {
    if (!with_minor && place.worth == Worth::minor) continue;
    if (renew(hashes, place, now) && closing) {
      save(index_.find(hashes.chain[place.position / block_size_ - 1]));
    }
  }
}

void StateCache::drop_rolling(Sequence& sequence) {
  if (!sequence.rolling) return;
  const int32_t block = index_.find(*std::exchange(sequence.rolling, std::nullopt));
  if (block != kNone && pool().is_cached(block) && info(block).worth == Worth::plain) {
    pool().evict(block);
  }
}

// A step that was never committed may have left what it wrote half done.
void StateCache::settle(Sequence& sequence, const Pending& pending, const BlockHashes* hashes,
                        int32_t committed, Nanoseconds now) {
  const std::optional<Place>& place = pending.place;
  const bool is_final = hashes && place && place->position <= committed;
  if (is_final && !index_.contains(pending.block) && !renew(*hashes, *place, now)) {
    const Hash& hash = hashes->chain.at(place->position / block_size_ - 1);
    if (pending.is_rolling) {
      drop_rolling(sequence);
      sequence.rolling = hash;
    }
    index_.insert(hash, pending.block);
    info(pending.block).worth = place->worth;
  }
  // A rolling one is soon dropped, unless it turns out to be its sequence's last.
  if (!pending.is_rolling && index_.contains(pending.block)) save(pending.block);
  release(pending.block, now);
}

void StateCache::attach_disk(disk::Store* store, int32_t group) {
  disk_ = store;
  disk_group_ = group;
}

void StateCache::save(int32_t block) {
  if (disk_ && block != kNone) {
    disk_->save(disk_group_, block, index_.hash_of(block), info(block).base);
  }
}

void StateCache::adopt(const Hash& hash, int32_t block, int32_t base) {
  index_.insert(hash, block);
  info(block) = {base, Worth::plain};
}

void StateCache::forget(int32_t block) {
  index_.erase(block);
  if (disk_) disk_->forget(disk_group_, block);
}

void StateCache::release(int32_t block, Nanoseconds now) {
  pool().release(block, index_.contains(block), now, info(block).worth == Worth::minor);
}

StateCache::Block& StateCache::info(int32_t block) {
  if (static_cast<size_t>(block) >= blocks_.size()) blocks_.resize(block + 1);
  return blocks_[block];
}

void StateCache::reset() {
  pool().drop_cached();
  index_.clear();
  seen_.clear();
}

void StateCache::check(std::span<const int32_t> others) const {
  pool().check();
  std::vector<int32_t> holders(pool().block_id_limit(), 0);
  for (const int32_t block : others) ++holders.at(block);
  for (const Sequence& sequence : sequences_) {
    if (sequence.block != kNone) ++holders.at(sequence.block);
    if (sequence.guess_block != kNone) ++holders.at(sequence.guess_block);
    for (const int32_t block : sequence.spares) ++holders.at(block);
    for (const Pending& each : sequence.pending) ++holders.at(each.block);
  }
  for (int32_t block = 0; block < pool().block_id_limit(); ++block) {
    expect(holders[block] == pool().references(block), "a block's references are off");
    expect(holders[block] > 0 || pool().is_cached(block) == index_.contains(block),
           "the checkpoints are not the cached blocks");
  }
}

}  // namespace ebbtide
