"""Reads a literal in Python's spelling, JSON's or a mixture, and hands it on meanwhile as JSON.

Nothing is evaluated. Each function raises `MalformedError` where no literal can go on.
"""

import re

from ebbtide.chat.messages import MAX_NESTING
from ebbtide.chat.readers.json_values import parse_json, read_items, spell_json
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write, finished
from ebbtide.chat.tool_parsers.arguments import NUMBER, apparent_kind

WORD = re.compile(r"[\w.+-]*")  # a number, or a word such as None

_BRACKETS = {"[": "[]", "(": "()", "{": "{}"}
_STRING_STARTS = ("'", '"', "r'", 'r"')
_IN_STRING = re.compile(r"""[^'"\\\n]*""")
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_ESCAPES = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True)) | {"\n": ""}
_HEX_LENGTHS = {"x": 2, "u": 4, "U": 8}
_OCTAL, _HEX = frozenset("01234567"), frozenset("0123456789abcdefABCDEF")


def copy_literal(scanner: Scanner, write: Write, spans_lines: bool = True) -> Waiting[None]:
    """`spans_lines` lets a string hold line breaks that are not escaped, as models write code."""

    def copy_value(depth: int) -> Waiting[None]:
        brackets = _BRACKETS.get((yield from scanner.peek()))
        if (yield from is_at_string(scanner)):
            write('"')
            yield from copy_string(scanner, lambda text: write(escaped(text)), spans_lines)
            write('"')
        elif brackets is None or depth == MAX_NESTING:
            write(scalar_json((yield from scanner.run(WORD))))
        else:
            is_object = brackets == "{}"
            write("{" if is_object else "[")
            yield from read_items(
                scanner, brackets, lambda index: copy_item(index, is_object, depth + 1), True
            )
            write("}" if is_object else "]")

    def copy_item(index: int, has_key: bool, depth: int) -> Waiting[None]:
        write(", " if index else "")
        if has_key:
            parts: list[str] = []
            if (yield from is_at_string(scanner)):
                yield from copy_string(scanner, parts.append, spans_lines)
            else:
                parts.append(scalar_json((yield from scanner.run(WORD))))
            yield from scanner.skip_space()
            yield from scanner.expect(":")
            yield from scanner.skip_space()
            write(f"{spell_json(''.join(parts))}: ")
        yield from copy_value(depth)

    return copy_value(0)


def escaped(text: str) -> str:
    """As a part of a JSON string."""
    return spell_json(text)[1:-1]


def scalar_json(word: str) -> str:
    if word.lower() in _WORDS:
        return _WORDS[word.lower()]
    if re.fullmatch(NUMBER, word):
        try:
            return spell_json(parse_json(word))
        except MalformedError:  # too large for Python, but JSON has no limit
            return word
    try:  # such as 07, 1_000 and .5
        return spell_json(int(word) if re.fullmatch(r"[+-]?[\d_]+", word) else float(word))
    except ValueError:
        raise MalformedError from None


def whole_literal(text: str) -> str | None:
    """Its JSON, if all of the text is one literal."""
    scanner = Scanner()
    scanner.add(text, is_last=True)
    parts: list[str] = []
    try:
        finished(copy_literal(scanner, parts.append))
    except MalformedError:
        return None
    return "".join(parts) if scanner.take_read() == text else None


def unquoted(text: str, kinds: frozenset[str]) -> str:
    """The JSON of a string that stands where only these other kinds may."""
    is_other = apparent_kind(text, has_python_words=True) in kinds
    return (whole_literal(text) if is_other else None) or spell_json(text)


def typed_word(word: str, kinds: frozenset[str]) -> str:
    """The JSON of a number or a word, which is a string if only that gives it one of the kinds."""
    literal = scalar_json(word)
    is_text = "string" in kinds and apparent_kind(literal, False) not in (*kinds, "null")
    return spell_json(word) if is_text else literal


def is_at_string(scanner: Scanner) -> Waiting[bool]:
    return scanner.is_at_any(_STRING_STARTS)


def copy_string(scanner: Scanner, write: Write, spans_lines: bool = True) -> Waiting[None]:
    """Hands out the text that the string stands for."""
    is_raw = yield from scanner.accept("r")
    quote = yield from scanner.take(1)
    if (yield from scanner.accept(2 * quote)):
        quote *= 3
    yield from copy_to_quote(scanner, write, quote, is_raw, spans_lines)


def copy_to_quote(
    scanner: Scanner, write: Write, quote: str, is_raw: bool = False, spans_lines: bool = True
) -> Waiting[None]:
    """The rest of a string that is open. It passes the quote too."""
    while True:
        yield from scanner.copy_run(_IN_STRING, write)
        if (yield from scanner.accept(quote)):
            return
        is_escape = yield from scanner.accept("\\")
        if not spans_lines and (yield from scanner.is_at("\n")):
            raise MalformedError
        character = yield from scanner.take(1)
        if not is_escape:
            write(character)
        elif is_raw:
            write(f"\\{character}")
        elif character == "/" and quote == '"':  # JSON's
            write("/")
        else:
            write((yield from _read_escape(scanner, character)))


def _read_escape(scanner: Scanner, letter: str) -> Waiting[str]:
    """As in Python, a backslash that begins no escape stays."""
    if letter in _OCTAL:
        return chr(int(letter + (yield from _read_digits(scanner, _OCTAL, 2)), 8))
    if letter not in _HEX_LENGTHS:
        return _ESCAPES.get(letter, f"\\{letter}")
    digits = yield from _read_digits(scanner, _HEX, _HEX_LENGTHS[letter])
    if len(digits) < _HEX_LENGTHS[letter]:  # as in C:\Users
        return f"\\{letter}{digits}"
    if 0xD800 <= int(digits, 16) < 0xDC00:  # JSON writes the other half next
        yield from scanner.expect("\\u")
        low = yield from _read_digits(scanner, _HEX, 4)
        return str(parse_json(f'"\\u{digits[-4:]}\\u{low}"'))
    try:
        return chr(int(digits, 16))
    except (ValueError, OverflowError):
        raise MalformedError from None


def _read_digits(scanner: Scanner, allowed: frozenset[str], most: int) -> Waiting[str]:
    digits = ""
    while len(digits) < most and (yield from scanner.peek()) in allowed:
        digits += yield from scanner.take(1)
    return digits
