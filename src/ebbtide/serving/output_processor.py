"""Collects what the engine commits, and hands it out choice by choice when it is asked for.

Taking a step in only appends to tapes. Text is made once, when a choice is taken.
"""

import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from msgspec import Struct

from ebbtide.chat.events import Content, ReplyEvent
from ebbtide.chat.reply_parser import ReplyForm, ReplyParser
from ebbtide.outputs import RequestMetrics
from ebbtide.request import (
    PROMPT,
    EngineRequest,
    Finished,
    FinishReason,
    Scores,
    Started,
    StepOutputs,
)
from ebbtide.serving.memory.spool import Tape
from ebbtide.structured.checker import Constraint
from ebbtide.tokenizer.detokenizer import Detokenizer, TokenPieces

_BATCH_TOKENS = 4096
_BATCH_RECORDS = 16

# A position's token, its logprob and its rank; then the best tokens and theirs, best first.
TokenScore: TypeAlias = tuple[int, float, int, Sequence[int], Sequence[float]]


class ScoreTable:
    """The logprobs of consecutive positions, as `score_dtype` has them. It can be read again."""

    __slots__ = ("_num_top", "tape")

    def __init__(self, num_top: int) -> None:
        self._num_top = num_top
        self.tape = Tape()

    def __iter__(self) -> Iterator[TokenScore]:
        count = self._num_top
        for words in self.tape.batches(_BATCH_RECORDS * (3 + 2 * count)):
            for row in struct.iter_unpack(f"ifi{count}i{count}f", words):
                yield row[0], row[1], row[2], row[3 : 3 + count], row[3 + count :]


class ChoiceDelta(Struct):
    """What has come of one choice since it was last taken."""

    index: int
    is_first: bool
    text: str  # as the model wrote it
    events: list[ReplyEvent]  # that text as reasoning, content and tool calls
    token_ids: Tape
    scores: ScoreTable | None  # None unless logprobs were asked for
    end: Finished | None


class _Choice:
    """It exists from a choice's first token until its end has been taken."""

    __slots__ = ("detokenizer", "end", "num_tokens", "parser", "scores", "token_ids")

    def __init__(self, num_top: int | None) -> None:
        self.num_tokens = 0
        self.token_ids = Tape()
        self.scores = None if num_top is None else ScoreTable(num_top)
        self.end: Finished | None = None
        self.detokenizer: Detokenizer | None = None  # until it is first taken
        self.parser: ReplyParser | None = None

    def tapes(self) -> tuple[Tape, ...]:
        return (self.token_ids,) if self.scores is None else (self.token_ids, self.scores.tape)


