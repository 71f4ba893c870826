"""Latent attention over the paged cache, in the absorbed form, and the write to that cache.

A block is [position][the latent, then the key with RoPE]. FP8 needs no scale for them, since the
latent is normed.

A line is one head of one query. All heads read the same latents, so a tile is any 32 consecutive
lines of a sequence. Its context may be cut into pieces (split-KV), which a second kernel merges.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import (
    LOG2_E,
    NO_SCORE,
    ceil_div,
    dot,
    dot_size,
)
from ebbtide.backends.cuda.kernels.fp8 import WIDENED_UNIT, round_to_e4m3, widen_e4m3
from ebbtide.backends.cuda.kernels.paging import LayerCache, RopeAngles
from ebbtide.types.cache import LatentAttentionSpec

MAX_LATENT_SIZE = 512
MAX_ROPE_SIZE = 128
TILE_LINES = 32  # their sums take 64 registers of each thread
# A piece is six int32: first line, number of lines (0 in padding), slot, the position of the first
# line, its index among the tile's pieces, and their number. A tile's pieces are adjacent, in order.
PIECE_FIELDS = 6

_LINES = tl.constexpr(TILE_LINES)
_FIELDS = tl.constexpr(PIECE_FIELDS)
_POSITIONS = tl.constexpr(32)
_MERGED_PIECES = tl.constexpr(16)  # at a time
_WIDENED_UNIT = tl.constexpr(WIDENED_UNIT)
_WRITTEN_ROWS = 4


class LatentPieces(NamedTuple):
    records: torch.Tensor  # [pieces, PIECE_FIELDS]; those of tiles that have several come first
    cut_tiles: torch.Tensor  # for each of those tiles, one more than its first piece; then zeros
    max_cut: int  # pieces of those tiles


def _constants(cache: LayerCache, rope: RopeAngles, interleaved: bool) -> dict[str, int]:
    spec = cache.spec
    assert isinstance(spec, LatentAttentionSpec)
    return {
        "INTERLEAVED": interleaved,
        "FREQUENCIES": rope.cosines.shape[1],
        "LATENT_SIZE": spec.head_size,
        "LATENTS": dot_size(spec.head_size),
        "ROPE_SIZE": spec.rope_size,
        "ROPES": dot_size(spec.rope_size),
        "BLOCK_SIZE": cache.block_size,
        "UNIT": cache.unit,
    }


def write_latents(
    latents: torch.Tensor,
    cache: LayerCache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    gain: torch.Tensor,
    epsilon: float,
    rope: RopeAngles,
    interleaved: bool,
) -> None:
    """Norms each row's latent, applies RoPE to its key, and stores both, unless its slot is -1."""
    num_rows = latents.shape[0]
    _write_latents[(ceil_div(num_rows, _WRITTEN_ROWS),)](
        latents,
        cache.base,
        cache.table,
        slots,
        positions,
        gain,
        epsilon,
        *rope,
        num_rows,
        cache.table.stride(0),
        ROWS=_WRITTEN_ROWS,
        **_constants(cache, rope, interleaved),
    )


@triton.jit
def _rotated(
    sources,
    row,
    inside,
    cosines,
    sines,
    scale,
    INTERLEAVED: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPES: tl.constexpr,
):
    """[lines, ROPES] after RoPE. `sources`, `row` and `inside` are [lines, 1]."""
    element = tl.arange(0, ROPES)[None, :]
    if INTERLEAVED:
        is_first, partner, frequency = element % 2 == 0, element ^ 1, element // 2
    else:
        is_first, frequency = element < FREQUENCIES, element % FREQUENCIES
        partner = tl.where(is_first, element + FREQUENCIES, frequency)
    turns = inside & (element < 2 * FREQUENCIES)
    x = tl.load(sources + element, inside & (element < ROPE_SIZE), 0.0).to(tl.float32)
    other = tl.load(sources + partner, turns, 0.0).to(tl.float32)
    cosine = tl.load(cosines + row * FREQUENCIES + frequency, turns, 0.0)
    sine = tl.load(sines + row * FREQUENCIES + frequency, turns, 0.0)
    return tl.where(turns, (x * cosine + tl.where(is_first, -other, other) * sine) * scale, x)


