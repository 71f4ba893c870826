// Compiled for the instruction sets that multiply 16-bit integers faster than floats.
#include EBBTIDE_SIMD_HEADER
// The kernels are written against the header above.
#include "kernels/encoder/bounded_attention.h"
#include "kernels/encoder/bounded_matmul.h"
#ifdef EBBTIDE_OWN_INTEGER_LOOP
#include "kernels/encoder/bounded_bytes.h"
#endif

namespace ebbtide::EBBTIDE_ISA {
namespace {

void bounded_matmul(const MatmulTask& task) {
#ifdef EBBTIDE_OWN_INTEGER_LOOP
  if (task.weight.format.bits == 8) return matmul_bounded<ByteFormat>(task);
#endif
  matmul_bounded<HalfFormat>(task);
}

void quantize_bounded(const void* input, const PackedMatrix& weight, char* output) {
  const float* floats = static_cast<const Activation*>(input);
#ifdef EBBTIDE_OWN_INTEGER_LOOP
  if (weight.format.bits == 8) return quantize_bounded_bytes(floats, weight, output);
#endif
  quantize_halves(floats, weight, output);
}

}  // namespace

extern const BoundedKernels bounded_kernels = {
    .matmul = bounded_matmul,
    .quantize_inputs = quantize_bounded,
    .write_heads = write_bounded_heads,
    .attend = attend_bounded,
};

}  // namespace ebbtide::EBBTIDE_ISA
