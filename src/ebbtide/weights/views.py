"""Tensors that are parts or rearrangements of others, and read from them only on demand."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from ebbtide.types.arrays import Bf16Array, ExactArray, Float32Array, Int64Array
from ebbtide.types.quantized import (
    BLOCK_INPUTS,
    GroupedRows,
    GroupedSource,
    GroupFormat,
    NamedScheme,
    TensorSource,
    is_grouped,
)
from ebbtide.weights.safetensors_file import SafetensorsTensor
from ebbtide.weights.stored import StoredTensor, as_floats, check_finite

# Any row of a transposed matrix takes a pass over the whole stored one. So a pass gathers this many
# weights (8 MiB), and the thread's next reads are served from them.
_BAND_WEIGHTS = 4 << 20
_ROWS_PER_READ = 64
# Whole rows that are held at a time for the sake of some of their columns.
_CUT_WEIGHTS = 128 << 10
_LARGEST_BF16 = np.uint32(0x7F7F_0000).view(np.float32)
_thread = threading.local()
_Value = TypeVar("_Value", bound=np.generic)
_Reader: TypeAlias = Callable[[TensorSource, int, int], ExactArray]


def rows_of(source: TensorSource, start: int, stop: int) -> TensorSource:
    """Rows [start:stop]. They are a `GroupedSource` if `source` is one."""
    return row_runs(source, (start,), stop - start)


def row_runs(source: TensorSource, starts: Sequence[int], size: int) -> TensorSource:
    """`size` rows from each of `starts`, in that order. A `GroupedSource` stays one."""
    view = _GroupedRows if is_grouped(source) else _Rows
    return view(source, starts, size, (len(starts) * size, *source.shape[1:]))


def alternate_rows(source: TensorSource) -> tuple[TensorSource, TensorSource]:
    """The even rows, and the odd ones. A `GroupedSource` gives two."""
    view = _GroupedAlternateRows if is_grouped(source) else _AlternateRows
    shape = (source.shape[0] // 2, *source.shape[1:])
    return view(source, (0,), 1, shape), view(source, (1,), 1, shape)


def rows_as_vectors(matrix: TensorSource) -> list[TensorSource]:
    return [_Vector(matrix, row, matrix.shape[1:]) for row in range(matrix.shape[0])]


def columns_of(matrix: TensorSource, start: int, stop: int) -> TensorSource:
    """Columns [start:stop]. They are a `GroupedSource` if they are whole groups of one."""
    if isinstance(matrix, _Transposed):
        return transposed(rows_of(matrix.source, start, stop))
    if isinstance(matrix, _Rows):
        return row_runs(columns_of(matrix.source, start, stop), matrix.starts, matrix.size)
    return column_runs(matrix, [start], stop - start)


def column_runs(matrix: TensorSource, starts: Sequence[int], size: int) -> TensorSource:
    """`size` columns from each of `starts`. They are a `GroupedSource` if they are whole groups."""
    view: type[_Columns] = _Columns
    if is_grouped(matrix) and matrix.group_format.order is None:
        is_whole = math.gcd(size, *starts) % matrix.group_format.group_size == 0
        view = _GroupedColumns if is_whole else _Columns
    return view(matrix, starts, size, (matrix.shape[0], len(starts) * size))


def transposed(matrix: TensorSource) -> TensorSource:
    """Transposing twice gives the very object back."""
    if isinstance(matrix, _Transposed):
        return matrix.source
    return _Transposed(matrix, matrix.shape[::-1])


def each_transposed(stack: TensorSource, count: int) -> TensorSource:
    """Of `count` small matrices that lie one above the other, as do their transposes."""
    num_rows, width = stack.shape
    return _EachTransposed(stack, (count * width, num_rows // count))


def finite(tensor: StoredTensor) -> TensorSource:
    """With the largest number of bf16 in place of an infinity."""
    return _Finite(tensor, tensor.shape)


class Selection(NamedTuple):
    """The rows and columns of a matrix that a view of it has, in the view's order."""

    tensor: TensorSource
    rows: Int64Array
    columns: Int64Array
    is_transposed: bool


