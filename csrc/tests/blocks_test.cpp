// The page allocator under a backing that fails or dawdles, and in races with its own thread.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>

#include "cache/block_manager.h"
#include "memory/host_backing.h"

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                        \
    }                                                                      \
  } while (false)

namespace ebbtide {
namespace {

constexpr int32_t kBlockSize = 4;
constexpr int32_t kBlocksPerPage = 4;
constexpr int32_t kTokensPerPage = kBlockSize * kBlocksPerPage;
constexpr int32_t kPages = 24;
constexpr int32_t kSlots = 4;
constexpr int32_t kMaxTokens = 64;
constexpr int64_t kPageBytes = 1000;

// Plain memory with one value a token. A page is wiped when it comes and goes, with no lock, so
// that ThreadSanitizer sees any use that overlaps either.
class MockBacking : public Backing {
 public:
  explicit MockBacking(std::atomic<int>& backed_in_all) : backed_in_all_(backed_in_all) {}

  std::atomic<int> calls_until_failure = -1;
  std::atomic<bool> stall_release = false;
  std::atomic<int> releases = 0;

  bool back(int32_t page) override {
    if (calls_until_failure-- == 0) return false;
    CHECK(!backed_[page].exchange(true));
    ++backed_in_all_;
    return true;
  }
  void prefault(int32_t page) override { wipe(page); }
  void prefault_in_use(int32_t page) override {
    std::this_thread::yield();
    CHECK(backed_[page]);
  }
  void release(int32_t page) override {
    CHECK(backed_[page].exchange(false));
    while (stall_release) std::this_thread::yield();
    wipe(page);
    --backed_in_all_;
    ++releases;
  }

  uint32_t& value(int32_t block, int32_t position) {
    CHECK(backed_[block / kBlocksPerPage]);
    return values_[block * kBlockSize + position % kBlockSize];
  }

 private:
  void wipe(int32_t page) {
    std::this_thread::yield();
    std::fill_n(&values_[page * kTokensPerPage], kTokensPerPage, 0);
  }

  std::atomic<int>& backed_in_all_;
  std::array<std::atomic<bool>, kPages> backed_ = {};
  std::array<uint32_t, kPages * kTokensPerPage> values_ = {};
};

// A model with one cache group for each of `windows`, and perhaps one of recurrent state.
struct Model {
  Model(const std::shared_ptr<Ledger>& ledger, std::atomic<int>& backed,
        const std::vector<int32_t>& windows, Nanoseconds ttl = kNever, int32_t reserve_pages = 0,
        bool has_state = false)
      : tables(windows.size()) {
    const PoolOptions options = {kPageBytes, kBlocksPerPage, kPages * kBlocksPerPage, true,
                                 ttl,        reserve_pages};
    for (size_t group = 0; group < windows.size(); ++group) {
      backings.push_back(std::make_shared<MockBacking>(backed));
      const auto pool = std::make_shared<PagePool>(ledger, backings.back(), options);
      groups.push_back({pool, windows[group], {tables[group].data(), kSlots, kMaxTokens}});
      Ledger::Lock lock = ledger->lock();
      CHECK(pool->wake(lock));
    }
    std::optional<StateOptions> state;
    if (has_state) {
      states = std::make_shared<MockBacking>(backed);
      state = {std::make_shared<PagePool>(ledger, states, options), 10 * kBlockSize};
      Ledger::Lock lock = ledger->lock();
      CHECK(state->pool->wake(lock));
    }
    manager.emplace(groups, Table{tokens.data(), kSlots, kMaxTokens}, kBlockSize, true, state);
  }

  int32_t open(int32_t slot, int32_t num_tokens) {
    const auto hashes = std::make_shared<BlockHashes>();
    hashes->hints = {num_tokens, {2 * kBlockSize}};
    return manager->open(slot, hashes, num_tokens, num_tokens);
  }
  bool reserve(int32_t slot, int32_t num_tokens) {
    return manager->reserve({&slot, 1}, {&num_tokens, 1}) == 1;
  }
  uint32_t& value(size_t group, int32_t slot, int32_t position) {
    return backings[group]->value(tables[group][slot * kMaxTokens + position / kBlockSize],
                                  position);
  }
  PageCounts pages() const {
    const Ledger::Lock lock = groups[0].pool->ledger().lock();
    return groups[0].pool->page_counts();
  }

