// Comes before the kernels under sanitizers and imitations, which would take minutes to compile
// with everything inlined.
#pragma once

#include "kernels/kernels.h"
#include "kernels/recurrent/recurrent_layer.h"

#undef EBBTIDE_INLINE
#define EBBTIDE_INLINE inline
