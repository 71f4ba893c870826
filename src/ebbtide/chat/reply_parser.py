"""Splits the text of a chat reply into reasoning, content and tool calls, as it arrives."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ebbtide.chat.events import Content, Reasoning, ReplyEvent, joined
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ParameterTypes
from ebbtide.chat.tool_parsers.base import CallWriter, ToolParser
from ebbtide.sampling_params import Thinking


class Layout:
    """How a reply is divided. This one is any thinking, and then text with calls in it."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Its own, beside those of the thinking and the calls."""
        return ()

    @property
    def answer_header(self) -> str:
        """What the model must write before text that is content."""
        return ""

    def read(self, reply: "Reply") -> Waiting[None]:
        """To the end of the text."""
        yield from reply.read_start()
        yield from reply.read_text()


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """What a reply may hold beside plain text. It keeps no schema: a request may queue for long."""

    thinking: Thinking | None = None
    tool_parser: ToolParser | None = None
    tool_names: frozenset[str] = frozenset()  # those that may be called
    allows_many_calls: bool = True
    # By tool, if values may need them.
    parameter_types: Mapping[str, ParameterTypes] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)

    @property
    def num_bytes(self) -> int:
        own = (self.tool_names, *self.tool_names, self.parameter_types)
        of_types = sum(types.num_bytes for types in self.parameter_types.values())
        return sum(map(sys.getsizeof, own)) + of_types

    @property
    def markers(self) -> tuple[str, ...]:
        around_thinking = (self.thinking.start, self.thinking.end) if self.thinking else ()
        of_calls = self.tool_parser.markers if self.tool_parser else ()
        return around_thinking + of_calls + self.layout.markers


class ReplyParser:
    """One choice's. Its events join to the same whole however the text is cut."""

    def __init__(self, form: ReplyForm) -> None:
        self._events: list[ReplyEvent] = []
        self._reply = Reply(form, self._events.append)
        self._steps = self._reply.read()

    def read(self, text: str, is_last: bool, ends_turn: bool = False) -> list[ReplyEvent]:
        """`ends_turn` says that an end token came after the text, and so nothing cut it off."""
        self._reply.scanner.add(text, is_last)
        self._reply.has_ended_turn = ends_turn
        next(self._steps, None)
        if self._reply.calls is not None:
            self._reply.calls.flush()
        events = self._events.copy()
        self._events.clear()
        return events


class Text:
    """Holds space back until more text follows, as the space beside a marker is only layout."""

    def __init__(self, emit: Callable[[str], None], keeps_leading_space: bool = False) -> None:
        self.keeps_leading_space = keeps_leading_space
        self._emit = emit
        self._has_begun = False
        self._space: list[str] = []

    def write(self, text: str) -> None:
        if not (self._has_begun or self.keeps_leading_space):
            self._space.clear()
            text = text.lstrip()
        if words := text.rstrip():
            self._has_begun = True
            self._emit(self.take_space() + words)
        self._space.append(text[len(words) :])

    def begin_part(self, separator: str = "\n") -> None:
        """What follows is a message of its own."""
        self._space = [separator] if self._has_begun else []

    def take_space(self) -> str:
        space = "".join(self._space)
        self._space.clear()
        return space


class Reply:
    """What a layout reads from and writes to, and the steps that layouts share."""

    def __init__(self, form: ReplyForm, emit: Callable[[ReplyEvent], None]) -> None:
        self.scanner = Scanner()
        self.has_ended_turn = False
        self.content = Text(lambda text: emit(Content(text)), keeps_leading_space=True)
        self.reasoning = Text(lambda text: emit(Reasoning(text)))
        self.calls = None
        if form.tool_parser is not None:
            self.calls = CallWriter(
                form.tool_parser,
                form.tool_names,
                form.parameter_types,
                form.allows_many_calls,
                emit,
            )
        self._form = form
        self._emit = emit

    def read(self) -> Waiting[None]:
        yield from self._form.layout.read(self)
        if not (self.calls and self.calls.num_calls) and (space := self.content.take_space()):
            self._emit(Content(space))

    def read_start(self) -> Waiting[None]:
        """The thinking, and calls that are known only by standing first."""
        if self._form.thinking is not None:
            yield from self.read_thinking(self._form.thinking)
        calls = self.calls
        if calls is not None and not calls.parser.opening and calls.parser.bare_start:
            self.content.write((yield from self.scanner.skip_space()))
            if (yield from self.scanner.is_at(calls.parser.bare_start)):
                yield from self.read_calls(calls.parser.read(self.scanner, calls))

    def read_thinking(self, thinking: Thinking) -> Waiting[None]:
        scanner, form = self.scanner, self._form
        space = yield from scanner.skip_space()
        if not ((yield from scanner.accept(thinking.start)) or thinking.is_open):
            return self.content.write(space)
        self.content.keeps_leading_space = False
        call = form.tool_parser.call_in_thinking if form.tool_parser else ""
        ends = (thinking.end, call) if call else (thinking.end,)
        yield from scanner.copy_until(ends, self.reasoning.write)
        # A call is only a thought if the thinking goes on to its end, so it is held until then.
        held: list[str] = []
        has_end = yield from scanner.copy_until((thinking.end,), held.append)
        yield from scanner.accept(thinking.end)
        text = "".join(held)
        if has_end or not text or self.calls is None:
            return self.reasoning.write(text)
        trial = ReplyParser(replace(form, thinking=None, layout=Layout()))
        _, rest, calls = joined(trial.read(text, is_last=True))
        if not calls or rest:
            return self.reasoning.write(text)
        scanner.add(text, is_last=True)  # to be read again, as what follows the thinking

    def read_text(self, ends: tuple[str, ...] = ()) -> Waiting[bool]:
        """Content and calls, up to one of these markers. False at the end of the text."""
        scanner, calls = self.scanner, self.calls
        markers = ends + (calls.parser.triggers if calls else ())
        while (yield from scanner.copy_until(markers, self.content.write)):
            if calls is None or (yield from scanner.is_at_any(ends)):
                return True
            yield from self.read_calls(calls.parser.read(scanner, calls))
        return False

    def read_calls(self, steps: Waiting[None]) -> Waiting[None]:
        """Runs a parser. If it fails, the text that is no whole call is given back."""
        scanner, calls = self.scanner, self.calls
        assert calls is not None
        scanner.take_read()
        calls.on_close = scanner.take_read
        try:
            yield from steps
        except MalformedError:
            is_cut_off = calls.is_open and scanner.has_run_out
            if is_cut_off:
                yield from scanner.pass_until((), lambda _: None)
            self.give_up(scanner.take_read(), is_cut_off)
        else:
            calls.close()
            self.content.keeps_leading_space = False

    def give_up(self, text: str, is_cut_off: bool) -> None:
        """On the call that is open, if any is. `text` is what the model wrote for it."""
        assert self.calls is not None
        if is_cut_off and self.calls.is_open:
            self.calls.abandon(self.content.take_space() + text)
        else:
            self.calls.abandon()
            self.content.write(text)
