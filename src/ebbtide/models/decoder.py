"""A decoder as a family describes it, and its tracing into a `Model`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

from ebbtide.models.layers.attention import LayerPlace
from ebbtide.models.layers.layer_inputs import LayerInputs, LayerInputsSpec
from ebbtide.models.layers.norms import Block, BlockNorms, NormSpec
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops import Model
from ebbtide.ops.trace import (
    Concat,
    Embed,
    HiddenInput,
    HiddenOutput,
    LmHead,
    MatMul,
    Op,
    OutputRows,
    PostNorm,
    PreNorm,
    Scale,
    trace,
)
from ebbtide.ops.vision import ImageInput
from ebbtide.ops.weights import Linear, Norm, Parameter, ShardAxis
from ebbtide.types.cache import CacheSpec, RecurrentStateSpec
from ebbtide.weights.checkpoint import Checkpoint, StoredCheckpoint

Stage: TypeAlias = Callable[[Tensors, Op], Op]
FeedForward: TypeAlias = Block


class Mixer(Protocol):
    """The block of a layer through which tokens see earlier ones."""

    @property
    def cache(self) -> CacheSpec:
        """Of this one layer. Layers with equal specs form a cache group."""

    @property
    def output(self) -> Name: ...

    def __call__(self, tensors: Tensors, x: Op, place: LayerPlace) -> MatMul: ...


@dataclass(frozen=True)
class LayerSpec:
    """In some families a layer has only one of the two blocks."""

    mixer: Mixer | None
    feed_forward: FeedForward | None
    mixer_norms: BlockNorms
    feed_forward_norms: BlockNorms
    kv_source: int | None = None  # the earlier layer whose KV the mixer reads, having none itself
    scalar: Name | None = None  # the whole name of one number, which multiplies the layer's result


class DecoderNames(NamedTuple):
    """Of several spellings in safetensors, the first is the usual one."""

    prefixes: tuple[str, ...]  # of all but the head; a bare model's checkpoint has a shorter one
    embedding: Name
    layers: Name
    heads: tuple[Name, ...] = (Name("lm_head", "output"),)
    passed_over: str | None = None  # a regular expression for whole names


@dataclass(frozen=True)
class MtpSpec:
    """A multi-token prediction head. It joins a token's embedding to the decoder's normed result
    for the token before, and its layers predict the next one through the decoder's output head.

    Safetensors has its tensors under `mtp.`, and GGUF as one more block.
    """

    embedding_norm: NormSpec
    hidden_norm: NormSpec
    projection: Name
    layers: Sequence[LayerSpec]
    final_norm: NormSpec
    num_in_config: int  # but transformers keeps the key when it saves a model without the head


class _CacheGroups:
    """Numbers the layers within their groups. Recurrent state is the last group."""

    def __init__(self, layers: Sequence[LayerSpec]) -> None:
        caches = dict.fromkeys(layer.mixer.cache for layer in layers if layer.mixer)
        self._groups = sorted(
            caches,
            key=lambda spec: (isinstance(spec, RecurrentStateSpec), spec.sliding_window or 0),
        )
        self._num_layers = Counter[CacheSpec]()

    def place(self, cache: CacheSpec, is_last: bool) -> LayerPlace:
        self._num_layers[cache] += 1
        return LayerPlace(self._groups.index(cache), self._num_layers[cache] - 1, is_last)

    @property
    def specs(self) -> tuple[CacheSpec, ...]:
        return tuple(replace(spec, num_layers=self._num_layers[spec]) for spec in self._groups)


@dataclass(frozen=True)
class DecoderSpec:
    names: DecoderNames
    vocab_size: int
    context: int  # tokens
    embedding_size: int
    tied_embeddings: bool
    layers: Sequence[LayerSpec]  # at least one has a mixer
    before_layers: Sequence[Stage] = ()
    after_layers: Sequence[Stage] = ()
    embedding_scale: float = 1.0
    block_scale: float = 1.0  # multiplies what each block adds to the residual stream
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    mtp: MtpSpec | None = None
    layer_inputs: LayerInputsSpec | None = None
    bidirectional_layers: frozenset[int] = frozenset()  # where an image's tokens see one another
    num_image_parts: int = 0  # set with a tower: the embedding, and one for each deepstack layer

    def trace(self, checkpoint: Checkpoint, with_mtp: bool = False) -> Model:
        """Takes every tensor, and sees that none is left over."""
        if self.names.passed_over is not None:
            checkpoint.pass_over(self.names.passed_over)
        tensors = self._under_prefix(Tensors(checkpoint))
        # The head's last input is kept with the recurrent state.
        has_state = any(
            isinstance(each.mixer.cache, RecurrentStateSpec) for each in self.layers if each.mixer
        )
        mtp_tensors = self._mtp_tensors(checkpoint) if with_mtp and has_state else None
        mtp = self.mtp if mtp_tensors else None
        table, head = self._take_embeddings(tensors)
        groups = _CacheGroups([*self.layers, *(mtp.layers if mtp else ())])

        x = self._embed(table)
        for stage in self.before_layers:
            x = stage(tensors, x)
        own = [tensors.layer(self.names.layers, index) for index in range(len(self.layers))]
        inputs = self.layer_inputs.take(tensors, x, len(own)) if self.layer_inputs else None
        x = self._through(
            self.layers, own, x, groups, mtp is not None, inputs, self.num_image_parts
        )
        mtp_ops: Sequence[Op] = ()
        if mtp and mtp_tensors:
            (final_norm,) = self.after_layers
            assert isinstance(final_norm, NormSpec)
            ops = self._with_hidden_output(x, final_norm.take(tensors, x.width), head)
            mtp_ops = self._trace_mtp(mtp, mtp_tensors, table, head, groups)
        else:
            for stage in self.after_layers:
                x = stage(tensors, x)
            ops = trace(LmHead(x, head, self.logit_softcap, self.logit_scale))
        if inputs:
            ops = trace(inputs.projected, *ops)
        if self.mtp is not None:  # a head that is not to draft, or those after the first
            first = len(self.layers)
            blocks = "|".join(map(str, range(first, first + max(self.mtp.num_in_config, 1))))
            checkpoint.pass_over(rf"((model\.)?mtp|blk\.({blocks}))\..*")
        checkpoint.finish()
        model = Model(ops, groups.specs, self.vocab_size, self.context, mtp_ops=mtp_ops)
        return model.with_max_drafts(0)

    def _embed(self, table: Linear) -> Op:
        embedded = Embed(table, self.embedding_scale)
        return ImageInput(embedded) if self.num_image_parts else embedded

    def _through(
        self,
        layers: Sequence[LayerSpec],
        tensors: Sequence[Tensors],
        x: Op,
        groups: _CacheGroups,
        keeps_all_rows: bool = False,
        inputs: LayerInputs | None = None,
        num_image_parts: int = 0,
    ) -> Op:
        last = max(at for at, layer in enumerate(layers) if layer.mixer and layer.kv_source is None)
        places: dict[int, LayerPlace] = {}
        for index, (layer, own) in enumerate(zip(layers, tensors, strict=True)):
            if layer.mixer:
                is_last = index >= last and not keeps_all_rows
                if layer.kv_source is None:
                    place = places[index] = groups.place(layer.mixer.cache, is_last)
                else:
                    place = places[layer.kv_source]._replace(is_last=is_last)
                mixer = partial(layer.mixer, place=place)
                x = layer.mixer_norms.around(mixer, own, x, self.block_scale)
            if layer.feed_forward:
                x = layer.feed_forward_norms.around(layer.feed_forward, own, x, self.block_scale)
            if inputs:
                x = inputs.finish_layer(own, x, index)
            if layer.scalar:
                x = Scale(x, Parameter((own.take(layer.scalar, 1),)))
            if index + 1 < num_image_parts:
                x = ImageInput(x, part=index + 1)
        return x

    def _with_hidden_output(self, x: Op, norm: Norm, head: Linear) -> tuple[Op, ...]:
        """The head has a norm op of its own, so that its logits are those of a pass without MTP."""
        normed = PreNorm(x if x.outputs_only else OutputRows(x), norm)
        logits = LmHead(normed, head, self.logit_softcap, self.logit_scale)
        return trace(HiddenOutput(PostNorm(x, norm)), logits)

    def _trace_mtp(
        self, mtp: MtpSpec, tensors: Tensors, table: Linear, head: Linear, groups: _CacheGroups
    ) -> tuple[Op, ...]:
        width = self.embedding_size
        joined = Concat(
            PreNorm(self._embed(table), mtp.embedding_norm.take(tensors, width)),
            PreNorm(HiddenInput(width), mtp.hidden_norm.take(tensors, width)),
        )
        x: Op = MatMul(joined, tensors.linear([mtp.projection], [width], 2 * width))
        own = [
            tensors if tensors.is_gguf else tensors.layer(self.names.layers, index)
            for index in range(len(mtp.layers))
        ]
        x = self._through(mtp.layers, own, x, groups)
        return self._with_hidden_output(x, mtp.final_norm.take(tensors, width), head)

    def _mtp_tensors(self, checkpoint: Checkpoint) -> Tensors | None:
        """None if the checkpoint has no head. One that stores nothing has whatever is asked for."""
        if self.mtp is None:
            return None
        if not isinstance(checkpoint, StoredCheckpoint):
            return Tensors(checkpoint, "mtp.")
        prefixes = ("mtp.", "model.mtp.", f"blk.{len(self.layers)}.")
        choices = (Tensors(checkpoint, prefix) for prefix in prefixes)
        return next((each for each in choices if each.has(self.mtp.projection)), None)

    def _under_prefix(self, whole: Tensors) -> Tensors:
        if whole.is_gguf:
            return whole
        choices = [replace(whole, prefix=prefix) for prefix in self.names.prefixes]
        index, mixer = next((at, each.mixer) for at, each in enumerate(self.layers) if each.mixer)
        return max(choices, key=lambda each: each.layer(self.names.layers, index).has(mixer.output))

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
