from ebbtide.backends.cuda.kernels.experts import ExpertWeights, mix_experts
from tests.backends.cuda.variants import BF16, FP16, zeros

WIDTH = 1024  # enough turns for a product's loop to be pipelined, which takes shared memory


def compile_experts():
    for dtype, count, is_plain in (BF16, 4, True), (FP16, 3, False):
        x, bias = zeros(dtype, 40, WIDTH), None if is_plain else zeros(dtype, count)
        stacks = zeros(dtype, count, 2 * WIDTH, WIDTH), zeros(dtype, count, WIDTH, WIDTH)
        weights = ExpertWeights(zeros(dtype, count, WIDTH), bias, *stacks)
        mix_experts(x, weights, 2, is_plain, "silu", x if is_plain else None)
