"""Beam search as transformers does it by default. It sees scores and tokens, never slots or blocks.

Each round ranks the best continuations of all live beams. One that ends the text becomes a result
if it is among the first `width`; the best `width` others go on. The search is over when the best
live beam, scored at its present length, is no better than the worst of `width` results.
"""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ebbtide.request import MAX_BEAM_CANDIDATES, BeamSpec, EngineRequest, score_dtype
from ebbtide.scheduler.stops import Ending, StopRules
from ebbtide.types.arrays import Float32Array, Int32Array

_PROMPT = -1  # the node that comes before a beam's first token
_COPIES_IN_TRANSIT = 6  # as arrays, as a message and in a buffer, in each of two processes


@dataclass(slots=True, eq=False)
class Beam:
    """A text that is still growing, or a result."""

    node: int = _PROMPT  # of `token`, in the search's tree
    token: int = -1
    logprob: float = 0.0  # of all its tokens, summed in float32
    tail: bytes = b""
    parent: int = 0  # the index of the beam that it continues, among the live ones of that round
    ending: Ending | None = None


class _Tree:
    """Every token that a beam has taken. It is flat, so a long search makes no garbage."""

    def __init__(self, num_top: int | None) -> None:
        """`num_top` is the request's `logprobs`."""
        self._num_top = num_top
        self._record_bytes = 0 if num_top is None else score_dtype(num_top).itemsize
        self.node_bytes = self._record_bytes + 16
        self._earlier = array("i")
        self._tokens = array("i")
        self._records = bytearray()

    @property
    def num_bytes(self) -> int:
        return len(self._tokens) * self.node_bytes

    def add(self, earlier: int, token_ids: Int32Array, logprobs: Float32Array, column: int) -> int:
        """Returns a new node for one of the best tokens after `earlier`."""
        self._earlier.append(earlier)
        self._tokens.append(token_ids.item(column))
        if (num_top := self._num_top) is not None:
            own = (token_ids[column], logprobs[column], column + 1)
            record = (*own, token_ids[:num_top], logprobs[:num_top])
            self._records += np.array(record, score_dtype(num_top)).tobytes()
        return len(self._tokens) - 1

    def path_to(self, node: int) -> tuple[Int32Array, bytes]:
        nodes = []
        while node != _PROMPT:
            nodes.append(node)
            node = self._earlier[node]
        nodes.reverse()
        tokens = np.array([self._tokens[node] for node in nodes], np.int32)
        size = self._record_bytes
        return tokens, b"".join(self._records[node * size : (node + 1) * size] for node in nodes)


class BeamSearch:
    def __init__(
        self,
        request: EngineRequest,
        spec: BeamSpec,
        rules: StopRules,
        stop_strings: tuple[bytes, ...],
        num_known_tokens: int,
    ) -> None:
        self._request = request
        self._spec = spec
        self._rules = rules
        self._stop_strings = stop_strings
        self._end_token_ids = request.end_token_ids
        self._num_output = 0
        self._results: list[tuple[float, Beam]] = []  # best first, by length-normalised logprob
        self._tree = _Tree(request.params.logprobs)
        self.live = [Beam()]

        # Continuations ranked in a round: enough that `width` are left if all end tokens lead.
        self._num_ranked = max(2, 1 + len(self._end_token_ids)) * spec.width
        # No more than `width` of one beam's go on, besides those that end the text.
        useful = spec.width + len(self._end_token_ids)
        if stop_strings:
            useful = self._num_ranked
        wanted = max(min(useful, MAX_BEAM_CANDIDATES), request.params.logprobs or 0)
        self.num_top = min(wanted, num_known_tokens)
        # This round's best tokens after each live beam.
        self._token_ids = np.empty((spec.width, self.num_top), np.int32)
        self._logprobs = np.empty((spec.width, self.num_top), np.float32)
        self._num_offers = 0

    @property
    def results(self) -> list[Beam]:
        return [beam for _, beam in self._results]

    @property
    def num_bytes(self) -> int:
        """What it holds, and what its results would take on their way out if it ended now."""
        results = self._request.params.n * self._num_output * self._tree.node_bytes
        return self._tree.num_bytes + _COPIES_IN_TRANSIT * results

    def output_of(self, beam: Beam) -> tuple[Int32Array, bytes]:
        """Its tokens, and their `Scores.records` if the request asked for logprobs."""
        return self._tree.path_to(beam.node)

    def offer(self, index: int, token_ids: Int32Array, logprobs: Float32Array) -> bool:
        """Takes live beam `index`'s best tokens. Returns whether every live beam has offered."""
        self._token_ids[index] = token_ids[: self.num_top]
        self._logprobs[index] = logprobs[: self.num_top]
        self._num_offers += 1
        return self._num_offers == len(self.live)

    def advance(self) -> None:
        """Replaces `live` with the next round's beams, or with none if the search is over."""
        width = self._spec.width
        self._num_output += 1
        length_factor = float(self._num_output) ** self._spec.length_penalty
        live: list[Beam] = []
        for place, beam in zip(range(self._num_ranked), self._ranked(), strict=False):
            if beam.ending is None:
                live.append(beam)
            elif place < width:
                self._results.append((_normalised(beam, length_factor), beam))
            if len(live) == width:
                break
        self._results.sort(key=lambda result: -result[0])
        del self._results[width:]
        is_full = len(self._results) == width
        if live and is_full and _normalised(live[0], length_factor) <= self._results[-1][0]:
            live = []
        self.live = live
        self._num_offers = 0

    def _ranked(self) -> Iterator[Beam]:
        """The round's continuations, best first."""
        params = self._request.params
        so_far = np.array([beam.logprob for beam in self.live], np.float32)
        totals = self._logprobs[: len(self.live)] + so_far[:, None]
        for flat_index in (-totals).argsort(axis=None, kind="stable").tolist():
            parent, column = divmod(flat_index, self.num_top)
            token = self._token_ids.item(flat_index)
            if self._num_output <= params.min_tokens and token in self._end_token_ids:
                continue
            earlier = self.live[parent]
            ending, tail = self._rules.check(
                self._request, self._stop_strings, earlier.tail, token, self._num_output
            )
            offered = (self._token_ids[parent], self._logprobs[parent])
            node = self._tree.add(earlier.node, *offered, column)
            yield Beam(node, token, totals.item(flat_index), tail, parent, ending)


def _normalised(beam: Beam, length_factor: float) -> float:
    return beam.logprob / length_factor
