"""Splits the text of a chat reply into reasoning, content and tool calls, streamed or whole.

A call comes out once it is complete. Until then it may still turn out broken, and be content.
"""

from dataclasses import dataclass

from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.chat.tool_parsers.offer import ToolOffer
from ebbtide.outputs import ToolCall
from ebbtide.sampling_params import Thinking


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """What a reply may hold beside plain text."""

    thinking: Thinking | None = None
    tool_parser: ToolParser | None = None
    tool_names: frozenset[str] = frozenset()
    allows_many_calls: bool = True

    @classmethod
    def of(
        cls, thinking: Thinking | None, tool_parser: ToolParser | None, offer: ToolOffer
    ) -> "ReplyForm":
        """Keeps none of the offer's schemas, since a request may queue for long."""
        if tool_parser is None or offer.choice == "none":
            return cls(thinking)
        names = frozenset(tool.name for tool in offer.callable_tools)
        return cls(thinking, tool_parser, names, offer.allows_many_calls)

    @property
    def markers(self) -> tuple[str, ...]:
        around_thinking = (self.thinking.start, self.thinking.end) if self.thinking else ()
        return around_thinking + (self.tool_parser.markers if self.tool_parser else ())


@dataclass(frozen=True, slots=True)
class ReplyParts:
    reasoning: str
    content: str
    tool_calls: list[ToolCall]


class _Text:
    """Holds space back until more text follows, as the space beside a marker is only layout."""

    def __init__(self, keeps_leading_space: bool) -> None:
        self.keeps_leading_space = keeps_leading_space
        self._has_begun = False
        self._ready: list[str] = []
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if not (self._has_begun or self.keeps_leading_space):
            self._space.clear()
            text = text.lstrip()
        if words := text.rstrip():
            self._has_begun = True
            self.release_space()
            self._ready.append(words)
        self._space.append(text[len(words) :])

    def release_space(self) -> None:
        self._ready += self._space
        self._space.clear()

    def take(self) -> str:
        text = "".join(self._ready)
        self._ready.clear()
        return text


class _Parser:
    def __init__(self, form: ReplyForm) -> None:
        self._form = form
        self.scanner = Scanner()
        self.reasoning = _Text(keeps_leading_space=False)
        self.content = _Text(keeps_leading_space=True)
        self.new_calls: list[ToolCall] = []
        self.num_calls = 0

    def read(self) -> Waiting[None]:
        if self._form.thinking is not None:
            yield from self._read_thinking(self._form.thinking)
        if self._form.tool_parser is None:
            yield from self.scanner.copy_until((), self.content.write)
        else:
            yield from self._read_text_and_calls(self._form.tool_parser)
        if not self.num_calls:
            self.content.release_space()

    def _read_thinking(self, thinking: Thinking) -> Waiting[None]:
        scanner = self.scanner
        space = yield from scanner.skip_space()
        if (yield from scanner.accept(thinking.start)) or thinking.is_open:
            yield from scanner.copy_until((thinking.end,), self.reasoning.write)
            yield from scanner.accept(thinking.end)
            self.content.keeps_leading_space = False
        else:
            self.content.write(space)
        scanner.take_read()

    def _read_text_and_calls(self, tool_parser: ToolParser) -> Waiting[None]:
        scanner = self.scanner
        if not tool_parser.opening:  # any object at the start may be a call
            yield from scanner.skip_space()
            self.content.write(scanner.take_read())
            if (yield from scanner.is_at("{")):
                yield from self._read_calls(tool_parser)
        while (yield from scanner.copy_until(tool_parser.triggers, self.content.write)):
            yield from self._read_calls(tool_parser)

    def _read_calls(self, tool_parser: ToolParser) -> Waiting[None]:
        try:
            calls = yield from tool_parser.read(self.scanner, self._form.tool_names)
        except MalformedError:
            self.content.write(self.scanner.take_read())
            return
        self.scanner.take_read()
        self.content.keeps_leading_space = False
        for call in calls:
            if self._form.allows_many_calls or not self.num_calls:
                self.new_calls.append(ToolCall(tool_parser.new_id(), call.name, call.arguments))
                self.num_calls += 1


class ReplyParser:
    """One choice's. What `read` returns joins to the same whole however the text is cut."""

    def __init__(self, form: ReplyForm) -> None:
        # The generator refers to the parser, so it is kept here, where that makes no cycle.
        self._parser = _Parser(form)
        self._steps = self._parser.read()

    @property
    def num_calls(self) -> int:
        return self._parser.num_calls

    def read(self, text: str, is_last: bool) -> ReplyParts:
        parser = self._parser
        parser.scanner.add(text, is_last)
        next(self._steps, None)
        calls, parser.new_calls = parser.new_calls, []
        return ReplyParts(parser.reasoning.take(), parser.content.take(), calls)
