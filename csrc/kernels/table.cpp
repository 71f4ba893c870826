// Compiled once for each instruction set, which EBBTIDE_ISA names.
#include EBBTIDE_SIMD_HEADER
// The kernels are written against the header above.
#include "kernels/attention/attention.h"
#include "kernels/attention/cache_write.h"
#include "kernels/logits.h"
#include "kernels/matmul/matmul.h"
#include "kernels/probes.h"
#include "kernels/rowwise.h"

namespace ebbtide::EBBTIDE_ISA {

extern const IntegerKernels integer_kernels;
extern const RecurrentKernels recurrent_kernels;
extern const BoundedKernels bounded_kernels;

extern const Kernels kernels = {
    .name = EBBTIDE_ISA_NAME,
    .activation_bytes = sizeof(Activation),
    .tile_rows = kProductRows,
    .matmul = matmul,
    .embed = embed,
    .round_to_float16 = round_weights_to_float16,
    .normalize = normalize,
    .to_activations = to_activations,
    .activate_row = activate_row,
    .add_scaled = add_scaled,
    .gate_layer_input = gate_layer_input,
    .lora_shrink = lora_shrink,
    .lora_expand = lora_expand,
    .write_cache = write_cache,
    .attend = attend,
    .merge_spans = merge_spans,
    .cap_logits = cap_logits,
    .max_logit = max_logit,
    .next_above = next_above,
    .exponentiate = exponentiate,
    .tally = tally,
    .gumbel_max = gumbel_max,
    .read_memory = read_memory,
    .float_rate = float_rate,
    .integers = &integer_kernels,
    .recurrent = &recurrent_kernels,
#ifdef EBBTIDE_BOUNDED
    .bounded = &bounded_kernels,
#endif
};

}  // namespace ebbtide::EBBTIDE_ISA
