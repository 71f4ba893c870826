"""SmolLM3: Llama with no RoPE in some layers (NoPE). Only those may have a window."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_LAYERS, Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import llama
from ebbtide.models.gguf_config import GgufKeys


def read(config: Config) -> DecoderSpec:
    # Older GGUF files state neither key, and llama.cpp assumes this default.
    interval = config.integer("no_rope_layer_interval", 1, MAX_LAYERS, 4)
    usual = [(index + 1) % interval > 0 for index in range(config.num_layers)]
    has_rope = config.get("no_rope_layers", usual)  # despite the name, 1 is a layer with RoPE
    if not (
        isinstance(has_rope, list | tuple)
        and len(has_rope) >= config.num_layers
        and all(each in (0, 1) for each in has_rope)
    ):
        raise config.wrong("no_rope_layers", f"a 0 or a 1 for each of {config.num_layers} layers")
    has_windows = config.boolean("use_sliding_window", False)
    windows = config.windows(lambda index: not has_rope[index], has_windows)
    has_bias = config.boolean("attention_bias", False)
    mixers = [
        replace(llama.attention(config, window, has_bias), rope=config.rope if rotates else None)
        for window, rotates in zip(windows, has_rope, strict=False)
    ]
    mlp = llama.mlp(config, config.boolean("mlp_bias", False))
    return llama.decoder(config, mixers, [mlp] * config.num_layers)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    if keys.get(key := "attention.rope_pattern") is None:
        return keys.llama_config()
    return keys.llama_config() | {"no_rope_layers": keys.by_layer(key)}


FAMILY = Family(
    read,
    context=32_768,
    defaults={"num_key_value_heads": 4, "tie_word_embeddings": True},
    harmless_keys=("max_window_layers",),
    theta=2e6,
    read_gguf=read_gguf,
    restore_gguf=llama.restore_gguf,
)
