"""Collects the rows that the engine computes for a pooling request, and reads them back."""

from collections.abc import Iterator, Sequence

import numpy as np

from ebbtide.request import Finished, Pooled, PoolingRequest
from ebbtide.serving.memory.spool import Tape
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.errors import EbbtideError
from ebbtide.types.pooling import is_by_token

_BLOCK_VALUES = 8192  # read at a time
_LEAST_NORM = 1e-8  # as in torch's cosine_similarity


class PoolingFailedError(EbbtideError, RuntimeError):
    """The engine has aborted a request, or given up on it. It has no partial result."""


class PoolingState:
    """One `PoolingRequest` on this side of the engine. Its rows lie on a tape, in order."""

    def __init__(self, request: PoolingRequest) -> None:
        self.request = request
        self.request_id = request.request_id
        self.lengths: Int32Array = request.lengths
        self.width = request.params.dimensions or 0
        self.is_per_token = is_by_token(request.params.task or "embed")
        self.num_tokens = len(request.token_ids)
        self.tape = Tape()
        self.scheduled_time = 0.0
        self.end: Finished | None = None

    @property
    def num_inputs(self) -> int:
        return len(self.lengths)

    @property
    def result_bytes(self) -> int:
        return 4 * self.width * (self.num_tokens if self.is_per_token else self.num_inputs)

    def add(self, pooled: Pooled) -> None:
        self.tape.tail.frombytes(pooled.values)

    def check_ending(self) -> None:
        assert self.end is not None
        if self.end.reason == "abort":
            raise PoolingFailedError("the engine aborted the request. Send it again.")
        if self.end.reason == "error":
            raise PoolingFailedError(f"the engine could not finish: {self.end.stop_reason}")

    def shapes(self) -> Iterator[tuple[int, ...]]:
        """Of each input's result."""
        for length in self.lengths.data:
            yield (length, self.width) if self.is_per_token else (self.width,)

    def all_rows(self) -> Float32Array:
        """For a caller that has no limit, and so no spool."""
        assert not self.tape.is_spilled
        return np.frombuffer(self.tape.tail, np.float32).reshape(-1, self.width)


class ResultReader:
    """Reads a finished request's rows once, in order, and holds a few at a time."""

    def __init__(self, state: PoolingState) -> None:
        self.rows_per_block = max(_BLOCK_VALUES // state.width, 1)
        self._width = state.width
        self._batches = iter(state.tape.batches(self.rows_per_block * state.width))
        self._block: Float32Array = np.empty((0, state.width), np.float32)

    def blocks(self, num_rows: int) -> Iterator[Float32Array]:
        """The next rows, as matrices."""
        while num_rows:
            if not len(self._block):
                batch = next(self._batches)
                self._block = np.frombuffer(batch, np.float32).reshape(-1, self._width)
            taken, self._block = self._block[:num_rows], self._block[num_rows:]
            num_rows -= len(taken)
            yield taken

    def rows(self, num_rows: int) -> Iterator[list[float]]:
        for block in self.blocks(num_rows):
            yield from map(np.ndarray.tolist, block)


def scores_of(states: Sequence[PoolingState]) -> Float32Array:
    """For what `process_pairs` made: a cross-encoder's one request, or an embedder's two."""
    documents = states[-1]
    blocks = ResultReader(documents).blocks(documents.num_inputs)
    if len(states) == 1:
        return np.concatenate([block[:, 0] for block in blocks])
    queries = ResultReader(states[0])
    only_query = next(queries.blocks(1)) if states[0].num_inputs == 1 else None
    scores = []
    for block in blocks:
        paired = np.vstack([*queries.blocks(len(block))]) if only_query is None else only_query
        scores.append((_unit_rows(paired) * _unit_rows(block)).sum(axis=1))
    return np.concatenate(scores).astype(np.float32)


def _unit_rows(rows: Float32Array) -> np.ndarray:
    """Sums go row by row and not through BLAS, so a score's bits owe nothing to the others."""
    wide = rows.astype(np.float64)
    unit: np.ndarray = wide / np.sqrt((wide * wide).sum(axis=1, keepdims=True)).clip(_LEAST_NORM)
    return unit
