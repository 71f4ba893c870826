"""Splits the text of a chat reply into reasoning, content and tool calls, as it arrives."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ebbtide.chat.events import Content, Reasoning, ReplyEvent, joined
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ParameterTypes
from ebbtide.chat.tool_parsers.base import CallWriter, ToolParser
from ebbtide.sampling_params import Thinking


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """What a reply may hold beside plain text. It keeps no schema: a request may queue for long."""

    thinking: Thinking | None = None
    tool_parser: ToolParser | None = None
    tool_names: frozenset[str] = frozenset()  # those that may be called
    allows_many_calls: bool = True
    # By tool, if the parser has a `syntax`.
    parameter_types: Mapping[str, ParameterTypes] = field(default_factory=dict)

    @property
    def num_bytes(self) -> int:
        own = (self.tool_names, *self.tool_names, self.parameter_types)
        of_types = sum(types.num_bytes for types in self.parameter_types.values())
        return sum(map(sys.getsizeof, own)) + of_types

    @property
    def markers(self) -> tuple[str, ...]:
        around_thinking = (self.thinking.start, self.thinking.end) if self.thinking else ()
        return around_thinking + (self.tool_parser.markers if self.tool_parser else ())


class ReplyParser:
    """One choice's. Its events join to the same whole however the text is cut."""

    def __init__(self, form: ReplyForm) -> None:
        self._scanner = Scanner()
        self._events: list[ReplyEvent] = []
        emit = self._events.append
        self._calls = None
        if form.tool_parser is not None:
            self._calls = CallWriter(
                form.tool_parser,
                form.tool_names,
                form.parameter_types,
                form.allows_many_calls,
                emit,
            )
        self._steps = _read_reply(self._scanner, form, self._calls, emit)

    def read(self, text: str, is_last: bool) -> list[ReplyEvent]:
        self._scanner.add(text, is_last)
        next(self._steps, None)
        if self._calls is not None:
            self._calls.flush()
        events = self._events.copy()
        self._events.clear()
        return events


class _Text:
    """Holds space back until more text follows, as the space beside a marker is only layout."""

    def __init__(self, kind: type[Content | Reasoning], emit: Callable[[ReplyEvent], None]) -> None:
        self.keeps_leading_space = kind is Content
        self._kind = kind
        self._emit = emit
        self._has_begun = False
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if not (self._has_begun or self.keeps_leading_space):
            self._space.clear()
            text = text.lstrip()
        if words := text.rstrip():
            self._has_begun = True
            self._emit(self._kind("".join(self._space) + words))
            self._space.clear()
        self._space.append(text[len(words) :])

    def release(self) -> None:
        if text := "".join(self._space):
            self._emit(self._kind(text))


def _read_reply(
    scanner: Scanner,
    form: ReplyForm,
    calls: CallWriter | None,
    emit: Callable[[ReplyEvent], None],
) -> Waiting[None]:
    content = _Text(Content, emit)
    if form.thinking is not None:
        yield from _read_thinking(form.thinking, form, scanner, content, emit)
    if calls is None:
        yield from scanner.copy_until((), content.write)
        return content.release()
    if not calls.parser.opening:  # any object or list at the start may be a call
        content.write((yield from scanner.skip_space()))
        if (yield from scanner.is_at(calls.parser.bare_start)):
            yield from _read_calls(scanner, calls, content)
    while (yield from scanner.copy_until(calls.parser.triggers, content.write)):
        yield from _read_calls(scanner, calls, content)
    if not calls.num_calls:
        content.release()


def _read_thinking(
    thinking: Thinking,
    form: ReplyForm,
    scanner: Scanner,
    content: _Text,
    emit: Callable[[ReplyEvent], None],
) -> Waiting[None]:
    space = yield from scanner.skip_space()
    if not ((yield from scanner.accept(thinking.start)) or thinking.is_open):
        return content.write(space)
    content.keeps_leading_space = False
    reasoning = _Text(Reasoning, emit)
    call = form.tool_parser.call_in_thinking if form.tool_parser else ""
    yield from scanner.copy_until(
        (thinking.end, call) if call else (thinking.end,), reasoning.write
    )
    # A call is only a thought if the thinking goes on to its end, so it is held back until then.
    held: list[str] = []
    has_end = yield from scanner.copy_until((thinking.end,), held.append)
    yield from scanner.accept(thinking.end)
    text = "".join(held)
    events = [] if has_end else ReplyParser(replace(form, thinking=None)).read(text, is_last=True)
    _, rest, calls = joined(events)
    if not calls or rest:
        return reasoning.write(text)
    for event in events:
        emit(event)


def _read_calls(scanner: Scanner, calls: CallWriter, content: _Text) -> Waiting[None]:
    scanner.take_read()
    try:
        yield from calls.parser.read(scanner, calls)
    except MalformedError:
        calls.end(is_whole=False)
        content.write(scanner.take_read())
    else:
        calls.end(is_whole=True)
        content.keeps_leading_space = False
