"""The op types, and the tracing of a forward pass into a list of them.

An op stands for its own result, of [rows, width] values, and names its inputs by holding their ops.
Rows are the step's tokens, or only those whose logits are needed. An op with a `residual` adds its
result to that, in place.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import ClassVar, Self

from ebbtide.ops.weights import Linear, Norm, Parameter, Weight


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """Inputs and weights are found among the fields. By default the result is like input 0."""

    name: ClassVar[str]  # in profiles and errors

    @cached_property
    def inputs(self) -> tuple["Op", ...]:
        return tuple(each for each in self._values if isinstance(each, Op))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(each for each in self._values if isinstance(each, Weight))

    @cached_property
    def width(self) -> int:
        return self.inputs[0].width

    @cached_property
    def outputs_only(self) -> bool:
        """Whether it has only the rows whose logits are needed."""
        return bool(self.inputs) and self.inputs[0].outputs_only

    @property
    def overwrites(self) -> "Op | None":
        """The input whose memory takes the result. No later op may read it."""
        return getattr(self, "residual", None)

    @property
    def only_feeds_products(self) -> bool:
        """If so, a backend may round the result as it does the inputs of a product."""
        return False

    @property
    def products(self) -> Iterable[Linear]:
        """The matrices that one row is multiplied by, for the roofline."""
        return ()

    def sharded(self, num_ranks: int) -> Self:
        """With one rank's sizes. Its weights are cut as they declare, and not here."""
        return self

    @cached_property
    def _values(self) -> list[object]:
        return list(_flattened(getattr(self, field.name) for field in fields(self)))


def _flattened(values: Iterable[object]) -> Iterator[object]:
    for value in values:
        yield from _flattened(value) if isinstance(value, tuple) else (value,)


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    """Looks up the step's tokens, and multiplies by `scale`. Outside a shard they are zeros."""

    name = "embed"
    table: Linear
    scale: float = 1.0

    @cached_property
    def width(self) -> int:
        return self.table.num_inputs


@dataclass(frozen=True, eq=False, repr=False)
class HiddenInput(Op):
    """The step's `hidden_input`: rows that another model made, such as an MTP head's target."""

    name = "hidden input"
    size: int

    @cached_property
    def width(self) -> int:
        return self.size


@dataclass(frozen=True, eq=False, repr=False)
class HiddenOutput(Op):
    """Passes `x` on, and copies it to the step's `hidden_output`, if the step has one.

    `x` must not be rounded for products: for normed rows, it is a `PostNorm`.
    """

    name = "hidden output"
    x: Op

    @property
    def overwrites(self) -> Op:
        return self.x


@dataclass(frozen=True, eq=False, repr=False)
class AddPositions(Op):
    """Adds the table's row for each token's position."""

    name = "add positions"
    residual: Op
    table: Linear


@dataclass(frozen=True, eq=False, repr=False)
class PreNorm(Op):
    name = "norm"
    only_feeds_products = True
    x: Op
    norm: Norm


@dataclass(frozen=True, eq=False, repr=False)
class PostNorm(Op):
    """A norm that yields the residual stream."""

    name = "post norm"
    x: Op
    norm: Norm
    residual: Op | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Scale(Op):
    """Multiplies the residual stream by one number, in place."""

    name = "layer scalar"
    residual: Op
    factor: Parameter


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Op):
    """Two normed rows side by side, as the input of one product."""

    name = "concat"
    only_feeds_products = True
    left: PreNorm
    right: PreNorm

    @cached_property
    def width(self) -> int:
        return self.left.width + self.right.width


@dataclass(frozen=True, eq=False, repr=False)
class MatMul(Op):
    name = "linear"
    x: Op
    weight: Linear
    residual: Op | None = None
    scale: float = 1.0  # multiplies the product and its bias, and not the residual

    @cached_property
    def width(self) -> int:
        return self.weight.num_outputs

    @property
    def only_feeds_products(self) -> bool:
        return self.weight.activation is not None

    @property
    def products(self) -> Iterable[Linear]:
        return (self.weight,)


@dataclass(frozen=True, eq=False, repr=False)
class OutputRows(Op):
    """Keeps the rows whose logits are needed."""

    name = "output rows"
    outputs_only = True
    x: Op

    @property
    def only_feeds_products(self) -> bool:
        return self.x.only_feeds_products


@dataclass(frozen=True, eq=False, repr=False)
class AllReduce(Op):
    """Gives every rank the same sum of their `x`, which it uses up."""

    name = "sum over ranks"
    x: Op
    residual: Op | None = None

    @property
    def overwrites(self) -> Op:
        return self.residual or self.x


@dataclass(frozen=True, eq=False, repr=False)
class LmHead(Op):
    """Ends the pass: makes the output rows' logits, gathers any shards, and samples."""

    name = "output head"
    x: Op
    weight: Linear
    softcap: float | None = None  # a logit l becomes softcap * tanh(l / softcap)
    scale: float = 1.0  # multiplies the logits, before any softcap

    @property
    def products(self) -> Iterable[Linear]:
        return (self.weight,)


def trace(*results: Op) -> tuple[Op, ...]:
    """Lists `results` and all that they need, each op after its inputs, depth first."""
    listed: dict[Op, None] = {}
    stack = list(reversed(results))
    while stack:
        if missing := [each for each in stack[-1].inputs if each not in listed]:
            stack += reversed(missing)
        else:
            listed[stack.pop()] = None
    return tuple(listed)


def count_weights(ops: Iterable[Op]) -> tuple[int, int]:
    """Those of all the products' matrices, and those that one token meets."""
    in_all = active = 0
    for op in ops:
        if op.products:
            in_all += sum(each.num_weights for each in op.weights if isinstance(each, Linear))
            active += sum(each.num_weights for each in op.products)
    return in_all, active


def fits_float16(ops: Iterable[Op]) -> bool:
    """Whether their activations do. Where a norm stands between a block and the residual, training
    did not keep the block's outputs small, and they pass 65,504."""
    return not any(isinstance(op, PostNorm) and op.residual for op in ops)
