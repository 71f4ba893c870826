"""The roofline: the least time for a workload, from a machine's bandwidth and peak rate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.config.model import Quantization
from ebbtide.ops import Model
from ebbtide.ops.attention import AnyAttention
from ebbtide.ops.experts import MoE
from ebbtide.ops.recurrent import Recurrent
from ebbtide.ops.weights import Linear

_Floats: TypeAlias = np.typing.NDArray[np.float64]


@dataclass(frozen=True)
class AttentionCost:
    operations: int  # of one row with one position
    kv_bytes: int  # a token
    window: int | None
    outputs_only: bool = False  # only the rows that are sampled attend


@dataclass(frozen=True)
class MoeCost:
    expert_weights: int  # of one
    expert_bytes: int
    num_experts: int
    top_k: int

    def further_bytes(self, rows: _Floats) -> _Floats:
        """What so many rows read beyond the first one's experts, if each chooses at random."""
        untaken = (1 - self.top_k / self.num_experts) ** rows
        return (self.num_experts * (1 - untaken) - self.top_k) * self.expert_bytes


@dataclass(frozen=True)
class WidthShares:
    """Of some matrices' weights, by the peak rate that multiplies them. The rest have 16 bits."""

    int8: float = 0.0
    int4: float = 0.0  # any integers of under 8 bits

    def seconds_per_weight(self, flops: float, int8_ops: float, int4_ops: float) -> float:
        floats = 1 - self.int8 - self.int4
        return 2 * (floats / flops + self.int8 / int8_ops + self.int4 / int4_ops)


@dataclass(frozen=True)
class ModelCost:
    body: int  # weights in the layers' matrices that one token meets
    head: int
    layers: tuple[AttentionCost, ...]
    moe_layers: tuple[MoeCost, ...] = ()
    bytes_per_weight: float = 2.0  # as they are stored, with their scales
    body_widths: WidthShares = WidthShares()
    head_widths: WidthShares = WidthShares()
    head_bytes_per_weight: float = 2.0  # the head's own; the figure above is for head and body
    tail: int = 0  # the weights of `body` that only the sampled rows meet
    state_bytes: int = 0  # of one sequence's recurrent state, which a step reads and writes
    state_operations: int = 0  # of one token in the recurrent layers, all in float32

    @property
    def weight_bytes(self) -> int:
        """What a step of one row reads, so without an embedding table that is not also the head."""
        return round((self.body + self.head) * self.bytes_per_weight)

    @property
    def has_integer_weights(self) -> bool:
        return any(each.int8 or each.int4 for each in (self.body_widths, self.head_widths))

    def seconds_per_weight(
        self, flops: float, int8_ops: float, int4_ops: float
    ) -> tuple[float, float]:
        """One row's arithmetic, in the body and in the head."""
        rates = flops, int8_ops, int4_ops
        return self.body_widths.seconds_per_weight(*rates), self.head_widths.seconds_per_weight(
            *rates
        )

    def recurrence_seconds(self, num_rows: int, bandwidth: float, flops: float) -> float:
        """For one sequence's rows in one step. A write goes back to memory behind its read."""
        return max(num_rows * self.state_operations / flops, self.state_bytes / bandwidth)

    def step_bytes(self, rows: _Floats) -> _Floats:
        further = sum((each.further_bytes(rows) for each in self.moe_layers), np.zeros_like(rows))
        return self.weight_bytes + further


def model_cost(model: Model, quantization: Quantization | None = None) -> ModelCost:
    packed = PackedWeights(choose_kernels(), num_threads=1, quantization=quantization)
    *body_ops, head_op = model.ops
    body = [matrix for op in body_ops for matrix in op.products]
    tail = [matrix for op in body_ops if op.outputs_only for matrix in op.products]
    head = list(head_op.products)
    recurrent = [op for op in body_ops if isinstance(op, Recurrent)]

    def stored_bytes(matrices: Sequence[Linear]) -> int:
        return sum(map(packed.stored_bytes, matrices))

    def share_under(bits: int, matrices: Sequence[Linear]) -> float:
        return sum(packed.num_weights_under(bits, each) for each in matrices) / _count(matrices)

    def widths(matrices: Sequence[Linear]) -> WidthShares:
        narrow = share_under(8, matrices)
        return WidthShares(int8=share_under(16, matrices) - narrow, int4=narrow)

    for matrix in body + head:
        packed.add(matrix)
    return ModelCost(
        _count(body),
        _count(head),
        layers=tuple(
            AttentionCost(
                2 * op.products_per_position,
                op.cache.token_bytes,
                op.cache.sliding_window,
                op.outputs_only,
            )
            for op in body_ops
            if isinstance(op, AnyAttention)
        ),
        moe_layers=tuple(
            MoeCost(_count(op.experts[0]), stored_bytes(op.experts[0]), len(op.experts), op.top_k)
            for op in body_ops
            if isinstance(op, MoE)
        ),
        bytes_per_weight=stored_bytes(body + head) / _count(body + head),
        body_widths=widths(body),
        head_widths=widths(head),
        head_bytes_per_weight=stored_bytes(head) / _count(head),
        tail=_count(tail),
        state_bytes=sum(op.cache.state_bytes for op in recurrent),
        state_operations=sum(op.operations for op in recurrent),
    )


def _count(matrices: Sequence[Linear]) -> int:
    return sum(matrix.num_weights for matrix in matrices)


def roofline_seconds(
    cost: ModelCost,
    lengths: Sequence[tuple[int, int]],
    bandwidth: float,
    flops: float,
    choices: int = 1,
    int8_ops: float | None = None,
    int4_ops: float | None = None,
) -> float:
    """For requests of (prompt, output) tokens that all start together. Rates are per second.

    A prompt costs its arithmetic. A step costs the longer of its arithmetic and one read of the
    weights that its rows need, and then one read of each sequence's KV and a pass over its
    recurrent state. Products with integer weights go at `int8_ops` or `int4_ops`, and all else at
    `flops`.
    """
    prompts, outputs = np.array(lengths, np.float64).T
    in_body, in_head = cost.seconds_per_weight(flops, int8_ops or flops, int4_ops or flops)
    prefill = (cost.body * in_body + cost.state_operations / flops) * prompts.sum()
    kv_bytes = 0.0
    for layer in cost.layers:
        in_prompts = _attended(prompts, layer.window)
        prefill += layer.operations * in_prompts.sum() / flops
        kv_bytes += layer.kv_bytes * (_attended(prompts + outputs, layer.window) - in_prompts).sum()
    # Between the ends of two requests, in order of length, the batch stays the same size.
    steps = np.diff(np.sort(outputs), prepend=0)
    rows = np.arange(len(outputs), 0, -1, dtype=np.float64) * choices
    row_seconds = cost.body * in_body + cost.head * in_head
    step = np.maximum(rows * row_seconds, cost.step_bytes(rows) / bandwidth)
    step += rows * cost.recurrence_seconds(1, bandwidth, flops)
    return float(prefill + steps @ step + choices * kv_bytes / bandwidth)


def _attended(lengths: _Floats, window: int | None) -> _Floats:
    """The positions that a sequence's tokens attend to, summed over its tokens."""
    ramp = lengths if window is None else np.minimum(lengths, window)
    return ramp * ramp / 2 + (lengths - ramp) * ramp
