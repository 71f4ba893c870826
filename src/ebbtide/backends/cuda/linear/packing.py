"""Fills a matrix's place on the device. Threads read its rows, and the device rearranges them."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from ebbtide.backends.cuda.kernels.weight_tiles import BLOCK, SCALE_BYTE_BIAS, Format, Stored
from ebbtide.backends.cuda.linear.formats import Choice
from ebbtide.types.arrays import ExactArray, Int64Array
from ebbtide.types.quantized import (
    BLOCK_INPUTS,
    GroupedRows,
    GroupedSource,
    GroupFormat,
    ScaledRows,
    ScaledSource,
    TensorSource,
)
from ebbtide.weights.views import places_in_whole, read_bf16, read_exact, whole_of

_SLICE_WEIGHTS = 8 << 20
_READING_THREADS = 4
_REFITS = 3  # of a rounded group's scale and offset
_TINY = 2.0**-100


class Job(NamedTuple):
    read: Callable[[], Any]  # on any thread
    write: Callable[[Any], None]  # takes its result, on the thread that has the stream


class _Coded(NamedTuple):
    """Rows on the device, in the order of their places, with or without the padding."""

    codes: torch.Tensor  # [rows, places] uint8
    scales: torch.Tensor  # [rows, groups] float32
    shifts: torch.Tensor | None = None
    factors: torch.Tensor | None = None  # [rows, 1]


def copying_jobs(source: TensorSource, target: torch.Tensor) -> Iterator[Job]:
    """Fills the first rows of a tensor of floats."""
    read = read_bf16 if target.dtype == torch.bfloat16 else read_exact
    for start, stop in _slices(source.shape[0], target[0].numel()):
        yield Job(partial(read, source, start, stop), partial(_copy, target[start:stop]))


def packing_jobs(
    source: TensorSource, choice: Choice, stored: Stored, first_row: int, order: torch.Tensor | None
) -> Iterator[Job]:
    """Fills the rows from `first_row` on, and the `order` of a matrix that gathers its inputs."""
    kept, device, width = choice.format, stored.codes.device, source.shape[1]
    if kept.codes == "float":
        yield from copying_jobs(source, stored.codes[first_row:])
        return
    read: Callable[[int, int], Any]
    convert: Callable[[Any], _Coded]
    if choice.reader == "scaled":
        whole = cast(ScaledSource, whole_of(source)[0])
        inputs, columns, groups = (_sent(each, device) for each in _places(source, whole, kept))
        if order is not None:
            order[: len(inputs)].copy_(inputs)
            order[len(inputs) :].fill_(-1)
        read, width = partial(_read_scaled, source, whole), whole.shape[1]
        convert = partial(_from_scaled, columns, groups)
    elif choice.reader == "grouped":
        read = cast(GroupedSource, source).read_groups
        convert = partial(_from_grouped, cast(GroupedSource, source).group_format, kept, device)
    else:
        read, convert = partial(read_exact, source), partial(_rounded, kept, device)

    def write(row: int, rows: Any) -> None:
        _store(convert(rows), stored, row)

    for start, stop in _slices(source.shape[0], width):
        yield Job(partial(read, start, stop), partial(write, first_row + start))


def run_jobs(jobs: Iterator[Job]) -> None:
    """Threads read a few slices ahead of the copies, so the host never holds a whole tensor."""
    reading: deque[tuple[Job, Future[Any]]] = deque()

    def write_oldest() -> None:
        job, result = reading.popleft()
        job.write(result.result())

    with ThreadPoolExecutor(_READING_THREADS, thread_name_prefix="ebbtide-load") as threads:
        for job in jobs:
            reading.append((job, threads.submit(job.read)))
            if len(reading) > _READING_THREADS:
                write_oldest()
        while reading:
            write_oldest()


def passing_bytes(kept: Format) -> int:
    """The most that a job takes on the device. Rounding has four float32 forms of its slice."""
    return _SLICE_WEIGHTS * (4 if kept.codes == "float" else 20)


def as_tensor(values: NDArray[Any]) -> torch.Tensor:
    """On the host. 16-bit integers are bf16's bits."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype == np.uint16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def _sent(values: NDArray[Any], device: torch.device) -> torch.Tensor:
    return as_tensor(values).to(device)


