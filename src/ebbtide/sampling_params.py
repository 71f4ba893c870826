"""How a request's tokens are chosen and when they end: vLLM's fields, defaults and ranges.

Everything that can be checked without a model is checked here, on construction.
"""

import enum
import functools
import math
from collections.abc import Mapping
from typing import Annotated, Any, Self, get_args, get_origin

import msgspec

from ebbtide.types.checks import (
    check_count,
    checked_flag,
    checked_integer,
    checked_integers,
    checked_list,
    checked_number,
    checked_text,
    refusal,
)
from ebbtide.types.errors import InvalidRequestError

__all__ = [
    "BeamSearchParams",
    "GuidedDecodingParams",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
]

MAX_GRAMMAR_CHOICES = 16_384
KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
MAX_CHOICES = 16_384
MAX_STOP_STRINGS = 256
MAX_BAD_WORDS = 4_096
MAX_PHRASE_CHARACTERS = 4_096  # of one stop string or bad word
MAX_STOP_TOKEN_IDS = 4_096
MAX_LISTED_TOKEN_IDS = 2**19  # in logit_bias or allowed_token_ids: more than any vocabulary
# Within these a float32 logit stays finite through the bias, the penalty and the temperature.
MAX_LOGIT_BIAS = 1e20
_REPETITION_PENALTIES = (1e-6, 1e6)
MAX_LENGTH_PENALTY = 32.0
OPENAI_MAX_LOGIT_BIAS = 100.0

_Flag = Annotated[bool, checked_flag]
_Text = Annotated[str | None, checked_text]


def _check_fields(params: msgspec.Struct) -> None:
    """A field of `Annotated[type, check, *limits]` becomes `check(name, value, *limits)`."""
    for name, default, (check, *limits) in _checks_of(type(params)):
        if (value := getattr(params, name)) is not default:
            setattr(params, name, check(name, value, *limits))


@functools.cache
def _checks_of(kind: Any) -> list[tuple[str, Any, tuple[Any, ...]]]:
    fields = [each for each in msgspec.structs.fields(kind) if get_origin(each.type) is Annotated]
    return [(each.name, each.default, get_args(each.type)[1:]) for each in fields]


def _checked_logprobs(name: str, value: object) -> int | None:
    if value is False:
        return None
    return 1 if value is True else checked_integer(name, value, -1)


def _checked_instance(name: str, value: object, kind: type) -> object:
    if not isinstance(value, kind):
        raise refusal(name, f"a {kind.__name__}", value)
    return value


def _checked_phrases(name: str, value: object, max_items: int) -> list[str]:
    items = [value] if isinstance(value, str) else checked_list(name, value, max_items)
    phrases = [checked_text(name, item) for item in items]
    for phrase in phrases:
        if not 1 <= len(phrase) <= MAX_PHRASE_CHARACTERS:
            raise refusal(name, f"strings of 1 to {MAX_PHRASE_CHARACTERS:,} characters", phrase)
    return list(dict.fromkeys(phrases))


def _checked_token_ids(name: str, value: object, max_items: int) -> list[int]:
    token_ids = checked_integers(name, value, max_items)
    for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
        checked_integer(name, token_id, 0)
    return list(dict.fromkeys(token_ids))


def _checked_biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise refusal(name, "a mapping from token id to bias", value)
    check_count(name, len(value), MAX_LISTED_TOKEN_IDS)
    biases = {}
    for key, bias in value.items():
        try:
            token_id = checked_integer(name, int(key) if isinstance(key, str) else key, 0)
        except ValueError:
            raise refusal(name, "keyed by token ids, which start at 0", key) from None
        if isinstance(bias, float) and bias == -math.inf:  # the usual way to ban a token
            bias = -MAX_LOGIT_BIAS
        biases[token_id] = checked_number(name, bias, -MAX_LOGIT_BIAS, MAX_LOGIT_BIAS)
    return biases


class Thinking(msgspec.Struct, frozen=True, gc=False):
    """Free text between two markers, which may come before the text that a grammar governs."""

    start: str  # such as "<think>"
    end: str
    # The prompt has written `start`. If it has not, the output may begin with it, or do without.
    is_open: bool = False
    resume: str = ""  # what the model must write after `end`, such as the start of a new message


