"""What some models do between the embeddings and the layers."""

from dataclasses import dataclass

from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.trace import AddPositions, MatMul, Op, PostNorm
from ebbtide.ops.weights import Linear
from ebbtide.weights.views import rows_of


@dataclass(frozen=True)
class LearnedPositions:
    name: Name
    context: int
    first_row: int = 0  # that of position 0

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        num_rows = self.first_row + self.context
        table = rows_of(tensors.weight(self.name, num_rows, x.width), self.first_row, num_rows)
        return AddPositions(x, Linear((table,), role="positions"))


@dataclass(frozen=True)
class Projection:
    name: Name
    width: int

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        return MatMul(x, tensors.linear([self.name], [self.width], x.width))


@dataclass(frozen=True)
class NormedEmbeddings:
    norm: NormSpec

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        return PostNorm(x, self.norm.take(tensors, x.width))
