"""Takes out of a grammar's mask the tokens that its guards forbid, or that leave no way on."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ebbtide.request import Vocabulary
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.guards.json_position import (
    WHITESPACE,
    BareString,
    JsonReader,
    Position,
    String,
)
from ebbtide.types.arrays import BoolArray, Int32Array

if TYPE_CHECKING:
    from llguidance import LLMatcher

_ENDS_ITEM = re.compile(rb"[,\]}]|[\d\"]\s|\A\s+\Z")
# One of them takes nearly any free string or number where no earlier item has gone.
_PROBES = (b"~", b'"~', b"7919", b"q", b'"q')
_MOST_CUTS = 4  # places in an earlier item at which the probes are tried


class TokenIndex:
    """Finds tokens by their bytes. It keeps about 20 bytes for each."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.bytes_of = vocabulary.bytes_of
        pieces = vocabulary.pieces(vocab_size)[:vocab_size]
        special = set(np.flatnonzero(vocabulary.special).tolist())
        tokens = [token for token, piece in enumerate(pieces) if piece and token not in special]
        self.special = {pieces[token]: token for token in special if token < vocab_size}
        self.of_byte = {pieces[token][0]: token for token in tokens if len(pieces[token]) == 1}
        # They add a byte to a character that has begun.
        self.continuations = [token for byte, token in self.of_byte.items() if byte & 0xC0 == 0x80]
        self.sizes = np.array([len(piece) for piece in pieces], np.int32)
        self.has_quote = np.array([b'"' in piece for piece in pieces])
        self.may_end_item = np.array([_ENDS_ITEM.search(piece) is not None for piece in pieces])
        # The most characters that a token can add to an open string.
        runs = [len(piece if b"\\" in piece else piece.partition(b'"')[0]) for piece in pieces]
        self.runs = np.array(runs, np.int32)
        self.longest = int(self.sizes.max())
        hashes = np.array([hash(piece.translate(None, WHITESPACE)) for piece in pieces])
        self._by_hash = np.argsort(hashes).astype(np.int32)
        self._hashes = hashes[self._by_hash]

    def along(self, text: bytes) -> Iterator[int]:
        """Tokens that, but for whitespace, are a start of `text`."""
        text = text.translate(None, WHITESPACE)
        for size in range(len(text) + 1):
            key = hash(text[:size])
            first, end = self._hashes.searchsorted((key, key + 1))
            yield from self._by_hash[first:end].tolist()


