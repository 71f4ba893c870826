// Compiled once for each instruction set, as table.cpp is.
#include EBBTIDE_SIMD_HEADER
// The kernels are written against the header above.
#include "kernels/recurrent/convolution.h"
#include "kernels/recurrent/gated_norm.h"
#include "kernels/recurrent/scan.h"

namespace ebbtide::EBBTIDE_ISA {

extern const RecurrentKernels recurrent_kernels = {
    .convolve = convolve,
    .scan = scan,
    .mean_square = mean_square,
    .finish = finish,
};

}  // namespace ebbtide::EBBTIDE_ISA
