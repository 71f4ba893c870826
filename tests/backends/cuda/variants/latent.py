import torch

from ebbtide.backends.cuda.kernels.latent import LatentPieces, attend_to_latents, write_latents
from ebbtide.backends.cuda.kernels.paging import LayerCache, RopeAngles
from ebbtide.types.cache import LatentAttentionSpec
from tests.backends.cuda.variants import BF16, FP32, INT32, zeros


def launch_layer(num_heads, query_size, interleaved, cache_type):
    spec, ids = LatentAttentionSpec(1, 1, 512, 64), zeros(INT32, 2)
    cache = LayerCache(spec, 16, zeros(cache_type, 16), zeros(INT32, 2, 4), unit=1024)
    rope = RopeAngles(zeros(FP32, 2, 32), zeros(FP32, 2, 32), 1.0)
    write_latents(zeros(BF16, 2, 576), cache, ids, ids, zeros(FP32, 512), 1e-6, rope, interleaved)
    absorbed, queries = zeros(BF16, 2, num_heads, 512), zeros(BF16, 2, num_heads, query_size)
    pieces = LatentPieces(zeros(INT32, 2, 6), ids, max_cut=2)
    attend_to_latents(absorbed, queries, cache, pieces, 0.1, rope, interleaved)


def compile_glm_4_7_flash():
    launch_layer(20, 256, True, BF16)


def compile_deepseek_v3_with_fp8():
    launch_layer(128, 192, False, torch.int8)