@triton.jit(do_not_specialize=["num_rows", "table_stride"])
def _write_latents(
    latents,
    cache,
    table,
    slots,
    positions,
    gain,
    epsilon,
    cosines,
    sines,
    rope_scale,
    num_rows,
    table_stride,
    ROWS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    LATENTS: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
):
    WIDTH: tl.constexpr = LATENT_SIZE + ROPE_SIZE
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    slot = tl.load(slots + row, row < num_rows, -1)
    inside = slot >= 0
    position = tl.load(positions + row, inside, 0)
    entry = table + slot.to(tl.int64) * table_stride + position // BLOCK_SIZE
    block = cache + tl.load(entry, inside, 0).to(tl.int64) * UNIT
    line = block + position % BLOCK_SIZE * WIDTH

    element, of_key = tl.arange(0, LATENTS)[None, :], tl.arange(0, ROPES)[None, :]
    in_latent = element < LATENT_SIZE
    x = tl.load(latents + row * WIDTH + element, inside & in_latent, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / LATENT_SIZE + epsilon)
    x *= tl.load(gain + element, in_latent, 0.0)
    keys = latents + row * WIDTH + LATENT_SIZE
    key = _rotated(
        keys, row, inside, cosines, sines, rope_scale, INTERLEAVED, FREQUENCIES, ROPE_SIZE, ROPES
    )
    dtype: tl.constexpr = cache.dtype.element_ty
    if dtype == tl.int8:
        x, key = round_to_e4m3(x), round_to_e4m3(key)
    tl.store(line + element, x.to(dtype), inside & in_latent)
    tl.store(line + LATENT_SIZE + of_key, key.to(dtype), inside & (of_key < ROPE_SIZE))


def partial_bytes(spec: LatentAttentionSpec) -> int:
    """What `attend_to_latents` allocates for each piece up to `max_cut`."""
    return 4 * TILE_LINES * (spec.head_size + 1)


def attend_to_latents(
    absorbed: torch.Tensor,
    queries: torch.Tensor,
    cache: LayerCache,
    pieces: LatentPieces,
    scale: float,
    rope: RopeAngles,
    interleaved: bool,
) -> None:
    """Replaces `absorbed`, the [rows, heads, latent size] queries, with their sums of latents.

    `queries` is [rows, heads, size], and each ends with its elements that are to get RoPE.
    """
    _, num_heads, size = absorbed.shape
    partials = absorbed.new_empty((pieces.max_cut, TILE_LINES, size), dtype=torch.float32)
    log_weights = absorbed.new_empty((pieces.max_cut, TILE_LINES), dtype=torch.float32)
    constants = _constants(cache, rope, interleaved)
    _attend_to_latents[(pieces.records.shape[0],)](
        absorbed,
        queries,
        cache.base,
        cache.table,
        pieces.records,
        partials,
        log_weights,
        *rope,
        scale,
        cache.table.stride(0),
        NUM_HEADS=num_heads,
        QUERY_SIZE=queries.shape[2],
        **constants,
        num_warps=8,
        num_stages=2,
    )
    _merge_latents[(pieces.cut_tiles.shape[0], TILE_LINES)](
        partials,
        log_weights,
        pieces.records,
        pieces.cut_tiles,
        absorbed,
        LATENT_SIZE=size,
        LATENTS=constants["LATENTS"],
    )


