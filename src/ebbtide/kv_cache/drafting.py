"""A block manager that also keeps a draft model's KV, for the same slots and the same tokens.

A slot's draft KV is opened on demand and closed with the slot. It is never forked or swapped: its
full blocks stay in the draft's own prefix cache, and the rest is computed again. When memory is
short it is given up first, so drafting never costs a sequence its place.
"""

import time
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ebbtide.kv_cache.disk_tier import ReadStart
from ebbtide.kv_cache.manager import BlockHashes, BlockManager, SwapTicket
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.pages import PagePool
from ebbtide.request import EngineRequest
from ebbtide.types.cache import BlockStore, CacheSpec

CLOSED = -1


class DraftingBlockManager(BlockManager):
    def __init__(
        self,
        pools: Sequence[PagePool],
        specs: Sequence[CacheSpec],
        store: BlockStore,
        *,
        draft_pools: Sequence[PagePool],
        draft_specs: Sequence[CacheSpec],
        **options: Any,
    ) -> None:
        super().__init__(pools, specs, store, **options)
        self.draft = BlockManager(
            draft_pools,
            draft_specs,
            NullStore(0),
            tokens=self.tables.tokens,
            guesses=True,
            **options,
        )
        self.pools += self.draft.pools  # so they are counted, put to sleep and woken together
        # By slot: the positions whose draft KV is that of final tokens. The drafter advances it.
        self.draft_lengths = np.full(len(self.tables.tokens), CLOSED, np.int32)
        self.is_short = False  # the target has been refused memory since `take_shortage`
        self._draft_hashes: dict[int, BlockHashes] = {}  # by slot
        self._share: int | None = None

    def open_draft(
        self, slot: int, request: EngineRequest, num_tokens: int, most_missing: int
    ) -> None:
        """Leaves it closed if more tokens than that are uncached, or another is computing them."""
        if (cached := self._look_up_draft(slot, request, num_tokens)) is None:
            return
        is_worth_it = num_tokens - cached <= most_missing and not self.draft.tokens_in_flight(slot)
        # Reserving nothing announces the prompt to those that share it.
        if is_worth_it and self.draft.reserve(slot, cached):
            self.draft_lengths[slot] = cached
        else:
            self.draft.free(slot)

    def take_shortage(self) -> bool:
        was_short, self.is_short = self.is_short, False
        return was_short

    def free(self, slot: int) -> None:
        super().free(slot)
        self._close_draft(slot)

    def swap_out(self, slot: int) -> SwapTicket | None:
        self._close_draft(slot)
        return super().swap_out(slot)

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        self.draft.reset_prefix_cache()

    def drop_cached(self) -> None:
        super().drop_cached()
        self.draft.drop_cached()

    def flush(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        is_done = super().flush(seconds)
        return self.draft.flush(max(deadline - time.monotonic(), 0.0)) and is_done

    def release_rows(self, slots: Iterable[int]) -> None:
        slots = list(slots)
        super().release_rows(slots)
        self.draft.release_rows(slots)

    def set_share(self, num_bytes: int | None) -> None:
        self._share = num_bytes
        if num_bytes is None:
            super().set_share(None)
            self.draft.set_share(None)
            return
        draft_bytes = self.draft.live_bytes
        super().set_share(max(num_bytes - draft_bytes, 0))
        self.draft.set_share(max(num_bytes - (self.live_bytes - draft_bytes), 0))

    def check(self) -> None:
        super().check()
        self.draft.check()

    def _make_room(self) -> bool:
        # A pool that has reached its own cap gains nothing from the draft's memory.
        if self._native.missing_bytes or self._share is not None:
            self.is_short = True
            open_slots = np.flatnonzero(self.draft_lengths != CLOSED).tolist()
            open_slots += self.draft.disk.reads if self.draft.disk else ()
            if open_slots:
                for slot in open_slots:
                    self._close_draft(slot)
                self.set_share(self._share)
                return True
        return super()._make_room()

    def _look_up_draft(self, slot: int, request: EngineRequest, num_tokens: int) -> int | None:
        """Opens the slot on its cached prefix, and returns the length. None while that is read."""
        draft, disk = self.draft, self.draft.disk
        if disk is not None and slot in disk.reads:
            return disk.finish_read(slot)
        if slot not in self._draft_hashes:
            self._draft_hashes[slot] = draft.hashes_for(request)
        cached = draft.open(slot, self._draft_hashes[slot], num_tokens, num_tokens - 1)
        if disk is None or draft.tokens_in_flight(slot):
            return cached
        return None if disk.begin_read(slot, cached, num_tokens) is ReadStart.BEGUN else cached

    def _close_draft(self, slot: int) -> None:
        self.draft.free(slot)
        self.draft_lengths[slot] = CLOSED
        self._draft_hashes.pop(slot, None)
