"""Writes JSON piece by piece, from structs whose long lists and texts are made as they go out."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

import msgspec

Item = TypeVar("Item")

PIECE_BYTES = 32 * 1024
_TEXT_SLICE = 4096  # characters
_HOLE = b"\0"  # JSON has it only escaped
_RAW_HOLE = msgspec.Raw(_HOLE)
_encode = msgspec.json.Encoder().encode


class _Lazy:
    __slots__ = ("parts",)

    def __init__(self, parts: Iterator[bytes]) -> None:
        self.parts = parts


def lazy_list(items: Iterable[Item], batch_size: int) -> list[Item]:
    """Stands for the list in a struct. At most `batch_size` of its items exist at a time."""
    rest = iter(items)
    first = list(itertools.islice(rest, batch_size))
    if len(first) < batch_size:
        return first
    return cast(list[Item], _Lazy(_list_parts(itertools.chain(iter(first), rest), batch_size)))


def lazy_text(text: str, prefix: str = "") -> str:
    """Stands for the prefix and the text, joined."""
    if len(prefix) + len(text) <= _TEXT_SLICE:
        return prefix + text
    return cast(str, _Lazy(_text_parts((prefix, text))))


def lazy_json(text: bytes) -> Any:
    """Stands for a value that is JSON already. It becomes a part of its own, and is not copied."""
    return _Lazy(iter((text,)))


def lazy_parts(parts: Iterator[bytes]) -> Any:
    """Stands for the value whose JSON is the parts joined."""
    return _Lazy(parts)


def json_parts(value: object, before: bytes = b"", after: bytes = b"") -> Iterable[bytes]:
    try:
        return (b"%b%b%b" % (before, _encode(value), after),)
    except TypeError:  # it has a lazy part
        return itertools.chain([before], _parts_around_lazies(value), [after])


def in_pieces(parts: Iterable[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Joins and cuts the parts to about `PIECE_BYTES`, and says of each piece if more follow."""
    gathered = bytearray()
    for part in parts:
        for start in range(0, len(part), PIECE_BYTES):
            if len(gathered) >= PIECE_BYTES:
                yield bytes(gathered), True
                gathered = bytearray()
            gathered += part[start : start + PIECE_BYTES]
    yield bytes(gathered), False


def _parts_around_lazies(value: object) -> Iterator[bytes]:
    lazies: list[_Lazy] = []

    def leave_hole(lazy: Any) -> msgspec.Raw:
        lazies.append(lazy)
        return _RAW_HOLE

    around = msgspec.json.encode(value, enc_hook=leave_hole).split(_HOLE)
    del value
    for before, lazy in zip(around, lazies, strict=False):
        yield before
        yield from lazy.parts
    yield around[-1]


def _list_parts(items: Iterator[Item], batch_size: int) -> Iterator[bytes]:
    yield b"["
    separator = b""
    while batch := list(itertools.islice(items, batch_size)):
        parts = _parts_around_lazies(batch)
        del batch
        held = separator + next(parts)[1:]  # the batch's own brackets are left out
        for part in parts:
            yield held
            held = part
        yield held[:-1]
        separator = b","
    yield b"]"


def _text_parts(texts: Iterable[str]) -> Iterator[bytes]:
    yield b'"'
    for text in texts:
        for start in range(0, len(text), _TEXT_SLICE):
            yield msgspec.json.encode(text[start : start + _TEXT_SLICE])[1:-1]
    yield b'"'
