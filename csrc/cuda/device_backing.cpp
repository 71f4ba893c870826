#include "cuda/device_backing.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace ebbtide::cuda {

SavedBlocks::SavedBlocks(std::shared_ptr<Context> context, const Geometry& geometry, size_t count)
    : context_(std::move(context)), block_bytes_(geometry.block_bytes), count_(count) {
  const Driver& driver = context_->driver();
  const Context::Current current(*context_);
  const Result result = driver.MemHostAlloc(&data_, geometry.num_layers * count * block_bytes_, 0);
  if (result == kOutOfMemory) throw std::bad_alloc();
  driver.check(result, "cuMemHostAlloc");
}

SavedBlocks::~SavedBlocks() {
  const Context::Current current(*context_);
  context_->wait_for_fence();
  context_->driver().MemFreeHost(data_);
}

uint8_t* SavedBlocks::at(int32_t layer, size_t index) const {
  if (index >= count_) throw std::out_of_range("no such block was saved");
  return static_cast<uint8_t*>(data_) + (layer * count_ + index) * block_bytes_;
}

DeviceBacking::DeviceBacking(std::shared_ptr<Context> context, const Geometry& geometry)
    : context_(std::move(context)), driver_(context_->driver()), geometry_(geometry) {
  const size_t granularity = context_->granularity();
  if (geometry.num_layers < 1 || geometry.num_pages < 1 || geometry.blocks_per_page < 1 ||
      geometry.piece_bytes % granularity != 0 ||
      geometry.blocks_per_page * geometry.block_bytes > geometry.piece_bytes) {
    throw std::invalid_argument("a page's blocks must lie in whole granules of each layer");
  }
  const Context::Current current(*context_);
  const size_t size = geometry.num_layers * geometry.layer_bytes();
  driver_.check(driver_.MemAddressReserve(&base_, size, granularity, 0, 0), "cuMemAddressReserve");
  try {
    map_page_zero();
  } catch (...) {
    driver_.MemAddressFree(base_, size);
    throw;
  }
}

// The pool has released every other page by now.
DeviceBacking::~DeviceBacking() {
  const Context::Current current(*context_);
  note_idle(0);
  release(0);
  driver_.MemAddressFree(base_, geometry_.num_layers * geometry_.layer_bytes());
}

// Pages

Address DeviceBacking::piece(int32_t layer, int32_t page) const {
  return base_ + layer * geometry_.layer_bytes() + page * geometry_.piece_bytes;
}

Result DeviceBacking::create(Allocation& allocation) const {
  const AllocationProperties properties{.location = context_->location()};
  return driver_.MemCreate(&allocation, geometry_.piece_bytes, &properties, 0);
}

Result DeviceBacking::map(Address address, Allocation allocation) const {
  const size_t size = geometry_.piece_bytes;
  if (const Result result = driver_.MemMap(address, size, 0, allocation, 0); result != kSuccess) {
    return result;
  }
  const Access access{.location = context_->location()};
  const Result result = driver_.MemSetAccess(address, size, &access, 1);
  if (result != kSuccess) driver_.MemUnmap(address, size);
  return result;
}

void DeviceBacking::unmap(int32_t page, int32_t num_layers) const {
  for (int32_t layer = 0; layer < num_layers; ++layer) {
    driver_.MemUnmap(piece(layer, page), geometry_.piece_bytes);
  }
}

void DeviceBacking::map_page_zero() const {
  Allocation allocation = 0;
  driver_.check(create(allocation), "cuMemCreate");
  int32_t mapped = 0;
  Result result = kSuccess;
  while (mapped < geometry_.num_layers && result == kSuccess) {
    result = map(piece(mapped, 0), allocation);
    mapped += result == kSuccess;
  }
  driver_.MemRelease(allocation);
  if (result == kSuccess) {
    result = driver_.MemsetD8Async(base_, 0, geometry_.piece_bytes, context_->stream);
  }
  if (result != kSuccess) unmap(0, mapped);
  driver_.check(result, "mapping the first page");
  context_->advance_fence();
}

// An allocation can be mapped only from its start, so each layer needs one of its own.
bool DeviceBacking::back(int32_t page) {
  const Context::Current current(*context_);
  for (int32_t layer = 0; layer < geometry_.num_layers; ++layer) {
    Allocation allocation = 0;
    Result result = create(allocation);
    if (result == kSuccess) {
      result = map(piece(layer, page), allocation);
      driver_.MemRelease(allocation);  // the memory now lives exactly as long as its mapping
    }
    if (result != kSuccess) {
      unmap(page, layer);
      context_->refused_bytes += geometry_.num_layers * geometry_.piece_bytes;
      return false;
    }
  }
  return true;
}

