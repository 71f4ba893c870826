"""Norms and activations: kernels in which each row of the result needs one row of the input."""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import activate, ceil_div, power_of_two
from ebbtide.ops.weights import Activation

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


def apply_activation(x: torch.Tensor, activation: Activation, *, gated: bool) -> torch.Tensor:
    """A `gated` row holds the gates, then the values that they multiply."""
    num_rows = x.shape[0]
    width = x.shape[1] // 2 if gated else x.shape[1]
    out = x.new_empty((num_rows, width))
    columns = min(power_of_two(width), _TILE_ELEMENTS)
    rows = _TILE_ELEMENTS // columns
    _apply_activation[(ceil_div(num_rows, rows), ceil_div(width, columns))](
        x,
        out,
        num_rows,
        ACTIVATION=activation,
        GATED=gated,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def _apply_activation(
    x,
    out,
    num_rows,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    sources = x + rows * (2 * WIDTH if GATED else WIDTH) + columns
    values = activate(tl.load(sources, inside, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        values *= tl.load(sources + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + rows * WIDTH + columns, values.to(out.dtype.element_ty), inside)
