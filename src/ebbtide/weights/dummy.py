"""Random weights for `--load-format dummy`, made at the speed of a memory copy.

Each row is a window into one short run of random numbers. Where the window starts depends only on
the seed, the tensor's name and the row's number, so every way of slicing reads the same values.
"""

import hashlib
import math
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ebbtide.types.arrays import Bf16Array, ByteArray
from ebbtide.types.quantized import TensorSource
from ebbtide.weights import mxfp4
from ebbtide.weights.checkpoint import Checkpoint, unstacked
from ebbtide.weights.views import InMemory, constant

# A prime above the usual vocabularies, so that no two rows of a tensor are the same window.
_NUM_WINDOWS = 262_147
_Value = TypeVar("_Value", bound=np.generic)


class DummyCheckpoint(Checkpoint):
    """Norms are 1, and a product keeps its input's variance, so activations stay near 1."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._windows_by_width: dict[int, Bf16Array] = {}
        self._code_windows_by_width: dict[int, ByteArray] = {}

    def take(self, name: str, *shape: int) -> TensorSource:
        key, shape = self._hash(name), unstacked(shape)
        if len(shape) == 2:
            return _RandomMatrix(shape, self._windows(shape[1]), key)
        if name.endswith("bias"):
            return InMemory(shape, _random_bf16(key, shape[0], deviation=0.02))
        return constant(1, *shape)

    def take_mxfp4(self, name: str, *shape: int) -> TensorSource:
        num_rows, width = shape = unstacked(shape)
        if width not in self._code_windows_by_width:
            random = np.random.default_rng(self._hash(width))
            run = random.integers(256, size=_NUM_WINDOWS + width, dtype=np.uint8)
            self._code_windows_by_width[width] = sliding_window_view(run, width // 2)
        codes = _RandomMatrix(shape, self._code_windows_by_width[width], self._hash(name))
        exponent = mxfp4.UNIT_EXPONENT - round(math.log2(np.std(mxfp4.LEVELS) * width**0.5))

        def exponents(start: int, stop: int) -> ByteArray:
            count = len(range(num_rows)[start:stop])
            return np.full((count, width // mxfp4.GROUP_SIZE), exponent, np.uint8)

        return mxfp4.Mxfp4Matrix(shape, codes.read, exponents)

    def _windows(self, width: int) -> Bf16Array:
        if width not in self._windows_by_width:
            run = _random_bf16(self._hash(width), _NUM_WINDOWS + width, deviation=width**-0.5)
            self._windows_by_width[width] = sliding_window_view(run, width)
        return self._windows_by_width[width]

    def _hash(self, label: str | int) -> int:
        return int.from_bytes(hashlib.sha256(f"{self._seed}/{label}".encode()).digest()[:8])


@dataclass(frozen=True, eq=False)
class _RandomMatrix(Generic[_Value]):
    shape: tuple[int, ...]
    windows: NDArray[_Value]  # [_NUM_WINDOWS or more, width], a view of one run
    key: int

    def read(self, start: int, stop: int) -> NDArray[_Value]:
        stride = 1 + self.key // _NUM_WINDOWS % (_NUM_WINDOWS - 1)
        rows = np.arange(*slice(start, stop).indices(self.shape[0]), dtype=np.int64)
        chosen = (self.key % _NUM_WINDOWS + rows * stride) % _NUM_WINDOWS
        return np.ascontiguousarray(self.windows[chosen])


def _random_bf16(seed: int, count: int, deviation: float) -> Bf16Array:
    values = np.random.default_rng(seed).standard_normal(count, np.float32) * np.float32(deviation)
    return (values.view(np.uint32) >> 16).astype(np.uint16)
