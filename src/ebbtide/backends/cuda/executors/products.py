"""The ops that multiply by one matrix, or look up its rows."""

from collections.abc import Mapping

import torch

from ebbtide.backends.cuda.linear.products import look_up, multiply
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.trace import AddPositions, Embed, MatMul, Op


def _embed(forward: Forward, op: Embed) -> torch.Tensor:
    table, adapted = forward.weights.matrices[op.table], forward.weights.adapted
    return look_up(table, forward.inputs.tokens, op.scale, adapted(forward.extras, op, op.table))


def _add_positions(forward: Forward, op: AddPositions, x: torch.Tensor) -> torch.Tensor:
    return x.add_(look_up(forward.weights.matrices[op.table], forward.inputs.positions))


def _matmul(
    forward: Forward, op: MatMul, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    matrix = forward.weights.matrices[op.weight]
    adapted = forward.weights.adapted(forward.extras, op, op.weight)
    return multiply(x, matrix, residual=residual, scale=op.scale, adapted=adapted)


def _matmul_widths(op: MatMul) -> Mapping[object, int]:
    if op.residual is not None:
        return {}
    if op.weight.gated:
        return {"gate and up": 2 * op.width, "two layers' gated results": 2 * op.width}
    return {op.weight.role: op.width}


EXECUTORS: dict[type[Op], Executor] = {
    Embed: Executor(_embed),
    AddPositions: Executor(_add_positions),
    MatMul: Executor(_matmul, _matmul_widths),
}
