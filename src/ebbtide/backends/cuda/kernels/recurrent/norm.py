"""The gated RMS norm that ends Gated DeltaNet and Mamba2."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ebbtide.backends.cuda.kernels.common import activate, ceil_div, power_of_two
from ebbtide.backends.cuda.kernels.recurrent.layout import Sizes

_TILE_ELEMENTS = 2048
_ELEMENTS_PER_WARP = 512


class GatedNorm(NamedTuple):
    weight: torch.Tensor
    epsilon: float
    skip: torch.Tensor | None  # Mamba2's
    # Where ranks share a group: takes each row's mean square here, and gives that over them all.
    across_ranks: Callable[[torch.Tensor], torch.Tensor] | None = None


def gated_norm(
    answers: torch.Tensor,
    projected: torch.Tensor,
    mixed: torch.Tensor,
    sizes: Sizes,
    norm: GatedNorm,
) -> torch.Tensor:
    size = sizes.value_size * (1 if sizes.is_delta else sizes.heads_per_key)
    num_groups = answers.numel() // size
    columns = power_of_two(size)
    groups = max(_TILE_ELEMENTS // columns, 1)

    def launch(squares: torch.Tensor | None, out: torch.Tensor | None) -> None:
        _gated_norm[(ceil_div(num_groups, groups),)](
            answers,
            projected,
            mixed,
            norm.weight,
            norm.skip,
            squares,
            out,
            num_groups,
            norm.epsilon,
            SIZES=sizes,
            SIZE=size,
            GROUPS=groups,
            COLUMNS=columns,
            num_warps=min(groups * columns // _ELEMENTS_PER_WARP, 16),
        )

    squares = None
    if norm.across_ranks is not None:
        squares = answers.new_empty((num_groups,))
        launch(squares, None)
        squares = norm.across_ranks(squares)
    out = mixed.new_empty(answers.shape)
    launch(squares, out)
    return out


@triton.jit(do_not_specialize=["num_groups"])
def _gated_norm(
    answers,
    projected,
    mixed,
    weight,
    skip,
    squares,
    out,
    num_groups,
    epsilon,
    SIZES: tl.constexpr,
    SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """A group is what is normed together. Without `out` this only writes their `squares`."""
    group = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)[:, None]
    element = tl.arange(0, COLUMNS)[None, :]
    inside = (group < num_groups) & (element < SIZE)
    row = (group // (SIZES.width // SIZE)).to(tl.int64)
    column = group % (SIZES.width // SIZE) * SIZE + element
    x = tl.load(answers + row * SIZES.width + column, inside, 0.0)
    gates = tl.load(projected + row * SIZES.input_width + SIZES.gates_at + column, inside, 0.0)
    gates = activate(gates.to(tl.float32), "silu")
    if SIZES.is_mamba:
        values = tl.load(mixed + row * SIZES.channels + column, inside, 0.0).to(tl.float32)
        x = (x + tl.load(skip + column // SIZES.value_size, inside, 0.0) * values) * gates
    square = tl.sum(x * x, 1)[:, None] / SIZE
    if out is None:
        tl.store(squares + group, square, group < num_groups)
    else:
        if squares is not None:
            square = tl.load(squares + group, group < num_groups, 0.0)
        x *= tl.rsqrt(square + epsilon)
        if SIZES.is_mamba:
            x *= tl.load(weight + column, inside, 0.0)
        else:
            x *= tl.load(weight + element, element < SIZE, 0.0) * gates
        tl.store(out + row * SIZES.width + column, x.to(out.dtype.element_ty), inside)
