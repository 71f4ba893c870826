"""Follows a text's JSON byte by byte, as far as its guards need. A position is never changed."""

import functools
import json
import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from ebbtide.structured.guards.table import NOWHERE, Guard, Place

WHITESPACE = b" \t\n\r"
_QUOTE, _BACKSLASH, _COMMA, _COLON = b'"\\,:'
_OF_SCALARS = b"0123456789+-.eEtruefalsn"
_TAIL_BYTES = 1200  # a tool's name, and what stands between it and its arguments


class Frame(NamedTuple):
    """An array or object that is open."""

    place: Place | None
    is_array: bool
    commas: int = 0  # so far, which is the index of the item
    key: bytes | None = None  # None until the colon
    # Only where items must differ. A text lacks whitespace, and an earlier one ends with a comma.
    item: bytes | None = None
    earlier: tuple[bytes, ...] = ()  # sorted
    values: frozenset[Hashable] = frozenset()

    def repeats(self, then: bytes = b"") -> Iterator[bytes]:
        """What is left of each earlier item that begins as this one does, and `then` goes on."""
        if self.item is not None:
            start = self.item + then
            for index in range(bisect_left(self.earlier, start), len(self.earlier)):
                if not self.earlier[index].startswith(start):
                    return
                yield self.earlier[index][len(start) :]


class String(NamedTuple):
    """A string that is open."""

    place: Place | None
    length: int = 0  # in characters, counted at their first byte
    escape: int = 0  # bytes that an escape still needs; -1 after the backslash


class BareString(NamedTuple):
    """A string without quotes that is open."""

    room: int  # characters that it may still take; any that match the start of `end` count too
    end: bytes
    num_matched: int = 0  # bytes of `end`


class Position(NamedTuple):
    places: list[Place] | None = None  # None outside a guarded value
    frames: tuple[Frame, ...] = ()
    string: String | None = None
    tail: bytes = b""  # outside a value the last of the text, and inside it the last key
    bare_string: BareString | None = None
    call: bytes = b""  # how the last call began, of those that a guard is within

    def may_repeat(self, then: bytes = b"") -> bool:
        """`then` must end no item."""
        return any(next(frame.repeats(then), None) for frame in self.frames)


class JsonReader:
    def __init__(self, guards: list[Guard]) -> None:
        longest_first = sorted(guards, key=lambda guard: -len(guard.follows))
        # By the call that they are within.
        self._openings: dict[bytes, list[tuple[re.Pattern[bytes], list[Place]]]] = {}
        self._bare_strings: dict[bytes, dict[bytes, BareString]] = {}
        for guard in longest_first:
            for call in [start.encode() for start in guard.within] or [b""]:
                openings = self._openings.setdefault(call, [])
                if guard.end:
                    strings = self._bare_strings.setdefault(call, {})
                    string = BareString(guard.places[0].most_characters or 0, guard.end.encode())
                    follows = guard.follows.encode()
                    strings[follows] = min(string, strings.get(follows, string))
                elif guard.places:
                    openings.append((_opening(guard), guard.places))
        self._calls = tuple(filter(None, self._openings))

    def after(self, position: Position, text: bytes) -> Position | None:
        """None if the text repeats an item, or adds one too many."""
        call = position.call
        for byte in text:
            if position.bare_string is not None:
                position = _in_bare_string(position.bare_string, byte)
            elif position.places is None:
                position = self._outside(position.tail, byte, call)
                if position.tail.endswith(self._calls):
                    call = next(filter(position.tail.endswith, self._calls))
            elif position.string is not None:
                position = _in_string(position, position.string, byte)
            elif following := _between_strings(position, byte):
                position = following
            else:
                return None
        return position._replace(call=call) if call else position

    def _outside(self, tail: bytes, byte: int, call: bytes) -> Position:
        tail = tail[-_TAIL_BYTES:] + bytes([byte])
        for follows, string in self._bare_strings.get(call, {}).items():
            if tail.endswith(follows):
                return Position(bare_string=string)
        if byte in b'{["':
            for opening, places in self._openings.get(call, ()):
                if opening.search(tail):
                    return _opened(Position(places), places[0], byte)
        return Position(tail=tail)


_LEFT = Position(tail=b"}")


def _opening(guard: Guard) -> re.Pattern[bytes]:
    if not guard.follows:
        return re.compile(rb"\A\s*.\Z")
    follows = guard.follows.encode(errors="replace")
    # No part of a longer name.
    before = rb"(?<![\w.-])" if follows[:1].isalnum() else b""
    after = rb"(?![\w.-])" if follows[-1:].isalnum() else b""
    value = rb"[^{]*\{\Z" if guard.is_object else rb"\s*.\Z"
    return re.compile(before + re.escape(follows) + after + value)