class StructuredOutputsParams(msgspec.Struct, omit_defaults=True):
    """Give exactly one of `KINDS`. Raises `InvalidRequestError`, a `ValueError`, otherwise."""

    json: Any = None  # a JSON schema: a dict, its text, or a pydantic model's class
    regex: _Text = None
    choice: list[str] | None = None
    grammar: _Text = None  # in Lark's syntax, or in GBNF
    json_object: bool | None = None
    disable_any_whitespace: _Flag = False
    disable_additional_properties: _Flag = False
    whitespace_pattern: _Text = None  # a regex for what may stand between JSON's tokens
    structural_tag: _Text = None
    thinking: Annotated[Thinking | None, _checked_instance, Thinking] = None
    asked_in: str = "structured_outputs"  # the request's field, which a refusal names
    header: str = ""  # what the model must write before the constrained text, after any thinking

    def __post_init__(self) -> None:
        if self.json_object is not None:
            self.json_object = checked_flag("json_object", self.json_object) or None
        given = [kind for kind in KINDS if getattr(self, kind) is not None]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured_outputs needs exactly one of {', '.join(KINDS)}; it has "
                f"{' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        if not isinstance(self.json, Mapping | str | bool | None):
            raise refusal("json", "a JSON schema, as an object or as text", self.json)
        _check_fields(self)
        if self.choice is not None:
            choices = checked_list("choice", self.choice, MAX_GRAMMAR_CHOICES)
            self.choice = [checked_text("choice", choice) for choice in choices]
            if not self.choice:
                raise refusal("choice", "a list of at least one string", [])

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    def clone(self) -> "StructuredOutputsParams":
        """A copy that is checked again. It shares the schema, which nothing changes."""
        names = StructuredOutputsParams.__struct_fields__
        return StructuredOutputsParams(*(getattr(self, name) for name in names))


class GuidedDecodingParams(StructuredOutputsParams, kw_only=True):
    """The name that older versions of vLLM use."""

    # Every backend of theirs means the same constraint, and here there is nothing to fall back to.
    backend: str | None = None
    disable_fallback: bool = False


class RequestOutputKind(enum.Enum):
    """What each `RequestOutput` of a stream holds."""

    CUMULATIVE = 0  # everything so far
    DELTA = 1  # what is new since the last one
    FINAL_ONLY = 2  # there is only one, with everything


