"""Writes what a generation produces as completion or chat replies, whole or in chunks.

What is long in a reply is lazy, so only the choice that is going out exists as objects.
"""

import sys
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from ebbtide.chat.messages import normalize_messages
from ebbtide.chat.reply_parser import ReplyForm
from ebbtide.config.server import ServerSettings
from ebbtide.request import GRAMMAR_FAILURE
from ebbtide.server.errors import HttpError
from ebbtide.server.http.exchange import event, event_parts
from ebbtide.server.http.json_pieces import lazy_list, lazy_text
from ebbtide.server.openai import replies
from ebbtide.server.openai.chat_messages import MessageMaker, ReadingMessageMaker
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

_SMALL_NEWS_BYTES = 1024  # on the tapes; as JSON it is at most a few dozen times that


def _check_ending(state: RequestState) -> None:
    if state.error is None:
        return
    if state.error.startswith(GRAMMAR_FAILURE):  # clients would retry a 503, and fail again
        raise HttpError(400, f"{state.error}.", param="structured_outputs")
    raise HttpError(503, f"the engine could not finish: {state.error}")


def _prompt_ids(state: RequestState) -> memoryview:
    """It gives Python's integers one at a time."""
    return state.request.prompt_token_ids.data


class Writer(Generic[Choice]):
    """What the two protocols share."""

    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        generation: Generation,
        settings: ServerSettings,
    ) -> None:
        self._generation = generation
        params = generation.params
        self._envelope = (generation.name, int(time.time()), generation.model.name)
        self._pieces = generation.model.builder.pieces
        as_token_ids = request.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(
            self._pieces,
            settings.return_tokens_as_token_ids if as_token_ids is None else as_token_ids,
            params.skip_special_tokens,
        )
        self._returns_ids = bool(request.return_token_ids)
        self._repeats_prompt = self._returns_ids or bool(request.echo)
        self._is_text_only = params.n == 1 and params.logprobs is None and not self._returns_ids
        self._listed_for_prompt = None if request.stream else request.prompt_logprobs

        options = request.stream_options or StreamOptions()
        forced = settings.enable_force_include_usage
        self._ends_with_usage = forced or bool(options.include_usage)
        self._repeats_usage = forced or bool(
            options.include_usage and options.continuous_usage_stats
        )
        self._prompt_tokens = sum(len(each.request.prompt_token_ids) for each in generation.states)
        self._completion_tokens = 0
        self._cached_tokens = 0
        self._begun: set[int] = set()  # by prompt

    def reply(self, edit: Callable[[Choice], None] = lambda choice: None) -> replies.WholeReply:
        """For a generation that is over. `edit` gets each choice before it is written."""
        states = self._generation.states
        for state in states:
            _check_ending(state)
            self._completion_tokens += state.metrics.num_generation_tokens
            self._cached_tokens += state.num_cached_tokens

        def choices() -> Iterator[Choice]:
            for state in states:
                for index in range(self._generation.params.n):
                    choice = self._whole_choice(state, self._generation.take(state, index))
                    edit(choice)
                    yield choice

        return self._whole(lazy_list(choices(), 1))

    def chunks(self, state: RequestState) -> Iterator[bytes]:
        """An event for each choice that has news, with all that has come since its last."""
        if state.index not in self._begun:
            self._begun.add(state.index)
            self._cached_tokens += state.num_cached_tokens
        for index in sorted(state.choices_with_news):
            _check_ending(state)
            delta = self._generation.take(state, index)
            self._completion_tokens += len(delta.token_ids)
            yield from event_parts(self._chunk(state, delta))

    def small_chunks(self, state: RequestState) -> bytes | None:
        """`chunks` at once, or None if they could be long."""
        # Nearly every chunk is of this kind.
        if self._is_text_only and (taken := state.take_text()) is not None:
            self._completion_tokens += taken[1]
            return event(self._text_chunk(state, taken[0]))
        if self._repeats_prompt and state.has_first_news:
            return None
        if not state.has_news_within(_SMALL_NEWS_BYTES):
            return None
        return b"".join(self.chunks(state))

    def last_chunk(self) -> bytes:
        return event(self._usage_chunk()) if self._ends_with_usage else b""

    def _usage(self) -> replies.Usage:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        details = replies.PromptTokensDetails(self._cached_tokens)
        return replies.Usage(prompt, completion, prompt + completion, details)

    def _usage_so_far(self) -> replies.Usage | UnsetType:
        return self._usage() if self._repeats_usage else UNSET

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

    def _whole(self, choices: list[Choice]) -> replies.WholeReply:
        raise NotImplementedError

    def _whole_choice(self, state: RequestState, delta: ChoiceDelta) -> Choice:
        raise NotImplementedError

    def _chunk(self, state: RequestState, delta: ChoiceDelta) -> msgspec.Struct:
        raise NotImplementedError

    def _text_chunk(self, state: RequestState, text: str) -> msgspec.Struct:
        raise NotImplementedError

    def _usage_chunk(self) -> msgspec.Struct:
        raise NotImplementedError


