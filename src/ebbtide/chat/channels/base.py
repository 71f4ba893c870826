"""What the formats with channels share: a reply is a row of messages.

<|start|>assistant HEADER <|message|> BODY END

The prompt has written the first `<|start|>assistant`.
"""

import re
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import dataclass

from ebbtide.chat.readers.json_values import copy_json
from ebbtide.chat.reply_parser import Layout, Reply
from ebbtide.chat.scanner import MalformedError, Waiting
from ebbtide.chat.tool_parsers.base import CallWriter, ToolParser
from ebbtide.sampling_params import Thinking

START, MESSAGE = "<|start|>", "<|message|>"
CHANNEL, CONSTRAIN = "<|channel|>", "<|constrain|>"
ASSISTANT = f"{START}assistant"
RECIPIENT = re.compile(r"\bto=([^\s<]+)")

_HEADER_STARTS = (START, MESSAGE, CHANNEL, CONSTRAIN, "to=")
_HEADER_WORDS = re.compile(r"(?:\s*(?:<\|\w*(?:\|>?\w*)?|to=[^\s<]*|json\b))*\s*")
_LONGEST_HEADER = 1024  # that a prompt may have begun


class ChannelFormat(ToolParser):
    thought_header: str
    effort_variable: str  # the template's
    efforts: tuple[str, ...]  # that the model knows; its template takes any word
    opening = ""
    bare_start = ""
    leaves_history_to_template = True

    @property
    def body_ends(self) -> tuple[str, ...]:
        return (*self.message_ends, *self.turn_ends)

    @property
    def whole_headers(self) -> tuple[str, ...]:
        """They begin a message even if the model has forgotten to end its thoughts."""
        return (ASSISTANT + CHANNEL, f"{ASSISTANT} to=", self.answer_header)

    @abstractmethod
    def is_thought(self, header: str) -> bool: ...

    def called_in(self, header: str, names: Collection[str]) -> str | None:
        """The tool whose arguments, as JSON, are all of the body. It need not be among `names`."""
        return None


@dataclass(frozen=True)
class Channels(Layout):
    format: ChannelFormat
    begun: str = ""  # as much of the first header as the prompt has written
    has_reasoning: bool = True  # or else thoughts are content
    is_held: bool = False  # by a grammar, which begins only where the thoughts are properly ended

    @classmethod
    def after(
        cls, prompt: str, format: ChannelFormat, has_reasoning: bool, is_held: bool
    ) -> "Channels":
        _, start, last = prompt.rpartition(ASSISTANT)
        header, message, _ = last.partition(MESSAGE)
        is_open = start and not last.rstrip().endswith(format.body_ends) and START not in last
        is_begun = is_open and len(header) <= _LONGEST_HEADER
        begun = (header + message).rstrip() if is_begun else ""
        return cls(format, begun, has_reasoning, is_held)

    @property
    def markers(self) -> tuple[str, ...]:
        return (*self.format.markers, *self.format.body_ends)

    @property
    def answer_header(self) -> str:
        if not self.begun or self.format.is_thought(self.begun):
            return self.format.answer_header
        is_within = self.format.answer_header.startswith(self.begun)
        return self.format.answer_header.removeprefix(self.begun) if is_within else ""

    @property
    def thinking(self) -> Thinking | None:
        is_open = self.format.is_thought(self.begun)
        if not is_open and (self.begun or not self.has_reasoning):
            return None
        return Thinking(self.format.thought_header, self.format.message_ends[0], is_open, ASSISTANT)

    def read(self, reply: Reply) -> Waiting[None]:
        header = self.begun
        while (yield from reply.scanner.peek()):
            if not header.endswith(MESSAGE):
                header = yield from self._read_header(reply, header)
            yield from self._read_body(reply, header)
            header = ""

    def _read_header(self, reply: Reply, begun: str) -> Waiting[str]:
        """Empty if text comes without one."""
        scanner = reply.scanner
        space = yield from scanner.skip_space()
        if not begun and not (yield from scanner.is_at_any(_HEADER_STARTS)):
            if scanner.has_run_out:  # before it could be told from a header
                yield from scanner.copy_until((), lambda _: None)
            else:
                reply.content.write(space)
            return ""
        parts = [begun, space]
        yield from scanner.copy_until((MESSAGE, *self.format.body_ends), parts.append)
        header = "".join(parts)
        if (yield from scanner.accept(MESSAGE)):
            return header + MESSAGE
        words = _HEADER_WORDS.match(header)  # the model went on to its text without the marker
        assert words is not None
        is_thought = self.has_reasoning and self.format.is_thought(words[0])
        (reply.reasoning if is_thought else reply.content).write(header[words.end() :])
        return ""

    def _read_body(self, reply: Reply, header: str) -> Waiting[None]:
        """Passes its end too."""
        scanner, calls, ends = reply.scanner, reply.calls, self.format.body_ends
        name = None if calls is None else self.format.called_in(header, calls.names)
        if calls is not None and name and name not in calls.names:
            yield from scanner.skip_space()
            name = name if (yield from scanner.is_at("{")) else None  # such as Python's code
        if calls is not None and name:
            yield from reply.read_calls(_copy_call(reply, calls, name, ends))
        elif self.format.is_thought(header):
            thoughts = reply.reasoning if self.has_reasoning else reply.content
            thoughts.begin_part()
            headers = () if self.is_held else self.format.whole_headers
            yield from scanner.copy_until(ends + headers, thoughts.write)
            yield from scanner.accept_any(ends)
            return
        elif header:
            reply.content.begin_part()
        next_headers = (ASSISTANT,) if header else (ASSISTANT, CHANNEL)
        while (yield from reply.read_text((*ends, *next_headers))):
            end = yield from scanner.accept_any(ends)
            space = yield from scanner.skip_space()
            if (yield from scanner.is_at_any(_HEADER_STARTS)) or scanner.has_run_out:
                return
            reply.content.write(end + space)  # the text only speaks of the marker


def _copy_call(reply: Reply, calls: CallWriter, name: str, ends: tuple[str, ...]) -> Waiting[None]:
    scanner = reply.scanner
    calls.start(name)
    yield from scanner.skip_space()
    is_over = not (yield from scanner.peek()) and reply.has_ended_turn
    if is_over or (yield from scanner.is_at_any(ends)):
        return calls.write("{}")
    if not (yield from scanner.is_at("{")):
        raise MalformedError
    yield from copy_json(scanner, calls.write)
    yield from scanner.skip_space()
    if not ((yield from scanner.is_at_any((*ends, ASSISTANT))) or scanner.has_run_out):
        raise MalformedError
