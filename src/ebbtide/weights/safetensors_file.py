"""Reads the header of a safetensors file, and checks every size in it against the file's own."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from ebbtide.types.arrays import ExactArray
from ebbtide.types.checks import shown
from ebbtide.weights.damage import damaged, foreign, truncated
from ebbtide.weights.json_files import MAX_JSON_BYTES
from ebbtide.weights.stored import FLOAT_TYPES, StoredFile, StoredTensor, TensorType

_LENGTH_BYTES = 8
# Skipping less of each row costs more in calls than it saves in copying.
_LEAST_SKIPPED_BYTES = 2048
_SIZED_TYPES = FLOAT_TYPES | {
    name: TensorType(name, np.dtype(code))
    for name, code in (
        *(("I8", "i1"), ("I32", "<i4")),
        *((name, "u1") for name in ("U8", "F8_E4M3", "F8_E5M2", "F8_E8M0")),
    )
}

_Size = Annotated[int, msgspec.Meta(ge=0, le=2**62)]


class _TensorInfo(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Size, _Size]


class SafetensorsTensor(StoredTensor):
    source: StoredFile

    def read_columns(self, start: int, stop: int, columns: slice, exact: bool) -> ExactArray:
        """`read` or `read_exact` for a matrix, with only these columns."""
        row_bytes, first, end = map(
            self.type.num_bytes, (self.shape[1], columns.start, columns.stop)
        )
        if row_bytes - (end - first) < _LEAST_SKIPPED_BYTES:
            return self._checked(self._values(start, stop), exact)[:, columns]
        offsets = range(self.offset + first, self.offset + self.num_bytes, row_bytes)[start:stop]
        return self._checked(
            self.source.read_runs(offsets, end - first).view(self.type.block), exact
        )


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    """Reads no tensor. One of any type is listed, since a model may pass over it."""
    file = StoredFile.at(path)
    header = _read_header(file)
    entries = _parse_header(file.name, header)
    data_start = end = _LENGTH_BYTES + len(header)
    tensors: dict[str, StoredTensor] = {}
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        first, last = entry.data_offsets
        if data_start + first != end or last < first:
            raise damaged(file.name, f"tensor {shown(name)} overlaps another or leaves a gap")
        stored = _SIZED_TYPES.get(entry.dtype) or TensorType(entry.dtype, np.dtype("V"))
        if entry.dtype in _SIZED_TYPES and last - first != stored.num_bytes(math.prod(entry.shape)):
            raise damaged(
                file.name,
                f"tensor {shown(name)} has {last - first:,} bytes, which is not the size of "
                f"{list(entry.shape)} in {entry.dtype}",
            )
        tensors[name] = SafetensorsTensor(file, name, stored, entry.shape, end)
        end = data_start + last
    if file.size < end:
        raise truncated(file.name, file.size, end)
    if file.size > end:
        raise damaged(file.name, f"{file.size - end:,} bytes follow its last tensor")
    return tensors


def _read_header(file: StoredFile) -> bytes:
    start = file.start(16)
    if file.size <= _LENGTH_BYTES:
        raise truncated(file.name, file.size, _LENGTH_BYTES + 2)
    if start[_LENGTH_BYTES] != ord("{"):
        raise foreign(file.name, "safetensors", start)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > MAX_JSON_BYTES:
        problem = f"its header claims {length:,} bytes, and the limit is {MAX_JSON_BYTES:,}"
        raise damaged(file.name, problem)
    if _LENGTH_BYTES + length > file.size:
        raise truncated(file.name, file.size, _LENGTH_BYTES + length)
    return file.read(_LENGTH_BYTES, length).tobytes()


def _parse_header(file: str, header: bytes) -> dict[str, _TensorInfo]:
    entries, name = {}, None
    try:
        for name, text in msgspec.json.decode(header, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                entries[name] = msgspec.json.decode(text, type=_TensorInfo)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        part = "its header" if name is None else f"the entry of tensor {shown(name)}"
        raise damaged(file, f"{part} cannot be read ({error})") from None
    return entries
