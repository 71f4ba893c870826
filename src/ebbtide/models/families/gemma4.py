"""Gemma 4's text model. Its full layers have larger heads than its windowed ones.

E2B and E4B add per-layer embeddings, and their later layers read the KV of earlier ones. The 26B
has experts beside each MLP. In the larger models, a full layer makes its values from its keys.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ebbtide.models.config import (
    MAX_EXPERTS,
    MAX_EXPERTS_IN_ALL,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_VOCAB_SIZE,
    MAX_WIDTH,
    Config,
    Family,
)
from ebbtide.models.decoder import DecoderSpec, FeedForward, LayerSpec
from ebbtide.models.families import gemma2, gemma3, llama
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.attention import AttentionSpec
from ebbtide.models.layers.feed_forward import ExpertNames, MlpSpec, MoeSpec
from ebbtide.models.layers.layer_inputs import LayerInputsSpec
from ebbtide.models.layers.norms import BlockNorms, NormSpec
from ebbtide.models.layers.rope import plain_rope
from ebbtide.models.tensors import Name, Tensors
from ebbtide.ops.trace import Op, PostNorm, PreNorm
from ebbtide.ops.weights import Norm
from ebbtide.types.checks import shown
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.gguf.tokens import vocab_size
from ebbtide.weights.json_files import Fields

_FULL, _SLIDING = "full_attention", "sliding_attention"
_OTHER_MODALITIES = r"(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\..*"
_ROUTER = Name("router.proj", "ffn_gate_inp")
_EXPERTS = (
    ExpertNames(
        (Name("experts.gate_up_proj", "ffn_gate_up_exps.weight"),),
        Name("experts.down_proj", "ffn_down_exps.weight"),
    ),
    ExpertNames(
        tuple(
            Name(f"experts.{{}}.{p}_proj.weight", f"ffn_{p}_exps.weight") for p in ("gate", "up")
        ),
        Name("experts.{}.down_proj.weight", "ffn_down_exps.weight"),
    ),
)
_UNROTATED = 1e30  # what GGUF divides the frequencies by that proportional RoPE leaves out


@dataclass(frozen=True)
class _MlpBesideExperts:
    """Each has norms of its own. The router has a third norm of their input."""

    mlp: MlpSpec
    mlp_norms: tuple[NormSpec, NormSpec]
    moe: MoeSpec
    moe_norms: tuple[NormSpec, NormSpec]

    def __call__(self, tensors: Tensors, x: Op) -> PostNorm:
        before, after = self.mlp_norms
        dense = PostNorm(self.mlp(tensors, before(tensors, x)), after.take(tensors, x.width))
        before, after = self.moe_norms
        gains = tensors.take(Name("router.scale", "ffn_gate_inp.scale"), x.width)
        router_input = PreNorm(x, Norm(gains, before.epsilon))
        routed = self.moe(tensors, before(tensors, x), router_input=router_input)
        return PostNorm(routed, after.take(tensors, x.width), residual=dense)


def _layer_types(config: Config) -> list[str]:
    usual = [_SLIDING if (index + 1) % 6 else _FULL for index in range(config.num_layers)]
    return [*config.layer_types((_FULL, _SLIDING), usual)[:-1], _FULL]  # as transformers forces


def _head_shapes(config: Config, kinds: Sequence[str]) -> dict[str, tuple[int, int]]:
    """The KV heads and their size, for each kind of layer. Newer configs list them by layer."""
    own = {"head_dim": config.integer("global_head_dim", 1, MAX_HEAD_SIZE, 512)}
    if config.has(key := "num_global_key_value_heads") and _keys_are_values(config):
        own["num_key_value_heads"] = config.integer(key, 1, MAX_HEADS)
    usual = {str(index): own for index, kind in enumerate(kinds) if kind == _FULL}
    stated = config.get("per_layer_config", usual)
    if not isinstance(stated, dict) or not all(isinstance(each, dict) for each in stated.values()):
        raise config.wrong("per_layer_config", "an object with an object for each layer")
    by_layer = {str(index).lstrip("0") or "0": each for index, each in stated.items()}
    shapes: dict[str, tuple[int, int]] = {}
    for index, kind in enumerate(kinds):
        layer = Fields(by_layer.get(str(index), {}), f"layer {index} in {config.origin}")
        num_kv_heads = layer.integer("num_key_value_heads", 1, MAX_HEADS, config.num_kv_heads)
        shape = num_kv_heads, layer.integer("head_dim", 1, MAX_HEAD_SIZE, config.head_size)
        if others := layer.unasked():
            raise layer.error(f"per_layer_config sets {shown(others[0])}, which is not supported.")
        if config.num_heads % num_kv_heads or shape[1] % 2:
            raise layer.error(
                f"it has {num_kv_heads} KV heads of {shape[1]}. Their number must divide "
                f"num_attention_heads, which is {config.num_heads}, and their size must be even."
            )
        if shapes.setdefault(kind, shape) != shape:
            raise layer.error(f"its heads differ from those of the {kind} layers before it.")
    return shapes


def _keys_are_values(config: Config) -> bool:
    return config.boolean("attention_k_eq_v", False)


def _attention(config: Config, kind: str, num_kv_heads: int, head_size: int) -> AttentionSpec:
    window = config.integer("sliding_window", 1, 2**63) if kind == _SLIDING else None
    if kind == _SLIDING:
        rope = plain_rope(config, "rope_local_base_freq", head_size)
    else:
        rope = config.rope_for(head_size)
        if 2 * len(rope.frequencies) != head_size:
            raise config.error("partial_rotary_factor needs RoPE type proportional.")
    plain = llama.attention(config, has_bias=config.boolean("attention_bias", False))
    has_values = not (_keys_are_values(config) and kind == _FULL)
    norms = llama.qk_norms(config)
    return replace(
        plain,
        qkv=plain.qkv if has_values else plain.qkv[:2],
        cache=config.cache_spec(window, num_kv_heads, head_size),
        scale=1.0,
        rope=rope,
        qk_norms=norms,
        value_norm_epsilon=norms[0].epsilon,
        values_from_keys=not has_values,
    )


def _kv_sources(config: Config, kinds: Sequence[str]) -> list[int | None]:
    """The last layers read the KV of the last one of their kind that has any."""
    num_sharing = config.integer("num_kv_shared_layers", 0, config.num_layers, 0)
    num_own = config.num_layers - num_sharing
    last = {kind: index for index, kind in enumerate(kinds[:num_own])}
    if set(last) != set(kinds):
        raise config.wrong("num_kv_shared_layers", "a number that leaves each kind of layer its KV")
    return [None if index < num_own else last[kind] for index, kind in enumerate(kinds)]


def _experts(config: Config) -> MoeSpec:
    key = "moe_intermediate_size"
    width = config.width(key if config.has(key) else "expert_intermediate_size")
    count = config.integer(
        "num_experts", 1, min(MAX_EXPERTS, MAX_EXPERTS_IN_ALL // config.num_layers)
    )
    return MoeSpec(
        [(_ROUTER, names) for names in _EXPERTS],
        count,
        config.integer("top_k_experts", 1, count),
        width,
        config.activation("hidden_activation"),
        renormalize=True,
        score_scale=config.hidden_size**-0.5,
        expert_scales=Name("router.per_expert_scale", "ffn_down_exps.scale"),
    )


def _feed_forward(config: Config, shares_kv: bool) -> tuple[FeedForward, BlockNorms]:
    def norm(name: str, gguf: str) -> NormSpec:
        return llama.norm(config, Name(name, gguf))

    mlp = llama.mlp(config, activation_key="hidden_activation")
    if config.boolean("use_double_wide_mlp", False) and shares_kv:
        mlp = replace(mlp, width=2 * mlp.width)
    before = norm("pre_feedforward_layernorm", "ffn_norm")
    after = norm("post_feedforward_layernorm", "post_ffw_norm")
    if not config.boolean("enable_moe_block", False):
        return mlp, BlockNorms(before, after)
    mlp_norms = before, norm("post_feedforward_layernorm_1", "post_ffw_norm_1")
    moe_norms = (
        norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
        norm("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    )
    both = _MlpBesideExperts(mlp, mlp_norms, _experts(config), moe_norms)
    return both, BlockNorms(on_output=after)


def _layer_inputs(config: Config) -> LayerInputsSpec | None:
    most = MAX_WIDTH // config.num_layers
    if not (width := config.integer("hidden_size_per_layer_input", 0, most, 0)):
        return None
    return LayerInputsSpec(
        width,
        table=Name("embed_tokens_per_layer", "per_layer_token_embd"),
        table_rows=config.integer("vocab_size_per_layer_input", config.vocab_size, MAX_VOCAB_SIZE),
        projection=Name("per_layer_model_projection", "per_layer_model_proj"),
        projection_norm=llama.norm(
            config, Name("per_layer_projection_norm", "per_layer_proj_norm")
        ),
        activation=config.activation("hidden_activation"),
        gate=Name("per_layer_input_gate", "inp_gate"),
        output=Name("per_layer_projection", "proj"),
        output_norm=llama.norm(config, Name("post_per_layer_input_norm", "post_norm")),
    )


def read(config: Config) -> DecoderSpec:
    config.require("use_bidirectional_attention", "vision")  # only within an image
    kinds = _layer_types(config)
    # transformers' plain forward pass of Gemma 4 12B has the full layers too. Google's code, vLLM
    # and transformers' other Gemma 4 models do not.
    sees_ahead = _SLIDING if config.has("use_bidirectional_attention") else None
    shapes = _head_shapes(config, kinds)
    mixers = {kind: _attention(config, kind, *shape) for kind, shape in shapes.items()}
    mixer_norms = BlockNorms(
        llama.norm(config, llama.INPUT_NORM),
        llama.norm(config, Name("post_attention_layernorm", "post_attention_norm")),
    )
    scalar, layers = Name("layer_scalar", "layer_output_scale.weight"), []
    for kind, source in zip(kinds, _kv_sources(config, kinds), strict=True):
        mixer = replace(mixers[kind], shares_kv=source is not None)
        feed_forward, norms = _feed_forward(config, mixer.shares_kv)
        layers.append(LayerSpec(mixer, feed_forward, mixer_norms, norms, source, scalar))
    # Published files keep the unused weights of the layers that read another's KV.
    sharing = "|".join(str(at) for at, each in enumerate(layers) if each.kv_source is not None)
    unused = rf"(.*\.)?(layers|blk)\.({sharing})\.(self_attn\.|attn_)[kv](_proj|_norm)?\.\w+"
    names = gemma3.NAMES._replace(passed_over=f"{_OTHER_MODALITIES}|{unused}")
    return replace(
        config.decoder(names, layers, after_layers=[llama.norm(config, llama.FINAL_NORM)]),
        embedding_scale=math.sqrt(config.hidden_size),
        logit_softcap=config.softcap("final_logit_softcapping"),
        layer_inputs=_layer_inputs(config),
        bidirectional_layers=frozenset(at for at, kind in enumerate(kinds) if kind == sees_ahead),
    )


def _gguf_rope(keys: GgufKeys) -> dict[str, Any]:
    num_pairs = keys.head_size() // 2
    if (divisors := keys.rope_divisors(num_pairs)) is None:
        raise keys.model.fields().error("it is missing tensor rope_freqs.weight.")
    num_rotated = divisors.count(1.0)
    if any(each < _UNROTATED / 2 for each in divisors[num_rotated:]):
        raise keys.model.fields().error("its rope_freqs.weight is not that of proportional RoPE.")
    return {
        "rope_type": "proportional",
        "rope_theta": keys.number("rope.freq_base", 1e6),
        # Half an element more, so that rounding the product down gives these pairs.
        "partial_rotary_factor": min((num_rotated + 0.25) / max(num_pairs, 1), 1.0),
    }


def read_gguf(keys: GgufKeys) -> dict[str, Any]:
    kinds = keys.layer_types(period=6)
    kv_heads = dict(zip(kinds, keys.by_layer("attention.head_count_kv"), strict=True))
    widths = keys.by_layer("feed_forward_length")
    first_full = kinds.index(_FULL) if _FULL in kinds else 0
    full = {"head_dim": keys.head_size(), "num_key_value_heads": kv_heads.get(_FULL)}
    config = keys.hybrid_config() | {
        "layer_types": kinds,
        "head_dim": keys.count("attention.key_length_swa"),
        "num_key_value_heads": kv_heads.get(_SLIDING),
        "per_layer_config": {str(at): full for at, kind in enumerate(kinds) if kind == _FULL},
        "attention_k_eq_v": not keys.has_tensor(f"blk.{first_full}.attn_v.weight"),
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", 0),
        "sliding_window": keys.count("attention.sliding_window"),
        "rope_parameters": _gguf_rope(keys),
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000.0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": vocab_size(keys.model),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }
    # The file does not say, but only E2B and E4B see an image causally.
    if not config["hidden_size_per_layer_input"]:
        config["use_bidirectional_attention"] = "vision"
    if not keys.any_layer_has("ffn_gate_inp.weight"):
        return config
    return config | {
        "enable_moe_block": True,
        "num_experts": keys.count("expert_count"),
        "top_k_experts": keys.count("expert_used_count"),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
    }


def restore_gguf(keys: GgufKeys, tensor: GgufTensor) -> GgufTensor:
    """The router applies the scale beside the experts' last matrices, with NVFP4's own in it."""
    return replace(tensor, factors=None) if ".ffn_down_exps." in tensor.name else tensor


FAMILY = Family(
    read,
    context=131_072,
    defaults=gemma2.DEFAULTS
    | {"num_hidden_layers": 30, "sliding_window": 512, "hidden_size_per_layer_input": 256}
    | dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), 262_144)
    | {"rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    harmless_keys=(
        *("vision_config", "audio_config", "vision_soft_tokens_per_image", "eoa_token_index"),
        *(f"{kind}_token_id" for kind in ("image", "video", "audio", "boi", "eoi", "boa", "eoa")),
        # In a model without the part that they are for.
        *("num_experts", "top_k_experts", "moe_intermediate_size", "expert_intermediate_size"),
        *("vocab_size_per_layer_input", "sliding_window", "rope_local_base_freq"),
    ),
    theta=1e6,
    partial_rotary=True,
    scaling_extends_context=False,
    read_gguf=read_gguf,
    restore_gguf=restore_gguf,
)
