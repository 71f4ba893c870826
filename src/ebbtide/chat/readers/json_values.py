"""Reads JSON as a model writes it, and hands it on meanwhile, spelt as `json.dumps` spells it.

Each function raises `MalformedError` at the first character that JSON cannot have there.
"""

import itertools
import json
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from ebbtide.chat.messages import MAX_NESTING
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, Write

ReadItem: TypeAlias = Callable[[int], Waiting[None]]  # it gets the item's index

_IN_STRING = re.compile(r'[^"\\]*')  # line breaks too, which models write in code
_SCALAR = re.compile(r"[\w.+-]*")
_HIGH_SURROGATE = re.compile(r"\\ud[89ab]", re.IGNORECASE)


def parse_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        raise MalformedError from None


def spell_json(value: object) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape may have left half a surrogate pair
    except (ValueError, RecursionError):
        raise MalformedError from None
    return text


def read_json(scanner: Scanner) -> Waiting[Any]:
    parts: list[str] = []
    yield from copy_json(scanner, parts.append)
    return parse_json("".join(parts))


def copy_json(scanner: Scanner, write: Write, depth: int = 0) -> Waiting[None]:
    first = yield from scanner.peek()
    if first == '"':
        yield from _copy_string(scanner, write)
    elif first in ("{", "[") and depth < MAX_NESTING:

        def copy_item(index: int) -> Waiting[None]:
            write(", " if index else "")
            if first == "{":
                write(f"{spell_json((yield from read_key(scanner)))}: ")
            yield from copy_json(scanner, write, depth + 1)

        brackets = "{}" if first == "{" else "[]"
        write(brackets[0])
        yield from read_items(scanner, brackets, copy_item)
        write(brackets[1])
    else:
        write(spell_json(parse_json((yield from scanner.run(_SCALAR)))))


def read_items(
    scanner: Scanner,
    brackets: str,
    read_item: ReadItem,
    may_end_in_comma: bool = False,
) -> Waiting[None]:
    """Passes a pair of brackets, and the commas between the items."""
    opening, closing = brackets[0], brackets[1]
    yield from scanner.expect(opening)
    for index in itertools.count():
        yield from scanner.skip_space()
        if (yield from scanner.accept(closing)):
            return
        if index:
            yield from scanner.expect(",")
            yield from scanner.skip_space()
            if may_end_in_comma and (yield from scanner.accept(closing)):
                return
        yield from read_item(index)


def read_key(scanner: Scanner) -> Waiting[str]:
    """Stops in front of the value."""
    parts: list[str] = []
    yield from _copy_string(scanner, parts.append)
    yield from scanner.skip_space()
    yield from scanner.expect(":")
    yield from scanner.skip_space()
    return str(parse_json("".join(parts)))


def _copy_string(scanner: Scanner, write: Write) -> Waiting[None]:
    yield from scanner.expect('"')
    write('"')
    while True:
        yield from scanner.copy_run(_IN_STRING, lambda text: write(spell_json(text)[1:-1]))
        if (yield from scanner.accept('"')):
            return write('"')
        escape = yield from scanner.take(2)
        if escape == "\\u":
            escape += yield from scanner.take(4)
        if _HIGH_SURROGATE.match(escape):
            escape += yield from scanner.take(6)
        write(spell_json(parse_json(f'"{escape}"'))[1:-1])
