"""Tensors that are parts or rearrangements of others, and read from them only on demand."""

import threading
from dataclasses import dataclass
from typing import cast

import numpy as np

from ebbtide.types.arrays import Bf16Array, Float32Array
from ebbtide.types.quantized import (
    GroupedRows,
    GroupedSource,
    GroupFormat,
    TensorSource,
    is_grouped,
)
from ebbtide.weights.safetensors_file import StoredTensor

# Any row of a transposed matrix takes a pass over the whole stored one. So a pass gathers this many
# weights (8 MiB), and the thread's next reads are served from them.
_BAND_WEIGHTS = 4 << 20
_ROWS_PER_READ = 64
# Whole rows that are held at a time for the sake of some of their columns.
_CUT_WEIGHTS = 128 << 10
_thread = threading.local()


def rows_of(source: TensorSource, start: int, stop: int) -> TensorSource:
    """Rows [start:stop]. They are a `GroupedSource` if `source` is one."""
    view = _GroupedRange if is_grouped(source) else _Range
    return view(source, start, (stop - start, *source.shape[1:]))


def columns_of(matrix: TensorSource, start: int, stop: int) -> TensorSource:
    """Columns [start:stop]. They are a `GroupedSource` if they are whole groups of one."""
    if isinstance(matrix, _Transposed):
        return transposed(rows_of(matrix.source, start, stop))
    if isinstance(matrix, _Range):
        columns = columns_of(matrix.source, start, stop)
        return rows_of(columns, matrix.first, matrix.first + matrix.shape[0])
    view = _Columns
    if is_grouped(matrix):
        group_size = matrix.group_format.group_size
        if start % group_size == stop % group_size == 0:
            view = _GroupedColumns
    return view(matrix, start, (matrix.shape[0], stop - start))


def transposed(matrix: TensorSource) -> TensorSource:
    """Transposing twice gives the very object back."""
    if isinstance(matrix, _Transposed):
        return matrix.source
    return _Transposed(matrix, matrix.shape[::-1])


def read_floats(source: TensorSource, start: int, stop: int) -> Float32Array:
    """Rows [start:stop], with all the precision that the file has, if `source` can give it."""
    if hasattr(source, "read_floats"):
        return cast(Float32Array, source.read_floats(start, stop))
    return (source.read(start, stop).astype(np.uint32) << np.uint32(16)).view(np.float32)


def reading_bytes(source: TensorSource) -> int:
    """What a thread that reads `source` holds besides the rows that it gets."""
    if isinstance(source, _Range):
        return reading_bytes(source.source)
    if isinstance(source, _Columns):
        return 6 * max(_CUT_WEIGHTS, source.source.shape[1])  # in float32, with a bf16 copy
    if not isinstance(source, _Transposed):
        return 0
    num_rows, width = source.shape
    # The band in bf16, and a few stored rows in float32 with their bf16 copy.
    return 2 * min(num_rows * width, _BAND_WEIGHTS) + 6 * _ROWS_PER_READ * num_rows


def constant(value: float, size: int) -> TensorSource:
    """A vector. bf16 must hold `value` exactly."""
    return _Constant(int(np.float32(value).view(np.uint32)) >> 16, (size,))


@dataclass(frozen=True, eq=False)
class _Range:
    source: TensorSource
    first: int
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Bf16Array:
        return self.source.read(*self._in_source(start, stop))

    def read_floats(self, start: int, stop: int) -> Float32Array:
        return read_floats(self.source, *self._in_source(start, stop))

    def _in_source(self, start: int, stop: int) -> tuple[int, int]:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        return self.first + start, self.first + stop


class _GroupedRange(_Range):
    @property
    def group_format(self) -> GroupFormat:
        return cast(GroupedSource, self.source).group_format

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        return cast(GroupedSource, self.source).read_groups(*self._in_source(start, stop))


@dataclass(frozen=True, eq=False)
class _Columns:
    source: TensorSource
    first: int
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Bf16Array:
        source, columns = self.source, slice(self.first, self.first + self.shape[1])
        if isinstance(source, StoredTensor):
            parts = (source.read_columns(*run, columns) for run in self._runs(start, stop))
        else:
            parts = (source.read(*run)[:, columns] for run in self._runs(start, stop))
        return np.concatenate([np.ascontiguousarray(part) for part in parts])

    def _runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """At least one, though it may be empty."""
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        step = max(_CUT_WEIGHTS // self.source.shape[1], 1)
        return [(first, min(first + step, stop)) for first in range(start, stop, step) or [start]]


class _GroupedColumns(_Columns):
    @property
    def group_format(self) -> GroupFormat:
        return cast(GroupedSource, self.source).group_format

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        size = self.group_format.group_size
        columns = slice(self.first, self.first + self.shape[1])
        groups = slice(columns.start // size, columns.stop // size)
        codes, scales, offsets = [], [], []
        for run in self._runs(start, stop):
            rows = cast(GroupedSource, self.source).read_groups(*run)
            codes.append(rows.codes[:, columns].copy())
            scales.append(rows.scales[:, groups].copy())
            if rows.offsets is not None:
                offsets.append(rows.offsets[:, groups].copy())
        return GroupedRows(
            np.concatenate(codes),
            np.concatenate(scales),
            np.concatenate(offsets) if offsets else None,
        )


@dataclass(frozen=True, eq=False)
class _Transposed:
    source: TensorSource
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Bf16Array:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        band: _Band | None = getattr(_thread, "band", None)
        if band is None or band.matrix is not self or not band.start <= start <= stop <= band.stop:
            band = _thread.band = None  # so that two are never held at once
            band = self._gather(start, max(stop - start, 1))
        # A reader that has come to the band's end has no more use for it.
        _thread.band = band if stop < band.stop else None
        return np.ascontiguousarray(band.rows[start - band.start : stop - band.start])

    def _gather(self, start: int, rows_per_read: int) -> "_Band":
        num_rows, width = self.shape
        num_reads = max(_BAND_WEIGHTS // (width * rows_per_read), 1)
        stop = min(start + num_reads * rows_per_read, num_rows)
        rows = np.empty((stop - start, width), np.uint16)
        for first in range(0, width, _ROWS_PER_READ):
            last = min(first + _ROWS_PER_READ, width)
            rows[:, first:last] = self.source.read(first, last)[:, start:stop].T
        return _Band(self, start, stop, rows)


@dataclass(frozen=True)
class _Band:
    matrix: _Transposed
    start: int
    stop: int
    rows: Bf16Array


@dataclass(frozen=True, eq=False)
class _Constant:
    bits: int
    shape: tuple[int, ...]

    def read(self, start: int, stop: int) -> Bf16Array:
        return np.full(self.shape, self.bits, np.uint16)[start:stop]
