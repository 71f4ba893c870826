"""Turns a GGUF file's metadata into the config.json that its source model would have.

Values are checked here for their type alone. The reader of configs checks their ranges.
"""

from collections.abc import Callable
from typing import Any

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.header import StoredArray
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.gguf.tokens import TOKENS, end_token_ids
from ebbtide.weights.json_files import Fields

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_LARGEST = 2**32 - 1
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}

_Config = dict[str, Any]


class _Keys:
    """The metadata under the architecture's name."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.prefix = architecture_of(model) + "."
        self._fields = model.fields()

    def get(self, key: str, default: Any = None) -> Any:
        return self._fields.get(self.prefix + key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return self._fields.integer(self.prefix + key, 1, _LARGEST, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._fields.number(self.prefix + key, 0, 1e30, default)

    def wrong(self, key: str, expected: str) -> ModelLoadError:
        return self._fields.wrong(self.prefix + key, expected)

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors


def architecture_of(model: GgufModel) -> str:
    fields = model.fields()
    name = fields.get("general.architecture")
    if fields.get("general.type", "model") != "model":
        raise fields.error(f"it holds {shown(fields.get('general.type'))}, not a whole model.")
    if not isinstance(name, str):
        raise fields.wrong("general.architecture", "a name")
    if name not in _ARCHITECTURES:
        raise fields.error(
            f"architecture {shown(name)} is not supported. In GGUF files these are: "
            f"{', '.join(_ARCHITECTURES)}."
        )
    return name


def head_size_of(model: GgufModel) -> int:
    keys = _Keys(model)
    usual = keys.count("embedding_length") // keys.count("attention.head_count")
    return keys.count("attention.key_length", usual)


def read_config(model: GgufModel) -> _Config:
    keys = _Keys(model)
    if not keys.get("attention.causal", True):
        raise keys.wrong("attention.causal", "true, as in a model that generates text")
    if keys.count("block_count") > len(model.tensors):
        raise keys.wrong("block_count", f"less than its number of tensors, {len(model.tensors):,}")
    return _ARCHITECTURES[architecture_of(model)](keys) | {
        "vocab_size": _vocab_size(model),
        "tie_word_embeddings": not keys.has_tensor("output.weight"),
    }


def read_generation_fields(model: GgufModel) -> Fields:
    """What generation_config.json would hold."""
    values = {
        name: model.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING_KEYS.items()
    }
    return Fields(values | {"eos_token_id": end_token_ids(model)}, model.name)


def _vocab_size(model: GgufModel) -> int:
    table = model.tensors.get("token_embd.weight")
    if table is None:
        raise ModelLoadError(f"{model.name} is missing tensor token_embd.weight.")
    if TOKENS in model.metadata:
        model.array(TOKENS, of_strings=True, count=table.shape[0])
    return table.shape[0]


def _decoder(keys: _Keys, model_type: str) -> _Config:
    num_heads, head_size = keys.count("attention.head_count"), head_size_of(keys.model)
    config = {
        "model_type": model_type,
        "hidden_size": keys.count("embedding_length"),
        "intermediate_size": keys.count("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.count("attention.head_count_kv", num_heads),
        "head_dim": head_size,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "rope_theta": keys.number("rope.freq_base", 10_000.0),
        "sliding_window": None,
    }
    rotated = keys.count("rope.dimension_count", head_size)
    if rotated != head_size:
        config["partial_rotary_factor"] = rotated / head_size
    if scaling := _rope_scaling(keys, rotated // 2):
        config["rope_scaling"] = scaling
    if keys.has_tensor("blk.0.attn_output.bias"):
        config["attention_bias"] = True
    return config


def _rope_scaling(keys: _Keys, num_pairs: int) -> _Config | None:
    context = keys.count("context_length")
    trained_context = keys.count("rope.scaling.original_context_length", context)
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1
    is_scaled = kind != "none" and factor != 1
    divisors, short, long = (_read_divisors(keys.model, name, num_pairs) for name in ROPE_TENSORS)
    if divisors or short or long:
        if is_scaled:
            raise keys.wrong("rope.scaling.factor", "1, since a tensor gives RoPE's factors")
        # Llama 3's scaling is stored as its outcome: a divisor for each frequency.
        return {
            "rope_type": "longrope",
            "short_factor": divisors or short,
            "long_factor": divisors or long,
            "attention_factor": keys.number("rope.scaling.attn_factor", 1),
            "original_max_position_embeddings": context if divisors else trained_context,
        }
    if not is_scaled:
        return None
    scaling = {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        scaling["original_max_position_embeddings"] = trained_context
        scaling |= {name: keys.get(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    return scaling


def _read_divisors(model: GgufModel, name: str, num_pairs: int) -> list[float] | None:
    entry = model.tensors.get(name)
    if entry is None:
        return None
    if entry.shape != (num_pairs,) or entry.type.group_format is not None or num_pairs > 2**16:
        raise ModelLoadError(
            f"{model.name}: {name} must hold {num_pairs:,} floats, one a frequency."
        )
    if not model.paths:
        return [1.0] * num_pairs  # such a model is only sized
    divisors: list[float] = GgufTensor(entry, entry.shape).read_floats(0, num_pairs).tolist()
    return divisors


def _experts(keys: _Keys) -> _Config:
    return {
        "num_local_experts": keys.count("expert_count"),
        "num_experts_per_tok": keys.count("expert_used_count"),
    }


def _llama(keys: _Keys) -> _Config:
    """Mistral and Mixtral go by this name too, and the converter drops their window."""
    if keys.get("expert_count"):
        return _decoder(keys, "mixtral") | _experts(keys)
    return _decoder(keys, "llama") | {"mlp_bias": keys.has_tensor("blk.0.ffn_down.bias")}


def _qwen3_moe(keys: _Keys) -> _Config:
    return {
        **_decoder(keys, "qwen3_moe"),
        **_experts(keys),
        "moe_intermediate_size": keys.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma(keys: _Keys, model_type: str, layers_of_27b: int, window: int | None) -> _Config:
    config = _decoder(keys, model_type)
    # The file lacks the scores' scale. Only the 27B models take it from the hidden size.
    config["query_pre_attn_scalar"] = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    config["sliding_window"] = keys.get("attention.sliding_window", window) or None
    key = "attention.sliding_window_pattern"
    if isinstance(keys.get(key), StoredArray):
        windowed = keys.model.array(keys.prefix + key, False, config["num_hidden_layers"]).numbers()
        config["layer_types"] = [f"{'sliding' if each else 'full'}_attention" for each in windowed]
    elif keys.get(key) is not None:
        config["sliding_window_pattern"] = keys.count(key)
    return config


def _gemma2(keys: _Keys) -> _Config:
    return _gemma(keys, "gemma2", layers_of_27b=46, window=4096) | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50) or None,
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30) or None,
    }


def _gemma3(keys: _Keys) -> _Config:
    return _gemma(keys, "gemma3_text", layers_of_27b=62, window=None) | {
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0) or None,
    }


def _phi3(keys: _Keys) -> _Config:
    trained = keys.count("rope.scaling.original_context_length", keys.count("context_length"))
    return _decoder(keys, "phi3") | {
        "original_max_position_embeddings": trained,
        "sliding_window": keys.get("attention.sliding_window") or None,
    }


def _gpt2(keys: _Keys) -> _Config:
    return {
        "model_type": "gpt2",
        "n_embd": keys.count("embedding_length"),
        "n_inner": keys.count("feed_forward_length"),
        "n_layer": keys.count("block_count"),
        "n_head": keys.count("attention.head_count"),
        "n_positions": keys.count("context_length"),
        "layer_norm_epsilon": keys.number("attention.layer_norm_epsilon"),
    }


_ARCHITECTURES: dict[str, Callable[[_Keys], _Config]] = {
    "llama": _llama,
    "qwen2": lambda keys: _decoder(keys, "qwen2"),
    "qwen3": lambda keys: _decoder(keys, "qwen3"),
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
    "gpt2": _gpt2,
}
