"""Where each weight of a model lies in memory, and how it gets there in the kernels' layout."""

import hashlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np

from ebbtide._kernels import (
    PANEL_WIDTH,
    STRIP_WIDTH,
    Kernels,
    PackedMatrix,
    Placement,
    WeightFormat,
)
from ebbtide.backends.cpu.arena import Arena
from ebbtide.backends.cpu.formats import (
    bounded_format,
    format_of,
    is_quantized,
    keeps_codes,
    stored_format,
)
from ebbtide.backends.cpu.node_pages import Extent, NodePages
from ebbtide.backends.cpu.packed_cache import Origin, PackedCache
from ebbtide.backends.cpu.vectors import Vectors
from ebbtide.config.model import Quantization
from ebbtide.ops.weights import UNQUANTIZED_ROLES, Linear, Norm, Parameter, Weight
from ebbtide.types.arrays import ExactArray
from ebbtide.types.dtype import Dtype
from ebbtide.types.quantized import InputOrder, TensorSource, is_grouped
from ebbtide.types.sizes import round_up
from ebbtide.weights.stored import as_floats
from ebbtide.weights.views import read_exact, read_floats, reading_bytes, scheme_of

# Read at a time: little enough to be packed while it is still in the CPU's cache.
_READ_BYTES = 256 << 10
# One thread's share at a time: enough that two seldom wait for the same fresh huge page.
_JOB_BYTES = 16 << 20
# Unless it quantises, loading is bound by memory, not by cores, well before this many.
_MAX_COPYING_THREADS = 8
# A thread's source rows: float32 in the file, and their copy in 16 bits.
_SOURCE_BYTES_PER_WEIGHT = 6
# Quantising that takes each thread more CPU time is kept on disk. Waiting for a slow disk or a busy
# machine does not count, since the kept copy would wait as long.
SLOW_SECONDS = 3.0


