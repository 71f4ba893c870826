"""Norms: kernels in which each row of the result needs one row of the input."""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import ceil_div, power_of_two

# A program takes at least this many elements, so narrow rows go several at a time.
_TILE_ELEMENTS = 2048
_ELEMENTS_PER_WARP = 512  # two loads of 16 bytes for each thread


def normalize(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    epsilon: float,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """A layer norm if there is a bias, and otherwise an RMS norm. Adds `residual` to the result."""
    num_rows, width = x.shape
    out = torch.empty_like(x)
    columns = power_of_two(width)
    rows = max(_TILE_ELEMENTS // columns, 1)
    _normalize[(ceil_div(num_rows, rows),)](
        x,
        weight,
        bias,
        residual,
        out,
        num_rows,
        epsilon,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=min(rows * columns // _ELEMENTS_PER_WARP, 16),
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _normalize(
    x,
    weight,
    bias,
    residual,
    out,
    num_rows,
    epsilon,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    places = rows * WIDTH + columns
    inside = (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + places, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    values *= tl.load(weight + columns, columns < WIDTH, 0.0)
    if bias is not None:
        values += tl.load(bias + columns, columns < WIDTH, 0.0)
    if residual is not None:
        values += tl.load(residual + places, inside, 0.0).to(tl.float32)
    tl.store(out + places, values.to(out.dtype.element_ty), inside)
