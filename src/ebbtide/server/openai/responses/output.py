"""The items of a response's output, each of which is written piece by piece and makes events."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

from msgspec import UNSET

from ebbtide.server.json_pieces import lazy_text
from ebbtide.server.openai.replies import TokenLogprob
from ebbtide.server.openai.responses import replies
from ebbtide.server.openai.responses.events import Event, new_event
from ebbtide.server.openai.responses.items import packed_reasoning
from ebbtide.server.openai.responses.store import item_id
from ebbtide.server.openai.responses.tokens import WrittenTokens
from ebbtide.server.openai.responses.tools import CUSTOM_INPUT, ToolName

Logprobs = Callable[[range], list[TokenLogprob]]  # for the places of tokens

_BEFORE_INPUT = f'{{"{CUSTOM_INPUT}": "'  # as the parsers of calls spell it
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]++|\\u[0-9a-fA-F]{4}|\\[^u])*+')


class Item(ABC):
    _prefix: str

    def __init__(self, response_id: str, index: int) -> None:
        self.id = item_id(self._prefix, response_id, index)
        self.status: replies.ItemStatus = "in_progress"
        self.written = bytearray()  # UTF-8
        self._index = index

    @abstractmethod
    def shape(self) -> replies.OutputItem:
        """It may be lazy, so it can be written only once."""

    def stored_shape(self) -> replies.OutputItem:
        return self.shape()

    def open(self) -> Iterator[Event]:
        yield new_event("output_item.added", output_index=self._index, item=self.shape())

    @abstractmethod
    def write(self, text: str) -> Iterator[Event]: ...

    def close(self, is_whole: bool) -> Iterator[Event]:
        self.status = "completed" if is_whole else "incomplete"
        yield from self._last_events()
        yield new_event("output_item.done", output_index=self._index, item=self.shape())

    @abstractmethod
    def _last_events(self) -> Iterator[Event]: ...

    def _text(self) -> str:
        return lazy_text(self.written.decode())

    def _event(self, name: str, /, **fields: object) -> Event:
        return new_event(name, item_id=self.id, output_index=self._index) | fields


class _TextItem(Item):
    """It has one part."""

    def __init__(self, response_id: str, index: int, tokens: WrittenTokens) -> None:
        super().__init__(response_id, index)
        self.places = range(0)  # of its tokens
        self._tokens = tokens

    @abstractmethod
    def _part(self) -> replies.OutputText | replies.ReasoningText: ...

    @abstractmethod
    def _text_done(self) -> Event: ...

    def open(self) -> Iterator[Event]:
        yield from super().open()
        yield self._event("content_part.added", content_index=0, part=self._part())

    def _last_events(self) -> Iterator[Event]:
        self.places = self._tokens.find(self.written, is_whole=True)
        yield self._text_done()
        yield self._event("content_part.done", content_index=0, part=self._part())


class MessageItem(_TextItem):
    _prefix = "msg"

    def __init__(
        self, response_id: str, index: int, tokens: WrittenTokens, logprobs: Logprobs | None
    ) -> None:
        super().__init__(response_id, index, tokens)
        self._logprobs = logprobs

    def shape(self) -> replies.OutputMessage:
        content = [] if self.status == "in_progress" else [self._part()]
        return replies.OutputMessage(self.id, self.status, content)

    def stored_shape(self) -> replies.OutputMessage:
        """Logprobs would be hundreds of times the size of their text."""
        return replies.OutputMessage(self.id, self.status, [replies.OutputText(self._text(), [])])

    def write(self, text: str) -> Iterator[Event]:
        self.written += text.encode()
        sent = self.places.stop
        if self._logprobs is not None:
            self.places = self._tokens.find(self.written, is_whole=False)
        scores = self._scores(range(max(sent, self.places.start), self.places.stop))
        delta = lazy_text(text)
        yield self._event("output_text.delta", content_index=0, delta=delta, logprobs=scores)

    def _part(self) -> replies.OutputText:
        return replies.OutputText(self._text(), self._scores(self.places))

    def _text_done(self) -> Event:
        scores = self._scores(self.places)
        return self._event("output_text.done", content_index=0, text=self._text(), logprobs=scores)

    def _scores(self, places: range) -> list[TokenLogprob]:
        return [] if self._logprobs is None else self._logprobs(places)


class ThoughtItem(_TextItem):
    _prefix = "rs"

    def __init__(
        self, response_id: str, index: int, tokens: WrittenTokens, is_packed: bool
    ) -> None:
        super().__init__(response_id, index, tokens)
        self._is_packed = is_packed

    def shape(self) -> replies.ReasoningItem:
        if self.status == "in_progress":
            return replies.ReasoningItem(self.id, self.status, [])
        packed = lazy_text(packed_reasoning(self.written)) if self._is_packed else UNSET
        return replies.ReasoningItem(self.id, self.status, [self._part()], packed)

    def write(self, text: str) -> Iterator[Event]:
        self.written += text.encode()
        yield self._event("reasoning_text.delta", content_index=0, delta=lazy_text(text))

    def _part(self) -> replies.ReasoningText:
        return replies.ReasoningText(self._text())

    def _text_done(self) -> Event:
        return self._event("reasoning_text.done", content_index=0, text=self._text())


class FunctionItem(Item):
    _prefix = "fc"

    def __init__(self, response_id: str, index: int, call_id: str, tool: ToolName) -> None:
        super().__init__(response_id, index)
        self.call_id = call_id
        self._tool = tool

    def shape(self) -> replies.OutputItem:
        name, namespace = self._tool.name, self._tool.namespace or UNSET
        kind = replies.CustomCallItem if self._tool.is_custom else replies.FunctionCallItem
        return kind(self.id, self.status, self.call_id, name, self._text(), namespace)

    def write(self, text: str) -> Iterator[Event]:
        self.written += text.encode()
        yield self._event("function_call_arguments.delta", delta=lazy_text(text))

    def _last_events(self) -> Iterator[Event]:
        name = self._tool.name
        yield self._event("function_call_arguments.done", name=name, arguments=self._text())


class CustomItem(FunctionItem):
    """The model writes a function's arguments, and the tool's text is taken out of them."""

    _prefix = "ctc"
    _unread = ""  # of the arguments
    _is_in_text = False

    def write(self, text: str) -> Iterator[Event]:
        self._unread += text
        if not self._is_in_text and self._unread.startswith(_BEFORE_INPUT):
            self._unread, self._is_in_text = self._unread.removeprefix(_BEFORE_INPUT), True
        if self._is_in_text and (found := _WHOLE_CHARACTERS.match(self._unread)):
            self._unread = self._unread[found.end() :]
            yield from self._add(json.loads(f'"{found[0]}"', strict=False))

    def _add(self, text: str) -> Iterator[Event]:
        if text:
            self.written += text.encode()
            yield self._event("custom_tool_call_input.delta", delta=lazy_text(text))

    def _last_events(self) -> Iterator[Event]:
        if not self._is_in_text and self.status == "completed":
            yield from self._add(_text_among(self._unread))
        self._unread = ""
        yield self._event("custom_tool_call_input.done", input=self._text())


def _text_among(arguments: str) -> str:
    """For a model that has named the argument otherwise, or has given several."""
    values = json.loads(arguments, strict=False)
    only = next(iter(values.values())) if len(values) == 1 else values.get(CUSTOM_INPUT)
    return only if isinstance(only, str) else arguments if values else ""
