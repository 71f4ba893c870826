"""Each kernel of the forward pass against plain torch in double precision."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.backends.cuda.kernels.attention import Pieces, attend
from ebbtide.backends.cuda.kernels.paging import HeadNorms, LayerCache, RopeAngles, write_cache
from ebbtide.backends.cuda.kernels.rowwise import normalize
from ebbtide.backends.cuda.step.tiles import Tiling
from ebbtide.types.cache import attention_spec
from tests.backends.cuda.rig import DEVICE

FP16, BF16 = torch.float16, torch.bfloat16


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float32, gain=1.0):
    return (gain * torch.randn(shape)).to(DEVICE, dtype)


def integers(values):
    return torch.tensor(np.array(values), dtype=torch.int32, device=DEVICE)


def assert_rounds_to(actual, expected, roundings=1):
    step = 2 * roundings * torch.finfo(actual.dtype).eps  # the interpreter truncates to bf16
    slack = step * float(expected.abs().mean()) if roundings > 1 else 1e-5
    actual, expected = actual.double().cpu().numpy(), expected.cpu().numpy()
    np.testing.assert_allclose(actual, expected, rtol=step, atol=slack, equal_nan=False)


@pytest.mark.parametrize(
    ("dtype", "rows", "width", "centred", "adds"),
    [(BF16, 3, 2560, False, False), (FP16, 37, 77, True, True), (FP16, 1, 112, False, True)],
)
def test_norms(dtype, rows, width, centred, adds):
    x, residual = randn(rows, width, dtype=dtype) + 1, randn(rows, width, dtype=dtype)
    weight, bias = randn(width), randn(width)
    if centred:
        expected = F.layer_norm(x.double(), [width], weight.double(), bias.double(), 0.1)
    else:
        expected = F.rms_norm(x.double(), [width], weight.double(), 0.1)
    actual = normalize(x, weight, bias if centred else None, 0.1, residual if adds else None)
    assert_rounds_to(actual, expected + adds * residual.double())


def nan_cache(spec, block_size, dtype, num_slots, context):
    """Returns the kernels' view of it, and [block, keys or values, head, position, element]."""
    num_blocks = num_slots * -(-context // block_size)
    shape = num_blocks + 1, 2, spec.num_kv_heads, block_size, spec.head_size
    blocks = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
    table = integers(1 + np.random.default_rng(0).permutation(num_blocks)).view(num_slots, -1)
    return LayerCache(spec, block_size, blocks, table, blocks.stride(0)), blocks


@pytest.mark.parametrize(
    ("dtype", "head_size", "frequencies", "normed"),
    [(BF16, 128, 64, False), (FP16, 80, 16, True), (FP16, 22, 11, True), (FP16, 64, 0, False)],
)
def test_rope_with_the_cache_write(dtype, head_size, frequencies, normed):
    heads, kv_heads = 6, 2
    cache, blocks = nan_cache(attention_spec(1, kv_heads, head_size), 16, dtype, 2, 48)
    slots, positions = integers([1, 1, 0, -1, 0]), integers([15, 16, 47, 0, 0])
    qkv = randn(5, (heads + 2 * kv_heads) * head_size, dtype=dtype)
    angles = randn(5, frequencies, gain=3)
    rope = RopeAngles(angles.cos(), angles.sin(), 1.25) if frequencies else None
    norms = HeadNorms(randn(head_size), randn(head_size), 0.1)
    queries = write_cache(qkv, cache, slots, positions, rope, norms if normed else None)

    def prepared(x, weight):
        if normed:
            x = F.rms_norm(x, [head_size], weight.double(), 0.1)
        first, second, rest = x.tensor_split([frequencies, 2 * frequencies], dim=-1)
        pairs = torch.complex(first, second) * 1.25 * torch.exp(1j * angles.double())[:, None]
        return torch.cat([pairs.real, pairs.imag, rest], dim=-1)

    q, k, v = qkv.double().view(5, -1, head_size).split([heads, kv_heads, kv_heads], dim=1)
    assert_rounds_to(queries, prepared(q, norms.query).flatten(1))
    real = slots >= 0
    written = blocks[cache.table[slots, positions // 16][real], :, :, positions[real] % 16]
    assert_rounds_to(written, torch.stack([prepared(k, norms.key), v], dim=1)[real])
    assert blocks.isfinite().sum() == written.numel()


# Chunks are (start, count): decodes, drafts, and prompts from the beginning and after a prefix.
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "head_size", "block_size", "window", "cap", "chunks"),
    [
        (BF16, 8, 2, 128, 16, None, None, [(0, 1), (420, 1), (0, 45), (126, 6)]),
        (FP16, 7, 1, 22, 32, 37, None, [(300, 1), (90, 40), (35, 3), (0, 60)]),
        (FP16, 2, 2, 80, 16, None, 2.0, [(64, 17), (3, 130), (255, 2)]),
        (FP16, 2, 1, 256, 48, 150, 5.0, [(400, 9), (140, 35)]),
        (FP16, 24, 1, 8, 16, 1, None, [(20, 2), (0, 18)]),
        (FP16, 4, 1, 64, 16, None, None, [(4500, 1), (7, 1)]),
    ],
)
def test_attention(dtype, heads, kv_heads, head_size, block_size, window, cap, chunks):
    spec = attention_spec(1, kv_heads, head_size, window)
    context = max(start + count for start, count in chunks)
    cache, blocks = nan_cache(spec, block_size, dtype, len(chunks), context)
    starts, counts = np.array(chunks, np.int32).T
    queries = randn(counts.sum(), heads * head_size, dtype=dtype, gain=2)
    scale, expected = head_size**-0.5, []
    for slot, q in enumerate(queries.double().split(counts.tolist())):
        start, count = chunks[slot]
        first = max(start - (window or context) + 1, 0)
        positions = torch.arange(first, start + count, device=DEVICE)
        kv = randn(len(positions), 2, kv_heads, head_size, dtype=dtype)
        blocks[cache.table[slot, positions // block_size], :, :, positions % block_size] = kv
        cache.table[slot, : first // block_size] = 1 << 28  # reading these would be a fault
        k, v = kv.double().repeat_interleave(heads // kv_heads, dim=2).unbind(1)
        scores = scale * torch.einsum("qhd,khd->hqk", q.view(count, heads, -1), k)
        if cap:
            scores = cap * torch.tanh(scores / cap)
        age = positions[-count:, None] - positions
        scores[:, (age < 0) | (age >= (window or context))] = -torch.inf
        expected.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1))

    # With a full layer in the model, a windowed one gets pieces that its window leaves empty.
    tiling = Tiling(heads // kv_heads, [spec, attention_spec(1, 1, head_size)])
    short, long = tiling.cut(np.arange(len(chunks), dtype=np.int32), starts, counts)
    out = torch.full_like(queries, torch.nan)
    for records, rows, max_cut in (
        (short, tiling.short_rows, tiling.max_cut),
        (long, tiling.long_rows, 0),
    ):
        padded = integers(np.pad(records, [(0, 1), (0, 0)]))
        attend(queries, cache, Pieces(padded, rows, max_cut), out, scale, cap)
    assert_rounds_to(out, torch.cat(expected), roundings=3)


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
    tiling = Tiling(group, [attention_spec(1, kv_heads, 64)])
    starts, counts = np.array(chunks, np.int32).T
    short, long = tiling.cut(np.arange(len(chunks), dtype=np.int32), starts, counts)
    assert len(short) <= tiling.max_short_pieces(counts.sum())
    assert len(long) <= tiling.max_long_pieces(counts.sum(), len(chunks))
    assert (short[tiling.max_cut :, 5] == 1).all()
    rows = sorted(
        (row + index, slot, position + index)
        for row, count, slot, position, piece, _ in [*short.tolist(), *long.tolist()]
        for index in range(count * (piece == 0))
    )
    wanted = [(slot, at + i) for slot, (at, count) in enumerate(chunks) for i in range(count)]
    assert rows == [(row, *place) for row, place in enumerate(wanted)]
