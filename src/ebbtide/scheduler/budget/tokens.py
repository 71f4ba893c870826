"""A step's budget as a number of tokens, spent in order of rank."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.scheduler.batch import Chunks, SchedulerOutput
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import Sequence
from ebbtide.scheduler.waiting import WaitingQueue

_MOST_ENCODER_SECONDS = 1.0  # at a time, so that commands are heard and other sequences go on


class Offer(NamedTuple):
    """A waiting sequence that the step has room for."""

    sequence: Sequence
    num_tokens: int  # the most that it could get


class Neighbours(NamedTuple):
    """The other models that take steps on the same threads."""

    num_prefilling: int = 0
    any_decodes: bool = False


class TokenBudget:
    """Each sequence that is behind gets one token, and the rest goes to the first in rank."""

    def __init__(
        self,
        running: RunningSet,
        waiting: WaitingQueue,
        settings: SchedulerSettings,
        max_model_len: int,
    ) -> None:
        self.neighbours = Neighbours()
        self.is_encoding = False  # an image has had a part of this step
        self._running = running
        self._waiting = waiting
        self._tokens = settings.token_budget(max_model_len)
        self._longest_chunk = settings.longest_chunk or max_model_len
        self._by_priority = settings.scheduling_policy == "priority"

    def share(self, wanted: Chunks) -> Chunks:
        """Cuts down what the running sequences, in order of rank, have left to compute."""
        slots, starts, ends = wanted
        behind = ends - starts
        total = behind.sum()
        if total <= min(self._tokens, self._longest_chunk) or total == len(slots) <= self._tokens:
            return wanted
        slots, starts = slots[: self._tokens], starts[: self._tokens]
        more = np.minimum(behind[: self._tokens], self._longest_chunk) - 1
        left = self._tokens - len(slots) - (more.cumsum() - more)
        extra = np.maximum(np.minimum(left, more), 0).astype(np.int32)
        return Chunks(slots, starts, starts + 1 + extra)

    def offers(self, chunks: Chunks) -> Iterator[Offer]:
        """Whom to admit beside `chunks`, the last that were shared.

        An offer is repeated until its sequence has left the queue, or the caller stops asking.
        """
        left, barrier = self._left_for_waiting(chunks)
        while left > 0 and (sequence := self._waiting.first()) is not None:
            if barrier is not None and barrier.rank < sequence.rank:
                return
            yield Offer(sequence, left)
            left -= min(self._running.slots.num_behind(sequence), self._longest_chunk)
        self._announce_next()

    def spare_rows(self, chunks: Chunks) -> int:
        """For drafts."""
        return self._tokens - len(chunks.slots)

    def encoder_seconds(self, num_stopped: int) -> float:
        """For an image, before the next step. So many running sequences wait for images."""
        return _MOST_ENCODER_SECONDS

    def begin_step(self, plan: SchedulerOutput) -> None:
        """It is about to be submitted."""

    def end_step(self, plan: SchedulerOutput) -> None:
        """It has been collected."""

    def _announce_next(self) -> None:
        """By its turn, the prompt that takes the whole step would be past where the two part."""
        if self._running.blocks.has_state and (sequence := self._waiting.first()) is not None:
            self._running.look_ahead(sequence)

    def _left_for_waiting(self, chunks: Chunks) -> tuple[int, Sequence | None]:
        """The tokens to spend on admission, and a sequence that those admitted must outrank."""
        counts = chunks.ends - chunks.starts
        left = self._tokens - int(counts.sum())
        if left or not self._by_priority or counts.max() == 1:
            return left, None
        # A prompt that takes all that is left must not keep more urgent requests out until its end.
        row = np.flatnonzero(counts > 1)[-1]
        return int(counts[row]) - 1, self._running.slots.sequences[chunks.slots[row]]
