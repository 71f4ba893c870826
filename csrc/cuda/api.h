// The part of the CUDA driver's interface that is used, so that building needs no CUDA.
// tests/backends/cuda/header_check.cpp holds every line of it against NVIDIA's cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ebbtide::cuda {

using Result = int;
using Address = unsigned long long;
using Allocation = unsigned long long;
using Flags = unsigned long long;
using Handle = void*;  // of a context, a stream or an event

constexpr Result kSuccess = 0;
constexpr Result kOutOfMemory = 2;
constexpr Result kStubLibrary = 34;
constexpr Result kNoDevice = 100;

constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kHasVirtualMemory = 102;

constexpr int kPinnedAllocation = 1;
constexpr int kOnDevice = 1;
constexpr int kReadWrite = 3;
constexpr int kLeastGranularity = 0;
constexpr unsigned kEventBlocks = 1;  // a waiting thread sleeps, and does not spin
constexpr unsigned kEventHasNoTime = 2;
constexpr unsigned kStreamIsIndependent = 1;  // of the default stream

struct Location {
  int type = kOnDevice;
  int id = 0;
};

struct AllocationProperties {
  int type = kPinnedAllocation;
  int shareable_as = 0;
  Location location;
  void* windows_only = nullptr;
  uint8_t flags[8] = {};
};

struct Access {
  Location location;
  int flags = kReadWrite;
};

// X(name without "cu", the version that the symbol ends in, parameters...). All return a Result.
#define EBBTIDE_CUDA_CALLS(X)                                                   \
  X(Init, "", unsigned)                                                         \
  X(GetErrorName, "", Result, const char**)                                     \
  X(DeviceGetCount, "", int*)                                                   \
  X(DeviceGet, "", int*, int)                                                   \
  X(DeviceGetName, "", char*, int, int)                                         \
  X(DeviceGetAttribute, "", int*, int, int)                                     \
  X(DevicePrimaryCtxRetain, "", Handle*, int)                                   \
  X(DevicePrimaryCtxRelease, "_v2", int)                                        \
  X(CtxPushCurrent, "_v2", Handle)                                              \
  X(CtxPopCurrent, "_v2", Handle*)                                              \
  X(StreamCreate, "", Handle*, unsigned)                                        \
  X(StreamSynchronize, "", Handle)                                              \
  X(StreamDestroy, "_v2", Handle)                                               \
  X(EventCreate, "", Handle*, unsigned)                                         \
  X(EventRecord, "", Handle, Handle)                                            \
  X(EventSynchronize, "", Handle)                                               \
  X(EventDestroy, "_v2", Handle)                                                \
  X(MemGetInfo, "_v2", size_t*, size_t*)                                        \
  X(MemGetAllocationGranularity, "", size_t*, const AllocationProperties*, int) \
  X(MemAddressReserve, "", Address*, size_t, size_t, Address, Flags)            \
  X(MemAddressFree, "", Address, size_t)                                        \
  X(MemCreate, "", Allocation*, size_t, const AllocationProperties*, Flags)     \
  X(MemRelease, "", Allocation)                                                 \
  X(MemMap, "", Address, size_t, size_t, Allocation, Flags)                     \
  X(MemUnmap, "", Address, size_t)                                              \
  X(MemSetAccess, "", Address, size_t, const Access*, size_t)                   \
  X(MemHostAlloc, "", void**, size_t, unsigned)                                 \
  X(MemFreeHost, "", void*)                                                     \
  X(MemsetD8Async, "", Address, unsigned char, size_t, Handle)                  \
  X(MemcpyDtoDAsync, "_v2", Address, Address, size_t, Handle)                   \
  X(MemcpyDtoHAsync, "_v2", void*, Address, size_t, Handle)                     \
  X(MemcpyHtoDAsync, "_v2", Address, const void*, size_t, Handle)

}  // namespace ebbtide::cuda
