"""Where each weight of a model lies in one allocation on the device, and how it gets there."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from ebbtide.backends.cuda.kernels import lora
from ebbtide.backends.cuda.kernels.products import SPLIT_ELEMENTS, Segment
from ebbtide.backends.cuda.kernels.weight_tiles import Format, Stored
from ebbtide.backends.cuda.linear.adapters import Adapters
from ebbtide.backends.cuda.linear.formats import Choice, choose_format, floats
from ebbtide.backends.cuda.linear.packing import (
    Job,
    copying_jobs,
    packing_jobs,
    passing_bytes,
    run_jobs,
)
from ebbtide.backends.cuda.linear.products import MOST_FUSED_ROWS, WIDENED_WEIGHTS, Matrix
from ebbtide.backends.cuda.step.inputs import ExtraInput
from ebbtide.config.model import Quantization
from ebbtide.ops.experts import MoE
from ebbtide.ops.trace import Embed, LmHead, MatMul, Op
from ebbtide.ops.weights import Linear, Norm, Parameter, Rope
from ebbtide.types.arrays import Float32Array
from ebbtide.types.quantized import TensorSource
from ebbtide.types.sizes import round_up
from ebbtide.weights.views import read_floats

_ALIGNMENT_BYTES = 256  # cuBLAS picks its fastest kernels for pointers aligned so
# The tensor cores' kernels need rows of logits and of scores that are a multiple of 16 bytes long.
_VOCABULARY_MULTIPLE, _ROUTER_MULTIPLE = 64, 16


class _Place(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def within(self, memory: torch.Tensor) -> torch.Tensor:
        size = math.prod(self.shape) * self.dtype.itemsize
        return memory[self.offset : self.offset + size].view(self.dtype).view(self.shape)


class _Run(NamedTuple):
    """Neighbouring parts of a matrix that share a format, and so one product."""

    expert: int
    parts: Sequence[tuple[TensorSource, Choice]]
    biases: Sequence[TensorSource]


class _SegmentPlan(NamedTuple):
    format: Format
    first_output: int
    num_outputs: int
    runs: Sequence[_Run]
    places: dict[str, _Place]  # by the fields of `Segment` and `Stored`


class _MatrixPlan(NamedTuple):
    segments: Sequence[_SegmentPlan]
    width: int


@dataclass
class Weights:
    """Loaded weights, by their descriptions. Dropping this frees them."""

    # A layer's experts are stacked under the matrices of its first.
    matrices: dict[Linear, Matrix] = field(default_factory=dict)
    # In float32: the weight with its offset added, and a layer norm's bias.
    norms: dict[Norm, tuple[torch.Tensor, torch.Tensor | None]] = field(default_factory=dict)
    parameters: dict[Parameter, torch.Tensor] = field(default_factory=dict)  # in float32
    frequencies: dict[Rope, torch.Tensor] = field(default_factory=dict)
    adapters: Adapters | None = None

    def adapted(
        self, extras: Mapping[ExtraInput, torch.Tensor], op: Op, weight: Linear
    ) -> lora.Adapted | None:
        """The adapters of the op's rows, in a step with those inputs."""
        return None if self.adapters is None else self.adapters.of(extras, op, weight)