def selection_of(view: TensorSource) -> Selection:
    if isinstance(view, _Transposed):
        inner = selection_of(view.source)
        return inner._replace(is_transposed=not inner.is_transposed)
    if not isinstance(view, _Part):
        return Selection(view, np.arange(view.shape[0]), np.arange(view.shape[1]), False)
    chosen = np.add.outer(view.starts, np.arange(view.size)).ravel()
    if isinstance(view, _AlternateRows):
        chosen = view.starts[0] + 2 * np.arange(view.shape[0])
    inner = selection_of(view.source)
    if isinstance(view, _Columns) == inner.is_transposed:
        return inner._replace(rows=inner.rows[chosen])
    return inner._replace(columns=inner.columns[chosen])


def whole_of(view: TensorSource) -> tuple[TensorSource, int]:
    """The matrix that `view` has some rows and columns of, and a number that divides the start and
    the length of every run of those columns. That is 0 if it has them all."""
    unit = 0
    while isinstance(view, _Part):
        if isinstance(view, _Columns):
            unit = math.gcd(unit, view.size, *view.starts)
        view = view.source
    return view, unit


def places_in_whole(view: TensorSource, places: Int64Array, axis: int) -> Int64Array:
    """Where those rows or columns of `view` lie in `whole_of` it."""
    while isinstance(view, _Part):
        if isinstance(view, _AlternateRows):
            places = places if axis else view.starts[0] + 2 * places
        elif isinstance(view, _Columns) == bool(axis):
            places = np.take(view.starts, places // view.size) + places % view.size
        view = view.source
    return places


def read_bf16(source: TensorSource, start: int, stop: int) -> Bf16Array:
    return source.read(start, stop)


def read_exact(source: TensorSource, start: int, stop: int) -> ExactArray:
    """Rows [start:stop], with all the precision that the file has, if `source` can give it."""
    if isinstance(source, StoredTensor | _View):
        return source.read_exact(start, stop)
    return source.read(start, stop)


def read_floats(source: TensorSource, start: int, stop: int) -> Float32Array:
    return as_floats(read_exact(source, start, stop))


def scheme_of(source: TensorSource) -> NamedScheme | None:
    """That of the quantised safetensors which `source` is, or is a view of."""
    while isinstance(source, _Part | _Transposed | _EachTransposed):
        source = source.source
    return getattr(source, "scheme", None)


def reading_bytes(source: TensorSource) -> int:
    """What a thread that reads `source` holds besides the rows that it gets."""
    if isinstance(source, _Rows) and len(source.starts) == 1:
        return reading_bytes(source.source)
    if isinstance(source, _Part):
        own = 6 * max(_CUT_WEIGHTS, source.source.shape[-1])  # in float32, with a bf16 copy
        return own + reading_bytes(source.source)
    if isinstance(source, _EachTransposed):
        # One matrix in float32, with its bf16 copy.
        return 6 * source.shape[1] * source.source.shape[1] + reading_bytes(source.source)
    if not isinstance(source, _Transposed):
        return getattr(source, "reading_bytes", 0)
    num_rows, width = source.shape
    # The band in bf16, and a few stored rows in float32 with their bf16 copy.
    return 2 * min(num_rows * width, _BAND_WEIGHTS) + 6 * _ROWS_PER_READ * num_rows


def constant(value: float, *shape: int) -> TensorSource:
    """bf16 must hold `value` exactly."""
    bits = np.uint16(np.float32(value).view(np.uint32) >> 16)
    return InMemory(shape, np.broadcast_to(bits, shape))


@dataclass(frozen=True, eq=False)
class InMemory:
    shape: tuple[int, ...]
    values: Bf16Array

    def read(self, start: int, stop: int) -> Bf16Array:
        return self.values[start:stop].copy()


class _View(ABC):
    def read(self, start: int, stop: int) -> Bf16Array:
        return self._read(read_bf16, start, stop)

    def read_exact(self, start: int, stop: int) -> ExactArray:
        return self._read(read_exact, start, stop)

    @abstractmethod
    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        """Gets its source's rows with `read`."""


@dataclass(frozen=True, eq=False)
class _Part(_View):
    source: TensorSource
    starts: Sequence[int]  # of its runs of rows or of columns
    size: int  # of each run
    shape: tuple[int, ...]

    @property
    def group_format(self) -> GroupFormat:
        """Only of a part that has `read_groups`."""
        return cast(GroupedSource, self.source).group_format


class _Rows(_Part):
    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        return _joined([read(self.source, *run) for run in self._in_source(start, stop)])

    def _in_source(self, start: int, stop: int) -> list[tuple[int, int]]:
        """At least one run, though it may be empty."""
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        runs = []
        while start < stop:
            index, within = divmod(start, self.size)
            first, count = self.starts[index] + within, min(self.size - within, stop - start)
            runs.append((first, first + count))
            start += count
        return runs or [(0, 0)]


class _GroupedRows(_Rows):
    def read_groups(self, start: int, stop: int) -> GroupedRows:
        source = cast(GroupedSource, self.source)
        return _stacked([source.read_groups(*run) for run in self._in_source(start, stop)])


class _AlternateRows(_Part):
    """Its one start is 0 or 1. It reads the rows between its own too, to make a single read."""

    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        return self._chosen(read(self.source, 2 * start, 2 * stop))

    def _chosen(self, rows: NDArray[_Value]) -> NDArray[_Value]:
        return np.ascontiguousarray(rows[self.starts[0] :: 2])


class _GroupedAlternateRows(_AlternateRows):
    def read_groups(self, start: int, stop: int) -> GroupedRows:
        rows = cast(GroupedSource, self.source).read_groups(2 * start, 2 * stop)
        others = (
            None if each is None else self._chosen(each)
            for each in (rows.offsets, rows.factors, rows.units)
        )
        return GroupedRows(self._chosen(rows.codes), self._chosen(rows.scales), *others)


@dataclass(frozen=True, eq=False)
class _Vector(_View):
    matrix: TensorSource
    row: int
    shape: tuple[int, ...]

    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        return read(self.matrix, self.row, self.row + 1)[0, start:stop]


@dataclass(frozen=True, eq=False)
class _Finite(_View):
    tensor: StoredTensor
    shape: tuple[int, ...]

    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        values = self.tensor.read_floats(start, stop).clip(-_LARGEST_BF16, _LARGEST_BF16)
        check_finite(values, self.tensor.source.name, self.tensor.name)
        return values if read is read_exact else (values.view(np.uint32) >> 16).astype(np.uint16)


def _joined(parts: Sequence[NDArray[_Value]]) -> NDArray[_Value]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _stacked(parts: Sequence[GroupedRows]) -> GroupedRows:
    offsets = [part.offsets for part in parts if part.offsets is not None]
    factors = [part.factors for part in parts if part.factors is not None]
    units = [part.units for part in parts if part.units is not None]
    return GroupedRows(
        _joined([part.codes for part in parts]),
        _joined([part.scales for part in parts]),
        _joined(offsets) if offsets else None,
        _joined(factors) if factors else None,
        _joined(units) if units else None,
    )


class _Columns(_Part):
    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        source, runs = self.source, self._runs(start, stop)
        if isinstance(source, SafetensorsTensor) and len(self.starts) == 1:
            columns = slice(self.starts[0], self.starts[0] + self.size)
            exact = read is read_exact
            parts = [
                np.ascontiguousarray(source.read_columns(*run, columns, exact)) for run in runs
            ]
        else:
            parts = [self._chosen(read(source, *run)) for run in runs]
        return _joined(parts)

    def _chosen(self, rows: NDArray[_Value], group_size: int = 1) -> NDArray[_Value]:
        """Of rows that have a value for each group."""
        runs = [rows[:, at // group_size : (at + self.size) // group_size] for at in self.starts]
        return np.concatenate(runs, axis=1)

    def _runs(self, start: int, stop: int) -> list[tuple[int, int]]:
        """At least one, though it may be empty."""
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        step = max(_CUT_WEIGHTS // self.source.shape[1], 1)
        return [(first, min(first + step, stop)) for first in range(start, stop, step) or [start]]


class _GroupedColumns(_Columns):
    @property
    def group_format(self) -> GroupFormat:
        whole = super().group_format
        num_blocks, rest = divmod(math.gcd(self.size, *self.starts), BLOCK_INPUTS)
        if rest:
            return replace(whole.without_spans, spans_blocks=False)
        if whole.span_blocks:
            return replace(whole, span_blocks=math.gcd(whole.span_blocks, num_blocks))
        return whole

    def read_groups(self, start: int, stop: int) -> GroupedRows:
        source, own = cast(GroupedSource, self.source), self.group_format
        parts = []
        for run in self._runs(start, stop):
            rows = source.read_groups(*run)
            if not own.span_blocks:
                rows = rows.without_spans(source.group_format)
            codes = self._chosen(rows.codes, own.codes_per_byte)
            scales = self._chosen(rows.scales, own.group_size)
            offsets = None if rows.offsets is None else self._chosen(rows.offsets, own.group_size)
            units = None if rows.units is None else self._chosen(rows.units, BLOCK_INPUTS)
            parts.append(GroupedRows(codes, scales, offsets, rows.factors, units))
        return _stacked(parts)


@dataclass(frozen=True, eq=False)
class _Transposed(_View):
    source: TensorSource
    shape: tuple[int, ...]

    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        band: _Band | None = getattr(_thread, "band", None)
        if (
            band is None
            or band.origin != (self, read)
            or not band.start <= start <= stop <= band.stop
        ):
            band = _thread.band = None  # so that two are never held at once
            band = self._gather(read, start, max(stop - start, 1))
        # A reader that has come to the band's end has no more use for it.
        _thread.band = band if stop < band.stop else None
        return np.ascontiguousarray(band.rows[start - band.start : stop - band.start])

    def _gather(self, read: _Reader, start: int, rows_per_read: int) -> "_Band":
        num_rows, width = self.shape
        num_reads = max(_BAND_WEIGHTS // (width * rows_per_read), 1)
        stop = min(start + num_reads * rows_per_read, num_rows)
        for first in range(0, width, _ROWS_PER_READ):
            last = min(first + _ROWS_PER_READ, width)
            stored = read(self.source, first, last)
            if first == 0:  # only a read tells the type
                rows = np.empty((stop - start, width), stored.dtype)
            rows[:, first:last] = stored[:, start:stop].T
            del stored  # before the next is read
        return _Band((self, read), start, stop, rows)


@dataclass(frozen=True, eq=False)
class _EachTransposed(_View):
    source: TensorSource
    shape: tuple[int, ...]

    def _read(self, read: _Reader, start: int, stop: int) -> ExactArray:
        start, stop, _ = slice(start, stop).indices(self.shape[0])
        height, width = self.source.shape[1], self.shape[1]  # of one transpose
        rows = np.empty((max(stop - start, 0), width), read(self.source, 0, 1).dtype)
        for index in range(start // height, -(-stop // height)):
            top = index * height
            first, end = max(start, top), min(stop, top + height)
            matrix = read(self.source, index * width, (index + 1) * width)
            rows[first - start : end - start] = matrix.T[first - top : end - top]
        return rows


@dataclass(frozen=True)
class _Band:
    origin: tuple[_Transposed, _Reader]
    start: int
    stop: int
    rows: ExactArray
