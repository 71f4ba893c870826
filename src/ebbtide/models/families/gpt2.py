"""GPT-2: learned positions and LayerNorm, with matrices that safetensors has transposed."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family, Keys
from ebbtide.models.decoder import DecoderNames, DecoderSpec, LayerSpec
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.embeddings import LearnedPositions
from ebbtide.models.layers.feed_forward import MlpSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.tensors import Name

NAMES = DecoderNames(
    prefixes=("transformer.", ""),
    embedding=Name("wte", "token_embd"),
    layers=Name("h", "blk"),
    passed_over=r"(transformer\.)?h\.\d+\.attn\.(bias|masked_bias)",  # the saved causal mask
)


def read(config: Config) -> DecoderSpec:
    def norm(name: str, gguf_name: str) -> NormSpec:
        epsilon = config.number("layer_norm_epsilon", 0, 1, default=1e-6)
        return NormSpec(Name(name, gguf_name), epsilon, "layer")

    mixer = replace(
        llama.attention(config, has_bias=True),
        qkv=(Name("attn.c_attn", "attn_qkv", transposed=True),),
        output=Name("attn.c_proj", "attn_output", transposed=True),
    )
    mlp = MlpSpec(
        up=(Name("mlp.c_fc", "ffn_up", transposed=True),),
        down=Name("mlp.c_proj", "ffn_down", transposed=True),
        width=config.width("n_inner", 4 * config.hidden_size),
        activation=config.activation("activation_function"),
        gated=False,
        has_bias=True,
    )
    norms = BlockNorms(norm("ln_1", "attn_norm")), BlockNorms(norm("ln_2", "ffn_norm"))
    scale = mixer.scale if config.boolean("scale_attn_weights", True) else 1.0
    by_depth = config.boolean("scale_attn_by_inverse_layer_idx", False)
    layers = [
        LayerSpec(replace(mixer, scale=scale / depth if by_depth else scale), mlp, *norms)
        for depth in range(1, config.num_layers + 1)
    ]
    positions = LearnedPositions(Name("wpe", "position_embd"), config.context)
    return config.decoder(NAMES, layers, [positions], [norm("ln_f", "output_norm")])


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    return {
        "n_embd": keys.count("embedding_length"),
        "n_inner": keys.count("feed_forward_length"),
        "n_layer": keys.count("block_count"),
        "n_head": keys.count("attention.head_count"),
        "n_positions": keys.count("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


FAMILY = Family(
    read,
    context=1024,
    defaults={
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    },
    keys=Keys("n_embd", "n_layer", "n_head", "n_positions"),
    harmless_keys=(
        *("attn_pdrop", "n_ctx", "n_special", "output_past", "predict_special_tokens"),
        *("reorder_and_upcast_attn", "summary_activation", "summary_first_dropout"),
        *("summary_proj_to_labels", "summary_type", "summary_use_proj"),
    ),
    theta=None,
    read_gguf=read_gguf,
)
