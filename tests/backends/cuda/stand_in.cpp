// A strict stand-in for the CUDA driver, in host memory, written against NVIDIA's header.
//
// It holds callers to the rules that the header documents, and notes each breach. Addresses that
// are not mapped, or have not been given access, fault. New memory is full of NaN. Work counts as
// unfinished until an event behind it has been waited for. stand_in.py is its other half.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace {

struct Allocation {
  int file;
  size_t size;
  int mappings = 0;
  bool released = false;
};
struct Mapping {
  size_t size;
  CUmemGenericAllocationHandle handle;
  bool accessible = false;
};
struct Work {
  uint64_t number;
  CUstream stream;
  uintptr_t start;
  size_t size;
};
struct Event {
  uint64_t after = 0;  // the number of the last work before it
  CUstream stream = nullptr;
};
struct Failure {
  long after;  // calls that still succeed
  CUresult result;
};

struct State {
  // Both settings and counts. A call is counted under its name.
  std::map<std::string, long> numbers;
  std::map<std::string, Failure> failures;
  std::string breaches;
  std::map<CUdeviceptr, size_t> reservations;
  std::map<CUmemGenericAllocationHandle, Allocation> allocations;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<uintptr_t, size_t> pinned;
  std::map<CUevent, Event> events;
  std::vector<Work> unfinished;
  uint64_t serial = 0;
  bool started = false;
};

// Never destroyed, since a ledger's thread may call while the process ends.
State& state = *new State;
std::mutex& mutex = *new std::mutex;
thread_local std::vector<CUcontext> current;

long& number(const char* name) { return state.numbers[name]; }

CUcontext context_of(CUdevice device) { return reinterpret_cast<CUcontext>(0x1000L + device); }

CUresult breach(const char* call, const char* rule) {
  state.breaches += std::string(call) + ": " + rule + "\n";
  return CUDA_ERROR_INVALID_VALUE;
}

#define REQUIRE(condition, rule) \
  if (!(condition)) return breach(__func__, rule)

#define ENTER()                                                \
  const std::lock_guard lock(mutex);                           \
  ++number(__func__);                                          \
  if (const auto it = state.failures.find(__func__);           \
      it != state.failures.end() && it->second.after-- <= 0) { \
    return it->second.result;                                  \
  }                                                            \
  REQUIRE(state.started || std::string(__func__) == "cuInit", "the driver is not started")

#define ENTER_IN_CONTEXT() \
  ENTER();                 \
  REQUIRE(!current.empty(), "no context is current on this thread")

bool is_whole_granules(size_t value) { return value % number("granularity") == 0; }

bool is_this_device(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && context_of(location.id) == current.back();
}

bool are_valid(const CUmemAllocationProp& properties) {
  const decltype(properties.allocFlags) none = {};
  return properties.type == CU_MEM_ALLOCATION_TYPE_PINNED && is_this_device(properties.location) &&
         properties.requestedHandleTypes == CU_MEM_HANDLE_TYPE_NONE &&
         properties.win32HandleMetaData == nullptr &&
         std::memcmp(&properties.allocFlags, &none, sizeof none) == 0;
}

size_t size_of(size_t size) { return size; }
size_t size_of(const Mapping& mapping) { return mapping.size; }

// The entry of `ranges` that holds all of the range, or null.
template <typename Ranges>
const typename Ranges::mapped_type* holder(const Ranges& ranges, uintptr_t start, size_t size) {
  auto it = ranges.upper_bound(start);
  if (it == ranges.begin()) return nullptr;
  --it;
  return start + size <= it->first + size_of(it->second) ? &it->second : nullptr;
}

bool has_mapping_in(CUdeviceptr start, size_t size) {
  const auto next = state.mappings.lower_bound(start);
  return holder(state.mappings, start, 1) ||
         (next != state.mappings.end() && next->first < start + size);
}

bool is_in_use(uintptr_t start, size_t size) {
  for (const Work& work : state.unfinished) {
    if (work.start < start + size && start < work.start + work.size) return true;
  }
  return false;
}

