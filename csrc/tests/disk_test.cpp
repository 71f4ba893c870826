// The disk tier on a disk that hangs, and in races with those who reuse its blocks' memory.
#include <stdlib.h>

#include <cstdio>
#include <filesystem>
#include <random>

#include "cache/disk/store.h"

#define CHECK(condition)                                                   \
  do {                                                                     \
    if (!(condition)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                        \
    }                                                                      \
  } while (false)

namespace ebbtide::disk {
namespace {

constexpr int32_t kBlocks = 4;
constexpr int64_t kBlockBytes = kPieceBytes + 1000;
constexpr std::chrono::minutes kPatience{1};

struct Gate {
  std::atomic<bool> is_shut = false;
  std::atomic<int> num_waiting = 0;
  std::atomic<bool> is_unused = false;  // its volume is gone, and so are both threads

  void wait_for(int count) {
    while (num_waiting != count) std::this_thread::yield();
  }
};

// A folder on which every read and write hangs for as long as the gate is shut.
class HangingVolume : public Volume {
 public:
  HangingVolume(const std::string& path, Gate& gate) : real_(in_folder(path)), gate_(gate) {}
  ~HangingVolume() override { gate_.is_unused = true; }

  std::unique_ptr<File> open(const std::string& name) override {
    ++gate_.num_waiting;
    while (gate_.is_shut) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    --gate_.num_waiting;
    return real_->open(name);
  }
  bool outlives_process() const override { return true; }
  int64_t free_bytes() override { return real_->free_bytes(); }
  std::vector<Listed> list() override { return real_->list(); }
  void create(const std::string& name, int64_t bytes) override { real_->create(name, bytes); }
  void touch(const std::string& name, FileTime used) override { real_->touch(name, used); }
  void shrink(const std::string& name, int64_t bytes) override { real_->shrink(name, bytes); }
  void remove(const std::string& name) override { real_->remove(name); }

 private:
  std::unique_ptr<Volume> real_;
  Gate& gate_;
};

// A block that is named by a number holds that byte throughout.
struct Rig {
  Rig() {
    CHECK(mkdtemp(folder.data()) != nullptr);
    const Group group = {
        std::make_shared<HostBlocks>(memory.data(), kBlocks * kBlockBytes, kBlocks, kBlockBytes),
        kBlockBytes};
    const Capacity capacity(12 * kBlockBytes, {&kBlockBytes, 1});
    store.emplace(std::make_unique<HangingVolume>(folder, gate), capacity, std::vector{group}, 0);
    store->open({});
    CHECK(store->flush(kPatience));
  }
  ~Rig() {
    gate.is_shut = false;
    store.reset();
    while (!gate.is_unused) std::this_thread::yield();
    std::filesystem::remove_all(folder);
  }

  std::span<uint8_t> bytes_of(int32_t block) { return {&memory[block * kBlockBytes], kBlockBytes}; }
  bool holds(int32_t block, uint8_t name) {
    return std::ranges::count(bytes_of(block), name) == kBlockBytes;
  }
  void reuse(int32_t block, uint8_t name) {
    store->forget(0, block);
    std::ranges::fill(bytes_of(block), name);
    store->save(0, block, {name});
  }
  int32_t read_to_end(int64_t number) {
    while (!store->progress(number).is_done) std::this_thread::yield();
    return static_cast<int32_t>(store->end_read(number).size());
  }

  std::string folder = "disk_test-XXXXXX";
  std::vector<uint8_t> memory = std::vector<uint8_t>(kBlocks * kBlockBytes);
  Gate gate;
  std::optional<Store> store;
};

void test_no_call_waits_for_a_disk_that_hangs() {
  Rig rig;
  rig.reuse(0, 1);
  CHECK(rig.store->flush(kPatience));
  rig.gate.is_shut = true;
  rig.reuse(1, 2);
  const int64_t number = rig.store->begin_read({{0, 2, {1}}});
  rig.gate.wait_for(2);

  rig.reuse(1, 3);
  CHECK(rig.store->contains(0, {1}) && !rig.store->progress(number).is_done);
  CHECK(!rig.store->flush(std::chrono::milliseconds(1)));
  CHECK(rig.store->stats().read_nanoseconds > 0);
  CHECK(rig.store->end_read(number).empty());
  rig.reuse(2, 4);

  rig.gate.is_shut = false;
  CHECK(rig.store->flush(kPatience));
  CHECK(!rig.store->contains(0, {2}));
  CHECK(rig.read_to_end(rig.store->begin_read({{0, 3, {3}}})) == 1 && rig.holds(3, 3));
  CHECK(rig.holds(2, 4));  // the read that was ended has not touched it
}

void test_a_store_closes_and_lets_go_of_memory_while_its_disk_hangs() {
  Rig rig;
  rig.reuse(0, 1);
  CHECK(rig.store->flush(kPatience));
  rig.gate.is_shut = true;
  rig.reuse(1, 2);
  rig.store->begin_read({{0, 2, {1}}});
  rig.gate.wait_for(2);
  rig.store.reset();
  rig.memory = std::vector<uint8_t>();  // AddressSanitizer sees any later use
}

void test_another_rank_reads_only_once_its_pages_have_followed() {
  Rig first, other;
  first.store->take_journal();
  std::ranges::fill(other.bytes_of(0), 1);
  first.reuse(0, 1);
  other.store->replay(first.store->take_journal());
  CHECK(other.store->flush(kPatience));

  const int64_t ended = first.store->begin_read({{0, 1, {1}}});
  first.store->end_read(ended);
  const int64_t number = first.store->begin_read({{0, 2, {1}}});
  other.store->replay(first.store->take_journal());
  other.store->begin_replayed_reads(number);
  CHECK(other.read_to_end(number) == 0 && other.holds(2, 0));
  other.store->begin_replayed_reads(first.store->num_reads());
  CHECK(other.read_to_end(number) == 1 && other.holds(2, 1) && other.holds(1, 0));
}

void test_blocks_that_are_reused_as_they_are_written_are_never_read_back_mixed() {
  Rig rig;
  std::mt19937 random(0);
  int num_hits = 0;
  for (int round = 0; round < 300; ++round) {
    rig.reuse(random() % 3, 1 + random() % 16);
    if (round % 20 == 0) CHECK(rig.store->flush(kPatience));
    const uint8_t name = 1 + random() % 16;
    const int64_t number = rig.store->begin_read({{0, 3, {name}}});
    if (round % 3 == 0) {
      rig.store->end_read(number);
      std::ranges::fill(rig.bytes_of(3), 0);
    } else if (rig.read_to_end(number) == 1) {
      CHECK(rig.holds(3, name));
      ++num_hits;
    }
  }
  CHECK(num_hits > 0 && rig.store->stats().read_failures == 0);
}

}  // namespace
}  // namespace ebbtide::disk

int main() {
  using namespace ebbtide::disk;
  test_no_call_waits_for_a_disk_that_hangs();
  test_a_store_closes_and_lets_go_of_memory_while_its_disk_hangs();
  test_blocks_that_are_reused_as_they_are_written_are_never_read_back_mixed();
  test_another_rank_reads_only_once_its_pages_have_followed();
  std::puts("passed");
}
