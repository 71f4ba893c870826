"""Where each weight of a model lies in one allocation on the device, and how it gets there."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from ebbtide.backends.cuda.kernels.experts import ExpertWeights
from ebbtide.ops.attention import Attention
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Linear, Norm, Rope
from ebbtide.types.arrays import ExactArray
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import TensorSource, is_grouped
from ebbtide.weights.views import read_bf16, read_exact, scheme_of

_ALIGNMENT_BYTES = 256  # cuBLAS picks its fastest kernels for pointers aligned so
# The tensor cores' kernels need rows of logits that are a multiple of 16 bytes long.
_VOCABULARY_MULTIPLE = 64
_SLICE_BYTES = 16 << 20
_READING_THREADS = 4


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Sequence[TensorSource]  # stacked along the first axis; rows past them are zeros

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        size = math.prod(self.shape) * self.dtype.itemsize
        return memory[self.offset : self.offset + size].view(self.dtype).view(self.shape)


class Matrix(NamedTuple):
    rows: torch.Tensor  # [outputs, inputs]
    transposed: torch.Tensor
    bias: torch.Tensor | None


@dataclass
class Weights:
    """Loaded weights, by their descriptions. Dropping this frees them."""

    matrices: dict[Linear, Matrix] = field(default_factory=dict)
    # In float32: the weight with its offset added, and a layer norm's bias.
    norms: dict[Norm, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)
    experts: dict[MoE, ExpertWeights] = field(default_factory=dict)
    frequencies: dict[Rope, torch.Tensor] = field(default_factory=dict)


class WeightPlan:
    """Nothing is read or allocated before `load`."""

    def __init__(self, ops: Sequence[Op], dtype: torch.dtype) -> None:
        self.num_bytes = 0
        self._dtype = dtype
        self._places: list[_Place] = []
        self._weights: dict[Linear | Norm, tuple[_Place, _Place | None]] = {}  # with any bias
        self._experts: dict[MoE, list[_Place]] = {}  # all the gated matrices, and all the downs
        self._ropes = {op.rope for op in ops if isinstance(op, Attention) and op.rope}
        for op in ops:
            for weight in [op.router] if isinstance(op, MoE) else op.weights:
                assert isinstance(weight, Linear | Norm)  # no op that runs here has another
                if weight not in self._weights:
                    self._weights[weight] = self._place_with_bias(weight)
            if isinstance(op, MoE):
                self._experts[op] = [
                    self._place([part for matrix in matrices for part in matrix.parts], dtype)
                    for matrices in zip(*op.experts, strict=True)
                ]

    def padded_outputs(self, weight: Linear) -> int:
        return self._weights[weight][0].shape[0]

    def load(self, device: torch.device) -> Weights:
        memory = torch.zeros(self.num_bytes, dtype=torch.uint8, device=device)
        self._fill(memory)
        weights = Weights()
        for weight, (place, bias_place) in self._weights.items():
            values, bias = place.within(memory), bias_place.within(memory) if bias_place else None
            if isinstance(weight, Norm):
                weights.norms[weight] = values.add_(weight.offset), bias
            else:
                weights.matrices[weight] = Matrix(values, values.t(), bias)
        for op, stacks in self._experts.items():
            router = weights.matrices[op.router]
            split = (stack.within(memory).unflatten(0, (len(op.experts), -1)) for stack in stacks)
            weights.experts[op] = ExpertWeights(router.rows, router.bias, *split)
        for rope in self._ropes:
            weights.frequencies[rope] = torch.tensor(rope.frequencies, device=device)
        return weights

    def _place_with_bias(self, weight: Linear | Norm) -> tuple[_Place, _Place | None]:
        if isinstance(weight, Norm):
            gain = self._place([weight.weight], torch.float32)
            return gain, None if weight.bias is None else self._place([weight.bias], torch.float32)
        multiple = _VOCABULARY_MULTIPLE if weight.role == "vocabulary" else 1
        matrix = self._place(weight.parts, self._dtype, multiple)
        return matrix, self._place(weight.biases, self._dtype, multiple) if weight.biases else None

    def _place(
        self, parts: Sequence[TensorSource], dtype: torch.dtype, multiple: int = 1
    ) -> _Place:
        for part in parts:
            kind = f"to {part.group_format.bits} bits" if is_grouped(part) else None
            if (scheme := scheme_of(part)) is not None:
                kind = f"with {scheme.name}"
            if kind is not None:
                raise ModelLoadError(
                    f"the checkpoint's weights are quantised {kind}, and "
                    "the CUDA backend runs only bfloat16 and float16. Use an unquantised "
                    "checkpoint, or --device cpu."
                )
        num_rows = -(-sum(part.shape[0] for part in parts) // multiple) * multiple
        place = _Place(self.num_bytes, (num_rows, *parts[0].shape[1:]), dtype, parts)
        size = math.prod(place.shape) * dtype.itemsize
        self.num_bytes += -(-size // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        self._places.append(place)
        return place

    def _fill(self, memory: torch.Tensor) -> None:
        """Threads read a few slices ahead of the copies, so the host never holds a whole tensor."""
        reading: deque[tuple[torch.Tensor, Future[ExactArray]]] = deque()
        read = read_exact if self._dtype == torch.float16 else read_bf16
        with ThreadPoolExecutor(_READING_THREADS, thread_name_prefix="ebbtide-load") as threads:
            for target, source, start in self._slices(memory):
                reading.append((target, threads.submit(read, source, start, start + len(target))))
                if len(reading) > _READING_THREADS:
                    _copy_slice(*reading.popleft())
            while reading:
                _copy_slice(*reading.popleft())

    def _slices(self, memory: torch.Tensor) -> Iterator[tuple[torch.Tensor, TensorSource, int]]:
        for place in self._places:
            rest = place.within(memory)
            step = max(_SLICE_BYTES // (2 * math.prod(place.shape[1:])), 1)
            for part in place.parts:
                target, rest = rest[: part.shape[0]], rest[part.shape[0] :]
                for start in range(0, part.shape[0], step):
                    yield target[start : start + step], part, start


def _copy_slice(target: torch.Tensor, reading: Future[ExactArray]) -> None:
    rows = np.require(reading.result(), requirements=["C", "W"])
    if rows.dtype == np.uint16:
        values = torch.from_numpy(rows.view(np.int16)).view(torch.bfloat16)
    else:
        values = torch.from_numpy(rows)
    # Another type is converted on the device, which is far quicker at it.
    target.copy_(values if target.dtype == values.dtype else values.to(target.device))
