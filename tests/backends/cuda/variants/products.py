"""Each kind of code, of scale and of shift, in both tiles, for a matrix and for experts."""

from dataclasses import replace

import torch

from ebbtide.backends.cuda.kernels.experts import Routing
from ebbtide.backends.cuda.kernels.lora import Adapted, add_adapters
from ebbtide.backends.cuda.kernels.products import Segment, cut_product, finish, multiply_segment
from ebbtide.backends.cuda.kernels.weight_tiles import Format, Stored, dequantize
from ebbtide.ops.experts import Clamp
from tests.backends.cuda.rig import Rig
from tests.backends.cuda.variants import BF16, CONTEXT, FP16, FP32, INT32, SHAPE, zeros
from tests.backends.cuda.variants.models import OneLayer

WIDTH, OUTPUTS, EXPERTS = 1024, 128, 256


def stored_as(kept, dtype, num_rows=OUTPUTS):
    if kept.codes == "float":
        return Stored(kept, zeros(dtype, num_rows, WIDTH))
    codes, *high_bits = (zeros(kept.plane_layout(each)[1], num_rows, 16) for each in kept.planes)
    scales = zeros(kept.scale_type, 16) if kept.group_size else None
    shifts = zeros(FP16, 16) if kept.shift else None
    return Stored(kept, codes, zeros(FP32, num_rows), scales, shifts, *high_bits)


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
    sums = zeros(dtype, cut.num_splits, num_rows, OUTPUTS)
    multiply_segment(zeros(dtype, 1 if experts else num_rows, WIDTH), segment, cut, sums, routing)


def compile_few_rows():
    launch("float", many=False, experts=True)
    launch("int4", 128, "zeros", many=False, experts=True, dtype=FP16, gathers=True)
    launch("e2m1", 16, many=False)
    launch("int6", 16, many=False)


def compile_many_rows():
    launch("e4m3", 128, many=True, experts=True)
    launch("iq4", 32, many=True)


def more_formats():
    """Every format that a checkpoint or `--quantization` gives, and float16 for some."""
    formats = [("float",), ("e4m3",), ("e4m3", 32), ("e4m3", 128), ("e5m2",), ("int8",)]
    formats += [("int8", 16), ("int8", 32), ("int8", 128, "zeros"), ("e2m1", 16), ("e2m1", 32)]
    formats += [("int4", 32), ("int4", 128), ("int4", 16, "zeros"), ("int4", 128, "zeros")]
    formats += [("int4", 32, "offsets"), ("int5", 32, "offsets"), ("int5", 64, "offsets")]
    formats += [("int2", 16, "offsets"), ("int3", 16), ("int6", 16), ("iq4", 32)]
    for index, each in enumerate(formats):
        for many in (False, True):
            dtype = FP16 if "zeros" in each else BF16
            launch(*each, many=many, experts=(index + many) % 2 == 0, dtype=dtype)


def compile_widening():
    dequantize(stored_as(Format("e5m2", WIDTH, 32), BF16), range(OUTPUTS), WIDTH, BF16)
    dequantize(stored_as(Format("int4", WIDTH, 16, "zeros"), FP16), zeros(INT32, 3), WIDTH, FP16)


def compile_epilogues():
    out = zeros(BF16, 2, WIDTH)
    finish(zeros(BF16, 2, 2, 2 * WIDTH), out, "silu", gated=True, clamp=Clamp(7, 1.702))
    finish(zeros(FP16, 1, 2, WIDTH), zeros(FP16, 2, WIDTH), "gelu", adds=True)


def more_epilogues():
    for activation in ("silu", "gelu_tanh", "relu", "relu2"):
        finish(zeros(BF16, 1, 2, 2 * WIDTH), zeros(BF16, 2, WIDTH), activation, gated=True)


def compile_adapters():
    adapted, x = Adapted(zeros(torch.int64, 2), 0), zeros(BF16, 2, WIDTH)
    add_adapters(x, zeros(BF16, 4, WIDTH), adapted, experts=zeros(INT32, 2, 2))
    add_adapters(zeros(INT32, 2), zeros(FP16, 2, WIDTH), adapted, num_tokens=300)


def steps_quantised_and_adapted():
    """Its largest step is past the kernel's range, in which the others lie."""
    model = OneLayer(BF16, 32, 8, 128, 64, gated=("silu",), experts=4).model()
    shape = replace(SHAPE, max_tokens=3 * CONTEXT)
    return Rig(model, shape, CONTEXT, BF16, quantization="int4", enable_lora=True)
