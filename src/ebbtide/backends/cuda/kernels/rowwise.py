"""Norms: kernels in which each row of the result needs one row of the input."""

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import activate, ceil_div, power_of_two
from ebbtide.ops.layer_inputs import GatedLayerInput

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


def gate_layer_input(
    op: GatedLayerInput,
    gate: torch.Tensor,
    projected: torch.Tensor,
    looked_up: torch.Tensor,
    own_rows: torch.Tensor,
    weight: torch.Tensor,
) -> torch.Tensor:
    """`own_rows` has the row of the two wide tensors for each of `gate`."""
    num_rows, width = gate.shape
    out = torch.empty_like(gate)
    columns = power_of_two(width)
    rows = max(_TILE_ELEMENTS // columns, 1)
    _gate_layer_input[(ceil_div(num_rows, rows),)](
        gate,
        projected,
        looked_up,
        own_rows,
        weight,
        out,
        num_rows,
        op.layer,
        op.norm.epsilon,
        op.table_scale,
        op.scale,
        ACTIVATION=op.activation,
        WIDTH=width,
        STRIDE=projected.shape[1],
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["num_rows", "layer"])
def _gate_layer_input(
    gate,
    projected,
    looked_up,
    own_rows,
    weight,
    out,
    num_rows,
    layer,
    epsilon,
    table_scale,
    scale,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_rows) & (columns < WIDTH)
    wide = tl.load(own_rows + rows, rows < num_rows, 0).to(tl.int64) * STRIDE
    wide += layer * WIDTH + columns
    x = tl.load(projected + wide, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + epsilon)
    x *= tl.load(weight + columns, columns < WIDTH, 0.0)
    x += table_scale * tl.load(looked_up + wide, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + rows * WIDTH + columns, inside, 0.0).to(tl.float32)
    x *= activate(gates, ACTIVATION) * scale
    tl.store(out + rows * WIDTH + columns, x.to(out.dtype.element_ty), inside)