class RequestState:
    """One engine request on this side of the engine."""

    def __init__(
        self,
        request: EngineRequest,
        prompt_text: str | None,
        pieces: TokenPieces,
        index: int = 0,
        reply_form: ReplyForm | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        self.index = index  # among its caller's prompts
        self.request = request
        self.request_id = request.request_id
        self.prompt_text = prompt_text
        self.pieces = pieces
        self.reply_form = reply_form  # a chat's
        self.is_parsed = reply_form is not None and bool(reply_form.markers)
        self.constraint = constraint  # whose grammar the request has
        num_top = request.params.prompt_logprobs
        self.prompt_scores = None if num_top is None else ScoreTable(num_top)
        self.has_started = False  # the prompt is computed, and all of it is scored
        self.num_open_choices = request.params.n
        self.num_cached_tokens = 0
        self.num_untaken_tokens = 0
        self.num_tokens_of_longest_choice = 0  # among those that have ended
        self.error: str | None = None  # why the engine gave up on a choice
        self.metrics = RequestMetrics(arrival_time=time.time(), queued_ts=time.monotonic())
        self.updated_choices: dict[int, _Choice] = {}
        self._choices: dict[int, _Choice] = {}
        self._ended = bytearray(request.params.n)  # by choice
        self._num_ended_tokens = 0
        # Its `Generation` keeps these. The counts are of all choices' tokens.
        self.due_tokens = 0.0  # that make the next update
        self.next_audit = 0
        self.grown_bytes = 0
        self.last_token_time = 0.0

    @property
    def finished(self) -> bool:
        return self.num_open_choices == 0

    @property
    def num_tokens_of_open_choices(self) -> int:
        return self.metrics.num_generation_tokens - self._num_ended_tokens

    @property
    def has_new_choice(self) -> bool:
        """Whether a choice would be taken for the first time."""
        return any(choice.detokenizer is None for choice in self.updated_choices.values())

    def tapes(self) -> Iterator[Tape]:
        """Those that have not been taken."""
        if self.prompt_scores is not None:
            yield self.prompt_scores.tape
        for choice in self.updated_choices.values():
            yield from choice.tapes()

    def start(self, started: Started) -> None:
        self.has_started = True
        self.num_cached_tokens = started.num_cached_tokens
        self.metrics.scheduled_ts = started.scheduled_time

    def add_token(self, index: int, token_id: int, now: float) -> None:
        choice = self.updated_choices[index] = self._choices.get(index) or self._begin(index)
        choice.num_tokens += 1
        choice.token_ids.tail.append(token_id)
        self.num_untaken_tokens += 1
        metrics = self.metrics
        if not metrics.num_generation_tokens:
            metrics.first_token_ts = now
            metrics.first_token_latency = now - metrics.queued_ts
        metrics.num_generation_tokens += 1
        metrics.last_token_ts = now

    def add_scores(self, scores: Scores) -> None:
        is_prompt = scores.choice == PROMPT
        table = self.prompt_scores if is_prompt else self._choices[scores.choice].scores
        assert table is not None
        table.tape.tail.frombytes(scores.records)

    def end_choice(self, end: Finished) -> None:
        index = end.choice
        if self._ended[index]:
            return
        self._ended[index] = True
        choice = self.updated_choices[index] = self._choices.get(index) or self._begin(index)
        choice.end = end
        self.num_open_choices -= 1
        self._num_ended_tokens += choice.num_tokens
        self.num_tokens_of_longest_choice = max(
            self.num_tokens_of_longest_choice, choice.num_tokens
        )
        if end.reason == "error":
            self.error = str(end.stop_reason)

    def end(self, reason: FinishReason) -> None:
        """Ends the open choices here, for a request that the engine will say no more about."""
        for index in range(len(self._ended)):
            self.end_choice(Finished(self.request_id, index, reason))

    def take(self, index: int) -> ChoiceDelta:
        """For one of `updated_choices`."""
        choice = self.updated_choices.pop(index)
        token_ids, scores, end = choice.token_ids, choice.scores, choice.end
        is_first = choice.detokenizer is None
        if choice.detokenizer is None:
            choice.detokenizer = self._blank_detokenizer.copy()
            if self.reply_form is not None and self.is_parsed:
                choice.parser = ReplyParser(self.reply_form)
        for batch in token_ids.batches(_BATCH_TOKENS):
            choice.detokenizer.extend(batch)
            self.num_untaken_tokens -= len(batch)
        if end is None:
            text = choice.detokenizer.take()
            choice.token_ids = Tape()
            if scores is not None:
                choice.scores = ScoreTable(self.request.params.logprobs or 0)
        else:
            text = choice.detokenizer.finish(end.trim_bytes)
            del self._choices[index]
        events: list[ReplyEvent] = [Content(text)]
        if choice.parser is not None:
            ends_turn = end is not None and end.reason == "stop" and end.stop_reason is None
            events = choice.parser.read(text, end is not None, ends_turn)
        return ChoiceDelta(index, is_first, text, events, token_ids, scores, end)

    def take_texts(self) -> list[tuple[int, str | list[ReplyEvent]]]:
        """A cheaper `take`, for choices without logprobs in the middle of their streams.

        Each one's index, and its new text; or its events, if it is parsed. Others are left.
        """
        taken: list[tuple[int, str | list[ReplyEvent]]] = []
        updated, self.updated_choices = self.updated_choices, {}
        for index, choice in updated.items():
            tape = choice.token_ids
            if choice.detokenizer is None or choice.end is not None or tape.is_spilled:
                self.updated_choices[index] = choice
                continue
            text = choice.detokenizer.take(tape.tail)
            self.num_untaken_tokens -= len(tape.tail)
            del tape.tail[:]
            taken.append(
                (index, text if choice.parser is None else choice.parser.read(text, False))
            )
        return taken

    @cached_property
    def _blank_detokenizer(self) -> Detokenizer:
        return Detokenizer(self.pieces, self.request.params)

    def _begin(self, index: int) -> _Choice:
        choice = self._choices[index] = _Choice(self.request.params.logprobs)
        return choice


class OutputProcessor:
    """Hands each step's outputs to the requests that they belong to."""

    def __init__(self) -> None:
        self._open: dict[int, RequestState] = {}

    def add(self, state: RequestState) -> None:
        self._open[state.request_id] = state

    def discard(self, request_id: int) -> None:
        """Whatever the engine still says about the request is dropped."""
        self._open.pop(request_id, None)

    def feed(self, step: StepOutputs) -> Iterable[RequestState]:
        """Returns the requests that got a token or an end. Those that finished are forgotten."""
        find = self._open.get
        touched = {}
        for started in step.started:
            if state := find(started.request_id):
                state.start(started)
        rows = zip(
            step.request_ids.tolist(), step.choices.tolist(), step.token_ids.tolist(), strict=True
        )
        for request_id, choice, token_id in rows:
            if state := find(request_id):
                state.add_token(choice, token_id, step.time)
                touched[request_id] = state
        for scores in step.scores:
            if state := find(scores.request_id):
                state.add_scores(scores)
        for end in step.finished:
            if state := find(end.request_id):
                _share_stop_string(end, state.request)
                state.end_choice(end)
                touched[end.request_id] = state
                if state.finished:
                    del self._open[end.request_id]
        return touched.values()


def _share_stop_string(end: Finished, request: EngineRequest) -> None:
    """Each of thousands of choices would otherwise keep a copy."""
    if end.reason == "stop" and isinstance(end.stop_reason, str):
        strings = request.params.stop_strings
        end.stop_reason = strings[strings.index(end.stop_reason)]
