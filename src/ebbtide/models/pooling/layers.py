"""The parts that families of encoders share."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.encoder import POSITIONS, Activate, AddTableRows, EncoderAttention, RelativeBias
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Activation, Linear, Role, Rope
from ebbtide.types.pooling import TOKEN_TYPES

HeadActivation: TypeAlias = Activation | Literal["tanh", "sigmoid"]


@dataclass(frozen=True)
class SelfAttention:
    """Every token sees those before and after it."""

    qkv: tuple[Name, ...]  # three tensors, or one that stacks them
    output: Name
    num_heads: int
    head_size: int
    has_bias: bool = True
    rope: Rope | None = None
    reach: int | None = None  # in tokens, to either side
    relative_bias: RelativeBias | None = None

    def __call__(self, tensors: Tensors, x: Op) -> MatMul:
        width = self.num_heads * self.head_size
        qkv = tensors.linear(self.qkv, [width] * 3, x.width, "qkv", has_bias=self.has_bias)
        attended = EncoderAttention(
            MatMul(x, qkv),
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
            reach=self.reach,
            rope=self.rope,
            relative_bias=self.relative_bias,
        )
        role: Role = "attention_output"
        output = tensors.linear([self.output], [x.width], width, role, has_bias=self.has_bias)
        return MatMul(attended, output)


@dataclass(frozen=True)
class EmbeddingTable:
    """Adds a learned row for each token's position, or for its type."""

    name: Name
    num_rows: int
    ids: str

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        table = tensors.weight(self.name, self.num_rows, x.width)
        return AddTableRows(x, Linear((table,), role="positions"), self.ids)


def positions(num_rows: int) -> EmbeddingTable:
    return EmbeddingTable(
        Name("embeddings.position_embeddings", "position_embd"), num_rows, POSITIONS
    )


def token_types(num_rows: int) -> EmbeddingTable:
    return EmbeddingTable(
        Name("embeddings.token_type_embeddings", "token_types"), num_rows, TOKEN_TYPES
    )


@dataclass(frozen=True)
class Dense:
    """A matrix of a head, and its activation."""

    name: Name
    width: int
    activation: HeadActivation | None = None
    has_bias: bool = True

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        weight = tensors.linear([self.name], [self.width], x.width, "pooler", None, self.has_bias)
        product = MatMul(x, weight)
        return product if self.activation is None else Activate(product, self.activation)
