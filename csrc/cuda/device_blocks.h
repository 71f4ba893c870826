// A GPU's blocks as the disk tier reads and writes them: each layer's part, one after another.
//
// Bytes pass through pinned memory on streams of their own, so neither a step nor a copy waits for
// the other. That needs no order among them: a block is saved once its step has been collected, and
// a block that is being filled belongs to no step.
#pragma once

#include "cache/disk/block_memory.h"
#include "cuda/device_backing.h"

namespace ebbtide::cuda {

class DeviceBlocks : public disk::BlockMemory {
 public:
  explicit DeviceBlocks(std::shared_ptr<const DeviceBacking> backing);

  void settle() const override { backing_->wait_for_copies(); }
  void copy_out(int32_t block, int64_t start, int64_t size, uint8_t* target) const override;
  void copy_in(int32_t block, int64_t start, int64_t size, const uint8_t* source) const override;

 private:
  // For one thread: a stream, and pinned room for a piece.
  struct Lane {
    explicit Lane(const Context& context);
    ~Lane();
    Lane(const Lane&) = delete;
    Lane& operator=(const Lane&) = delete;

    const Context& context;
    Handle stream = nullptr;
    uint8_t* pinned = nullptr;
  };

  template <typename Call>
  void copy(const Lane& lane, int32_t block, int64_t start, int64_t size, Call call) const;

  const std::shared_ptr<const DeviceBacking> backing_;
  const Lane outward_, inward_;
};

}  // namespace ebbtide::cuda