void DeviceBacking::release(int32_t page) {
  const Context::Current current(*context_);
  context_->wait_for_fence(fence_of(page));
  unmap(page, geometry_.num_layers);
}

void DeviceBacking::set_fence(int32_t page, int64_t fence) const {
  const std::lock_guard lock(fences_mutex_);
  if (fences_.size() <= static_cast<size_t>(page)) fences_.resize(page + 1);
  fences_[page] = std::max(fences_[page], fence);
}

int64_t DeviceBacking::fence_of(int32_t page) const {
  const std::lock_guard lock(fences_mutex_);
  return static_cast<size_t>(page) < fences_.size() ? fences_[page] : 0;
}

// Blocks

Address DeviceBacking::block(int32_t layer, int32_t block) const {
  const int32_t page = block / geometry_.blocks_per_page;
  if (block < 0 || page >= geometry_.num_pages) throw std::out_of_range("there is no such block");
  return piece(layer, page) + block % geometry_.blocks_per_page * geometry_.block_bytes;
}

// Calls `call(layer, from, to, bytes)` for each run that is adjacent on both sides, within a page.
template <typename Call>
void DeviceBacking::for_each_run(std::span<const int32_t> from, std::span<const int32_t> to,
                                 std::initializer_list<std::span<const int32_t>> on_device,
                                 Call call) const {
  if (from.size() != to.size()) throw std::invalid_argument("each source needs one target");
  const auto follows = [this](std::span<const int32_t> ids, size_t index) {
    return ids[index] == ids[index - 1] + 1 && ids[index] % geometry_.blocks_per_page != 0;
  };
  // A cached block may be copied too, and its page is idle already.
  const auto put_fence = [&] {
    const int64_t fence = copy_fence_ = context_->advance_fence();
    for (const auto ids : on_device) {
      for (const int32_t id : ids) {
        const int32_t page = id / geometry_.blocks_per_page;
        if (id >= 0 && page < geometry_.num_pages) set_fence(page, fence);
      }
    }
  };
  const Context::Current current(*context_);
  try {
    for (size_t start = 0, end = 0; start < from.size(); start = end) {
      do ++end;
      while (end < from.size() && follows(from, end) && follows(to, end));
      const size_t bytes = (end - start) * geometry_.block_bytes;
      for (int32_t layer = 0; layer < geometry_.num_layers; ++layer) {
        driver_.check(call(layer, from[start], to[start], bytes), "copying a block");
      }
    }
  } catch (...) {
    put_fence();  // behind the copies that were begun
    throw;
  }
  put_fence();
}

void DeviceBacking::copy(std::span<const int32_t> sources, std::span<const int32_t> targets) const {
  for_each_run(sources, targets, {sources, targets},
               [&](int32_t layer, int32_t from, int32_t to, size_t bytes) {
                 return driver_.MemcpyDtoDAsync(block(layer, to), block(layer, from), bytes,
                                                context_->stream);
               });
}

std::unique_ptr<SavedBlocks> DeviceBacking::save(std::span<const int32_t> blocks) const {
  auto saved = std::make_unique<SavedBlocks>(context_, geometry_, blocks.size());
  std::vector<int32_t> indices(blocks.size());
  std::iota(indices.begin(), indices.end(), 0);
  for_each_run(blocks, indices, {blocks},
               [&](int32_t layer, int32_t from, int32_t to, size_t bytes) {
                 return driver_.MemcpyDtoHAsync(saved->at(layer, to), block(layer, from), bytes,
                                                context_->stream);
               });
  return saved;
}

void DeviceBacking::restore(const SavedBlocks& saved, std::span<const int32_t> indices,
                            std::span<const int32_t> blocks) const {
  for (const int32_t index : indices) saved.at(0, index);  // a run is checked only at its start
  for_each_run(indices, blocks, {blocks},
               [&](int32_t layer, int32_t from, int32_t to, size_t bytes) {
                 return driver_.MemcpyHtoDAsync(block(layer, to), saved.at(layer, from), bytes,
                                                context_->stream);
               });
}

}  // namespace ebbtide::cuda
