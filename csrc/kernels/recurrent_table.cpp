// Compiled once for each instruction set, as table.cpp is.
#include EBBTIDE_SIMD_HEADER
// The kernels are written against the header above.
#include "kernels/convolution.h"
#include "kernels/gated_norm.h"
#include "kernels/scan.h"

namespace ebbtide::EBBTIDE_ISA {

extern const RecurrentKernels recurrent_kernels = {
    .convolve = convolve,
    .scan = scan,
    .mean_square = mean_square,
    .finish = finish,
};

}  // namespace ebbtide::EBBTIDE_ISA
