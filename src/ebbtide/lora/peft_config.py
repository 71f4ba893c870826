"""Reads adapter_config.json: each module's rank and scale, and whether it is plain LoRA at all."""

import math
import re
import warnings
from collections.abc import Callable

from ebbtide.config.lora import MAX_LORA_RANK
from ebbtide.types.checks import shown
from ebbtide.weights.json_files import Fields

MAX_MODULE_CHARACTERS = 200
_MAX_ALPHA = 1e6
# A pattern that is not a plain name is a regular expression. These keep its matching quick.
MAX_EXPRESSIONS = 64
_MAX_REPEATS = 2
_MAX_GROUPS = 4
_RELEASE = re.compile(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})")
_PLAIN_PATTERN = re.compile(r"(\^?)((?:[\w.]|\\\.)+)")

# Each is refused unless it is empty, false or null.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "replacing whole modules",
    "trainable_token_indices": "replacing tokens' embeddings",
    "lora_bias": "a bias on lora_B",
    "alora_invocation_tokens": "activated LoRA",
    "layer_replication": "repeating layers",
    "use_qalora": "QA-LoRA",
}
# They say what was trained, which the tensors show too, or how.
_HARMLESS_KEYS = frozenset(
    (
        *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
        *("base_model_name_or_path", "revision", "auto_mapping", "inference_mode"),
        *("lora_dropout", "fan_in_fan_out", "runtime_config", "qalora_group_size"),
        *("megatron_config", "megatron_core", "loftq_config", "eva_config", "corda_config"),
        *("astra_config", "lora_ga_config", "velora_config"),
    )
)
# Others, such as PiSSA, take the adapter's first values out of the base model's weights.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "nora")


class PeftConfig:
    def __init__(self, fields: Fields) -> None:
        _refuse_other_methods(fields)
        self._fields = fields
        self._rank = fields.integer("r", 1, MAX_LORA_RANK, default=8)
        self._alpha = fields.number("lora_alpha", -_MAX_ALPHA, _MAX_ALPHA, default=8)
        self._is_rank_stabilized = fields.boolean("use_rslora", False)
        self._ranks = _Patterns(
            fields, "rank_pattern", lambda each, key: each.integer(key, 1, MAX_LORA_RANK)
        )
        self._alphas = _Patterns(
            fields, "alpha_pattern", lambda each, key: each.number(key, -_MAX_ALPHA, _MAX_ALPHA)
        )
        self.ties_embeddings = fields.boolean("ensure_weight_tying", False)
        parameters = fields.get("target_parameters", [])
        if not isinstance(parameters, list) or not all(isinstance(x, str) for x in parameters):
            raise fields.wrong("target_parameters", "a list of names")
        self._parameters = frozenset(parameters)
        # Releases before 0.18 did not record it.
        release = _RELEASE.match(str(fields.get("peft_version", "")))
        self.peft_release = tuple(map(int, release.groups())) if release else (0, 17, 0)
        self.unknown_keys = _unknown_keys(fields)

    def rank_of(self, module: str) -> int:
        return int(self._ranks.value_for(module, self._rank))

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        divisor = math.sqrt(rank) if self._is_rank_stabilized else rank
        return self._alphas.value_for(module, self._alpha) / divisor

    def targets_parameter(self, name: str) -> bool:
        return not self._parameters.isdisjoint(_endings(name))


class _Patterns:
    """Values by module. The first pattern counts that matches the name from any dot to its end."""

    def __init__(self, config: Fields, key: str, read: Callable[[Fields, str], float]) -> None:
        if not isinstance(given := config.get(key, {}), dict):
            raise config.wrong(key, "an object")
        fields = Fields(given, f"{key} in {config.origin}")
        # Some tools write a pattern for every module, so plain names are looked up.
        self._plain: dict[str, tuple[int, float]] = {}  # the place and the value
        self._expressions: list[tuple[re.Pattern[str], tuple[int, float]]] = []
        for place, pattern in enumerate(given):
            entry = place, read(fields, pattern)
            if plain := _PLAIN_PATTERN.fullmatch(pattern):
                self._plain.setdefault(plain[1] + plain[2].replace("\\", ""), entry)
            elif len(self._expressions) < MAX_EXPRESSIONS:
                self._expressions.append((_compiled(pattern, fields), entry))
            else:
                raise fields.error(f"it has over {MAX_EXPRESSIONS} regular expressions.")

    def value_for(self, module: str, default: float) -> float:
        names = (f"^{module}", *_endings(module))
        found = [self._plain[name] for name in names if name in self._plain]
        found += [entry for pattern, entry in self._expressions if pattern.fullmatch(module)]
        return min(found, default=(0, default))[1]


def _endings(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[first:]) for first in range(len(parts))]


def _compiled(pattern: str, fields: Fields) -> re.Pattern[str]:
    is_simple = (
        len(pattern) <= MAX_MODULE_CHARACTERS
        and sum(map(pattern.count, "*+{")) <= _MAX_REPEATS
        and max(pattern.count("("), pattern.count("?")) <= _MAX_GROUPS
        and not re.search(r"\)[*+{]|\(\?[^:]", pattern)
    )
    if not is_simple:
        raise fields.error(
            f"{shown(pattern)} could take too long to match. A pattern may have "
            f"{_MAX_REPEATS} repeats and {_MAX_GROUPS} groups, none of them repeated."
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(rf"(.*\.)?({pattern})")
    except (re.error, OverflowError) as error:
        raise fields.error(f"{shown(pattern)} is no regular expression ({error}).") from None


def _refuse_other_methods(fields: Fields) -> None:
    def refuse(key: str, what: str, advice: str = "Merge the adapter into its model") -> None:
        raise fields.error(f"{key} is {shown(fields.get(key))}, and {what}. {advice}.")

    if str(fields.get("peft_type", "LORA")).upper() != "LORA":
        refuse("peft_type", "only LORA is supported")
    if fields.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        refuse("task_type", "models only generate text", "Use an adapter for CAUSAL_LM")
    for key, feature in _UNSUPPORTED.items():
        if fields.get(key):
            refuse(key, f"{feature} is not supported")
    if fields.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE:
        advice = "Save it with PEFT's path_initial_model_for_weight_conversion, or merge it"
        refuse("init_lora_weights", "an adapter that changes its base cannot share it", advice)


def _unknown_keys(fields: Fields) -> list[str]:
    """PEFT turns each variant of LoRA on with a key such as `use_dora` or `arrow_config`."""
    unknown = [key for key in fields.unasked() if key not in _HARMLESS_KEYS and fields.values[key]]
    for key in unknown:
        if key.startswith("use_") or key.endswith("_config"):
            raise fields.error(
                f"{shown(key)} is set, and that variant of LoRA is not supported. Merge the "
                "adapter into its model."
            )
    return unknown