  std::array<int32_t, kSlots * kMaxTokens> tokens = {};
  std::vector<std::array<int32_t, kSlots * kMaxTokens>> tables;
  std::vector<std::shared_ptr<MockBacking>> backings;
  std::shared_ptr<MockBacking> states;
  std::vector<GroupOptions> groups;
  std::optional<BlockManager> manager;
};

int64_t available(const Ledger& ledger) {
  const Ledger::Lock lock = ledger.lock();
  return ledger.available();
}

void test_an_allocation_that_fails_halfway_keeps_nothing(const std::vector<int32_t>& windows) {
  std::atomic<int> backed = 0;
  const auto ledger = std::make_shared<Ledger>(8 * kPageBytes, 0, false);
  Model model(ledger, backed, windows);
  model.open(0, 0);
  for (int attempt = 0; attempt < 50; ++attempt) {
    model.backings.back()->calls_until_failure = 1;
    CHECK(!model.reserve(0, 3 * kTokensPerPage));
    CHECK(available(*ledger) == 8 * kPageBytes);
    model.manager->check();
    Ledger::Lock lock = ledger->lock();
    ledger->settle(lock, 1'000'000'000);
    CHECK(ledger->used() == 0 && backed == 0);
  }
  CHECK(model.reserve(0, 3 * kTokensPerPage));
}

void test_a_releasing_page_is_charged_and_waited_for() {
  std::atomic<int> backed = 0;
  const auto ledger = std::make_shared<Ledger>(kPageBytes, 0, true);
  Model first(ledger, backed, {0}), second(ledger, backed, {0});
  first.open(0, 0);
  CHECK(first.reserve(0, 1));
  first.backings[0]->stall_release = true;
  first.manager->free(0);
  while (first.pages().releasing == 0) std::this_thread::yield();
  {
    const Ledger::Lock lock = ledger->lock();
    CHECK(ledger->used() == kPageBytes);
  }

  std::thread asker([&] {
    second.open(0, 0);
    CHECK(second.reserve(0, 1));
    CHECK(first.backings[0]->releases == 1);
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  first.backings[0]->stall_release = false;
  asker.join();
}

// Serves random requests. Every value that a sequence may attend to must be the one written for it.
void serve(Model& model, unsigned seed, int& hits) {
  std::mt19937 random(seed);
  std::array<int32_t, kSlots> lengths = {};
  const auto expected = [&](int32_t slot, int32_t position) {
    return static_cast<uint32_t>(1 + position + kMaxTokens * model.tokens[slot * kMaxTokens]);
  };
  for (int step = 0; step < 20000; ++step) {
    const int32_t slot = random() % kSlots;
    int32_t& length = lengths[slot];
    if (!model.manager->is_open(slot)) {
      std::fill_n(&model.tokens[slot * kMaxTokens], kMaxTokens, random() % 6);
      length = model.open(slot, random() % kMaxTokens);
      hits += length > 0;
    }
    const int32_t target = length + 1 + random() % 12;
    const bool goes_on = target <= kMaxTokens && random() % 6 != 0 && model.reserve(slot, target);
    for (size_t group = 0; group < model.groups.size(); ++group) {
      const int32_t first = model.manager->first_needed(group, length) * kBlockSize;
      for (int32_t position = first; position < length; ++position) {
        CHECK(model.value(group, slot, position) == expected(slot, position));
      }
      for (int32_t position = length; goes_on && position < target; ++position) {
        model.value(group, slot, position) = expected(slot, position);
      }
    }
    if (goes_on && model.states) {
      const int32_t count = target - length;
      const StateRows rows =
          model.manager->plan_states({&slot, 1}, {&length, 1}, {&target, 1}, {&count, 1});
      CHECK(length == 0 || model.states->value(rows.sources[0], 0) == expected(slot, length));
      model.states->value(rows.targets[0], 0) = expected(slot, target);
      for (size_t index = 0; index < rows.checkpoint_rows.size(); ++index) {
        const int32_t position = length + rows.checkpoint_rows[index] + 1;
        model.states->value(rows.checkpoint_blocks[index], 0) = expected(slot, position);
      }
    }
    if (goes_on) {
      length = target;
      model.manager->commit({&slot, 1}, {&length, 1});
    } else {
      model.manager->free(slot);
    }
    if (step % 256 == 0) model.manager->check();
    if (step % 16 == 0) std::this_thread::yield();
  }
}

void test_allocation_racing_with_release_never_changes_a_live_block() {
  constexpr int kMostPages = 28;
  std::atomic<int> backed = 0;
  const auto ledger = std::make_shared<Ledger>(kMostPages * kPageBytes, 0, true);
  {
    Model plain(ledger, backed, {0}, kNever, 1);
    Model mixed(ledger, backed, {0, 9}, 200'000, 1);
    Model hybrid(ledger, backed, {0}, 2'000'000, 1, true);
    std::atomic<int> serving = 3;
    int plain_hits = 0, mixed_hits = 0, hybrid_hits = 0;
    std::thread hybrid_thread([&] {
      serve(hybrid, 4, hybrid_hits);
      --serving;
    });
    std::thread plain_thread([&] {
      serve(plain, 1, plain_hits);
      --serving;
    });
    std::thread mixed_thread([&] {
      serve(mixed, 2, mixed_hits);
      --serving;
    });
    // The ledger's own thread looks in only ten times a second; this one does the same work flat
    // out.
    std::mt19937 random(3);
    while (serving > 0) {
      std::this_thread::yield();
      Ledger::Lock lock = ledger->lock();
      ledger->settle(lock, 0);
      CHECK(backed <= kMostPages && backed * kPageBytes <= ledger->used());
      if (random() % 32 == 0) ledger->set_limit(lock, (kMostPages - random() % 20) * kPageBytes);
      if (random() % 64 == 0) ledger->give_back(lock, 2 * kPageBytes);
      if (random() % 16 == 0 && ledger->charge(lock, 3 * kPageBytes, false)) {
        ledger->refund(3 * kPageBytes);
      }
    }
    plain_thread.join();
    mixed_thread.join();
    hybrid_thread.join();
    CHECK(plain_hits > 0 && mixed_hits > 0 && hybrid_hits > 0);
    CHECK(plain.backings[0]->releases > 0 && mixed.backings[1]->releases > 0);
  }
  const Ledger::Lock lock = ledger->lock();
  CHECK(backed == 0 && ledger->used() == 0);
}

void test_releasing_a_host_page_leaves_its_neighbours_alone() {
  HostBacking backing(kHugePageBytes, 3);
  CHECK(reinterpret_cast<uintptr_t>(backing.data()) % kHugePageBytes == 0);
  backing.prefault(1);
  std::fill_n(backing.data(), backing.size(), 7);
  backing.release(1);
  CHECK(backing.data()[kHugePageBytes - 1] == 7 && backing.data()[2 * kHugePageBytes] == 7);
  CHECK(backing.data()[kHugePageBytes] == 0 && backing.data()[2 * kHugePageBytes - 1] == 0);
}

void test_both_ways_of_hashing_give_sha256() {
  sha256::State fast = sha256::kInitial, portable = sha256::kInitial;
  std::array<uint8_t, 256> message;
  std::iota(message.begin(), message.end(), 0);
  for (size_t start = 0; start < message.size(); start += sha256::kChunkBytes) {
    sha256::compress(fast, &message[start]);
    sha256::compress_portably(portable, &message[start]);
  }
  CHECK(fast == portable);
  // hashlib.sha256(bytes(range(256)))
  const std::array<uint8_t, 32> expected = {0x40, 0xaf, 0xf2, 0xe9, 0xd2, 0xd8, 0x92, 0x2e,
                                            0x47, 0xaf, 0xd4, 0x64, 0x8e, 0x69, 0x67, 0x49,
                                            0x71, 0x58, 0x78, 0x5f, 0xbd, 0x1d, 0xa8, 0x70,
                                            0xe7, 0x11, 0x02, 0x66, 0xbf, 0x94, 0x48, 0x80};
  CHECK(sha256::finish(portable, 4) == expected);
}

}  // namespace
}  // namespace ebbtide

int main() {
  using namespace ebbtide;
  test_an_allocation_that_fails_halfway_keeps_nothing({0});
  test_an_allocation_that_fails_halfway_keeps_nothing({0, 9});
  test_a_releasing_page_is_charged_and_waited_for();
  test_allocation_racing_with_release_never_changes_a_live_block();
  test_releasing_a_host_page_leaves_its_neighbours_alone();
  test_both_ways_of_hashing_give_sha256();
  std::puts("passed");
}
