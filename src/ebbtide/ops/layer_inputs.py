"""Per-layer inputs: a small vector for each token and layer, made from the token alone."""

from dataclasses import dataclass
from functools import cached_property

from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Activation, Norm
from ebbtide.types.quantized import TensorSource


@dataclass(frozen=True, eq=False, repr=False)
class TableRows(Op):
    """The step's tokens' rows of a table that is never loaded, but read from its file as needed.

    Of several ranks the first reads them, and the others have zeros.
    """

    name = "per-layer embeddings"
    table: TensorSource
    image_token: int = 0  # whose row the tokens of an image get

    @cached_property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False, repr=False)
class GatedLayerInput(Op):
    """activation(gate) * (norm(projected) + table_scale * looked_up) * scale.

    `projected` and `looked_up` have every token's row, and in it a run of columns for each layer.
    """

    name = "per-layer input"
    only_feeds_products = True
    gate: Op
    projected: Op
    looked_up: Op
    layer: int
    norm: Norm
    activation: Activation
    table_scale: float
    scale: float
