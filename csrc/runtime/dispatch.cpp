#include "runtime/dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ebbtide {

EBBTIDE_DECLARE_KERNELS(portable)
EBBTIDE_DECLARE_KERNELS(avx2)
EBBTIDE_DECLARE_KERNELS(avx2_vnni)
EBBTIDE_DECLARE_KERNELS(avx512)
EBBTIDE_DECLARE_KERNELS(avx512_vnni)
EBBTIDE_DECLARE_KERNELS(avx512_bf16)
EBBTIDE_DECLARE_KERNELS(amx)
EBBTIDE_DECLARE_KERNELS(neon)

Kernels with_integers(Kernels kernels, const char* name, const IntegerKernels& integers) {
  kernels.name = name;
  kernels.integers = &integers;
  return kernels;
}

// Not every compiler that can emit the next three kinds of instructions can ask for them by name.

#if defined(__x86_64__)
static bool cpu_has_f16c() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && ecx & bit_F16C;
}
#endif

#ifdef EBBTIDE_HAS_AVX2_VNNI
static bool cpu_has_avx_vnni() {
  constexpr unsigned kBit = 1u << 4;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & kBit;
}
#endif

#ifdef EBBTIDE_HAS_AMX
// Linux lets a process use the matrix unit only once it has asked, for all of its threads.
static bool may_use_amx() {
  constexpr unsigned kBits = 1u << 22 | 1u << 24 | 1u << 25;  // BF16, tiles, INT8
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || (edx & kBits) != kBits) return false;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found = {&portable::kernels};
#if defined(__x86_64__)
  // These also check that the operating system saves the wider registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  if (!cpu_has_f16c()) return found;
  found.push_back(&avx2::kernels);
#ifdef EBBTIDE_HAS_AVX2_VNNI
  static const Kernels narrow_vnni =
      with_integers(avx2::kernels, "avx2_vnni", avx2_vnni::integer_kernels);
  if (cpu_has_avx_vnni()) found.push_back(&narrow_vnni);
#endif
#ifdef EBBTIDE_HAS_AVX512
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back(&avx512::kernels);
  if (!__builtin_cpu_supports("avx512vnni")) return found;
  static const Kernels wide_vnni = [] {
    Kernels kernels = with_integers(avx512::kernels, "avx512_vnni", avx512_vnni::integer_kernels);
    kernels.bounded = &avx512_vnni::bounded_kernels;
    return kernels;
  }();
  found.push_back(&wide_vnni);
  if (__builtin_cpu_supports("avx512bf16")) {
    // By published rates, the bf16 dot product does twice the work of an FMA on AMD's cores, and
    // half of it on Intel's.
    const auto place = __builtin_cpu_is("amd") ? found.end() : found.end() - 1;
    found.insert(place, &avx512_bf16::kernels);
#ifdef EBBTIDE_HAS_AMX
    if (may_use_amx()) found.push_back(&amx::kernels);
#endif
  }
#endif
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon::kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon::kernels);
#endif
  return found;
}

}  // namespace ebbtide
