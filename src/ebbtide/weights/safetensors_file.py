"""Reads safetensors files: the header once, then ranges of rows on demand.

The safetensors library maps whole files, which would keep a second copy of the weights resident
beside the packed one. Here a read holds only the rows that it returns.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from ebbtide.types.arrays import Bf16Array, ByteArray, Float32Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.content import Stamp, changed_error, is_known_to_match, settled_stamp
from ebbtide.weights.damage import DOWNLOAD_AGAIN, damaged, truncated
from ebbtide.weights.json_files import (
    MAX_JSON_BYTES,
    refuse_lfs_pointer,
    regular_file_size,
    unreadable,
)

# The types that can be run, by the format's names for them.
FLOAT_TYPES: dict[str, np.dtype[np.generic]] = {
    "BF16": np.dtype("<u2"),
    "F16": np.dtype("<f2"),
    "F32": np.dtype("<f4"),
}
_LENGTH_BYTES = 8
# Skipping less of each row costs more in calls than it saves in copying.
_LEAST_SKIPPED_BYTES = 2048

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Size, _Size]


@dataclass(frozen=True)
class StoredFile:
    """Opened for each read, so that a model that waits for hours to be reloaded holds nothing."""

    path: Path
    stamp: Stamp  # a read fails if the file no longer holds what it did then

    @classmethod
    def at(cls, path: Path) -> Self:
        regular_file_size(path)
        return cls(path, settled_stamp(path))

    @property
    def size(self) -> int:
        return self.stamp.size

    def read(self, offset: int, size: int) -> ByteArray:
        return self.read_runs([offset], size).reshape(size)

    def read_runs(self, offsets: Sequence[int], size: int) -> ByteArray:
        """Returns [offsets, size]."""
        data = np.empty((len(offsets), size), np.uint8)
        try:
            with open(self.path, "rb", buffering=0) as file:
                runs = zip(data, offsets, strict=True)
                is_whole = all(_fill(run.data, file.fileno(), offset) for run, offset in runs)
                # After the read, so that a write in the middle of it is noticed too.
                status = os.fstat(file.fileno())
        except OSError as error:
            raise unreadable(self.path, error) from None
        if not is_whole or not is_known_to_match(self.stamp, Stamp.of(status)):
            raise changed_error(self.path)
        return data


def _fill(run: memoryview, file: int, offset: int) -> bool:
    """False if the file ends first."""
    done = 0
    while done < len(run):
        count = os.preadv(file, [run[done:]], offset + done)
        if count == 0:
            return False
        done += count
    return True


@dataclass(frozen=True)
class StoredTensor:
    """An `ops.TensorSource`, if its `dtype` is one of FLOAT_TYPES."""

    file: StoredFile
    dtype: str
    shape: tuple[int, ...]
    offset: int  # bytes from the start of the file

    def read(self, start: int, stop: int) -> Bf16Array:
        return self._as_bf16(self._read_stored(start, stop))

    def read_floats(self, start: int, stop: int) -> Float32Array:
        stored = self._read_stored(start, stop)
        if self.dtype == "BF16":
            return (stored.astype(np.uint32) << np.uint32(16)).view(np.float32)
        return stored.astype(np.float32)

    def _read_stored(self, start: int, stop: int) -> np.typing.NDArray[Any]:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        num_rows = max(stop - start, 0)
        stored_type = FLOAT_TYPES[self.dtype]
        row_bytes = math.prod(self.shape[1:]) * stored_type.itemsize
        data = self.file.read(self.offset + start * row_bytes, num_rows * row_bytes)
        return data.view(stored_type).reshape(num_rows, *self.shape[1:])

    def read_columns(self, start: int, stop: int, columns: slice) -> Bf16Array:
        """`read` for a matrix, with only these columns."""
        item_bytes, width = FLOAT_TYPES[self.dtype].itemsize, columns.stop - columns.start
        row_bytes = self.shape[1] * item_bytes
        if row_bytes - width * item_bytes < _LEAST_SKIPPED_BYTES:
            return self.read(start, stop)[:, columns]
        first = self.offset + columns.start * item_bytes
        offsets = range(first, first + self.shape[0] * row_bytes, row_bytes)[start:stop]
        return self._as_bf16(self.file.read_runs(offsets, width * item_bytes))

    def _as_bf16(self, data: ByteArray) -> Bf16Array:
        if self.dtype != "BF16":
            import ml_dtypes  # only here: most checkpoints are spared its import

            data = data.view(FLOAT_TYPES[self.dtype]).astype(ml_dtypes.bfloat16)
        return data.view(np.uint16)


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Checks the whole header against the file's size, and reads nothing else."""
    file = StoredFile.at(path)
    header = _read_header(file)
    entries = _parse_header(path, header)
    data_start = _LENGTH_BYTES + len(header)

    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        if first != end or last < first:
            raise damaged(path, f"tensor {shown(name)} overlaps another or leaves a gap")
        stored_type = FLOAT_TYPES.get(entry.dtype)
        if (
            stored_type is not None
            and last - first != math.prod(entry.shape) * stored_type.itemsize
        ):
            raise damaged(
                path,
                f"tensor {shown(name)} has {last - first:,} bytes, which is not the size of "
                f"{list(entry.shape)} in {entry.dtype}",
            )
        end = last
    if file.size < data_start + end:
        raise truncated(file.path, file.size, data_start + end)
    if file.size > data_start + end:
        raise damaged(path, f"{file.size - data_start - end:,} bytes follow its last tensor")
    return {
        name: StoredTensor(file, entry.dtype, entry.shape, data_start + entry.data_offsets[0])
        for name, entry in entries.items()
    }


def _read_header(file: StoredFile) -> bytes:
    first_bytes = file.read(0, min(file.size, 64)).tobytes()
    refuse_lfs_pointer(file.path, first_bytes)
    if file.size <= _LENGTH_BYTES:
        raise truncated(file.path, file.size, _LENGTH_BYTES + 2)
    if first_bytes[_LENGTH_BYTES] != ord("{"):
        raise ModelLoadError(
            f"{file.path} is not a safetensors file: it starts with {first_bytes[:16]!r}. "
            + DOWNLOAD_AGAIN
        )
    length = int.from_bytes(first_bytes[:_LENGTH_BYTES], "little")
    if length > MAX_JSON_BYTES:
        raise damaged(
            file.path, f"its header claims {length:,} bytes, and the limit is {MAX_JSON_BYTES:,}"
        )
    if _LENGTH_BYTES + length > file.size:
        raise truncated(file.path, file.size, _LENGTH_BYTES + length)
    return file.read(_LENGTH_BYTES, length).tobytes()


def _parse_header(path: Path, header: bytes) -> dict[str, _Entry]:
    try:
        unparsed = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise damaged(path, f"its header cannot be read ({error})") from None
    unparsed.pop("__metadata__", None)
    entries = {}
    for name, text in unparsed.items():
        try:
            entries[name] = msgspec.json.decode(text, type=_Entry)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise damaged(path, f"the entry of tensor {shown(name)} is wrong ({error})") from None
    return entries
