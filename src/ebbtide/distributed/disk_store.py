"""Keeps every rank's part of the cached prefixes on disk, each rank on its own."""

import contextlib
import time

from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.messages import RankCall
from ebbtide.memory.disk_store import DiskStore, ReadProgress
from ebbtide.types.errors import EngineDeadError


class ParallelDiskStore(DiskStore):
    """Rank 0's. The others replay its journal, and a block is a hit only if all have their part."""

    def __init__(self, runner: int, own: DiskStore, ranks: RankGroup) -> None:
        super().__init__(own.native, own.folder)
        self._runner = runner
        self._ranks = ranks
        self._num_announced = 0  # reads
        self.native.take_journal()  # which starts it
        if own.folder is not None:
            self.other_builds = ranks.ask(RankCall("build_digest"))

    @property
    def is_opening(self) -> bool:
        if self._is_closed:
            return False
        return super().is_opening or any(self._ranks.ask(self._call("disk_is_opening")))

    def progress(self, read: int, *, is_last_look: bool = False) -> ReadProgress:
        own = super().progress(read)
        if not (own.is_done or is_last_look):
            return own
        others = self._ranks.ask(self._call("disk_progress", read))
        parts = [own, *(ReadProgress(*answer) for answer in others)]
        num_good = min(part.num_good for part in parts)
        # A checkpoint that ranks wrote at different times may stand at different drafts.
        if len({part.last_base for part in parts if part.num_good == num_good}) > 1:
            num_good -= 1
        return ReadProgress(all(part.is_done for part in parts), num_good, own.last_base)

    def flush(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        self._ranks.tell()  # so that all write at once
        is_done = super().flush(seconds)
        left = max(deadline - time.monotonic(), 0.0)
        with contextlib.suppress(EngineDeadError):  # closing flushes too
            return all(self._ranks.ask(self._call("flush_disk", left))) and is_done
        return False

    def take_journal(self) -> list[RankCall]:
        """What has the others follow it, but for beginning its reads."""
        journal = self.native.take_journal()
        return [self._call("follow_disk", journal)] if journal else []

    def take_reads(self) -> list[RankCall]:
        """What has the others begin the reads that it has begun so far."""
        before, self._num_announced = self._num_announced, self.native.num_reads
        is_new = self._num_announced > before
        return [self._call("begin_disk_reads", self._num_announced)] if is_new else []

    def _call(self, method: str, *arguments: object) -> RankCall:
        return RankCall(method, arguments, self._runner)
