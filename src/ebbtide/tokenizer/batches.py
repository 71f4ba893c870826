"""Tokenises many texts in few calls of the library, and finds the tokens that go round them."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ebbtide.tokenizer.pieces import PIECE_CHARACTERS, encode_in_pieces, encoding_bytes
from ebbtide.types import allowance
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.sizes import KIB, MIB

_BATCH_BYTES = 64 * MIB  # about 100,000 characters, which the library spreads over the cores
_BYTES_PER_TEXT = 1 * KIB  # its `Encoding`, however short it is
_BYTES_PER_LISTED_ID = 40
COUNTED_TOKENS = 16_384  # past those that are wanted; of any more there is only an estimate
_FIRST, _SECOND = 2**32 - 1, 2**32 - 2  # stand for texts; no vocabulary has these ids

# A text's ids, or at least those of them that were wanted, and how many the whole text has.
EncodedText: TypeAlias = tuple[list[int], int]


class TextFrame(NamedTuple):
    """The special tokens that go round one text."""

    before: list[int]
    after: list[int]


class PairFrame(NamedTuple):
    """The special tokens that go round two texts."""

    before: list[int]
    between: list[int]
    after: list[int]
    # The token types of those three, and of the texts.
    before_types: list[int]
    between_types: list[int]
    after_types: list[int]
    first_type: int
    second_type: int


class BatchEncoder:
    """Any thread may use it. Other threads run while it encodes."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @cached_property
    def frame(self) -> TextFrame:
        token_ids: list[int] = self._backend.post_process(self._marker(_FIRST, 0)).ids
        place = token_ids.index(_FIRST)
        return TextFrame(token_ids[:place], token_ids[place + 1 :])

    @cached_property
    def pair_frame(self) -> PairFrame:
        pair = self._backend.post_process(self._marker(_FIRST, 0), self._marker(_SECOND, 1))
        ids, types = pair.ids, pair.type_ids
        first, second = ids.index(_FIRST), ids.index(_SECOND)
        before, between, after = slice(first), slice(first + 1, second), slice(second + 1, None)
        return PairFrame(
            *(ids[before], ids[between], ids[after]),
            *(types[before], types[between], types[after]),
            *(types[first], types[second]),
        )

    def encode(self, texts: Iterable[str], most: int, keeps_end: bool) -> Iterator[EncodedText]:
        """With no special token added. The first `most` ids of each are wanted, or the last."""
        batch: list[str] = []
        batch_bytes, room = 0, 0.0
        for text in texts:
            is_long = len(text) > PIECE_CHARACTERS
            text_bytes = 0 if is_long else _BYTES_PER_TEXT + encoding_bytes(text)
            if batch and (is_long or batch_bytes + text_bytes > room):
                yield from self._encode_batch(batch, batch_bytes)
                batch, batch_bytes = [], 0
            if is_long:
                yield self._encode_long(text, most, keeps_end)
                continue
            if not batch:
                # Half, since a caller may keep more meanwhile, or encode a second list beside this.
                room = min(allowance.left() / 2, _BATCH_BYTES)
            batch.append(text)
            batch_bytes += text_bytes
        yield from self._encode_batch(batch, batch_bytes)

    def _encode_batch(self, texts: list[str], num_bytes: int) -> list[EncodedText]:
        allowance.borrow(num_bytes)
        try:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # the library raises nothing narrower
            raise untokenizable(error) from None
        return [(encoding.ids, len(encoding)) for encoding in encodings]

    def _encode_long(self, text: str, most: int, keeps_end: bool) -> EncodedText:
        kept: list[int] = []
        length = 0
        try:
            for run, starts in encode_in_pieces(self._backend, text):
                length += len(run)
                kept += run
                del kept[slice(-most) if keeps_end else slice(most, None)]
                allowance.borrow(_BYTES_PER_LISTED_ID * len(kept))
                if run and not keeps_end and length > most + COUNTED_TOKENS:
                    return kept, length * len(text) // (starts[-1] + 1)
        except Exception as error:
            raise untokenizable(error) from None
        return kept, length

    def _marker(self, token_id: int, token_type: int) -> Any:
        marker = self._backend.encode("", add_special_tokens=False)
        marker.pad(1, pad_id=token_id, pad_type_id=token_type)
        return marker


def untokenizable(error: Exception) -> InvalidRequestError:
    return InvalidRequestError(f"The text cannot be tokenized: {error}.", "prompt")
