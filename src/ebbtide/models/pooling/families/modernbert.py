"""ModernBERT: norms before the blocks, RoPE, a gated MLP, and windows in most layers."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.embeddings import NormedEmbeddings
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.layers.rope import MAX_CONTEXT, plain_rope
from ebbtide.models.pooling.backbone import Backbone, Classifier, EncoderFamily, EncoderLayer
from ebbtide.models.pooling.families import bert
from ebbtide.models.pooling.layers import Dense, SelfAttention
from ebbtide.models.tensors import Name

_GGUF_POOLING = {1: "mean", 2: "cls"}


def _norm(config: Config, name: Name) -> NormSpec:
    epsilon = config.number("norm_eps", 0, 1, default=1e-5)
    has_bias = config.boolean("norm_bias", False)
    return NormSpec(name, epsilon, "layer" if has_bias else "layer_without_bias")


def _layers(config: Config) -> list[EncoderLayer]:
    for key in ("rope_scaling", "rope_parameters"):
        if config.part(key).get("rope_type", "default") != "default":
            raise config.wrong(key, "plain RoPE in this architecture")
    full = SelfAttention(
        qkv=(Name("attn.Wqkv", "attn_qkv"),),
        output=Name("attn.Wo", "attn_output"),
        num_heads=config.num_heads,
        head_size=config.head_size,
        has_bias=config.boolean("attention_bias", False),
        rope=config.rope,
    )
    windowed = replace(
        full,
        rope=plain_rope(config, "rope_local_base_freq", config.head_size),
        reach=config.integer("local_attention", 2, MAX_CONTEXT, default=128) // 2,
    )
    mlp = MlpSpec(
        up=(Name("mlp.Wi", "ffn_up"),),
        down=Name("mlp.Wo", "ffn_down"),
        width=config.width("intermediate_size"),
        activation=config.activation("hidden_activation"),
        has_bias=config.boolean("mlp_bias", False),
    )
    period = config.integer("global_attn_every_n_layers", 1, MAX_CONTEXT, default=3)
    usual = [
        "sliding_attention" if at % period else "full_attention" for at in range(config.num_layers)
    ]
    blocks = {"full_attention": full, "sliding_attention": windowed}
    attention_norms = BlockNorms(_norm(config, Name("attn_norm")))
    mlp_norms = BlockNorms(_norm(config, Name("mlp_norm", "ffn_norm")))
    return [
        EncoderLayer(blocks[kind], mlp, attention_norms if index else BlockNorms(), mlp_norms)
        for index, kind in enumerate(config.layer_types(blocks, usual))
    ]


def _head(config: Config) -> Classifier:
    config.require("classifier_pooling", "cls", "mean")
    dense = Dense(
        Name("head.dense", "cls"),
        config.hidden_size,
        config.activation("classifier_activation"),
        config.boolean("classifier_bias", False),
    )
    norm = NormedEmbeddings(_norm(config, Name("head.norm", "cls.norm")))
    return Classifier([dense, norm], bert.CLASSIFIER, True, config.get("classifier_pooling", "cls"))


def read(config: Config) -> Backbone:
    head = _head(config)
    return Backbone(
        prefixes=("", "model."),
        embedding=Name("embeddings.tok_embeddings", "token_embd"),
        layer_name=Name("layers", "blk"),
        vocab_size=config.vocab_size,
        width=config.hidden_size,
        context=config.context,
        before_layers=[NormedEmbeddings(_norm(config, Name("embeddings.norm", "token_embd_norm")))],
        layers=_layers(config),
        after_layers=[NormedEmbeddings(_norm(config, Name("final_norm", "output_norm")))],
        sequence_head=head,
        token_head=head,
        other_heads=r"(head|decoder|classifier|cls)\..*",
    )


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    # The converter takes the key norm_eps for that of an RMS norm.
    config = bert.gguf_config(keys, keys.number("attention.layer_norm_rms_epsilon", 1e-5))
    del config["type_vocab_size"]
    return config | {
        "norm_eps": config["layer_norm_eps"],
        "rope_theta": keys.number("rope.freq_base", 160_000.0),
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000.0),
        "local_attention": keys.count("attention.sliding_window"),
        "global_attn_every_n_layers": keys.count("attention.sliding_window_pattern", 3),
        "hidden_activation": keys.get("hidden_activation", "gelu"),
        "classifier_activation": keys.get("classifier.activation", "gelu"),
        # Before this key, llama.cpp always took the mean.
        "classifier_pooling": _GGUF_POOLING.get(keys.count("classifier.pooling_type", 1), "none"),
    }


FAMILY = EncoderFamily(
    read,
    context=8192,
    defaults={"hidden_activation": "gelu", "classifier_activation": "gelu"},
    older_keys={"global_rope_theta": "rope_theta", "local_rope_theta": "rope_local_base_freq"},
    harmless_keys=(
        *("classifier_dropout", "embedding_dropout", "mlp_dropout", "initializer_cutoff_factor"),
        *("decoder_bias", "tie_word_embeddings", "sparse_prediction", "sparse_pred_ignore_index"),
        *("deterministic_flash_attn", "reference_compile", "repad_logits_with_grad"),
        *("cls_token_id", "mask_token_id", "layer_norm_eps", "position_embedding_type"),
    ),
    theta=160_000.0,
    read_gguf=read_gguf,
)