bool use_device(CUdeviceptr start, size_t size, CUstream stream) {
  const Mapping* mapping = holder(state.mappings, start, size);
  state.unfinished.push_back({++state.serial, stream, start, size});
  return mapping != nullptr && mapping->accessible;
}

// Nothing orders the work of two streams.
bool is_in_use_elsewhere(uintptr_t start, size_t size, CUstream stream) {
  return std::ranges::any_of(state.unfinished, [&](const Work& work) {
    return work.stream != stream && work.start < start + size && start < work.start + work.size;
  });
}

bool use_pinned(const void* pointer, size_t size, CUstream stream) {
  const auto start = reinterpret_cast<uintptr_t>(pointer);
  state.unfinished.push_back({++state.serial, stream, start, size});
  return holder(state.pinned, start, size) != nullptr;
}

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

void* seal(void* where, size_t size) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (where ? MAP_FIXED : 0);
  return mmap(where, size, PROT_NONE, flags, -1, 0);
}

void free_if_unused(CUmemGenericAllocationHandle handle) {
  const Allocation& allocation = state.allocations.at(handle);
  if (!allocation.released || allocation.mappings > 0) return;
  number("used") -= allocation.size;
  state.allocations.erase(handle);
}

// Charges a call's time for each 2 MiB, apart by thread. It holds up no other thread.
void spend(const char* cost, size_t size) {
  std::unique_lock lock(mutex);
  const long microseconds = number(cost) * static_cast<long>(size) / (2 << 20);
  number(gettid() == number("watched_thread") ? "watched_us" : "other_us") += microseconds;
  if (!number("takes_time")) return;
  lock.unlock();
  // A sleep this short lasts too long, and a thread that is inside the driver does not sleep.
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds);
  while (std::chrono::steady_clock::now() < end) continue;
}

}  // namespace

