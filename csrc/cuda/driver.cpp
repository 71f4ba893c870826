#include "cuda/driver.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace ebbtide::cuda {
namespace {

template <typename Function>
void look_up(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) throw std::runtime_error(std::string("it is too old to have ") + symbol);
}

}  // namespace

std::shared_ptr<Driver> Driver::open(const std::string& library) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) return nullptr;
  auto driver = std::make_shared<Driver>();
#define EBBTIDE_LOOK_UP(name, version, ...) look_up(handle, "cu" #name version, driver->name);
  EBBTIDE_CUDA_CALLS(EBBTIDE_LOOK_UP)
#undef EBBTIDE_LOOK_UP
  return driver;
}

void Driver::check(Result result, const char* call) const {
  if (result == kSuccess) return;
  const char* name = nullptr;
  const bool is_known = GetErrorName(result, &name) == kSuccess && name != nullptr;
  const std::string cause = is_known ? name : "error " + std::to_string(result);
  throw std::runtime_error(std::string(call) + " failed with " + cause);
}

int Driver::count_devices() const {
  const Result started = Init(0);
  // The stub is what CUDA's toolkit has to link against, on a machine with no driver.
  if (started == kNoDevice || started == kStubLibrary) return 0;
  check(started, "cuInit");
  int count = 0;
  check(DeviceGetCount(&count), "cuDeviceGetCount");
  return count;
}

int Driver::device(int ordinal) const {
  int device = 0;
  check(DeviceGet(&device, ordinal), "cuDeviceGet");
  return device;
}

DeviceFacts Driver::describe(int ordinal) const {
  const int handle = device(ordinal);
  const auto attribute = [&](int which) {
    int value = 0;
    check(DeviceGetAttribute(&value, which, handle), "cuDeviceGetAttribute");
    return value;
  };
  char name[256] = {};
  check(DeviceGetName(name, sizeof name - 1, handle), "cuDeviceGetName");
  return {name, attribute(kCapabilityMajor), attribute(kCapabilityMinor),
          attribute(kHasVirtualMemory) != 0};
}

Context::Current::Current(const Context& context)
    : driver_(context.driver()), pushed_(driver_.CtxPushCurrent(context.context_) == kSuccess) {}

Context::Current::~Current() {
  Handle popped = nullptr;
  if (pushed_) driver_.CtxPopCurrent(&popped);
}

Context::Context(std::shared_ptr<Driver> shared, int ordinal)
    : driver_(std::move(shared)), ordinal_(ordinal), device_(driver_->device(ordinal)) {
  const Driver& driver = *driver_;
  driver.check(driver.DevicePrimaryCtxRetain(&context_, device_), "cuDevicePrimaryCtxRetain");
  try {
    const Current current(*this);
    for (Handle& event : events_) {
      driver.check(driver.EventCreate(&event, kEventBlocks | kEventHasNoTime), "cuEventCreate");
    }
    const AllocationProperties properties{.location = location()};
    driver.check(driver.MemGetAllocationGranularity(&granularity_, &properties, kLeastGranularity),
                 "cuMemGetAllocationGranularity");
  } catch (...) {
    close();
    throw;
  }
}

Context::~Context() { close(); }

void Context::close() {
  if (events_[0] != nullptr) {
    const Current current(*this);
    for (const Handle event : events_) {
      if (event != nullptr) driver_->EventDestroy(event);
    }
  }
  driver_->DevicePrimaryCtxRelease(device_);
}

MemoryInfo Context::memory_info() const {
  const Current current(*this);
  MemoryInfo info{};
  driver_->check(driver_->MemGetInfo(&info.free, &info.total), "cuMemGetInfo");
  return info;
}

int64_t Context::advance_fence() const {
  const Current current(*this);
  const std::lock_guard lock(recording_);
  driver_->check(driver_->EventRecord(events_[(newest_ + 1) % kEvents], stream), "cuEventRecord");
  return ++newest_;
}

void Context::wait_for_fence(int64_t fence) const {
  if (fence <= passed_) return;
  // An event that has been taken again stands for the newest work. One that is about to be, but has
  // not, stands for work that is long over. If it is taken meanwhile, the wait is only longer.
  fence = std::max(fence, newest_ - kEvents + 2);
  const Current current(*this);
  // It fails only in a context that has died, which the next step reports.
  driver_->EventSynchronize(events_[fence % kEvents]);
  passed_ = fence;  // another thread's later one may be lost, which costs one more call
}

}  // namespace ebbtide::cuda