@dataclass(frozen=True)
class _Matrix:
    """The parts of a weight that share a format. Only a quantised file gives a weight several."""

    offset: int
    bias_offset: int | None
    first_output: int  # among the whole weight's
    num_outputs: int  # with the padding
    num_inputs: int
    format: WeightFormat
    parts: Sequence[TensorSource]
    placements: Sequence[Placement]
    order: InputOrder | None
    order_offset: int | None

    @property
    def num_bytes(self) -> int:
        return 4 * self.num_outputs * self.format.lines_for(self.num_inputs)

    @property
    def extent(self) -> Extent:
        num_strips, num_panels = PANEL_WIDTH // STRIP_WIDTH, self.num_outputs // PANEL_WIDTH
        return Extent(self.offset, num_strips, num_panels, self.num_bytes)

    @property
    def rows_per_read(self) -> int:
        """Whole runs of a gated matrix, so that each cache line of the result is written once."""
        bits = self.format.bits if self.format.has_table else 16  # such codes are read packed
        return round_up(max(8 * _READ_BYTES // (bits * self.num_inputs), 1), PANEL_WIDTH // 2)


class PackedWeights:
    """`add` every weight first. Nothing is read or touched before `load`."""

    def __init__(
        self,
        kernels: Kernels,
        num_threads: int,
        quantization: Quantization | None = None,
        origin: Origin | None = None,
        node_pages: NodePages | None = None,
        dtype: Dtype = "bfloat16",
        bounded_bits: Sequence[int] = (),
    ) -> None:
        self._kernels = kernels
        self._max_threads = num_threads
        self._quantization = quantization
        self._origin = origin
        self._node_pages = node_pages
        self._dtype = dtype
        self._bounded_bits = bounded_bits
        self._arena = Arena()
        self._matrices: dict[Linear, list[_Matrix]] = {}
        self.vectors = Vectors(self._arena, dtype)

    @property
    def resident_bytes(self) -> int:
        return self._arena.resident_bytes

    @property
    def loading_bytes(self) -> int:
        """What `load` needs besides, while it runs."""
        largest_read = max(each.rows_per_read * each.num_inputs for each in self._all_matrices())
        held = max(reading_bytes(part) for each in self._all_matrices() for part in each.parts)
        num_bytes = self._num_threads * (largest_read * _SOURCE_BYTES_PER_WEIGHT + held)
        holds_unrounded_rows = self._dtype == "float16" or bool(self._bounded_bits)
        return 2 * num_bytes if holds_unrounded_rows else num_bytes

    @property
    def quantized_row_bytes(self) -> int:
        """The most that one row of inputs takes as integers, or 0 if no weights are integers."""
        strides = [each.format.input_stride(each.num_inputs) for each in self._integer_matrices()]
        return max(strides, default=0)

    def add(self, weight: Weight) -> None:
        if isinstance(weight, Parameter):
            self.vectors.add_parameter(weight)
            return
        if isinstance(weight, Norm):
            self.vectors.add_norm(weight)
            return
        if weight in self._matrices:
            return
        self._matrices[weight] = []
        first_output = 0
        for indices in _runs_of_parts(weight):
            matrix = self._place(weight, indices, first_output)
            self._matrices[weight].append(matrix)
            first_output += matrix.num_outputs

    def matrix(self, weight: Linear) -> PackedMatrix:
        """For a gated weight, or one with a single part."""
        [(_, matrix)] = self.segments(weight)
        return matrix

    def segments(self, weight: Linear) -> list[tuple[int, PackedMatrix]]:
        """The matrices that make up a weight, each after the index of its first output."""
        return [(matrix.first_output, self._packed(matrix)) for matrix in self._matrices[weight]]

    def stored_bytes(self, weight: Linear) -> int:
        return sum(matrix.num_bytes for matrix in self._matrices[weight])

    def num_weights_under(self, bits: int, weight: Linear) -> int:
        kept = (matrix for matrix in self._matrices[weight] if matrix.format.bits < bits)
        return sum(math.prod(part.shape) for matrix in kept for part in matrix.parts)

    def load(self) -> None:
        """Reads and packs a few rows at a time, so no tensor is ever held twice."""
        threads = ThreadPoolExecutor(self._num_threads, thread_name_prefix="ebbtide-load")
        try:
            self._load_matrices(threads)
            self.vectors.load()
        except BaseException:
            threads.shutdown(cancel_futures=True)
            self.unload()
            raise
        threads.shutdown()

    def unload(self) -> None:
        self._arena.release()

    @property
    def _num_threads(self) -> int:
        if self._integer_matrices():
            return self._max_threads
        return min(self._max_threads, _MAX_COPYING_THREADS)

    def _all_matrices(self) -> list[_Matrix]:
        return [matrix for matrices in self._matrices.values() for matrix in matrices]

    def _integer_matrices(self) -> list[_Matrix]:
        return [matrix for matrix in self._all_matrices() if matrix.format.is_integer]

    def _place(self, weight: Linear, indices: slice, first_output: int) -> _Matrix:
        parts = weight.parts[indices]
        if weight.gated:
            placements = [Placement(0, gated=True), Placement(PANEL_WIDTH // 2, gated=True)]
            num_outputs = 2 * weight.num_outputs
        else:
            placements = []
            num_outputs = 0
            for part in parts:
                placements.append(Placement(num_outputs, gated=False))
                num_outputs += part.shape[0]
        num_outputs = round_up(num_outputs, PANEL_WIDTH)
        num_inputs = parts[0].shape[1]
        weight_format = format_of(weight, parts, self._quantization, self._dtype)
        weight_format = bounded_format(weight, weight_format, self._bounded_bits)
        stored = stored_format(parts[0]) if keeps_codes(weight_format) else None
        order = stored.order if stored else None
        return _Matrix(
            offset=self._arena.reserve(4 * num_outputs * weight_format.lines_for(num_inputs)),
            bias_offset=self.vectors.add_biases(weight.biases[indices], placements, num_outputs),
            first_output=first_output,
            num_outputs=num_outputs,
            num_inputs=num_inputs,
            format=weight_format,
            parts=parts,
            placements=placements,
            order=order,
            order_offset=self._arena.reserve(4 * num_inputs) if order else None,
        )

    def _packed(self, matrix: _Matrix) -> PackedMatrix:
        base = self._arena.address
        return PackedMatrix(
            address=base + matrix.offset,
            bias_address=0 if matrix.bias_offset is None else base + matrix.bias_offset,
            num_panels=matrix.num_outputs // PANEL_WIDTH,
            num_inputs=matrix.num_inputs,
            format=matrix.format,
            input_order_address=0 if matrix.order_offset is None else base + matrix.order_offset,
        )

    def _load_matrices(self, threads: Executor) -> None:
        cache = None
        is_rounded = any(matrix.format.bits < 16 for matrix in self._all_matrices())
        if self._origin is not None and is_rounded:
            cache = PackedCache(self._origin, self._layout(), self._arena.memory)
            if cache.is_kept:
                self._place_pages()
            if cache.load(threads):
                return
            self._arena.release()
        self._place_pages()
        jobs = list(self._packing_jobs())
        # Threads start far apart in the arena: one that faults a page in stalls any that wants it.
        stride = -(-len(jobs) // self._num_threads)
        jobs = [job for first in range(stride) for job in jobs[first::stride]]
        cpu_seconds = sum(threads.map(_cpu_seconds_of, jobs))
        if cache is not None and cpu_seconds >= SLOW_SECONDS * self._num_threads:
            cache.save(threads)

    def _place_pages(self) -> None:
        if self._node_pages is not None:
            self._node_pages.place(self._arena, [each.extent for each in self._all_matrices()])

    def _layout(self) -> str:
        """All that decides the packed bytes, besides the source's values."""
        description = [
            (
                each.offset,
                [part.shape for part in each.parts],
                each.format.bits,
                each.format.rotated,
                *["bounded"] * each.format.is_bounded,
                *filter(None, map(scheme_of, each.parts)),  # the config may change, and no tensor
            )
            for each in self._all_matrices()
        ]
        return hashlib.sha256(
            repr((self._kernels.name, self._dtype, description)).encode()
        ).hexdigest()

    def _packing_jobs(self) -> Iterator[Callable[[], None]]:
        for matrix in self._all_matrices():
            if matrix.order is not None and matrix.order_offset is not None:
                yield partial(self._copy_order, matrix.order, matrix.order_offset)
            rows_per_job = round_up(_JOB_BYTES // (2 * matrix.num_inputs) + 1, PANEL_WIDTH)
            for part, placement in zip(matrix.parts, matrix.placements, strict=True):
                for start in range(0, part.shape[0], rows_per_job):
                    stop = min(start + rows_per_job, part.shape[0])
                    yield partial(self._pack, matrix, part, placement, start, stop)

    def _copy_order(self, order: InputOrder, offset: int) -> None:
        inputs = order.read()
        self._arena.memory[offset : offset + inputs.nbytes] = inputs.view("u1")

    def _pack(
        self, matrix: _Matrix, source: TensorSource, placement: Placement, start: int, stop: int
    ) -> None:
        packed = self._packed(matrix)
        grouped = source if keeps_codes(matrix.format) and is_grouped(source) else None
        step = matrix.rows_per_read
        for first in range(start, stop, step):
            end = min(first + step, stop)
            if matrix.format.is_bounded:
                packed.pack_floats(self._kernels, read_floats(source, first, end), first, placement)
                continue
            if matrix.format.is_float16:
                self._pack_float16(packed, read_exact(source, first, end), first, placement)
                continue
            if grouped is None:
                packed.pack(self._kernels, source.read(first, end), first, placement)
                continue
            rows = grouped.read_groups(first, end)
            if matrix.format.has_table:
                are_neighbours = grouped.group_format.pairs_neighbours
                packed.pack_table_groups(
                    rows.codes, are_neighbours, rows.scales, rows.factors, first, placement
                )
            else:
                packed.pack_groups(
                    rows.codes, rows.scales, rows.offsets, rows.units, first, placement
                )

    def _pack_float16(
        self, packed: PackedMatrix, rows: ExactArray, first: int, placement: Placement
    ) -> None:
        if rows.dtype == np.float16:
            packed.pack(self._kernels, rows.view(np.uint16), first, placement)
        else:
            packed.pack_floats(self._kernels, as_floats(rows), first, placement)


def _cpu_seconds_of(job: Callable[[], None]) -> float:
    started = time.thread_time()
    job()
    return time.thread_time() - started


def _runs_of_parts(weight: Linear) -> Iterator[slice]:
    """Parts that a file stores in different formats go apart, where they meet between panels."""
    start = num_outputs = 0
    if not weight.gated and weight.role not in UNQUANTIZED_ROLES:
        for stop, (part, following) in enumerate(pairwise(weight.parts), start=1):
            num_outputs += part.shape[0]
            kinds = {(stored_format(each), is_quantized(each)) for each in (part, following)}
            if num_outputs % PANEL_WIDTH == 0 and len(kinds) > 1:
                yield slice(start, stop)
                start = stop
    yield slice(start, None)
