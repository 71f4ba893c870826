"""Turns a decoder whose layers are plain attention and MLPs into an encoder, causal or not."""

from dataclasses import replace
from functools import partial
from typing import Any

from ebbtide.models.config import Config
from ebbtide.models.decoder import DecoderSpec, LayerSpec
from ebbtide.models.layers.attention import AttentionSpec, LayerPlace
from ebbtide.models.layers.embeddings import NormedEmbeddings
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import NormSpec
from ebbtide.models.pooling.backbone import Backbone, Classifier, EncoderLayer
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.attention import Attention
from ebbtide.ops.encoder import EncoderAttention
from ebbtide.ops.trace import MatMul, Op
from ebbtide.weights.json_files import is_whole_number

SCORE = Name("score", "cls.output")


def is_causal(stated: dict[str, Any]) -> bool:
    """Takes the keys that say so out of a config. A window becomes one more than its reach."""
    is_halved = stated.get("use_bidirectional_attention") is True  # EmbeddingGemma's
    if not is_halved and stated.get("is_causal") is not False:
        return True
    stated.pop("use_bidirectional_attention", None)
    stated.pop("is_causal", None)
    if is_whole_number(window := stated.get("sliding_window", "")):
        stated["sliding_window"] = (window // 2 if is_halved else window) + 1
    return False


def backbone_of(config: Config, decoder: DecoderSpec, causal: bool) -> Backbone:
    after_layers = list(decoder.after_layers)
    if after_layers and isinstance(last := after_layers[-1], NormSpec):
        after_layers[-1] = NormedEmbeddings(last)
    other_heads = [
        rf"{name}\..*" for head in (*decoder.names.heads, SCORE) for name in head[:2] if name
    ]
    return Backbone(
        prefixes=decoder.names.prefixes,
        embedding=decoder.names.embedding,
        layer_name=decoder.names.layers,
        vocab_size=decoder.vocab_size,
        width=decoder.embedding_size,
        context=decoder.context,
        before_layers=decoder.before_layers,
        layers=[_layer(config, decoder, each, causal) for each in decoder.layers],
        after_layers=after_layers,
        sequence_head=Classifier([], SCORE, has_bias=False, pooling="last"),
        token_head=Classifier([], SCORE, config.boolean("token_classification_bias", True)),
        other_heads="|".join(filter(None, [*other_heads, decoder.names.passed_over])),
        pooling="last" if causal else "mean",
        embedding_scale=decoder.embedding_scale,
        block_scale=decoder.block_scale,
    )


def _layer(config: Config, decoder: DecoderSpec, layer: LayerSpec, causal: bool) -> EncoderLayer:
    mixer, mlp = layer.mixer, layer.feed_forward
    is_plain = not (decoder.layer_inputs or layer.scalar) and layer.kv_source is None
    if not (is_plain and isinstance(mixer, AttentionSpec) and isinstance(mlp, MlpSpec)):
        raise _refusal(config)
    attention = partial(_attend, config, mixer, causal)
    return EncoderLayer(attention, mlp, layer.mixer_norms, layer.feed_forward_norms)


def _attend(config: Config, mixer: AttentionSpec, causal: bool, tensors: Tensors, x: Op) -> MatMul:
    output = mixer(tensors, x, LayerPlace(group=0, layer=0, is_last=False))
    cached = output.x
    assert isinstance(cached, Attention)
    if cached.gate or cached.sinks or cached.query_scale or cached.kv_in_row != "keys_and_values":
        raise _refusal(config)
    window, norms = cached.cache.sliding_window, cached.qk_norms
    attended = EncoderAttention(
        cached.qkv,
        num_heads=cached.num_heads,
        num_kv_heads=cached.cache.num_kv_heads,
        head_size=cached.cache.head_size,
        scale=cached.scale,
        causal=causal,
        reach=None if window is None else window - 1,
        rope=cached.rope,
        qk_norms=(norms[0], norms[1]) if norms else None,
        value_norm_epsilon=cached.value_norm_epsilon,
        softcap=cached.softcap,
    )
    return replace(output, x=attended)


def _refusal(config: Config) -> Exception:
    return config.error(
        f"{config.architecture} cannot embed or classify: that takes plain attention and an MLP in "
        "every layer, as Llama, Mistral, Qwen2, Qwen3 and Gemma 3 have. To generate text with it, "
        "pass --runner generate."
    )