class SamplingParams(msgspec.Struct, omit_defaults=True):
    """The settings of one request. Raises `InvalidRequestError`, a `ValueError`, if one is wrong.

    After construction `stop`, `stop_token_ids` and `bad_words` are always lists.
    """

    n: Annotated[int, checked_integer, 1, MAX_CHOICES] = 1
    presence_penalty: Annotated[float, checked_number, -2, 2] = 0.0
    frequency_penalty: Annotated[float, checked_number, -2, 2] = 0.0
    repetition_penalty: Annotated[float, checked_number, *_REPETITION_PENALTIES] = 1.0
    temperature: Annotated[float, checked_number, 0, 2] = 1.0  # 0 is greedy
    top_p: Annotated[float, checked_number, 0, 1] = 1.0
    top_k: Annotated[int, checked_integer, -1] = 0  # 0 and -1 are off
    min_p: Annotated[float, checked_number, 0, 1] = 0.0
    seed: Annotated[int | None, checked_integer, -(2**63), 2**64 - 1] = None  # -1 means None
    stop: Annotated[str | list[str] | None, _checked_phrases, MAX_STOP_STRINGS] = None
    stop_token_ids: Annotated[list[int] | None, _checked_token_ids, MAX_STOP_TOKEN_IDS] = None
    ignore_eos: _Flag = False
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: Annotated[int, checked_integer, 0] = 0
    # How many of the best tokens to list; -1 is all of them.
    logprobs: Annotated[int | None, _checked_logprobs] = None
    prompt_logprobs: Annotated[int | None, _checked_logprobs] = None
    logit_bias: Annotated[dict[int, float] | None, _checked_biases] = None
    allowed_token_ids: Annotated[list[int] | None, _checked_token_ids, MAX_LISTED_TOKEN_IDS] = None
    bad_words: Annotated[list[str] | None, _checked_phrases, MAX_BAD_WORDS] = None
    detokenize: _Flag = True
    skip_special_tokens: _Flag = True
    # True keeps the spaces that the tokenizer's decoder adds. It never adds any of its own.
    spaces_between_special_tokens: _Flag = True
    include_stop_str_in_output: _Flag = False
    truncate_prompt_tokens: int | None = None  # keep the prompt's last tokens; -1 is all that fit
    output_kind: Annotated[RequestOutputKind, _checked_instance, RequestOutputKind] = (
        RequestOutputKind.CUMULATIVE
    )
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # the older name; it moves to the new

    def __post_init__(self) -> None:
        if self.structured_outputs is not None or self.guided_decoding is not None:
            self._check_structure()
        _check_fields(self)
        self.seed = None if self.seed == -1 else self.seed
        self.stop, self.stop_token_ids = self.stop or [], self.stop_token_ids or []
        self.bad_words = self.bad_words or []
        if self.top_p == 0:
            raise refusal("top_p", "above 0 and at most 1", 0)
        if self.allowed_token_ids == []:
            raise refusal("allowed_token_ids", "left out or hold at least one id", [])
        if self.max_tokens is not None:
            self.max_tokens = checked_integer("max_tokens", self.max_tokens, 0)
            if self.min_tokens > self.max_tokens:
                wanted = f"at most max_tokens ({self.max_tokens:,})"
                raise refusal("min_tokens", wanted, self.min_tokens)
        if self.truncate_prompt_tokens is not None:
            self.truncate_prompt_tokens = checked_truncation(self.truncate_prompt_tokens)
        if self.stop and not self.detokenize:
            raise InvalidRequestError(
                "stop strings need detokenize=True. Set it, or use stop_token_ids.", "stop"
            )

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """As a protocol gives them: None is "not given", and biases are clipped to OpenAI's range.

        The exception is `max_tokens`, where None keeps its meaning.
        """
        given = {
            name: value
            for name, value in fields.items()
            if value is not None or name == "max_tokens"
        }
        params = cls(**given)
        if params.logit_bias:
            params.logit_bias = {
                token_id: max(-OPENAI_MAX_LOGIT_BIAS, min(bias, OPENAI_MAX_LOGIT_BIAS))
                for token_id, bias in params.logit_bias.items()
            }
        return params

    def clone(self) -> Self:
        """An independent copy, checked again: fields may have been assigned since construction."""
        return type(self)(*msgspec.structs.astuple(self))

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or []

    def _check_structure(self) -> None:
        if self.structured_outputs is not None and self.guided_decoding is not None:
            raise InvalidRequestError(
                "guided_decoding is the older name of structured_outputs. Give only one.",
                "guided_decoding",
            )
        given = self.guided_decoding if self.structured_outputs is None else self.structured_outputs
        if not isinstance(given, StructuredOutputsParams):
            raise refusal("structured_outputs", "a StructuredOutputsParams", given)
        self.structured_outputs, self.guided_decoding = given.clone(), None


class BeamSearchParams(msgspec.Struct, omit_defaults=True):
    """The settings of a beam search. Beams rank by logprob / generated length ** length_penalty."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    # Beams are scored on the unfiltered logits, as in vLLM, so no temperature changes them.
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int = 0
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        self.beam_width = checked_integer("beam_width", self.beam_width, 1, MAX_CHOICES)
        self.length_penalty = checked_length_penalty(self.length_penalty)
        self.to_sampling_params()

    def to_sampling_params(self) -> SamplingParams:
        """The settings that every beam follows."""
        return SamplingParams(
            n=self.beam_width,
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            temperature=self.temperature,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
        )


def checked_length_penalty(value: object) -> float:
    return checked_number("length_penalty", value, -MAX_LENGTH_PENALTY, MAX_LENGTH_PENALTY)


def checked_truncation(value: object) -> int:
    count = checked_integer("truncate_prompt_tokens", value, -1)
    if count == 0:
        raise refusal("truncate_prompt_tokens", "at least 1, or -1 for as many as fit", 0)
    return count
