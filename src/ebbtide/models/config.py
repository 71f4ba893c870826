"""What a family declares, and the reading of the settings that all families have."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ebbtide.config.model import ModelSettings
from ebbtide.models.decoder import DecoderNames, DecoderSpec, LayerSpec, Stage
from ebbtide.models.gguf_config import GgufKeys
from ebbtide.models.layers.rope import MAX_CONTEXT, Positions, read_positions
from ebbtide.ops.weights import Activation, Rope
from ebbtide.types.cache import KvDtype, KvSpec, attention_spec
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import round_up
from ebbtide.weights.gguf.tensors import GgufTensor
from ebbtide.weights.json_files import Fields, is_whole_number

# Each several times the largest that a published model has.
MAX_VOCAB_SIZE = 2**21
MAX_WIDTH = 2**18
MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_SIZE = 1024
MAX_CONV_SIZE = 16  # taps
MAX_EXPERTS = 2**11  # in a layer
MAX_EXPERTS_IN_ALL = 2**16

_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "max_sequence_length",
    "max_seq_length",
    "seq_len",
)
_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
_OLDER_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


class Keys(NamedTuple):
    """What a family's config calls the sizes that all have."""

    hidden_size: str = "hidden_size"
    num_layers: str = "num_hidden_layers"
    num_heads: str = "num_attention_heads"
    context: str = "max_position_embeddings"
    head_size: str = "head_dim"


@dataclass(frozen=True, kw_only=True)
class ConfigRules:
    """How a family's config is to be read, whatever is then made of it."""

    context: int  # where the config has none
    # What transformers assumes for other keys that a config leaves out. A null is not left out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    keys: Keys = field(default_factory=Keys)
    harmless_keys: tuple[str, ...] = ()  # beside those that any config may have
    theta: float | None = 10_000.0  # RoPE's default; None where positions are learned
    partial_rotary: bool = False
    own_rope_keys: tuple[str, ...] = ()  # in `rope_parameters`, that are not about RoPE
    applies_rope: bool = True  # false where its keys are read, and mean nothing
    scaling_extends_context: bool = True  # false where the config's context already counts it
    count_layers: Callable[["Config"], int] | None = None  # where no one key has their number
    # These undo llama.cpp's converter: the first gives config.json, the second a tensor's values.
    read_gguf: Callable[[GgufKeys], dict[str, Any]] = GgufKeys.llama_config
    restore_gguf: Callable[[GgufKeys, GgufTensor], GgufTensor] = lambda _, tensor: tensor


@dataclass(frozen=True)
class Family(ConfigRules):
    read: Callable[["Config"], DecoderSpec]


