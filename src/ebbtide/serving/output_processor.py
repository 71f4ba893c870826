"""Collects what the engine commits, and hands it out choice by choice when it is asked for.

Taking a step in only appends to tapes. Text is made once, when a choice is taken.
"""

import time
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ebbtide.logprobs import Logprob, PositionLogprobs
from ebbtide.outputs import RequestMetrics
from ebbtide.request import (
    PROMPT,
    EngineRequest,
    Finished,
    FinishReason,
    Scores,
    Started,
    StepOutputs,
    score_dtype,
)
from ebbtide.serving.memory.spool import Tape
from ebbtide.tokenizer.detokenizer import Detokenizer, TokenPieces

_BATCH_TOKENS = 4096
_LEAST_TAPE_BYTES = 16  # so that many choices count as much news
_BATCH_SCORE_WORDS = 512  # as objects and then as JSON, a word takes a hundred times its size


class ScoreTable:
    """The logprobs of consecutive positions. It can be read many times, a batch at a time."""

    __slots__ = ("_dtype", "tape")

    def __init__(self, num_top: int) -> None:
        self._dtype = score_dtype(num_top)
        self.tape = Tape()

    def batches(self) -> Iterator[NDArray[np.void]]:
        """Each is an array of `score_dtype`."""
        record_words = self._dtype.itemsize // 4
        for words in self.tape.batches(max(_BATCH_SCORE_WORDS // record_words, 1) * record_words):
            yield np.frombuffer(words, self._dtype)

    def logprobs(self) -> Iterator[float]:
        for batch in self.batches():
            yield from batch["logprob"].tolist()

    def positions(self) -> Iterator[PositionLogprobs]:
        for batch in self.batches():
            columns = (batch[name].tolist() for name in self._dtype.names or ())
            for token_id, logprob, rank, top_ids, top_logprobs in zip(*columns, strict=True):
                position = {token_id: Logprob(logprob, rank)}
                for place, other_id in enumerate(top_ids):
                    if other_id != token_id:
                        position[other_id] = Logprob(top_logprobs[place], place + 1)
                yield position


@dataclass(slots=True)
class ChoiceDelta:
    """What has come of one choice since it was last taken."""

    index: int
    is_first: bool
    text: str
    token_ids: Tape
    scores: ScoreTable | None  # None unless logprobs were asked for
    end: Finished | None

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self.end is None else self.end.reason

    @property
    def stop_reason(self) -> str | int | None:
        return None if self.end is None else self.end.stop_reason


class _Choice:
    """It exists from a choice's first token until its end has been taken."""

    __slots__ = ("detokenizer", "end", "num_tokens", "scores", "token_ids")

    def __init__(self, num_top: int | None) -> None:
        self.num_tokens = 0
        self.token_ids = Tape()
        self.scores = None if num_top is None else ScoreTable(num_top)
        self.end: Finished | None = None
        self.detokenizer: Detokenizer | None = None  # until it is first taken

    def tapes(self) -> tuple[Tape, ...]:
        return (self.token_ids,) if self.scores is None else (self.token_ids, self.scores.tape)


class RequestState:
    """One engine request on this side of the engine."""

    def __init__(
        self, request: EngineRequest, prompt_text: str | None, pieces: TokenPieces, index: int = 0
    ) -> None:
        self.index = index  # among its caller's prompts
        self.request = request
        self.request_id = request.request_id
        self.prompt_text = prompt_text
        self.pieces = pieces
        num_top = request.params.prompt_logprobs
        self.prompt_scores = None if num_top is None else ScoreTable(num_top)
        self.has_started = False  # the prompt is computed, and all of it is scored
        self.num_open_choices = request.params.n
        self.num_cached_tokens = 0
        self.num_tokens_of_longest_choice = 0  # among those that have ended
        self.error: str | None = None  # why the engine gave up on a choice
        self.metrics = RequestMetrics(arrival_time=time.time(), queued_ts=time.monotonic())
        self.choices_with_news: dict[int, _Choice] = {}
        self._choices: dict[int, _Choice] = {}
        self._ended = bytearray(request.params.n)  # by choice
        self._num_ended_tokens = 0
        # Its `Generation` keeps these. The counts are of all choices' tokens.
        self.due_tokens = 0.0  # that make the next news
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
    def has_first_news(self) -> bool:
        """Whether a choice would be taken for the first time."""
        return any(choice.detokenizer is None for choice in self.choices_with_news.values())

    def has_news_within(self, num_bytes: int) -> bool:
        """Whether the choices' untaken tapes are all in memory, and take no more than this."""
        for choice in self.choices_with_news.values():
            for tape in choice.tapes():
                num_bytes -= tape.resident_bytes + _LEAST_TAPE_BYTES
                if num_bytes < 0 or not tape.is_in_memory:
                    return False
        return True

    def tapes(self) -> Iterator[Tape]:
        """Those that have not been taken."""
        if self.prompt_scores is not None:
            yield self.prompt_scores.tape
        for choice in self.choices_with_news.values():
            yield from choice.tapes()

    def start(self, started: Started) -> None:
        self.has_started = True
        self.num_cached_tokens = started.num_cached_tokens
        self.metrics.scheduled_ts = started.scheduled_time

    def add_token(self, index: int, token_id: int, now: float) -> None:
        choice = self.choices_with_news[index] = self._choices.get(index) or self._begin(index)
        choice.num_tokens += 1
        choice.token_ids.tail.append(token_id)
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
        choice = self.choices_with_news[index] = self._choices.get(index) or self._begin(index)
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
        """For one of `choices_with_news`."""
        choice = self.choices_with_news.pop(index)
        is_first = choice.detokenizer is None
        detokenizer = choice.detokenizer = choice.detokenizer or self._blank_detokenizer.copy()
        for batch in choice.token_ids.batches(_BATCH_TOKENS):
            detokenizer.extend(batch)
        text = (
            detokenizer.take() if choice.end is None else detokenizer.finish(choice.end.trim_bytes)
        )
        delta = ChoiceDelta(index, is_first, text, choice.token_ids, choice.scores, choice.end)
        if choice.end is None:
            choice.token_ids = Tape()
            if choice.scores is not None:
                choice.scores = ScoreTable(self.request.params.logprobs or 0)
        else:
            del self._choices[index]
        return delta

    def take_text(self) -> tuple[str, int] | None:
        """A cheaper `take` for an only choice with no logprobs: its new text and number of tokens.

        None if there is more to tell than that.
        """
        choice = self.choices_with_news.get(0)
        if choice is None or choice.detokenizer is None or choice.end is not None:
            return None
        tape = choice.token_ids
        if not tape.is_in_memory or len(tape.tail) > _BATCH_TOKENS:
            return None
        self.choices_with_news.clear()
        token_ids, tape.tail = tape.tail, array("i")
        choice.detokenizer.extend(token_ids)
        return choice.detokenizer.take(), len(token_ids)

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
