"""BERT, and the parts of it that most other encoders keep: MiniLM, E5, BGE and many more."""

from collections.abc import Sequence
from typing import Any

from ebbtide.models.config import Config
from ebbtide.models.decoder import Stage
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.embeddings import NormedEmbeddings
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import Block, BlockNorms, NormSpec
from ebbtide.models.pooling import layers
from ebbtide.models.pooling.backbone import Backbone, Classifier, EncoderFamily, EncoderLayer
from ebbtide.models.pooling.layers import Dense, SelfAttention
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.trace import Op

MAX_TOKEN_TYPES = 256
CLASSIFIER = Name("classifier", "cls.output")
HARMLESS_KEYS = (
    *("attention_probs_dropout_prob", "hidden_dropout_prob", "classifier_dropout"),
    *("tie_word_embeddings", "output_past", "directionality", "position_ids"),
    *("pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers"),
    *("pooler_size_per_head", "pooler_type"),
)
DEFAULTS = {"hidden_act": "gelu", "type_vocab_size": 2}
_OTHER_HEADS = r"(\w+\.)?pooler\..*|(cls|classifier|lm_head|qa_outputs)\..*"


def norm(config: Config, name: Name) -> NormSpec:
    return NormSpec(name, config.number("layer_norm_eps", 0, 1, default=1e-12), "layer")


def attention(config: Config, qkv: Sequence[str], output: str) -> SelfAttention:
    """Takes the names in safetensors."""
    names = tuple(Name(name, f"attn_{part}") for name, part in zip(qkv, "qkv", strict=True))
    return SelfAttention(names, Name(output, "attn_output"), config.num_heads, config.head_size)


def mlp(config: Config) -> MlpSpec:
    return MlpSpec(
        up=(Name("intermediate.dense", "ffn_up"),),
        down=Name("output.dense", "ffn_down"),
        width=config.width("intermediate_size"),
        activation=config.activation(),
        gated=False,
        has_bias=True,
    )


def layer(config: Config, blocks: tuple[Block, Block], norms: tuple[str, str]) -> EncoderLayer:
    """With a LayerNorm after each residual sum, which safetensors has under these names."""
    first = norm(config, Name(norms[0], "attn_output_norm"))
    second = norm(config, Name(norms[1], "layer_output_norm"))
    return EncoderLayer(*blocks, BlockNorms(on_sum=first), BlockNorms(on_sum=second))


def backbone(config: Config, prefix: str, each: EncoderLayer, num_token_types: int) -> Backbone:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    embeddings: list[Stage] = [layers.token_types(num_token_types)] if num_token_types else []
    embeddings.append(layers.positions(config.context))
    embeddings.append(
        NormedEmbeddings(norm(config, Name("embeddings.LayerNorm", "token_embd_norm")))
    )
    return Backbone(
        prefixes=("", prefix),
        embedding=Name("embeddings.word_embeddings", "token_embd"),
        layer_name=Name("encoder.layer", "blk"),
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        context=config.context,
        before_layers=embeddings,
        layers=[each] * config.num_layers,
        sequence_head=Classifier([pooler(config, prefix)], CLASSIFIER),
        token_head=Classifier([], CLASSIFIER),
        other_heads=_OTHER_HEADS,
        num_token_types=num_token_types,
    )


def pooler(config: Config, *prefixes: str) -> Stage:
    """The one part of a head that lies under the backbone's prefix."""
    names = [Name(f"{prefix}pooler.dense", "cls") for prefix in (*prefixes, "")]

    def take(tensors: Tensors, x: Op) -> Op:
        return Dense(max(names, key=tensors.has), config.hidden_size, "tanh")(tensors, x)

    return take


def read(config: Config, prefix: str = "bert.") -> Backbone:
    qkv = [f"attention.self.{part}" for part in ("query", "key", "value")]
    blocks = attention(config, qkv, "attention.output.dense"), mlp(config)
    each = layer(config, blocks, ("attention.output.LayerNorm", "output.LayerNorm"))
    return backbone(config, prefix, each, config.integer("type_vocab_size", 0, MAX_TOKEN_TYPES))


def gguf_config(keys: GgufKeys, epsilon: float | None = None) -> dict[str, Any]:
    types = keys.model.tensors.get("token_types.weight")
    return {
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": keys.count("attention.head_count"),
        "max_position_embeddings": keys.count("context_length"),
        "layer_norm_eps": keys.number("attention.layer_norm_epsilon", epsilon),
        # A table of one row is stored as a vector.
        "type_vocab_size": 0 if types is None else (1, *types.shape)[-2],
    }


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    """RoBERTa goes by this name too, without its positions' offset, and so does DistilBERT."""
    if keys.has_tensor("cls.output.weight") and not keys.has_tensor("cls.weight"):
        raise keys.model.fields().error(
            "its classifier lacks the pooler's matrix, which llama.cpp's converter drops, and "
            "would give wrong scores. Use the source model's safetensors."
        )
    config = gguf_config(keys)
    if config["type_vocab_size"]:
        return config
    del config["type_vocab_size"], config["layer_norm_eps"]
    return config | {"model_type": "distilbert"}


FAMILY = EncoderFamily(
    read,
    context=512,
    defaults=DEFAULTS,
    harmless_keys=HARMLESS_KEYS,
    theta=None,
    read_gguf=read_gguf,
)
