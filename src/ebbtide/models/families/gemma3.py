"""Gemma 3's text model: Gemma 2 with norms on queries and keys, and a second RoPE."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import gemma2, llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.rope import plain_rope
from ebbtide.models.tensors import Name

NAMES = llama.NAMES._replace(
    prefixes=("model.", "", "language_model.model.", "model.language_model.", "language_model."),
    heads=(*llama.NAMES.heads, Name("language_model.lm_head")),
    passed_over=r"(model\.)?(vision_tower|multi_modal_projector)\..*",
)


def read(config: Config) -> DecoderSpec:
    period = config.integer("sliding_window_pattern", 1, 2**63, 6)
    # The config's theta and scaling are for the full layers alone.
    local_rope = plain_rope(config, "rope_local_base_freq", config.head_size)
    mixers = [
        replace(
            gemma2.attention(config, window),
            rope=local_rope if window else config.rope,
            qk_norms=llama.qk_norms(config, gemma2.NORM_OFFSET),
        )
        for window in config.windows(lambda index: (index + 1) % period > 0)
    ]
    decoder = gemma2.decoder(config, NAMES, mixers)
    return replace(decoder, bidirectional_layers=frozenset(range(config.num_layers)))


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    return gemma2.gguf_config(keys, layers_of_27b=62, window=None) | {
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


FAMILY = Family(
    read,
    context=131_072,
    defaults=gemma2.DEFAULTS | {"vocab_size": 262_208},
    harmless_keys=(
        *("hidden_act", "vision_config", "mm_tokens_per_image"),
        *("boi_token_index", "eoi_token_index", "image_token_index"),
    ),
    theta=1e6,
    scaling_extends_context=False,
    read_gguf=read_gguf,
    restore_gguf=gemma2.restore_gguf,
)
