"""Keys under a GGUF file's architecture that its family does not read, and which may stay unread.

Unlike a config.json, such a file holds no notes of training tools: a key there is meant for the
engine. So one that is not known to be harmless is refused.
"""

import re

from ebbtide.models.gguf_config import GgufKeys
from ebbtide.types.checks import shown

_HARMLESS = re.compile(
    "|".join(
        (
            # Sizes. If one mattered, a tensor would be left over or have another shape.
            r"vocab_size|(expert_|expert_shared_)?feed_forward_length|expert_shared_count",
            r"leading_dense_block_count|embedding_length_per_layer_input",
            r"attention\.(head_count_kv|head_dim|(key|value)_length(_swa|_mla)?)",
            r"ssm\.(conv_kernel|inner_size|state_size|time_step_rank|group_count)",
            # Of the kind of norm that the model does not have.
            r"attention\.layer_norm(_rms)?_epsilon",
            # For images and sound. In text, all the sections of M-RoPE have the same position.
            r"(vision|audio|mm)\..*|\w+_token_(id|index)|spatial_merge_size",
            r"n_deepstack_layers|deepstack_mapping|mrope_sections",
            r"rope\.(dimension_sections|section_order|mrope_section|mrope_interleaved)",
            # What is made of the hidden states for an embedding, and notes on the source.
            r"pooling_type|tensor_data_layout|rope\.scaling\.finetuned",
            r"attention\.temperature_length",  # only with attention.temperature_scale
        )
    )
)
# The values at which a key changes nothing. llama.cpp takes a factor of 0 for none.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("attention.clamp_kqv", "attention.max_alibi_bias", "attention.scale"), (0,)),
    **dict.fromkeys(("attention.shared_kv_layers", "attention.temperature_scale"), (0,)),
    **dict.fromkeys(("moe_latent_size", "nextn_predict_layers"), (0,)),
    **dict.fromkeys(("rope.scaling.alpha", "rope.scaling.yarn_log_multiplier"), (0,)),
    **dict.fromkeys(("embedding_scale", "logit_scale", "residual_scale"), (0, 1)),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), (0, 1)),
    **dict.fromkeys(("expert_weights_scale", "rope.scaling.factor"), (0, 1)),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.mscale"), (1,)),
    **dict.fromkeys(("expert_weights_norm", "norm_top_k_prob"), (True,)),
    **dict.fromkeys(("ssm.dt_b_c_rms", "use_parallel_residual"), (False,)),
    "expert_gating_func": (0, 1),  # none is stated, or a softmax
    "rope.scaling.type": ("", "none", "default"),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}
# Keys that change nothing while they repeat another.
_REPEATS = {
    "rope.freq_base_swa": "rope.freq_base",
    "rope.dimension_count": "attention.key_length",
    "rope.dimension_count_swa": "attention.key_length_swa",
}


def refuse_other_keys(keys: GgufKeys, applies_rope: bool) -> None:
    """Call it once the family has read its keys."""
    for key in keys.unasked():
        if not (_is_harmless(keys, key) or (key.startswith("rope.") and not applies_rope)):
            raise keys.model.fields().error(
                f"{shown(keys.prefix + key)} is {shown(keys.get(key))}, which is not supported in "
                "this architecture and may change its results. Use another file of the model."
            )


def _is_harmless(keys: GgufKeys, key: str) -> bool:
    value = keys.get(key)
    if _HARMLESS.fullmatch(key) or value in _NEUTRAL.get(key, ()):
        return True
    if key in _REPEATS:
        return bool(value == keys.get(_REPEATS[key]))
    if key.startswith(("expert_", "moe_")):
        return not keys.any_layer_has("ffn_gate_inp.weight")
    if key in ("attention.sliding_window", "attention.sliding_window_pattern"):
        window = keys.get("attention.sliding_window")
        return not window or (isinstance(window, int) and window >= keys.count("context_length"))
    return False