def _slices(num_rows: int, width: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(0, num_rows, max(_SLICE_WEIGHTS // width, 1)), num_rows])


def _copy(target: torch.Tensor, rows: ExactArray) -> None:
    values = as_tensor(rows)
    # Another type is converted on the device, which is far quicker at it.
    target.copy_(values if target.dtype == values.dtype else values.to(target.device))


def _places(
    view: TensorSource, whole: ScaledSource, kept: Format
) -> tuple[Int64Array, Int64Array, Int64Array]:
    """For each place the view's input, or -1, and the whole's column; and each group's in that."""
    inputs = np.arange(view.shape[1])
    columns, stored = places_in_whole(view, inputs, axis=1), whole.scaled_format
    step = kept.group_size or len(inputs)
    if stored.grouping is None:
        return inputs, columns, columns[::step] // stored.group_size
    groups = stored.grouping.read()[columns]
    counts = np.bincount(groups)
    room = -(-counts // step) * step
    places = inputs + np.repeat(room.cumsum() - room - (counts.cumsum() - counts), counts)
    ordered = np.full(places[-1] + 1, -1)
    ordered[places] = groups.argsort(kind="stable")
    return ordered, columns[ordered], groups[ordered[::step]].astype(np.int64)


def _read_scaled(view: TensorSource, whole: ScaledSource, start: int, stop: int) -> ScaledRows:
    rows = places_in_whole(view, np.arange(start, stop), axis=0)
    runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    read = [whole.read_scaled(int(run[0]), int(run[-1]) + 1) for run in runs]
    if len(read) == 1:
        return read[0]
    zeros = [each.zeros for each in read if each.zeros is not None]
    return ScaledRows(
        np.concatenate([each.codes for each in read]),
        np.concatenate([each.scales for each in read]),
        np.concatenate(zeros) if zeros else None,
    )


def _from_scaled(columns: torch.Tensor, groups: torch.Tensor, rows: ScaledRows) -> _Coded:
    def chosen(values: NDArray[Any], which: torch.Tensor) -> torch.Tensor:
        return _sent(values, which.device).index_select(1, which)

    zeros = None if rows.zeros is None else chosen(rows.zeros, groups)
    return _Coded(chosen(rows.codes, columns), chosen(rows.scales, groups), zeros)


def _from_grouped(
    source: GroupFormat, kept: Format, device: torch.device, rows: GroupedRows
) -> _Coded:
    codes, scales = _sent(rows.codes, device), _sent(rows.scales, device)
    offsets, factors, units = (
        None if each is None else _sent(each, device)
        for each in (rows.offsets, rows.factors, rows.units)
    )
    if units is not None:
        units = units.repeat_interleave(BLOCK_INPUTS // source.group_size, dim=1)
        scales = scales * units[..., 0]
        offsets = None if offsets is None else offsets * units[..., 1]
    if not source.levels:
        if offsets is not None:  # the readers' codes of 2 bits count from 0
            offsets = offsets + ((1 << source.bits - 1) - source.middle) * scales
        return _Coded(codes, scales, offsets, factors)
    runs = codes.unflatten(1, (-1, 1 if source.pairs_neighbours else source.group_size // 2))
    codes = torch.cat([runs & 15, runs >> 4], dim=2).flatten(1)
    # The readers' levels of e2m1 are twice its values.
    return _Coded(codes, 2 * scales if kept.codes == "e2m1" else scales, None, factors)


def _rounded(kept: Format, device: torch.device, rows: ExactArray) -> _Coded:
    values = _sent(rows, device).float()
    if kept.codes == "int8":
        scales = values.abs().amax(1, keepdim=True).clamp_(min=_TINY) / 127
        return _Coded((values / scales).round_().add_(128).to(torch.uint8), scales)
    groups = F.pad(values, (0, -values.shape[1] % kept.group_size))
    groups = groups.unflatten(1, (-1, kept.group_size))
    half = 1 << kept.bits - 1
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales, mean = ((high - low) / (2 * half - 1)).clamp_(min=_TINY), groups.mean(2, keepdim=True)
    offsets = low + half * scales
    # In turn the nearest codes, and the line that fits the weights to them by least squares.
    for _ in range(_REFITS):
        codes = (groups - offsets).div_(scales).round_().clamp_(-half, half - 1)
        middle = codes.mean(2, keepdim=True)
        codes -= middle
        spread = codes.square().sum(2, keepdim=True).clamp_(min=0.5)
        scales = (codes.mul_(groups).sum(2, keepdim=True) / spread).clamp_(min=_TINY)
        offsets = mean - middle * scales
    codes = (groups - offsets).div_(scales).round_().clamp_(-half, half - 1).add_(half)
    return _Coded(codes.to(torch.uint8).flatten(1), scales[..., 0], offsets[..., 0])


def _plane_of(codes: torch.Tensor, width: int) -> torch.Tensor:
    """The bytes of the words that hold the lowest `width` bits."""
    # [row, block, byte of a word, field of that byte, word]
    fields = (codes & (1 << width) - 1).view(len(codes), -1, width, 8 // width, BLOCK // 8)
    packed = fields[:, :, :, 0].clone()
    for field in range(1, 8 // width):
        packed |= fields[:, :, :, field] << field * width
    return packed.transpose(2, 3).flatten(1)


def _store(coded: _Coded, stored: Stored, first_row: int) -> None:
    kept, rows = stored.format, slice(first_row, first_row + len(coded.codes))
    codes = F.pad(coded.codes, (0, kept.num_places - coded.codes.shape[1]))
    for plane, width in zip((stored.codes, stored.high_bits), kept.planes, strict=False):
        assert plane is not None
        plane.view(torch.uint8)[rows].copy_(codes if width == 8 else _plane_of(codes, width))
        codes = codes >> width % 8

    factors, scales, shifts = coded.scales, coded.scales, coded.shifts
    if stored.scales is not None:
        largest = scales.abs().amax(1, keepdim=True)
        if shifts is not None and kept.shift == "offsets":
            largest = largest.maximum(shifts.abs().amax(1, keepdim=True) / 128)
        factors = largest.clamp(min=_TINY)
        factors /= factors.frexp().mantissa  # the next power of two
        scales = scales / factors
        if kept.codes == "e2m1":
            scales = (scales.view(torch.int32) >> 20) - (127 - SCALE_BYTE_BIAS << 3)
            scales.clamp_(min=0)
        stored.scales[: scales.shape[1], rows].copy_(scales.t())
        if shifts is not None and stored.shifts is not None:
            shifts = shifts / factors if kept.shift == "offsets" else shifts
            stored.shifts[: shifts.shape[1], rows].copy_(shifts.t())
    assert stored.factors is not None
    stored.factors[rows].copy_(
        (factors if coded.factors is None else factors * coded.factors)[:, 0]
    )
