"""The ledger that all models of a process draw on, and the pools of KV pages that it pays for.

The work is done in csrc/memory. A thread of the ledger's keeps a few pages ready, expires cached
blocks and gives idle pages back, whether or not Python is running.
"""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from ebbtide import _blocks
from ebbtide.types.cache import BlockRegion
from ebbtide.types.errors import SettingsError

HUGE_PAGE_BYTES: int = _blocks.HUGE_PAGE_BYTES
DEFAULT_RESERVE_BYTES = 16 << 20

# A larger page wastes less on padding, but one live block then pins more memory.
_TOLERATED_PADDING = 0.02
_PAGE_SIZES_TRIED = 8


@dataclass(frozen=True, slots=True)
class PageLayout:
    """How one cache group's blocks are packed into pages."""

    block_bytes: int
    blocks_per_page: int
    page_bytes: int
    num_ranks: int = 1  # that each hold an equal part of every block and page

    @classmethod
    def for_blocks(cls, block_bytes: int, granule: int = HUGE_PAGE_BYTES) -> "PageLayout":
        """Picks the fewest whole granules that leave little padding."""
        fewest = -(-block_bytes // granule)
        sizes = [(fewest + extra) * granule for extra in range(_PAGE_SIZES_TRIED)]
        page_bytes = min(sizes, key=lambda size: max(size % block_bytes / size, _TOLERATED_PADDING))
        return cls(block_bytes, page_bytes // block_bytes, page_bytes)

    def for_ranks(self, num_ranks: int) -> "PageLayout":
        """Takes one rank's layout, and gives that of several that draw on one ledger."""
        block_bytes, page_bytes = num_ranks * self.block_bytes, num_ranks * self.page_bytes
        return PageLayout(block_bytes, self.blocks_per_page, page_bytes, num_ranks)

    def bytes_for(self, num_blocks: int) -> int:
        """What the ledger is charged for that many blocks, packed."""
        return -(-num_blocks // self.blocks_per_page) * self.page_bytes

    def blocks_in(self, num_bytes: int) -> int:
        return max(num_bytes, 0) // self.page_bytes * self.blocks_per_page


class PageCounts(NamedTuple):
    """A pool's pages by state. All but the unbacked ones are charged to the ledger."""

    unbacked: int
    spare: int  # backed and empty
    live: int  # at least one block belongs to a sequence
    cached: int  # only cached prefixes
    releasing: int


class Ledger:
    """Counts every byte against one limit: KV pages, and whatever else is charged by name.

    Room is made by giving up spare pages, then the least recently used cached pages of any model,
    then whatever `on_pressure` can find. Reading a figure makes no system call.
    """

    def __init__(self, limit: int, *, release_delay: float = 2.0, background: bool = True) -> None:
        """A page goes back once it has been empty for `release_delay` seconds.

        Without `background` there is no thread, and only `settle` does its work.
        """
        self.native = _blocks.Ledger(limit, release_delay, background)
        self.charges: dict[str, int] = {}
        # Called with the bytes that are missing, before a charge or a block is refused. It may
        # refund charges (idle weights, say) or close other models' sequences, and returns whether
        # it did. It must leave the sequences of the model that asked alone.
        self.on_pressure: Callable[[int], bool] | None = None

    @property
    def limit(self) -> int:
        return self.native.limit

    @property
    def used(self) -> int:
        """Named charges, and pages in every state but unbacked."""
        return self.native.used

    @property
    def available(self) -> int:
        """The limit less charges, live pages and static pools. Negative while over the limit."""
        return self.native.available

    def set_limit(self, limit: int) -> None:
        """Gives up spare and cached pages to get under it. If `available` is then negative, the
        caller must unload or preempt; no new page is handed out until it has."""
        self.native.set_limit(limit)

    def charge(self, name: str, num_bytes: int, *, force: bool = False) -> bool:
        """Makes room and takes it, or returns False and changes nothing.

        Once this returns, the pages that made the room are no longer resident. With `force` the
        charge is taken even if it passes the limit, and `on_pressure` is not asked.
        """
        if num_bytes < 0:
            raise ValueError(f"cannot charge {num_bytes} bytes")
        while not self.native.charge(num_bytes, force):
            if not self.ask_for_room(num_bytes - self.available):
                return False
        self.charges[name] = self.charges.get(name, 0) + num_bytes
        return True

    def refund(self, name: str, num_bytes: int | None = None) -> None:
        """Takes back part of what was charged under `name`, or all of it."""
        charged = self.charges.get(name, 0)
        if num_bytes is None:
            num_bytes = charged
        if not 0 <= num_bytes <= charged:
            raise ValueError(f"cannot refund {num_bytes} bytes of the {charged} charged as {name}")
        self.native.refund(num_bytes)
        if num_bytes == charged:
            self.charges.pop(name, None)
        else:
            self.charges[name] = charged - num_bytes

    def ask_for_room(self, missing: int) -> bool:
        """Returns whether `on_pressure` made some, so that another try is worthwhile."""
        if missing <= 0 or self.on_pressure is None:
            return False
        before = self.available
        return self.on_pressure(missing) and self.available > before

    def give_back(self, num_bytes: int) -> int:
        """Releases at least that many bytes of spare, then cached pages, or all that there are.

        Returns the bytes released. Reserves are not refilled until their pool is next used.
        """
        return self.native.give_back(num_bytes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Meanwhile the background thread neither backs nor releases a page."""
        self.native.pause()
        try:
            yield
        finally:
            self.native.resume()

    def settle(self, after: float = 0.0, most_pages: int = sys.maxsize) -> None:
        """Does the background thread's work now, as if `after` more seconds had passed."""
        self.native.settle(after, most_pages)

    def close(self) -> None:
        """Ends the background thread. Safe to repeat."""
        self.native.stop()


class PagePool:
    """The blocks of one cache group of one model, in address space that is backed page by page."""

    def __init__(
        self,
        ledger: Ledger,
        layout: PageLayout,
        *,
        max_blocks: int | None = None,
        elastic: bool = True,
        ttl: float | None = None,
        reserve_bytes: int = DEFAULT_RESERVE_BYTES,
        simulated: bool = False,
        backing: _blocks.Backing | None = None,
        asleep: bool = False,
        slow_to_back: bool = False,
    ) -> None:
        """`max_blocks` caps the live and cached blocks together; None leaves it to the ledger.

        A pool that is not `elastic` needs `max_blocks`, and charges and backs them all now.
        A cached block expires after `ttl` seconds without use. `reserve_bytes` of spare pages,
        rounded up, are kept ready while the ledger has room. A `simulated` pool is charged but has
        no memory. A `backing` for `max_blocks` takes the place of host memory. If that is
        `slow_to_back`, prompts take their blocks step by step, from pages made ready ahead.
        """
        if max_blocks is None:
            if not elastic:
                raise ValueError("a pool that is not elastic needs max_blocks")
            # The limit can be raised while serving, though not usefully past the host's memory.
            host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            most_bytes = ledger.limit if simulated else host_bytes
            max_blocks = max(layout.blocks_in(most_bytes), layout.blocks_per_page)
        self.ledger = ledger
        self.layout = layout
        self.max_blocks = min(max_blocks, _blocks.MAX_BLOCKS)
        self.elastic = elastic
        self.maps_ahead = elastic and slow_to_back
        try:
            self.native = _blocks.PagePool(
                ledger.native,
                layout.page_bytes,
                layout.blocks_per_page,
                self.max_blocks,
                elastic,
                ttl,
                -(-reserve_bytes // layout.page_bytes),
                _blocks.Backing.none() if simulated else backing,
                layout.num_ranks,
            )
        except MemoryError:
            raise SettingsError(
                f"the system refused {layout.bytes_for(self.max_blocks):,} bytes of address space "
                "for the KV cache. Raise `ulimit -v`, or set --kv-cache-memory-bytes."
            ) from None
        if not asleep and not self.wake():
            raise SettingsError(
                f"a static KV cache of {layout.bytes_for(self.max_blocks):,} bytes does not fit in "
                f"the {max(ledger.available, 0):,} that are left. Lower --kv-cache-memory-bytes, "
                "raise --memory-limit or drop --no-elastic-kv."
            )

    @property
    def region(self) -> BlockRegion:
        """Where this process's part of the blocks lies. It keeps the address space alive."""
        page_bytes = self.layout.page_bytes // self.layout.num_ranks
        return BlockRegion(self.native.memory, page_bytes, self.layout.blocks_per_page)

    @property
    def pages(self) -> PageCounts:
        return PageCounts(*self.native.page_counts)

    @property
    def live_blocks(self) -> int:
        return self.native.live_blocks

    @property
    def cached_blocks(self) -> int:
        return self.native.cached_blocks

    def take_changes(self) -> list[int]:
        """The pages backed and released since the last call, for another rank's `follow`."""
        return self.native.take_changes()

    def follow(self, changes: Sequence[int]) -> bool:
        """For a pool that hands out no blocks and is not charged. False if a page is refused."""
        return self.native.follow(changes)

    def sleep(self) -> None:
        """Gives back every page that is not live, and keeps none ready until `wake`."""
        self.native.sleep()

    def wake(self) -> bool:
        """Undoes `sleep`. False if the pool is static and the ledger has no room for it."""
        while not self.native.wake():
            missing = self.layout.bytes_for(self.max_blocks) - self.ledger.available
            if not self.ledger.ask_for_room(missing):
                return False
        if not self.elastic:
            # Page by page, so that Ctrl-C is heard.
            for page in range(self.pages.spare):
                self.native.prefault(page)
        return True
