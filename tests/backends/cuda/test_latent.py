"""Latent attention against keys and values that are really made, and the cutting of its work."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.backends.cuda.kernels.latent import (
    PIECE_FIELDS,
    TILE_LINES,
    attend_to_latents,
    write_latents,
)
from ebbtide.backends.cuda.kernels.paging import LayerCache, RopeAngles
from ebbtide.backends.cuda.step import latent_tiles
from ebbtide.backends.cuda.step.inputs import Layout
from ebbtide.backends.cuda.step.latent_tiles import LatentTiling
from ebbtide.types.cache import LatentAttentionSpec
from tests.backends.cuda.rig import DEVICE, PRECISE

HEADS, LATENT, ROPE, PLAIN, BLOCK = 5, 40, 8, 12, 16
FREQUENCIES = 0.5 ** torch.arange(ROPE // 2)


def chunks_of(starts, counts):
    starts, counts = np.array([starts, counts], np.int32)
    return SimpleNamespace(
        slots=np.arange(len(starts), dtype=np.int32), starts=starts, counts=counts
    )


def pieces_of(batch, num_heads, padding=0):
    tiling, layout = LatentTiling(num_heads, False), Layout(batch.counts.sum() + padding, 0, 0, 0)
    words, described = np.zeros(tiling.num_words(layout), np.int32), tiling.describe(batch, layout)
    words[: len(described)] = described
    return tiling.pieces(torch.from_numpy(words).to(DEVICE), layout)


def angles_at(positions):
    angles = (positions[:, None] * FREQUENCIES).to(DEVICE)
    return RopeAngles(angles.cos(), angles.sin(), 1.1)


def rotated(x, positions, interleaved):
    """[rows, heads, pairs], as complex numbers."""
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    turns = 1.1 * torch.exp(1j * (positions[:, None] * FREQUENCIES).double())
    return torch.complex(first, second) * turns[:, None]


@pytest.mark.parametrize(("interleaved", "is_fp8"), [(True, False), (False, True)])
def test_cut_and_whole_tiles_attend_as_plain_torch_does(interleaved, is_fp8, monkeypatch):
    monkeypatch.setattr(latent_tiles, "_PROGRAMS", 40)
    monkeypatch.setattr(latent_tiles, "_MIN_PIECE_POSITIONS", 16)
    torch.manual_seed(0)
    batch = chunks_of(starts=[2, 280, 40], counts=[9, 1, 8])
    lengths = (batch.starts + batch.counts).tolist()
    gain, rows = torch.rand(LATENT) + 0.5, torch.randn(sum(lengths), LATENT + ROPE).to(PRECISE)
    positions = torch.cat([torch.arange(length, dtype=torch.int32) for length in lengths])
    slots = torch.arange(3, dtype=torch.int32).repeat_interleave(torch.tensor(lengths))
    unit = BLOCK * (LATENT + ROPE)
    memory = torch.full((63 * unit * 4,), 0xFF, dtype=torch.uint8, device=DEVICE)  # NaN
    table = torch.randperm(63, dtype=torch.int32).view(3, -1).to(DEVICE)
    spec, base = (
        LatentAttentionSpec(1, 1, LATENT, ROPE),
        memory.view(torch.int8 if is_fp8 else PRECISE),
    )
    cache = LayerCache(spec, BLOCK, base, table, unit)
    written = (each.to(DEVICE) for each in (slots, positions, gain))
    write_latents(rows.to(DEVICE), cache, *written, 1e-6, angles_at(positions), interleaved)

    is_query = positions >= torch.from_numpy(batch.starts)[slots]
    absorbed, queries = (torch.randn(18, HEADS, n).to(PRECISE) for n in (LATENT, PLAIN + ROPE))
    ours, pieces = absorbed.to(DEVICE, copy=True), pieces_of(batch, HEADS, padding=1)
    assert {1, 18} <= set(pieces.records[:, 5].tolist())
    angles = angles_at(positions[is_query])
    attend_to_latents(ours, queries.to(DEVICE), cache, pieces, 0.2, angles, interleaved)

    latents, keys = rows.double().split([LATENT, ROPE], 1)
    latents = latents * (latents.square().mean(1, True) + 1e-6).rsqrt() * gain
    keys = torch.view_as_real(rotated(keys[:, None], positions, interleaved)).flatten(1)
    if is_fp8:
        latents, keys = (each.to(torch.float8_e4m3fn).double() for each in (latents, keys))
    turned = rotated(queries[..., PLAIN:].double(), positions[is_query], interleaved)
    scores = absorbed.double() @ latents.T + torch.view_as_real(turned).flatten(2) @ keys.T
    is_seen = (slots[is_query, None] == slots) & (positions[is_query, None] >= positions)
    expected = (0.2 * scores).masked_fill(~is_seen[:, None], -torch.inf).softmax(-1) @ latents
    tolerance = 1e-4 if torch.float32 == PRECISE else 0.02
    torch.testing.assert_close(ours.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("num_heads", [16, 20, 128])
def test_any_chunk_at_position_100_000_fills_the_gpu(num_heads):
    for count in (*range(1, 40), 64, 100, 255, 500, 1000, 2048):
        records = pieces_of(chunks_of([100_000], [count]), num_heads).records
        assert (records[:, 1] > 0).sum() >= 128


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    chunks=st.lists(st.tuples(st.integers(0, 2**20), st.integers(1, 70)), min_size=1, max_size=9),
    num_heads=st.sampled_from([1, 20, 32, 128]),
)
def test_every_line_has_one_tile_and_every_cut_tile_its_room(chunks, num_heads):
    batch = chunks_of(*zip(*chunks, strict=True))
    pieces = pieces_of(batch, num_heads)
    records = pieces.records.cpu().numpy().reshape(-1, PIECE_FIELDS)
    firsts = records[(records[:, 1] > 0) & (records[:, 4] == 0)]
    assert firsts[:, 1].max() <= TILE_LINES
    lines = np.concatenate([np.arange(first, first + count) for first, count in firsts[:, :2]])
    assert np.array_equal(np.sort(lines), np.arange(batch.counts.sum() * num_heads))
    is_cut = records[:, 5] > 1
    assert not is_cut[pieces.max_cut :].any()
    merged = [each - 1 for each in pieces.cut_tiles.tolist() if each]
    assert merged == np.flatnonzero(is_cut & (records[:, 4] == 0)).tolist()
