"""Chooses the image to encode, finds memory for it, and gives it a part of each step's time.

Memory goes by rank, as blocks do: the first sequence that waits for an image takes it from the
last, and if it is the last itself, it waits and keeps those behind it from being admitted.
"""

from collections.abc import Callable

import numpy as np

from ebbtide.request import IMAGE_FAILURE
from ebbtide.scheduler.budget.tokens import TokenBudget
from ebbtide.scheduler.images import EncodingError, ImageKey, ImageSource
from ebbtide.scheduler.running import RunningSet
from ebbtide.scheduler.sequence import NO_SLOT, Sequence
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.images import PromptImage


class ImageEncoding:
    def __init__(self, running: RunningSet, budget: TokenBudget) -> None:
        self.failures: dict[int, str] = {}  # requests that the scheduler is to end, and why
        self.short: Sequence | None = None  # there is no memory for its image
        self._running = running
        self._budget = budget

    def run(self, settle: Callable[[], None], preempt_last: Callable[[], object]) -> bool:
        """Comes before a step is planned. Returns whether it has done anything.

        `settle` collects every step, after which blocks may change hands.
        """
        source, running = self._running.images.source, self._running
        self.short, self._budget.is_encoding = None, False
        if source is None or not (running.images or running.images.is_encoding):
            return False
        stopped = running.images.stopped(running.slots)
        has_begun = False
        if source.current is None and stopped:
            has_begun = self._begin(source, *stopped[0], settle, preempt_last)
        if (current := source.current) is None:
            return False
        try:
            has_run = source.advance(self._budget.encoder_seconds(len(stopped)))
        except EncodingError as error:
            prefix = f"{IMAGE_FAILURE}: " if error.is_own_fault else ""
            for sequence, key, image in stopped:
                if key == current:
                    self._fail(sequence, f"{prefix}{image.place} {error.cause}")
            return True
        self._budget.is_encoding = has_run
        if source.current is None:
            running.images.stopped(running.slots)  # they take hold of it before memory is sought
        return has_run or has_begun

    def _begin(
        self,
        source: ImageSource,
        sequence: Sequence,
        key: ImageKey,
        image: PromptImage,
        settle: Callable[[], None],
        preempt_last: Callable[[], object],
    ) -> bool:
        running = self._running
        if source.begin(key, image):
            return True
        try:
            source.check(sequence.request.source)  # the limit may have been lowered since
        except InvalidRequestError as error:
            self._fail(sequence, f"{IMAGE_FAILURE}: {str(error).removesuffix('.')}")
            return False
        settle()
        if sequence.slot == NO_SLOT:
            return False
        running.blocks.rollback(np.array([sequence.slot], np.int32))  # the rest of its prompt's
        while not source.begin(key, image):
            if running.sequences[-1] is sequence:
                self.short = sequence
                return False
            preempt_last()
        return True

    def _fail(self, sequence: Sequence, cause: str) -> None:
        self.failures[sequence.request.source.request_id] = cause
