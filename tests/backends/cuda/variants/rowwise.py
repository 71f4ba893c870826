from ebbtide.backends.cuda.kernels.rowwise import normalize
from tests.backends.cuda.variants import BF16, FP16, FP32, zeros


def compile_norms():
    x, weight = zeros(BF16, 2, 8192), zeros(FP32, 8192)
    normalize(x, weight, None, 1e-5, residual=x)
    normalize(zeros(FP16, 2, 768), weight, weight, 1e-5)
