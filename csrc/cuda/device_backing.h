// Pages in a GPU's memory. Each layer has a range of addresses, and a page is one piece of each.
//
// Page 0 is always mapped, to one piece that all the layers share, and is not for a pool to hand
// out. Padding rows write there, and Triton refuses a tensor whose first byte is not mapped.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "cuda/driver.h"
#include "memory/backing.h"

namespace ebbtide::cuda {

struct Geometry {
  int32_t num_layers;
  int32_t num_pages;  // page 0 among them
  int32_t blocks_per_page;
  size_t block_bytes;  // in one layer
  size_t piece_bytes;  // a multiple of the granularity

  size_t layer_bytes() const { return num_pages * piece_bytes; }
};

// Blocks in pinned host memory, as [layer][block][byte].
class SavedBlocks {
 public:
  // Throws std::bad_alloc if the memory is refused.
  SavedBlocks(std::shared_ptr<Context> context, const Geometry& geometry, size_t count);
  ~SavedBlocks();
  SavedBlocks(const SavedBlocks&) = delete;
  SavedBlocks& operator=(const SavedBlocks&) = delete;

  uint8_t* at(int32_t layer, size_t index) const;

 private:
  const std::shared_ptr<Context> context_;
  const size_t block_bytes_;
  const size_t count_;
  void* data_ = nullptr;
};

class DeviceBacking : public Backing {
 public:
  DeviceBacking(std::shared_ptr<Context> context, const Geometry& geometry);
  ~DeviceBacking() override;
  DeviceBacking(const DeviceBacking&) = delete;
  DeviceBacking& operator=(const DeviceBacking&) = delete;

  const Context& context() const { return *context_; }
  const Geometry& geometry() const { return geometry_; }
  Address base() const { return base_; }
  Address block(int32_t layer, int32_t block) const;

  int32_t first_page() const override { return 1; }
  bool back(int32_t page) override;
  void prefault(int32_t) override {}
  void note_idle(int32_t page) override { set_fence(page, context_->newest_fence()); }
  // Waits first for the work that was begun while the page was in use, and for no later.
  void release(int32_t page) override;

  // These put work on the context's stream, and move the fence behind it.
  void copy(std::span<const int32_t> sources, std::span<const int32_t> targets) const;
  std::unique_ptr<SavedBlocks> save(std::span<const int32_t> blocks) const;
  void restore(const SavedBlocks& saved, std::span<const int32_t> indices,
               std::span<const int32_t> blocks) const;
  void wait_for_copies() const { context_->wait_for_fence(copy_fence_); }

 private:
  Address piece(int32_t layer, int32_t page) const;
  Result create(Allocation& allocation) const;
  Result map(Address address, Allocation allocation) const;
  void unmap(int32_t page, int32_t num_layers) const;
  void map_page_zero() const;
  void set_fence(int32_t page, int64_t fence) const;
  int64_t fence_of(int32_t page) const;
  template <typename Call>
  void for_each_run(std::span<const int32_t> from, std::span<const int32_t> to,
                    std::initializer_list<std::span<const int32_t>> on_device, Call call) const;

  const std::shared_ptr<Context> context_;
  const Driver& driver_;
  const Geometry geometry_;
  Address base_ = 0;
  mutable std::atomic<int64_t> copy_fence_ = 0;  // the one behind the last copy
  mutable std::mutex fences_mutex_;
  mutable std::vector<int64_t> fences_;  // by page: the one behind its last use
};

}  // namespace ebbtide::cuda
