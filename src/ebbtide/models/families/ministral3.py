"""Ministral 3: Mistral with YaRN, and queries that grow with their position."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import gemma3, llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.rope import MAX_CONTEXT
from ebbtide.ops.attention import QueryScale

_BETA, _PERIOD = "llama_4_scaling_beta", "original_max_position_embeddings"
SIZES = {
    "vocab_size": 131_072,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 34,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
}


def _query_scale(config: Config) -> QueryScale | None:
    stated = config.rope_parameters
    if not (beta := stated.number(_BETA, 0, 1e3, default=0)):
        return None
    period = stated.integer(_PERIOD, 1, MAX_CONTEXT)
    config.require("llama_4_scaling", {"beta": beta, _PERIOD: period})  # where vLLM reads them
    return QueryScale(beta, period)


def read(config: Config) -> DecoderSpec:
    scale = _query_scale(config)
    mixers = [
        replace(llama.attention(config, window), query_scale=scale) for window in config.windows()
    ]
    spec = llama.decoder(config, mixers, [llama.mlp(config)] * config.num_layers)
    return replace(spec, names=gemma3.NAMES)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    """Mistral Small 3 goes by this name too, and has neither YaRN nor the queries' scale."""
    config = keys.llama_config()
    rope = config.pop("rope_scaling", {})
    if multiplier := keys.number("rope.scaling.yarn_log_multiplier", 0):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    if beta := keys.number("attention.temperature_scale", 0):
        period = keys.count("rope.scaling.original_context_length")
        rope |= {_BETA: beta, _PERIOD: period}
    return config | {"rope_parameters": rope}


FAMILY = Family(
    read,
    context=262_144,
    defaults=SIZES
    | {
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 16.0,
            _PERIOD: 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            _BETA: 0.1,
        }
    },
    theta=1e6,
    own_rope_keys=(_BETA, "max_position_embeddings"),
    read_gguf=read_gguf,
    restore_gguf=llama.restore_gguf,
)
