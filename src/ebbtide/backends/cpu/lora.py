"""Packs LoRA adapters for the CPU's kernels. csrc/kernels/matmul/lora_terms.h has the layout."""

import contextlib
import mmap
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ebbtide._kernels import (
    LORA_RANK_GROUP,
    LORA_SCRATCH_BYTES,
    PANEL_WIDTH,
    STRIP_WIDTH,
    LoraAdapter,
    LoraTerm,
    PackedMatrix,
    Program,
)
from ebbtide.backends.cpu.arena import HUGE_PAGE_BYTES
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.interface import AdapterSize
from ebbtide.lora.adapter import LoraWeights
from ebbtide.lora.deltas import Delta, Fitted, adaptable_matrices, deltas_of
from ebbtide.ops import Model
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Embed
from ebbtide.ops.weights import Linear
from ebbtide.request import AdapterRef
from ebbtide.types.arrays import Bf16Array, Int64Array
from ebbtide.types.sizes import round_up

_HALF_PANEL = PANEL_WIDTH // 2
_RECORD_BYTES = 128  # the program's own, for each term
# A module's matrices as float32 and as bf16, and their copies while they are rearranged.
_LOADING_BYTES_PER_WEIGHT = 10


class _Term(NamedTuple):
    matrix: PackedMatrix
    delta: Delta
    columns: Int64Array  # of the packed matrix, for each of the delta's rows of B
    panels: tuple[int, int]
    halves: tuple[int, int]

    @property
    def rank(self) -> int:
        return round_up(self.delta.weights.rank, LORA_RANK_GROUP)

    @property
    def a_size(self) -> int:
        return self.rank * round_up(len(self.delta.a_columns), STRIP_WIDTH)

    @property
    def b_size(self) -> int:
        num_halves = len(range(*self.panels)) * len(range(*self.halves))
        return self.rank * num_halves * _HALF_PANEL


class CpuAdapterStore:
    """An `AdapterStore`. Each adapter has a mapping of its own, so unloading gives all back."""

    def __init__(
        self, model: Model, weights: PackedWeights, program: Callable[[], Program]
    ) -> None:
        """`program` is called only once the weights are loaded."""
        self._model = model
        self._weights = weights
        self._program = program
        # By number. The program holds only addresses.
        self._packed: dict[int, tuple[LoraAdapter, Bf16Array]] = {}
        self.scratch_bytes = LORA_SCRATCH_BYTES

    def size_at_rank(self, rank: int) -> AdapterSize:
        rank, sizes = round_up(rank, LORA_RANK_GROUP), []
        layers = (op for op in self._model.ops if isinstance(op, MoE))
        routed = {matrix for op in layers for expert in op.experts for matrix in expert}
        for _, matrix in adaptable_matrices(self._model):
            if matrix not in routed:
                sizes += [rank * (sum(part.shape) + 2 * PANEL_WIDTH) for part in matrix.parts]
        return _size(sum(sizes), len(sizes), max(sizes))

    def size_of(self, fitted: Fitted) -> AdapterSize:
        terms = [term for of_matrix in self._terms(fitted) for term in of_matrix]
        largest = max(
            each.a.shape[0] * (each.a.shape[1] + each.b.shape[0])
            for each in fitted.modules.values()
        )
        return _size(sum(term.a_size + term.b_size for term in terms), len(terms), largest)

    def load(self, number: int, ref: AdapterRef, fitted: Fitted) -> None:
        by_matrix = list(self._terms(fitted))
        memory = _zeros(sum(term.a_size + term.b_size for terms in by_matrix for term in terms))
        native, end = LoraAdapter(), 0
        read = lru_cache(maxsize=2)(_read)  # a layer's experts alternate between two stacks

        def take(size: int) -> Bf16Array:
            nonlocal end
            end += size
            return memory[end - size : end]

        for terms in by_matrix:
            # In the order in which a step reads them.
            a_places = [take(term.a_size) for term in terms]
            for term, a in zip(terms, a_places, strict=True):
                weights, b = term.delta.weights, take(term.b_size)
                _pack(term, *read(weights), a, b)
                addresses = a.ctypes.data, b.ctypes.data
                described = LoraTerm(*addresses, term.rank, weights.scale, term.panels, term.halves)
                add = native.set_embedding if weights.is_embedding else native.add
                add(term.matrix, described)
        self._packed[number] = native, memory

    def attach(self, number: int) -> None:
        self._program().set_adapter(number, self._packed[number][0])

    def unload(self, number: int) -> None:
        if number in self._packed:
            self._program().drop_adapter(number)
            del self._packed[number]

    def _terms(self, fitted: Fitted) -> Iterator[list[_Term]]:
        matrices = adaptable_matrices(self._model)
        for (op, weight), deltas in zip(matrices, deltas_of(fitted), strict=True):
            if isinstance(op, Embed):
                yield [_term(self._weights.matrix(weight), each, each.outputs) for each in deltas]
            elif deltas:
                yield from self._terms_of_product(weight, deltas)

    def _terms_of_product(self, weight: Linear, deltas: list[Delta]) -> Iterator[list[_Term]]:
        """A list for each of the packed matrices that make the weight up."""
        segments = self._weights.segments(weight)
        ends = [*(first for first, _ in segments[1:]), np.inf]
        for (first, matrix), end in zip(segments, ends, strict=True):
            terms = []
            for delta in deltas:
                columns = _packed_columns(weight, delta.outputs)
                if (inside := (columns >= first) & (columns < end)).any():
                    own = delta._replace(b_rows=delta.b_rows[inside])
                    terms.append(_term(matrix, own, columns[inside] - first))
            yield terms


