// Which instruction sets this CPU can run.
#pragma once

#include <vector>

#include "kernels/kernels.h"

#define EBBTIDE_DECLARE_KERNELS(isa)           \
  namespace isa {                              \
  extern const Kernels kernels;                \
  extern const BoundedKernels bounded_kernels; \
  extern const IntegerKernels integer_kernels; \
  }

namespace ebbtide {

// VNNI changes only the integer kernels, so the others are compiled once for both.
Kernels with_integers(Kernels, const char* name, const IntegerKernels&);

// From the slowest, which every CPU has, to the fastest.
std::vector<const Kernels*> supported_kernels();

}  // namespace ebbtide
