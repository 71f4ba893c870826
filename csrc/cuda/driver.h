// The CUDA driver, loaded at run time, and one GPU's context. Failures are std::runtime_error.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "cuda/api.h"

namespace ebbtide::cuda {

struct DeviceFacts {
  std::string name;
  int major, minor;  // of the compute capability
  bool has_virtual_memory;
};

class Driver {
 public:
  // Null if there is no such library. It is never unloaded: torch uses it too.
  static std::shared_ptr<Driver> open(const std::string& library);

  // Starts the driver, which makes no context. Call it before anything else.
  int count_devices() const;
  int device(int ordinal) const;
  DeviceFacts describe(int ordinal) const;

  void check(Result result, const char* call) const;

#define EBBTIDE_DECLARE(name, version, ...) Result (*name)(__VA_ARGS__) = nullptr;
  EBBTIDE_CUDA_CALLS(EBBTIDE_DECLARE)
#undef EBBTIDE_DECLARE
};

struct MemoryInfo {
  size_t free, total;
};

// The device's primary context, which is the one that torch uses, and fences on one stream of it.
class Context {
 public:
  // Makes the context current on this thread for as long as it lives. If that fails, so will the
  // calls that follow.
  class Current {
   public:
    explicit Current(const Context& context);
    ~Current();
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;

   private:
    const Driver& driver_;
    bool pushed_;
  };

  Context(std::shared_ptr<Driver> driver, int ordinal);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  const Driver& driver() const { return *driver_; }
  Location location() const { return {kOnDevice, ordinal_}; }
  size_t granularity() const { return granularity_; }
  // A call into the driver. It is for the plan, never for an allocation.
  MemoryInfo memory_info() const;

  // Puts a fence behind all the work that is on `stream` now. Fences are numbered from 1.
  int64_t advance_fence() const;
  int64_t newest_fence() const { return newest_; }
  // Returns once the work before that fence is over, or never will run.
  void wait_for_fence(int64_t fence) const;
  void wait_for_fence() const { wait_for_fence(newest_); }

  Handle stream = nullptr;  // all work that touches a page goes here; set before there is any
  std::atomic<int64_t> refused_bytes = 0;  // of pages that the driver would not give

 private:
  void close();

  const std::shared_ptr<Driver> driver_;
  const int ordinal_;
  const int device_;
  Handle context_ = nullptr;
  // Fence n is event n % kEvents, until a later one takes that event.
  static constexpr int64_t kEvents = 256;
  std::array<Handle, kEvents> events_ = {};
  mutable std::mutex recording_;
  mutable std::atomic<int64_t> newest_ = 0;
  mutable std::atomic<int64_t> passed_ = 0;  // a fence that is known to be over
  size_t granularity_ = 0;
};

}  // namespace ebbtide::cuda
