"""Norms, and their places around a block of the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Self, TypeAlias

from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import MatMul, Op, OutputRows, PostNorm, PreNorm
from ebbtide.ops.weights import Norm
from ebbtide.weights.views import constant

# One that ends with a norm must have `BlockNorms.on_output`, and a scale of 1.
Block: TypeAlias = Callable[[Tensors, Op], MatMul | MoE | PostNorm]


@dataclass(frozen=True)
class NormSpec:
    name: Name
    epsilon: float
    kind: Literal[
        "rms", "rms_without_weights", "layer", "layer_without_bias", "layer_without_weights"
    ] = "rms"
    offset: float = 0.0  # added to the stored weights

    @classmethod
    def without_weights(cls, epsilon: float) -> Self:
        return cls(Name(""), epsilon, "rms_without_weights")

    def take(self, tensors: Tensors, size: int) -> Norm:
        if self.kind == "rms_without_weights":
            return Norm(constant(1, size), self.epsilon)
        if self.kind == "layer_without_weights":
            return Norm(constant(1, size), self.epsilon, bias=constant(0, size))
        weight = tensors.weight(self.name, size)
        if self.kind == "layer_without_bias":
            return Norm(weight, self.epsilon, bias=constant(0, size))
        bias = tensors.bias(self.name, size) if self.kind == "layer" else None
        return Norm(weight, self.epsilon, bias, self.offset)

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        return PreNorm(x, self.take(tensors, x.width))


@dataclass(frozen=True)
class BlockNorms:
    """A block f gives on_sum(x + on_output(f(on_input(x))))."""

    on_input: NormSpec | None = None
    on_output: NormSpec | None = None
    on_sum: NormSpec | None = None

    def around(self, block: Block, tensors: Tensors, x: Op, scale: float) -> Op:
        """`scale` multiplies the block's result."""
        output = block(tensors, x if self.on_input is None else self.on_input(tensors, x))
        if isinstance(output, PostNorm):
            assert self.on_output is not None
            assert scale == 1
        else:
            output = replace(output, scale=scale)
        if output.outputs_only and not x.outputs_only:
            x = OutputRows(x)
        if self.on_output is None:
            x = replace(output, residual=x)
        else:
            x = PostNorm(output, self.on_output.take(tensors, x.width), residual=x)
        return x if self.on_sum is None else PostNorm(x, self.on_sum.take(tensors, x.width))
