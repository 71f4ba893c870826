"""A checkpoint's tensors, plain or quantised, as a reader hands them to a backend."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeGuard

from ebbtide.types.arrays import Bf16Array, ByteArray, Float32Array


class TensorSource(Protocol):
    """A tensor of a checkpoint, not yet read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> Bf16Array:
        """Returns [start:stop] of the first axis, contiguous. Threads may call this at once."""


@dataclass(frozen=True, slots=True)
class GroupFormat:
    """A weight is scale * (code - 2 ** (bits - 1)) + offset. A group of inputs shares those two."""

    bits: Literal[4, 5, 6, 8]
    group_size: Literal[16, 32]
    has_offsets: bool  # only with groups of 32


@dataclass(frozen=True, slots=True)
class GroupedRows:
    """Contiguous arrays."""

    codes: ByteArray  # [rows, inputs], each below 2 ** bits
    scales: Float32Array  # [rows, groups]
    offsets: Float32Array | None  # [rows, groups]


class GroupedSource(TensorSource, Protocol):
    """A quantised matrix. Its `read` gives the values that the codes stand for."""

    @property
    def group_format(self) -> GroupFormat: ...

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        """Returns rows [start:stop]. Threads may call this at once."""


def is_grouped(source: TensorSource) -> TypeGuard[GroupedSource]:
    """`isinstance` on a protocol would take a third of the time that sizing a model does."""
    return hasattr(source, "read_groups")
