"""Which markers a model thinks between, and whether a prompt has already written them."""

from dataclasses import dataclass

from ebbtide.chat.reply_parser import Layout, Reply
from ebbtide.chat.scanner import Waiting
from ebbtide.sampling_params import Thinking

_TAGS = ("<think>", "</think>")
_CHANNEL = "<|channel>"
_GEMMA = (f"{_CHANNEL}thought", "<channel|>")
# By the values of `reasoning_parser`. The others mean `_TAGS`.
_MARKERS = {
    "gemma4": _GEMMA,
    "mistral": ("[THINK]", "[/THINK]"),
    "granite": ("Here is my thought process:", "Here is my response:"),
}
_AROUND_ANSWER = ("<response>", "</response>")  # Granite 3.3's


def thinking_markers(parser: str, template: str) -> tuple[str, str] | None:
    """`parser` is the setting: under "auto", the markers that the template mentions."""
    if parser == "none":
        return None
    candidates = [_TAGS, *_MARKERS.values()]
    if parser != "auto":
        named = _MARKERS.get(parser, _TAGS)
        candidates = [named, _TAGS] if parser == "granite" else [named]  # it changed with 3.3
    for start, end in candidates:
        if start in template or end in template:
            return start, end
    return None if parser == "auto" else candidates[0]


def thinking_after(prompt: str, continued: str, markers: tuple[str, str]) -> Thinking | None:
    """None if the reply starts past its thinking. `continued` is the text that it goes on from.

    Only the reply's own turn counts, since earlier ones may quote a marker.
    """
    start, end = markers
    if continued.strip():
        is_open = continued.lstrip().startswith(start) and end not in continued
        return Thinking(start, end, is_open=True) if is_open else None
    written = prompt.rstrip()
    return None if written.endswith(end) else Thinking(start, end, written.endswith(start))


def layout_of(markers: tuple[str, str] | None, template: str) -> Layout:
    if markers == _GEMMA:
        return _ThoughtChannel()
    if markers == _TAGS and "".join(_AROUND_ANSWER) in template:
        return _TaggedAnswer()
    return Layout()


@dataclass(frozen=True)
class _ThoughtChannel(Layout):
    """Gemma 4 may open it after some text, or again when the prompt has closed it.

    A marker that stands alone is dropped.
    """

    @property
    def markers(self) -> tuple[str, ...]:
        return _GEMMA

    def read(self, reply: Reply) -> Waiting[None]:
        start, end = _GEMMA
        yield from reply.read_start()
        while (yield from reply.read_text((_CHANNEL, end))):
            if (yield from reply.scanner.is_at(start)):
                reply.reasoning.begin_part()
                yield from reply.read_thinking(Thinking(start, end))
            elif not (yield from reply.scanner.accept_closing(start)):
                yield from reply.scanner.accept_any((_CHANNEL, end))


@dataclass(frozen=True)
class _TaggedAnswer(Layout):
    """The tags count only at the two ends of the answer."""

    @property
    def markers(self) -> tuple[str, ...]:
        return _AROUND_ANSWER

    def read(self, reply: Reply) -> Waiting[None]:
        (start, end), scanner = _AROUND_ANSWER, reply.scanner
        yield from reply.read_start()
        reply.content.write((yield from scanner.skip_space()))
        is_tagged = yield from scanner.accept(start)
        while (yield from reply.read_text((end,) if is_tagged else ())):
            yield from scanner.accept(end)
            space = yield from scanner.skip_space()
            if (yield from scanner.peek()):
                reply.content.write(end + space)
