"""Granite with experts in every layer, and perhaps a shared one."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_WIDTH, Config, Family
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import granite, llama, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import ExpertNames, MlpSpec, MoeSpec
from ebbtide.models.tensors import Name

_BLOCK = "block_sparse_moe"
_PUBLISHED_EXPERTS = ExpertNames(
    tuple(
        Name(f"{_BLOCK}.input_linear.weight", f"ffn_{part}_exps.weight") for part in ("gate", "up")
    ),
    Name(f"{_BLOCK}.output_linear.weight", "ffn_down_exps.weight"),
)
_SPELLINGS = [
    (Name(f"{_BLOCK}.router.layer", "ffn_gate_inp"), _PUBLISHED_EXPERTS),
    *mixtral.spellings(_BLOCK, router="router"),
]


def shared_mlp(config: Config, width: int, gguf_suffix: str = "_shexp") -> MlpSpec:
    up = (Name("shared_mlp.input_linear", f"ffn_{part}{gguf_suffix}") for part in ("gate", "up"))
    down = Name("shared_mlp.output_linear", f"ffn_down{gguf_suffix}")
    return MlpSpec(tuple(up), down, width, config.activation())


def experts(config: Config, shared_width: int) -> MoeSpec:
    moe = mixtral.moe(config, config.num_layers, 8, config.width("intermediate_size"))
    shared = shared_mlp(config, shared_width) if shared_width else None
    return replace(moe, spellings=_SPELLINGS, shared=shared)


def read(config: Config) -> DecoderSpec:
    moe = experts(config, config.integer("shared_intermediate_size", 0, MAX_WIDTH, 0))
    return granite.decoder(config, [granite.attention(config)] * config.num_layers, moe)


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    shared = {"shared_intermediate_size": keys.get("expert_shared_feed_forward_length", 0)}
    return granite.gguf_config(keys) | keys.moe_config() | shared


FAMILY = Family(
    read,
    context=2048,
    defaults={"num_experts_per_tok": 2},
    harmless_keys=mixtral.ROUTER_TRAINING_KEYS,
    read_gguf=read_gguf,
    restore_gguf=llama.restore_gguf,
)
