"""A layer's feed-forward block: an MLP, or a mixture of experts (MoE)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ebbtide.models.tensors import Name, Tensors, split_rows
from ebbtide.ops.experts import Clamp, MoE
from ebbtide.ops.trace import MatMul, Op, PreNorm
from ebbtide.ops.weights import Activation, Linear, Parameter, ShardAxis
from ebbtide.types.quantized import TensorSource
from ebbtide.weights.views import transposed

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

    def take(self, tensors: Tensors, size: int) -> tuple[Linear, Linear]:
        widths = [self.width] * (2 if self.gated else 1)
        up = tensors.linear(self.up, widths, size, "mlp_up", _UP, self.has_bias)
        down = tensors.linear([self.down], [size], self.width, "mlp_down", _DOWN, self.has_bias)
        return replace(up, activation=self.activation, gated=self.gated), down

    def __call__(self, tensors: Tensors, x: Op) -> MatMul:
        up, down = self.take(tensors, x.width)
        return MatMul(MatMul(x, up), down)


class ExpertNames(NamedTuple):
    """Whole names, with any `.weight`. One with `{}` is for each expert, and others stack all."""

    up: tuple[Name, ...]  # if gated, gate and up, or one tensor that stacks them
    down: Name


class SigmoidRouting(NamedTuple):
    """See `MoE` for the arithmetic."""

    choice_bias: Name | None  # a whole name
    scale: float
    epsilon: float
    num_groups: int = 1
    top_groups: int = 1


class Latent(NamedTuple):
    """The products that take the experts' input down to `width`, and their sum up again."""

    down: Name
    up: Name
    width: int
    has_bias: bool

    def take(self, tensors: Tensors, size: int) -> tuple[Linear, Linear]:
        sums = ShardAxis("sums")
        return (
            tensors.linear([self.down], [self.width], size, "mlp_up", None, self.has_bias),
            tensors.linear([self.up], [size], self.width, "mlp_down", sums, self.has_bias),
        )


@dataclass(frozen=True)
class MoeSpec:
    spellings: Sequence[tuple[Name, ExpertNames]]  # with the router's; the first is the usual one
    num_experts: int
    top_k: int
    width: int  # of one expert
    activation: Activation
    renormalize: bool
    gated: bool = True
    sigmoid: SigmoidRouting | None = None  # None: a softmax
    shared: MlpSpec | None = None  # an expert that every token takes
    shared_gate: Name | None = None
    latent: Latent | None = None
    has_router_bias: bool = False
    score_scale: float = 1.0
    expert_scales: Name | None = None  # a whole name
    clamp: Clamp | None = None
    may_be_transposed: bool = False  # a stack of [inputs, outputs], which only its shape shows

    def __call__(self, tensors: Tensors, x: Op, router_input: PreNorm | None = None) -> MoE:
        def evidence(spelling: tuple[Name, ExpertNames]) -> tuple[bool, bool]:
            first_up = tensors.full_name(spelling[1].up[0], "").format(0)
            return tensors.has(spelling[0]), tensors.checkpoint.has(first_up)

        router_name, names = max(self.spellings, key=evidence)
        scores = [tensors.weight(router_name, self.num_experts, x.width)]
        if self.shared_gate:
            scores.append(tensors.weight(self.shared_gate, 1, x.width))
        biases = (tensors.bias(router_name, self.num_experts),) if self.has_router_bias else ()
        moe = MoE(
            x,
            Linear(tuple(scores), biases, role="router"),
            self.take_experts(tensors, names, self.latent.width if self.latent else x.width),
            self.top_k,
            self.renormalize,
            shared=self.shared.take(tensors, x.width) if self.shared else None,
            has_shared_gate=self.shared_gate is not None,
            latent=self.latent.take(tensors, x.width) if self.latent else None,
            clamp=self.clamp,
            router_input=router_input,
            score_scale=self.score_scale,
            expert_scales=self._for_each_expert(tensors, self.expert_scales),
        )
        if (routing := self.sigmoid) is None:
            return moe
        return replace(
            moe,
            scoring="sigmoid",
            choice_bias=self._for_each_expert(tensors, routing.choice_bias),
            num_groups=routing.num_groups,
            top_groups=routing.top_groups,
            epsilon=routing.epsilon,
            routed_scale=routing.scale,
        )

    def take_experts(
        self, tensors: Tensors, names: ExpertNames, size: int
    ) -> tuple[tuple[Linear, Linear], ...]:
        up_names = tensors.distinct(names.up)
        ups: Sequence[Sequence[TensorSource]]
        if self.gated and len(up_names) == 1:
            stacked = self._take_all(tensors, up_names[0], 2 * self.width, size)
            ups = [split_rows(each, [self.width] * 2) for each in stacked]
        else:
            apart = (self._take_all(tensors, name, self.width, size) for name in up_names)
            ups = list(zip(*apart, strict=True))
        downs = self._take_all(tensors, names.down, size, self.width)
        return tuple(self.expert(up, down) for up, down in zip(ups, downs, strict=True))

    def expert(
        self,
        up: Sequence[TensorSource],
        down: TensorSource,
        up_biases: tuple[TensorSource, ...] = (),
        down_biases: tuple[TensorSource, ...] = (),
    ) -> tuple[Linear, Linear]:
        return (
            Linear(tuple(up), up_biases, self.activation, self.gated, "mlp_up", _UP),
            Linear((down,), down_biases, role="mlp_down", shard_axis=_DOWN),
        )

    def _for_each_expert(self, tensors: Tensors, name: Name | None) -> Parameter | None:
        return Parameter((tensors.take(name, self.num_experts),)) if name else None

    def _take_all(self, tensors: Tensors, name: Name, rows: int, inputs: int) -> list[TensorSource]:
        take, stored = tensors.checkpoint.take, tensors.full_name(name, "")
        if "{}" in stored:
            return [take(stored.format(index), rows, inputs) for index in range(self.num_experts)]
        swapped = self.num_experts, inputs, rows
        is_swapped = rows != inputs and tensors.checkpoint.is_stored_as(stored, *swapped)
        if self.may_be_transposed and is_swapped:
            each_expert = split_rows(take(stored, *swapped), [inputs] * self.num_experts)
            return list(map(transposed, each_expert))
        return split_rows(take(stored, self.num_experts, rows, inputs), [rows] * self.num_experts)
