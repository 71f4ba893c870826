"""The models and the sizes of the loads: published widths, or tiny ones to try this code."""

import itertools
import json
import string
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|end|>"
_SHARED = {"max_position_embeddings": 131_072, "eos_token_id": 0, "torch_dtype": "bfloat16"}
_LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
}
_LINEAR, _FULL = "linear_attention", "full_attention"
_QWEN3_5_27B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 5120,
    "intermediate_size": 17_408,
    "num_hidden_layers": 8,  # of 64
    "layer_types": [_LINEAR, _LINEAR, _LINEAR, _FULL] * 2,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mtp_num_hidden_layers": 1,
}
_QWEN3_30B_A3B_FP8 = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 6,  # of 48
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": ["lm_head", "mlp.gate"],
    },
}
_AWQ = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
CONFIGS = {
    "llama": _LLAMA_8B,
    "hybrid": _QWEN3_5_27B,
    "fp8": _QWEN3_30B_A3B_FP8,
    "awq": _LLAMA_8B | _AWQ,
}
KV_CACHE_DTYPES = {"fp8": "fp8"}  # the others have the default

_TINY_WIDTHS = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "moe_intermediate_size": 128,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 256,
}


@dataclass(frozen=True)
class Sizes:
    """Lengths are in tokens. Those of prompts and replies are means, and each is within half."""

    is_tiny: bool = False
    requests: int = 1000
    input_len: int = 215
    output_len: int = 200
    bursts: int = 4
    gap_seconds: float = 3.0  # before each burst; an empty page goes back after 2
    prefix_len: int = 100_000
    turn_lens: tuple[int, ...] = (8, 18, 64, 512)
    prefill_len: int = 2048
    batch_size: int = 256
    timings: int = 5


TINY = Sizes(True, 4, 6, 4, 1, 0.0, 64, (18,), prefill_len=18, batch_size=2, timings=1)


def config_of(name: str, sizes: Sizes, *, two_layers: bool = False) -> dict:
    config = _SHARED | CONFIGS[name]
    if sizes.is_tiny:
        config |= {key: value for key, value in _TINY_WIDTHS.items() if key in config}
    if two_layers or sizes.is_tiny:
        config["num_hidden_layers"] = 2
        if "layer_types" in config:
            config["layer_types"] = [_LINEAR, _FULL]
    return config


def write_config(folder: Path, config: dict) -> None:
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(folder: Path, vocab_size: int) -> list[str]:
    """Returns words that are one token each. They begin with a space."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spellings = itertools.product(string.ascii_lowercase, repeat=4)
    words = list(map("".join, itertools.islice(spellings, vocab_size - 1 - len(alphabet))))
    tokens = [END, *alphabet, *(f"Ġ{word}" for word in words)]  # Ġ is a space in byte-level BPE
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}))
    return [f" {word}" for word in words]
