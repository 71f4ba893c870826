"""A layer's feed-forward block: an MLP, or a mixture of experts (MoE)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ebbtide.models.tensors import Name, Tensors, split_rows
from ebbtide.ops.trace import MatMul, MoE, Op
from ebbtide.ops.weights import Activation, Linear, ShardAxis
from ebbtide.types.quantized import TensorSource

# Each rank has a part of every expert too, so ranks are equally busy whichever are chosen.
_UP, _DOWN = ShardAxis("outputs"), ShardAxis("inputs")


@dataclass(frozen=True)
class MlpSpec:
    up: tuple[Name, ...]  # if gated, gate and up, or one tensor that stacks them
    down: Name
    width: int
    activation: Activation
    gated: bool = True
    has_bias: bool = False

    def __call__(self, tensors: Tensors, x: Op) -> MatMul:
        widths = [self.width] * (2 if self.gated else 1)
        up = tensors.linear(self.up, widths, x.width, "mlp_up", _UP, self.has_bias)
        down = tensors.linear([self.down], [x.width], self.width, "mlp_down", _DOWN, self.has_bias)
        return MatMul(MatMul(x, replace(up, activation=self.activation, gated=self.gated)), down)


class ExpertNames(NamedTuple):
    """Whole names, with any `.weight`. One with `{}` is for each expert, and others stack all."""

    gate_up: tuple[Name, ...]  # gate and up, or one tensor that stacks them
    down: Name


@dataclass(frozen=True)
class MoeSpec:
    spellings: Sequence[tuple[Name, ExpertNames]]  # with the router's; the first is the usual one
    num_experts: int
    top_k: int
    width: int  # of one expert
    activation: Activation
    renormalize: bool

    def __call__(self, tensors: Tensors, x: Op) -> MoE:
        def evidence(spelling: tuple[Name, ExpertNames]) -> tuple[bool, bool]:
            first_gate = tensors.full_name(spelling[1].gate_up[0], "").format(0)
            return tensors.has(spelling[0]), tensors.checkpoint.has(first_gate)

        router_name, names = max(self.spellings, key=evidence)
        router = tensors.linear([router_name], [self.num_experts], x.width, "router")
        gates_ups: Sequence[Sequence[TensorSource]]
        if len(names.gate_up) == 1:
            stacked = self._take_all(tensors, names.gate_up[0], 2 * self.width, x.width)
            gates_ups = [split_rows(each, [self.width] * 2) for each in stacked]
        else:
            apart = (self._take_all(tensors, name, self.width, x.width) for name in names.gate_up)
            gates_ups = list(zip(*apart, strict=True))
        downs = self._take_all(tensors, names.down, x.width, self.width)
        experts = tuple(
            (
                Linear(
                    tuple(gate_up), (), self.activation, gated=True, role="mlp_up", shard_axis=_UP
                ),
                Linear((down,), role="mlp_down", shard_axis=_DOWN),
            )
            for gate_up, down in zip(gates_ups, downs, strict=True)
        )
        return MoE(x, router, experts, self.top_k, self.renormalize)

    def _take_all(self, tensors: Tensors, name: Name, rows: int, inputs: int) -> list[TensorSource]:
        take, stored = tensors.checkpoint.take, tensors.full_name(name, "")
        if "{}" in stored:
            return [take(stored.format(index), rows, inputs) for index in range(self.num_experts)]
        return split_rows(take(stored, self.num_experts, rows, inputs), [rows] * self.num_experts)
