"""Reads the header of one GGUF file, and checks every size in it against the file's own.

Arrays are only stepped over, and read when they are asked for: a vocabulary takes megabytes.
"""

import struct
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.damage import damaged, foreign, truncated
from ebbtide.weights.gguf.blocks import TYPES, UNSUPPORTED_TYPES
from ebbtide.weights.gguf.tensors import GgufTensor, QuantizedMatrix
from ebbtide.weights.stored import Source

MAGIC = b"GGUF"
# Each several times the most that a published file has.
MAX_HEADER_BYTES = 128 * 2**20
MAX_KEYS = 2**14
MAX_TENSORS = 2**16
MAX_STRINGS = 2**22  # in all arrays together
_MAX_DIMENSIONS = 4
_READ_AHEAD_BYTES = 2**20

_STRING, _ARRAY, _FLOAT32 = 8, 9, 6
# Value types by their number, as `struct` and NumPy both spell them.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True, repr=False)
class StoredArray:
    source: Source
    kind: int
    count: int
    offset: int
    size: int  # bytes

    def __repr__(self) -> str:
        return f"{self.count:,} {'strings' if self.holds_strings else 'numbers'}"

    @property
    def holds_strings(self) -> bool:
        return self.kind == _STRING

    def first(self, count: int) -> "StoredArray":
        return replace(self, count=min(count, self.count))

    def numbers(self) -> np.typing.NDArray[Any]:
        data = self.source.read(self.offset, self.size)
        return data.view(f"<{_NUMBERS[self.kind]}")[: self.count]

    def strings(self) -> list[str]:
        data = self.source.read(self.offset, self.size).tobytes()
        strings, end, length_at = [], 0, _LENGTH.unpack_from
        for _ in range(self.count):
            start = end + 8
            end = start + length_at(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "replace"))
        return strings


def read_header(source: Source) -> tuple[dict[str, Any], list[GgufTensor]]:
    """The metadata holds numbers, strings and `StoredArray`s."""
    parser = _HeaderParser(source)
    parser.check_format()
    num_tensors, num_keys = parser.count("tensors", MAX_TENSORS), parser.count("keys", MAX_KEYS)
    metadata: dict[str, Any] = {}
    for _ in range(num_keys):
        key = parser.string()
        if key in metadata:
            raise damaged(source.name, f"it has key {shown(key)} twice")
        metadata[key] = parser.value(key)
    tensors = [parser.tensor() for _ in range(num_tensors)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(source.name, f"its alignment is {shown(alignment)}, not a power of two")
    data_start = -(-parser.position // alignment) * alignment
    # Tensors follow one another, so one whose type or shape is wrong shows as a misfit.
    offset = needed = 0
    for tensor in sorted(tensors, key=lambda tensor: tensor.offset):
        if tensor.offset != offset:
            raise damaged(source.name, f"tensor {shown(tensor.name)} overlaps or leaves a gap")
        needed = data_start + offset + tensor.num_bytes
        offset += -(-tensor.num_bytes // alignment) * alignment
    if needed > source.size:
        raise truncated(source.name, source.size, needed)
    return metadata, [replace(tensor, offset=data_start + tensor.offset) for tensor in tensors]


class _HeaderParser:
    def __init__(self, source: Source) -> None:
        self.position = 0
        self._source = source
        self._data = bytearray()  # the start of the file
        self._strings_left = MAX_STRINGS

    def check_format(self) -> None:
        name = self._source.name
        self._have(min(self._source.size, 16))
        if not MAGIC.startswith(self._data[:4]):
            raise foreign(name, "GGUF", bytes(self._data[:16]))
        self._take(len(MAGIC))
        version = self._number("I")
        if version and not version & 0xFFFF:
            raise ModelLoadError(f"{name} is big-endian. Use a little-endian GGUF file.")
        if version not in (2, 3):
            raise ModelLoadError(f"{name} is GGUF version {version}; 2 and 3 are supported.")

    def count(self, what: str, limit: int) -> int:
        count: int = self._number("Q")
        if count > limit:
            problem = f"it claims {count:,} {what}, and the limit is {limit:,}"
            raise damaged(self._source.name, problem)
        return count

    def string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def value(self, key: str) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(key)
        number = self._number(self._number_code(key, kind))
        # The shortest decimal with these bits is what the config had: 0.6, not 0.60000002.
        return float(str(np.float32(number))) if kind == _FLOAT32 else number

    def tensor(self) -> GgufTensor:
        file, name = self._source.name, self.string()
        num_dimensions = self._number("I")
        if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
            raise damaged(file, f"tensor {shown(name)} has {num_dimensions:,} dimensions")
        shape = tuple(reversed([self._number("Q") for _ in range(num_dimensions)]))
        number = self._number("I")
        if number not in TYPES:
            raise ModelLoadError(
                f"{file} stores tensor {shown(name)} as "
                f"{UNSUPPORTED_TYPES.get(number, f'type {number}')}, which is not supported. "
                "Use a file such as Q4_K_M or Q8_0."
            )
        stored = TYPES[number]
        if 0 in shape or shape[-1] % stored.block_size:
            raise damaged(file, f"{stored.name} tensor {shown(name)} has shape {list(shape)}")
        if stored.unpack and len(shape) == 1:
            raise ModelLoadError(
                f"{file} stores {shown(name)} as {stored.name}, which is for matrices."
            )
        kind = QuantizedMatrix if stored.unpack else GgufTensor
        return kind(self._source, name, stored, shape, offset=self._number("Q"))

    def _array(self, key: str) -> StoredArray:
        kind = self._number("I")
        if kind == _STRING:
            count, start = self.count("more strings", self._strings_left), self.position
            self._strings_left -= count
            self._skip_strings(count)
        else:
            item_size = struct.calcsize(f"<{self._number_code(key, kind)}")
            count, start = self._number("Q"), self.position
            self.position += count * item_size
        self._have(self.position)
        return StoredArray(self._source, kind, count, start, self.position - start)

    def _skip_strings(self, count: int) -> None:
        """Start-up waits on this loop, which runs for every token and every merge."""
        data, position, length_at = self._data, self.position, _LENGTH.unpack_from
        last_length = -1  # the last position at which a length is known to have been read in
        for _ in range(count):
            if position > last_length:
                self._have(position + 8)
                last_length = len(data) - 8
            position += 8 + length_at(data, position)[0]
        self.position = position

    def _number_code(self, key: str, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._source.name, f"key {shown(key)} has values of type {kind}")
        return _NUMBERS[kind]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(f"<{code}")))[0]

    def _take(self, size: int) -> bytearray:
        start, self.position = self.position, self.position + size
        self._have(self.position)
        return self._data[start : self.position]

    def _have(self, end: int) -> None:
        source, held = self._source, len(self._data)
        if end <= held:
            return
        if end > MAX_HEADER_BYTES:
            problem = f"its header claims {end:,} bytes, and the limit is {MAX_HEADER_BYTES:,}"
            raise damaged(source.name, problem)
        if end > source.size:
            raise truncated(source.name, source.size, end)
        self._data += source.read(held, min(end + _READ_AHEAD_BYTES, source.size) - held).data
