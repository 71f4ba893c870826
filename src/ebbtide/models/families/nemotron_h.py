"""Nemotron-H, 3 and 3.5: each layer is one of Mamba2, attention without RoPE, an MLP or experts."""

from dataclasses import replace
from typing import Any

from ebbtide.models.config import MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, Config, Family
from ebbtide.models.decoder import DecoderNames, DecoderSpec, LayerSpec, MtpSpec
from ebbtide.models.families import granite_hybrid, llama, mixtral
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.feed_forward import ExpertNames, Latent, MlpSpec, MoeSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.layers.recurrent import Mamba2Spec
from ebbtide.models.tensors import Name
from ebbtide.ops.recurrent import StateShape

NAMES = DecoderNames(
    ("backbone.", "model.", ""), Name("embeddings", "token_embd"), llama.NAMES.layers
)
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_SPELLINGS = [
    (
        Name("mixer.gate", "ffn_gate_inp"),
        ExpertNames(
            (Name(spelling.format("up"), "ffn_up_exps.weight"),),
            Name(spelling.format("down"), "ffn_down_exps.weight"),
        ),
    )
    for spelling in ("mixer.experts.{{}}.{}_proj.weight", "mixer.experts.{}_proj")
]


def _pattern(config: Config) -> list[str]:
    """The older configs give the layers' types as a text, with a letter for each."""
    pattern = config.get(key := "hybrid_override_pattern", "ME*-")
    if not isinstance(pattern, str) or not set(pattern) <= set(_LETTERS):
        raise config.wrong(key, f"a text of the letters {' '.join(_LETTERS)}")
    return [_LETTERS[letter] for letter in pattern]


def count_layers(config: Config) -> int:
    kinds = config.get("layers_block_type", _pattern(config))
    if not isinstance(kinds, list | tuple) or not 1 <= len(kinds) <= MAX_LAYERS:
        raise config.wrong(
            "layers_block_type", f"a list of the types of 1 to {MAX_LAYERS:,} layers"
        )
    config.require("num_hidden_layers", len(kinds))
    return len(kinds)


def _norm(config: Config, name: Name) -> NormSpec:
    return NormSpec(name, config.number("layer_norm_epsilon", 0, 1, default=1e-5))


def _mamba2(config: Config) -> Mamba2Spec:
    def key(newer: str, older: str) -> str:
        return max((older, newer), key=config.has)

    config.require("mamba_hidden_act", "silu", "swish")
    num_heads = config.integer("mamba_num_heads", 1, MAX_HEADS, 128)
    shape = StateShape(
        conv_size=config.conv_size(key("conv_kernel", "mamba_d_conv"), 4),
        value_size=config.integer("mamba_head_dim", 1, MAX_HEAD_SIZE, 64),
        num_heads=num_heads,
        key_size=config.integer("ssm_state_size", 1, MAX_HEAD_SIZE, 128),
        num_key_heads=config.divisor(
            key("n_groups", "mamba_n_groups"), num_heads, "Mamba2 heads", 8
        ),
    )
    return Mamba2Spec(
        shape,
        module="mixer",
        epsilon=_norm(config, llama.INPUT_NORM).epsilon,
        step_limits=granite_hybrid.step_limits(config, key("time_step_limit", "mamba_dt_limit")),
        conv_bias=config.boolean(key("use_conv_bias", "mamba_conv_bias"), True),
        projection_bias=config.boolean("use_bias", False),
    )


def _mlp(config: Config, module: str, gguf_suffix: str, width: int) -> MlpSpec:
    up, down = (
        Name(f"{module}.{part}_proj", f"ffn_{part}{gguf_suffix}") for part in ("up", "down")
    )
    activation, has_bias = config.activation("mlp_hidden_act"), config.boolean("mlp_bias", False)
    return MlpSpec((up,), down, width, activation, gated=False, has_bias=has_bias)


def _moe(config: Config, num_layers: int) -> MoeSpec:
    width = config.width("moe_intermediate_size", 7688)
    moe = mixtral.moe(config, num_layers, 8, width, key="n_routed_experts")
    shared_width = config.width("moe_shared_expert_intermediate_size", 7688)
    shared = _mlp(config, "mixer.shared_experts", "_shexp", shared_width)
    latent = None
    if config.has("moe_latent_size"):
        down = Name("mixer.fc1_latent_proj", "ffn_latent_down")
        up = Name("mixer.fc2_latent_proj", "ffn_latent_up")
        latent = Latent(down, up, config.width("moe_latent_size"), shared.has_bias)
    return replace(
        moe,
        spellings=_SPELLINGS,
        activation=shared.activation,
        gated=False,
        renormalize=config.boolean("norm_topk_prob", True),
        sigmoid=mixtral.grouped_routing(config, moe, "mixer"),
        shared=shared,
        latent=latent,
    )


