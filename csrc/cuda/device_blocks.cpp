#include "cuda/device_blocks.h"

#include <algorithm>
#include <system_error>

#include "cache/disk/format.h"

namespace ebbtide::cuda {

DeviceBlocks::Lane::Lane(const Context& context) : context(context) {
  const Driver& driver = context.driver();
  const Context::Current current(context);
  driver.check(driver.StreamCreate(&stream, kStreamIsIndependent), "cuStreamCreate");
  void* memory = nullptr;
  const Result result = driver.MemHostAlloc(&memory, disk::kPieceBytes, 0);
  if (result != kSuccess) driver.StreamDestroy(stream);
  driver.check(result, "cuMemHostAlloc");
  pinned = static_cast<uint8_t*>(memory);
}

DeviceBlocks::Lane::~Lane() {
  const Context::Current current(context);
  context.driver().MemFreeHost(pinned);
  context.driver().StreamDestroy(stream);
}

DeviceBlocks::DeviceBlocks(std::shared_ptr<const DeviceBacking> backing)
    : backing_(std::move(backing)), outward_(backing_->context()), inward_(backing_->context()) {}

// Calls `call(on the device, pinned, bytes)` for each layer that has some of the bytes, and waits.
template <typename Call>
void DeviceBlocks::copy(const Lane& lane, int32_t block, int64_t start, int64_t size,
                        Call call) const {
  const int64_t layer_bytes = backing_->geometry().block_bytes;
  const Context::Current current(lane.context);
  Result result = kSuccess;
  for (int64_t done = 0; done < size && result == kSuccess;) {
    const int64_t layer = (start + done) / layer_bytes, offset = (start + done) % layer_bytes;
    const int64_t bytes = std::min(size - done, layer_bytes - offset);
    result = call(backing_->block(layer, block) + offset, lane.pinned + done, bytes);
    done += bytes;
  }
  // Also after a failure, since the page may be unmapped as soon as this returns.
  const Result waited = lane.context.driver().StreamSynchronize(lane.stream);
  if (result != kSuccess || waited != kSuccess) {
    throw std::system_error(EIO, std::generic_category(), "a copy between the GPU and the host");
  }
}

void DeviceBlocks::copy_out(int32_t block, int64_t start, int64_t size, uint8_t* target) const {
  copy(outward_, block, start, size, [this](Address source, uint8_t* pinned, size_t bytes) {
    return outward_.context.driver().MemcpyDtoHAsync(pinned, source, bytes, outward_.stream);
  });
  std::memcpy(target, outward_.pinned, size);
}

void DeviceBlocks::copy_in(int32_t block, int64_t start, int64_t size,
                           const uint8_t* source) const {
  std::memcpy(inward_.pinned, source, size);
  copy(inward_, block, start, size, [this](Address target, uint8_t* pinned, size_t bytes) {
    return inward_.context.driver().MemcpyHtoDAsync(target, pinned, bytes, inward_.stream);
  });
}

}  // namespace ebbtide::cuda
