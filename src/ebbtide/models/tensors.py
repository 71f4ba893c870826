"""Takes a model's weights from a checkpoint, by the names that its format has for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from ebbtide.ops.weights import Linear, Role, ShardAxis
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.checkpoint import Checkpoint
from ebbtide.weights.gguf.checkpoint import GgufCheckpoint
from ebbtide.weights.views import rows_of


class Name(NamedTuple):
    """Of a tensor, without its layer's prefix and its `.weight` or `.bias`."""

    safetensors: str
    gguf: str | None = None  # None where GGUF has no such tensor
    transposed: bool = False  # safetensors has it as [inputs, outputs]


@dataclass(frozen=True)
class Tensors:
    """Those of a checkpoint whose names start with `prefix`."""

    checkpoint: Checkpoint
    prefix: str = ""

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.checkpoint, GgufCheckpoint)

    def full_name(self, name: Name, suffix: str = ".weight") -> str:
        stem = name.gguf if self.is_gguf and name.gguf else name.safetensors
        return self.prefix + stem + suffix

    def layer(self, layers: Name, index: int) -> Self:
        return replace(self, prefix=self.full_name(layers, f".{index}."))

    def has(self, name: Name) -> bool:
        return self.checkpoint.has(self.full_name(name))

    def weight(self, name: Name, *shape: int) -> TensorSource:
        if name.transposed and not self.is_gguf:
            return self.checkpoint.take_transposed(self.full_name(name), *shape)
        return self.checkpoint.take(self.full_name(name), *shape)

    def flattened(self, name: Name, *shape: int, suffix: str = ".weight") -> TensorSource:
        return self.checkpoint.take_flattened(self.full_name(name, suffix), *shape)

    def take(self, whole_name: Name, *shape: int) -> TensorSource:
        """For a name that has no `.weight`, or has its own ending."""
        return self.checkpoint.take(self.full_name(whole_name, ""), *shape)

    def distinct(self, names: Sequence[Name]) -> list[Name]:
        """One format may stack in one tensor what the other keeps apart."""
        return list({self.full_name(name): name for name in names}.values())

    def bias(self, name: Name, size: int) -> TensorSource:
        return self.checkpoint.take(self.full_name(name, ".bias"), size)

    def linear(
        self,
        names: Sequence[Name],
        outputs: Sequence[int],
        inputs: int,
        role: Role = "other",
        shard_axis: ShardAxis | None = None,
        has_bias: bool = False,
    ) -> Linear:
        """A part for each of `outputs`, from as many tensors or from one that stacks them."""
        names = self.distinct(names)
        stored_outputs = outputs if len(names) == len(outputs) else [sum(outputs)]
        parts, biases = [], []
        for name, width in zip(names, stored_outputs, strict=True):
            parts.append(self.weight(name, width, inputs))
            if has_bias:
                biases.append(self.bias(name, width))
        if len(parts) < len(outputs):
            parts = split_rows(parts[0], outputs)
            biases = split_rows(biases[0], outputs) if has_bias else []
        return Linear(tuple(parts), tuple(biases), role=role, shard_axis=shard_axis)


def split_rows(source: TensorSource, sizes: Sequence[int]) -> list[TensorSource]:
    return [rows_of(source, *ends) for ends in pairwise(accumulate(sizes, initial=0))]
