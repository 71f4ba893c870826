"""Moves the bytes of KV blocks on the host: copies for forks, and swap to an unlinked file."""

import heapq
import logging
import os
import tempfile
from collections.abc import Sequence
from io import FileIO

import numpy as np

from ebbtide.memory.pages import Ledger
from ebbtide.platform.system import lives_in_memory
from ebbtide.types.arrays import ByteArray, Int32Array
from ebbtide.types.cache import BlockRegion
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)


class CpuBlockStore:
    """A `BlockStore`. CPU steps are over when `submit` returns, so every call acts at once."""

    def __init__(
        self,
        regions: Sequence[BlockRegion],
        block_bytes: Sequence[int],
        ledger: Ledger,
        *,
        swap_bytes: int = 0,
        swap_dir: str | None = None,
        name: str = "swap",
        num_ranks: int = 1,
    ) -> None:
        """Swap takes at most `swap_bytes` in `swap_dir`, by default the temporary folder.

        Where that folder lives in memory, swap is charged to the ledger under `name`, for all the
        `num_ranks` that draw on that ledger and swap as much.
        """
        swap_dir = swap_dir and os.path.expanduser(swap_dir)
        if swap_bytes and swap_dir is not None and not _is_writable_folder(swap_dir):
            raise SettingsError(
                f"--swap-dir {swap_dir!r} is not a folder that can be written to. Name one that is."
            )
        self._regions = regions
        self._files = [_SwapFile(size, swap_dir) for size in block_bytes]
        self._ledger = ledger
        self._swap_bytes = swap_bytes
        self._swap_dir = swap_dir
        self._name = name
        self._num_ranks = num_ranks
        self._in_memory: bool | None = None  # found out at first use, to keep the start quick
        self._charged = 0
        self._warned = False

    @property
    def swap_used(self) -> int:
        """The files' length in bytes, with the gaps that have yet to be reused or cut off."""
        return sum(file.size for file in self._files)

    def copy(self, group: int, sources: Int32Array, targets: Int32Array) -> None:
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            self._block(group, target)[:] = self._block(group, source)

    def swap_out(self, group: int, blocks: Int32Array) -> Int32Array | None:
        file = self._files[group]
        growth = file.growth_for(len(blocks))
        if self.swap_used + growth > self._swap_bytes:
            return None
        places: list[int] = []
        try:
            if not self._charge(growth):
                return None
            places = file.take(len(blocks))
            for block, place in zip(blocks.tolist(), places, strict=True):
                file.write(place, self._block(group, block))
        except OSError as error:
            if not self._warned:
                logger.warning("cannot write swap (%s); recomputing instead", error.strerror)
            self._warned = True
            self.drop(group, np.array(places, np.int32))
            return None
        return np.array(places, np.int32)

    def swap_in(self, group: int, places: Int32Array, blocks: Int32Array) -> None:
        for place, block in zip(places.tolist(), blocks.tolist(), strict=True):
            self._files[group].read(place, self._block(group, block))

    def drop(self, group: int, places: Int32Array) -> None:
        self._files[group].give_up(places.tolist())
        self._refund()

    def close(self) -> None:
        for file in self._files:
            file.close()
        self._refund()

    def _block(self, group: int, block: int) -> ByteArray:
        region = self._regions[group]
        size = self._files[group].block_bytes
        page, offset = divmod(block, region.blocks_per_page)
        start = page * region.page_bytes + offset * size
        return region.memory[start : start + size]

    def _charge(self, growth: int) -> bool:
        if self._in_memory is None:
            self._in_memory = lives_in_memory(self._swap_dir or tempfile.gettempdir())
        if self._in_memory and growth:
            if not self._ledger.charge(self._name, self._num_ranks * growth):
                return False
            self._charged += growth
        return True

    def _refund(self) -> None:
        if self._charged > self.swap_used:
            self._ledger.refund(self._name, self._num_ranks * (self._charged - self.swap_used))
            self._charged = self.swap_used


class _SwapFile:
    """Places of one block each. The lowest is reused first, so that the end can be cut off."""

    def __init__(self, block_bytes: int, folder: str | None) -> None:
        self.block_bytes = block_bytes
        self._folder = folder
        self._file: FileIO | None = None
        self._num_places = 0
        self._gaps: list[int] = []  # a heap

    @property
    def size(self) -> int:
        return self._num_places * self.block_bytes

    def growth_for(self, count: int) -> int:
        return max(count - len(self._gaps), 0) * self.block_bytes

    def take(self, count: int) -> list[int]:
        places = [heapq.heappop(self._gaps) for _ in range(min(count, len(self._gaps)))]
        end = self._num_places + count - len(places)
        places += range(self._num_places, end)
        self._num_places = end
        return places

    def give_up(self, places: list[int]) -> None:
        if not self._num_places:
            return
        self._gaps = sorted(self._gaps + places)
        while self._gaps and self._gaps[-1] == self._num_places - 1:
            self._gaps.pop()
            self._num_places -= 1
        if self._num_places == 0:
            self.close()
        elif self._file is not None:
            self._file.truncate(self.size)

    def write(self, place: int, block: ByteArray) -> None:
        if self._file is None:
            # It has no name from the start, so nothing is left behind even after a kill.
            self._file = tempfile.TemporaryFile(buffering=0, dir=self._folder)  # noqa: SIM115
        done = 0
        while done < len(block):
            offset = place * self.block_bytes + done
            done += os.pwrite(self._file.fileno(), block[done:].data, offset)

    def read(self, place: int, block: ByteArray) -> None:
        if self._file is None:
            raise OSError("the swap file is closed")
        if os.preadv(self._file.fileno(), [block.data], place * self.block_bytes) != len(block):
            raise OSError("the swap file ends early")

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file = None
        self._num_places = 0
        self._gaps = []


def _is_writable_folder(path: str) -> bool:
    return os.path.isdir(path) and os.access(path, os.W_OK | os.X_OK)
