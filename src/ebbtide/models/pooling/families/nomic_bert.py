"""nomic-embed-text: BERT with RoPE in place of learned positions, a gated MLP and no biases."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.embeddings import NormedEmbeddings
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.pooling import layers
from ebbtide.models.pooling.backbone import Backbone, Classifier, EncoderFamily
from ebbtide.models.pooling.families import bert
from ebbtide.models.tensors import Name

# Nomic's own code has these switches. transformers has only the values here.
_FIXED = {
    "activation_function": ("swiglu",),
    "rotary_emb_fraction": (1,),
    "rotary_emb_scale_base": (None,),
    "moe_every_n_layers": (0,),
    **dict.fromkeys(("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), (False,)),
    **dict.fromkeys(("causal", "prenorm", "parallel_block", "use_rms_norm"), (False,)),
    **dict.fromkeys(("rotary_emb_interleaved", "scale_attn_by_inverse_layer_idx"), (False,)),
    "scale_attn_weights": (True,),
}


def read(config: Config) -> Backbone:
    for key, allowed in _FIXED.items():
        config.require(key, *allowed)
    attention = layers.SelfAttention(
        qkv=(Name("attn.Wqkv", "attn_qkv"),),
        output=Name("attn.out_proj", "attn_output"),
        num_heads=config.num_heads,
        head_size=config.head_size,
        has_bias=False,
        rope=config.rope,
    )
    mlp = MlpSpec(
        up=(Name("mlp.fc12", "ffn_gate"), Name("mlp.fc11", "ffn_up")),
        down=Name("mlp.fc2", "ffn_down"),
        width=config.width("intermediate_size"),
        activation=config.activation(),
    )
    num_types = config.integer("type_vocab_size", 1, bert.MAX_TOKEN_TYPES)
    each = bert.layer(config, (attention, mlp), ("norm1", "norm2"))
    norm = bert.norm(config, Name("emb_ln", "token_embd_norm"))
    return replace(
        bert.backbone(config, "", each, num_types),
        prefixes=("", "nomic_bert.", "bert."),
        layer_name=Name("encoder.layers", "blk"),
        before_layers=[layers.token_types(num_types), NormedEmbeddings(norm)],
        sequence_head=Classifier([bert.pooler(config, "nomic_bert.", "bert.")], bert.CLASSIFIER),
        pooling="mean",
    )


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    return bert.gguf_config(keys) | {"rope_theta": keys.number("rope.freq_base", 1000.0)}


FAMILY = EncoderFamily(
    read,
    context=2048,
    defaults={"hidden_act": "silu", "type_vocab_size": 2},
    older_keys={
        "n_embd": "hidden_size",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "layer_norm_epsilon": "layer_norm_eps",
        "rotary_emb_base": "rope_theta",
        "max_trained_positions": "max_position_embeddings",
    },
    harmless_keys=(
        *bert.HARMLESS_KEYS,
        *("attn_pdrop", "auto_map", "dense_seq_output", "pad_vocab_size_multiple"),
        *("fused_bias_fc", "fused_dropout_add_ln", "use_flash_attn", "use_xentropy"),
        *("parallel_block_tied_norm", "reorder_and_upcast_attn", "summary_activation"),
        *("summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
        "rotary_scaling_factor",  # it applies only past the trained positions
    ),
    theta=1000.0,
    read_gguf=read_gguf,
)
