"""Predicts how long a step takes, from the model's shapes and the steps that have been timed.

A step's time is a sum of six terms. Each has a nominal size, and a factor by which this machine
differs from that now. A Kalman filter follows the factors' logarithms. Much of their variance is
common to all, so a machine that becomes busy is noticed in any kind of step, for every kind.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ebbtide.types.arrays import Int32Array
from ebbtide.types.step import StepBatch

# The terms. A chunk's first row has its own, so that decode steps say nothing of a prompt's rows.
_WEIGHTS, _EXPERTS, _FIRST_ROWS, _KV_READS, _ROWS, _ATTENTION = range(_NUM_TERMS := 6)
# Of the logarithms, before any step: what is common to all terms, and what is each one's own.
_PRIOR_COVARIANCE = 0.8 + 0.6 * np.eye(_NUM_TERMS)
_FORGETTING = 0.01  # the share of the prior that comes back with each measurement
_NOISE_VARIANCE = 0.15**2
# Small chunks hide behind the reading of the weights, and would make rows seem free.
_MOST_DEVIATION = math.log(5)  # of one factor from the mean of all
# A prediction is trusted only up to a few times the rows that have lately been timed in one step.
_FIRST_ROWS_TRUSTED, _TRUSTED_GROWTH, _TRUST_DECAY = 32, 4, 0.9


class AttentionCost(NamedTuple):
    """Of all the layers with one window, in seconds for each position that is attended to."""

    window: int | None
    read: float  # from the KV cache, once for a chunk
    product: float  # with one row


@dataclass(frozen=True)
class NominalCosts:
    """Seconds, at the machine's nominal rates."""

    weights: float  # reading those that every step needs, and the host's work
    row: float
    output: float  # what a row costs besides if its logits are needed
    attention: tuple[AttentionCost, ...] = ()
    experts: float = 0.0  # reading all of an MoE's
    expert_share: float = 0.0  # of those, that one row takes


class StepTimes:
    """One model's. A step takes `shared(rows)`, and `decodes` or `chunk` for each sequence."""

    def __init__(self, costs: NominalCosts, clock: Callable[[], float] = time.perf_counter) -> None:
        self.clock = clock
        self._costs = costs
        self._logarithms = np.zeros(_NUM_TERMS)
        self._covariance = _PRIOR_COVARIANCE.copy()
        self._factors = [1.0] * _NUM_TERMS
        self._trusted_rows = float(_FIRST_ROWS_TRUSTED)

    @property
    def trusted_rows(self) -> int:
        """The most rows of prompts for which a prediction can be relied on."""
        return int(self._trusted_rows)

    def shared(self, num_rows: int) -> float:
        factors = self._factors
        return factors[_WEIGHTS] * self._costs.weights + factors[_EXPERTS] * self._experts(num_rows)

    def decodes(self, positions: Int32Array) -> float:
        """Of one row at each of these positions."""
        first_rows, reads = self._first_rows(positions)
        return self._factors[_FIRST_ROWS] * first_rows + self._factors[_KV_READS] * reads

    def chunk(self, start: int, count: int, is_scored: bool = False) -> float:
        if not count:
            return 0.0
        costs, factors = self._costs, self._factors
        reads = sum(
            (each.read + each.product) * min(start + 1, each.window or math.inf)
            for each in costs.attention
        )
        return (
            factors[_FIRST_ROWS] * (costs.row + costs.output)
            + factors[_KV_READS] * reads
            + factors[_ROWS] * (count - 1) * (costs.row + is_scored * costs.output)
            + factors[_ATTENTION] * self._attention(start + 1, start + count)
        )

    def observe(self, batch: StepBatch, seconds: float) -> None:
        if seconds <= 0:
            return
        terms = self._terms_of(batch) * self._factors
        predicted = terms.sum()
        shares = terms / predicted  # how the prediction's logarithm moves with each factor's
        self._covariance += _FORGETTING * (_PRIOR_COVARIANCE - self._covariance)
        spread = self._covariance @ shares
        gain = spread / (shares @ spread + _NOISE_VARIANCE)
        self._covariance -= np.outer(gain, spread)
        logarithms = self._logarithms + gain * math.log(seconds / predicted)
        mean = logarithms.mean()
        self._logarithms = logarithms.clip(mean - _MOST_DEVIATION, mean + _MOST_DEVIATION)
        self._factors = np.exp(self._logarithms).tolist()
        if terms[_ROWS]:
            timed = _TRUSTED_GROWTH * int(batch.counts[batch.counts > 1].sum())
            self._trusted_rows = max(_TRUST_DECAY * self._trusted_rows, timed, _FIRST_ROWS_TRUSTED)

    def _terms_of(self, batch: StepBatch) -> np.typing.NDArray[np.float64]:
        costs, num_rows, num_chunks = self._costs, int(batch.counts.sum()), len(batch.counts)
        terms = np.zeros(_NUM_TERMS)
        terms[_WEIGHTS], terms[_EXPERTS] = costs.weights, self._experts(num_rows)
        terms[_FIRST_ROWS], terms[_KV_READS] = self._first_rows(batch.starts)
        if num_rows > num_chunks:
            num_scored = max(len(batch.output_rows) - num_chunks, 0)
            terms[_ROWS] = (num_rows - num_chunks) * costs.row + num_scored * costs.output
            long = batch.counts > 1
            chunks = zip(batch.starts[long].tolist(), batch.counts[long].tolist(), strict=True)
            terms[_ATTENTION] = sum(self._attention(at + 1, at + count) for at, count in chunks)
        return terms

    def _experts(self, num_rows: int) -> float:
        """An expert that no row takes is not read."""
        return self._costs.experts * (1 - (1 - self._costs.expert_share) ** num_rows)

    def _first_rows(self, positions: Int32Array) -> tuple[float, float]:
        reads = 0.0
        for window, read, product in self._costs.attention:
            lengths = positions + 1 if window is None else np.minimum(positions + 1, window)
            reads += (read + product) * int(lengths.sum())
        return len(positions) * (self._costs.row + self._costs.output), reads

    def _attention(self, start: int, end: int) -> float:
        return sum(
            each.product * (_pairs(end, each.window) - _pairs(start, each.window))
            for each in self._costs.attention
        )


def _pairs(num_tokens: int, window: int | None) -> int:
    """Of a row and a position that it attends to, among a sequence's first tokens."""
    width = min(num_tokens, window or num_tokens)
    return width * (width + 1) // 2 + (num_tokens - width) * width
