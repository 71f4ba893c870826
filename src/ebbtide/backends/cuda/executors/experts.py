"""The op of a mixture of experts."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ebbtide.backends.cuda.kernels.experts import MAX_EXPERTS, route, sum_experts
from ebbtide.backends.cuda.kernels.products import finish
from ebbtide.backends.cuda.linear.products import multiply, multiply_experts
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Linear
from ebbtide.types.errors import ModelLoadError


def _moe(forward: Forward, op: MoE, *tensors: torch.Tensor) -> torch.Tensor:
    given: dict[Op | None, torch.Tensor] = dict(zip(op.inputs, tensors, strict=True))
    x, residual, weights = given[op.x], given.get(op.residual), forward.weights
    adapted = partial(weights.adapted, forward.extras, op)

    def product(rows: torch.Tensor, weight: Linear, **options: Any) -> torch.Tensor:
        return multiply(rows, weights.matrices[weight], adapted=adapted(weight), **options)

    scores = x.new_empty((x.shape[0], weights.matrices[op.router].width), dtype=torch.float32)
    product(given.get(op.router_input, x), op.router, out=scores, scale=op.score_scale)
    choice_bias, expert_scales = (
        None if each is None else weights.parameters[each]
        for each in (op.choice_bias, op.expert_scales)
    )
    routing = route(scores, op, choice_bias, expert_scales)
    shared = product(product(x, op.shared[0]), op.shared[1]) if op.shared else None
    inputs = product(x, op.latent[0]) if op.latent else x

    up, down = op.experts[0]
    sums = multiply_experts(inputs, weights.matrices[up], routing, adapted(up))
    inner = x.new_empty((sums.shape[1], up.num_outputs))
    finish(sums, inner, up.activation, gated=up.gated, clamp=op.clamp)
    del sums
    routed = multiply_experts(inner, weights.matrices[down], routing, adapted(down)), routing

    out = sum_experts(
        torch.empty_like(x) if residual is None else residual,
        None if op.latent else routed,
        shared=shared,
        gates=scores if op.has_shared_gate else None,
        gate_column=len(op.experts),
        scale=op.scale,
        adds=residual is not None,
    )
    if op.latent:
        product(sum_experts(inputs, routed), op.latent[1], residual=out, scale=op.scale)
    return out


def _widths(op: MoE) -> Mapping[object, int]:
    up, down = op.experts[0]
    pairs = op.top_k * ((3 if up.gated else 2) * up.num_outputs + down.num_outputs)
    return {
        "routing": 4 * (len(op.experts) + op.top_k),
        "pairs": pairs,
        "mixed": op.width + (op.latent[0].num_outputs if op.latent else 0),
        "shared expert": 3 * op.shared[0].num_outputs + op.width if op.shared else 0,
    }


def _check(op: MoE) -> None:
    if len(op.experts) > MAX_EXPERTS:
        raise ModelLoadError(
            f"the model has {len(op.experts):,} experts in a layer; "
            f"the CUDA kernels take at most {MAX_EXPERTS:,}."
        )


EXECUTORS: dict[type[Op], Executor] = {MoE: Executor(_moe, _widths, _check)}
