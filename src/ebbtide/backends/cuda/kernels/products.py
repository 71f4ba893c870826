"""The product of rows and a matrix in any format, or the experts that they chose, and its epilogue.

Weights are the tensor cores' left operand, so that a few rows waste little of a tile and the
weights go from the registers where they were made. Few rows give too few tiles to keep the memory
busy, so the inputs are split too (split-K). Each split has its own sums, which the epilogue adds in
order. They have the model's type: their roundings add up to about that of the whole sum.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import (
    activate,
    ceil_div,
    dot,
    elementwise_tiles,
    power_of_two,
)
from ebbtide.backends.cuda.kernels.experts import Routing
from ebbtide.backends.cuda.kernels.weight_tiles import BLOCK, Stored, load_quantized
from ebbtide.ops.experts import Clamp
from ebbtide.ops.weights import Activation

_BLOCK = tl.constexpr(BLOCK)
# Programs to aim for: four on each of an H100's multiprocessors, for enough loads in flight.
_PROGRAMS = 512
_MOST_SPLITS = 16
_LEAST_SPLIT_INPUTS = 512  # a shorter loop would spend as long on filling its pipeline
# Tiles of rows that run side by side, so that their weights are shared through the L2 cache.
_TILES_ABREAST = 8


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int


FEW_ROWS, MANY_ROWS = Tile(16, 64, 128), Tile(64, 128, 64)
# The most that the sums of split products take beyond those of one split.
SPLIT_ELEMENTS = _PROGRAMS * MANY_ROWS.rows * FEW_ROWS.outputs


class Segment(NamedTuple):
    """Some outputs of a matrix, or of some of a layer's experts."""

    stored: Stored
    first_output: int
    num_outputs: int
    bias: torch.Tensor | None = None  # for each stored row
    order: torch.Tensor | None = None  # [matrices, places] int32: the input at each place
    # [experts] int32: which of the stored matrices is the expert's, or -1
    matrix_of: torch.Tensor | None = None


class Cut(NamedTuple):
    """How a product is shared out."""

    tile: Tile
    max_row_tiles: int
    num_splits: int


