"""A decoder as a family describes it, and its tracing into a `Model`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from ebbtide.models.layers.attention import LayerPlace
from ebbtide.models.layers.norms import BlockNorms
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops import Model
from ebbtide.ops.trace import Embed, LmHead, MatMul, MoE, Op, trace
from ebbtide.ops.weights import Linear, ShardAxis
from ebbtide.types.cache import KvSpec
from ebbtide.weights.checkpoint import Checkpoint

Stage: TypeAlias = Callable[[Tensors, Op], Op]


class Mixer(Protocol):
    """The block of a layer through which tokens see earlier ones."""

    @property
    def cache(self) -> KvSpec:
        """Of this one layer. Layers with equal specs form a cache group."""

    @property
    def output(self) -> Name: ...

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul: ...


@dataclass(frozen=True)
class LayerSpec:
    mixer: Mixer
    feed_forward: Callable[[Tensors, Op], MatMul | MoE]
    mixer_norms: BlockNorms
    feed_forward_norms: BlockNorms


class DecoderNames(NamedTuple):
    """Of several spellings in safetensors, the first is the usual one."""

    prefixes: tuple[str, ...]  # of all but the head; a bare model's checkpoint has a shorter one
    embedding: Name
    layers: Name
    heads: tuple[Name, ...] = (Name("lm_head", "output"),)
    passed_over: str | None = None  # a regular expression for whole names


@dataclass(frozen=True)
class DecoderSpec:
    names: DecoderNames
    vocab_size: int
    context: int  # tokens
    embedding_size: int
    tied_embeddings: bool
    layers: Sequence[LayerSpec]
    before_layers: Sequence[Stage] = ()
    after_layers: Sequence[Stage] = ()
    embedding_scale: float = 1.0
    logit_softcap: float | None = None

    def trace(self, checkpoint: Checkpoint) -> Model:
        """Takes every tensor, and sees that none is left over."""
        if self.names.passed_over is not None:
            checkpoint.pass_over(self.names.passed_over)
        tensors = self._under_prefix(Tensors(checkpoint))
        table, head = self._take_embeddings(tensors)
        caches = (layer.mixer.cache for layer in self.layers)
        groups = sorted(dict.fromkeys(caches), key=lambda spec: spec.sliding_window or 0)
        num_layers = Counter[KvSpec]()

        x: Op = Embed(table, self.embedding_scale)
        for stage in self.before_layers:
            x = stage(tensors, x)
        for index, layer in enumerate(self.layers):
            own, cache = tensors.layer(self.names.layers, index), layer.mixer.cache
            place = LayerPlace(
                groups.index(cache), num_layers[cache], index + 1 == len(self.layers)
            )
            num_layers[cache] += 1
            x = layer.mixer_norms.around(partial(layer.mixer, place=place), own, x)
            x = layer.feed_forward_norms.around(layer.feed_forward, own, x)
        for stage in self.after_layers:
            x = stage(tensors, x)
        checkpoint.finish()
        specs = tuple(replace(spec, num_layers=num_layers[spec]) for spec in groups)
        return Model(
            trace(LmHead(x, head, self.logit_softcap)), specs, self.vocab_size, self.context
        )

    def _under_prefix(self, whole: Tensors) -> Tensors:
        if whole.is_gguf:
            return whole
        choices = [replace(whole, prefix=prefix) for prefix in self.names.prefixes]
        in_every_model = self.layers[0].mixer.output
        return max(choices, key=lambda each: each.layer(self.names.layers, 0).has(in_every_model))

    def _take_embeddings(self, tensors: Tensors) -> tuple[Linear, Linear]:
        """The table and the head, which are one object if they are tied."""
        checkpoint, whole = tensors.checkpoint, replace(tensors, prefix="")
        table_name = tensors.full_name(self.names.embedding)
        head_name = whole.full_name(max(self.names.heads, key=whole.has))
        shape = (self.vocab_size, self.embedding_size)
        if self.tied_embeddings:
            table, head = checkpoint.take_tied(table_name, head_name, *shape)
        else:
            table, head = checkpoint.take(table_name, *shape), checkpoint.take(head_name, *shape)
        embedding = Linear((table,), role="vocabulary", shard_axis=ShardAxis("outputs"))
        return embedding, embedding if head is table else replace(embedding, parts=(head,))
