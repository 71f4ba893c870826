from ebbtide.backends.cuda.kernels.rowwise import apply_activation, normalize
from tests.backends.cuda.variants import BF16, FP16, FP32, zeros


def compile_norms():
    x, weight = zeros(BF16, 2, 8192), zeros(FP32, 8192)
    normalize(x, weight, None, 1e-5, residual=x)
    normalize(zeros(FP16, 2, 768), weight, weight, 1e-5)


def compile_activations():
    for activation, is_gated in {
        "silu": True,
        "gelu_tanh": True,
        "gelu": False,
        "relu": False,
    }.items():
        apply_activation(zeros(BF16 if is_gated else FP16, 2, 4096), activation, gated=is_gated)