class WeightPlan:
    """Nothing is read or allocated before `load`."""

    def __init__(
        self,
        ops: Sequence[Op],
        dtype: torch.dtype,
        quantization: Quantization | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        self.num_bytes = 0
        self._dtype = dtype
        self._quantization = quantization
        self._adapters = adapters
        self._matrices: dict[Linear, _MatrixPlan] = {}
        self._norms: dict[Norm, list[_Place]] = {}  # the weight, and any bias
        self._parameters: dict[Parameter, _Place] = {}
        self._ropes = {rope for op in ops if (rope := getattr(op, "rope", None))}
        self._multiples = {op.weight: _VOCABULARY_MULTIPLE for op in ops if isinstance(op, LmHead)}
        self._multiples |= {op.router: _ROUTER_MULTIPLE for op in ops if isinstance(op, MoE)}
        self._most_chosen = max((op.top_k for op in ops if isinstance(op, MoE)), default=0)
        for op in ops:
            self._add(op)

    def padded_outputs(self, weight: Linear) -> int:
        return self._matrices[weight].width

    def scratch_bytes(self, max_rows: int) -> int:
        """What a product may take besides its executor's `widths`."""
        most = 0
        for weight, (segments, width) in self._matrices.items():
            formats = [each.format for each in segments]
            num_places = max(each.num_places for each in formats)
            gathered = max_rows * num_places * any(each.is_gathered for each in formats)
            if "matrix_of" in segments[0].places:
                most = max(most, SPLIT_ELEMENTS + gathered * self._most_chosen)
            elif weight in self._multiples:  # its sums go straight to the result
                most = max(most, gathered)
            elif any(each.codes != "float" for each in formats):
                widened = min(width * num_places, WIDENED_WEIGHTS) * (max_rows > MOST_FUSED_ROWS)
                most = max(most, SPLIT_ELEMENTS + gathered + widened + max_rows * width)
        of_adapters = 0 if self._adapters is None else lora.SCRATCH_BYTES
        return most * int(self._dtype.itemsize) + of_adapters

    @cached_property
    def loading_bytes(self) -> int:
        """What `load` takes besides the weights, for a slice on its way."""
        segments = (each for plan in self._matrices.values() for each in plan.segments)
        return max((passing_bytes(each.format) for each in segments), default=0)

    def load(self, device: torch.device) -> Weights:
        memory = torch.zeros(self.num_bytes, dtype=torch.uint8, device=device)
        weights = Weights(adapters=self._adapters)
        for weight, plan in self._matrices.items():
            segments = tuple(_segment_within(memory, each) for each in plan.segments)
            weights.matrices[weight] = Matrix(weight, segments, plan.width, self._dtype)
        for norm, places in self._norms.items():
            gain, *bias = (place.within(memory) for place in places)
            weights.norms[norm] = gain, bias[0] if bias else None
        for parameter, place in self._parameters.items():
            weights.parameters[parameter] = place.within(memory)
        run_jobs(self._jobs(weights))
        for norm, (gain, _) in weights.norms.items():
            gain.add_(norm.offset)
        for rope in self._ropes:
            weights.frequencies[rope] = torch.tensor(rope.frequencies, device=device)
        return weights

    def _add(self, op: Op) -> None:
        routed: set[Linear] = set()
        if isinstance(op, MoE):
            for matrices in zip(*op.experts, strict=True):
                routed.update(matrices)
                if matrices[0] not in self._matrices:
                    self._matrices[matrices[0]] = self._place_matrices(op, matrices, is_stack=True)
        for weight in op.weights:
            if isinstance(weight, Linear):
                if weight not in routed and weight not in self._matrices:
                    self._matrices[weight] = self._place_matrices(op, [weight], is_stack=False)
            elif isinstance(weight, Parameter):
                if weight not in self._parameters:
                    self._parameters[weight] = self._place(weight.shape, torch.float32)
            elif weight not in self._norms:
                sources = _vectors_of(weight)
                self._norms[weight] = [self._place(each.shape, torch.float32) for each in sources]

    def _choices(self, op: Op, weight: Linear) -> list[Choice]:
        if isinstance(op, Embed | MatMul | MoE | LmHead):
            choices = [
                choose_format(each, weight.role, self._quantization) for each in weight.parts
            ]
            # A lookup reads one segment, with its inputs in their own order.
            is_plain = len(set(choices)) == 1 and not choices[0].format.is_gathered
            if is_plain or not isinstance(op, Embed):
                return choices
        return [floats(part) for part in weight.parts]

    def _place_matrices(self, op: Op, matrices: Sequence[Linear], is_stack: bool) -> _MatrixPlan:
        runs: dict[tuple[Format, int, int], list[_Run]] = defaultdict(list)
        width = sum(part.shape[0] for part in matrices[0].parts)
        padded = round_up(width, self._multiples.get(matrices[0], 1))
        for expert, weight in enumerate(matrices):
            first_output = first_part = 0
            chosen = zip(weight.parts, self._choices(op, weight), strict=True)
            for (kept, _), alike in groupby(chosen, lambda each: (each[1].format, each[1].order)):
                parts = list(alike)
                end = first_output + sum(part.shape[0] for part, _ in parts)
                num_outputs = (padded if end == width else end) - first_output
                biases = weight.biases[first_part : first_part + len(parts)]
                runs[kept, first_output, num_outputs].append(_Run(expert, parts, biases))
                first_output, first_part = end, first_part + len(parts)
        segments = []
        for (kept, first_output, num_outputs), own in runs.items():
            places = self._place_rows(kept, len(own) * num_outputs)
            if own[0].biases:
                places["bias"] = self._place((len(own) * num_outputs,), self._dtype)
            if kept.is_gathered:
                places["order"] = self._place((len(own), kept.num_places), torch.int32)
            if is_stack:
                places["matrix_of"] = self._place((len(matrices),), torch.int32)
            segments.append(_SegmentPlan(kept, first_output, num_outputs, own, places))
        return _MatrixPlan(segments, padded)

    def _place_rows(self, kept: Format, num_rows: int) -> dict[str, _Place]:
        if kept.codes == "float":
            return {"codes": self._place((num_rows, kept.num_places), self._dtype)}
        places = {"factors": self._place((num_rows,), torch.float32)}
        for name, width in zip(("codes", "high_bits"), kept.planes, strict=False):
            num_words, word = kept.plane_layout(width)
            places[name] = self._place((num_rows, num_words), word)
        if kept.group_size:
            places["scales"] = self._place((kept.num_groups, num_rows), kept.scale_type)
        if kept.shift:
            places["shifts"] = self._place((kept.num_groups, num_rows), torch.float16)
        return places

    def _place(self, shape: tuple[int, ...], dtype: torch.dtype) -> _Place:
        place = _Place(self.num_bytes, shape, dtype)
        self.num_bytes += round_up(math.prod(shape) * dtype.itemsize, _ALIGNMENT_BYTES)
        return place

    def _jobs(self, weights: Weights) -> Iterator[Job]:
        for weight, plan in self._matrices.items():
            for each in zip(plan.segments, weights.matrices[weight].segments, strict=True):
                yield from _segment_jobs(*each)
        for norm, targets in weights.norms.items():
            for source, target in zip(_vectors_of(norm), targets, strict=False):
                assert target is not None
                yield from copying_jobs(source, target)
        for parameter, target in weights.parameters.items():
            yield Job(partial(_values_of, parameter), target.copy_)


def _vectors_of(norm: Norm) -> list[TensorSource]:
    return [norm.weight] if norm.bias is None else [norm.weight, norm.bias]


def _values_of(parameter: Parameter) -> torch.Tensor:
    values: Float32Array
    values = np.concatenate([read_floats(part, 0, part.shape[0]) for part in parameter.parts])
    return torch.from_numpy(values if parameter.convert is None else parameter.convert(values))


def _segment_within(memory: torch.Tensor, plan: _SegmentPlan) -> Segment:
    tensors = {name: place.within(memory) for name, place in plan.places.items()}
    own = {name: tensors.pop(name, None) for name in ("bias", "order", "matrix_of")}
    return Segment(Stored(plan.format, **tensors), plan.first_output, plan.num_outputs, **own)


def _segment_jobs(plan: _SegmentPlan, segment: Segment) -> Iterator[Job]:
    if segment.matrix_of is not None:
        matrix_of = np.full(len(segment.matrix_of), -1, np.int32)
        matrix_of[[run.expert for run in plan.runs]] = range(len(plan.runs))
        segment.matrix_of.copy_(torch.from_numpy(matrix_of))
    for index, run in enumerate(plan.runs):
        row = index * plan.num_outputs
        order = None if segment.order is None else segment.order[index]
        for number, (part, choice) in enumerate(run.parts):
            yield from packing_jobs(part, choice, segment.stored, row, order)
            if segment.bias is not None and number < len(run.biases):
                yield from copying_jobs(run.biases[number], segment.bias[row:])
            row += part.shape[0]
