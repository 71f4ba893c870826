"""The cache write and attention against plain torch in double precision, and the launch grid."""

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.backends.cuda.kernels import attention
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
from tests.backends.cuda.rig import DEVICE
from tests.backends.cuda.stand_in import ON_GPU
from tests.backends.cuda.test_kernels import BF16, FP16, assert_rounds_to, integers, randn

E4M3 = torch.float8_e4m3fn
SCALES = 0.02, 0.005


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def nan_cache(spec, block_size, dtype, num_slots, context):
    """Returns the kernels' view of it, and [block, keys or values, head, position, element]."""
    num_blocks = num_slots * -(-context // block_size)
    shape = num_blocks + 1, 2, spec.num_kv_heads, block_size, spec.head_size
    nan = -1 if spec.dtype == "fp8" else torch.nan
    blocks = torch.full(shape, nan, dtype=element_type(spec, dtype), device=DEVICE)
    table = integers(1 + np.random.default_rng(0).permutation(num_blocks)).view(num_slots, -1)
    return LayerCache(spec, block_size, blocks, table, blocks.stride(0)), blocks


@pytest.mark.parametrize(
    ("dtype", "head_size", "frequencies", "normed", "more"),
    [
        (BF16, 128, 64, False, {}),
        (FP16, 80, 16, True, {"query_scale": QueryScale(0.4, 8)}),
        (FP16, 22, 11, True, {"kv_in_row": "keys", "value_norm_epsilon": 0.3}),
        (FP16, 64, 0, False, {"value_norm_epsilon": 0.0}),
        (FP16, 512, 64, True, {"kv_in_row": "none"}),
    ],
)
def test_rope_with_the_cache_write(dtype, head_size, frequencies, normed, more):
    heads, kv_heads, num_gates = 6, 2, 6 * normed
    cache, blocks = nan_cache(attention_spec(1, kv_heads, head_size), 16, dtype, 2, 48)
    slots, positions = integers([1, 1, 0, -1, 0]), integers([15, 16, 47, 0, 0])
    angles = randn(5, frequencies, gain=3)
    rope = RopeAngles(angles.cos(), angles.sin(), 1.25) if frequencies else None
    norms = HeadNorms(randn(head_size), randn(head_size), 0.1)
    form = RowForm(heads, rope=rope, norms=norms if normed else None, **more)
    q, k, v = (randn(5, count, head_size, dtype=dtype) for count in (heads, kv_heads, kv_heads))
    parts = {"keys_and_values": (q, k, v), "keys": (q, k), "none": (q,)}[form.kv_in_row]
    qkv = torch.cat([*(part.flatten(1) for part in parts), randn(5, num_gates, dtype=dtype)], 1)
    queries = write_cache(qkv, cache, slots, positions, form)

    def prepared(x, weight):
        x = F.rms_norm(x.double(), [head_size], weight.double(), 0.1) if normed else x.double()
        first, second, rest = x.tensor_split([frequencies, 2 * frequencies], dim=-1)
        pairs = torch.complex(first, second) * 1.25 * torch.exp(1j * angles.double())[:, None]
        return torch.cat([pairs.real, pairs.imag, rest], dim=-1)

    beta, period = form.query_scale or (0, 1)
    growth = 1 + beta * (positions // period).double().log1p()[:, None]
    assert_rounds_to(queries, prepared(q, norms.query).flatten(1) * growth)
    if form.kv_in_row == "none":
        assert blocks.isnan().all()
        return
    v = parts[-1].double()
    if form.value_norm_epsilon is not None:
        v = F.rms_norm(v, [head_size], None, form.value_norm_epsilon)
    real = slots >= 0
    written = blocks[cache.table[slots, positions // 16][real], :, :, positions[real] % 16]
    assert_rounds_to(written, torch.stack([prepared(k, norms.key), v], dim=1)[real])
    assert blocks.isfinite().sum() == written.numel()


def test_every_float16_is_stored_as_the_nearest_fp8():
    every = np.arange(2**16).astype(np.uint16).view(np.float16)
    rows = np.where(np.isnan(every), 0, every).reshape(128, 1, 512).repeat(3, axis=1)
    cache, blocks = nan_cache(attention_spec(1, 1, 512, dtype="fp8"), 128, FP16, 1, 128)
    qkv, positions = torch.tensor(rows, device=DEVICE).flatten(1), integers(range(128))
    write_cache(qkv, cache._replace(scales=(1.0, 4.0)), 0 * positions, positions, RowForm(1))
    scaled = rows[:, 0].astype(np.float32) / np.float32([1, 4])[:, None, None]
    expected = scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).view(np.int8)
    assert np.array_equal(blocks[1, :, 0].cpu().numpy(), expected)


def test_every_fp8_is_read_as_its_value():
    codes = torch.arange(256).to(torch.int8).masked_fill(torch.arange(256) % 128 == 127, 0)
    cache, blocks = nan_cache(attention_spec(1, 1, 256, dtype="fp8"), 16, FP16, 1, 16)
    blocks[1, :, 0, 0] = codes.to(DEVICE)
    out = randn(1, 256, dtype=FP16)
    attend(out.clone(), cache, Pieces(integers([[0, 1, 0, 0, 0, 1]]), 16, 1), out, Scoring(1e-3))
    assert torch.equal(out[0].cpu(), codes.view(E4M3).half())


def run_attention(queries, cache, tiling, chunks, scoring, gates=None):
    starts, counts = np.array(chunks, np.int32).T
    out = torch.full_like(queries, torch.nan)
    cut = tiling.cut(np.arange(len(chunks), dtype=np.int32), starts, counts)
    for records, kind in zip(cut, (tiling.short, tiling.long), strict=True):
        padded = integers(np.pad(records, [(0, 1), (0, 0)]))
        attend(queries, cache, Pieces(padded, kind.rows, kind.max_cut), out, scoring, gates)
    return out


# Chunks are (start, count): decodes, drafts, and prompts from the beginning and after a prefix.
# An image is its first row and its last.
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "size", "chunks", "more"),
    [
        (BF16, 8, 2, 128, [(0, 1), (420, 1), (0, 45), (126, 6), (600, 18)], {}),
        (FP16, 7, 1, 22, [(300, 1), (90, 40), (35, 3), (0, 60)], {"block": 32, "window": 37}),
        (FP16, 2, 2, 80, [(64, 17), (3, 130), (255, 2)], {"cap": 2.0, "gates": 80}),
        (FP16, 2, 1, 256, [(400, 9), (140, 35)], {"block": 48, "window": 150, "cap": 5.0}),
        (FP16, 24, 1, 8, [(20, 2), (0, 18)], {"window": 1, "sinks": True}),
        (FP16, 4, 1, 64, [(4500, 1), (7, 1), (1100, 20)], {"sinks": True, "gates": 1}),
        (FP16, 2, 1, 512, [(130, 2), (3, 40)], {}),
        (BF16, 4, 2, 32, [(200, 3), (520, 19), (0, 20)], {"kv": "fp8", "cap": 3.0}),
        (FP16, 8, 1, 16, [(520, 90), (9, 5)], {"window": 20, "images": [(4, 83), (90, 93)]}),
    ],
)
def test_attention(dtype, heads, kv_heads, size, chunks, more):
    window, cap, block_size = more.get("window"), more.get("cap"), more.get("block", 16)
    spec = attention_spec(1, kv_heads, size, window, more.get("kv", "bfloat16"))
    context, counts = max(map(sum, chunks)), [count for _, count in chunks]
    cache, blocks = nan_cache(spec, block_size, dtype, len(chunks), context)
    queries = randn(sum(counts), heads * size, dtype=dtype, gain=2)
    sinks = randn(heads, gain=4) if "sinks" in more else None
    ahead = np.zeros(sum(counts), np.int32)
    for first, last in more.get("images", ()):
        ahead[first:last] = range(last - first, 0, -1)
    scale, expected, ahead = size**-0.5, [], integers(ahead)
    for slot, q in enumerate(queries.double().split(counts)):
        start, count = chunks[slot]
        first = max(start - (window or context) + 1, 0)
        positions = torch.arange(first, start + count, device=DEVICE)
        kv = stored = randn(len(positions), 2, kv_heads, size, dtype=dtype)
        if spec.dtype == "fp8":
            units = torch.tensor(SCALES, device=DEVICE).view(2, 1, 1)
            rounded = (kv / units).clamp(-448, 448).cpu().to(E4M3)
            kv, stored = rounded.double().to(DEVICE) * units, rounded.view(torch.int8).to(DEVICE)
        blocks[cache.table[slot, positions // block_size], :, :, positions % block_size] = stored
        cache.table[slot, : first // block_size] = 1 << 28  # reading these would be a fault
        k, v = kv.double().repeat_interleave(heads // kv_heads, dim=2).unbind(1)
        scores = scale * torch.einsum("qhd,khd->hqk", q.view(count, heads, -1), k)
        if cap:
            scores = cap * torch.tanh(scores / cap)
        age = positions[-count:, None] - positions
        is_hidden = (age < -ahead.split(counts)[slot][:, None]) | (age >= (window or context))
        scores[:, is_hidden] = -torch.inf
        if sinks is not None:
            scores = torch.cat([scores, sinks.double().view(-1, 1, 1).expand(-1, count, 1)], 2)
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, : len(v)], v))
    expected, gates = torch.cat(expected), None
    if per_head := more.get("gates"):
        gates = Gates(randn(len(queries), 24 + heads * per_head, dtype=dtype, gain=2), per_head)
        expected *= gates.rows[:, 24:].double().sigmoid().view(-1, heads, per_head)

    # Beside a full layer of small heads, a windowed one gets pieces that its window leaves empty,
    # and one of large heads gets more lines than a program holds.
    tiling = Tiling(heads, [spec, attention_spec(1, kv_heads, 16)])
    scoring = Scoring(scale, cap, sinks, ahead if "images" in more else None)
    out = run_attention(queries, cache._replace(scales=SCALES), tiling, chunks, scoring, gates)
    assert_rounds_to(out, expected.flatten(1), roundings=3)


@pytest.mark.skipif(ON_GPU, reason="only the interpreter shows what a kernel calls")
@pytest.mark.parametrize(("window", "num_masked"), [(None, 1), (330, 2)])
def test_only_the_diagonal_and_the_windows_edge_are_masked(window, num_masked, monkeypatch):
    calls, hide = [], attention._hide_unseen
    monkeypatch.setattr(attention, "_hide_unseen", lambda *args: calls.append(1) or hide(*args))
    spec = attention_spec(1, 1, 16, window)
    cache, blocks = nan_cache(spec, 16, FP16, 1, 512)
    blocks.zero_()
    queries = randn(20, 16, dtype=FP16)
    run_attention(queries, cache, Tiling(1, [spec]), [(448, 20)], Scoring(1.0))
    assert len(calls) == num_masked


class Grids:
    """Stands for a kernel, and keeps the grids that it is launched with."""

    def __init__(self):
        self.seen = []

    def __getitem__(self, grid):
        return lambda *args, **constants: self.seen.append((grid, constants))


@pytest.mark.parametrize(
    ("heads", "layers"),
    [
        (32, [(8, 128)]),  # Llama-3.1-8B
        (8, [(1, 128)]),  # one of eight ranks of the 70B
        (32, [(32, 128)]),
        (16, [(2, 256)]),  # Qwen3.5
        (16, [(2, 512), (8, 256, 1024)]),  # Gemma 4
    ],
)
def test_any_chunk_after_a_long_prefix_keeps_128_programs_busy(heads, layers, monkeypatch):
    launches = Grids()
    monkeypatch.setattr(attention, "_attend", launches)
    monkeypatch.setattr(attention, "_merge", Grids())
    spec, *others = (attention_spec(1, *layer) for layer in layers)
    tiling, (cache, _) = Tiling(heads, [spec, *others]), nan_cache(spec, 16, FP16, 1, 16)
    queries = torch.empty(1, heads * spec.head_size, device="meta")
    for count in range(1, 2049):
        short, long = tiling.cut(*np.array([[0], [100_000], [count]], np.int32))
        records, kind = (short, tiling.short) if len(short) else (long, tiling.long)
        attend(queries, cache, Pieces(records, kind.rows, kind.max_cut), queries, Scoring(1.0))
        (grid, constants) = launches.seen.pop()
        # A program past its tile's lines returns at once.
        parts = -(-records[:, 1] * (heads // spec.num_kv_heads) // constants["LINES"])
        assert grid[0] * grid[1] >= spec.num_kv_heads * parts.sum() >= 128, count


@settings(max_examples=60)
@given(
    group=st.sampled_from([1, 4, 7, 32]),
    kv_heads=st.sampled_from([1, 8, 96]),
    chunks=st.lists(
        st.tuples(st.integers(0, 200_000), st.integers(1, 3) | st.integers(1, 300)),
        min_size=1,
        max_size=40,
    ),
)
def test_pieces_cover_each_row_once_and_stay_within_their_bounds(group, kv_heads, chunks):
    tiling = Tiling(group * kv_heads, [attention_spec(1, kv_heads, 64)])
    starts, counts = np.array(chunks, np.int32).T
    short, long = tiling.cut(np.arange(len(chunks), dtype=np.int32), starts, counts)
    assert len(short) <= tiling.max_short_pieces(counts.sum())
    assert len(long) <= tiling.max_long_pieces(counts.sum(), len(chunks))
    assert (short[tiling.short.max_cut :, 5] == 1).all()
    assert (long[tiling.long.max_cut :, 5] == 1).all()
    rows = sorted(
        (row + index, slot, position + index)
        for row, count, slot, position, piece, _ in [*short.tolist(), *long.tolist()]
        for index in range(count * (piece == 0))
    )
    wanted = [(slot, at + i) for slot, (at, count) in enumerate(chunks) for i in range(count)]
    assert rows == [(row, *place) for row, place in enumerate(wanted)]