def _size(num_weights: int, num_terms: int, largest_module: int) -> AdapterSize:
    resident = round_up(2 * num_weights + _RECORD_BYTES * num_terms, mmap.PAGESIZE)
    return AdapterSize(resident, _LOADING_BYTES_PER_WEIGHT * largest_module)


def _packed_columns(weight: Linear, outputs: Int64Array) -> Int64Array:
    if not weight.gated:
        return outputs
    is_up, index = np.divmod(outputs, weight.num_outputs)
    columns: Int64Array = index // _HALF_PANEL * PANEL_WIDTH + index % _HALF_PANEL
    columns += is_up * _HALF_PANEL
    return columns


def _term(matrix: PackedMatrix, delta: Delta, columns: Int64Array) -> _Term:
    def bounds(values: Int64Array) -> tuple[int, int]:
        return int(values.min()), int(values.max()) + 1

    panels, halves = bounds(columns // PANEL_WIDTH), bounds(columns // _HALF_PANEL % 2)
    return _Term(matrix, delta, columns, panels, halves)


def _read(weights: LoraWeights) -> tuple[Bf16Array, Bf16Array]:
    """A as [expert, rank, input] and B as [output, rank, expert]."""
    a, b = (each.read(0, each.shape[0]) for each in (weights.a, weights.b))
    a, b = a.reshape(weights.num_experts, weights.rank, -1), b.reshape(len(b), weights.rank, -1)
    return (b.T, a.T) if weights.is_swapped else (a, b)


def _pack(
    term: _Term, a: Bf16Array, b: Bf16Array, packed_a: Bf16Array, packed_b: Bf16Array
) -> None:
    delta, rank = term.delta, term.delta.weights.rank
    padded_a = np.zeros((term.rank, term.a_size // term.rank), np.uint16)
    padded_a[:rank, : len(delta.a_columns)] = a[delta.expert].take(delta.a_columns, axis=1)
    if delta.weights.is_embedding:
        packed_a[:] = padded_a.T.ravel()
    else:
        strips = padded_a.reshape(-1, LORA_RANK_GROUP // 2, 2, padded_a.shape[1])
        pairs = _words(strips[:, :, 0], strips[:, :, 1]).reshape(*strips.shape[:2], -1, STRIP_WIDTH)
        packed_a.view(np.uint32)[:] = pairs.swapaxes(1, 2).ravel()

    width = len(range(*term.halves)) * _HALF_PANEL
    panels, within = np.divmod(term.columns, PANEL_WIDTH)
    places = (panels - term.panels[0]) * width + within - term.halves[0] * _HALF_PANEL
    padded_b = np.zeros((term.b_size // term.rank, term.rank), np.uint16)
    padded_b[places, :rank] = b[:, :, delta.expert].take(delta.b_rows, axis=0)
    halves = padded_b.view(np.uint32).reshape(-1, _HALF_PANEL, term.rank // 2)
    packed_b.view(np.uint32)[:] = halves.swapaxes(1, 2).ravel()


def _words(first: Bf16Array, second: Bf16Array) -> np.typing.NDArray[np.uint32]:
    return first.astype(np.uint32) | second.astype(np.uint32) << np.uint32(16)


def _zeros(size: int) -> Bf16Array:
    """It is unmapped with the array. Only its whole huge pages are huge, so none is padding."""
    num_bytes = 2 * size
    mapping = mmap.mmap(-1, num_bytes + HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
    whole = np.frombuffer(mapping, np.uint8)
    start = -whole.ctypes.data % HUGE_PAGE_BYTES
    with contextlib.suppress(OSError):  # a kernel built without huge pages
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
        mapping.madvise(mmap.MADV_HUGEPAGE, start, num_bytes // HUGE_PAGE_BYTES * HUGE_PAGE_BYTES)
    return whole[start : start + num_bytes].view(np.uint16)
