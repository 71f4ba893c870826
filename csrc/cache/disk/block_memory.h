// How the disk tier's threads reach the bytes of a cache group's blocks.
#pragma once

#include <cstdint>
#include <cstring>

namespace ebbtide::disk {

// One thread copies out and another copies in, each at most a piece at a time. A copy is over when
// its call returns. A failure is std::system_error.
class BlockMemory {
 public:
  virtual ~BlockMemory() = default;

  // Waits for the copies of blocks, for forks and swap, that have been begun. It may take as long
  // as a step, so it is called with no lock held.
  virtual void settle() const {}
  virtual void copy_out(int32_t block, int64_t start, int64_t size, uint8_t* target) const = 0;
  virtual void copy_in(int32_t block, int64_t start, int64_t size, const uint8_t* source) const = 0;
};

// Blocks in this process's memory.
class HostBlocks : public BlockMemory {
 public:
  HostBlocks(uint8_t* memory, int64_t page_bytes, int32_t blocks_per_page, int64_t block_bytes)
      : memory_(memory),
        page_bytes_(page_bytes),
        blocks_per_page_(blocks_per_page),
        block_bytes_(block_bytes) {}

  void copy_out(int32_t block, int64_t start, int64_t size, uint8_t* target) const override {
    std::memcpy(target, address(block) + start, size);
  }
  void copy_in(int32_t block, int64_t start, int64_t size, const uint8_t* source) const override {
    std::memcpy(address(block) + start, source, size);
  }

 private:
  uint8_t* address(int32_t block) const {
    return memory_ + block / blocks_per_page_ * page_bytes_ +
           block % blocks_per_page_ * block_bytes_;
  }

  uint8_t* const memory_;
  const int64_t page_bytes_;
  const int32_t blocks_per_page_;
  const int64_t block_bytes_;
};

}  // namespace ebbtide::disk
