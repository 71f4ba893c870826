from ebbtide.backends.cuda.kernels.rowwise import gate_layer_input, normalize
from ebbtide.ops.layer_inputs import GatedLayerInput
from ebbtide.ops.weights import Norm
from tests.backends.cuda.variants import BF16, FP16, FP32, INT32, zeros


def compile_norms():
    x, weight = zeros(BF16, 2, 8192), zeros(FP32, 8192)
    normalize(x, weight, None, 1e-5, residual=x)
    normalize(zeros(FP16, 2, 768), weight, weight, 1e-5)


def compile_layer_input():
    op = GatedLayerInput(None, None, None, 1, Norm(None, 1e-6), "gelu_tanh", 16.0, 0.7)
    wide = zeros(BF16, 2, 42 * 256)
    gate_layer_input(op, zeros(BF16, 2, 256), wide, wide, zeros(INT32, 2), zeros(FP32, 256))
