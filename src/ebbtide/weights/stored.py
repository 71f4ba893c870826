"""Reads parts of a model's file, and tensors from it, whatever its format.

The formats' own libraries map whole files, which would keep a second copy of the weights resident
beside the packed one. Here a read holds only the rows that it returns.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from ebbtide.types.arrays import Bf16Array, ByteArray, ExactArray, Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import GroupFormat
from ebbtide.weights.content import Stamp, is_known_to_match, settled_stamp
from ebbtide.weights.damage import changed, damaged, reading

# Its bits, by type. The NaNs of each sign follow its infinity.
_INFINITY = {np.uint16: 0x7F80, np.float16: 0x7C00, np.float32: 0x7F800000}


class Source(Protocol):
    """A file on disk or on the hub."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> ByteArray: ...


@dataclass(frozen=True)
class StoredFile:
    """Opened for each read, so that a model that waits for hours to be reloaded holds nothing."""

    name: str
    size: int
    path: Path
    stamp: Stamp  # a read fails if the file no longer holds what it did then

    @classmethod
    def at(cls, path: Path) -> Self:
        stamp = settled_stamp(path)
        file = cls(str(path), stamp.size, path, stamp)
        if file.start(64).startswith(b"version https://git-lfs"):
            raise ModelLoadError(
                f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder."
            )
        return file

    def start(self, most_bytes: int) -> bytes:
        return self.read(0, min(self.size, most_bytes)).tobytes()

    def read(self, offset: int, size: int) -> ByteArray:
        return self.read_runs([offset], size).reshape(size)

    def read_runs(self, offsets: Sequence[int], size: int) -> ByteArray:
        """Returns [offsets, size]."""
        with reading(self.path), open(self.path, "rb", buffering=0) as file:
            data = read_runs(file.fileno(), offsets, size)
            # After the read, so that a write in the middle of it is noticed too.
            if data is None or not is_known_to_match(self.stamp, Stamp.of(os.fstat(file.fileno()))):
                raise changed(self.path)
        return data


def read_runs(descriptor: int, offsets: Sequence[int], size: int) -> ByteArray | None:
    """Returns [offsets, size], or None if the file ends before one of them does."""
    data = np.empty((len(offsets), size), np.uint8)
    for run, offset in zip(data, offsets, strict=True):
        unread = run.data
        while unread and (count := os.preadv(descriptor, [unread], offset)):
            unread, offset = unread[count:], offset + count
        if unread:
            return None
    return data


@dataclass(frozen=True)
class TensorType:
    name: str
    block: np.dtype[Any]  # for a float type, one value
    block_size: int = 1  # weights
    group_format: GroupFormat | None = None
    unpack: Callable[[Any], Any] | None = None  # turns blocks into flat codes and their scales

    def num_bytes(self, num_weights: int) -> int:
        return num_weights // self.block_size * self.block.itemsize


# By the names that both formats have for them.
FLOAT_TYPES = {
    name: TensorType(name, np.dtype(code))
    for name, code in (("BF16", "<u2"), ("F16", "<f2"), ("F32", "<f4"))
}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A `TensorSource`, if its type is one of FLOAT_TYPES."""

    source: Source
    name: str
    type: TensorType
    shape: tuple[int, ...]  # the contiguous axis last
    offset: int  # bytes from the start of the file

    @property
    def num_bytes(self) -> int:
        return self.type.num_bytes(math.prod(self.shape))

    def read(self, start: int, stop: int) -> Bf16Array:
        return self._checked(self._values(start, stop), exact=False)

    def read_exact(self, start: int, stop: int) -> ExactArray:
        return self._checked(self._values(start, stop), exact=True)

    def read_floats(self, start: int, stop: int) -> Float32Array:
        """As the file has them, finite or not."""
        return as_floats(self._stored(start, stop))

    def read_bytes(self, start: int, stop: int) -> ByteArray:
        """Returns [rows, bytes of a row]."""
        rows, row_bytes = range(self.shape[0])[start:stop], self.num_bytes // self.shape[0]
        data = self.source.read(self.offset + rows.start * row_bytes, len(rows) * row_bytes)
        return data.reshape(-1, row_bytes)

    def _values(self, start: int, stop: int) -> ExactArray:
        return self._stored(start, stop)

    def _stored(self, start: int, stop: int) -> ExactArray:
        return self.read_bytes(start, stop).view(self.type.block).reshape(-1, *self.shape[1:])

    def _checked(self, values: ExactArray, exact: bool) -> ExactArray:
        if not exact and values.dtype != np.uint16:
            import ml_dtypes  # only here: most checkpoints are spared its import

            values = values.astype(ml_dtypes.bfloat16).view(np.uint16)
        return check_finite(values, self.source.name, self.name)


T = TypeVar("T", bound=StoredTensor)


def by_name(tensors: Iterable[T]) -> dict[str, T]:
    """Those of all the files of a model."""
    found: dict[str, T] = {}
    for tensor in tensors:
        if (first := found.setdefault(tensor.name, tensor)) is not tensor:
            if first.source is tensor.source:
                raise damaged(first.source.name, f"tensor {shown(tensor.name)} is there twice")
            raise ModelLoadError(
                f"tensor {shown(tensor.name)} is there twice: in {first.source.name} and in "
                f"{tensor.source.name}. Remove the file that does not belong."
            )
    return found


def as_floats(values: ExactArray) -> Float32Array:
    if values.dtype == np.uint16:
        return np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(np.float32, copy=False)


def check_finite(weights: ExactArray, file: str, tensor: str) -> ExactArray:
    """Returns `weights`. One that is not finite can make every logit NaN, and every token 0."""
    infinity, size = _INFINITY[weights.dtype.type], weights.itemsize
    highest_positive = int(weights.view(f"i{size}").max(initial=0))
    highest_negative = int(weights.view(f"u{size}").max(initial=0)) - (1 << 8 * size - 1)
    if max(highest_positive, highest_negative) >= infinity:
        raise ModelLoadError(
            f"{file} has NaN or infinity in tensor {shown(tensor)}. Download it again, or export "
            "the model again if it is your own."
        )
    return weights
