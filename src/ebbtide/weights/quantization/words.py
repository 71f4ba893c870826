"""Codes that are packed in 32-bit words, and tensors that have a column for each output."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ebbtide.types.arrays import ByteArray
from ebbtide.weights.quantization.stored_module import RowReader
from ebbtide.weights.stored import StoredFile, StoredTensor

# Any output of a transposed tensor takes a pass over all of it. So a pass gathers the columns of
# this many weights, a little more than a thread loads at a time, and later reads are served from
# those.
BAND_WEIGHTS = 9 << 20
GATHERING_BYTES = 512 << 10  # read at a time, and transposed while they are in the CPU's cache
# Skipping less of each row costs more in calls than it saves in copying.
_LEAST_SKIPPED_BYTES = 16 << 10
_thread = threading.local()


def num_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // 32)


def along_rows(words: RowReader, bits: int, width: int) -> RowReader:
    """A byte for each code, where a word has neighbouring inputs from its low bits up."""

    def read(start: int, stop: int) -> ByteArray:
        codes = words(start, stop).view(np.uint8)
        if bits == 4:
            pairs = codes.astype("<u2")
            pairs |= pairs << 4
            pairs &= 0x0F0F
            codes = pairs.view(np.uint8)
        return codes[:, :width]

    return read


def across_rows(words: RowReader, bits: int, places: Sequence[int] = ()) -> RowReader:
    """The same where a word has neighbouring outputs, the first in its field `places[0]`."""
    count = 32 // bits

    def read(start: int, stop: int) -> ByteArray:
        stored = words(start // count, -(-stop // count)).view("<u4")
        codes = np.empty((len(stored), count, stored.shape[1]), np.uint8)
        for output, place in enumerate(places or range(count)):
            codes[:, output] = stored >> place * bits
        codes &= 2**bits - 1
        return codes.reshape(-1, stored.shape[1])[start % count :][: stop - start]

    return read


class _Band(NamedTuple):
    of: "Transposed"
    start: int
    rows: NDArray[Any]


@dataclass(frozen=True, eq=False)
class Transposed:
    """A stored matrix whose columns are read as rows. A thread keeps one band for each `role`."""

    tensor: StoredTensor
    role: str
    band_rows: int

    @property
    def band_bytes(self) -> int:
        return self.tensor.num_bytes * min(self.band_rows, self._num_rows) // self._num_rows

    @property
    def _num_rows(self) -> int:
        return self.tensor.shape[1]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        band: _Band | None = getattr(_thread, self.role, None)
        setattr(_thread, self.role, None)
        if not (
            band and band.of is self and 0 <= start - band.start <= len(band.rows) - stop + start
        ):
            band = None  # so that two are never held at once
            end = min(max(start + self.band_rows, stop), self._num_rows)
            band = _Band(self, start, self._gather(start, end))
        if stop < band.start + len(band.rows):
            setattr(_thread, self.role, band)
        return band.rows[start - band.start : stop - band.start].copy()

    def _gather(self, start: int, stop: int) -> NDArray[Any]:
        tensor, size = self.tensor, self.tensor.type.block.itemsize
        row_bytes, wanted_bytes = self._num_rows * size, (stop - start) * size
        skips = row_bytes - wanted_bytes >= _LEAST_SKIPPED_BYTES
        step = max(GATHERING_BYTES // max(wanted_bytes if skips else row_bytes, 1), 1)
        offsets = range(tensor.offset + start * size, tensor.offset + tensor.num_bytes, row_bytes)
        rows = np.empty((stop - start, tensor.shape[0]), tensor.type.block)
        for first in range(0, tensor.shape[0] if wanted_bytes else 0, step):
            if skips:
                file = cast(StoredFile, tensor.source)
                stored = file.read_runs(offsets[first : first + step], wanted_bytes)
            else:
                stored = tensor.read_bytes(first, first + step)[:, start * size : stop * size]
            rows[:, first : first + step] = stored.view(tensor.type.block).T
        return rows
