"""The hidden rows that go from a model to its MTP head, and from one of its guesses to the next.

The head's row at a position takes the model's row for the position before. For a chunk's first,
that was made in an earlier step, so it is kept at the end of the recurrent state's block: the row
at the state, and then one for each draft.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div
from ebbtide.backends.cuda.kernels.recurrent.layout import (
    Chunks,
    Pages,
    block_at,
    blocks_of,
    only_if,
    rows_of,
    stop_at,
    stops_of,
)

AFTER_GUESS = -2  # as a chunk's source: the row that the head's last pass made for the slot

_AFTER_GUESS = tl.constexpr(AFTER_GUESS)
_COLUMNS = 1024


class KeptRows(NamedTuple):
    pages: Pages
    base: torch.Tensor  # float32: block 0's rows
    stride: int  # floats
    guessed: torch.Tensor  # [slots + 1, width]; the last row takes what padding writes


def rows_before(
    hidden: torch.Tensor | None, slots: torch.Tensor, kept: KeptRows, chunks: Chunks
) -> torch.Tensor:
    """The head's input. It needs no `hidden` where every chunk has one row."""
    num_rows, width = slots.shape[0], kept.guessed.shape[1]
    out = kept.guessed.new_empty((num_rows, width))
    _rows_before[(num_rows, ceil_div(width, _COLUMNS))](
        hidden,
        kept.base,
        kept.guessed,
        slots,
        chunks.records,
        chunks.of_row,
        out,
        PAGES=kept.pages,
        STRIDE=kept.stride,
        WIDTH=width,
        COLUMNS=_COLUMNS,
    )
    return out


@triton.jit
def _rows_before(
    hidden,
    kept,
    guessed,
    slots,
    records,
    chunk_of_row,
    out,
    PAGES: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    listed = tl.load(chunk_of_row + row)
    inside = only_if(listed > 0, column < WIDTH)
    chunk = tl.maximum(listed - 1, 0)
    first_row, _, _ = rows_of(records, chunk)
    source, _, num_replayed = blocks_of(records, chunk)
    in_block = block_at(kept, source, PAGES) + num_replayed * STRIDE + column
    x = tl.load(in_block, only_if((row == first_row) & (source >= 0), inside), 0.0)
    if hidden is None:
        of_slot = guessed + tl.load(slots + row).to(tl.int64) * WIDTH + column
        x += tl.load(of_slot, only_if(source == _AFTER_GUESS, inside), 0.0).to(tl.float32)
    else:
        before = hidden + (row - 1) * WIDTH + column
        x += tl.load(before, only_if(row > first_row, inside), 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, x.to(out.dtype.element_ty), column < WIDTH)


def keep_rows(hidden: torch.Tensor, kept: KeptRows, chunks: Chunks) -> None:
    """Call it after `rows_before`, which reads what this writes over."""
    width = hidden.shape[1]
    _keep_rows[(ceil_div(width, _COLUMNS), chunks.num_programs)](
        hidden,
        kept.base,
        chunks.counts,
        chunks.records,
        chunks.stops,
        PAGES=kept.pages,
        STRIDE=kept.stride,
        WIDTH=width,
        COLUMNS=_COLUMNS,
        num_stages=1,
    )


@triton.jit
def _keep_rows(
    hidden,
    kept,
    counts,
    records,
    stops,
    PAGES: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    for chunk in range(tl.program_id(1), tl.load(counts), tl.num_programs(1)):
        first_stop, end_stop = stops_of(records, chunk)
        for index in range(first_stop, end_stop):
            stop, block = stop_at(stops, index)
            x = tl.load(hidden + (stop - 1).to(tl.int64) * WIDTH + column, inside, 0.0)
            tl.store(block_at(kept, block, PAGES) + column, x.to(tl.float32), inside)
        _first_row, end, drafts_end = rows_of(records, chunk)
        _source, target, _num_replayed = blocks_of(records, chunk)
        for draft in range(drafts_end - end):
            x = tl.load(hidden + (end + draft).to(tl.int64) * WIDTH + column, inside, 0.0)
            places = block_at(kept, target, PAGES) + (1 + draft) * STRIDE + column
            tl.store(places, x.to(tl.float32), inside)
