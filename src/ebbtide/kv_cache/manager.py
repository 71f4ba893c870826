"""One model's block manager: which blocks each sequence holds, and which prefixes are cached.

A sequence is named by its slot. It is opened by `open`, `fork` or `swap_in`, alternates between
`reserve` (before a step) and `commit` (after it), and is closed by `free` or `swap_out`. Lengths
are totals from position 0. A refusal changes nothing; misuse raises ValueError.

A model with recurrent state also has `plan_states` before each step. A prefix is then a hit only up
to a checkpoint of the state; csrc/cache/state_cache.cpp decides where those go.

A block that is given up can be reused or unmapped at once, so close or roll back a slot only when
no uncollected step touches it. The work is done in csrc/cache; call from one thread at a time.
"""

import hashlib
import logging
import mmap
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ebbtide import _blocks
from ebbtide.kv_cache.disk_tier import DiskTier, PrefillCost
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.disk_store import DiskStore
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.metrics.engine import StateStats
from ebbtide.request import AdapterRef, EngineRequest
from ebbtide.types.arrays import Int32Array
from ebbtide.types.cache import (
    BlockStore,
    CacheSpec,
    DiskStats,
    FullAttentionSpec,
    RecurrentStateSpec,
)
from ebbtide.types.sizes import round_up
from ebbtide.types.step import SequenceTables, StateRows

logger = logging.getLogger(__name__)

# The hashes of one sequence's full blocks. Keep it with the sequence while it waits or is
# preempted, and no block is hashed twice.
BlockHashes: TypeAlias = _blocks.BlockHashes

# Bounds on the tokens between two checkpoints along a prompt.
_LEAST_INTERVAL, _MOST_INTERVAL = 256, 4096


@dataclass(frozen=True, slots=True)
class SwapTicket:
    """A sequence's KV in swap. It must end in `swap_in` or `drop`."""

    hashes: BlockHashes
    num_tokens: int
    generation: int  # of the prefix cache, when the KV was computed
    state_base: int  # the position of its recurrent state, before any accepted drafts
    places: list[Int32Array]  # for each group; emptied when the ticket is used up


