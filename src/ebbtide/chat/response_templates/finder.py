"""Finds patterns in a text that arrives in pieces, in time that grows no faster than the text."""

from collections.abc import Sequence

from ebbtide.chat.response_templates.patterns import Match, MatchingTime, Pattern
from ebbtide.chat.scanner import Scanner, Waiting, Write

MAX_MARKER_CHARACTERS = 512  # a longer match is text, so no more is held back or searched again
OTHER_TEXT = "\0"  # stands for it, so that a pattern does not see the start or the end of all text


class Finder:
    """It takes over a scanner's text. `written` comes before that, and is never handed out.

    A search raises `TimeoutError` once the time is spent.
    """

    def __init__(self, scanner: Scanner, time: MatchingTime, written: str = "") -> None:
        self._scanner = scanner
        self._time = time
        self._text = written  # with some that is passed, for patterns that look behind
        self._at = int(written.startswith(OTHER_TEXT))
        self._start = len(written)  # of what is handed out
        self._empty_at = -1  # an empty match counts only once in a place

    def copy_until(
        self, patterns: Sequence[Pattern], write: Write
    ) -> Waiting[tuple[int, Match] | None]:
        """Passes the longest of the earliest matches. Returns its pattern's index, and it.

        None at the end of the text.
        """
        while True:
            self._refill()
            end = min(len(self._text), self._at + 2 * MAX_MARKER_CHARACTERS)
            is_all = end == len(self._text)
            is_last = is_all and self._scanner.has_ended
            found, undecided = self._search(patterns, end, is_last)
            if found is not None and (is_last or found[1].start() < undecided):
                start, stop = found[1].span()
                if stop - start > MAX_MARKER_CHARACTERS:
                    self._pass(start + 1, write)
                    continue
                self._pass(start, write)
                self._at, self._empty_at = stop, stop if start == stop else -1
                return found
            is_too_long = end - undecided > MAX_MARKER_CHARACTERS
            self._pass(undecided + is_too_long, write)
            if is_last:
                return None
            if is_all and not is_too_long:
                yield

    def copy_rest(self, write: Write) -> Waiting[None]:
        self._pass(len(self._text), write)
        yield from self._scanner.copy_until((), write)

    def _search(
        self, patterns: Sequence[Pattern], end: int, is_last: bool
    ) -> tuple[tuple[int, Match] | None, int]:
        """The best match, and where the first begins that more text could still bring or change."""
        text, at, run = self._text, self._at, self._time.run
        found, undecided = [], end
        for index, pattern in enumerate(patterns):
            match = run(pattern.compiled.search, text, at, end)
            if match and match.end() == self._empty_at:
                match = run(pattern.compiled.search, text, at + 1, end) if at < end else None
            if match:
                found.append((index, match))
            if is_last:
                continue
            if begun := run(pattern.undecided.search, text, at, end, partial=True):
                undecided = min(undecided, begun.start())
            # It may count on the text's end, as `$` does even in front of a last line break.
            if match and not pattern.is_literal and text[match.end() : end] in ("", "\n"):
                undecided = min(undecided, match.start())
        best = min(found, key=lambda each: (each[1].start(), -each[1].end()), default=None)
        return best, undecided

    def _pass(self, end: int, write: Write) -> None:
        text, self._at = self._text[max(self._at, self._start) : end], end
        if text:
            write(text)

    def _refill(self) -> None:
        if text := self._scanner.take_all():
            dropped = max(self._at - MAX_MARKER_CHARACTERS, 0)
            self._text = self._text[dropped:] + text
            self._at -= dropped
            self._start -= dropped
            self._empty_at -= dropped
