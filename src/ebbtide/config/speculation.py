"""Settings of speculative decoding: vLLM's JSON object, and the flags that stand for its keys."""

import dataclasses
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ebbtide.config.declare import setting
from ebbtide.config.model import MMPROJ_OFF, ModelSettings, parse_quantization
from ebbtide.config.parsing import checking as resolve
from ebbtide.config.parsing.checking import KEYWORD, Given, settings_of
from ebbtide.config.parsing.flag_parser import suggestion
from ebbtide.config.parsing.values import parse_json_object
from ebbtide.types.errors import SettingsError

MAX_DRAFT_TOKENS = 64
MAX_NGRAM = 256
_DEFAULT_DRAFT_TOKENS = {"ngram": 11, "draft_model": 8, "mtp": 4}
_DEFAULT_SHORTEST, _DEFAULT_LONGEST = 2, 16
_AS_STORED = "none"
_NGRAM_NAMES = ("ngram", "[ngram]", "ngram_gpu")
_OFF = ("off", "false", "no", "none", "0")
# Keys of vLLM's that only choose how its own machinery gets the same answer.
_HARMLESS_KEYS = (
    "enforce_eager", "draft_tensor_parallel_size", "attention_backend", "moe_backend",
    "code_revision", "disable_by_batch_size", "disable_logprobs", "disable_log_stats",
    "disable_mqa_scorer", "disable_padded_drafter_batch", "draft_sample_method",
    "use_local_argmax_reduction", "num_speculative_tokens_per_batch_size",
    "enable_adaptive_verification",
)  # fmt: skip
_KEY_OF_FLAG = {
    "spec_method": "method",
    "speculative_model": "model",
    "spec_model": "model",
    "num_speculative_tokens": "num_speculative_tokens",
    "spec_tokens": "num_speculative_tokens",
    "ngram_prompt_lookup_min": "prompt_lookup_min",
    "ngram_prompt_lookup_max": "prompt_lookup_max",
    "speculative_model_quantization": "quantization",
    "speculative_max_model_len": "max_model_len",
}


def _parse_format(value: Any) -> str:
    if str(value).strip().lower() in ("bf16", "bfloat16"):
        return _AS_STORED
    return parse_quantization(value) or _AS_STORED


@dataclass(frozen=True)
class _Keys:
    """The keys of the JSON object."""

    method: str | None = setting(None, "`ngram`, `draft_model`, `mtp` or `none`.")
    model: str | None = setting(None, "The draft model.")
    num_speculative_tokens: int | None = setting(
        None, "The most tokens in a draft.", minimum=0, maximum=MAX_DRAFT_TOKENS
    )
    prompt_lookup_min: int | None = setting(None, "Of a match.", minimum=1, maximum=MAX_NGRAM)
    prompt_lookup_max: int | None = setting(None, "Of a match.", minimum=1, maximum=MAX_NGRAM)
    adaptive: bool = setting(True, "Whether drafts are only as long as pays.")
    revision: str | None = setting(None, "Of the draft model.")
    quantization: str | None = setting(
        None, "The format of the draft model's weights.", parse=_parse_format
    )
    max_model_len: int | None = setting(None, "Longer sequences get no drafts.", minimum=1)


_KEYS_OF_METHOD = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("model", "revision", "quantization", "max_model_len"),
    "mtp": ("max_model_len",),
}


@dataclass(frozen=True)
class Speculation:
    """What the settings come to, with every default filled in."""

    method: Literal["ngram", "draft_model", "mtp"]
    max_draft: int
    adaptive: bool
    shortest_ngram: int = _DEFAULT_SHORTEST
    longest_ngram: int = _DEFAULT_LONGEST
    model: str = ""
    revision: str | None = None
    quantization: str | None = None  # as it was given; None leaves the choice to the engine
    max_model_len: int | None = None

    def draft_settings(self, target: ModelSettings) -> ModelSettings:
        """The draft model is fetched and run as the target is, with a cache of its format."""
        return ModelSettings(
            model=self.model,
            revision=self.revision,
            hf_token=target.hf_token,
            download_dir=target.download_dir,
            load_format="dummy" if target.load_format == "dummy" else "auto",
            mmproj=MMPROJ_OFF,
            quantization=parse_quantization(self.quantization),
            quantization_cache_dir=target.quantization_cache_dir,
            dtype=target.dtype,
            kv_cache_dtype=target.kv_cache_dtype,
            enforce_eager=target.enforce_eager,
            max_seq_len_to_capture=target.max_seq_len_to_capture,
            generation_config="vllm",
            seed=target.seed,
        )


def _parse_config(value: Any) -> dict[str, Any] | None:
    if isinstance(value, str | bool) and str(value).strip().lower() in _OFF:
        return {"method": "none"}
    config = parse_json_object(value)
    for key in config:
        if key in _HARMLESS_KEYS:
            resolve.notice(f"{key} of speculative_config", "it tunes a part of vLLM's own design")
    return config or None


