"""The ops that multiply by one matrix, or look up its rows."""

from collections.abc import Mapping

import torch

from ebbtide.backends.cuda.kernels.rowwise import apply_activation
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.backends.cuda.weights import Matrix
from ebbtide.ops.trace import AddPositions, Embed, MatMul, Op


def multiply(x: torch.Tensor, matrix: Matrix, out: torch.Tensor | None = None) -> torch.Tensor:
    if matrix.bias is None:
        return torch.mm(x, matrix.transposed, out=out)
    return torch.addmm(matrix.bias, x, matrix.transposed, out=out)


def _embed(forward: Forward, op: Embed) -> torch.Tensor:
    rows, tokens = forward.weights.matrices[op.table].rows, forward.inputs.tokens
    if op.table.vocab_shard is None:
        x = rows.index_select(0, tokens)
    else:
        own = op.table.vocab_shard.tokens
        nearest = tokens.clamp(own.start, own.stop - 1)
        x = rows.index_select(0, nearest - own.start)
        x.masked_fill_((nearest != tokens).unsqueeze(1), 0)
    return x if op.scale == 1 else x.mul_(op.scale)


def _add_positions(forward: Forward, op: AddPositions, x: torch.Tensor) -> torch.Tensor:
    table = forward.weights.matrices[op.table].rows
    return x.add_(table.index_select(0, forward.inputs.positions))


def _matmul(
    forward: Forward, op: MatMul, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    matrix = forward.weights.matrices[op.weight]
    if residual is not None:
        residual.addmm_(x, matrix.transposed)  # the sum is part of cuBLAS's epilogue
        return residual if matrix.bias is None else residual.add_(matrix.bias)
    product = multiply(x, matrix)
    if op.weight.activation is None:
        return product
    return apply_activation(product, op.weight.activation, gated=op.weight.gated)


def _matmul_widths(op: MatMul) -> Mapping[object, int]:
    if op.residual is not None:
        return {}
    if op.weight.gated:
        return {"gate and up": 2 * op.width, "two layers' gated results": 2 * op.width}
    return {op.weight.role: op.width, "activation": op.width if op.weight.activation else 0}


EXECUTORS: dict[type[Op], Executor] = {
    Embed: Executor(_embed),
    AddPositions: Executor(_add_positions),
    MatMul: Executor(_matmul, _matmul_widths),
}
