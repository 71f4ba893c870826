"""One rank's part of a model, made from outside it: the ops that it calls are wrapped.

A block's first matrix is cut along its outputs and its last along its inputs, so that the ranks
meet once, to add up their results. Norms, routers and position tables are whole on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar, cast

from ebbtide.ops import (
    Attention,
    Expert,
    GatedLinear,
    Linear,
    Mixture,
    Model,
    Norm,
    Ops,
    RankOps,
    Share,
    Tensor,
    TensorSource,
)
from ebbtide.types.errors import SettingsError
from ebbtide.weights.views import columns_of, rows_of

Described = TypeVar("Described", Linear, GatedLinear, Mixture, Attention)

# Cuts at multiples of this leave every block of an integer format as it is in the whole matrix.
_BLOCK = 64
# Cuts at multiples of this keep a GGUF file's groups whole.
_GROUP = 32
_MOST_IMBALANCE = 1.06  # that is worth whole blocks


def check_heads(name: str, num_heads: int, num_kv_heads: int, size: int) -> None:
    """Each rank takes as many query heads as any other, and all the KV heads that they read."""
    sizes = [
        each
        for each in range(1, num_heads + 1)
        if num_heads % each == 0 and (num_kv_heads % each == 0 or each % num_kv_heads == 0)
    ]
    if size not in sizes:
        raise SettingsError(
            f"a tensor-parallel size of {size} does not divide the heads of {name}, which has "
            f"{num_heads} attention heads and {num_kv_heads} KV heads. The sizes that do are "
            f"{', '.join(map(str, sizes))}."
        )


def cut(total: int, size: int) -> tuple[int, ...]:
    """The bounds of `size` parts of an MLP's columns or a vocabulary. The first is the largest."""
    if total < size:
        raise SettingsError(
            f"a tensor-parallel size of {size} is too large: the model has a matrix with only "
            f"{total} columns to share out."
        )
    in_blocks = _cut_in_units(total, size, _BLOCK)
    if total >= size * _BLOCK and in_blocks[1] <= _MOST_IMBALANCE * total / size:
        return in_blocks
    has_groups = total % _GROUP == 0 and total >= size * _GROUP
    return _cut_in_units(total, size, _GROUP if has_groups else 1)


