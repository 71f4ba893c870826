"""Turns a request's `structured_outputs` into a grammar that is known to compile, or refuses it."""

import hashlib
import json
import threading
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ebbtide.config.structured import StructuredOutputsConfig
from ebbtide.request import Grammar, ThinkingMarkers
from ebbtide.sampling_params import StructuredOutputsParams, Thinking
from ebbtide.structured.schema.rewrite import HINT, MAX_SCHEMA_DEPTH, Hints, JsonStyle
from ebbtide.structured.tool_calls import tool_refusal
from ebbtide.structured.trial_process import TrialProcess
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.checks import shown
from ebbtide.types.errors import InvalidRequestError

MAX_GRAMMAR_CHARACTERS = 2**20
TRIAL_IDLE_SECONDS = 2.0  # then a trial's process ends, and gives its memory back
_CACHED_CHARACTERS = 4 * 2**20
_CHARACTERS_PER_ENTRY = 1024  # so that small ones are bounded in number too
_NAMES = {"json": "the JSON schema", "choice": "the list of choices", "json_object": "json_object"}


class TrialLimits(NamedTuple):
    """What one trial may use."""

    seconds: float  # of the CPU
    num_bytes: int


# Each has a queue of its own. Nearly every grammar passes the first, so none waits for a slow one.
ALLOWANCES = (TrialLimits(0.1, 8 * 2**20), TrialLimits(2.0, 128 * 2**20))


class _TrialResult(NamedTuple):
    lark: str = ""
    num_bytes: int = 0
    error: str = ""
    is_slow: bool = False


@dataclass(frozen=True, slots=True)
class Constraint:
    """What a request asked for. Its `grammar` is empty until it has passed a trial."""

    kind: str
    text: str
    style: JsonStyle
    key: bytes
    grammar: Grammar
    asked_in: str


