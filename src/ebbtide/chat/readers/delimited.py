"""Reads JSON in which keys may stand bare, and strings between markers in place of quotes.

{city:<|"|>Oslo<|"|>,days:[1,2]}

Such a string escapes nothing. So a marker ends it only if a comma or the closing bracket follows.
"""

import re
from typing import TypeAlias

from ebbtide.chat.messages import MAX_NESTING
from ebbtide.chat.readers.json_values import (
    ReadItem,
    copy_json,
    parse_json,
    read_items,
    read_key,
    spell_json,
)
from ebbtide.chat.readers.literals import copy_literal, escaped, typed_word, unquoted, whole_literal
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write
from ebbtide.chat.tool_parsers.arguments import ALL_KINDS, ANY_PARAMETERS, ParameterTypes

Quotes: TypeAlias = tuple[tuple[str, str], ...]  # the markers before and after a string

_BARE = re.compile(r'[^,{}\[\]<"]*')
_WORD = re.compile(r"[\w.+:\s-]*")


class DelimitedReader:
    """`ends` are markers that no key holds. `is_lax` takes a bare string, or Python's."""

    def __init__(
        self, scanner: Scanner, quotes: Quotes, ends: tuple[str, ...] = (), is_lax: bool = False
    ) -> None:
        self._scanner = scanner
        self._quotes = quotes
        self._openings = tuple(opening for opening, _ in quotes)
        self._string_starts = (*self._openings, '"', "'") if is_lax else (*self._openings, '"')
        self._ends = ends
        self._is_lax = is_lax

    def copy_object(
        self, write: Write, types: ParameterTypes = ANY_PARAMETERS, depth: int = 0
    ) -> Waiting[None]:
        def copy_member(index: int) -> Waiting[None]:
            key = yield from self.read_key()
            word = yield from self._read_word()
            more, colon, last = word.rpartition(":")
            if colon and key not in types.listed and (not last or whole_literal(last)):
                key, word = f"{key}:{more}", last  # such as xml:lang
            write(f"{', ' if index else ''}{spell_json(key)}: ")
            yield from self._copy_from(word, write, types.of(key).kinds, "}", depth + 1)

        yield from self._copy_brackets(write, "{}", copy_member, depth)

    def copy_value(self, write: Write, closing: str = "}", depth: int = 0) -> Waiting[None]:
        """`closing` is the bracket of the array or object that the value is in."""
        word = yield from self._read_word()
        yield from self._copy_from(word, write, ALL_KINDS, closing, depth)

    def read_key(self) -> Waiting[str]:
        """Stops in front of the value."""
        scanner = self._scanner
        parts: list[str] = []
        if (yield from scanner.is_at_any(self._openings)):
            yield from self._copy_delimited(parts.append, (":",))
        elif (yield from scanner.is_at('"')):
            return (yield from read_key(scanner))
        else:
            yield from scanner.pass_until((":", *self._ends), parts.append)
            key = "".join(parts).rstrip()
            is_quoted = self._is_lax and len(key) > 1 and key[0] == key[-1] == "'"
            parts = [key[1:-1] if is_quoted else key]
        yield from scanner.expect(":")
        return "".join(parts)

    def _read_word(self) -> Waiting[str]:
        """Empty in front of a string, an array or an object."""
        yield from self._scanner.skip_space()
        if (yield from self._scanner.is_at_any(self._string_starts)):
            return ""
        return (yield from self._scanner.run(_BARE if self._is_lax else _WORD)).rstrip()

    def _copy_from(
        self, word: str, write: Write, kinds: frozenset[str], closing: str, depth: int
    ) -> Waiting[None]:
        """A value, of which `word` has been read."""
        scanner = self._scanner

        def copy_item(index: int) -> Waiting[None]:
            write(", " if index else "")
            yield from self.copy_value(write, "]", depth + 1)

        if word:
            is_text = self._is_lax and whole_literal(word) is None
            write(spell_json(word) if is_text else typed_word(word, kinds))
        elif (yield from scanner.is_at_any(self._string_starts)):
            parts: list[str] = []
            yield from self._copy_string(write if "string" in kinds else parts.append, closing)
            if parts:
                write(unquoted(parse_json("".join(parts)), kinds))
        elif (yield from scanner.is_at("[")):
            yield from self._copy_brackets(write, "[]", copy_item, depth)
        else:
            yield from self.copy_object(write, ANY_PARAMETERS, depth)

    def _copy_brackets(
        self, write: Write, brackets: str, copy_item: ReadItem, depth: int
    ) -> Waiting[None]:
        if depth >= MAX_NESTING or not (yield from self._scanner.is_at(brackets[0])):
            raise MalformedError
        write(brackets[0])
        yield from read_items(self._scanner, brackets, copy_item, self._is_lax)
        write(brackets[1])

    def _copy_string(self, write: Write, closing: str) -> Waiting[None]:
        if not (yield from self._scanner.is_at_any(self._openings)):
            copy = copy_literal if self._is_lax else copy_json
            return (yield from copy(self._scanner, write))
        write('"')
        yield from self._copy_delimited(lambda text: write(escaped(text)), (",", closing))
        write('"')

    def _copy_delimited(self, write: Write, followers: tuple[str, ...]) -> Waiting[None]:
        scanner = self._scanner
        for opening, closing in self._quotes:
            if not (yield from scanner.accept(opening)):
                continue
            while (yield from scanner.pass_until((closing,), write)):
                yield from scanner.accept(closing)
                space = yield from scanner.skip_space()
                if (yield from scanner.is_at_any(followers)) or scanner.has_run_out:
                    return
                write(closing + space)
            break
        raise MalformedError
