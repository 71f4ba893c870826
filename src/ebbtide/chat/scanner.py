"""Reads a text that arrives in pieces as if it were all there.

A method that may need more text is a generator, which yields until it has enough. So a parser is
written once, top down with `yield from`, and cannot tell how the text was cut. Nothing is read
twice, but for the few characters that may begin a marker, and what `go_back` gives back.
"""

import functools
import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeAlias, TypeVar, cast

Result = TypeVar("Result")
Waiting: TypeAlias = Generator[None, None, Result]
Write: TypeAlias = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the parser expects there."""


class Scanner:
    def __init__(self) -> None:
        self.has_ended = False
        self.has_run_out = False  # more text could have changed an answer, and there was none
        self._text = ""
        self._at = 0
        self._read: list[str] = []

    def add(self, text: str, is_last: bool) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0
        self.has_ended = is_last
        self.has_run_out = False

    def take_read(self) -> str:
        """What has been passed since the last call, apart from what `copy_until` handed out."""
        text = "".join(self._read)
        self._read.clear()
        return text

    def place(self) -> int:
        """For `read_since`, until the next `take_read`."""
        return len(self._read)

    def read_since(self, place: int) -> str:
        return "".join(self._read[place:])

    def go_back(self, place: int) -> None:
        """What has been passed since then is to be read again."""
        self.add("", self.has_ended)
        self._text = self.read_since(place) + self._text
        del self._read[place:]

    def take_all(self) -> str:
        """The text that has come and is not passed yet."""
        text, self._at = self._text[self._at :], len(self._text)
        return text

    def peek(self) -> Waiting[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self.has_ended:
            yield
        self.has_run_out |= self._at == len(self._text)
        return self._text[self._at : self._at + 1]

    def is_at(self, word: str) -> Waiting[bool]:
        while not self._text.startswith(word, self._at):
            if not self._is_start_of(word):
                return False
            if self.has_ended:
                self.has_run_out = True
                return False
            yield
        return True

    def is_at_any(self, words: Iterable[str]) -> Waiting[bool]:
        for word in words:
            if (yield from self.is_at(word)):
                return True
        return False

    def accept(self, word: str) -> Waiting[bool]:
        """Passes `word` if it comes next."""
        found = yield from self.is_at(word)
        if found:
            self._pass(len(word))
        return found

    def accept_any(self, words: Iterable[str]) -> Waiting[str]:
        """The first of them that comes next, if any does."""
        for word in words:
            if (yield from self.accept(word)):
                return word
        return ""

    def accept_closing(self, word: str) -> Waiting[bool]:
        """Like `accept`, but the text may end before `word` does, or begins."""
        if (yield from self.accept(word)):
            return True
        is_cut_off = self._is_start_of(word)
        if is_cut_off:
            self._pass(len(self._text) - self._at)
        return is_cut_off

    def expect(self, word: str) -> Waiting[None]:
        if not (yield from self.accept(word)):
            raise MalformedError

    def take(self, length: int) -> Waiting[str]:
        while len(self._text) - self._at < length:
            if self.has_ended:
                self.has_run_out = True
                raise MalformedError
            yield
        return self._pass(length)

    def copy_run(self, characters: re.Pattern[str], write: Write) -> Waiting[None]:
        """Passes all that a pattern of the form `[...]*` matches, and hands it out as it comes."""
        while True:
            match = characters.match(self._text, self._at)
            assert match is not None
            write(self._pass(match.end() - self._at))
            if self._at < len(self._text) or self.has_ended:
                self.has_run_out |= self._at == len(self._text)
                return
            yield

    def run(self, characters: re.Pattern[str]) -> Waiting[str]:
        parts: list[str] = []
        yield from self.copy_run(characters, parts.append)
        return "".join(parts)

    def skip_space(self) -> Waiting[str]:
        return self.run(_SPACE)

    def copy_until(self, markers: tuple[str, ...], write: Write) -> Waiting[bool]:
        """Hands out text as it comes, and stops in front of a marker. False at the text's end."""
        search = _marker_or_its_start(markers).search
        while True:
            match = search(self._text, self._at)
            assert match is not None
            found = match["marker"] is not None
            end = match.start() if found or not self.has_ended else len(self._text)
            passed, self._at = self._text[self._at : end], end
            write(passed)
            if found or self.has_ended:
                self.has_run_out |= not found
                return found
            yield

    def pass_until(self, markers: tuple[str, ...], write: Write) -> Waiting[bool]:
        """Like `copy_until`, but `take_read` has the text too."""

        def keep(text: str) -> None:
            self._read.append(text)
            write(text)

        return self.copy_until(markers, keep)

    def _is_start_of(self, word: str) -> bool:
        return word.startswith(self._text[self._at : self._at + len(word)])

    def _pass(self, length: int) -> str:
        passed = self._text[self._at : self._at + length]
        self._at += len(passed)
        self._read.append(passed)
        return passed


def finished(steps: Waiting[Result]) -> Result:
    """What a reader returns whose text is all there."""
    try:
        next(steps)
    except StopIteration as stop:
        return cast(Result, stop.value)
    raise AssertionError("it waits for more text")


@functools.lru_cache(maxsize=256)
def _marker_or_its_start(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Always matches, at worst the empty start at the end of the text."""
    whole = "|".join(map(re.escape, markers)) or "(?!)"
    starts = "|".join(re.escape(marker[:end]) for marker in markers for end in range(len(marker)))
    return re.compile(rf"(?P<marker>{whole})|(?:{starts})\Z")
