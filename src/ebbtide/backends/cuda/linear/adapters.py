"""A model's LoRA adapters on the device, and how a step's rows name them.

kernels/lora.py has the layout of an adapter's memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.lora import CHUNK_RANK, MAX_CHUNKS, RECORD_WORDS, Adapted
from ebbtide.backends.cuda.linear.packing import as_tensor
from ebbtide.backends.cuda.step.inputs import ExtraInput, Layout
from ebbtide.lora.adapter import LoraWeights, tensor_name
from ebbtide.lora.deltas import Delta, Fitted, adaptable_matrices, deltas_of
from ebbtide.ops import Model
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Linear
from ebbtide.types.arrays import Int32Array, Int64Array
from ebbtide.types.sizes import round_up
from ebbtide.types.step import NO_ADAPTER, StepBatch

_RECORD_BYTES = 8 * RECORD_WORDS


class _Term(NamedTuple):
    """What one module adds to one matrix. Offsets are in bytes."""

    delta: Delta
    outputs: range
    num_chunks: int
    a_offset: int
    b_offset: int


class Adapters:
    """Those that are attached, by their numbers. It takes no memory until one is packed."""

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        self.addresses: dict[int, int] = {}
        self._dtype = dtype
        self._numbers = {key: number for number, key in enumerate(adaptable_matrices(model))}
        self._of_rows = ExtraInput(lambda layout: 2 * layout.rows, self._describe_rows)
        self._of_outputs = ExtraInput(lambda layout: 2 * layout.num_outputs, self._describe_outputs)
        self.extras = self._of_rows, self._of_outputs

    def of(
        self, extras: Mapping[ExtraInput, torch.Tensor], op: Op, weight: Linear
    ) -> Adapted | None:
        """None for a matrix of the MTP head, which is not adapted."""
        if (number := self._numbers.get((op, weight))) is None:
            return None
        words = extras[self._of_outputs if op.outputs_only else self._of_rows]
        return Adapted(words.view(torch.int64), number)

    def bytes_at_rank(self, rank: int) -> int:
        """The most that one takes which adapts every matrix but the routed experts'."""
        layers = {op for op, _ in self._numbers if isinstance(op, MoE)}
        routed = {matrix for op in layers for expert in op.experts for matrix in expert}
        matrices = (matrix for _, matrix in self._numbers if matrix not in routed)
        lengths = [sum(part.shape) for matrix in matrices for part in matrix.parts]
        chunk_bytes = sum(_RECORD_BYTES + self._chunk_bytes(length) for length in lengths)
        return self._starts_bytes + -(-rank // CHUNK_RANK) * chunk_bytes

    def bytes_of(self, fitted: Fitted) -> int:
        return self._lay_out(fitted)[1]

    def pack(self, fitted: Fitted, device: torch.device) -> torch.Tensor:
        """It is put together on the host a module at a time, so the device needs nothing more."""
        by_matrix, num_bytes = self._lay_out(fitted)
        memory = torch.empty(num_bytes, dtype=torch.uint8, device=device)
        counts = [sum(term.num_chunks for term in terms) for terms in by_matrix]
        starts = np.zeros(self._starts_bytes // 4, np.int32)
        starts[: len(counts) + 1] = self._starts_bytes // _RECORD_BYTES + np.cumsum([0, *counts])
        records = [each for terms in by_matrix for term in terms for each in self._records(term)]
        head = np.concatenate(
            [starts.view(np.uint8), np.array(records, np.int64).ravel().view("u1")]
        )
        memory[: len(head)].copy_(torch.from_numpy(head))
        read = lru_cache(maxsize=2)(_read)  # a layer's experts alternate between two stacks
        for term in (term for terms in by_matrix for term in terms):
            packed = _packed(term, *read(term.delta.weights)).to(self._dtype).view(torch.uint8)
            memory[term.a_offset : term.a_offset + len(packed)].copy_(packed)
        return memory

    @property
    def _starts_bytes(self) -> int:
        return round_up(4 * (len(self._numbers) + 1), _RECORD_BYTES)

    def _chunk_bytes(self, length: int) -> int:
        return CHUNK_RANK * length * int(self._dtype.itemsize)

    def _lay_out(self, fitted: Fitted) -> tuple[list[list[_Term]], int]:
        by_matrix = list(deltas_of(fitted))
        end = self._starts_bytes + _RECORD_BYTES * sum(map(_num_chunks, by_matrix))
        laid_out: list[list[_Term]] = []
        for deltas in by_matrix:
            if _num_chunks(deltas) > MAX_CHUNKS:
                raise fitted.adapter.error(
                    f"tensor {tensor_name(deltas[0].weights.a)} and the others of its fused matrix "
                    f"have ranks of over {MAX_CHUNKS * CHUNK_RANK:,} together, the limit on a GPU."
                )
            laid_out.append([])
            for delta in deltas:
                outputs = range(int(delta.outputs.min()), int(delta.outputs.max()) + 1)
                count = _num_chunks([delta])
                b_offset = end + count * self._chunk_bytes(len(delta.a_columns))
                laid_out[-1].append(_Term(delta, outputs, count, end, b_offset))
                end = b_offset + count * self._chunk_bytes(len(outputs))
        return laid_out, end

    def _records(self, term: _Term) -> Iterator[list[int]]:
        scale = int(np.float32(term.delta.weights.scale).view(np.int32))
        for chunk in range(term.num_chunks):
            a = term.a_offset + chunk * self._chunk_bytes(len(term.delta.a_columns))
            b = term.b_offset + chunk * self._chunk_bytes(len(term.outputs))
            yield [a, b, term.outputs.start, term.outputs.stop, scale, 0, 0, 0]

    def _row_addresses(self, batch: StepBatch) -> Int64Array:
        if batch.adapters is None or batch.is_mtp:
            return np.zeros(batch.counts.sum(), np.int64)
        numbers = batch.adapters.tolist()
        addresses = [0 if each == NO_ADAPTER else self.addresses[each] for each in numbers]
        return np.array(addresses, np.int64).repeat(batch.counts)

    def _describe_rows(self, batch: StepBatch, layout: Layout) -> Int32Array:
        return self._row_addresses(batch).view(np.int32)

    def _describe_outputs(self, batch: StepBatch, layout: Layout) -> Int32Array:
        return self._row_addresses(batch)[batch.output_rows].view(np.int32)


def _num_chunks(deltas: Sequence[Delta]) -> int:
    return sum(-(-delta.weights.rank // CHUNK_RANK) for delta in deltas)


def _read(weights: LoraWeights) -> tuple[torch.Tensor, torch.Tensor]:
    """A as [expert, rank, input] and B as [output, rank, expert]."""
    a, b = (as_tensor(each.read_exact(0, each.shape[0])) for each in (weights.a, weights.b))
    a, b = a.reshape(weights.num_experts, weights.rank, -1), b.reshape(len(b), weights.rank, -1)
    return (b.permute(2, 1, 0), a.permute(2, 1, 0)) if weights.is_swapped else (a, b)


def _packed(term: _Term, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """All of A's chunks and then all of B's, flat."""
    delta, rank, padded = term.delta, term.delta.weights.rank, term.num_chunks * CHUNK_RANK
    own_a = a.new_zeros((padded, len(delta.a_columns)))
    own_a[:rank] = a[delta.expert][:, delta.a_columns]
    own_b = b.new_zeros((len(term.outputs), padded))
    own_b[delta.outputs - term.outputs.start, :rank] = b[delta.b_rows, :, delta.expert]
    chunks_of_b = own_b.unflatten(1, (-1, CHUNK_RANK)).transpose(0, 1)
    return torch.cat([own_a.flatten(), chunks_of_b.flatten()])