def _opened(position: Position, place: Place | None, byte: int) -> Position:
    places, frames = position.places, position.frames
    if byte == _QUOTE:
        return Position(places, frames, String(place))
    is_array = byte == ord("[")
    item = b"" if is_array and place is not None and place.is_unique else None
    return Position(places, (*frames, Frame(place, is_array, item=item)))


def _in_string(position: Position, string: String, byte: int) -> Position:
    places, frames, key = position.places, position.frames, position.tail
    place, length, escape = string
    if byte < 0x20:
        return _LEFT  # free text that only looked like JSON
    frames = _with_byte(frames, byte)
    if escape:
        escape = 4 if escape < 0 and byte == ord("u") else max(escape - 1, 0)
    elif byte == _QUOTE:
        return Position(places, frames, None, key) if frames else _LEFT
    else:
        length += byte & 0xC0 != 0x80
        escape = -(byte == _BACKSLASH)
    if frames and not frames[-1].is_array and frames[-1].key is None:
        key = key[:_TAIL_BYTES] + bytes([byte])
    return Position(places, frames, String(place, length, escape), key)


def _in_bare_string(string: BareString, byte: int) -> Position:
    room, end, num_matched = string
    seen = end[:num_matched] + bytes([byte])
    if seen == end:
        return Position(tail=end)
    num_matched = max(size for size in range(len(seen) + 1) if seen.endswith(end[:size]))
    return Position(bare_string=BareString(room - (byte & 0xC0 != 0x80), end, num_matched))


def _between_strings(position: Position, byte: int) -> Position | None:
    if byte in WHITESPACE:  # which ends a number
        return None if _is_repeat(position.frames[-1]) else position
    places, frames, key = position.places, position.frames, position.tail
    assert places is not None
    if byte in b'{["':
        number = _inner_place(frames[-1])
        place = None if number == NOWHERE else places[number]
        return _opened(Position(places, _with_byte(frames, byte)), place, byte)
    if byte in _OF_SCALARS:
        return Position(places, _with_byte(frames, byte))
    outer, frame = _with_byte(frames[:-1], byte), frames[-1]
    if byte == _COLON:
        return Position(places, (*outer, frame._replace(key=key)))
    if byte not in b",]}":
        return _LEFT
    if _is_repeat(frame):
        return None
    if byte != _COMMA:
        if not outer:
            return _LEFT
        return None if _is_repeat(outer[-1]) else Position(places, outer)
    if frame.item:
        spellings = (b"0,", b"-0,") if frame.item in (b"0", b"-0") else (frame.item + b",",)
        earlier = frame.earlier
        for text in spellings:
            index = bisect_left(earlier, text)
            earlier = (*earlier[:index], text, *earlier[index:])
        values = frame.values | {_value_of(frame.item)}
        frame = frame._replace(item=b"", earlier=earlier, values=values)
    if frame.is_array and frame.place is not None and frame.commas + 1 == frame.place.most_items:
        return None
    return Position(places, (*outer, frame._replace(commas=frame.commas + 1, key=None)))


def _is_repeat(frame: Frame) -> bool:
    return frame.item is not None and _value_of(frame.item) in frame.values


def _with_byte(frames: tuple[Frame, ...], byte: int) -> tuple[Frame, ...]:
    if all(frame.item is None for frame in frames):
        return frames
    return tuple(
        frame if frame.item is None else frame._replace(item=frame.item + bytes([byte]))
        for frame in frames
    )


def _inner_place(frame: Frame) -> int:
    if (place := frame.place) is None:
        return NOWHERE
    if frame.is_array:
        first = place.first_items
        return first[frame.commas] if frame.commas < len(first) else place.other_items
    if frame.key is None:
        return NOWHERE
    key = _value_of(b'"%b"' % frame.key)
    return place.properties.get(str(key), place.other_properties)


@functools.lru_cache(maxsize=8)  # every token that may end an item asks for the same
def _value_of(text: bytes) -> Hashable:
    """Equal where JSON Schema says so: 1 is 1.0 but not true, and keys have no order."""
    try:
        return _frozen(json.loads(text))
    except (ValueError, RecursionError):
        return text


def _frozen(value: Any) -> Hashable:
    if isinstance(value, list):
        return tuple(map(_frozen, value))
    if isinstance(value, dict):
        return frozenset((key, _frozen(each)) for key, each in value.items())
    return (bool, value) if isinstance(value, bool) else value