class Config(Fields):
    """config.json over a family's defaults. A key that nothing asks for is reported afterwards."""

    def __init__(
        self, stated: Fields, architecture: str, family: ConfigRules, settings: ModelSettings
    ) -> None:
        values = {**family.defaults, **stated.values}
        self.rope_parameters = Fields({}, stated.origin)  # with the family's own keys
        for key in ("rope_parameters", "rope_scaling"):  # the second wins
            if values.get(key) and isinstance(whole := values[key], dict):
                self.rope_parameters = Fields(whole, f"{key} in {stated.origin}")
                values[key] = {k: v for k, v in whole.items() if k not in family.own_rope_keys}
        super().__init__(values, stated.origin)
        self.architecture = architecture
        self.family = family
        self.hidden_size = self.width(family.keys.hidden_size)
        self.num_heads = self.integer(family.keys.num_heads, 1, MAX_HEADS)
        if family.count_layers is None:
            self.num_layers = self.integer(family.keys.num_layers, 1, MAX_LAYERS)
        else:
            self.num_layers = family.count_layers(self)
        self.head_size = self._read_head_size()
        self._max_model_len = settings.max_model_len
        positions = self._read_positions(self.head_size)
        self.notices = [*positions.notices, *_check_max_model_len(positions, settings)]
        self.rope = positions.rope
        self.context = max(positions.context, settings.max_model_len or 0)
        self.vocab_size = self.integer("vocab_size", 1, MAX_VOCAB_SIZE)
        self.num_kv_heads = self.integer("num_key_value_heads", 1, MAX_HEADS, self.num_heads)
        if self.num_heads % self.num_kv_heads:
            expected = f"a divisor of num_attention_heads, which is {self.num_heads}"
            raise self.wrong("num_key_value_heads", expected)
        self._kv_dtype: KvDtype = settings.asked_dtype or "bfloat16"
        if settings.kv_cache_dtype != "auto":
            self._kv_dtype = settings.kv_cache_dtype

    def width(self, key: str, default: int | None = None) -> int:
        return self.integer(key, 1, MAX_WIDTH, default)

    def conv_size(self, key: str, default: int | None = None) -> int:
        return self.integer(key, 2, MAX_CONV_SIZE, default)

    def divisor(self, key: str, total: int, of_what: str, default: int) -> int:
        if total % (count := self.integer(key, 1, MAX_WIDTH, default)):
            raise self.wrong(key, f"a divisor of the {total:,} {of_what}")
        return count

    def factor(self, key: str) -> float:
        return self.number(key, 1e-6, 1e6, default=1)

    def require(self, key: str, *allowed: object) -> None:
        """For a key that may be left out, and that has no other value that can be run."""
        if self.has(key) and self.get(key) not in allowed:
            choices = " or ".join(json.dumps(each) for each in allowed)
            raise self.wrong(key, f"{choices} in this architecture")

    def layer_numbers(self, key: str, default: Sequence[int]) -> Sequence[int]:
        numbers: Sequence[int] = self.get(key, default)
        if not isinstance(numbers, list | tuple | range) or not all(map(is_whole_number, numbers)):
            raise self.wrong(key, "a list of layer numbers")
        return numbers

    def layer_types(
        self, supported: Collection[str], usual: Sequence[str], key: str = "layer_types"
    ) -> list[str]:
        stated = self.get(key, usual)
        if not isinstance(stated, list | tuple) or len(stated) != self.num_layers:
            raise self.wrong(key, f"a list with an entry for each of {self.num_layers} layers")
        layer_types = [_OLDER_LAYER_TYPES.get(str(each), str(each)) for each in stated]
        for each, layer_type in zip(stated, layer_types, strict=True):
            if layer_type not in supported:
                raise self.error(
                    f"{key} has {shown(each)}; only {' and '.join(supported)} are supported."
                )
        return layer_types

    def softcap(self, key: str) -> float | None:
        return self.number(key, 1e-3, 1e6) if self.has(key) else None

    def activation(self, key: str = "hidden_act") -> Activation:
        return read_activation(self, key, self.family.defaults.get(key, "silu"))

    def rope_for(self, head_size: int) -> Rope:
        """`rope`, for heads of another size."""
        rope = self._read_positions(head_size).rope
        assert rope is not None
        return rope

    def cache_spec(
        self, window: int | None = None, num_kv_heads: int = 0, head_size: int = 0
    ) -> KvSpec:
        """Of one layer, by default with the config's heads. A window over the context is none."""
        if window is not None and window >= self.context:
            window = None
        heads = num_kv_heads or self.num_kv_heads, head_size or self.head_size
        return attention_spec(1, *heads, window, self._kv_dtype)

    def windows(
        self, is_windowed: Callable[[int], bool] = lambda _: True, enabled: bool = True
    ) -> list[int | None]:
        """Each layer's, by `layer_types`. Older configs leave the choice to `is_windowed`."""
        window, num_layers = None, self.num_layers
        if self.has("sliding_window") and enabled:
            window = self.integer("sliding_window", 1, 2**63)
        usual_types = [
            "sliding_attention" if window and is_windowed(index) else "full_attention"
            for index in range(num_layers)
        ]
        layer_types = self.layer_types(("full_attention", "sliding_attention"), usual_types)
        if "sliding_attention" in layer_types and not enabled:
            raise self.wrong("use_sliding_window", "true, since layer_types has sliding_attention")
        if "sliding_attention" in layer_types and window is None:
            raise self.wrong("sliding_window", "a number of tokens, since layer_types uses it")
        return [window if each == "sliding_attention" else None for each in layer_types]

    def decoder(
        self,
        names: DecoderNames,
        layers: Sequence[LayerSpec],
        before_layers: Sequence[Stage] = (),
        after_layers: Sequence[Stage] = (),
    ) -> DecoderSpec:
        if not any(layer.mixer for layer in layers):
            raise self.error("none of its layers has attention or a recurrent state.")
        return DecoderSpec(
            names=names,
            vocab_size=self.vocab_size,
            context=self.context,
            embedding_size=self.hidden_size,
            tied_embeddings=self.boolean("tie_word_embeddings", False),
            layers=layers,
            before_layers=before_layers,
            after_layers=after_layers,
        )

    def _read_head_size(self) -> int:
        keys = self.family.keys
        if not self.has(keys.head_size) and self.hidden_size % self.num_heads:
            raise self.error(
                f"{keys.hidden_size} {self.hidden_size} is not a multiple of "
                f"{keys.num_heads} {self.num_heads}, and there is no {keys.head_size}."
            )
        head_size = self.width(keys.head_size, self.hidden_size // self.num_heads)
        if head_size > MAX_HEAD_SIZE:
            raise self.error(
                f"{keys.head_size} comes to {head_size:,}; the limit is {MAX_HEAD_SIZE:,}."
            )
        return head_size

    def _read_positions(self, head_size: int) -> Positions:
        family = self.family
        if family.theta is None:
            table_rows = self.integer(family.keys.context, 1, MAX_CONTEXT, family.context)
            return Positions(None, table_rows, table_rows)
        context = _read_context(self, family)
        head_size = head_size if family.applies_rope else round_up(head_size, 2)
        positions = read_positions(
            self, head_size, context, family.theta, family.partial_rotary, self._max_model_len
        )
        if family.scaling_extends_context:
            return positions
        return replace(positions, context=context, longest_context=context)


def read_activation(fields: Fields, key: str, default: str) -> Activation:
    name = fields.get(key, default)
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise fields.wrong(key, f"one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _read_context(fields: Fields, family: ConfigRules) -> int:
    lengths = [fields.integer(key, 1, MAX_CONTEXT) for key in _CONTEXT_KEYS if fields.has(key)]
    # Qwen2.5-1M needs attention in chunks only past the context that it was trained on.
    key = "dual_chunk_attention_config"
    if isinstance(fields.values.get(key), dict):
        chunks = Fields(fields.get(key), f"{key} in {fields.origin}")
        lengths.append(chunks.integer("original_max_position_embeddings", 1, MAX_CONTEXT))
    # Tokenizers write an enormous model_max_length for "no limit", and some configs copy it.
    stated = fields.get("model_max_length")
    if type(stated) is int and 0 < stated <= MAX_CONTEXT:
        return stated
    return min(lengths, default=family.context)


def _check_max_model_len(positions: Positions, settings: ModelSettings) -> list[str]:
    asked = settings.max_model_len
    if asked is None or asked <= positions.longest_context:
        return []
    problem = (
        f"max_model_len is {asked:,}, but the context of {settings.model} is "
        f"{positions.longest_context:,} tokens."
    )
    if positions.rope is None:
        raise SettingsError(f"{problem} Lower it: the model has no weights for later positions.")
    is_allowed = os.environ.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if not is_allowed or asked > MAX_CONTEXT:
        raise SettingsError(f"{problem} Lower it, or set RoPE scaling with --hf-overrides.")
    return [f"{problem} Expect poor text past that."]
