"""An encoder as a family describes it, and its tracing up to the last hidden state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ebbtide.models.config import Config, ConfigRules
from ebbtide.models.decoder import Stage
from ebbtide.models.layers.norms import Block, BlockNorms
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.encoder import PoolKind
from ebbtide.ops.trace import Embed, Op
from ebbtide.ops.weights import Linear
from ebbtide.weights.checkpoint import Checkpoint


class EncoderLayer(NamedTuple):
    attention: Block
    feed_forward: Block
    attention_norms: BlockNorms
    feed_forward_norms: BlockNorms


class Classifier(NamedTuple):
    """A family's head, up to its last matrix. Its tensors lie outside the backbone's prefix."""

    stages: Sequence[Stage]
    output: Name
    has_bias: bool = True
    pooling: PoolKind = "cls"  # for a sequence's label


@dataclass(frozen=True)
class Backbone:
    prefixes: tuple[str, ...]  # in safetensors; a bare model's checkpoint has the empty one
    embedding: Name
    layer_name: Name
    vocab_size: int
    width: int
    context: int  # tokens
    before_layers: Sequence[Stage]
    layers: Sequence[EncoderLayer]
    sequence_head: Classifier
    token_head: Classifier
    other_heads: str  # a regular expression for the tensors of any head that it may be saved with
    after_layers: Sequence[Stage] = ()  # their result is not rounded for products
    pooling: PoolKind = "cls"  # for an embedding, where the checkpoint does not say
    num_token_types: int = 0
    # If set, tokens of this id have it as their position too, and the others count on from it.
    padding_id: int | None = None
    embedding_scale: float = 1.0
    block_scale: float = 1.0

    @property
    def fits_float16(self) -> bool:
        """As `Model.fits_float16`."""
        return not any(layer.attention_norms.on_output for layer in self.layers)

    def tensors_in(self, checkpoint: Checkpoint) -> Tensors:
        whole = Tensors(checkpoint)
        if whole.is_gguf:
            return whole
        choices = [replace(whole, prefix=prefix) for prefix in self.prefixes]
        return max(choices, key=lambda each: each.has(self.embedding))

    def trace(self, tensors: Tensors) -> Op:
        table = tensors.weight(self.embedding, self.vocab_size, self.width)
        x: Op = Embed(Linear((table,), role="vocabulary"), self.embedding_scale)
        for stage in self.before_layers:
            x = stage(tensors, x)
        for index, layer in enumerate(self.layers):
            own = tensors.layer(self.layer_name, index)
            x = layer.attention_norms.around(layer.attention, own, x, self.block_scale)
            x = layer.feed_forward_norms.around(layer.feed_forward, own, x, self.block_scale)
        for stage in self.after_layers:
            x = stage(tensors, x)
        return x


@dataclass(frozen=True)
class EncoderFamily(ConfigRules):
    read: Callable[[Config], Backbone]
    # Keys of its older configs, each with the key that `read` asks for. The latter wins.
    older_keys: Mapping[str, str] = field(default_factory=dict)

    def respelled(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        older = {new: stated[old] for old, new in self.older_keys.items() if old in stated}
        return older | {key: each for key, each in stated.items() if key not in self.older_keys}
