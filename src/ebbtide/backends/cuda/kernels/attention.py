"""Causal attention over the paged cache.

A tile is a few consecutive rows of one sequence. A program takes one tile and one KV head, and its
lines are the tile's rows times that head's query heads, so keys and values are read once for all.
Where registers cannot hold so many lines, several programs share them. A tile's context may be cut
into pieces (split-KV), which a second kernel merges.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import (
    LEAST_DOT_SIZE,
    LOG2_E,
    NO_SCORE,
    ceil_div,
    dot,
    dot_size,
    power_of_two,
    tanh,
)
from ebbtide.backends.cuda.kernels.fp8 import FLOAT16_MAX, WIDENED_UNIT, widen_e4m3
from ebbtide.backends.cuda.kernels.paging import LayerCache

MAX_PIECES = 128  # enough to fill a GPU from one tile and one KV head
# A piece is six int32: first row, number of rows (0 in padding), slot, first position, its index
# among the tile's pieces, and their number. A tile's pieces are adjacent and in order.
PIECE_FIELDS = 6

_FIELDS = tl.constexpr(PIECE_FIELDS)
_NO_WINDOW = 1 << 30
_TILE_ELEMENTS = 128 * 128  # of the result, at most: 64 registers in each thread of 8 warps
_MERGED_ELEMENTS = 4096  # that a program of the merge loads at a time


class Pieces(NamedTuple):
    records: torch.Tensor  # [pieces, PIECE_FIELDS]
    rows_per_tile: int  # at most
    max_cut: int  # pieces of tiles that have several come first, and are no more than this


class Gates(NamedTuple):
    """Their sigmoids multiply the result. They end each of `rows`."""

    rows: torch.Tensor
    per_head: int  # 1, or the head size


class Scoring(NamedTuple):
    scale: float
    cap: float | None = None
    sinks: torch.Tensor | None = None  # [heads] float32
    # [rows] int32: how many later positions each row sees. They must be in the cache.
    seen_ahead: torch.Tensor | None = None


def long_tile_lines(head_size: int) -> int:
    """With `_positions_per_turn`, it fits in the registers and in sm_86's shared memory."""
    return min(_TILE_ELEMENTS // power_of_two(head_size), 128)


def _positions_per_turn(lines: int, elements: int, is_plain: bool) -> int:
    if lines * elements == _TILE_ELEMENTS and lines == 128 and not is_plain:
        return 32  # with 64, plain attention takes all of sm_80's registers
    return min(_TILE_ELEMENTS // 2 // elements, 64)


def partial_bytes(num_heads: int, head_size: int, rows_per_tile: int) -> int:
    """What `attend` allocates for each piece up to `max_cut`."""
    return 4 * rows_per_tile * num_heads * (head_size + 1)


def attend(
    queries: torch.Tensor,
    cache: LayerCache,
    pieces: Pieces,
    out: torch.Tensor,
    scoring: Scoring,
    gates: Gates | None = None,
) -> None:
    """Writes the rows of `out` that `pieces` name. Both tensors are [rows, heads * head size]."""
    spec = cache.spec
    num_heads = queries.shape[1] // spec.head_size
    num_pieces = pieces.records.shape[0]
    tile_lines = pieces.rows_per_tile * (num_heads // spec.num_kv_heads)
    lines = min(dot_size(tile_lines), long_tile_lines(spec.head_size))
    elements = dot_size(spec.head_size)
    # Of one size in every step, so that the trial run takes as much as any.
    size = pieces.max_cut * spec.num_kv_heads, tile_lines
    partials = out.new_empty((*size, spec.head_size), dtype=torch.float32)
    log_weights = out.new_empty(size, dtype=torch.float32)
    tensors = partials, log_weights, pieces.records, out, gates.rows if gates else None
    shape = {
        "GATES_STRIDE": gates.rows.shape[1] if gates else 0,
        "GATES_PER_HEAD": gates.per_head if gates else 0,
        "NUM_HEADS": num_heads,
        "NUM_KV_HEADS": spec.num_kv_heads,
        "HEAD_SIZE": spec.head_size,
        "TILE_LINES": tile_lines,
        "ELEMENTS": elements,
    }
    features = gates, scoring.cap, scoring.sinks, scoring.seen_ahead
    is_plain = spec.dtype != "fp8" and all(each is None for each in features)
    key_unit = value_unit = 1.0
    if spec.dtype == "fp8":
        key_unit, value_unit = (WIDENED_UNIT * scale for scale in cache.scales)
    _attend[(num_pieces * spec.num_kv_heads, ceil_div(tile_lines, lines))](
        *tensors,
        queries,
        cache.base,
        cache.table,
        scoring.sinks,
        scoring.seen_ahead,
        cache.table.stride(0),
        min(spec.sliding_window or _NO_WINDOW, _NO_WINDOW),
        float(scoring.scale * key_unit),
        value_unit,
        CAP=scoring.cap,
        BLOCK_SIZE=cache.block_size,
        UNIT=cache.unit,
        POSITIONS=_positions_per_turn(lines, elements, is_plain),
        LINES=lines,
        **shape,
        num_warps=8 if lines * elements == _TILE_ELEMENTS or lines == 128 else 4,
        num_stages=3,
        # Left to itself, ptxas spills a little to fit one more program of wide heads on an SM.
        maxnreg=255 if elements > 128 else None,
    )
    # Short tiles have few lines and many pieces, and long ones the other way round.
    merged_lines = 1 if tile_lines <= LEAST_DOT_SIZE else 8
    _merge[(min(num_pieces, pieces.max_cut) * spec.num_kv_heads,)](
        *tensors,
        LINES=merged_lines,
        PIECES=min(_MERGED_ELEMENTS // (merged_lines * elements), 32),
        **shape,
    )


@triton.jit(do_not_specialize=["table_stride", "window"])
def _attend(
    partials,
    log_weights,
    pieces,
    out,
    gates,
    queries,
    cache,
    table,
    sinks,
    seen_ahead,
    table_stride,
    window,
    scale,
    value_unit,
    CAP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    UNIT: tl.constexpr,
    POSITIONS: tl.constexpr,
    LINES: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    GATES_PER_HEAD: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_LINES: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    IS_FP8: tl.constexpr = cache.dtype.element_ty == tl.int8
    record = pieces + tl.program_id(0) // NUM_KV_HEADS * _FIELDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    first_line = tl.program_id(1) * LINES
    num_lines = tl.minimum(tl.load(record + 1) * GROUP, first_line + LINES)
    if first_line >= num_lines:
        return
    blocks = table + tl.load(record + 2).to(tl.int64) * table_stride
    first_position = tl.load(record + 3)
    piece, num_pieces = tl.load(record + 4), tl.load(record + 5)

    line = first_line + tl.arange(0, LINES)
    is_line = line < num_lines
    row = tl.load(record).to(tl.int64) + line // GROUP
    head = kv_head * GROUP + line % GROUP
    element = tl.arange(0, ELEMENTS)[None, :]
    in_head = element < HEAD_SIZE
    inside = is_line[:, None] & in_head
    query = tl.load(queries + (row * NUM_HEADS + head)[:, None] * HEAD_SIZE + element, inside, 0.0)
    if IS_FP8:
        query = tl.clamp(query.to(tl.float32), -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16)

    # Nothing outside [start, stop) is read: it may be NaN, or in a page that is not mapped.
    lowest = first_position + first_line // GROUP
    highest = first_position + (num_lines - 1) // GROUP
    start = tl.maximum(lowest - window + 1, 0)
    stop = highest + 1
    last_seen = first_position + line // GROUP
    reach = window
    if seen_ahead is not None:
        ahead = tl.load(seen_ahead + row, is_line, 0)
        last_seen += ahead
        reach = (window + ahead)[:, None]
        stop = tl.max(tl.where(is_line, last_seen, 0), 0) + 1
    turns = (stop - start + POSITIONS - 1) // POSITIONS
    stop = tl.minimum(stop, start + turns * (piece + 1) // num_pieces * POSITIONS)
    start += turns * piece // num_pieces * POSITIONS

    # Times this, a score is a logarithm to base 2.
    factor = scale * LOG2_E if CAP is None else CAP * LOG2_E
    best = tl.full([LINES], NO_SCORE, tl.float32)
    total = tl.full([LINES], 0.0, tl.float32)
    if sinks is not None:
        best = tl.where(piece == 0, tl.maximum(tl.load(sinks + head) * LOG2_E, best), best)
        total = tl.where(piece == 0, 1.0, total)
    mixed = tl.full([LINES, ELEMENTS], 0.0, tl.float32)
    for first in range(start, stop, POSITIONS):
        position = first + tl.arange(0, POSITIONS)
        block = tl.load(blocks + position // BLOCK_SIZE, position < stop, 0).to(tl.int64) * UNIT
        in_block = (kv_head * BLOCK_SIZE + position % BLOCK_SIZE) * HEAD_SIZE
        keys_at = cache + (block + in_block)[:, None] + element
        is_read = (position < stop)[:, None] & in_head
        keys = tl.trans(tl.load(keys_at, is_read, 0))
        values = tl.load(keys_at + NUM_KV_HEADS * BLOCK_SIZE * HEAD_SIZE, is_read, 0)
        if IS_FP8:
            keys, values = widen_e4m3(keys), widen_e4m3(values)

        scores = dot(query, keys, tl.full([LINES, POSITIONS], 0.0, tl.float32))
        if CAP is not None:
            scores = tanh(scores * (scale / CAP))
        # Every line sees all of a turn that lies between the window's edge and the diagonal. A
        # piece ends on a whole turn or with the tile, so causality hides what lies past `stop`.
        if (first + POSITIONS > lowest + 1) | (first <= highest - window):
            scores = _hide_unseen(scores, last_seen[:, None] - position[None, :], reach)

        new_best = tl.maximum(best, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_best[:, None])
        fade = tl.exp2(best - new_best)
        total = total * fade + tl.sum(weights, 1)
        mixed = dot(weights.to(values.dtype), values, mixed * fade[:, None])
        best = new_best

    total = tl.maximum(total, 1e-20)  # about 1 or more, unless the line saw nothing in this piece
    mixed *= (value_unit / total)[:, None]
    if num_pieces == 1:
        _finish(
            mixed,
            row,
            head,
            is_line,
            out,
            gates,
            GATES_STRIDE,
            GATES_PER_HEAD,
            NUM_HEADS,
            HEAD_SIZE,
        )
    else:
        kept = tl.program_id(0).to(tl.int64) * TILE_LINES + line
        tl.store(partials + kept[:, None] * HEAD_SIZE + element, mixed, inside)
        tl.store(log_weights + kept, best + tl.log2(total), is_line)


@triton.jit
def _hide_unseen(scores, age, reach):
    """Without a sign, one comparison serves for both the future and the window."""
    is_seen = age.to(tl.uint32, bitcast=True) < reach.to(tl.uint32)
    return tl.where(is_seen, scores, float("-inf"))


@triton.jit
def _finish(
    mixed,
    row,
    head,
    is_line,
    out,
    gates,
    GATES_STRIDE: tl.constexpr,
    GATES_PER_HEAD: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
):
    """Gates and stores [lines, elements]."""
    element = tl.arange(0, mixed.shape[1])[None, :]
    inside = is_line[:, None] & (element < HEAD_SIZE)
    if gates is not None:
        first_gate = gates + ((row + 1) * GATES_STRIDE + (head - NUM_HEADS) * GATES_PER_HEAD)
        if GATES_PER_HEAD == 1:
            gate = tl.load(first_gate, is_line, 0.0)[:, None]
        else:
            gate = tl.load(first_gate[:, None] + element, inside, 0.0)
        mixed /= 1.0 + tl.exp(-gate.to(tl.float32))
    places = (row * NUM_HEADS + head)[:, None] * HEAD_SIZE + element
    tl.store(out + places, mixed.to(out.dtype.element_ty), inside)


@triton.jit
def _merge(
    partials,
    log_weights,
    pieces,
    out,
    gates,
    LINES: tl.constexpr,
    PIECES: tl.constexpr,
    GATES_STRIDE: tl.constexpr,
    GATES_PER_HEAD: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TILE_LINES: tl.constexpr,
    ELEMENTS: tl.constexpr,
):
    """The programs of a tile's pieces share its lines. Each merges all the pieces of its own."""
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    record = pieces + tl.program_id(0) // NUM_KV_HEADS * _FIELDS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    own_piece, num_pieces = tl.load(record + 4), tl.load(record + 5)
    if num_pieces < 2:
        return
    first_row = tl.load(record).to(tl.int64)
    num_lines = tl.load(record + 1) * GROUP
    first_program = tl.program_id(0) - own_piece * NUM_KV_HEADS
    element = tl.arange(0, ELEMENTS)[None, None, :]
    for first_line in range(own_piece * LINES, num_lines, num_pieces * LINES):
        line = first_line + tl.arange(0, LINES)
        is_line = line < num_lines
        best = tl.full([LINES], NO_SCORE, tl.float32)
        total = tl.full([LINES], 0.0, tl.float32)
        mixed = tl.full([LINES, ELEMENTS], 0.0, tl.float32)
        for first_piece in range(0, num_pieces, PIECES):
            piece = first_piece + tl.arange(0, PIECES)[None, :]
            is_kept = is_line[:, None] & (piece < num_pieces)
            kept = (first_program + piece * NUM_KV_HEADS).to(tl.int64) * TILE_LINES + line[:, None]
            logs = tl.load(log_weights + kept, is_kept, float("-inf"))
            places = kept[:, :, None] * HEAD_SIZE + element
            parts = tl.load(partials + places, is_kept[:, :, None] & (element < HEAD_SIZE), 0.0)
            new_best = tl.maximum(best, tl.max(logs, 1))
            weights = tl.exp2(logs - new_best[:, None])
            fade = tl.exp2(best - new_best)
            total = total * fade + tl.sum(weights, 1)
            mixed = mixed * fade[:, None] + tl.sum(parts * weights[:, :, None], 1)
            best = new_best
        row, head = first_row + line // GROUP, kv_head * GROUP + line % GROUP
        mixed /= total[:, None]
        _finish(
            mixed,
            row,
            head,
            is_line,
            out,
            gates,
            GATES_STRIDE,
            GATES_PER_HEAD,
            NUM_HEADS,
            HEAD_SIZE,
        )
