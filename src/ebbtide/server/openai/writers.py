"""Writes what a generation produces as completion or chat replies, whole or in chunks.

What is long in a reply is lazy, so only the choice that is going out exists as objects.
"""

import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, TypeVar

from msgspec import UNSET, UnsetType
from msgspec.json import encode

from ebbtide.chat.events import ReplyEvent
from ebbtide.chat.images import without_images
from ebbtide.config.server import ServerSettings
from ebbtide.server.framing import event_parts
from ebbtide.server.generating import ReplyWriter, check_ending
from ebbtide.server.json_pieces import lazy_list, lazy_text
from ebbtide.server.openai import replies
from ebbtide.server.openai.deltas import DeltaMaker, message_call
from ebbtide.server.openai.logprobs import (
    NO_ECHO,
    NUMBERS_PER_BATCH,
    Echo,
    LogprobWriter,
    num_characters,
    text_offsets,
)
from ebbtide.server.openai.requests import ChatRequest, CompletionRequest, StreamOptions
from ebbtide.serving.generation import Generation
from ebbtide.serving.output_processor import ChoiceDelta, RequestState

Choice = TypeVar("Choice", replies.CompletionChoice, replies.ChatChoice)

_SMALL_CHUNK_SCORES = 256  # of tokens and their best others; as JSON each is about 100 bytes


def _prompt_ids(state: RequestState) -> memoryview:
    """It gives Python's integers one at a time."""
    return state.request.prompt_token_ids.data


class Writer(ReplyWriter, Generic[Choice]):
    """What completions and chats share."""

    _chunk_shape: type[replies.Completion] | type[replies.ChatChunk]

    def __init__(
        self,
        name: str,
        request: CompletionRequest | ChatRequest,
        generation: Generation,
        settings: ServerSettings,
    ) -> None:
        self.generation = generation
        self.is_streamed = bool(request.stream)
        self.reports_progress = bool(request.return_progress)
        params = generation.params
        answering = generation.states[0].request.adapter or generation.model
        self._envelope = (name, int(time.time()), answering.name)
        self._pieces = generation.model.inputs.pieces
        as_token_ids = request.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(
            self._pieces,
            settings.return_tokens_as_token_ids if as_token_ids is None else as_token_ids,
            params.skip_special_tokens,
        )
        self._returns_ids = bool(request.return_token_ids)
        self._repeats_prompt = self._returns_ids or bool(request.echo)
        self._most_small_tokens = _SMALL_CHUNK_SCORES // (1 + (params.logprobs or 0))
        self._listed_for_prompt = None if request.stream else request.prompt_logprobs

        options = request.stream_options or StreamOptions()
        forced = settings.enable_force_include_usage
        self._ends_with_usage = forced or bool(options.include_usage)
        self._repeats_usage = forced or bool(
            options.include_usage and options.continuous_usage_stats
        )
        has_more = params.logprobs is not None or self._returns_ids or self._repeats_usage
        self._is_text_only = not has_more
        self._prompt_tokens = sum(len(each.request.prompt_token_ids) for each in generation.states)
        self._num_sent_tokens = 0  # counted only if each chunk has the usage

    def reply(self, edit: Callable[[Choice], None] = lambda choice: None) -> replies.WholeReply:
        """For a generation that is over. `edit` gets each choice before it is written."""
        states = self.generation.states
        for state in states:
            check_ending(state)

        def choices() -> Iterator[Choice]:
            for state in states:
                for index in range(self.generation.params.n):
                    choice = self._whole_choice(state, self.generation.take(state, index))
                    edit(choice)
                    yield choice

        return self._whole(lazy_list(choices(), 1))

    def chunks(self, state: RequestState) -> Iterator[bytes]:
        """An event for each choice that is updated, with all that has come since its last."""
        for index in sorted(state.updated_choices):
            check_ending(state)
            untaken = state.num_untaken_tokens
            chunk = self._chunk(state, self.generation.take(state, index))
            if self._repeats_usage:
                self._num_sent_tokens += untaken - state.num_untaken_tokens
                chunk.usage = self._usage(self._num_sent_tokens)
            yield from event_parts(chunk)

    def small_chunks(self, state: RequestState) -> bytes | None:
        """`chunks` at once, or None if they could be long."""
        is_long = state.num_untaken_tokens > self._most_small_tokens
        if is_long or (self._repeats_prompt and state.has_new_choice):
            return None
        events = b""
        if self._is_text_only:  # as nearly every chunk is
            for index, text in state.take_texts():
                if index or state.index or not isinstance(text, str):
                    events += b"data: %b\n\n" % encode(self._text_chunk(state, index, text))
                else:
                    events += encode(text).join(self._around_text)
        return events + b"".join(self.chunks(state)) if state.updated_choices else events

    def progress_event(self, state: RequestState, num_computed_tokens: int) -> bytes:
        total = len(state.request.prompt_token_ids)
        progress = replies.PromptProgress(state.index, num_computed_tokens, total)
        return b"".join(
            event_parts(self._chunk_shape(*self._envelope, [], prompt_progress=progress))
        )

    def last_events(self) -> Iterable[bytes]:
        shape = self._chunk_shape
        return (
            event_parts(shape(*self._envelope, [], self._usage())) if self._ends_with_usage else ()
        )

    @cached_property
    def _around_text(self) -> list[bytes]:
        """The first choice's event of plain text, before and after that text."""
        chunk = self._text_chunk(self.generation.states[0], 0, "")
        return b"".join(event_parts(chunk)).rsplit(b'""', 1)

    def _usage(self, completion: int | None = None) -> replies.Usage:
        prompt, states = self._prompt_tokens, self.generation.states
        if completion is None:
            completion = sum(state.metrics.num_generation_tokens for state in states)
        details = replies.PromptTokensDetails(self.generation.num_cached_tokens)
        return replies.Usage(prompt, completion, prompt + completion, details)

    def _token_ids(self, delta: ChoiceDelta) -> list[int] | UnsetType:
        return lazy_list(delta.token_ids.words(), NUMBERS_PER_BATCH) if self._returns_ids else UNSET

    def _prompt_token_ids(self, state: RequestState) -> list[int] | UnsetType:
        return lazy_list(_prompt_ids(state), NUMBERS_PER_BATCH) if self._returns_ids else UNSET

    def _prompt_logprobs(self, state: RequestState) -> replies.PromptLogprobs | UnsetType:
        if self._listed_for_prompt is None:
            return UNSET
        if state.prompt_scores is None or not state.has_started:
            return []
        return self._logprobs.for_prompt(state.prompt_scores, self._listed_for_prompt)

    @abstractmethod
    def _whole(self, choices: list[Choice]) -> replies.WholeReply: ...

    @abstractmethod
    def _whole_choice(self, state: RequestState, delta: ChoiceDelta) -> Choice: ...

    @abstractmethod
    def _chunk(
        self, state: RequestState, delta: ChoiceDelta
    ) -> replies.Completion | replies.ChatChunk: ...

    @abstractmethod
    def _text_chunk(self, state: RequestState, index: int, text: Any) -> object:
        """For what `take_texts` gives."""


