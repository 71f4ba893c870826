"""LFM2 with experts after its first layers, chosen by sigmoids."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_LAYERS, Config
from ebbtide.models.decoder import DecoderSpec
from ebbtide.models.families import lfm2, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import SigmoidRouting
from ebbtide.models.tensors import Name


def read(config: Config) -> DecoderSpec:
    num_dense = config.integer("num_dense_layers", 0, MAX_LAYERS, 2)
    bias = Name("feed_forward.expert_bias", "exp_probs_b.bias")
    routing = SigmoidRouting(
        choice_bias=bias if config.boolean("use_expert_bias", True) else None,
        scale=config.factor("routed_scaling_factor"),
        epsilon=1e-6,
    )
    width = config.width("moe_intermediate_size", 1792)
    moe = replace(
        mixtral.moe(config, config.num_layers - num_dense, 32, width),
        spellings=mixtral.spellings("feed_forward"),
        renormalize=config.boolean("norm_topk_prob", True),
        sigmoid=routing,
    )
    mlp = lfm2.mlp(config.width("intermediate_size"))
    return lfm2.decoder(config, [mlp if at < num_dense else moe for at in range(config.num_layers)])


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    keys.require_sigmoid_routing()
    num_dense = keys.get("leading_dense_block_count", 0)
    own = {
        "num_dense_layers": num_dense,
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "use_expert_bias": keys.has_tensor(f"blk.{num_dense}.exp_probs_b.bias"),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1,
    }
    return lfm2.gguf_config(keys) | keys.moe_config() | own


FAMILY = replace(
    lfm2.FAMILY,
    read=read,
    defaults=lfm2.DEFAULTS | {"num_experts_per_tok": 4},
    harmless_keys=(*lfm2.HARMLESS_KEYS, *mixtral.ROUTER_TRAINING_KEYS),
    read_gguf=read_gguf,
)
