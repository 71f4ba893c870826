// Pages in host memory: one reserved range of addresses, resident only where it is in use.
#pragma once

#include <cstddef>

#include "memory/backing.h"

namespace ebbtide {

// A multiple of every base page size in use (4, 16 and 64 KiB).
constexpr int64_t kHugePageBytes = 2 << 20;

class HostBacking : public Backing {
 public:
  // `page_bytes` is a multiple of kHugePageBytes. Throws std::bad_alloc if addresses are refused.
  HostBacking(int64_t page_bytes, int32_t num_pages);
  ~HostBacking() override;
  HostBacking(const HostBacking&) = delete;
  HostBacking& operator=(const HostBacking&) = delete;

  uint8_t* data() const { return data_; }
  size_t size() const { return size_; }

  // The threads that first write to the page fault it in, side by side.
  bool back(int32_t) override { return true; }
  void prefault(int32_t page) override;
  void prefault_in_use(int32_t page) override;
  void release(int32_t page) override;

 private:
  size_t page_bytes_;
  size_t size_;
  void* mapping_;
  uint8_t* data_;
};

}  // namespace ebbtide
