"""An encoder's ops on float rows that no product can take into its epilogue.

Gemma 4's tower clamps the input and the result of each matrix, so it fuses none of them.
"""

from dataclasses import dataclass
from functools import cached_property

from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Parameter


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Op):
    name = "clamp"
    x: Op  # may be rounded for products
    bounds: Parameter  # the least value and the greatest


@dataclass(frozen=True, eq=False, repr=False)
class Multiply(Op):
    name = "multiply"
    left: Op
    right: Op


@dataclass(frozen=True, eq=False, repr=False)
class Standardize(Op):
    """(x - mean) * scale, with one of each for a column."""

    name = "standardize"
    x: Op
    mean: Parameter
    scale: Parameter


@dataclass(frozen=True, eq=False, repr=False)
class JoinColumns(Op):
    """Rows side by side."""

    name = "join columns"
    parts: tuple[Op, ...]

    @cached_property
    def width(self) -> int:
        return sum(part.width for part in self.parts)
