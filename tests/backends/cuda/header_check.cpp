// Compiles only if csrc/cuda/api.h agrees with NVIDIA's header: symbols, parameters and constants.
#include <cuda.h>

#include <string_view>
#include <type_traits>

#include "cuda/api.h"

namespace ebbtide::cuda {
namespace {

template <typename Theirs>
struct Ours {
  using type = Theirs;
};
template <typename Theirs>
using OursFor = typename Ours<Theirs>::type;

template <typename Theirs>
struct Ours<Theirs*> {
  using type = OursFor<Theirs>*;
};
template <typename Theirs>
struct Ours<const Theirs> {
  using type = const OursFor<Theirs>;
};
template <typename Theirs>
requires(std::is_enum_v<Theirs> && !std::is_const_v<Theirs> &&
         sizeof(Theirs) == sizeof(int)) struct Ours<Theirs> {
  using type = int;
};
template <typename Returned, typename... Parameters>
struct Ours<Returned(Parameters...)> {
  using type = OursFor<Returned>(OursFor<Parameters>...);
};

#define STANDS_FOR(ours, theirs) \
  template <>                    \
  struct Ours<theirs> {          \
    using type = ours;           \
  };
STANDS_FOR(Handle, CUcontext)
STANDS_FOR(Handle, CUstream)
STANDS_FOR(Handle, CUevent)
STANDS_FOR(AllocationProperties, CUmemAllocationProp)
STANDS_FOR(Access, CUmemAccessDesc)

// The header's macros turn a call's name into that of its present version.
#define QUOTED(name) #name
#define SYMBOL_OF(name) QUOTED(name)
#define CHECK_CALL(name, version, ...)                                        \
  static_assert(std::string_view(SYMBOL_OF(cu##name)) == "cu" #name version); \
  static_assert(std::is_same_v<OursFor<decltype(cu##name)>, Result(__VA_ARGS__)>, #name);
EBBTIDE_CUDA_CALLS(CHECK_CALL)

#define SAME_FIELD(ours, our_field, theirs, their_field)                     \
  static_assert(sizeof(ours) == sizeof(theirs));                             \
  static_assert(offsetof(ours, our_field) == offsetof(theirs, their_field)); \
  static_assert(sizeof(ours::our_field) == sizeof(theirs::their_field));
SAME_FIELD(Location, type, CUmemLocation, type)
SAME_FIELD(Location, id, CUmemLocation, id)
SAME_FIELD(AllocationProperties, type, CUmemAllocationProp, type)
SAME_FIELD(AllocationProperties, shareable_as, CUmemAllocationProp, requestedHandleTypes)
SAME_FIELD(AllocationProperties, location, CUmemAllocationProp, location)
SAME_FIELD(AllocationProperties, windows_only, CUmemAllocationProp, win32HandleMetaData)
SAME_FIELD(AllocationProperties, flags, CUmemAllocationProp, allocFlags)
SAME_FIELD(Access, location, CUmemAccessDesc, location)
SAME_FIELD(Access, flags, CUmemAccessDesc, flags)

static_assert(kSuccess == CUDA_SUCCESS);
static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kStubLibrary == CUDA_ERROR_STUB_LIBRARY);
static_assert(kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kHasVirtualMemory == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
static_assert(kPinnedAllocation == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(kOnDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kLeastGranularity == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
static_assert(kStreamIsIndependent == CU_STREAM_NON_BLOCKING);
static_assert(kEventBlocks == CU_EVENT_BLOCKING_SYNC);
static_assert(kEventHasNoTime == CU_EVENT_DISABLE_TIMING);

}  // namespace
}  // namespace ebbtide::cuda