class GrammarChecker:
    """One model's. Any thread may use it, and every refusal is an `InvalidRequestError`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        end_token_ids: tuple[int, ...],
        config: StructuredOutputsConfig,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._end_token_ids = end_token_ids
        self._config = config
        self._processes = {allowance: TrialProcess(TRIAL_IDLE_SECONDS) for allowance in ALLOWANCES}
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[bytes, _TrialResult] = OrderedDict()  # the last used is last
        self._cached_characters = 0

    def read(self, asked: StructuredOutputsParams) -> Constraint:
        """Takes no longer than copying the text would."""
        kind, config = asked.kind, self._config
        if not self._end_token_ids:
            raise _refused(asked, "the model has no end token to finish it with")
        text = _as_text(asked)
        style = JsonStyle(
            asked.disable_any_whitespace or config.disable_any_whitespace,
            asked.disable_additional_properties or config.disable_additional_properties,
            asked.whitespace_pattern,
        )
        size = len(text) + len(style.whitespace_pattern or "")
        if size > MAX_GRAMMAR_CHARACTERS:
            problem = f"it has {size:,} characters, and the limit is {MAX_GRAMMAR_CHARACTERS:,}"
            raise _refused(asked, problem)
        key = hashlib.sha256(json.dumps([kind, text, style]).encode()).digest()
        # A call inside the thinking would not be read as one.
        starts_at_once = config.enable_in_reasoning and asked.asked_in != "tools"
        grammar = Grammar(thinking=None if starts_at_once else self._markers(asked.thinking))
        grammar.header_token_ids = self._token_ids(asked.header)
        return Constraint(kind, text, style, key, grammar, asked.asked_in)

    def recall(self, constraint: Constraint) -> bool:
        """Fills in the grammar, or raises, if it has had its trial. Returns whether it has."""
        with self._lock:
            verdict = self._verdicts.get(constraint.key)
            if verdict is None:
                return False
            self._verdicts.move_to_end(constraint.key)
        _apply(verdict, constraint)
        return True

    def attempt(self, constraint: Constraint, allowance: TrialLimits, num_bytes: int) -> bool:
        """Blocks for one trial. Returns false if the grammar needs the next allowance.

        `num_bytes` is the allowance's, or as much of it as can be spared.
        """
        question = {"kind": constraint.kind, "text": constraint.text, "style": constraint.style}
        limits = {"seconds": allowance.seconds, "num_bytes": num_bytes}
        # A tool's schema may be a mere hint, of which less is kept until the grammar passes.
        has_hints = constraint.asked_in == "tools" and json.dumps(HINT) in constraint.text
        for hints in Hints if has_hints else [Hints.ALL]:
            given = question | limits | {"hints": hints}
            answer = self._processes[allowance].ask(self._introduction, given)
            if "lark" in answer or ("ran_out_of" in answer and allowance != ALLOWANCES[-1]):
                break
        if lack := answer.pop("ran_out_of", None):
            if allowance != ALLOWANCES[-1]:
                return False
            needed = f"{allowance.seconds:g} seconds"
            if lack == "memory":
                needed = f"{num_bytes >> 20} MiB, or too deep a stack,"
            answer["error"] = f"it takes more than {needed} to compile. Simplify it"
        verdict = _TrialResult(**answer, is_slow=allowance != ALLOWANCES[0])
        if not lack or num_bytes == allowance.num_bytes:
            self._remember(constraint.key, verdict)
        _apply(verdict, constraint)
        return True

    def verify(self, constraint: Constraint) -> None:
        """Blocks until the grammar is filled in or refused."""
        for allowance in ALLOWANCES:
            if self.recall(constraint) or self.attempt(constraint, allowance, allowance.num_bytes):
                return

    def _remember(self, key: bytes, verdict: _TrialResult) -> None:
        with self._lock:
            if key not in self._verdicts:
                self._verdicts[key] = verdict
                self._cached_characters += len(verdict.lark) + _CHARACTERS_PER_ENTRY
            while self._cached_characters > _CACHED_CHARACTERS:
                _, oldest = self._verdicts.popitem(last=False)
                self._cached_characters -= len(oldest.lark) + _CHARACTERS_PER_ENTRY

    def _markers(self, thinking: Thinking | None) -> ThinkingMarkers | None:
        if thinking is None:
            return None
        if not thinking.end:
            raise InvalidRequestError("thinking has an empty end.", "structured_outputs")
        start = () if thinking.is_open else tuple(self._tokenizer.encode(thinking.start, False))
        if max(start, default=0) >= self._vocab_size or not (start or thinking.is_open):
            return None  # the model has no way to begin thinking
        return ThinkingMarkers(start, thinking.end.encode(), self._token_ids(thinking.resume))

    def _token_ids(self, text: str) -> tuple[int, ...]:
        token_ids = tuple(self._tokenizer.encode(text, False)) if text else ()
        if max(token_ids, default=0) >= self._vocab_size:
            raise InvalidRequestError(
                f"An answer must begin with {shown(text)}, which the model cannot write.",
                "structured_outputs",
            )
        return token_ids

    @cached_property
    def _introduction(self) -> dict[str, Any]:
        vocabulary = self._tokenizer.vocabulary
        special = [
            (token, vocabulary.bytes_of(token).decode(errors="replace"))
            for token in np.flatnonzero(vocabulary.special[: self._vocab_size]).tolist()
        ]
        return {"size": self._vocab_size, "special": special, "end": self._end_token_ids[0]}


def _as_text(asked: StructuredOutputsParams) -> str:
    value = getattr(asked, asked.kind)
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, allow_nan=False, default=_plain, separators=(",", ":"))
    except RecursionError:
        problem = f"it is nested too deeply, over {MAX_SCHEMA_DEPTH} levels"
    except (TypeError, ValueError) as error:
        problem = f"it is not JSON: {error}"
    raise _refused(asked, problem)


def _plain(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _apply(verdict: _TrialResult, constraint: Constraint) -> None:
    if not verdict.lark:
        if constraint.asked_in == "tools":
            raise tool_refusal(constraint.text, verdict.error)
        raise _refused(constraint, verdict.error)
    constraint.grammar.lark = verdict.lark
    constraint.grammar.compiled_bytes = verdict.num_bytes
    constraint.grammar.is_slow_to_compile = verdict.is_slow


def _refused(asked: StructuredOutputsParams | Constraint, problem: str) -> InvalidRequestError:
    name = "tools" if asked.asked_in == "tools" else _NAMES.get(asked.kind, f"the {asked.kind}")
    return InvalidRequestError(f"{name} cannot be used: {problem}.", asked.asked_in)
