from dataclasses import replace

from ebbtide.backends.cuda.kernels.encoder.attention import attend_within, prepare_heads
from ebbtide.backends.cuda.kernels.encoder.pooling import pool
from ebbtide.backends.cuda.kernels.paging import RopeAngles
from ebbtide.ops.encoder import EncoderAttention
from ebbtide.ops.weights import Norm
from tests.backends.cuda.variants import BF16, FP16, FP32, INT32, zeros


def launch_layer(dtype, heads, kv_heads, size, bias=None, **options):
    op = EncoderAttention(None, heads, kv_heads, size, 0.1, **options)
    attend_within(zeros(dtype, 2, (heads + 2 * kv_heads) * size), op, zeros(INT32, 2, 3), bias)
    return op


def compile_mpnet():
    launch_layer(FP16, 12, 12, 64, bias=zeros(FP32, 12, 257))


def compile_gemma_4_tower():
    op = launch_layer(BF16, 16, 16, 72, rope_sections=2, value_norm_epsilon=1e-6)
    rope, gain = RopeAngles(zeros(FP32, 2, 36), zeros(FP32, 2, 36), 1.0), zeros(FP32, 72)
    op = replace(op, qk_norms=(Norm(None, 1e-6),) * 2)
    prepare_heads(zeros(BF16, 2, 48 * 72), op, rope, (gain, gain))


def more_gemma_embedders():
    launch_layer(BF16, 16, 8, 256, softcap=50.0)


def more_largest_heads():
    launch_layer(BF16, 32, 8, 128)
    launch_layer(BF16, 8, 2, 512)


def compile_pooling():
    for kind in ("max", "weighted_mean"):
        pool(zeros(BF16, 2, 1024), zeros(INT32, 2, 3), kind)