class BlockManager:
    def __init__(
        self,
        pools: Sequence[PagePool],
        specs: Sequence[CacheSpec],
        store: BlockStore,
        *,
        block_size: int,
        max_slots: int,
        max_model_len: int,
        enable_prefix_caching: bool = True,
        model_id: str = "",
        tokens: Int32Array | None = None,
        guesses: bool = False,
    ) -> None:
        """Takes a pool of its own for each cache group, all on one ledger.

        `tokens` is another manager's table, for a second model that reads the same sequences.
        With `guesses`, each sequence has a second recurrent state, for `plan_guesses`.
        """
        self.pools = tuple(pools)
        self.specs = tuple(specs)
        self.block_size = block_size
        self.enable_prefix_caching = enable_prefix_caching
        self.maps_ahead = any(pool.maps_ahead for pool in pools)
        self._table_memory: list[mmap.mmap] = []
        self.has_state = isinstance(specs[-1], RecurrentStateSpec)
        state = None
        if self.has_state:
            state = (pools[-1].native, _checkpoint_interval(specs, block_size), guesses)
            pools, specs = pools[:-1], specs[:-1]
        self._state_pool = self.pools[-1] if self.has_state else None
        # The caller writes `tables.tokens`, and only reads `tables.blocks`.
        self.tables = SequenceTables(
            self._new_table(max_slots, max_model_len + 1) if tokens is None else tokens,
            tuple(self._new_table(max_slots, max_model_len // block_size + 1) for _ in specs),
        )
        self._ledger = self.pools[0].ledger
        self._store = store
        self.disk: DiskTier | None = None
        self._model_key = hashlib.sha512(_encode(model_id)).digest()
        self._native = _blocks.BlockManager(
            [pool.native for pool in pools],
            [spec.sliding_window or 0 for spec in specs],
            self.tables.tokens,
            list(self.tables.blocks),
            block_size,
            enable_prefix_caching,
            state,
        )

    @classmethod
    def simulated(
        cls,
        num_blocks: int,
        *,
        block_size: int,
        max_slots: int,
        max_model_len: int,
        specs: Sequence[CacheSpec] = (FullAttentionSpec(1, num_kv_heads=1, head_size=1),),
        enable_prefix_caching: bool = True,
        swap_blocks: int = 0,
        store: BlockStore | None = None,
        num_states: int | None = None,
    ) -> "BlockManager":
        """A manager with exactly `num_blocks` blocks in each group, no memory and no thread.

        Block ids are below `num_blocks` rounded up to a multiple of 16. A recurrent group has
        `num_states` blocks, if that is given.
        """
        layout = PageLayout(block_bytes=1, blocks_per_page=16, page_bytes=16)
        sizes = [
            (isinstance(spec, RecurrentStateSpec) and num_states) or num_blocks for spec in specs
        ]
        ledger = Ledger(sum(map(layout.bytes_for, sizes)), background=False)
        pools = [
            PagePool(ledger, layout, max_blocks=size, reserve_bytes=0, simulated=True)
            for size in sizes
        ]
        return cls(
            pools,
            specs,
            store or NullStore(swap_blocks),
            block_size=block_size,
            max_slots=max_slots,
            max_model_len=max_model_len,
            enable_prefix_caching=enable_prefix_caching,
        )

    def attach_disk(self, store: DiskStore, cost: PrefillCost, name: str) -> None:
        """From here on published blocks are saved there, and `disk` can read them back."""
        states = [spec for spec in self.specs if isinstance(spec, RecurrentStateSpec)]
        self._native.attach_disk(store.native, states[0].max_drafts if states else 0)
        # In a cycle, a replaced model's tables and buffers would be frozen by the next `gc.freeze`.
        manager = weakref.proxy(self)
        self.disk = DiskTier(store, self._native, lambda: manager._make_room(), cost, name)

    def new_hashes(self, salt: str | None = None, adapter: AdapterRef | None = None) -> BlockHashes:
        """Starts a sequence's hashes. Blocks are shared only with equal salts and adapters."""
        key = self._model_key
        if adapter is not None:  # in front, where no salt can be
            key = hashlib.sha512(adapter.digest.encode() + key).digest()
        if salt is not None:
            key = hashlib.sha512(key + _encode(salt)).digest()
        return BlockHashes(key)

    def hashes_for(self, request: EngineRequest) -> BlockHashes:
        """`new_hashes` for one of the request's sequences, which also say where checkpoints go."""
        hashes = self.new_hashes(request.cache_salt, request.adapter)
        if images := request.images:
            digests = b"".join(image.digest for image in images)
            hashes.set_images([image.start for image in images], digests)
        if self.has_state:
            # Most beams are dropped, and each would leave a checkpoint of no use.
            keeps_output = request.beam is None
            hashes.set_hints(len(request.prompt_token_ids), request.checkpoints, keeps_output)
        return hashes

    def open(self, slot: int, hashes: BlockHashes, num_tokens: int, max_cached: int) -> int:
        """Pins the longest cached prefix of the slot's `num_tokens` tokens and returns its length.

        The length is whole blocks, at most `max_cached`, and counts as committed. This never fails;
        if the first `reserve` is then refused, `free` the slot and open it again later.
        """
        return self._native.open(slot, hashes, num_tokens, max_cached)

    def tokens_in_flight(self, slot: int) -> int:
        """How much longer a just-opened slot's hit would be once running prompts are computed.

        To compute a shared prefix once, `free` the slot and open it again after the step. With
        recurrent state, this call makes the other sequence leave a checkpoint there.
        """
        return self._native.tokens_in_flight(slot)

    def reserve(self, slot: int, num_tokens: int) -> bool:
        """Gives the slot blocks for all positions below `num_tokens`, lookahead included.

        `num_tokens` is at most `max_model_len + 1`. Asking for less than is held does nothing.
        """
        while not self._native.reserve(slot, num_tokens):
            if not self._make_room():
                return False
        return True

    def reserve_many(self, slots: Int32Array, num_tokens: Int32Array) -> int:
        """Reserves for each slot in turn up to the first refusal. Returns how many succeeded."""
        done = self._native.reserve_many(slots, num_tokens)
        while done < len(slots) and self._make_room():
            done += self._native.reserve_many(slots[done:], num_tokens[done:])
        return done

    def has_room_for_prompts(self) -> bool:
        """Whether all the open slots could reserve for the tokens that they were opened with."""
        while not self._native.has_room_for_prompts():
            if not self._make_room():
                return False
        return True

    def map_ahead(self, queued_tokens: int) -> None:
        """Has pages made ready for those tokens and for so many more, until the next call."""
        self._native.map_ahead(queued_tokens)

    def plan_states(
        self, slots: Int32Array, starts: Int32Array, ends: Int32Array, num_rows: Int32Array
    ) -> StateRows:
        """Moves each slot's state on to `ends`. Call it once for a step, after all its `reserve`s.

        A chunk's rows past `ends` are drafts, and `commit` may then accept any of them.
        """
        return StateRows(*self._native.plan_states(slots, starts, ends, num_rows))

    def plan_guesses(self, slots: Int32Array, starts: Int32Array) -> StateRows:
        """For one guessed token a slot, after the committed ones or after the last guess.

        The slots' own states are only read. Without `guesses`, there are no targets.
        """
        return StateRows(*self._native.plan_guesses(slots, starts))

    def commit(self, slots: Int32Array, num_tokens: Int32Array) -> None:
        """Declares that each slot's first `num_tokens` positions have final tokens and written KV.

        Their full blocks become hits for others, and blocks behind a window are given up.
        """
        self._native.commit(slots, num_tokens)

    def rollback(self, slots: Int32Array) -> None:
        """Gives up the blocks that were reserved past each slot's committed positions."""
        self._native.rollback(slots)

    def fork(self, parent: int, child: int, num_tokens: int) -> BlockHashes | None:
        """Opens `child` on the parent's first `num_tokens` positions, or returns None for no room.

        Full blocks are shared and a partial one is copied. The positions must be committed, or be
        in a step that is already submitted. The caller copies the row of `tables.tokens`.
        """
        while (hashes := self._native.fork(parent, child, num_tokens)) is None:
            if not self._make_room():
                return None
        tail, tail_tokens = divmod(num_tokens, self.block_size)
        if tail_tokens:
            for group, table in enumerate(self.tables.blocks):
                entry = slice(tail, tail + 1)
                self._store.copy(group, table[parent, entry], table[child, entry])
        return hashes

    def free(self, slot: int) -> None:
        """Closes the slot, if it is open. Its committed full blocks stay cached."""
        self._native.free(slot)
        if self.disk is not None:
            self.disk.reads.pop(slot, None)

    def swap_out(self, slot: int) -> SwapTicket | None:
        """Saves the committed positions and closes the slot. With no room in swap it stays open."""
        if self.disk is not None and slot in self.disk.reads:
            return None  # it has computed nothing
        ticket = SwapTicket(*self._native.describe(slot), places=[])
        num_tokens = ticket.num_tokens
        end = -(-num_tokens // self.block_size)
        held = [
            table[slot, self._native.first_needed(group, num_tokens) : end]
            for group, table in enumerate(self.tables.blocks)
        ]
        if self.has_state:
            held.append(self._state_of(slot, num_tokens))
        for group, blocks in enumerate(held):
            places = self._store.swap_out(group, blocks)
            if places is None:
                self.drop(ticket)
                return None
            ticket.places.append(places)
        self._native.free(slot)
        return ticket

    def swap_in(self, slot: int, ticket: SwapTicket) -> int | None:
        """Opens a slot, whose tokens are in place, from a ticket. Returns the committed length.

        None means no room, and the ticket stays good. Blocks that are still cached are not read.
        If swap cannot be read the length is that of the cached prefix, and the rest is recomputed.
        """
        if not ticket.places:
            raise ValueError("the swap ticket is used up")
        num_tokens = ticket.num_tokens
        saved = (ticket.hashes, num_tokens, ticket.generation, ticket.state_base)
        while (missing := self._native.restore(slot, *saved)) is None:
            if not self._make_room():
                return None
        try:
            for group, entries in enumerate(missing):
                indices = np.array(entries, np.int32)
                first = self._native.first_needed(group, num_tokens)
                places = ticket.places[group][indices - first]
                self._store.swap_in(group, places, self.tables.blocks[group][slot, indices])
            if self.has_state:
                state = self._state_of(slot, num_tokens)
                self._store.swap_in(len(missing), ticket.places[-1], state)
        except OSError as error:
            logger.warning("cannot read swap (%s); recomputing the sequence", error)
            self._native.free(slot)
            return self.open(slot, ticket.hashes, num_tokens, num_tokens)
        finally:
            self.drop(ticket)
        self._native.confirm_restored(slot, ticket.generation)
        return num_tokens

    def drop(self, ticket: SwapTicket) -> None:
        """Gives up a ticket's swap space. Safe to repeat."""
        for group, places in enumerate(ticket.places):
            self._store.drop(group, places)
        ticket.places.clear()

    def reset_prefix_cache(self) -> None:
        """`drop_cached`, and the disk tier finds nothing any more. `flush` awaits the deletion."""
        self._native.drop_cached()
        if self.disk is not None:
            self.disk.store.clear()

    def drop_cached(self) -> None:
        """Forgets the prefixes in memory. Open and swapped sequences go on, but add no more."""
        self._native.drop_cached()

    @property
    def outlives_process(self) -> bool:
        """Whether it keeps prefixes in a folder."""
        return self.disk is not None and self.disk.store.folder is not None

    def flush(self, seconds: float) -> bool:
        """Waits at most that long for the disk tier's writes and deletions. Returns if they end."""
        return self.disk is None or self.disk.store.flush(seconds)

    def disk_stats(self) -> DiskStats | None:
        return None if self.disk is None else self.disk.stats()

    def release_rows(self, slots: Iterable[int]) -> None:
        """Gives back the memory of these closed slots' rows in the tables. Tokens are lost."""
        runs: list[list[int]] = []  # [first, end) of adjacent slots
        for slot in sorted(slots):
            if self._native.is_open(slot):
                raise ValueError(f"slot {slot} is open")
            if runs and runs[-1][1] >= slot:
                runs[-1][1] = slot + 1
            else:
                runs.append([slot, slot + 1])
        for memory in self._table_memory:
            row_bytes = len(memory) // len(self.tables.tokens)
            for first, end in runs:
                start = -(-first * row_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
                stop = end * row_bytes // mmap.PAGESIZE * mmap.PAGESIZE
                if start < stop:
                    memory.madvise(mmap.MADV_DONTNEED, start, stop - start)

    def sleep(self) -> None:
        """Gives every page back, with the prefixes in them. Close all slots first."""
        self.drop_cached()
        for pool in self.pools:
            pool.sleep()

    def wake(self) -> bool:
        """Undoes `sleep`. False, and still asleep, if static pools do not fit in the ledger."""
        if all(pool.wake() for pool in self.pools):
            return True
        self.sleep()
        return False

    def set_share(self, num_bytes: int | None) -> None:
        """Caps `live_bytes`, to leave room for another model. Pages already live stay so."""
        self._native.set_share(num_bytes)

    @property
    def live_blocks(self) -> int:
        """Blocks that sequences hold, over all groups. A shared block counts once."""
        return sum(pool.live_blocks for pool in self.pools)

    @property
    def cached_blocks(self) -> int:
        return sum(pool.cached_blocks for pool in self.pools)

    @property
    def live_bytes(self) -> int:
        """Bytes of the pages that hold a live block."""
        return sum(pool.pages.live * pool.layout.page_bytes for pool in self.pools)

    @property
    def usage(self) -> float:
        """Live blocks as a share of what could be live now, in the fullest group: 0 to 1."""
        return self._native.usage

    def state_stats(self) -> StateStats | None:
        if (pool := self._state_pool) is None:
            return None
        return StateStats(pool.layout.block_bytes, pool.live_blocks, *self._native.state_counts())

    def check(self) -> None:
        """Recounts everything, and raises RuntimeError at the first thing that does not add up."""
        self._native.check()

    def _make_room(self) -> bool:
        return self._ledger.ask_for_room(self._native.missing_bytes)

    def _state_of(self, slot: int, num_tokens: int) -> Int32Array:
        return np.array([self._native.state_block(slot)] if num_tokens else [], np.int32)

    def _new_table(self, rows: int, columns: int) -> Int32Array:
        # NumPy would ask for huge pages, and make a long context's unused columns resident.
        memory = mmap.mmap(-1, rows * columns * 4, flags=mmap.MAP_PRIVATE)
        self._table_memory.append(memory)
        return np.frombuffer(memory, np.int32).reshape(rows, columns)


def _checkpoint_interval(specs: Sequence[CacheSpec], block_size: int) -> int:
    """So that the checkpoints along a prompt take about as much memory as its KV."""
    state_bytes = sum(spec.block_bytes for spec in specs if isinstance(spec, RecurrentStateSpec))
    token_bytes = sum(
        spec.num_layers * spec.token_bytes for spec in specs if isinstance(spec, FullAttentionSpec)
    )
    tokens = state_bytes // token_bytes if token_bytes else _MOST_INTERVAL
    return round_up(min(max(tokens, _LEAST_INTERVAL), _MOST_INTERVAL), block_size)


def _encode(text: str) -> bytes:
    # JSON can carry half a surrogate pair.
    return text.encode(errors="surrogatepass")
