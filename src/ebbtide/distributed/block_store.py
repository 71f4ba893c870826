"""Moves every rank's part of a KV block."""

import numpy as np

from ebbtide.distributed import messages
from ebbtide.distributed.group import RankGroup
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
        self._ranks.tell(messages.CopyBlocks(self._runner, group, sources, targets))
        self._own.copy(group, sources, targets)

    def swap_out(self, group: int, blocks: Int32Array) -> Int32Array | None:
        places = self._own.swap_out(group, blocks)
        if places is None:
            return None
        try:
            if all(self._ranks.ask(messages.SwapOut(self._runner, group, blocks, places))):
                return places
        except EngineDeadError:
            pass  # closing preempts too, and the next step will report it
        self.drop(group, places)
        return None

    def swap_in(self, group: int, places: Int32Array, blocks: Int32Array) -> None:
        self._own.swap_in(group, places, blocks)
        try:
            self._ranks.ask(messages.SwapIn(self._runner, group, places, blocks))
        except EbbtideError as error:
            self._ranks.check_alive()
            raise OSError(str(error)) from None

    def drop(self, group: int, places: Int32Array) -> None:
        self._ranks.tell(messages.DropSwapped(self._runner, group, places))
        self._own.drop(group, places)


class FollowingBlockStore:
    """Another rank's store, which knows its places in swap by rank 0's names for them."""

    def __init__(self, own: BlockStore) -> None:
        self.copy = own.copy
        self._own = own
        self._places: dict[tuple[int, int], int] = {}  # by cache group and name

    def swap_out(self, group: int, blocks: Int32Array, names: Int32Array) -> bool:
        places = self._own.swap_out(group, blocks)
        if places is not None:
            self._places.update(zip(_keys(group, names), places.tolist(), strict=True))
        return places is not None

    def swap_in(self, group: int, names: Int32Array, blocks: Int32Array) -> None:
        places = [self._places[key] for key in _keys(group, names)]
        self._own.swap_in(group, np.array(places, np.int32), blocks)

    def drop(self, group: int, names: Int32Array) -> None:
        """Rank 0 also drops what this rank failed to save."""
        places = [self._places.pop(key) for key in _keys(group, names) if key in self._places]
        self._own.drop(group, np.array(places, np.int32))


def _keys(group: int, names: Int32Array) -> list[tuple[int, int]]:
    return [(group, name) for name in names.tolist()]
