"""Reads a GGUF file's metadata, for a family to make the config.json of its source model.

Values are checked here for their type alone. The reader of configs checks their ranges.
"""

from typing import Any

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.checkpoint import ROPE_TENSORS
from ebbtide.weights.gguf.header import StoredArray
from ebbtide.weights.gguf.model import GgufModel
from ebbtide.weights.gguf.tokens import vocab_size

_LARGEST = 2**32 - 1
_SIGMOID = 2
_YARN_KEYS = {
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


class GgufKeys:
    """The metadata under the architecture's name."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self.prefix = model.architecture() + "."
        self._fields = model.fields()
        self._asked: set[str] = set()

    def _ask(self, key: str) -> str:
        """Returns its whole name."""
        self._asked.add(key)
        return self.prefix + key

    def unasked(self) -> list[str]:
        own = (key for key in self.model.metadata if key.startswith(self.prefix))
        return sorted({key.removeprefix(self.prefix) for key in own} - self._asked)

    def get(self, key: str, default: Any = None) -> Any:
        return self._fields.get(self._ask(key), default)

    def count(self, key: str, default: int | None = None) -> int:
        return self._fields.integer(self._ask(key), 1, _LARGEST, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._fields.number(self._ask(key), 0, 1e30, default)

    def wrong(self, key: str, expected: str) -> ModelLoadError:
        return self._fields.wrong(self.prefix + key, expected)

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors

    def any_layer_has(self, name: str) -> bool:
        return any(each.endswith(f".{name}") for each in self.model.tensors)

    def num_mtp_layers(self) -> int:
        """They are the last of the file's blocks."""
        most = self.count("block_count") - 1
        return self._fields.integer(self._ask("nextn_predict_layers"), 0, most, default=0)

    def by_layer(self, key: str) -> list[int]:
        """From a list for all the blocks, or one number. It leaves out those of an MTP head."""
        num_blocks = self.count("block_count")
        if isinstance(self.get(key), StoredArray):
            values = self.model.array(self.prefix + key, False, num_blocks).numbers().tolist()
        else:
            values = [self.get(key)] * num_blocks
        if not all(isinstance(each, int) and each >= 0 for each in values):
            raise self.wrong(key, "a whole number, or one for each block")
        return [int(each) for each in values[: num_blocks - self.num_mtp_layers()]]

    def layer_types(self, period: int) -> list[str]:
        """From a list of the windowed layers, or the number of layers from one full to the next."""
        key, num_layers = "attention.sliding_window_pattern", self.count("block_count")
        if isinstance(self.get(key), StoredArray):
            windowed = self.model.array(self.prefix + key, False, num_layers).numbers().tolist()
        else:
            period = self.count(key, period)
            windowed = [(index + 1) % period for index in range(num_layers)]
        return ["sliding_attention" if each else "full_attention" for each in windowed]

    def floats(self, name: str, size: int) -> list[float]:
        """Of a small tensor. Empty if it is missing, or if the model is only sized."""
        entry = self.model.tensors.get(name)
        if entry is None:
            return []
        if entry.shape != (size,) or entry.type.group_format is not None or size > 2**16:
            raise ModelLoadError(f"{self.model.name}: {name} must hold {size:,} floats.")
        values: list[float] = entry.read_floats(0, size).tolist() if self.model.paths else []
        return values

    def rope_divisors(self, num_pairs: int, name: str = ROPE_TENSORS[0]) -> list[float] | None:
        """One for each frequency."""
        if not self.has_tensor(name):
            return None
        return self.floats(name, num_pairs) or [1.0] * num_pairs

    def head_size(self) -> int:
        usual = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", usual)

    def common_config(self) -> dict[str, Any]:
        """Checks what holds for any family, and returns the keys that the tensors decide."""
        model = self.model
        if "prism.hadamard.version" in model.metadata:
            raise self._fields.error(
                "its weights are rotated (prism.hadamard), which is not supported."
            )
        if self.count("block_count") > len(model.tensors):
            expected = f"less than its number of tensors, {len(model.tensors):,}"
            raise self.wrong("block_count", expected)
        if (num_tokens := vocab_size(model)) is None:
            raise ModelLoadError(f"{model.name} is missing tensor token_embd.weight.")
        is_tied = not self.has_tensor("output.weight")
        return {"vocab_size": num_tokens, "tie_word_embeddings": is_tied}

    def moe_config(self) -> dict[str, Any]:
        return {
            "num_local_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
        }

    def require_sigmoid_routing(self, is_usual: bool = True) -> None:
        """`is_usual` tells whether a file that does not say has it."""
        if self.get("expert_gating_func", _SIGMOID if is_usual else None) != _SIGMOID:
            raise self.wrong("expert_gating_func", f"{_SIGMOID}, for sigmoids")

    def hybrid_config(self) -> dict[str, Any]:
        """The keys of any model whose layers differ. One without attention may have no KV heads."""
        return {
            "hidden_size": self.count("embedding_length"),
            "num_hidden_layers": self.count("block_count") - self.num_mtp_layers(),
            "num_attention_heads": self.count("attention.head_count"),
            "num_key_value_heads": max(self.by_layer("attention.head_count_kv")) or 1,
            "head_dim": self.head_size(),
            "max_position_embeddings": self.count("context_length"),
        }

    def rope_config(self) -> dict[str, Any]:
        config: dict[str, Any] = {"rope_theta": self.number("rope.freq_base", 10_000.0)}
        head_size = self.head_size()
        rotated = self.count("rope.dimension_count", head_size)
        if rotated != head_size:
            config["partial_rotary_factor"] = rotated / head_size
        if scaling := _rope_scaling(self, rotated // 2):
            config["rope_scaling"] = scaling
        return config

    def llama_config(self) -> dict[str, Any]:
        """The keys that Llama has, and most families with it."""
        num_heads, head_size = self.count("attention.head_count"), self.head_size()
        config: dict[str, Any] = {
            "hidden_size": self.count("embedding_length"),
            "intermediate_size": self.count("feed_forward_length"),
            "num_hidden_layers": self.count("block_count"),
            "num_attention_heads": num_heads,
            "num_key_value_heads": self.count("attention.head_count_kv", num_heads),
            "head_dim": head_size,
            "max_position_embeddings": self.count("context_length"),
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "sliding_window": None,
            **self.rope_config(),
        }
        if self.has_tensor("blk.0.attn_output.bias"):
            config["attention_bias"] = True
        return config


def _rope_scaling(keys: GgufKeys, num_pairs: int) -> dict[str, Any] | None:
    context = keys.count("context_length")
    trained_context = keys.count("rope.scaling.original_context_length", context)
    kind = keys.get("rope.scaling.type", "linear")
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1)) or 1
    is_scaled = kind != "none" and factor != 1
    yarn = {name: keys.get(f"rope.scaling.{key}") for key, name in _YARN_KEYS.items()}
    divisors, short, long = (keys.rope_divisors(num_pairs, name) for name in ROPE_TENSORS)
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
        scaling |= yarn
    return scaling
