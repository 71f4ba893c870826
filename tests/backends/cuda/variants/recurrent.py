import torch

from ebbtide.backends.cuda.kernels.recurrent.convolution import convolve, keep_inputs
from ebbtide.backends.cuda.kernels.recurrent.hidden import KeptRows, keep_rows, rows_before
from ebbtide.backends.cuda.kernels.recurrent.layout import Chunks, Layer, Pages, Sizes
from ebbtide.backends.cuda.kernels.recurrent.norm import GatedNorm, gated_norm
from ebbtide.backends.cuda.kernels.recurrent.scan import scan
from ebbtide.backends.cuda.kernels.recurrent.stepwise import recur
from ebbtide.ops.recurrent import StateShape
from tests.backends.cuda.recurrent_layers import recurrent_op
from tests.backends.cuda.variants import BF16, FP32, INT32, zeros

PAGES = Pages(blocks_per_page=1, page_floats=38 << 20, block_floats=37 << 20)
CHUNKS = Chunks(*[zeros(INT32, 16)] * 4, num_programs=2)
FLOATS = zeros(FP32, 16)


def launch_layer(kind, shape, across_ranks=None):
    op = recurrent_op(kind, shape)
    is_mamba = kind == "mamba"
    layer = Layer(Sizes.of(op), PAGES, FLOATS, FLOATS, FLOATS if is_mamba else None, FLOATS, FLOATS)
    projected, answers = zeros(BF16, 2, op.projected.width), zeros(FP32, 2, op.width)
    mixed = convolve(projected, layer, CHUNKS)
    keep_inputs(projected, mixed, layer, CHUNKS)
    if shape.key_size:
        scan(projected, mixed, layer, CHUNKS, answers)
        recur(projected, mixed, layer, CHUNKS, answers)
        norm = GatedNorm(FLOATS, 1e-6, FLOATS if is_mamba else None, across_ranks)
        gated_norm(answers, projected, mixed, layer.sizes, norm)


def compile_qwen3_5_27b():
    launch_layer("delta", StateShape(4, 128, num_heads=48, key_size=128, num_key_heads=16))


def compile_granite_4_small():
    """Its one group has the widest norm, and is shared between ranks."""
    shape = StateShape(4, 64, num_heads=128, key_size=128, num_key_heads=1)
    launch_layer("mamba", shape, across_ranks=torch.clone)


def compile_lfm2():
    launch_layer("conv", StateShape(3, 2048))


def compile_mtp_rows():
    kept, hidden = KeptRows(PAGES, FLOATS, 5120, zeros(BF16, 2, 5120)), zeros(BF16, 2, 5120)
    for given in (hidden, None):
        rows_before(given, zeros(INT32, 2), kept, CHUNKS)
    keep_rows(hidden, kept, CHUNKS)


def more_published_sizes():
    """Qwen3.5-35B-A3B, Nemotron 3 Nano and Nemotron Nano 9B."""
    launch_layer("delta", StateShape(4, 128, num_heads=32, key_size=128, num_key_heads=16))
    launch_layer("mamba", StateShape(4, 64, num_heads=64, key_size=128, num_key_heads=8))
    launch_layer("mamba", StateShape(4, 80, num_heads=128, key_size=128, num_key_heads=8))
