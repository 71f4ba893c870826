"""The layers of a plain vision transformer, which SigLIP and Qwen3-VL share."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ebbtide.models.config import MAX_HEAD_SIZE, MAX_HEADS
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.models.towers.spec import VisionFields
from ebbtide.ops.encoder import EncoderAttention
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Activation, Rope

GGUF_LAYERS = "blk"


def project(
    tensors: Tensors,
    name: Name,
    x: Op,
    width: int,
    has_bias: bool = True,
    activation: Activation | None = None,
) -> MatMul:
    weight = tensors.linear([name], [width], x.width, "tower", has_bias=has_bias)
    return MatMul(x, replace(weight, activation=activation))


def layer_norm(name: Name, epsilon: float) -> NormSpec:
    return NormSpec(name, epsilon, "layer")


def read_heads(vision: VisionFields, key: str) -> int:
    width, num_heads = vision.width("hidden_size"), vision.integer(key, 1, MAX_HEADS)
    if width % num_heads or width // num_heads > MAX_HEAD_SIZE:
        expected = f"a divisor of hidden_size that gives heads of at most {MAX_HEAD_SIZE:,}"
        raise vision.wrong(key, expected)
    return num_heads


class LayerNames(NamedTuple):
    qkv: tuple[Name, ...]  # three tensors, or one that stacks them
    output: Name
    up: Name
    down: Name
    attention_norm: Name
    mlp_norm: Name


@dataclass(frozen=True)
class VitLayer:
    """Attention and an MLP, each after a LayerNorm, and with biases throughout."""

    names: LayerNames
    num_heads: int
    mlp_width: int
    activation: Activation
    epsilon: float
    rope: Rope | None = None

    def __call__(self, tensors: Tensors, x: Op) -> Op:
        blocks = (self.names.attention_norm, self._attention), (self.names.mlp_norm, self._mlp)
        for norm, block in blocks:
            x = BlockNorms(layer_norm(norm, self.epsilon)).around(block, tensors, x, scale=1)
        return x

    def _attention(self, tensors: Tensors, x: Op) -> MatMul:
        qkv = tensors.linear(self.names.qkv, [x.width] * 3, x.width, "tower", has_bias=True)
        head_size = x.width // self.num_heads
        attended = EncoderAttention(
            MatMul(x, qkv),
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_size=head_size,
            scale=head_size**-0.5,
            rope=self.rope,
        )
        return project(tensors, self.names.output, attended, x.width)

    def _mlp(self, tensors: Tensors, x: Op) -> MatMul:
        inner = project(tensors, self.names.up, x, self.mlp_width, activation=self.activation)
        return project(tensors, self.names.down, inner, x.width)