class GuardMasks:
    def __init__(self, reader: JsonReader, index: TokenIndex) -> None:
        self._reader = reader
        self._index = index

    def after(self, position: Position, token: int) -> Position:
        return self._reader.after(position, self._index.bytes_of(token)) or Position(tail=b"}")

    def narrow(self, mask: Int32Array, position: Position, matcher: "LLMatcher") -> None:
        """`mask` is the matcher's, which stands at the same place in the text."""
        is_near_limit = position.string is not None and self._is_near_limit(position.string)
        watches_items = any(
            frame.item is not None or (frame.place and frame.place.most_items == frame.commas + 1)
            for frame in position.frames
        )
        bare = position.bare_string
        is_bare_near_limit = bare is not None and bare.room < self._index.longest
        if not (is_near_limit or is_bare_near_limit or watches_items):
            return
        bits = np.unpackbits(mask.view(np.uint8), count=len(self._index.sizes), bitorder="little")
        allowed = bits.view(np.bool_)
        if position.string is not None and is_near_limit:
            allowed &= self._within_limits(position.string)
        if bare is not None:
            allowed &= self._within_room(bare)
        if watches_items:
            verdicts: dict[object, bool] = {}
            for token in self._suspects(position, matcher, allowed):
                allowed[token] = self._has_way_on(position, matcher, token, verdicts)
        if not allowed.any():
            raise GrammarError("no token can continue the text within uniqueItems or its size")
        packed = np.packbits(allowed, bitorder="little")
        mask.fill(0)
        mask.view(np.uint8)[: len(packed)] = packed

    def _is_near_limit(self, string: String) -> bool:
        if (place := string.place) is None:
            return False
        most = place.most_characters
        is_long = most is not None and string.length + self._index.longest > most
        return is_long or string.length < place.least_characters

    def _within_limits(self, string: String) -> BoolArray:
        assert string.place is not None
        index, most = self._index, string.place.most_characters
        if string.escape:
            return np.asarray(index.sizes == 1)
        fits = np.ones(len(index.sizes), np.bool_)
        if most is not None:
            fits = index.runs <= most - string.length
            fits[index.continuations] = True
        if string.length < string.place.least_characters:
            fits &= ~index.has_quote
        return fits

    def _within_room(self, string: BareString) -> BoolArray:
        """Tokens that the string has room for, and those that go on with its end."""
        index, rest = self._index, string.end[string.num_matched :]
        fits = np.asarray(index.sizes <= string.room)
        fits[index.continuations] = True
        if string.end in index.special:  # the grammar takes no other spelling of it
            fits[index.special[string.end]] = True
            return fits
        # What looked like the start of the end may have been text, if there was room for it.
        for text in {rest, string.end} if string.room >= 0 else {rest}:
            fits[[each for each in index.along(text) if text.startswith(index.bytes_of(each))]] = 1
        return fits

    def _suspects(self, position: Position, matcher: "LLMatcher", allowed: BoolArray) -> list[int]:
        """Tokens that may end an item, or that go on as an earlier item does."""
        index = self._index
        ends = allowed & index.may_end_item
        if position.string is not None:
            ends &= index.has_quote
        suspects = set(np.flatnonzero(ends).tolist())
        rests = [rest for frame in position.frames for rest in frame.repeats()]
        if rests:
            suspects.update(np.flatnonzero(allowed & index.has_quote).tolist())
        # Short of a quote or the end, a token is safe if the text can still turn off further on.
        closed = (rest for rest in rests if not self._can_turn_off(position, matcher, rest))
        for rest in {rest[: index.longest] for rest in closed}:
            suspects.update(token for token in index.along(rest) if allowed[token])
        return sorted(suspects)

    def _can_turn_off(self, position: Position, matcher: "LLMatcher", rest: bytes) -> bool:
        """From what is left of an earlier item: at its end, or at the end of one of its strings."""
        quotes = [found.start() for found in re.finditer(b'"', rest)]
        cuts = quotes[:_MOST_CUTS] or [len(rest) - 1]
        return any(self._can_differ(position, matcher, [], rest[:cut]) for cut in cuts[::-1])

    def _has_way_on(
        self, position: Position, matcher: "LLMatcher", token: int, verdicts: dict[object, bool]
    ) -> bool:
        """Searches the grammar byte by byte for a place where the item differs from the others.

        `verdicts` has what earlier searches from this position have found.
        """
        first = self._reader.after(position, self._index.bytes_of(token))
        pending, visited = [([token], first)], []
        while pending:
            path, place = pending.pop()
            if place is None:
                continue
            if not place.may_repeat():
                return True
            # Whitespace ends a number, so it is a part of where the text stands.
            last = self._index.bytes_of(path[-1])[-1:]
            key = (last.isspace(), *((frame.commas, frame.item) for frame in place.frames))
            if verdicts.get(key) is False:
                continue
            if key in verdicts or self._can_differ(place, matcher, path):
                verdicts[key] = True
                return True
            visited.append(key)
            ways = [
                ([*path, each], self._reader.after(place, bytes([byte])))
                for byte, each in self._next_bytes(matcher, path)
                if place.string is not None or byte not in WHITESPACE
            ]
            pending += sorted(ways, key=lambda way: way[1] is not None and not way[1].may_repeat())
        verdicts |= dict.fromkeys(visited, False)
        return False

    def _can_differ(
        self, place: Position, matcher: "LLMatcher", path: list[int], then: bytes = b""
    ) -> bool:
        """A short cut that takes no mask. The tokens of `path` have led to `place`."""
        of_byte = self._index.of_byte
        for probe in _PROBES:
            tokens = path + [of_byte[byte] for byte in then + probe if byte in of_byte]
            is_allowed = matcher.validate_tokens(tokens) == len(path) + len(then + probe)
            if is_allowed and not place.may_repeat(then + probe):
                return True
        return False

    def _next_bytes(self, matcher: "LLMatcher", path: list[int]) -> list[tuple[int, int]]:
        """Each with its token."""
        ahead = matcher.deep_copy()
        ahead.consume_tokens(path)
        bits = ahead.compute_bitmask()
        if ahead.is_error():
            raise GrammarError(ahead.get_error())
        of_byte = self._index.of_byte.items()
        return [(byte, token) for byte, token in of_byte if bits[token >> 3] >> (token & 7) & 1]