def read(config: Config) -> DecoderSpec:
    kinds = config.layer_types(_LETTERS.values(), _pattern(config), "layers_block_type")
    attention = replace(
        llama.attention(config),
        qkv=tuple(Name(f"mixer.{part}_proj", f"attn_{part}") for part in "qkv"),
        output=Name("mixer.o_proj", "attn_output"),
        rope=None,
    )
    mlp = _mlp(config, "mixer", "", config.width("intermediate_size", 21_504))
    norms = BlockNorms(_norm(config, Name("norm", "attn_norm")))
    layers = {
        "linear_attention": LayerSpec(_mamba2(config), None, norms, norms),
        "full_attention": LayerSpec(attention, None, norms, norms),
        "mlp": LayerSpec(None, mlp, norms, norms),
        "moe": LayerSpec(None, _moe(config, kinds.count("moe")), norms, norms),
    }
    final_norm = _norm(config, Name("norm_f", "output_norm"))
    spec = config.decoder(NAMES, [layers[kind] for kind in kinds], after_layers=[final_norm])
    return replace(spec, mtp=_mtp(config, layers["full_attention"], layers["moe"]))


def _mtp(config: Config, attention: LayerSpec, moe: LayerSpec) -> MtpSpec:
    # In GGUF the two layers are one block.
    second_norm = BlockNorms(_norm(config, Name("norm", "post_attention_norm")))
    return MtpSpec(
        embedding_norm=_norm(config, Name("layers.0.enorm", "nextn.enorm")),
        hidden_norm=_norm(config, Name("layers.0.hnorm", "nextn.hnorm")),
        projection=Name("layers.0.eh_proj", "nextn.eh_proj"),
        layers=[attention, replace(moe, feed_forward_norms=second_norm)],
        final_norm=_norm(config, Name("layers.1.final_layernorm", "nextn.shared_head_norm")),
        num_in_config=config.integer("num_nextn_predict_layers", 0, MAX_LAYERS, 0),
    )


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    has_experts = bool(keys.get("expert_count"))
    widths = keys.by_layer("feed_forward_length")
    letters = [
        ("E" if has_experts else "-") if width else ("*" if num_kv_heads else "M")
        for width, num_kv_heads in zip(
            widths, keys.by_layer("attention.head_count_kv"), strict=True
        )
    ]
    num_heads = keys.count("ssm.time_step_rank")
    epsilon = keys.get("attention.layer_norm_epsilon")
    config = keys.hybrid_config() | {
        "hybrid_override_pattern": "".join(letters),
        "intermediate_size": max(widths) or None,
        "layer_norm_epsilon": keys.number("attention.layer_norm_rms_epsilon", epsilon),
        "mlp_bias": keys.any_layer_has("ffn_down.bias"),
        "mamba_num_heads": num_heads,
        "mamba_head_dim": keys.count("ssm.inner_size") // num_heads,
        "n_groups": keys.count("ssm.group_count"),
        "ssm_state_size": keys.count("ssm.state_size"),
        "conv_kernel": keys.count("ssm.conv_kernel"),
        "use_conv_bias": keys.any_layer_has("ssm_conv1d.bias"),
        "num_nextn_predict_layers": keys.num_mtp_layers(),
    }
    if not has_experts:
        return config
    keys.require_sigmoid_routing()
    return config | {
        "n_routed_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.count("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size") or None,
        "norm_topk_prob": keys.get("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1) or 1,
        "n_group": keys.get("expert_group_count") or 1,
        "topk_group": keys.get("expert_group_used_count") or 1,
    }


FAMILY = Family(
    read,
    context=4096,
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts_per_tok": 2,
        "mlp_hidden_act": "relu2",
    },
    harmless_keys=(
        *(*mixtral.ROUTER_TRAINING_KEYS, "auto_map", "hidden_dropout", "rescale_prenorm_residual"),
        # A head of other layers than attention and experts lacks tensors, and so does not draft.
        *("mtp_hybrid_override_pattern", "mtp_layers_block_type"),
        # How the weights began.
        *("time_step_min", "time_step_max", "time_step_floor", "time_step_rank"),
        *("mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor"),
        # How other engines run it. Here the state and the residual stream are always float32.
        *("chunk_size", "mamba_chunk_size", "use_mamba_kernels", "moe_shared_expert_overlap"),
        *("mamba_ssm_cache_dtype", "residual_in_fp32", "num_logits_to_keep"),
        # Others' values under other names, which transformers does not read either.
        *("expand", "mamba_expand", "mamba_proj_bias", "n_shared_experts"),
        *("norm_eps", "rms_norm_eps", "attention_head_dim"),
    ),
    applies_rope=False,
    scaling_extends_context=False,
    count_layers=count_layers,
    read_gguf=read_gguf,
    restore_gguf=llama.restore_gguf,
)
