"""Writes rows of float32 as the bytes or the base64 that a request asks for, a block at a time."""

import base64
import sys
from collections.abc import Iterable, Iterator

import numpy as np

from ebbtide.server.pooling.requests import EmbedDType, Endianness
from ebbtide.types.arrays import Float32Array

_ML_DTYPES = {"bfloat16": "bfloat16", "fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2"}


class BinaryFormat:
    def __init__(self, embed_dtype: EmbedDType, endianness: Endianness) -> None:
        self.embed_dtype = embed_dtype
        self.endianness = endianness
        if embed_dtype in _ML_DTYPES:
            import ml_dtypes  # few requests want it

            self._dtype = np.dtype(getattr(ml_dtypes, _ML_DTYPES[embed_dtype]))
        else:
            self._dtype = np.dtype(embed_dtype)
        self.value_bytes = self._dtype.itemsize

    def encode(self, block: Float32Array) -> bytes:
        with np.errstate(over="ignore"):  # a value past the type's range is no fault of ours
            words = block.astype(self._dtype, copy=False).view(f"u{self.value_bytes}")
        is_swapped = self.endianness not in ("native", sys.byteorder)
        return (words.byteswap() if is_swapped else words).tobytes()


def base64_string(parts: Iterable[bytes]) -> Iterator[bytes]:
    """The JSON string for the parts joined."""
    yield b'"'
    rest = b""
    for part in parts:
        data = rest + part
        whole = len(data) - len(data) % 3  # only the last group may be padded
        yield base64.b64encode(data[:whole])
        rest = data[whole:]
    yield base64.b64encode(rest) + b'"'
