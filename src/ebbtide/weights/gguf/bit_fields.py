"""Takes the fields of quantised blocks apart.

NumPy is slow on short inner loops. So each field is first gathered from all the blocks into one
flat array, and runs of codes are moved as single opaque items.
"""

from typing import TypeAlias

import numpy as np

from ebbtide.types.arrays import ByteArray, Float32Array

Blocks: TypeAlias = np.typing.NDArray[np.void]
# Flat codes, scales and offsets, with the meaning that `GroupFormat` gives them.
Groups: TypeAlias = tuple[ByteArray, Float32Array, Float32Array | None]
# With 2 or 3 bits: those, and the units of each block of the file, as [blocks, 1 or 2].
Spans: TypeAlias = tuple[ByteArray, Float32Array, Float32Array | None, Float32Array]


def bytes_of(blocks: Blocks, field: str) -> ByteArray:
    return blocks[field].copy().view(np.uint8)


def floats_of(blocks: Blocks, field: str) -> Float32Array:
    return blocks[field].astype(np.float32)


def spread(packed: ByteArray, bits: int, run: int, shift: int = 0) -> ByteArray:
    """Each `run` bytes hold several runs of codes, the first in their lowest `bits` bits.

    The codes come back a byte each, moved up by `shift` bits.
    """
    words = packed.view(f"u{min(run, 8)}")
    mask = int.from_bytes(bytes([2**bits - 1]) * words.itemsize)
    runs = np.empty((len(packed) // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        codes = words >> index * bits
        codes &= mask
        if shift:
            codes <<= shift
        runs[:, index] = codes.view(runs.dtype)
    return runs.reshape(-1).view(np.uint8)
