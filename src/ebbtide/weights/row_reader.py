"""Reads scattered rows of a table that is too large, and too sparsely used, to be loaded.

The file is read and never mapped: a mapping would count as the process's memory, and a file that is
cut short under one kills the process.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ebbtide.types.arrays import ByteArray, Float32Array, Int32Array
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError, WeightsReadError
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.content import Stamp, is_known_to_match
from ebbtide.weights.damage import changed, damaged, reading
from ebbtide.weights.stored import StoredFile, StoredTensor, read_runs
from ebbtide.weights.views import read_floats

_BATCH_WEIGHTS = 64 << 10  # decoded at a time, which stays in the CPU's cache
# The stored bytes, the codes and scales that they unpack to, the floats, and NumPy's temporaries.
_HELD_BYTES_PER_WEIGHT = 16


class RowReader:
    """Holds the file open from `open` to `close`, so one that is deleted or renamed over serves on.

    One that is written to is noticed, and none of its new bytes is used.
    """

    def __init__(self, table: TensorSource) -> None:
        self._table = table
        self._batch_rows = max(_BATCH_WEIGHTS // table.shape[1], 1)
        self._file: _OpenFile | None = None

    @property
    def held_bytes(self) -> int:
        """While it reads."""
        return self._batch_rows * self._table.shape[1] * _HELD_BYTES_PER_WEIGHT

    def open(self) -> None:
        self.close()
        if isinstance(self._table, StoredTensor) and isinstance(self._table.source, StoredFile):
            self._file = _OpenFile(self._table.source)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def read(self, rows: Int32Array, out: Float32Array) -> None:
        """Raises WeightsReadError, and then `out` may hold anything."""
        table = self._table
        try:
            if self._file is not None and isinstance(table, StoredTensor):
                self._read_stored(self._file, table, rows.tolist(), out)
                return
            for row, target in zip(rows.tolist(), out, strict=True):  # dummy, or in several tensors
                target[:] = read_floats(table, row, row + 1)[0]
        except ModelLoadError as error:
            raise WeightsReadError(str(error)) from None

    def _read_stored(
        self, file: "_OpenFile", table: StoredTensor, rows: Sequence[int], out: Float32Array
    ) -> None:
        row_bytes = table.num_bytes // table.shape[0]
        offsets = [table.offset + row * row_bytes for row in rows]
        if len(offsets) > 1:
            file.announce(offsets, row_bytes)
        for first in range(0, len(rows), self._batch_rows):
            data = file.read_runs(offsets[first : first + self._batch_rows], row_bytes)
            source = _Bytes(table.source.name, data.reshape(-1))
            batch = replace(table, source=source, offset=0, shape=(len(data), table.shape[1]))
            values = batch.read_floats(0, len(data))
            if not np.isfinite(values).all():
                raise damaged(source.name, f"tensor {shown(table.name)} has NaN or infinity")
            out[first : first + len(data)] = values


@dataclass(frozen=True)
class _Bytes:
    """A `Source` in memory."""

    name: str
    data: ByteArray

    @property
    def size(self) -> int:
        return len(self.data)

    def read(self, offset: int, size: int) -> ByteArray:
        return self.data[offset : offset + size]


class _OpenFile:
    def __init__(self, stored: StoredFile) -> None:
        self._path = stored.path
        with reading(self._path):
            # Without O_NONBLOCK, a pipe in the file's place would block for ever.
            self._file = open(os.open(self._path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0)  # noqa: SIM115
            self._stamp = Stamp.of(os.fstat(self._file.fileno()))
        if not is_known_to_match(stored.stamp, self._stamp):
            self.close()
            raise changed(self._path)
        os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        self._file.close()

    def announce(self, offsets: Sequence[int], size: int) -> None:
        """So that the disk fetches those that are not in the page cache all at once."""
        with reading(self._path):
            for offset in set(offsets):
                os.posix_fadvise(self._file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)

    def read_runs(self, offsets: Sequence[int], size: int) -> ByteArray:
        with reading(self._path):
            data = read_runs(self._file.fileno(), offsets, size)
            status = os.fstat(self._file.fileno())  # after the read, so a write during it shows
        now = Stamp.of(status)
        if status.st_nlink == 0:  # losing its last name has set its change time
            now = now._replace(changed_ns=self._stamp.changed_ns)
        if data is None or now != self._stamp:
            raise changed(self._path)
        return data
