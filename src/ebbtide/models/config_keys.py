"""Keys of config.json that a family does not read, and what each means for a model."""

import difflib
from collections.abc import Mapping
from typing import Any

from ebbtide.config.model import ModelSettings
from ebbtide.models.config import Config
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError

# Features of other architectures that add no tensor, so that nothing else would give them away.
# Where a family does not read one, it is refused unless it is null or has the value here.
UNSUPPORTED_KEYS: dict[str, object] = {
    "add_cross_attention": False,
    "alibi": False,
    "attention_chunk_size": None,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "dim_model_base": None,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1,
    "final_logit_softcapping": None,
    "interleaved_sliding_window": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "llama_4_scaling": None,
    "logit_scale": 1,
    "logits_scaling": 1,
    "no_rope_layer_interval": None,
    "no_rope_layers": None,
    "num_experts": 0,
    "num_local_experts": 0,
    "parallel_attn": False,
    "per_layer_config": {},
    "pruned_heads": {},
    "qk_layernorm": False,
    "quantization_config": {},
    "query_pre_attn_scalar": None,
    "residual_multiplier": 1,
    "rope_interleaved": False,
    "rope_local_base_freq": None,
    "rope_parameters": {},
    "rope_scaling": {},
    "rope_traditional": False,
    "rotary_dim": None,
    "rotary_pct": 1,
    "scale_depth": None,
    "scale_emb": 1,
    "sliding_window": None,
    "sliding_window_pattern": None,
    "use_bidirectional_attention": False,
    "use_dynamic_ntk": False,
    "use_logn_attn": False,
    "use_mrope": False,
    "use_parallel_residual": False,
    "use_qk_norm": False,
}

HARMLESS_KEYS = frozenset(
    (
        *("architectures", "model_type"),
        # Where a family does not read these, a bias in the checkpoint is a tensor left over.
        *("attention_bias", "mlp_bias", "lm_head_bias"),
        # Token ids: the end tokens are read with the generation config.
        *("bos_token_id", "eos_token_id", "pad_token_id", "sep_token_id", "unk_token_id"),
        *("decoder_start_token_id", "tokenizer_class", "prefix"),
        # How the model was trained and saved.
        *("attention_dropout", "gradient_checkpointing", "initializer_range", "pretraining_tp"),
        *("embd_pdrop", "resid_pdrop"),
        *("dtype", "torch_dtype", "transformers_version", "transformers.js_config"),
        *("is_llama_config", "unsloth_fixed", "unsloth_version", "finetuning_task"),
        # How transformers runs it.
        *("attn_implementation", "chunk_size_feed_forward", "is_decoder", "use_cache"),
        *("cache_implementation", "output_attentions", "output_hidden_states", "return_dict"),
        *("torchscript", "id2label", "label2id", "problem_type", "task_specific_params"),
    )
)


def account_for_other_keys(
    config: Config, stated: Mapping[str, Any], settings: ModelSettings
) -> list[str]:
    """Call it once the family has read its keys. Returns notices."""
    unknown = []
    for key in config.unasked():
        value = stated.get(key)
        if key in UNSUPPORTED_KEYS:
            if value is not None and value != UNSUPPORTED_KEYS[key]:
                raise config.error(
                    f"{key} is {shown(value)}, which is not supported in {config.architecture}."
                )
        elif key in HARMLESS_KEYS or key in config.family.harmless_keys or value is None:
            continue
        elif key in (settings.hf_overrides or {}):
            nearest = difflib.get_close_matches(str(key), sorted(config.asked), n=1)
            advice = f" Did you mean {nearest[0]}?" if nearest else ""
            raise SettingsError(f"hf_overrides sets {shown(key)}, which nothing reads.{advice}")
        elif not key.startswith("_"):
            unknown.append(key)
    if not unknown:
        return []
    # Training tools leave many notes here. Refusing them would refuse models that run right.
    return [f"{config.origin} has keys that this architecture does not read: {shown(unknown)}"]
