"""Causal attention over the paged cache.

A tile is a few consecutive rows of one sequence. A program takes one tile and one KV head, and its
lines are the tile's rows times that head's query heads, so keys and values are read once for all.
A tile's context may be cut into pieces (split-KV), which a second kernel merges.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import dot, power_of_two, tanh
from ebbtide.backends.cuda.kernels.paging import LayerCache
from ebbtide.types.cache import KvSpec

MAX_HEAD_SIZE = 256
MAX_PIECES = 32
MIN_LINES = 16  # the least that the tensor cores multiply
# A piece is six int32: first row, number of rows (0 in padding), slot, first position, its index
# among the tile's pieces, and their number. A tile's pieces are adjacent and in order.
PIECE_FIELDS = 6

_FIELDS = tl.constexpr(PIECE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Below any score. Minus infinity would make NaN of a line that has not yet seen a position.
_NO_SCORE = tl.constexpr(-1e30)
_NO_WINDOW = 1 << 30


class Pieces(NamedTuple):
    records: torch.Tensor  # [pieces, PIECE_FIELDS]
    rows_per_tile: int  # at most
    max_cut: int  # pieces of tiles that have several come first, and are no more than this


def long_tile_lines(head_size: int) -> int:
    """For prompts. With `_positions_per_loop`, it fits the 99 KiB of shared memory of sm_86."""
    return 128 if head_size <= 128 else 64


def _positions_per_loop(head_size: int) -> int:
    return 64 if head_size <= 128 else 32


def _tile_lines(rows_per_tile: int, group: int) -> int:
    return max(power_of_two(rows_per_tile * group), MIN_LINES)


def partial_bytes(spec: KvSpec, num_heads: int, rows_per_tile: int) -> int:
    """What `attend` allocates for each piece up to `max_cut`."""
    lines = _tile_lines(rows_per_tile, num_heads // spec.num_kv_heads)
    return 4 * spec.num_kv_heads * lines * (spec.head_size + 1)


def attend(
    queries: torch.Tensor,
    cache: LayerCache,
    pieces: Pieces,
    out: torch.Tensor,
    scale: float,
    cap: float | None,
) -> None:
    """Writes the rows of `out` that `pieces` name. Both tensors are [rows, heads * head size]."""
    spec = cache.spec
    num_heads = queries.shape[1] // spec.head_size
    num_pieces = pieces.records.shape[0]
    lines = _tile_lines(pieces.rows_per_tile, num_heads // spec.num_kv_heads)
    shape = {
        "NUM_HEADS": num_heads,
        "NUM_KV_HEADS": spec.num_kv_heads,
        "HEAD_SIZE": spec.head_size,
        "LINES": lines,
        "ELEMENTS": max(power_of_two(spec.head_size), MIN_LINES),
    }
    partials = log_weights = None
    num_cut_programs = min(num_pieces, pieces.max_cut) * spec.num_kv_heads
    if num_cut_programs:
        partials = out.new_empty((num_cut_programs, lines, spec.head_size), dtype=torch.float32)
        log_weights = out.new_empty((num_cut_programs, lines), dtype=torch.float32)
    _attend[(num_pieces * spec.num_kv_heads,)](
        queries,
        cache.base,
        cache.table,
        pieces.records,
        out,
        partials,
        log_weights,
        cache.table.stride(0),
        min(spec.sliding_window or _NO_WINDOW, _NO_WINDOW),
        scale,
        CAP=cap,
        BLOCK_SIZE=cache.block_size,
        UNIT=cache.unit,
        POSITIONS=_positions_per_loop(spec.head_size),
        **shape,
        num_warps=8 if lines >= 128 else 4,
        num_stages=3,
    )
    if num_cut_programs:
        _merge[(num_cut_programs,)](
            partials, log_weights, pieces.records, out, PIECES=MAX_PIECES, **shape
        )


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend(
    queries,
    cache,
    table,
    pieces,
    out,
    partials,
    log_weights,
    table_stride,
    window,
    scale,
    CAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    POSITIONS: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    record = pieces + tl.program_id(0) // NUM_KV_HEADS * _FIELDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    num_rows = tl.load(record + 1)
    if num_rows == 0:
        return
    first_row = tl.load(record).to(tl.int64)
    blocks = table + tl.load(record + 2).to(tl.int64) * table_stride
    first_position = tl.load(record + 3)
    num_pieces = tl.load(record + 5)

    line = tl.arange(0, LINES)
    element = tl.arange(0, ELEMENTS)[None, :]
    in_head = element < HEAD_SIZE
    head = (first_row + line // GROUP) * NUM_HEADS + kv_head * GROUP + line % GROUP
    places = head[:, None] * HEAD_SIZE + element
    inside = (line < num_rows * GROUP)[:, None] & in_head
    query = tl.load(queries + places, inside, 0.0)
    own_position = (first_position + line // GROUP)[:, None]

    # Nothing outside [start, stop) is read: it may be NaN, or in a page that is not mapped.
    start = tl.maximum(first_position - window + 1, 0)
    stop = first_position + num_rows
    length = (stop - start + num_pieces * POSITIONS - 1) // (num_pieces * POSITIONS) * POSITIONS
    start += tl.load(record + 4) * length
    stop = tl.minimum(stop, start + length)

    best = tl.full([LINES], _NO_SCORE, tl.float32)  # scores are logarithms to base 2
    total = tl.full([LINES], 0.0, tl.float32)
    mixed = tl.full([LINES, ELEMENTS], 0.0, tl.float32)
    for first in range(start, stop, POSITIONS):
        position = first + tl.arange(0, POSITIONS)
        block = tl.load(blocks + position // BLOCK_SIZE, position < stop, 0).to(tl.int64) * UNIT
        in_block = (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE
        keys_at = cache + (block + in_block)[:, None] + element
        is_read = (position < stop)[:, None] & in_head
        keys = tl.load(keys_at, is_read, 0.0)
        values = tl.load(keys_at + NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE, is_read, 0.0)

        scores = dot(query, tl.trans(keys), tl.full([LINES, POSITIONS], 0.0, tl.float32))
        if CAP is None:
            scores *= scale * _LOG2_E
        else:
            scores = tanh(scores * (scale / CAP)) * (CAP * _LOG2_E)
        # A piece ends on a whole loop or with the tile, so causality hides what lies past `stop`.
        # Without a sign, one comparison serves for both the future and the window.
        age = (own_position - position[None, :]).to(tl.uint32, bitcast=True)
        scores = tl.where(age < window.to(tl.uint32), scores, float("-inf"))

        new_best = tl.maximum(best, tl.max(scores, 1))
        weights = tl.exp2(scores - new_best[:, None])
        fade = tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
        best = new_best

    total = tl.maximum(total, 1e-20)  # about 1 or more, unless the line saw nothing in this piece
    mixed /= total[:, None]
    if num_pieces == 1:
        tl.store(out + places, mixed.to(out.dtype.element_ty), inside)
    elif partials is not None:
        kept = tl.program_id(0).to(tl.int64) * LINES + line
        tl.store(partials + kept[:, None] * HEAD_SIZE + element, mixed, inside)
        tl.store(log_weights + kept, best + tl.log2(total))


@triton.jit
def _merge(
    partials,
    log_weights,
    pieces,
    out,
    PIECES: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    LINES: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    """The program of a tile's first piece does the work."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    record = pieces + tl.program_id(0) // NUM_KV_HEADS * _FIELDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    num_pieces = tl.load(record + 5)
    if (num_pieces < 2) | (tl.load(record + 4) > 0):
        return
    first_row = tl.load(record).to(tl.int64)
    piece = tl.arange(0, PIECES)
    element = tl.arange(0, ELEMENTS)
    inside = (piece < num_pieces)[:, None] & (element < HEAD_SIZE)[None, :]
    first_lines = (tl.program_id(0) + piece * NUM_KV_HEADS).to(tl.int64) * LINES
    for line in range(tl.load(record + 1) * GROUP):
        kept = first_lines + line
        logs = tl.load(log_weights + kept, piece < num_pieces, float("-inf"))
        parts = tl.load(partials + kept[:, None] * HEAD_SIZE + element[None, :], inside, 0.0)
        weights = tl.exp2(logs - tl.max(logs, 0))
        mixed = tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0)
        head = (first_row + line // GROUP) * NUM_HEADS + kv_head * GROUP + line % GROUP
        place = out + head * HEAD_SIZE + element
        tl.store(place, mixed.to(out.dtype.element_ty), element < HEAD_SIZE)