class CompletionWriter(Writer[replies.CompletionChoice]):
    _chunk_shape = replies.Completion

    def __init__(
        self,
        name: str,
        request: CompletionRequest,
        generation: Generation,
        settings: ServerSettings,
    ) -> None:
        super().__init__(name, request, generation, settings)
        self._echoes = bool(request.echo)
        self._listed = request.logprobs
        self._text_ends: dict[int, int] = {}  # in characters, for each open choice with scores

    def _whole(self, choices: list[replies.CompletionChoice]) -> replies.Completion:
        return replies.Completion(*self._envelope, choices, self._usage())

    def _whole_choice(self, state: RequestState, delta: ChoiceDelta) -> replies.CompletionChoice:
        choice = self._choice(state, delta)
        choice.prompt_logprobs = self._prompt_logprobs(state)
        return choice

    def _chunk(self, state: RequestState, delta: ChoiceDelta) -> replies.Completion:
        return replies.Completion(*self._envelope, [self._choice(state, delta)])

    def _text_chunk(self, state: RequestState, index: int, text: str) -> object:
        index += state.index * self.generation.params.n
        choice = replies.CompletionChoice(index, text, None, None, None)
        return replies.Completion(*self._envelope, [choice])

    def _choice(self, state: RequestState, delta: ChoiceDelta) -> replies.CompletionChoice:
        index = state.index * self.generation.params.n + delta.index
        echoed = (state.prompt_text or "") if delta.is_first and self._echoes else ""
        choice = replies.CompletionChoice(index, lazy_text(delta.text, echoed), None, None, None)
        if delta.end is not None:
            choice.finish_reason, choice.stop_reason = delta.end.reason, delta.end.stop_reason
        if self._returns_ids:
            choice.token_ids = self._token_ids(delta)
            choice.prompt_token_ids = self._prompt_token_ids(state) if delta.is_first else UNSET
        if delta.scores is not None and self._listed is not None:
            bytes_of = self._logprobs.output_bytes.__getitem__
            start = self._text_ends.pop(index, len(echoed))
            if delta.end is None:
                added = map(bytes_of, delta.token_ids.words())
                self._text_ends[index] = start + sum(map(num_characters, added))
            choice.logprobs = self._logprobs.for_completion(
                self._echo(state, echoed) if delta.is_first and self._echoes else NO_ECHO,
                delta.token_ids.words(),
                delta.scores,
                self._listed,
                text_offsets(map(bytes_of, delta.token_ids.words()), start),
            )
        return choice

    def _echo(self, state: RequestState, text: str) -> Echo:
        token_ids, bytes_of = _prompt_ids(state), self._pieces.with_special.__getitem__
        # What the tokenizer put in front, such as a start token or a space, is not in the echo.
        added = max(sum(map(num_characters, map(bytes_of, token_ids))) - len(text), 0)
        offsets = text_offsets(map(bytes_of, token_ids), -added)
        if not state.has_started:  # it was aborted in its prefill
            return Echo(token_ids, len(token_ids), (), offsets)
        return Echo(token_ids, 1, state.prompt_scores or (), offsets)


