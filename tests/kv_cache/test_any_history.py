"""Random histories of two models on one ledger, over real pages and a real swap file.

The model of the cache is what the KV must be: each position holds a checksum of the salt and all
tokens up to it. A leak, a double free, a wrong hit, a shared block that is written, or a page that
goes back too early all end in a wrong count or a wrong checksum.
"""

import zlib
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from ebbtide.backends.cpu.block_store import CpuBlockStore
from ebbtide.memory.pages import HUGE_PAGE_BYTES, Ledger, PageLayout
from tests.kv_cache.driving import BLOCK, ints, manager_on

LAYOUT = PageLayout(block_bytes=8 * BLOCK, blocks_per_page=3, page_bytes=HUGE_PAGE_BYTES)
SLOTS = 6
TTL = 1000
GARBAGE = -1

picks = st.integers(0, 59)
token_runs = st.lists(st.sampled_from([[0] * 4, [0] * 4, [1] * 4, [0], [1, 0]]), max_size=7).map(
    lambda runs: [token for run in runs for token in run]
)


@dataclass
class Sequence:
    model: int
    salt: str | None
    tokens: list[int]
    hashes: object = None
    slot: int | None = None
    committed: int = 0
    reserved: int = 0
    ticket: object = field(default=None, repr=False)

    def kv(self, position):
        return 1 + zlib.crc32(bytes(self.tokens[: position + 1]) + repr(self.salt).encode())


