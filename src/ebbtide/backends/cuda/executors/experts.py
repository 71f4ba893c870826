"""The op of a mixture of experts."""

from collections.abc import Mapping

import torch

from ebbtide.backends.cuda.kernels.experts import MAX_EXPERTS, mix_experts
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Op
from ebbtide.types.errors import ModelLoadError


def _moe(
    forward: Forward, op: MoE, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor:
    weights, activation = forward.weights.experts[op], op.experts[0][0].activation
    assert activation is not None
    return mix_experts(x, weights, op.top_k, op.renormalize, activation, residual)


def _widths(op: MoE) -> Mapping[object, int]:
    pairs = op.top_k * (op.experts[0][0].num_outputs + op.width)
    return {"routing": 2 * (len(op.experts) + op.top_k), "pairs": pairs, "mixed": op.width}


def _check(op: MoE) -> None:
    if feature := _missing_feature(op):
        raise ModelLoadError(
            f"the CUDA backend cannot run the model's {feature}. Use --device cpu."
        )
    if len(op.experts) > MAX_EXPERTS:
        raise ModelLoadError(
            f"the model has {len(op.experts):,} experts in a layer; "
            f"the CUDA kernels take at most {MAX_EXPERTS}."
        )


def _missing_feature(op: MoE) -> str | None:
    match op:
        case MoE(shared=tuple()):
            return "shared experts"
        case MoE(scoring="sigmoid"):
            return "sigmoid routing"
        case MoE(latent=tuple()):
            return "latent experts"
        case MoE() if not op.experts[0][0].gated:
            return "experts without a gate"
        case MoE() if op.clamp:
            return "clamped experts"
        case MoE() if any(matrix.biases for matrix in op.experts[0]):
            return "experts with biases"
        case MoE(router_input=Op()):
            return "router with an input of its own"
        case MoE() if op.score_scale != 1:
            return "scaled scores"
        case MoE() if op.expert_scales:
            return "scale for each expert"
        case MoE() if op.routed_scale != 1:
            return "scaled routing"
    return None


EXECUTORS: dict[type[Op], Executor] = {MoE: Executor(_moe, _widths, _check)}
