"""The ops that treat each row alone and multiply by no matrix."""

import torch

from ebbtide.backends.cuda.kernels.rowwise import normalize
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.trace import AllReduce, Concat, Op, OutputRows, PostNorm, PreNorm, Scale


def _norm(
    forward: Forward, op: PreNorm | PostNorm, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    return normalize(x, *forward.weights.norms[op.norm], op.norm.epsilon, residual)


def _scale(forward: Forward, op: Scale, x: torch.Tensor) -> torch.Tensor:
    return x.mul_(forward.weights.parameters[op.factor])


def _all_reduce(
    forward: Forward, op: AllReduce, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    assert forward.tp_group is not None
    forward.tp_group.sum_tensor(x)
    return x if residual is None else residual.add_(x)


EXECUTORS: dict[type[Op], Executor] = {
    PreNorm: Executor(_norm),
    PostNorm: Executor(_norm),
    Scale: Executor(_scale, widths=lambda op: {}),
    Concat: Executor(lambda forward, op, *parts: torch.cat(parts, dim=1)),
    OutputRows: Executor(lambda forward, op, x: forward.output_rows(x)),
    AllReduce: Executor(_all_reduce, widths=lambda op: {}),
}