class CacheHistory(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(4, 20),
        windows=st.sampled_from([(1,), (6,), (None, 5), (4, None, 9)]),
        max_blocks=st.sampled_from([11, 60]),
    )
    def start(self, pages, windows, max_blocks):
        self.ledger = Ledger(pages * LAYOUT.page_bytes, background=False)
        self.stores = []
        self.managers = [
            manager_on(
                self.ledger,
                group_windows,
                layout=LAYOUT,
                store=self.new_store,
                max_blocks=max_blocks,
                ttl=TTL,
            )
            for group_windows in [(None,), windows]
        ]
        self.memory = [
            [pool.region.memory.view(np.int64) for pool in manager.pools]
            for manager in self.managers
        ]
        self.sequences = []

    def new_store(self, pools):
        regions = [pool.region for pool in pools]
        sizes = [LAYOUT.block_bytes] * len(pools)
        self.stores.append(CpuBlockStore(regions, sizes, self.ledger, swap_bytes=20 * sizes[0]))
        return self.stores[-1]

    def running(self, model=None):
        return [s for s in self.sequences if s.slot is not None and model in (None, s.model)]

    def waiting(self):
        return [s for s in self.sequences if s.slot is None]

    def seat(self, sequence):
        free = set(range(SLOTS)) - {other.slot for other in self.running(sequence.model)}
        if not free:
            return None
        slot = min(free)
        self.managers[sequence.model].tables.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        return slot

    def held(self, sequence, group):
        """The entries of its table that a step would read or write."""
        window = self.managers[sequence.model].specs[group].sliding_window
        first = max(sequence.committed - window + 1, 0) if window else 0
        return range(first // BLOCK, -(-sequence.reserved // BLOCK))

    def address(self, sequence, group, position):
        table = self.managers[sequence.model].tables.blocks[group]
        page, block = divmod(int(table[sequence.slot, position // BLOCK]), LAYOUT.blocks_per_page)
        return page * LAYOUT.page_bytes // 8 + block * BLOCK + position % BLOCK

    def fits(self, sequence, num_tokens):
        """Whether there is room by the counts alone, whatever is cached by either model."""
        blocks = max(-(-num_tokens // BLOCK) - -(-sequence.reserved // BLOCK), 0)
        missing = 0
        for pool in self.managers[sequence.model].pools:
            if pool.live_blocks + blocks > pool.max_blocks:
                return False
            live_bytes = pool.pages.live * LAYOUT.page_bytes
            missing += max(LAYOUT.bytes_for(pool.live_blocks + blocks) - live_bytes, 0)
        return missing == 0 or missing <= self.ledger.available

    @rule(model=st.integers(0, 1), salt=st.sampled_from([None, None, "a"]), tokens=token_runs)
    def add(self, model, salt, tokens):
        hashes = self.managers[model].new_hashes(salt)
        self.sequences.append(Sequence(model, salt, [*tokens, 0], hashes))
        self.admit(len(self.waiting()) - 1)
        if self.sequences[-1].slot is not None:
            self.step(len(self.running()) - 1, count=len(tokens), lookahead=0, rolls_back=False)

    @precondition(lambda self: self.waiting())
    @rule(pick=picks)
    def admit(self, pick):
        sequence = self.waiting()[pick % len(self.waiting())]
        manager, slot = self.managers[sequence.model], self.seat(sequence)
        if slot is None:
            return
        if sequence.ticket is None:
            known = len(sequence.tokens)
            length = manager.open(slot, sequence.hashes, known, known - 1)
            assert length < known
        elif (length := manager.swap_in(slot, sequence.ticket)) is None:
            return
        else:
            assert length == sequence.committed
        sequence.slot, sequence.ticket = slot, None
        sequence.committed = sequence.reserved = length

    @precondition(lambda self: self.running())
    @rule(
        pick=picks, count=st.integers(1, 9), lookahead=st.integers(0, 6), rolls_back=st.booleans()
    )
    def step(self, pick, count, lookahead, rolls_back):
        sequence = self.running()[pick % len(self.running())]
        manager, slot = self.managers[sequence.model], sequence.slot
        end = sequence.committed + count
        fits = self.fits(sequence, end + lookahead)
        assert manager.reserve(slot, end + lookahead) == fits
        if not fits:
            return
        sequence.reserved = max(sequence.reserved, end + lookahead)
        sequence.tokens += [pick % 2] * (end + 1 - len(sequence.tokens))
        manager.tables.tokens[slot, : len(sequence.tokens)] = sequence.tokens
        for group, memory in enumerate(self.memory[sequence.model]):
            for position in range(sequence.committed, end + lookahead):
                value = sequence.kv(position) if position < end else GARBAGE
                memory[self.address(sequence, group, position)] = value
        manager.commit(ints(slot), ints(end))
        sequence.committed = end
        if rolls_back:
            manager.rollback(ints(slot))
            sequence.reserved = end

    @precondition(lambda self: self.running())
    @rule(pick=picks, token=st.integers(0, 2))
    def fork(self, pick, token):
        parent = self.running()[pick % len(self.running())]
        length = parent.committed
        child = replace(parent, tokens=[*parent.tokens[:length], token], reserved=length)
        child.slot = self.seat(child)
        if child.slot is not None:
            child.hashes = self.managers[parent.model].fork(parent.slot, child.slot, length)
            if child.hashes is not None:
                self.sequences.append(child)

    @precondition(lambda self: self.running())
    @rule(pick=picks, swaps=st.booleans())
    def preempt(self, pick, swaps):
        sequence = self.running()[pick % len(self.running())]
        manager = self.managers[sequence.model]
        if swaps:
            sequence.ticket = manager.swap_out(sequence.slot)
        manager.free(sequence.slot)
        sequence.slot = None

    @precondition(lambda self: self.sequences)
    @rule(pick=picks)
    def abort(self, pick):
        sequence = self.sequences.pop(pick % len(self.sequences))
        if sequence.slot is not None:
            self.managers[sequence.model].free(sequence.slot)
        if sequence.ticket is not None:
            self.managers[sequence.model].drop(sequence.ticket)

    @rule(how=st.sampled_from(["limit", "give back", "idle", "expire", "reset"]), pick=picks)
    def evict(self, how, pick):
        if how == "limit":
            self.ledger.set_limit((2 + pick % 20) * LAYOUT.page_bytes)
        elif how == "give back":
            self.ledger.give_back(pick % 4 * LAYOUT.page_bytes)
        elif how == "reset":
            self.managers[pick % 2].reset_prefix_cache()
        else:
            self.ledger.settle(after=2 * TTL if how == "expire" else 10)

    @invariant()
    def every_sequence_reads_its_own_kv(self):
        for sequence in self.running():
            for group, memory in enumerate(self.memory[sequence.model]):
                for position in range(self.held(sequence, group).start * BLOCK, sequence.committed):
                    assert memory[self.address(sequence, group, position)] == sequence.kv(position)

    @invariant()
    def only_full_blocks_are_shared_and_none_leaks(self):
        for model, manager in enumerate(self.managers):
            manager.check()
            for group, table in enumerate(manager.tables.blocks):
                entries = [(s, entry) for s in self.running(model) for entry in self.held(s, group)]
                holders = Counter(table[s.slot, entry] for s, entry in entries)
                assert manager.pools[group].live_blocks == len(holders)
                for sequence, entry in entries:
                    if entry >= sequence.committed // BLOCK:
                        assert holders[table[sequence.slot, entry]] == 1

    @invariant()
    def only_live_pages_can_pass_the_limit(self):
        pages = [pool.pages for manager in self.managers for pool in manager.pools]
        live = sum(counts.live for counts in pages)
        idle = sum(counts.spare + counts.cached for counts in pages)
        assert self.ledger.used == (live + idle) * LAYOUT.page_bytes + self.charged()
        assert self.ledger.used <= self.ledger.limit or idle == 0

    def charged(self):
        return sum(self.ledger.charges.values())

    def teardown(self):
        if not hasattr(self, "sequences"):
            return
        while self.sequences:
            self.abort(0)
        self.ledger.settle(after=2 * TTL)
        assert self.ledger.used == 0
        assert [store.swap_used for store in self.stores] == [0, 0]


TestCacheHistory = CacheHistory.TestCase
TestCacheHistory.settings = settings(
    max_examples=80,
    stateful_step_count=60,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
