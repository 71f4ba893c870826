"""Tokenises a long text a piece at a time, since the library takes hundreds of bytes a character.

A cut changes the tokens beside it, so pieces overlap. Two are joined within their overlap,
and only where both give the same tokens at the same places. Otherwise the first is lengthened.
"""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenizers.models import BPE

from ebbtide.types import allowance

PIECE_CHARACTERS = 4096
_OVERLAP = 512  # characters, of which the middle half must agree
# The library's peak, measured on digits, punctuation, CJK and emoji.
_BYTES_PER_CHARACTER = 280
_BYTES_PER_UTF8_BYTE = 280


class _EncodedPiece(NamedTuple):
    token_ids: list[int]
    starts: list[int]  # where each token begins in the whole text
    words: list[int]  # the pre-tokeniser's part that each token belongs to
    end: int

    def index_at(self, position: int) -> int:
        return bisect_left(self.starts, position)

    def between(self, start: int, end: int) -> tuple[list[int], list[int]]:
        tokens = slice(self.index_at(start), self.index_at(end))
        return self.token_ids[tokens], self.starts[tokens]

    def has_word_end(self, start: int, end: int) -> bool:
        return self.words[self.index_at(start)] != self.words[self.index_at(end) - 1]


def tokenizing_bytes(num_characters: int) -> int:
    """What ASCII text of this length takes at any one time."""
    return min(num_characters, PIECE_CHARACTERS) * (_BYTES_PER_CHARACTER + _BYTES_PER_UTF8_BYTE)


def encoding_bytes(text: str) -> int:
    """What the library takes to encode it whole."""
    return len(text) * _BYTES_PER_CHARACTER + len(text.encode()) * _BYTES_PER_UTF8_BYTE


def encode_in_pieces(backend: Any, text: str) -> Iterator[tuple[list[int], list[int]]]:
    """Runs of ids that join to the whole text's, with no special token added, and their starts."""

    def encode(start: int, length: int) -> _EncodedPiece:
        part = text[start : start + length]
        allowance.borrow(encoding_bytes(part))
        [encoding] = backend.encode_batch([part], add_special_tokens=False)  # releases the GIL
        starts = [start + offset for offset, _ in encoding.offsets]
        return _EncodedPiece(encoding.ids, starts, encoding.word_ids, start + len(part))

    start = joint = 0  # the tokens that begin before `joint` are out
    piece = encode(start, PIECE_CHARACTERS)
    while piece.end < len(text):
        low, high = piece.end - _OVERLAP * 3 // 4, piece.end - _OVERLAP // 4
        expected = piece.between(low, high)
        # How a run of white space is split depends on how it ends, however far off that is.
        may_join = bool(expected[0]) and not text[low:high].isspace()
        # Only BPE's tokens within a word are settled by their neighbours alone.
        if may_join and (isinstance(backend.model, BPE) or piece.has_word_end(low, high)):
            # From a token's start, so that a run of one letter is cut as it was.
            next_start = piece.starts[max(piece.index_at(piece.end - _OVERLAP) - 1, 0)]
            following = encode(next_start, piece.end - next_start + PIECE_CHARACTERS - _OVERLAP)
            if following.between(low, high) == expected:
                yield piece.between(joint, low)
                start, joint, piece = next_start, low, following
                continue
        piece = encode(start, (piece.end - start) * 3 // 2)
    yield piece.between(joint, len(text) + 1)