class CompletionWriter(Writer[replies.CompletionChoice]):
    def __init__(
        self, request: CompletionRequest, generation: Generation, settings: ServerSettings
    ) -> None:
        super().__init__(request, generation, settings)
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
        choice = self._choice(state, delta)
        return replies.Completion(*self._envelope, [choice], self._usage_so_far())

    def _text_chunk(self, state: RequestState, text: str) -> replies.Completion:
        choice = replies.CompletionChoice(state.index, text, None, None, None)
        return replies.Completion(*self._envelope, [choice], self._usage_so_far())

    def _usage_chunk(self) -> replies.Completion:
        return replies.Completion(*self._envelope, [], self._usage())

    def _choice(self, state: RequestState, delta: ChoiceDelta) -> replies.CompletionChoice:
        index = state.index * self._generation.params.n + delta.index
        echoed = (state.prompt_text or "") if delta.is_first and self._echoes else ""
        text = lazy_text(echoed, delta.text)
        choice = replies.CompletionChoice(index, text, None, delta.finish_reason, delta.stop_reason)
        choice.token_ids = self._token_ids(delta)
        if delta.is_first:
            choice.prompt_token_ids = self._prompt_token_ids(state)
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
        token_ids, bytes_of = _prompt_ids(state), self._pieces.bytes_of
        # What the tokenizer put in front, such as a start token or a space, is not in the echo.
        added = max(sum(map(num_characters, map(bytes_of, token_ids))) - len(text), 0)
        offsets = text_offsets(map(bytes_of, token_ids), -added)
        if not state.has_started:  # it was aborted in its prefill
            return Echo(token_ids, len(token_ids), None, offsets)
        return Echo(token_ids, 1, state.prompt_scores, offsets)


class ChatWriter(Writer[replies.ChatChoice]):
    def __init__(
        self,
        request: ChatRequest,
        generation: Generation,
        settings: ServerSettings,
        form: ReplyForm | None,
    ) -> None:
        super().__init__(request, generation, settings)
        self._messages = (
            MessageMaker()
            if form is None
            else ReadingMessageMaker(form, request.include_reasoning is not False)
        )
        self._listed = request.top_logprobs or 0
        self._role = settings.response_role
        self._echo = ""
        continues = request.continue_final_message or request.add_generation_prompt is False
        if continues or request.echo:
            [last] = normalize_messages(request.messages[-1:])
            if continues:
                self._role = last["role"]
            if request.echo and last["role"] == self._role:
                self._echo = last["content"]
        kept = (self._echo, self._role, *(form.tool_names if form else ()))
        generation.front_bytes += sum(map(sys.getsizeof, kept))
        self._has_sent_prompt = False

    def _whole(self, choices: list[replies.ChatChoice]) -> replies.ChatCompletion:
        [state] = self._generation.states
        of_prompt = (self._prompt_token_ids(state), self._prompt_logprobs(state))
        return replies.ChatCompletion(*self._envelope, choices, self._usage(), *of_prompt)

    def _whole_choice(self, state: RequestState, delta: ChoiceDelta) -> replies.ChatChoice:
        message = self._messages.message(delta.index, self._role, delta.text)
        if message.content or self._echo:
            message.content = lazy_text(self._echo, message.content or "")
        reason = self._messages.finish_reason(delta.index, delta.finish_reason)
        scores, token_ids = self._scores(delta), self._token_ids(delta)
        return replies.ChatChoice(
            delta.index, message, scores, reason, delta.stop_reason, token_ids
        )

    def _chunk(self, state: RequestState, delta: ChoiceDelta) -> replies.ChatChunk:
        part = self._messages.delta(delta.index, delta.text, delta.end is not None)
        reason = self._messages.finish_reason(delta.index, delta.finish_reason)
        choice = replies.ChatChunkChoice(delta.index, part, self._scores(delta), reason)
        choice.token_ids = self._token_ids(delta)
        chunk = replies.ChatChunk(*self._envelope, [choice], self._usage_so_far())
        if delta.is_first:
            # The role comes with the first token. A chunk ahead of it would look like one.
            part.role = self._role
            if self._echo:
                part.content = lazy_text(self._echo, part.content or "")
        if not self._has_sent_prompt:
            self._has_sent_prompt = True
            chunk.prompt_token_ids = self._prompt_token_ids(state)
        if delta.end is not None:
            choice.stop_reason = delta.stop_reason
        return chunk

    def _text_chunk(self, state: RequestState, text: str) -> replies.ChatChunk:
        choice = replies.ChatChunkChoice(0, self._messages.delta(0, text, False), None, None)
        return replies.ChatChunk(*self._envelope, [choice], self._usage_so_far())

    def _usage_chunk(self) -> replies.ChatChunk:
        return replies.ChatChunk(*self._envelope, [], self._usage())

    def _scores(self, delta: ChoiceDelta) -> replies.ChatLogprobs | None:
        return None if delta.scores is None else self._logprobs.for_chat(delta.scores, self._listed)


AnyWriter = CompletionWriter | ChatWriter