@dataclass(frozen=True)
class SpeculationSettings:
    speculative_config: Mapping[str, Any] | str | None = setting(
        None,
        "Speculative decoding, which changes no answer: a JSON object with `method` (`ngram`, "
        "`draft_model` or `mtp`), `model`, `num_speculative_tokens`, `prompt_lookup_min`, "
        "`prompt_lookup_max`, `quantization` and `adaptive`; or `off`. Default: the model's own "
        "MTP head, or else n-gram drafts.",
        aliases=("-sc",),
        parse=_parse_config,
    )
    spec_method: str | None = setting(None, "The speculative config's `method`.")
    spec_model: str | None = setting(None, "The speculative config's `model`.")
    spec_tokens: int | None = setting(None, "The speculative config's `num_speculative_tokens`.")
    speculative_model: str | None = setting(
        None, "vLLM 0.6's spelling of `model`; `[ngram]` chooses n-gram drafts."
    )
    num_speculative_tokens: int | None = setting(
        None, "vLLM 0.6's spelling of the key of that name; 0 turns speculation off."
    )
    ngram_prompt_lookup_min: int | None = setting(
        None, "vLLM 0.6's spelling of `prompt_lookup_min`."
    )
    ngram_prompt_lookup_max: int | None = setting(
        None, "vLLM 0.6's spelling of `prompt_lookup_max`."
    )
    speculative_model_quantization: str | None = setting(
        None, "vLLM 0.6's spelling of the draft model's `quantization`."
    )
    speculative_max_model_len: int | None = setting(
        None, "vLLM 0.6's spelling of the draft model's `max_model_len`."
    )

    def __post_init__(self) -> None:
        self.chosen()

    @property
    def is_default(self) -> bool:
        return all(value is None for value in dataclasses.astuple(self))

    def chosen(self, *, has_mtp_head: bool = False) -> Speculation | None:
        """None if speculation is off. Raises SettingsError."""
        try:
            return _choose(self._keys(), has_mtp_head)
        except SettingsError as error:
            raise SettingsError(f"speculative config: {error}") from None

    def _keys(self) -> _Keys:
        given = dict(self.speculative_config) if isinstance(self.speculative_config, dict) else {}
        for flag, key in _KEY_OF_FLAG.items():
            if (value := getattr(self, flag)) is None:
                continue
            if given.get(key) not in (None, value):
                raise SettingsError(f"{key} is also given as {resolve.flag_of(flag)}; keep one")
            given[key] = value
        declared, values = settings_of(_Keys), {}
        for key, value in given.items():
            if key in declared:
                values[key] = Given(value, KEYWORD).read(declared[key])
            elif key not in _HARMLESS_KEYS and value is not None:
                hint = suggestion(key, declared) or f"; the keys are {', '.join(declared)}"
                raise SettingsError(f"{reprlib.repr(key)} is not supported{hint}")
        return _Keys(**{key: value for key, value in values.items() if value is not None})


def _choose(keys: _Keys, has_mtp_head: bool) -> Speculation | None:
    if keys.model in _NGRAM_NAMES:
        keys = dataclasses.replace(keys, model=None, method=keys.method or "ngram")
    method = (keys.method or _implied_method(keys, has_mtp_head)).strip().lower()
    method = "ngram" if method in _NGRAM_NAMES else method
    method = "mtp" if method.endswith("_mtp") else method  # vLLM has a spelling for each family
    if method in _OFF or keys.num_speculative_tokens == 0:
        return None
    if method not in _KEYS_OF_METHOD:
        raise SettingsError(
            f"method {reprlib.repr(method)} is not supported. Use ngram, draft_model, mtp or none."
        )
    for other, names in _KEYS_OF_METHOD.items():
        for name in names:
            if name not in _KEYS_OF_METHOD[method] and getattr(keys, name) is not None:
                raise SettingsError(
                    f"{name} belongs to method {other}, not {method}. Leave it out."
                )
    max_draft = keys.num_speculative_tokens or _DEFAULT_DRAFT_TOKENS[method]
    if method == "ngram":
        return Speculation("ngram", max_draft, keys.adaptive, *_ngram_bounds(keys))
    if method == "mtp":
        return Speculation("mtp", max_draft, keys.adaptive, max_model_len=keys.max_model_len)
    if not keys.model:
        raise SettingsError(
            "method draft_model needs `model`: a small one with the same tokenizer."
        )
    return Speculation(
        "draft_model",
        max_draft,
        keys.adaptive,
        model=keys.model,
        revision=keys.revision,
        quantization=keys.quantization,
        max_model_len=keys.max_model_len,
    )


def _implied_method(keys: _Keys, has_mtp_head: bool) -> str:
    if keys.model:
        return "draft_model"
    asks_for_ngrams = keys.prompt_lookup_min or keys.prompt_lookup_max
    return "mtp" if has_mtp_head and not asks_for_ngrams else "ngram"


def _ngram_bounds(keys: _Keys) -> tuple[int, int]:
    longest = keys.prompt_lookup_max or max(_DEFAULT_LONGEST, keys.prompt_lookup_min or 0)
    shortest = keys.prompt_lookup_min or min(_DEFAULT_SHORTEST, longest)
    if shortest > longest:
        raise SettingsError(
            f"prompt_lookup_min is {shortest}, above prompt_lookup_max of {longest}. Swap them."
        )
    return shortest, longest


OFF = SpeculationSettings(speculative_config={"method": "none"})
