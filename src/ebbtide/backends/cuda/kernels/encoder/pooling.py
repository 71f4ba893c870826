"""Makes one float32 row of each sequence's rows."""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div
from ebbtide.ops.encoder import PoolKind

_ROWS, _COLUMNS = 32, 64


def pool(x: torch.Tensor, spans: torch.Tensor, kind: PoolKind) -> torch.Tensor:
    """`spans` is [sequences, 3]: the first row, and the positions from and up to which to pool."""
    num_sequences, width = spans.shape[0], x.shape[1]
    out = x.new_empty((num_sequences, width), dtype=torch.float32)
    _pool[(num_sequences, ceil_div(width, _COLUMNS))](
        x, spans, out, KIND=kind, WIDTH=width, ROWS=_ROWS, COLUMNS=_COLUMNS
    )
    return out


@triton.jit
def _pool(
    x,
    spans,
    out,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    record = spans + tl.program_id(0) * 3
    first_row, start, stop = tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2)
    if KIND == "cls":
        stop = start + 1
    elif KIND == "last":
        start = stop - 1
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    NOTHING: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    so_far = tl.full([ROWS, COLUMNS], NOTHING, tl.float32)
    for first in range(start, stop, ROWS):
        position = first + tl.arange(0, ROWS)[:, None]
        inside = (position < stop) & (column < WIDTH)[None, :]
        rows = tl.load(x + (first_row + position) * WIDTH + column[None, :], inside, 0.0)
        rows = tl.where(inside, rows.to(tl.float32), NOTHING)
        if KIND == "max":
            so_far = tl.maximum(so_far, rows, propagate_nan=tl.PropagateNan.ALL)
        elif KIND == "weighted_mean":
            so_far += rows * (position + 1)
        else:
            so_far += rows

    count = (stop - start).to(tl.float32)
    if KIND == "max":  # a NaN must show in the result, and a maximum would pass over it
        pooled = tl.max(so_far, 0) + tl.sum(tl.where(so_far == so_far, 0.0, so_far), 0)
    elif KIND == "weighted_mean":
        pooled = tl.sum(so_far, 0) / (count * (start + 1 + stop) / 2)
    elif KIND == "mean_sqrt_len":
        pooled = tl.sum(so_far, 0) / tl.sqrt(count)
    else:
        pooled = tl.sum(so_far, 0) / count
    tl.store(out + tl.program_id(0).to(tl.int64) * WIDTH + column, pooled, column < WIDTH)
