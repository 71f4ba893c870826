"""A checkpoint's tensors, plain or quantised, as a reader hands them to a backend."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, TypeAlias, TypeGuard

import numpy as np

from ebbtide.types.arrays import Bf16Array, ByteArray, Float32Array, Int32Array

BLOCK_INPUTS = 64  # that the kernels take at a time


class TensorSource(Protocol):
    """A tensor of a checkpoint, not yet read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, start: int, stop: int) -> Bf16Array:
        """Returns [start:stop] of the first axis, contiguous. Threads may call this at once."""


class NamedScheme(Protocol):
    """How safetensors store a quantised matrix. Its `repr` has all that gives the bytes meaning."""

    @property
    def name(self) -> str: ...


@dataclass(frozen=True, slots=True)
class InputOrder:
    """Of a matrix whose groups are not runs of neighbouring inputs, as in GPTQ's `desc_act`."""

    digest: bytes  # equal for equal orders
    read: Callable[[], Int32Array] = field(compare=False)  # the input at each place of a row


@dataclass(frozen=True, slots=True)
class GroupFormat:
    """A weight is scale * (code - middle) + offset. A group of inputs shares those two.

    With `levels`, it is scale * levels[code], and a byte holds two codes, the earlier in its low
    half. Unless the table is wide, such scales are not negative, and have at most 3 bits of
    fraction.

    With 2 or 3 bits, scales and offsets are small whole multiples of units that a span shares:
    0 to 15 with 2 bits, and -128 to 127 with 3.
    """

    bits: Literal[2, 3, 4, 5, 6, 8]
    group_size: Literal[16, 32]
    has_offsets: bool  # with 2 bits; optional with 4, 5 and 8
    levels: tuple[int, ...] = ()  # one for each 4-bit code
    pairs_neighbours: bool = False  # in a byte; otherwise its codes are half a group apart
    spans_blocks: bool = False  # the groups of each BLOCK_INPUTS have one scale and one offset
    order: InputOrder | None = None
    span_blocks: int = 0  # of BLOCK_INPUTS each; only with 2 or 3 bits

    @property
    def middle(self) -> int:
        return 0 if self.bits == 2 else 1 << self.bits - 1

    @property
    def table_is_wide(self) -> bool:
        return any(not -16 <= level < 16 for level in self.levels)

    @property
    def plain_scale_bits(self) -> int:
        """Of a group's scale and offset, where each group keeps its own."""
        has_byte_scales = self.levels and not self.table_is_wide
        return 8 if has_byte_scales else 16 * (1 + self.has_offsets)

    @property
    def without_spans(self) -> "GroupFormat":
        """The narrowest format that holds the same weights in groups that stand alone."""
        if not self.span_blocks:
            return self
        return GroupFormat(8 if self.has_offsets else 6, self.group_size, self.has_offsets)

    @property
    def codes_per_byte(self) -> int:
        return 2 if self.levels else 1


@dataclass(frozen=True, slots=True)
class GroupedRows:
    """Contiguous arrays."""

    codes: ByteArray  # [rows, inputs / codes_per_byte]
    scales: Float32Array  # [rows, groups]
    offsets: Float32Array | None  # [rows, groups]
    factors: Float32Array | None = None  # [rows, 1], which multiply the scales of `levels`
    # [rows, blocks, 1 or 2]: what the scales of a block's span count in, and then its offsets.
    units: Float32Array | None = None

    def without_spans(self, group_format: GroupFormat) -> "GroupedRows":
        """The same weights in `group_format.without_spans`."""
        if self.units is None:
            return self
        units = self.units.repeat(BLOCK_INPUTS // group_format.group_size, axis=1)
        codes = self.codes + np.uint8(group_format.without_spans.middle - group_format.middle)
        offsets = None if self.offsets is None else self.offsets * units[..., 1]
        return GroupedRows(codes, self.scales * units[..., 0], offsets)

    def values(self, group_format: GroupFormat) -> Float32Array:
        """[rows, inputs], with the inputs in the order of the codes."""
        if self.units is not None:
            return self.without_spans(group_format).values(group_format.without_spans)
        size = group_format.group_size
        if group_format.levels:
            run = 1 if group_format.pairs_neighbours else size // 2
            both = self.codes.reshape(-1, run)
            values = np.array(group_format.levels, np.float32)[np.hstack([both & 15, both >> 4])]
        else:
            centred = (self.codes - np.uint8(group_format.middle)).view(np.int8)
            values = centred.astype(np.float32)
        values = values.reshape(-1, size)
        scales = self.scales if self.factors is None else self.scales * self.factors
        values *= scales.reshape(-1, 1)
        if self.offsets is not None:
            values += self.offsets.reshape(-1, 1)
        return values.reshape(len(self.scales), self.scales.shape[1] * size)


class GroupedSource(TensorSource, Protocol):
    """A quantised matrix. Its `read` gives the values that the codes stand for."""

    @property
    def group_format(self) -> GroupFormat: ...

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        """Returns rows [start:stop]. Threads may call this at once."""


def is_grouped(source: TensorSource) -> TypeGuard[GroupedSource]:
    """`isinstance` on a protocol would take a third of the time that sizing a model does."""
    return hasattr(source, "read_groups")


ScaledCodes: TypeAlias = Literal["int4", "int8", "e4m3", "e5m2"]


@dataclass(frozen=True, slots=True)
class Grouping:
    """Of a matrix whose groups are not runs of neighbouring inputs."""

    digest: bytes  # equal for equal groupings
    is_even: bool  # every group but the last has `group_size` inputs
    read: Callable[[], Int32Array] = field(compare=False)  # the group of each input


@dataclass(frozen=True, slots=True)
class ScaledFormat:
    """As safetensors have it: a weight is scale * (code - zero point), in groups of any size.

    Integer codes are unsigned. Without zero points of its own, a matrix counts from their middle.
    """

    codes: ScaledCodes
    group_size: int  # at most the matrix's inputs
    has_zeros: bool = False
    grouping: Grouping | None = None


class ScaledRows(NamedTuple):
    codes: ByteArray  # [rows, inputs]
    scales: Float32Array  # [rows, groups]
    zeros: Float32Array | None  # [rows, groups]


class ScaledSource(TensorSource, Protocol):
    """A quantised matrix that gives its codes and scales as its file has them."""

    @property
    def scaled_format(self) -> ScaledFormat: ...

    def read_scaled(self, start: int, stop: int) -> ScaledRows:
        """Returns rows [start:stop]. Threads may call this at once."""


def is_scaled(source: TensorSource) -> TypeGuard[ScaledSource]:
    return getattr(source, "scaled_format", None) is not None
