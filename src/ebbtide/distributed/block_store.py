"""Moves every rank's part of a KV block."""

from ebbtide.distributed.group import RankGroup
from ebbtide.distributed.messages import RankCall
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import BlockStore
from ebbtide.types.errors import EbbtideError, EngineDeadError


class ParallelBlockStore:
    """Rank 0's `BlockStore`. A block is in swap only if all the ranks could save their parts."""

    def __init__(self, runner: int, own: BlockStore, ranks: RankGroup) -> None:
        self._runner = runner
        self._own = own
        self._ranks = ranks

    def copy(self, group: int, sources: Int32Array, targets: Int32Array) -> None:
        self._ranks.tell(RankCall("copy", (group, sources, targets), self._runner))
        self._own.copy(group, sources, targets)

    def swap_out(self, group: int, blocks: Int32Array) -> Int32Array | None:
        places = self._own.swap_out(group, blocks)
        if places is None:
            return None
        try:
            if all(self._ranks.ask(RankCall("swap_out", (group, blocks, places), self._runner))):
                return places
        except EngineDeadError:
            pass  # closing preempts too, and the next step will report it
        self.drop(group, places)
        return None

    def swap_in(self, group: int, places: Int32Array, blocks: Int32Array) -> None:
        self._own.swap_in(group, places, blocks)
        try:
            self._ranks.ask(RankCall("swap_in", (group, places, blocks), self._runner))
        except EbbtideError as error:
            self._ranks.check_alive()
            raise OSError(str(error)) from None

    def drop(self, group: int, places: Int32Array) -> None:
        self._ranks.tell(RankCall("drop", (group, places), self._runner))
        self._own.drop(group, places)
