"""Decides when a prefix is read from disk, and how long a sequence waits for it.

The native block manager saves each block as it is published, so nothing here is about writing. A
read belongs to a slot, which runs no step until the read has finished. Closing the slot ends it.
"""

import enum
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from ebbtide import _blocks
from ebbtide.memory.disk_store import DiskStore
from ebbtide.types.cache import DiskStats

logger = logging.getLogger(__name__)

# A read that takes less is made even where computing looks quicker: it costs others no time.
UNNOTICED_SECONDS = 0.25
# A read is given up once computing would have been done too, but a disk is allowed this hiccup.
LEAST_PATIENCE_SECONDS = 5.0
# A disk is taken to have read this much at this rate, until its own reads outweigh that.
_PRIOR_BYTES, _PRIOR_BYTES_A_SECOND = 8e6, 800e6
_HALF_LIFE_SECONDS = 60.0  # of a measurement, so that a disk that was slow is tried again

# The seconds that computing a sequence takes, from one position to another.
PrefillCost: TypeAlias = Callable[[int, int], float]


class ReadStart(enum.Enum):
    NONE = enum.auto()  # the disk has nothing more, or computing it is quicker
    BEGUN = enum.auto()
    LATER = enum.auto()  # what the folder holds is not known yet
    NO_ROOM = enum.auto()


@dataclass(slots=True)
class _Read:
    number: int
    num_tokens: int  # of the hit, if all goes well
    deadline: float
    is_retry: bool


class _ReadRate:
    """Bytes a second, from the store's running totals."""

    def __init__(self, now: float) -> None:
        self._bytes = self._seconds = 0.0  # recent, with the older ones weighed less
        self._totals = (0, 0.0)
        self._updated = now

    def update(self, stats: DiskStats, now: float) -> float:
        weight = 0.5 ** ((now - self._updated) / _HALF_LIFE_SECONDS)
        self._bytes = weight * self._bytes + stats.read_bytes - self._totals[0]
        self._seconds = weight * self._seconds + stats.read_seconds - self._totals[1]
        self._totals, self._updated = (stats.read_bytes, stats.read_seconds), now
        prior_seconds = _PRIOR_BYTES / _PRIOR_BYTES_A_SECOND
        return float((self._bytes + _PRIOR_BYTES) / (self._seconds + prior_seconds))


class DiskTier:
    def __init__(
        self,
        store: DiskStore,
        blocks: _blocks.BlockManager,
        make_room: Callable[[], bool],
        cost: PrefillCost,
        name: str,
    ) -> None:
        """`make_room` follows a refusal of blocks, and returns whether to ask again."""
        self.store = store
        self.reads: dict[int, _Read] = {}  # by slot
        self._blocks = blocks
        self._make_room = make_room
        self._cost = cost
        self._name = name
        self._created = time.monotonic()
        self._rate = _ReadRate(self._created)
        self._may_gain_by_waiting = store.folder is not None and any(store.folder.glob("*.kv"))
        self._has_put_off = False
        self._reported: set[str] = set()

    @property
    def is_awaited(self) -> bool:
        """Whether a sequence waits for the disk, as of the last `finish_reads` or since."""
        return bool(self.reads) or self._has_put_off

    def hit_length(self, slot: int) -> int:
        """Of a just-opened slot, with what is on disk."""
        return self._blocks.disk_hit(slot)[0]

    def begin_read(self, slot: int, num_cached: int, num_tokens: int) -> ReadStart:
        """For a slot of `num_tokens` that was just opened on `num_cached` of them."""
        if self._may_gain_by_waiting:
            self._may_gain_by_waiting = self.store.is_opening
            deadline = self._created + self._patience(num_cached, num_tokens)
            if self._may_gain_by_waiting and time.monotonic() < deadline:
                self._has_put_off = True
                return ReadStart.LATER
        return self._begin(slot, num_cached, is_retry=False)

    def finish_reads(self) -> dict[int, int]:
        """Gives the cached length of each slot whose read has ended, for better or worse."""
        self._has_put_off = False
        lengths = {slot: self.finish_read(slot) for slot in list(self.reads)}
        return {slot: length for slot, length in lengths.items() if length is not None}

    def finish_read(self, slot: int) -> int | None:
        """None while it goes on. One that is overdue ends with what it has."""
        read = self.reads[slot]
        is_overdue = time.monotonic() >= read.deadline
        progress = self.store.progress(read.number, is_last_look=is_overdue)
        if not (progress.is_done or is_overdue):
            return None
        del self.reads[slot]
        length = self._blocks.finish_read(slot, progress.num_good)
        if not progress.is_done:
            self._report("reads too slowly, so prompts are computed in its place")
        # Where a checkpoint or a window was damaged, an earlier one may be whole.
        may_retry = progress.is_done and length < read.num_tokens and not read.is_retry
        if may_retry and self._begin(slot, length, is_retry=True) is ReadStart.BEGUN:
            return None
        return length

    def stats(self) -> DiskStats:
        """It also logs each kind of trouble, once."""
        stats = self.store.stats()
        if stats.write_failures:
            self._report(f"cannot be written to ({stats.problem}), and is tried again later")
        if stats.read_failures:
            self._report("had blocks that were damaged or unreadable, which were computed again")
        return stats

    def _begin(self, slot: int, num_cached: int, *, is_retry: bool) -> ReadStart:
        length, num_bytes = self._blocks.disk_hit(slot)
        if length <= num_cached:
            return ReadStart.NONE
        now = time.monotonic()
        seconds = num_bytes / self._rate.update(self.store.stats(), now)
        if seconds > max(self._cost(num_cached, length), UNNOTICED_SECONDS):
            return ReadStart.NONE
        while (number := self._blocks.begin_read(slot, length)) is None:
            if not self._make_room():
                return ReadStart.NO_ROOM
        # Reads take turns on the disk, as their prompts would in the steps.
        patience = (1 + len(self.reads)) * self._patience(num_cached, length)
        self.reads[slot] = _Read(number, length, now + patience, is_retry)
        return ReadStart.BEGUN

    def _patience(self, start: int, end: int) -> float:
        return max(self._cost(start, end), LEAST_PATIENCE_SECONDS)

    def _report(self, trouble: str) -> None:
        if trouble not in self._reported:
            self._reported.add(trouble)
            logger.warning("The prefix cache on disk of %s %s.", self._name, trouble)