// The driver's calls. cuda.h gives each its linkage and its versioned name.

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY            ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
                                                       : nullptr;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
  ENTER();
  REQUIRE(flags == 0, "the flags must be zero");
  state.started = number("devices") > 0;
  return state.started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER();
  *count = number("devices");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER();
  REQUIRE(ordinal >= 0 && ordinal < number("devices"), "there is no such device");
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice) {
  ENTER();
  std::strncpy(name, "Stand-in", length);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  ENTER();
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      *value = number("capability") / 10;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      *value = number("capability") % 10;
      return CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      *value = number("virtual_memory");
      return CUDA_SUCCESS;
    default:
      return breach(__func__, "the stand-in has no such attribute");
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER();
  ++number("contexts");
  *context = context_of(device);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  ENTER();
  REQUIRE(number("contexts")-- > 0, "the context was not retained");
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER();
  REQUIRE(context != nullptr && number("contexts") > 0, "the context is not alive");
  current.push_back(context);
  ++number("pushed");
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER_IN_CONTEXT();
  *context = current.back();
  current.pop_back();
  --number("pushed");
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, "it would wait for the default stream");
  *stream = reinterpret_cast<CUstream>(++state.serial);
  ++number("streams");
  return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER_IN_CONTEXT();
  std::erase_if(state.unfinished, [&](const Work& work) { return work.stream == stream; });
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream) {
  ENTER_IN_CONTEXT();
  REQUIRE(number("streams")-- > 0, "there is no such stream");
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(flags <= (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING), "a flag is unknown");
  *event = reinterpret_cast<CUevent>(++state.serial);
  state.events[*event] = {};
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER_IN_CONTEXT();
  REQUIRE(state.events.contains(event), "there is no such event");
  state.events[event] = {state.serial, stream};
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
  ENTER_IN_CONTEXT();
  REQUIRE(state.events.contains(handle), "there is no such event");
  const Event event = state.events[handle];
  std::erase_if(state.unfinished, [&](const Work& work) {
    return work.stream == event.stream && work.number <= event.after;
  });
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER_IN_CONTEXT();
  REQUIRE(state.events.erase(event) == 1, "there is no such event");
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  ENTER_IN_CONTEXT();
  *total = number("total");
  *free = number("total") - number("elsewhere") - number("used");
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(are_valid(*properties), "the properties are wrong");
  *granularity = number("granularity");
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr,
                             unsigned long long flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(flags == 0, "the flags must be zero");
  REQUIRE(size > 0 && size % getpagesize() == 0, "the size must be whole host pages");
  REQUIRE((alignment & (alignment - 1)) == 0, "the alignment must be a power of two, or zero");
  // Exactly as aligned as was asked, and no more.
  if (alignment == 0) alignment = getpagesize();
  char* const room = static_cast<char*>(seal(nullptr, size + 3 * alignment));
  if (room == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = ((reinterpret_cast<uintptr_t>(room) / alignment + 1) | 1) * alignment;
  char* const start = static_cast<char*>(pointer(*address));
  munmap(room, start - room);
  munmap(start + size, room + 3 * alignment - start);
  state.reservations[*address] = size;
  ++number("reservations");
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  ENTER_IN_CONTEXT();
  const auto it = state.reservations.find(address);
  REQUIRE(it != state.reservations.end() && it->second == size, "it must be a whole reservation");
  REQUIRE(!has_mapping_in(address, size), "a part of it is still mapped");
  munmap(pointer(address), size);
  state.reservations.erase(it);
  --number("reservations");
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  spend("create_us", size);
  ENTER_IN_CONTEXT();
  REQUIRE(flags == 0, "the flags must be zero");
  REQUIRE(size > 0 && is_whole_granules(size), "the size must be whole granules");
  REQUIRE(are_valid(*properties), "the properties are wrong");
  if (number("used") + number("elsewhere") + static_cast<long>(size) > number("total")) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  const int file = memfd_create("stand-in", MFD_CLOEXEC);
  const std::string nans(number("fills") ? size : 0, '\xff');
  if (write(file, nans.data(), nans.size()) < 0 || ftruncate(file, size) != 0) std::abort();
  *handle = ++state.serial;
  state.allocations[*handle] = {file, size};
  number("used") += size;
  number("peak") = std::max(number("peak"), number("used"));
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER_IN_CONTEXT();
  const auto it = state.allocations.find(handle);
  REQUIRE(it != state.allocations.end() && !it->second.released, "there is no such handle");
  it->second.released = true;
  close(it->second.file);
  free_if_unused(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(flags == 0 && offset == 0, "the flags and the offset must be zero");
  REQUIRE(is_whole_granules(address) && is_whole_granules(size), "it must be whole granules");
  REQUIRE(holder(state.reservations, address, size), "the addresses are not reserved");
  REQUIRE(!has_mapping_in(address, size), "the addresses are mapped already");
  const auto it = state.allocations.find(handle);
  REQUIRE(it != state.allocations.end() && !it->second.released, "there is no such handle");
  REQUIRE(size == it->second.size, "the size must be the allocation's");
  mmap(pointer(address), size, PROT_NONE, MAP_SHARED | MAP_FIXED, it->second.file, 0);
  ++it->second.mappings;
  state.mappings[address] = {size, handle};
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  spend("access_us", size);
  ENTER_IN_CONTEXT();
  const auto it = state.mappings.find(address);
  REQUIRE(it != state.mappings.end() && it->second.size == size, "it must be a whole mapping");
  REQUIRE(count == 1 && is_this_device(access->location), "the location is wrong");
  REQUIRE(access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, "the KV cache is also written");
  mprotect(pointer(address), size, PROT_READ | PROT_WRITE);
  it->second.accessible = true;
  return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  spend("unmap_us", size);
  ENTER_IN_CONTEXT();
  const auto it = state.mappings.find(address);
  REQUIRE(it != state.mappings.end() && it->second.size == size, "it must be a whole mapping");
  REQUIRE(!is_in_use(address, size), "unfinished work uses it");
  seal(pointer(address), size);
  const CUmemGenericAllocationHandle handle = it->second.handle;
  state.mappings.erase(it);
  --state.allocations.at(handle).mappings;
  free_if_unused(handle);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t size, unsigned flags) {
  ENTER_IN_CONTEXT();
  REQUIRE(size > 0 && flags == 0, "the size or the flags are wrong");
  *memory = std::malloc(size);
  state.pinned[reinterpret_cast<uintptr_t>(*memory)] = size;
  number("pinned") += size;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* memory) {
  ENTER_IN_CONTEXT();
  const auto it = state.pinned.find(reinterpret_cast<uintptr_t>(memory));
  REQUIRE(it != state.pinned.end(), "it was not allocated");
  REQUIRE(!is_in_use(it->first, it->second), "unfinished work uses it");
  number("pinned") -= it->second;
  state.pinned.erase(it);
  std::free(memory);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream stream) {
  ENTER_IN_CONTEXT();
  REQUIRE(use_device(target, size, stream), "the target is not accessible");
  std::memset(pointer(target), value, size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream stream) {
  ENTER_IN_CONTEXT();
  REQUIRE(use_device(source, size, stream), "the source is not accessible");
  REQUIRE(use_device(target, size, stream), "the target is not accessible");
  std::memcpy(pointer(target), pointer(source), size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t size, CUstream stream) {
  ENTER_IN_CONTEXT();
  REQUIRE(!stream || !is_in_use_elsewhere(source, size, stream), "another stream uses the source");
  REQUIRE(use_device(source, size, stream), "the source is not accessible");
  REQUIRE(use_pinned(target, size, stream), "the target is not pinned");
  std::memcpy(target, pointer(source), size);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t size, CUstream stream) {
  ENTER_IN_CONTEXT();
  REQUIRE(!is_in_use_elsewhere(target, size, stream), "another stream uses the target");
  REQUIRE(use_pinned(source, size, stream), "the source is not pinned");
  REQUIRE(use_device(target, size, stream), "the target is not accessible");
  std::memcpy(pointer(target), source, size);
  return CUDA_SUCCESS;
}

// What a test may do to it.

extern "C" {

void stand_in_reset() {
  const std::lock_guard lock(mutex);
  state.failures.clear();
  std::erase_if(state.numbers, [](const auto& entry) { return entry.first.starts_with("cu"); });
  // A variable, so that it also reaches the processes of other ranks.
  const char* devices = std::getenv("STAND_IN_DEVICES");
  number("devices") = devices ? std::atoi(devices) : 1;
  number("capability") = 90;
  number("virtual_memory") = 1;
  number("granularity") = 2 << 20;
  number("total") = 8L << 30;
  number("fills") = 1;
  for (const char* name : {"elsewhere", "create_us", "access_us", "unmap_us", "takes_time",
                           "watched_thread", "watched_us", "other_us"}) {
    number(name) = 0;
  }
  number("peak") = number("used");
}

long stand_in_get(const char* name) {
  const std::lock_guard lock(mutex);
  if (std::string(name) == "unfinished") return state.unfinished.size();
  return number(name);
}

void stand_in_set(const char* name, long value) {
  const std::lock_guard lock(mutex);
  number(name) = value;
}

// After that many more calls of it, every one returns `result`. Success ends the failing.
void stand_in_fail(const char* call, long after, int result) {
  const std::lock_guard lock(mutex);
  state.failures[call] = {after, static_cast<CUresult>(result)};
  if (result == CUDA_SUCCESS) state.failures.erase(call);
}

// Stands for a kernel that touches the range.
void stand_in_launch(CUdeviceptr start, size_t size, CUstream stream) {
  const std::lock_guard lock(mutex);
  if (!use_device(start, size, stream)) breach("a kernel", "its memory is not accessible");
}

void stand_in_take_breaches(char* text, size_t size) {
  const std::lock_guard lock(mutex);
  std::strncpy(text, state.breaches.c_str(), size - 1);
  state.breaches.clear();
}
}

// For a process that loads it only as its driver.
static const bool is_ready = (stand_in_reset(), true);
