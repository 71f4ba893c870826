"""Turns a choice's token ids into text as they arrive, working on bytes.

The engine finds stop strings and says how many bytes to trim. All that is decided here is how much
of the text is safe to show before then.
"""

import copy
from bisect import bisect_right
from codecs import utf_8_decode
from collections.abc import Iterable

import numpy as np

from ebbtide.request import Vocabulary
from ebbtide.sampling_params import SamplingParams
from ebbtide.types import allowance


class TokenPieces:
    """A vocabulary's bytes as lists by token id, which Python indexes faster than arrays."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int) -> None:
        self.with_special = vocabulary.pieces(vocab_size)
        self.without_special = self.with_special.copy()
        for token_id in np.flatnonzero(vocabulary.special).tolist():
            self.without_special[token_id] = b""

    def text_of(self, token_id: int) -> str:
        """The token on its own, with U+FFFD for any part of a character."""
        return self.with_special[token_id].decode(errors="replace")

    def spelling_of(self, token_ids: Iterable[int]) -> str:
        """With the special tokens."""
        data = bytearray()
        for token_id in token_ids:
            data += self.with_special[token_id]
            allowance.borrow(5 * len(data))
        return data.decode(errors="replace")


class Detokenizer:
    """The text of one choice. What `take` and `finish` return joins to the same whole, always."""

    __slots__ = ("_detokenize", "_longest_stop", "_pending", "_pieces", "_stops")

    def __init__(self, pieces: TokenPieces, params: SamplingParams) -> None:
        self._pieces = pieces.without_special if params.skip_special_tokens else pieces.with_special
        self._detokenize = params.detokenize
        withheld = [] if params.include_stop_str_in_output else params.stop_strings
        self._stops = sorted(stop.encode() for stop in withheld)
        self._longest_stop = max(map(len, self._stops), default=0)
        self._pending = bytearray()

    def copy(self) -> "Detokenizer":
        """For another choice of the same request. They share the stop strings."""
        other = copy.copy(self)
        other._pending = self._pending.copy()
        return other

    def extend(self, token_ids: Iterable[int]) -> None:
        if self._detokenize:
            self._pending += b"".join(map(self._pieces.__getitem__, token_ids))

    def take(self, token_ids: Iterable[int] = ()) -> str:
        """The new text, but for an incomplete character and whatever may be the start of a stop.

        `token_ids` are added first.
        """
        for token_id in token_ids if self._detokenize else ():
            self._pending += self._pieces[token_id]
        safe = self._pending[: self._possible_stop_start()] if self._stops else self._pending
        text, used = utf_8_decode(safe, "replace", False)
        del self._pending[:used]
        return text

    def finish(self, trim_bytes: int = 0) -> str:
        """All the text that is left. Call it in place of `take` after the last token."""
        text = self._pending[: max(len(self._pending) - trim_bytes, 0)].decode(errors="replace")
        self._pending.clear()
        return text

    def _possible_stop_start(self) -> int:
        # A start that fails is taken and never tried again, so this costs one search a byte.
        pending = bytes(self._pending)
        stops = self._stops
        for start in range(max(len(pending) - self._longest_stop + 1, 0), len(pending)):
            tail = pending[start:]
            # The stops that continue `tail` sort directly after it.
            after = bisect_right(stops, tail)
            if after < len(stops) and stops[after].startswith(tail):
                return start
        return len(pending)
