"""Finds the tokens that wrote an item's text, for its logprobs and for the count of reasoning."""

import bisect
import sys
from array import array
from collections.abc import Iterable, Sequence

from ebbtide.serving.output_processor import ChoiceDelta, ScoreTable

_PROBE_BYTES = 8


class WrittenTokens:
    """A reply's tokens so far. Items are passed in the order in which they were written."""

    def __init__(self, pieces: Sequence[bytes], markers: Iterable[str], num_top: int) -> None:
        self._pieces = pieces
        self._markers = {marker.encode() for marker in markers}
        self._num_top = num_top
        self._written = bytearray()
        self._ends = array("i")  # of each token, in `_written`
        self._scores = array("i")
        self._passed = 0  # bytes

    @property
    def num_bytes(self) -> int:
        scores = 2 * sys.getsizeof(self._scores)  # with the copy that is being written
        return sys.getsizeof(self._written) + sys.getsizeof(self._ends) + scores

    def add(self, delta: ChoiceDelta) -> None:
        for token_id in delta.token_ids.words():
            piece = self._pieces[token_id]
            # Or a short text could be found within a marker.
            self._written += bytes(len(piece)) if piece in self._markers else piece
            self._ends.append(len(self._written))
        if delta.scores is not None:
            self._scores.extend(delta.scores.tape.words())

    def find(self, text: bytearray, is_whole: bool) -> range:
        """The places of the tokens that wrote any of the open item's text."""
        start = self._written.find(text, self._passed)
        end = start + len(text)
        if start < 0:  # it has a replacement character, or was written in several parts
            start = max(self._written.find(text[:_PROBE_BYTES], self._passed), self._passed)
            end = min(start + len(text), len(self._written))
        elif is_whole:
            self._passed = end
        first = bisect.bisect_right(self._ends, start)
        return range(first, bisect.bisect_left(self._ends, end) + 1 if end > start else first)

    def scores_of(self, places: range) -> ScoreTable:
        table, words = ScoreTable(self._num_top), 3 + 2 * self._num_top
        table.tape.tail = self._scores[places.start * words : places.stop * words]
        return table
