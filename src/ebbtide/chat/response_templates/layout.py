"""Divides a reply into the regions that a `response_template` declares."""

import logging
from dataclasses import dataclass

from ebbtide.chat.reply_parser import Layout, Reply
from ebbtide.chat.response_templates.calls import CallReader
from ebbtide.chat.response_templates.finder import MAX_MARKER_CHARACTERS, OTHER_TEXT, Finder
from ebbtide.chat.response_templates.patterns import Match, MatchingTime, Pattern
from ebbtide.chat.response_templates.template import Field, ResponseTemplate
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write, finished
from ebbtide.sampling_params import Thinking

logger = logging.getLogger(__name__)

_SEARCHED_CHARACTERS = 2**16  # at the end of a prompt, for the start of the reply's turn


@dataclass(frozen=True)
class Regions(Layout):
    template: ResponseTemplate
    open_field: Field | None = None  # in which the prompt ends
    written: str = ""  # the prompt's last text, in which a marker may begin
    has_thought: bool = False  # in the prompt
    has_reasoning: bool = True  # or else thoughts are content
    lead: Thinking | None = None  # that comes before the regions, as a setting has asked
    is_held: bool = False  # a grammar holds the calls

    @classmethod
    def after(cls, prompt: str, template: ResponseTemplate) -> "Regions":
        try:
            return cls._after(prompt[-_SEARCHED_CHARACTERS:], template, MatchingTime())
        except TimeoutError:
            return cls(template)

    @classmethod
    def _after(cls, prompt: str, template: ResponseTemplate, time: MatchingTime) -> "Regions":
        turn = _last_turn(prompt, template.anchor, time)
        scanner = Scanner()
        scanner.add(turn + OTHER_TEXT, is_last=True)
        finder = Finder(scanner, time)
        field, rest, has_thought = None, turn, False
        while True:
            markers = _markers_in(field, template)
            found = finished(finder.copy_until([each for each, _ in markers], lambda _: None))
            if found is None or found[1].end() > len(turn):
                break
            has_thought |= field is not None and field.role == "reasoning"
            field, rest = (
                markers[found[0]][1],
                OTHER_TEXT + turn[found[1].end() :][-MAX_MARKER_CHARACTERS:],
            )
        written = (
            rest
            if len(rest) <= MAX_MARKER_CHARACTERS
            else OTHER_TEXT + rest[-MAX_MARKER_CHARACTERS:]
        )
        return cls(template, field, written, has_thought)

    @property
    def markers(self) -> tuple[str, ...]:
        fields = self.template.fields
        patterns = [each for f in fields for each in (f.open, f.close, f.content.tag) if each]
        quotes = (each for field in fields for pair in field.content.quotes for each in pair)
        return (*(text for pattern in patterns for text in pattern.spellings), *quotes)

    @property
    def answer_header(self) -> str:
        field = self.template.field("content")
        return field.open.example() if field and field.open and field is not self.open_field else ""

    @property
    def thinking(self) -> Thinking | None:
        field = self.template.field("reasoning")
        if field is None or field.close is None or not (end := field.close.example()):
            return None
        start = "" if field.open is None else field.open.example()
        is_due = self.has_reasoning and self.open_field is None and not self.has_thought
        is_open = field is self.open_field or (is_due and not start)
        return Thinking(start, end, is_open) if is_open or is_due else None

    def read(self, reply: Reply) -> Waiting[None]:
        if self.lead is not None:
            yield from reply.read_thinking(self.lead)
        yield from _RegionReader(self, reply).read()


class _RegionReader:
    def __init__(self, layout: Regions, reply: Reply) -> None:
        self._layout = layout
        self._reply = reply
        self._time = MatchingTime()
        self._finder = Finder(reply.scanner, self._time, layout.written)

    def read(self) -> Waiting[None]:
        template, field = self._layout.template, self._layout.open_field
        between = next((each for each in template.fields if each.open is None), None)
        opening: Match | None = None
        self._reply.content.keeps_leading_space = False
        try:
            while True:
                markers = _markers_in(field, template)
                patterns = [each for each, _ in markers]
                if field and field.role == "calls" and self._reply.calls and opening:
                    found = yield from self._read_calls(field, opening, patterns)
                else:
                    found = yield from self._finder.copy_until(
                        patterns, self._writer(field or between, opening)
                    )
                if found is None:
                    break
                field = markers[found[0]][1]
                opening = found[1] if field else None
        except TimeoutError:
            logger.warning("The response_template's patterns took too long on a reply.")
            if self._reply.calls:
                self._reply.calls.abandon()
            yield from self._finder.copy_rest(self._reply.content.write)
        self._reply.content.take_space()

    def _writer(self, field: Field | None, opening: Match | None) -> Write:
        reply = self._reply
        if field is None or field.role == "other":
            return lambda _: None
        is_reasoning = field.role == "reasoning" and self._layout.has_reasoning
        text = reply.reasoning if is_reasoning else reply.content
        if opening is not None:
            text.begin_part(field.separator)
            if field.role == "calls":  # but none may be made
                text.write(opening[0])
        return text.write

    def _read_calls(
        self, field: Field, opening: Match, patterns: list[Pattern]
    ) -> Waiting[tuple[int, Match] | None]:
        reply, calls = self._reply, self._reply.calls
        assert calls is not None
        reader = CallReader(field, calls, self._time, self._layout.is_held)
        reader.captures |= _captures(opening)
        region = _CallRegion(reader, opening[0])
        region.add("")
        found = yield from self._finder.copy_until(patterns, region.add)
        if found is not None:
            reader.captures |= _captures(found[1])
        is_cut_off = found is None and not region.has_failed
        has_ended = found is not None or reply.has_ended_turn
        # What cannot tell a whole text from a part of it is not given the part.
        if has_ended or reader.shows_its_end:
            region.add("", is_last=True)
            if not region.has_failed:
                calls.close()
                return found
        text = "".join(region.written) + (found[1][0] if found else "")
        reply.give_up(text, is_cut_off)
        return found


class _CallRegion:
    """Pushes a region's text into its reader, and keeps it in case that fails."""

    def __init__(self, reader: CallReader, opening: str) -> None:
        self.has_failed = False
        self.written = [opening]
        self._scanner = reader.scanner
        self._steps = reader.read()

    def add(self, text: str, is_last: bool = False) -> None:
        self.written.append(text)
        if not self.has_failed:
            self._scanner.add(text, is_last)
            try:
                next(self._steps, None)
            except MalformedError:
                self.has_failed = True


def _markers_in(
    field: Field | None, template: ResponseTemplate
) -> list[tuple[Pattern, Field | None]]:
    """What ends this field's region, or the text between regions, and the field that it opens."""
    if field is not None:
        return [] if field.close is None else [(field.close, None)]
    openings = [(each.open, each) for each in template.fields if each.open]
    closings = [(each.close, None) for each in template.fields if each.close and not each.open]
    return [*openings, *closings]


def _last_turn(text: str, anchor: Pattern, time: MatchingTime) -> str:
    """Empty if there is no anchor."""
    end = None
    while found := time.run(anchor.compiled.search, text, end or 0):
        if found.end() == end:
            break
        end = found.end()
    return "" if end is None else text[end:]


def _captures(match: Match) -> dict[str, str]:
    return {name: text for name, text in match.groupdict().items() if text is not None}
