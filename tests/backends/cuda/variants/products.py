"""Each kind of code, of scale and of shift, in both tiles, for a matrix and for experts."""

import torch

from ebbtide.backends.cuda.kernels.experts import Routing
from ebbtide.backends.cuda.kernels.lora import Adapted, add_adapters
from ebbtide.backends.cuda.kernels.products import Segment, cut_product, finish, multiply_segment
from ebbtide.backends.cuda.kernels.weight_tiles import Format, Stored, dequantize
from ebbtide.ops.experts import Clamp
from tests.backends.cuda.variants import BF16, FP16, FP32, INT32, zeros

WIDTH, OUTPUTS, EXPERTS = 1024, 128, 256


def stored_as(kept, dtype, num_rows=OUTPUTS):
    if kept.codes == "float":
        return Stored(kept, zeros(dtype, num_rows, WIDTH))
    return Stored(
        kept,
        zeros(INT32 if kept.bits == 4 else torch.int8, num_rows, 16),
        zeros(FP32, num_rows),
        zeros(kept.scale_type, 16) if kept.group_size else None,
        zeros(FP16, 16) if kept.shift else None,
    )


def launch(codes, group_size=0, shift=None, *, many, experts=False, dtype=BF16, gathers=False):
    stored = stored_as(Format(codes, WIDTH, group_size, shift, gathers), dtype)
    num_experts, routing = EXPERTS if experts else 0, None
    num_rows = 17 * max(num_experts, 1) if many else 1
    if experts:
        counts = zeros(INT32, EXPERTS)
        routing = Routing(counts, zeros(INT32, EXPERTS, 1), zeros(INT32, num_rows), counts)
    order = zeros(INT32, 1, WIDTH) if gathers else None
    matrix_of = zeros(INT32, EXPERTS) if experts else None
    segment = Segment(stored, 0, OUTPUTS, zeros(dtype, OUTPUTS), order, matrix_of)
    cut = cut_product(num_rows, OUTPUTS, WIDTH, num_experts)
    sums = zeros(dtype if many and experts else FP32, cut.num_splits, num_rows, OUTPUTS)
    multiply_segment(zeros(dtype, 1 if experts else num_rows, WIDTH), segment, cut, sums, routing)


def compile_few_rows():
    launch("float", many=False, experts=True)
    launch("int4", 128, "zeros", many=False, experts=True, dtype=FP16, gathers=True)
    launch("e4m3", many=False)
    launch("e2m1", 16, many=False)
    launch("int8", 16, "offsets", many=False)
    launch("iq4", 32, many=False)


def compile_many_rows():
    launch("float", many=True, experts=True)
    launch("e4m3", 128, many=True, experts=True)
    launch("e2m1", 32, many=True, experts=True)
    launch("int4", 32, "offsets", many=True, gathers=True)


def compile_widening():
    dequantize(stored_as(Format("e5m2", WIDTH, 32), BF16), range(OUTPUTS), WIDTH, BF16)
    dequantize(stored_as(Format("int4", WIDTH, 16, "zeros"), FP16), zeros(INT32, 3), WIDTH, FP16)


def compile_epilogues():
    out = zeros(BF16, 2, WIDTH)
    finish(zeros(FP32, 2, 2, 2 * WIDTH), out, "silu", gated=True, clamp=Clamp(7, 1.702))
    for activation in ("silu", "gelu_tanh", "gelu", "relu", "relu2"):
        finish(zeros(BF16, 1, 2, 2 * WIDTH), out, activation, gated=True, adds=True)


def compile_adapters():
    adapted, x = Adapted(zeros(torch.int64, 2), 0), zeros(BF16, 2, WIDTH)
    add_adapters(x, zeros(FP32, 4, WIDTH), adapted, experts=zeros(INT32, 2, 2))
    add_adapters(zeros(INT32, 2), zeros(FP16, 2, WIDTH), adapted, num_tokens=300)