@triton.jit(do_not_specialize=["table_stride"])
def _attend_to_latents(
    absorbed,
    queries,
    cache,
    table,
    pieces,
    partials,
    log_weights,
    cosines,
    sines,
    rope_scale,
    scale,
    table_stride,
    NUM_HEADS: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    FREQUENCIES: tl.constexpr,
    LATENT_SIZE: tl.constexpr,
    LATENTS: tl.constexpr,
    ROPE_SIZE: tl.constexpr,
    ROPES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
):
    WIDTH: tl.constexpr = LATENT_SIZE + ROPE_SIZE
    dtype: tl.constexpr = absorbed.dtype.element_ty
    record = pieces + tl.program_id(0) * _FIELDS
    num_lines = tl.load(record + 1)
    if num_lines == 0:
        return
    first_line = tl.load(record)
    blocks = table + tl.load(record + 2).to(tl.int64) * table_stride
    row_to_position = tl.load(record + 3) - first_line // NUM_HEADS
    num_pieces = tl.load(record + 5)

    index = tl.arange(0, _LINES)
    is_line = (index < num_lines)[:, None]
    row = ((first_line + index) // NUM_HEADS)[:, None]
    line = (first_line + index).to(tl.int64)[:, None]
    element, of_key = tl.arange(0, LATENTS)[None, :], tl.arange(0, ROPES)[None, :]
    in_latent = element < LATENT_SIZE
    query = tl.load(absorbed + line * LATENT_SIZE + element, is_line & in_latent, 0.0)
    ropes = queries + (line + 1) * QUERY_SIZE - ROPE_SIZE
    rope_query = _rotated(
        ropes, row, is_line, cosines, sines, rope_scale, INTERLEAVED, FREQUENCIES, ROPE_SIZE, ROPES
    ).to(dtype)

    # Nothing from `stop` on is read: it may be NaN, or in a page that is not mapped.
    stop = row_to_position + (first_line + num_lines - 1) // NUM_HEADS + 1
    length = (stop + num_pieces * _POSITIONS - 1) // (num_pieces * _POSITIONS) * _POSITIONS
    start = tl.load(record + 4) * length
    stop = tl.minimum(stop, start + length)

    best = tl.full([_LINES], NO_SCORE, tl.float32)  # scores are logarithms to base 2
    total = tl.full([_LINES], 0.0, tl.float32)
    mixed = tl.full([_LINES, LATENTS], 0.0, tl.float32)
    zeros = tl.full([_LINES, _POSITIONS], 0.0, tl.float32)
    # Each block's place is loaded a turn ahead, so that its latents can be fetched a turn ahead.
    position = start + tl.arange(0, _POSITIONS)
    entry = tl.load(blocks + position // BLOCK_SIZE, position < stop, 0)
    for first in range(start, stop, _POSITIONS):
        position = first + tl.arange(0, _POSITIONS)
        is_read = (position < stop)[:, None]
        block = cache + entry.to(tl.int64) * UNIT
        cached = (block + position % BLOCK_SIZE * WIDTH)[:, None]
        latents = tl.load(cached + element, is_read & in_latent, 0)
        keys = tl.load(cached + LATENT_SIZE + of_key, is_read & (of_key < ROPE_SIZE), 0)
        if cache.dtype.element_ty == tl.int8:
            latents = (widen_e4m3(latents) * _WIDENED_UNIT).to(dtype)
            keys = (widen_e4m3(keys) * _WIDENED_UNIT).to(dtype)
        coming = position + _POSITIONS
        entry = tl.load(blocks + coming // BLOCK_SIZE, coming < stop, 0)

        scores = dot(query, tl.trans(latents), dot(rope_query, tl.trans(keys), zeros))
        # A piece ends on a whole loop or with the tile, so causality hides what lies past `stop`.
        is_seen = position[None, :] <= row + row_to_position
        scores = tl.where(is_seen, scores * (scale * LOG2_E), float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        fade = tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        mixed = dot(weights.to(dtype), latents, mixed * fade[:, None])
        best = new_best

    total = tl.maximum(total, 1e-20)  # about 1 or more, unless the line saw nothing in this piece
    mixed /= total[:, None]
    if num_pieces == 1:
        tl.store(absorbed + line * LATENT_SIZE + element, mixed.to(dtype), is_line & in_latent)
    else:
        kept = tl.program_id(0) * _LINES + index
        tl.store(partials + kept[:, None] * LATENT_SIZE + element, mixed, is_line & in_latent)
        tl.store(log_weights + kept, best + tl.log2(total))


@triton.jit
def _merge_latents(
    partials,
    log_weights,
    pieces,
    cut_tiles,
    out,
    LATENT_SIZE: tl.constexpr,
    LATENTS: tl.constexpr,
):
    first_piece, index = tl.load(cut_tiles + tl.program_id(0)) - 1, tl.program_id(1)
    record = pieces + tl.maximum(first_piece, 0) * _FIELDS
    if (first_piece < 0) | (index >= tl.load(record + 1)):
        return
    num_pieces = tl.load(record + 5)
    element = tl.arange(0, LATENTS)
    in_latent = element < LATENT_SIZE
    best = tl.full([1], NO_SCORE, tl.float32)
    total = tl.full([1], 0.0, tl.float32)
    mixed = tl.full([LATENTS], 0.0, tl.float32)
    for first in range(0, num_pieces, _MERGED_PIECES):
        piece = first + tl.arange(0, _MERGED_PIECES)
        kept = (first_piece + piece) * _LINES + index
        logs = tl.load(log_weights + kept, piece < num_pieces, float("-inf"))
        inside = (piece < num_pieces)[:, None] & in_latent[None, :]
        parts = tl.load(partials + kept[:, None] * LATENT_SIZE + element[None, :], inside, 0.0)
        new_best = tl.maximum(best, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - new_best), tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 0)
        mixed = mixed * fade + tl.sum(parts * weights[:, None], 0)
        best = new_best
    places = out + (tl.load(record) + index).to(tl.int64) * LATENT_SIZE + element
    tl.store(places, (mixed / total).to(out.dtype.element_ty), in_latent)