class ChatWriter(Writer[replies.ChatChoice]):
    _chunk_shape = replies.ChatChunk

    def __init__(
        self, name: str, request: ChatRequest, generation: Generation, settings: ServerSettings
    ) -> None:
        super().__init__(name, request, generation, settings)
        self._deltas = DeltaMaker(includes_reasoning=request.include_reasoning is not False)
        self._listed = request.top_logprobs or 0
        self._role = settings.response_role
        self._echo = ""
        continues = request.continue_final_message or request.add_generation_prompt is False
        if continues or request.echo:
            last = without_images(request.messages[-1])
            if continues:
                self._role = last["role"]
            if request.echo and last["role"] == self._role:
                self._echo = last["content"]
        form = generation.states[0].reply_form
        generation.front_bytes += sum(map(sys.getsizeof, (self._echo, self._role)))
        generation.front_bytes += form.num_bytes if form else 0
        self._has_sent_prompt = False

    def _whole(self, choices: list[replies.ChatChoice]) -> replies.ChatCompletion:
        [state] = self.generation.states
        of_prompt = (self._prompt_token_ids(state), self._prompt_logprobs(state))
        return replies.ChatCompletion(*self._envelope, choices, self._usage(), *of_prompt)

    def _whole_choice(self, state: RequestState, delta: ChoiceDelta) -> replies.ChatChoice:
        part = self._chunk_choice(state, delta)
        calls = list(map(message_call, part.delta.tool_calls or ())) or UNSET
        content = None if part.delta.content is UNSET else part.delta.content
        message = replies.ChatMessage(self._role, content, None, part.delta.reasoning, calls)
        stop_reason = None if delta.end is None else delta.end.stop_reason
        return replies.ChatChoice(
            part.index, message, part.logprobs, part.finish_reason, stop_reason, part.token_ids
        )

    def _chunk(self, state: RequestState, delta: ChoiceDelta) -> replies.ChatChunk:
        chunk = replies.ChatChunk(*self._envelope, [self._chunk_choice(state, delta)])
        if not self._has_sent_prompt:
            self._has_sent_prompt = True
            chunk.prompt_token_ids = self._prompt_token_ids(state)
        return chunk

    def _text_chunk(self, state: RequestState, index: int, text: str | list[ReplyEvent]) -> object:
        if isinstance(text, str):
            part = replies.ChatDelta(content=text)
        else:
            part = self._deltas.delta(index, text)
        return replies.ChatChunk(
            *self._envelope, [replies.ChatChunkChoice(index, part, None, None)]
        )

    def _chunk_choice(self, state: RequestState, delta: ChoiceDelta) -> replies.ChatChunkChoice:
        index, end = delta.index, delta.end
        part = self._deltas.delta(index, delta.events)
        content = part.content or ""
        echoed = self._echo if delta.is_first else ""
        # Clients that join deltas arrive at a null content only if no delta had any.
        if content or echoed or not state.is_parsed or (end and not self._deltas.has_calls(index)):
            part.content = lazy_text(content, echoed)
        if delta.is_first:
            part.role = self._role  # with the first token: a chunk ahead of it would look like one
        choice = replies.ChatChunkChoice(index, part, None, None)
        if delta.scores is not None:
            choice.logprobs = self._logprobs.for_chat(delta.scores, self._listed)
        if self._returns_ids:
            choice.token_ids = self._token_ids(delta)
        if end is not None:
            choice.finish_reason = self._deltas.finish(index, end.reason)
            choice.stop_reason = end.stop_reason
        return choice


AnyWriter = CompletionWriter | ChatWriter
