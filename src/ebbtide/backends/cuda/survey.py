"""Reads a model's ops to learn its weights and sizes, and refuses what the kernels cannot run."""

from collections import defaultdict
from collections.abc import Mapping

import torch

from ebbtide.backends.cuda.kernels.attention import MAX_HEAD_SIZE
from ebbtide.backends.cuda.kernels.experts import MAX_EXPERTS
from ebbtide.backends.cuda.step.forward import launch_order
from ebbtide.backends.cuda.weights import WeightPlan
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import AllReduce, LmHead, MatMul, Op, PostNorm
from ebbtide.types.errors import ModelLoadError, SettingsError


class Survey:
    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        *body, head = model.ops
        assert isinstance(head, LmHead)
        if any(spec.dtype == "int8" for spec in model.kv_specs):
            raise SettingsError(
                "--kv-cache-dtype int8 or fp8 is not supported on a GPU, where the KV cache has "
                "16 bits. Leave it out, or use --device cpu."
            )
        self.launches = launch_order(model.ops)
        for op in model.ops:
            if feature := _missing_feature(op):
                raise ModelLoadError(
                    f"the CUDA backend cannot run the model's {feature}. Use --device cpu."
                )
        widths: dict[object, int] = defaultdict(int)
        for op in body:
            _check_limits(op)
            for use, width in _tensors_of(op).items():
                widths[use] = max(widths[use], width)
        # One tensor for each use, at its widest: torch's allocator keeps each size that it met.
        self.bytes_per_row = sum(widths.values()) * dtype.itemsize
        self.weights = WeightPlan(model.ops, dtype)
        self.head = head
        self.head_outputs = self.weights.padded_outputs(head.weight)
        self.layers = [op for op in body if isinstance(op, Attention)]
        # Where a norm stands between a block and the residual, training did not keep the block's
        # outputs small, and they pass float16's 65,504.
        self.fits_float16 = not any(isinstance(op, PostNorm) and op.residual for op in body)


def _missing_feature(op: Op) -> str | None:
    """Of an op whose type has an executor."""
    match op:
        case Attention(gate=str()):
            return "attention with an output gate"
        case Attention(kv_in_row="none"):
            return "layers that share a KV cache"
        case Attention(kv_in_row="keys"):
            return "attention whose keys are also its values"
        case Attention() if op.value_norm_epsilon is not None:
            return "attention with a norm on its values"
        case Attention() if op.sinks is not None:
            return "attention sinks"
        case Attention() if op.query_scale is not None:
            return "query scale by position"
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
        case MatMul() | MoE() | LmHead() if op.scale != 1:
            return f"multiplier on its {op.name} op"
    return "squared ReLU" if any(each.activation == "relu2" for each in op.products) else None


def _check_limits(op: Op) -> None:
    if isinstance(op, MoE) and len(op.experts) > MAX_EXPERTS:
        raise ModelLoadError(
            f"the model has {len(op.experts):,} experts in a layer; "
            f"the CUDA kernels take at most {MAX_EXPERTS}."
        )
    if isinstance(op, Attention) and op.cache.head_size > MAX_HEAD_SIZE:
        raise ModelLoadError(
            f"the model's heads have {op.cache.head_size:,} elements; "
            f"the CUDA kernels take at most {MAX_HEAD_SIZE}."
        )


def _tensors_of(op: Op) -> Mapping[object, int]:
    """The widths of what it allocates, by use. A float32 counts as two elements."""
    match op:
        case AllReduce() | MatMul(residual=Op()):
            return {}
        case MatMul() if op.weight.gated:
            return {"gate and up": 2 * op.width, "two layers' gated results": 2 * op.width}
        case MatMul():
            return {op.weight.role: op.width, "activation": op.width if op.weight.activation else 0}
        case MoE():
            pairs = op.top_k * (op.experts[0][0].num_outputs + op.width)
            return {"routing": 2 * (len(op.experts) + op.top_k), "pairs": pairs, "mixed": op.width}
        case Attention():
            return {
                op.rope: 2 * 3 * len(op.rope.frequencies) if op.rope else 0,
                "last layer's qkv": op.qkv.width,
                "queries, and two layers' results": 3 * op.width,
            }
    return {op.name: op.width}