def cut_product(num_rows: int, num_outputs: int, num_inputs: int, num_experts: int = 0) -> Cut:
    """For experts, `num_rows` counts pairs. Their tiles are sized for the worst routing."""
    tile = FEW_ROWS if num_rows <= FEW_ROWS.rows * max(num_experts, 1) else MANY_ROWS
    row_tiles = ceil_div(num_rows, tile.rows)
    if num_experts:
        row_tiles = min(num_rows, num_rows // tile.rows + num_experts)
    # A wider tile has more warps, and counts for more. So more rows never have more splits.
    wanted = _PROGRAMS // (row_tiles * ceil_div(num_outputs, FEW_ROWS.outputs))
    most = min(num_inputs // _LEAST_SPLIT_INPUTS, _MOST_SPLITS)
    return Cut(tile, row_tiles, max(min(wanted, most), 1))


def multiply_segment(
    x: torch.Tensor, segment: Segment, cut: Cut, sums: torch.Tensor, routing: Routing | None = None
) -> None:
    """Writes the segment's columns of `sums`, which is [splits, rows or pairs, outputs].

    With a routing, `x` has a row for each pair, or one for each row's pairs.
    """
    _, num_rows, width = sums.shape
    x = gather_inputs(x, segment, routing)
    tile, abreast = cut.tile, min(cut.max_row_tiles, _TILES_ABREAST)
    across = ceil_div(segment.num_outputs, tile.outputs) * cut.num_splits
    kept = segment.stored.format
    num_experts = routing.counts.shape[0] if routing else 0
    _multiply[(abreast, across, ceil_div(cut.max_row_tiles, abreast))](
        x=x,
        sums=sums,
        bias=segment.bias,
        counts=routing.counts if routing else None,
        pairs=routing.pairs if routing else None,
        matrix_of=segment.matrix_of,
        num_rows=num_rows,
        num_tickets=routing.pairs.shape[1] if routing else 0,
        pairs_per_row=num_rows // x.shape[0],
        num_splits=cut.num_splits,
        num_inputs=x.shape[1],
        first_output=segment.first_output,
        num_outputs=segment.num_outputs,
        width=width,
        NUM_EXPERTS=num_experts,
        EXPERTS=power_of_two(max(num_experts, 1)),
        ROWS=tile.rows,
        OUTPUTS=tile.outputs,
        INPUTS=tile.inputs,
        num_warps=tile.outputs // 16,
        num_stages=4,
        # On sm_80 ptxas stops at 128 registers, and then these would spill.
        maxnreg=168 if tile is MANY_ROWS and kept.bits == 8 and kept.shift else None,
        **segment.stored.arguments,
    )


@triton.jit(
    do_not_specialize=["num_rows", "num_tickets", "pairs_per_row", "num_splits", "num_blocks"]
)
def _multiply(
    x,
    sums,
    bias,
    counts,
    pairs,
    matrix_of,
    codes,
    high_bits,
    factors,
    scales,
    shifts,
    num_rows,
    num_tickets,
    pairs_per_row,
    num_splits,
    num_inputs,
    first_output,
    num_outputs,
    width,
    num_stored,
    num_blocks,
    CODES: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SHIFT: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
):
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    split = tl.program_id(1) % num_splits
    output = tl.program_id(1) // num_splits * OUTPUTS + tl.arange(0, OUTPUTS)
    is_output = output < num_outputs
    if NUM_EXPERTS:
        # Tiles are numbered expert by expert. One that no row chose has none, and is not read.
        experts = tl.arange(0, EXPERTS)
        num_tiles = (tl.load(counts + experts, experts < NUM_EXPERTS, 0) + ROWS - 1) // ROWS
        is_earlier = tl.cumsum(num_tiles, 0) <= tile
        expert = tl.sum(is_earlier.to(tl.int32), 0)
        matrix = tl.load(matrix_of + expert, expert < NUM_EXPERTS, -1)
        if matrix < 0:
            return
        ticket = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0), 0)) * ROWS + tl.arange(0, ROWS)
        is_row = ticket < tl.load(counts + expert)
        row = tl.load(pairs + expert * num_tickets + ticket, is_row, 0)
        stored = matrix.to(tl.int64) * num_outputs + output
    else:
        if tile * ROWS >= num_rows:
            return
        row = tile * ROWS + tl.arange(0, ROWS)
        is_row = row < num_rows
        stored = output.to(tl.int64)

    num_turns = (num_inputs + INPUTS - 1) // INPUTS
    across = tl.arange(0, INPUTS)[None, :]
    inputs_at = x + (row // pairs_per_row).to(tl.int64)[:, None] * num_inputs + across
    total = tl.full([OUTPUTS, ROWS], 0.0, tl.float32)
    for turn in range(split * num_turns // num_splits, (split + 1) * num_turns // num_splits):
        is_input = turn * INPUTS + across < num_inputs
        inputs = tl.load(inputs_at + turn * INPUTS, is_row[:, None] & is_input, 0.0)
        if CODES == "float":
            at = codes + stored[:, None] * num_inputs + turn * INPUTS + across
            weights = tl.load(at, is_output[:, None] & is_input, 0.0)
        else:
            weights = load_quantized(
                codes, high_bits, scales, shifts, stored, is_output, turn * (INPUTS // _BLOCK),
                num_stored, num_blocks, CODES, BITS, GROUP_SIZE, SHIFT, INPUTS,
            ).to(x.dtype.element_ty)  # fmt: skip
        total = dot(weights, tl.trans(inputs), total)
    if factors is not None:
        total *= tl.load(factors + stored, is_output, 0.0)[:, None]
    if bias is not None:
        is_added = output < tl.where(split == 0, num_outputs, 0)
        total += tl.load(bias + stored, is_added, 0.0).to(tl.float32)[:, None]
    at = sums + (split * num_rows + row).to(tl.int64)[None, :] * width + first_output
    inside = is_output[:, None] & is_row[None, :]
    tl.store(at + output[:, None], total.to(sums.dtype.element_ty), inside)


def gather_inputs(
    x: torch.Tensor, segment: Segment, routing: Routing | None = None
) -> torch.Tensor:
    """In the order of the segment's places, and then with a row for each pair."""
    if segment.order is None:
        return x
    num_rows = routing.experts.numel() if routing else x.shape[0]
    num_places = segment.order.shape[1]
    out = x.new_empty((num_rows, num_places))
    grid, rows, columns = elementwise_tiles(num_rows, num_places)
    _gather[grid](
        x,
        segment.order,
        routing.experts if routing else None,
        segment.matrix_of,
        out,
        num_rows,
        num_rows // x.shape[0],
        x.shape[1],
        num_places,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "pairs_per_row"])
def _gather(
    x,
    order,
    experts,
    matrix_of,
    out,
    num_rows,
    pairs_per_row,
    num_inputs,
    num_places,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A place of padding names input -1, and gets a zero."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    place = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (place < num_places)
    matrix = tl.full([ROWS, 1], 0, tl.int32)
    if experts is not None:
        matrix = tl.load(matrix_of + tl.load(experts + row, row < num_rows, 0))
    source = tl.load(order + matrix * num_places + place, inside & (matrix >= 0), -1)
    values = tl.load(x + row // pairs_per_row * num_inputs + source, source >= 0, 0.0)
    tl.store(out + row * num_places + place, values, inside)


def finish(
    sums: torch.Tensor,
    out: torch.Tensor,
    activation: Activation | None = None,
    *,
    gated: bool = False,
    clamp: Clamp | None = None,
    scale: float = 1.0,
    adds: bool = False,
) -> torch.Tensor:
    """Adds up [splits, rows, outputs], activates and scales that, and stores or adds it in `out`.

    A `gated` row holds the gates, then the values that they multiply.
    """
    num_rows, width = out.shape
    grid, rows, columns = elementwise_tiles(num_rows, width)
    _finish[grid](
        sums,
        out,
        sums.shape[0],
        num_rows,
        width,
        float(scale),
        LIMIT=clamp and float(clamp.limit),
        GAIN=clamp and float(clamp.gain),
        ACTIVATION=activation,
        GATED=gated,
        ADDS=adds,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["num_splits", "num_rows"])
def _finish(
    sums,
    out,
    num_splits,
    num_rows,
    width,
    scale,
    LIMIT: tl.constexpr,
    GAIN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (row < num_rows) & (column < width)
    values = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    up = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for split in range(num_splits):
        at = sums + (split * num_rows + row) * (2 if GATED else 1) * width + column
        values += tl.load(at, inside, 0.0).to(tl.float32)
        if GATED:
            up += tl.load(at + width, inside, 0.0).to(tl.float32)
    if LIMIT is not None:
        values = tl.minimum(values, LIMIT)
        values /= 1.0 + tl.exp(-GAIN * values)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1.0
    elif ACTIVATION is not None:
        values = activate(values, ACTIVATION)
    if GATED:
        values *= up
    values *= scale
    if ADDS:
        values += tl.load(out + row * width + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * width + column, values.to(out.dtype.element_ty), inside)
