"""Gathers what has been committed until the engine hands it out."""

import time

import numpy as np

from ebbtide.request import Finished, Pooled, Scores, Started, StepOutputs
from ebbtide.types.arrays import Int32Array, Int64Array

_NO_TOKENS = (np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))


class OutputBuffer:
    def __init__(self) -> None:
        self.started: list[Started] = []
        self.scores: list[Scores] = []
        self.finished: list[Finished] = []
        self.pooled: list[Pooled] = []
        self.search_bytes: dict[int, int] = {}
        self._num_tokens = 0
        self._parts: list[tuple[Int64Array, Int32Array, Int32Array]] = []

    @property
    def is_empty(self) -> bool:
        return not (self._num_tokens or self.started or self.finished)

    def add_tokens(self, request_ids: Int64Array, choices: Int32Array, tokens: Int32Array) -> None:
        """Keeps the arrays."""
        self._parts.append((request_ids, choices, tokens))
        self._num_tokens += len(tokens)

    def take(self) -> StepOutputs:
        parts = self._parts or [_NO_TOKENS]
        request_ids, choices, tokens = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        outputs = StepOutputs(
            time.monotonic(),
            self.started,
            request_ids,
            choices,
            tokens,
            self.scores,
            self.finished,
            self.search_bytes,
            self.pooled,
        )
        self.started, self.scores, self.finished, self._parts = [], [], [], []
        self.search_bytes, self.pooled = {}, []
        self._num_tokens = 0
        return outputs
