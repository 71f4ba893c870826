"""Each size of tile, with the features of the families that have it."""

from ebbtide.backends.cuda.kernels.attention import Gates, Pieces, Scoring, attend
from ebbtide.backends.cuda.kernels.paging import (
    HeadNorms,
    LayerCache,
    RopeAngles,
    RowForm,
    element_type,
    write_cache,
)
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.ops.attention import QueryScale
from ebbtide.types.cache import attention_spec
from tests.backends.cuda.variants import BF16, FP16, FP32, INT32, zeros

WORDS, FLOATS = zeros(INT32, 2, 6), zeros(FP32, 2, 64)
ROPE, NORMS = RopeAngles(FLOATS, FLOATS, 1.0), HeadNorms(FLOATS, FLOATS, 1e-6)


def launch(form, kv_heads, size, dtype=BF16, *, kv="bfloat16", gates=0, tiles=None, **scoring):
    spec = attention_spec(1, kv_heads, size, dtype=kv)
    cache = LayerCache(spec, 16, zeros(element_type(spec, dtype), 16), WORDS, 32 * kv_heads * size)
    qkv = zeros(dtype, 2, (form.num_heads + 2 * kv_heads) * size + form.num_heads * gates)
    queries = write_cache(qkv, cache, WORDS, WORDS, form)
    tiling = Tiling(form.num_heads, [spec])
    for kind in (getattr(tiling, name) for name in tiles or ("long", "short")):
        options = Scoring(0.1, **scoring), Gates(qkv, gates) if gates else None
        attend(queries, cache, Pieces(WORDS, kind.rows, 2), queries, *options)


def compile_llama():
    launch(RowForm(32, rope=ROPE), 8, 128)


def compile_fp8_with_gemma_27b_features():
    form = RowForm(32, rope=ROPE, norms=NORMS, query_scale=QueryScale(0.1, 8192))
    launch(form, 16, 128, kv="fp8", cap=50.0, seen_ahead=WORDS)


def compile_qwen3_5():
    launch(RowForm(16, rope=ROPE, norms=NORMS), 2, 256, gates=256)


def compile_gemma4():
    launch(RowForm(32, "keys", ROPE, NORMS, 1e-6), 4, 512)


def compile_sinks_head_gates_and_shared_kv():
    launch(RowForm(64, "none"), 8, 64, FP16, sinks=FLOATS, gates=1, tiles=["short"])


def more_shapes():
    """Published models' other heads."""
    for heads, kv_heads, size in (28, 4, 128), (40, 8, 128), (32, 32, 80), (32, 32, 96), (9, 3, 64):
        launch(RowForm(heads, rope=ROPE), kv_heads, size, FP16 if heads == kv_heads else BF16)
    launch(RowForm(48, rope=ROPE, norms=NORMS), 8, 128, gates=1)
    launch(RowForm(32, rope=ROPE, norms=NORMS), 2, 128, gates=128)
    launch(RowForm(32, rope=ROPE, norms=NORMS), 16, 128, seen_ahead=WORDS)
    launch(RowForm(8, rope=ROPE), 4, 256, cap=50.0)
    launch(RowForm(8, rope=ROPE, norms=NORMS), 4, 256, seen_ahead=WORDS)
    launch(RowForm(64, rope=ROPE), 8, 64, sinks=FLOATS)


def more_fp8():
    launch(RowForm(32, rope=ROPE), 8, 128, kv="fp8")
    launch(RowForm(16, rope=ROPE, norms=NORMS), 2, 256, gates=256, kv="fp8")
    launch(RowForm(32, "keys", ROPE, NORMS, 1e-6), 4, 512, kv="fp8")
    launch(RowForm(64, rope=ROPE), 8, 64, sinks=FLOATS, kv="fp8")
