"""Writes what a generation produces as a response, whole or as events, and stores it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ebbtide.chat import events as chat
from ebbtide.outputs import ToolCall
from ebbtide.server.generating import ReplyWriter, take_only_choice
from ebbtide.server.json_pieces import json_parts, lazy_json, lazy_list
from ebbtide.server.openai.logprobs import LogprobWriter
from ebbtide.server.openai.replies import TokenLogprob
from ebbtide.server.openai.responses import output, replies
from ebbtide.server.openai.responses.events import Event, ResponseFraming, new_event
from ebbtide.server.openai.responses.store import ResponseStore, StoredResponse, stored_bytes
from ebbtide.server.openai.responses.tokens import WrittenTokens
from ebbtide.server.openai.responses.tools import ToolName
from ebbtide.serving.generation import Generation
from ebbtide.serving.output_processor import RequestState
from ebbtide.types.sizes import KIB, round_up

_ITEM_BYTES = 1024
_COPIES_OF_TEXT = 12  # it grows as UTF-8, and is written from a string, twice if it is packed
_CHARGE_STEP = 4 * KIB
_SMALL_ITEM_BYTES = 16 * KIB
_SMALL_TOKENS = 8  # with their best others, they make at most 20 KiB of logprobs


@dataclass(frozen=True, slots=True)
class Keeping:
    """Where a response is to be stored, and the JSON of its input items."""

    store: ResponseStore
    owner: str | None
    inputs: Sequence[bytes]


class ResponseWriter(ReplyWriter):
    """`brief` lacks the fields that repeat a long part of the request. `echoes` has their JSON."""

    framing: ResponseFraming

    def __init__(
        self,
        generation: Generation,
        is_streamed: bool,
        brief: replies.Response,
        echoes: Mapping[str, bytes],
        tools: Mapping[str, ToolName],
        packs_reasoning: bool,
        keeping: Keeping | None,
    ) -> None:
        self.generation, self.is_streamed = generation, is_streamed
        self.framing = ResponseFraming(brief)
        self._response, self._echoes, self._tools = brief, echoes, tools
        self._packs_reasoning = packs_reasoning
        self._keeping = keeping
        self._items: list[output.Item] = []
        self._open: output.Item | None = None
        self._num_characters = 0
        [state], params = generation.states, generation.params
        self._logprobs = LogprobWriter(state.pieces, False, params.skip_special_tokens)
        form = state.reply_form
        self._tokens = WrittenTokens(
            self._logprobs.output_bytes, form.markers if form else (), params.logprobs or 0
        )
        generation.front_bytes += stored_bytes(echoes.values()) + 4 * (
            form.num_bytes if form else 0
        )
        generation.front_bytes += stored_bytes(keeping.inputs) if keeping else 0

    def reply(self, call_id: Callable[[int, str], str] | None = None) -> replies.Response:
        """`call_id` gets each call's place among the calls and its id, and gives another."""
        deque(self._events(self.generation.states[0]), maxlen=0)
        calls = (item for item in self._items if isinstance(item, output.FunctionItem))
        for place, call in enumerate(calls):
            call.call_id = call_id(place, call.call_id) if call_id else call.call_id
        return self._with_output()

    def first_events(self) -> Iterable[bytes]:
        names = ("created", "in_progress")
        return self.framing.parts(new_event(name, response=self._with_echoes()) for name in names)

    def chunks(self, state: RequestState) -> Iterable[bytes]:
        return self.framing.parts(self._events(state))

    def small_chunks(self, state: RequestState) -> bytes | None:
        """Any token may end an item, whose last events repeat all of it."""
        is_scored = self.generation.params.logprobs is not None
        is_long = is_scored or (
            self._open is not None and len(self._open.written) > _SMALL_ITEM_BYTES
        )
        if state.num_untaken_tokens > _SMALL_TOKENS or (state.is_parsed and is_long):
            return None
        return b"".join(self.chunks(state))

    def last_events(self) -> Iterable[bytes]:
        return self.framing.parts([new_event(self._response.status, response=self._with_output())])

    def _events(self, state: RequestState) -> Iterator[Event]:
        if not state.updated_choices:
            return
        delta = take_only_choice(self.generation)
        self._tokens.add(delta)
        self._num_characters += len(delta.text)
        self._charge()
        for event in _joined(delta.events):
            yield from self._follow(event)
        if delta.end is not None:
            is_whole = delta.end.reason == "stop"
            if is_whole and all(isinstance(item, output.ThoughtItem) for item in self._items):
                yield from self._begin(self._new_message())  # clients look for an answer
            yield from self._close(is_whole)
            self._finish(state, is_whole)

    def _follow(self, event: chat.ReplyEvent) -> Iterator[Event]:
        match event:
            case chat.Content(text) if text:
                if not isinstance(self._open, output.MessageItem):
                    yield from self._begin(self._new_message())
            case chat.Reasoning(text) if text:
                if not isinstance(self._open, output.ThoughtItem):
                    packs = self._packs_reasoning
                    yield from self._begin(output.ThoughtItem(*self._next, self._tokens, packs))
            case chat.ToolCallStart():
                tool = self._tools.get(event.name) or ToolName(event.name)
                kind = output.CustomItem if tool.is_custom else output.FunctionItem
                yield from self._begin(kind(*self._next, event.id, tool))
            case ToolCall() | chat.ToolCallAbandoned():
                yield from self._close(isinstance(event, ToolCall))
        if isinstance(event, _TEXTS) and event.text and self._open is not None:
            yield from self._open.write(event.text)

    @property
    def _next(self) -> tuple[str, int]:
        return self._response.id, len(self._items)

    def _new_message(self) -> output.MessageItem:
        logprobs, tokens, num_top = self._logprobs, self._tokens, self.generation.params.logprobs

        def scores_of(places: range) -> list[TokenLogprob]:
            return logprobs.for_chat(tokens.scores_of(places), num_top or 0).content

        return output.MessageItem(*self._next, tokens, None if num_top is None else scores_of)

    def _begin(self, item: output.Item) -> Iterator[Event]:
        yield from self._close(is_whole=True)
        self._items.append(item)
        self._open = item
        self._charge()
        yield from item.open()

    def _close(self, is_whole: bool) -> Iterator[Event]:
        item, self._open = self._open, None
        if item is not None:
            yield from item.close(is_whole)

    def _charge(self) -> None:
        held = self._tokens.num_bytes + _COPIES_OF_TEXT * self._num_characters
        held += _ITEM_BYTES * len(self._items)
        self.generation.account.charge("response", round_up(held, _CHARGE_STEP))

    def _finish(self, state: RequestState, is_whole: bool) -> None:
        """It is stored before its client hears of the end, and may then ask for it."""
        thoughts = (item for item in self._items if isinstance(item, output.ThoughtItem))
        num_input = len(state.request.prompt_token_ids)
        num_output = state.metrics.num_generation_tokens
        usage = replies.ResponseUsage(
            num_input,
            replies.InputTokensDetails(self.generation.num_cached_tokens),
            num_output,
            replies.OutputTokensDetails(sum(len(item.places) for item in thoughts)),
            num_input + num_output,
        )
        self._response = response = replace(self._response, usage=usage)
        if is_whole:
            response.status, response.completed_at = "completed", int(time.time())
        else:
            response.status, response.incomplete_details = "incomplete", replies.IncompleteDetails()
        if self._keeping is not None:
            self._store(self._keeping)

    def _store(self, keeping: Keeping) -> None:
        outputs = [b"".join(json_parts(item.stored_shape())) for item in self._items]
        response = self._with_echoes()
        response.output = list(map(lazy_json, outputs))
        parts = list(json_parts(response))
        if keeping.store.has_room_for(itertools.chain(parts, keeping.inputs)):
            stored = StoredResponse(parts, keeping.inputs, outputs)
            keeping.store.put(keeping.owner, response.id, stored)
        else:
            self._response.store = False

    def _with_echoes(self) -> replies.Response:
        echoes: dict[str, Any] = {name: lazy_json(text) for name, text in self._echoes.items()}
        return replace(self._response, **echoes)

    def _with_output(self) -> replies.Response:
        response = self._with_echoes()
        response.output = lazy_list((item.shape() for item in self._items), 1)
        return response


_TEXTS = (chat.Content, chat.Reasoning, chat.ToolCallArguments)


def _joined(events: list[chat.ReplyEvent]) -> Iterator[chat.ReplyEvent]:
    """Neighbouring pieces of one text make one delta."""
    for _, group in itertools.groupby(events, type):
        run = list(group)
        texts = [event.text for event in run if isinstance(event, _TEXTS)]
        if len(texts) > 1 and isinstance(run[0], _TEXTS):
            yield replace(run[0], text="".join(texts))
        else:
            yield from run
