// All of the page allocator's calls that only Linux has.
#include <sys/mman.h>

#include <new>
#include <stdexcept>

#include "memory/host_backing.h"

namespace ebbtide {
namespace {

constexpr size_t kSmallestPageBytes = 4096;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older C libraries lack

}  // namespace

HostBacking::HostBacking(int64_t page_bytes, int32_t num_pages)
    : page_bytes_(page_bytes), size_(page_bytes_ * num_pages) {
  // The kernel could fill a partly released huge page again.
  if (page_bytes % kHugePageBytes != 0) {
    throw std::invalid_argument("a page must be a whole number of huge pages");
  }
  // Private, because MADV_DONTNEED frees nothing of a shared mapping.
  mapping_ = mmap(nullptr, size_ + kHugePageBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  const uintptr_t past_boundary = reinterpret_cast<uintptr_t>(mapping_) % kHugePageBytes;
  data_ = static_cast<uint8_t*>(mapping_) + (kHugePageBytes - past_boundary) % kHugePageBytes;
  // Both are only advice: small pages work too, and a core file has no use for users' KV.
  madvise(data_, size_, MADV_HUGEPAGE);
  madvise(data_, size_, MADV_DONTDUMP);
}

HostBacking::~HostBacking() { munmap(mapping_, size_ + kHugePageBytes); }

void HostBacking::prefault(int32_t page) {
  // MADV_POPULATE_WRITE would hold the address space's lock throughout, and stall other threads.
  volatile uint8_t* bytes = data_ + page * page_bytes_;
  for (size_t offset = 0; offset < page_bytes_; offset += kSmallestPageBytes) bytes[offset] = 0;
}

void HostBacking::prefault_in_use(int32_t page) {
  // An atomic addition of zero would not do: on Arm it faults as a read, and gets no huge page.
  // Piece by piece, to let go of the address space's lock. Before Linux 5.14 it does nothing.
  for (size_t offset = 0; offset < page_bytes_; offset += kHugePageBytes) {
    madvise(data_ + page * page_bytes_ + offset, kHugePageBytes, kPopulateWrite);
  }
}

void HostBacking::release(int32_t page) {
  // Not MADV_FREE, which stays charged to the cgroup until the kernel runs short.
  madvise(data_ + page * page_bytes_, page_bytes_, MADV_DONTNEED);
}

}  // namespace ebbtide
