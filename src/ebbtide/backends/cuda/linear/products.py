"""Products and lookups, whatever a matrix's format.

cuBLAS multiplies by floats. Quantised weights are widened in a kernel's registers while reading
them takes longer than the arithmetic, and beyond that once, into memory, for cuBLAS.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch

from ebbtide.backends.cuda.kernels.common import ceil_div
from ebbtide.backends.cuda.kernels.experts import Routing
from ebbtide.backends.cuda.kernels.lora import Adapted, add_adapters
from ebbtide.backends.cuda.kernels.products import (
    Segment,
    cut_product,
    finish,
    gather_inputs,
    multiply_segment,
)
from ebbtide.backends.cuda.kernels.weight_tiles import dequantize
from ebbtide.ops.weights import Linear
from ebbtide.types.sizes import round_up

# Widening into memory moves 4.5 bytes a weight. On an A100 or an H100 that takes as long as the
# kernel loses against cuBLAS over this many rows, if it runs at half of cuBLAS's speed.
MOST_FUSED_ROWS = 512
WIDENED_WEIGHTS = 64 << 20  # at a time: enough outputs for cuBLAS to fill a GPU


@dataclass(frozen=True, eq=False)
class Matrix:
    """A loaded `Linear`, or the same one of each of a layer's experts."""

    weight: Linear
    segments: tuple[Segment, ...]
    width: int  # its outputs before any gating, and with any padding
    dtype: torch.dtype

    @cached_property
    def is_floats(self) -> bool:
        return len(self.segments) == 1 and self.segments[0].stored.format.codes == "float"

    @property
    def rows(self) -> torch.Tensor:
        """[outputs, inputs]. Only `Embed`, `MatMul`, `MoE` and `LmHead` have other than floats."""
        assert self.is_floats
        return self.segments[0].stored.codes

    @cached_property
    def transposed(self) -> torch.Tensor:
        return self.rows.t()


def multiply(
    x: torch.Tensor,
    matrix: Matrix,
    *,
    out: torch.Tensor | None = None,
    residual: torch.Tensor | None = None,
    scale: float = 1.0,
    adapted: Adapted | None = None,
) -> torch.Tensor:
    """scale * activation(x * matrix + bias), stored in `out` or added to `residual` in place.

    `out` may be float32, and has the matrix's padding.
    """
    weight, num_rows = matrix.weight, x.shape[0]
    if residual is not None and matrix.is_floats:
        residual.addmm_(x, matrix.transposed, alpha=scale)  # the sum is part of cuBLAS's epilogue
        if (bias := matrix.segments[0].bias) is not None:
            residual.add_(bias, alpha=scale)
        if adapted is not None:
            add_adapters(x, residual, adapted, scale=scale)
        return residual
    out = residual if residual is not None else out
    if out is None:
        out = x.new_empty((num_rows, matrix.width // (2 if weight.gated else 1)))

    is_fused = not matrix.is_floats and (num_rows <= MOST_FUSED_ROWS or out.dtype != x.dtype)
    cut = cut_product(num_rows, matrix.width, x.shape[1]) if is_fused else None
    if cut and out.dtype != x.dtype:  # logits, which have tiles enough
        cut = cut._replace(num_splits=1)
    num_splits = cut.num_splits if cut else 1
    is_direct = residual is None and not weight.gated and num_splits == 1
    sums = out.unsqueeze(0) if is_direct else out.new_empty((num_splits, num_rows, matrix.width))
    for segment in matrix.segments:
        if cut:
            multiply_segment(x, segment, cut, sums)
        else:
            _multiply_floats(gather_inputs(x, segment), segment, sums[0])
    if adapted is not None:
        add_adapters(x, sums[0], adapted)
    if is_direct and weight.activation is None and scale == 1:
        return out
    adds = residual is not None
    return finish(sums, out, weight.activation, gated=weight.gated, scale=scale, adds=adds)


def multiply_experts(
    x: torch.Tensor, matrix: Matrix, routing: Routing, adapted: Adapted | None
) -> torch.Tensor:
    """Returns sums of [splits, pairs, outputs]. `x` has a row for each pair, or for each row."""
    num_pairs = routing.experts.numel()
    cut = cut_product(num_pairs, matrix.width, x.shape[1], routing.counts.shape[0])
    sums = x.new_empty((cut.num_splits, num_pairs, matrix.width))
    for segment in matrix.segments:
        multiply_segment(x, segment, cut, sums, routing)
    if adapted is not None:
        add_adapters(x, sums[0], adapted, experts=routing.experts)
    return sums


def look_up(
    table: Matrix, ids: torch.Tensor, scale: float = 1.0, adapted: Adapted | None = None
) -> torch.Tensor:
    """Ids outside a shard of the vocabulary get zeros."""
    weight, nearest = table.weight, ids
    if weight.vocab_shard is not None:
        own = weight.vocab_shard.tokens
        ids = ids - own.start
        nearest = ids.clamp(0, len(own) - 1)
    if table.is_floats:
        x = table.rows.index_select(0, nearest)
    else:
        x = dequantize(table.segments[0].stored, nearest, weight.num_inputs, table.dtype)
    if adapted is not None:
        add_adapters(nearest, x, adapted, num_tokens=weight.num_outputs)
    if weight.vocab_shard is not None:
        x.masked_fill_((nearest != ids).unsqueeze(1), 0)
    return x if scale == 1 else x.mul_(scale)


def _multiply_floats(x: torch.Tensor, segment: Segment, sums: torch.Tensor) -> None:
    for outputs in _slices(segment):
        stored, first = segment.stored, segment.first_output
        is_floats = stored.format.codes == "float"
        rows = stored.codes if is_floats else dequantize(stored, outputs, x.shape[1], x.dtype)
        target = sums[:, first + outputs.start : first + outputs.stop]
        bias = None if segment.bias is None else segment.bias[outputs.start : outputs.stop]
        if target.dtype != x.dtype:
            _multiply_into_float32(x, rows, target)
            if bias is not None:
                target.add_(bias)
        elif bias is None:
            torch.mm(x, rows.t(), out=target)
        else:
            torch.addmm(bias, x, rows.t(), out=target)
        del rows  # before the next are made


def _multiply_into_float32(x: torch.Tensor, rows: torch.Tensor, out: torch.Tensor) -> None:
    if x.is_cuda:
        torch.mm(x, rows.t(), out_dtype=torch.float32, out=out)
    else:  # torch has that only for a GPU
        torch.mm(x.float(), rows.float().t(), out=out)


def _slices(segment: Segment) -> Iterator[range]:
    step = total = segment.num_outputs
    if segment.stored.format.codes != "float":
        count = ceil_div(total * segment.stored.format.num_places, WIDENED_WEIGHTS)
        step = round_up(ceil_div(total, count), 128)
    return (range(start, min(start + step, total)) for start in range(0, total, step))