def _cut_in_units(total: int, size: int, unit: int) -> tuple[int, ...]:
    each, extra = divmod(-(-total // unit), size)
    return tuple(min(unit * (rank * each + min(rank, extra)), total) for rank in range(size + 1))


class ShardedModel:
    """An `ops.Model`. No rank's part is larger than rank 0's. `check_heads` must have passed."""

    def __init__(self, whole: Model, rank: int, size: int) -> None:
        self._whole = whole
        self._rank = rank
        self._size = size
        self._parts: dict[Any, Any] = {}  # by the whole's description, so that each is made once
        self.vocab_size = whole.vocab_size
        self.weight_files = whole.weight_files
        self.cache_specs = tuple(
            replace(spec, num_kv_heads=max(spec.num_kv_heads // size, 1))
            for spec in whole.cache_specs
        )

    def forward(self, ops: Ops[Tensor]) -> None:
        self._whole.forward(_ShardedOps(cast(RankOps[Tensor], ops), self))

    def part_of(self, whole: Described) -> Described:
        if whole not in self._parts:
            cutters: dict[type, Callable[[Any], Any]] = {
                Linear: self._linear,
                GatedLinear: self._gated_linear,
                Mixture: self._mixture,
                Attention: self._attention,
            }
            self._parts[whole] = cutters[type(whole)](whole)
        part: Described = self._parts[whole]
        return part

    def _linear(self, weight: Linear) -> Linear:
        num_outputs, num_inputs = weight.parts[0].shape
        match weight.role:
            case "qkv":
                kv = self._kv_heads(weight.parts[1].shape[0])
                return _with_outputs(weight, [self._query_heads(num_outputs), kv, kv])
            case "mlp_up":
                return _with_outputs(weight, [self._columns(num_outputs)])
            case "vocabulary":
                share = Share(self._rank, cut(num_outputs, self._size))
                return replace(_with_outputs(weight, [share.tokens]), share=share)
            case "attention_output":
                return self._with_inputs(weight, self._query_heads(num_inputs))
            case "mlp_down":
                return self._with_inputs(weight, self._columns(num_inputs))
        return weight

    def _gated_linear(self, weight: GatedLinear) -> GatedLinear:
        own = self._columns(weight.gate.shape[0])
        biases = tuple(_rows(bias, own) for bias in weight.biases)
        return replace(
            weight, gate=_rows(weight.gate, own), up=_rows(weight.up, own), biases=biases
        )

    def _mixture(self, mixture: Mixture) -> Mixture:
        """Every rank has a part of every expert, so they are equally busy whichever are chosen."""
        experts = tuple(
            Expert(self._gated_linear(expert.gate_up), self._linear(expert.down))
            for expert in mixture.experts
        )
        return replace(mixture, experts=experts)

    def _attention(self, layer: Attention) -> Attention:
        return replace(layer, num_heads=layer.num_heads // self._size)

    def _with_inputs(self, weight: Linear, own: range) -> Linear:
        parts = tuple(columns_of(part, own.start, own.stop) for part in weight.parts)
        # The bias must come into the ranks' sum once.
        return replace(weight, parts=parts, biases=() if self._rank else weight.biases)

    def _columns(self, total: int) -> range:
        return range(*cut(total, self._size)[self._rank : self._rank + 2])

    def _query_heads(self, width: int) -> range:
        each = width // self._size
        return range(self._rank * each, (self._rank + 1) * each)

    def _kv_heads(self, width: int) -> range:
        """With fewer heads than ranks, neighbouring ranks have the same one."""
        whole, own = next(
            pair
            for pair in zip(self._whole.cache_specs, self.cache_specs, strict=True)
            if pair[0].num_kv_heads * pair[0].head_size == width
        )
        first = self._rank * whole.num_kv_heads // self._size
        return range(first * own.head_size, (first + own.num_kv_heads) * own.head_size)


def _rows(source: TensorSource, own: range) -> TensorSource:
    return rows_of(source, own.start, own.stop)


def _with_outputs(weight: Linear, owns: Sequence[range]) -> Linear:
    parts = tuple(_rows(part, own) for part, own in zip(weight.parts, owns, strict=True))
    return replace(weight, parts=parts, biases=tuple(map(_rows, weight.biases, owns)))


class _ShardedOps(Generic[Tensor]):
    """Implements `ops.Ops` for the whole model with a backend's ops for one part."""

    def __init__(self, ops: RankOps[Tensor], model: ShardedModel) -> None:
        self._ops = ops
        self._model = model

    def embed(self, table: Linear, scale: float = 1.0) -> Tensor:
        return self._ops.sum_over_ranks(self._ops.embed(self._model.part_of(table), scale))

    def add_positions(self, x: Tensor, table: Linear) -> Tensor:
        return self._ops.add_positions(x, table)

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._ops.norm(x, norm)

    def post_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        return self._ops.post_norm(x, norm, residual)

    def linear(self, x: Tensor, weight: Linear, residual: Tensor | None = None) -> Tensor:
        part = self._model.part_of(weight)
        if weight.role in ("attention_output", "mlp_down"):
            return self._ops.sum_over_ranks(self._ops.linear(x, part), residual)
        return self._ops.linear(x, part, residual)

    def gated_linear(self, x: Tensor, weight: GatedLinear) -> Tensor:
        return self._ops.gated_linear(x, self._model.part_of(weight))

    def experts(self, x: Tensor, mixture: Mixture, residual: Tensor | None = None) -> Tensor:
        part = self._model.part_of(mixture)
        return self._ops.sum_over_ranks(self._ops.experts(x, part), residual)

    def attention(self, qkv: Tensor, layer: Attention, outputs_only: bool = False) -> Tensor:
        return self._ops.attention(qkv, self._model.part_of(layer), outputs_only)

    def output_rows(self, x: Tensor) -> Tensor:
        return self._ops.output_rows(x)

    def head(self, x: Tensor, weight: Linear, cap: float | None = None) -> None:
        self._ops.head(x, self._model.part_of(weight), cap)
