import sys

import numpy as np
import psutil
import pytest

from ebbtide.kv_cache.manager import BlockManager
from ebbtide.kv_cache.null_store import NullStore
from ebbtide.memory.pages import Ledger
from tests.kv_cache.driving import (
    BLOCK,
    UNIT_LAYOUT,
    compute,
    hit_of,
    ints,
    manager_on,
    open_slot,
    prompt,
    serve,
    small_manager,
    specs_of,
)


class RecordingStore(NullStore):
    def __init__(self, swap_blocks=100):
        super().__init__(swap_blocks)
        self.copied = 0
        self.read = 0
        self.unreadable = False

    def copy(self, group, sources, targets):
        self.copied += len(sources)

    def swap_in(self, group, places, blocks):
        if self.unreadable:
            raise OSError("bad sector")
        self.read += len(blocks)


def test_a_pool_has_exactly_its_blocks():
    manager = small_manager(12)
    open_slot(manager, 0, [])
    assert not manager.reserve(0, 12 * BLOCK + 1)
    assert manager.usage == 0
    assert manager.reserve(0, 3 * BLOCK)
    assert manager.usage == 0.25
    assert manager.reserve(0, 12 * BLOCK)
    assert manager.usage == 1


def test_a_batch_is_served_in_order_up_to_the_first_refusal():
    manager = small_manager(5)
    for slot in range(3):
        open_slot(manager, slot, [])
    assert manager.reserve_many(ints(2, 0, 1), ints(3 * BLOCK, 3 * BLOCK, 1)) == 1
    assert manager.live_blocks == 3


def test_eight_choices_hold_one_copy_of_the_prompt():
    store = RecordingStore()
    manager = small_manager(40, store=store)
    compute(manager, 0, prompt(1, 20, extra=1))
    for child in range(1, 8):
        assert manager.fork(0, child, 20 * BLOCK + 1) is not None
    assert (manager.live_blocks, store.copied) == (20 + 8, 7)


def test_a_fork_at_the_end_of_a_block_needs_no_room():
    manager = small_manager(3)
    compute(manager, 0, prompt(1, 3))
    assert manager.fork(0, 1, 3 * BLOCK - 1) is None
    assert manager.fork(0, 1, 3 * BLOCK) is not None


def test_a_fork_of_an_uncollected_step_is_published_only_when_it_commits():
    manager = small_manager(8)
    open_slot(manager, 0, prompt(1, 2, extra=1))
    manager.reserve(0, 2 * BLOCK + 1)
    manager.tables.tokens[1] = manager.tables.tokens[0]
    manager.fork(0, 1, 2 * BLOCK + 1)
    assert hit_of(manager, prompt(1, 2)) == 0
    manager.commit(ints(1, 0), ints(2 * BLOCK + 1, 2 * BLOCK + 1))
    assert hit_of(manager, prompt(1, 2)) == 2 * BLOCK
    manager.check()


def test_lookahead_is_rolled_back_and_never_cached():
    manager = small_manager(8)
    open_slot(manager, 0, prompt(1, 4))
    manager.reserve(0, 4 * BLOCK)
    manager.commit(ints(0), ints(BLOCK + 1))
    manager.rollback(ints(0))
    assert (manager.live_blocks, manager.cached_blocks) == (2, 0)


@pytest.mark.parametrize("window", [None, 1, 2, 4, 5, 13])
@pytest.mark.parametrize("chunk", [1, 3, 4, 10])
def test_a_sequence_finishes_alone_in_its_peak_blocks(window, chunk):
    (spec,) = specs_of([window])
    manager = small_manager(spec.peak_blocks(200, BLOCK, chunk), windows=[window])
    open_slot(manager, 0, prompt(1, 50))
    for start in range(0, 200, chunk):
        assert manager.reserve(0, min(start + chunk, 200))
        manager.commit(ints(0), ints(min(start + chunk, 200)))
    assert manager.live_blocks <= (50 if window is None else window // BLOCK + 1)


@pytest.mark.parametrize("seed", range(20))
def test_a_lone_sequence_with_mixed_layers_finishes_however_the_cache_lies(seed):
    random = np.random.default_rng(seed)
    windows, length, chunk = (None, 9), 30 * BLOCK, 5
    peaks = [spec.peak_blocks(length, BLOCK, chunk) for spec in specs_of(windows)]
    manager = manager_on(Ledger(sum(map(UNIT_LAYOUT.bytes_for, peaks)), background=False), windows)
    # Requests that grow side by side leave each one's blocks spread over all the pages.
    for slot in range(4):
        open_slot(manager, slot, prompt(slot, 30), max_cached=0)
    lengths = [0] * 4
    for slot in random.integers(0, 4, 30).tolist():
        if manager.reserve(slot, lengths[slot] + BLOCK):
            lengths[slot] += BLOCK
            manager.commit(ints(slot), ints(lengths[slot]))
    for slot in range(4):
        manager.free(slot)

    def run(hashes):
        done = manager.open(0, hashes, length, length - 1)
        while done < length and manager.reserve(0, min(done + chunk, length)):
            done = min(done + chunk, length)
            manager.commit(ints(0), ints(done))
        manager.free(0)
        return done == length

    hashes = manager.new_hashes()
    assert run(hashes) or run(hashes)


def test_swap_reads_back_only_the_blocks_that_were_evicted_meanwhile():
    store = RecordingStore()
    manager = small_manager(8, store=store)
    compute(manager, 1, prompt(1, 5, extra=2))
    ticket = manager.swap_out(1)
    assert manager.live_blocks == 0
    serve(manager, prompt(2, 5))
    assert manager.swap_in(1, ticket) == 5 * BLOCK + 2
    assert (store.read, store.free_swap_blocks) == (3, 100)
    assert hit_of(manager, prompt(1, 5)) == 5 * BLOCK
    with pytest.raises(ValueError, match="used up"):
        manager.swap_in(2, ticket)


def test_a_ticket_outlives_a_refusal():
    manager = small_manager(8, swap_blocks=8)
    compute(manager, 1, prompt(1, 5))
    ticket = manager.swap_out(1)
    compute(manager, 0, prompt(2, 5))
    assert manager.swap_in(1, ticket) is None
    assert manager.live_blocks == 5
    manager.free(0)
    assert manager.swap_in(1, ticket) == 5 * BLOCK


def test_swap_that_fills_up_halfway_keeps_nothing():
    store = RecordingStore(swap_blocks=5)
    manager = small_manager(8, windows=[None, None], store=store)
    compute(manager, 0, prompt(1, 3))
    assert manager.swap_out(0) is None
    assert (manager.live_blocks, store.free_swap_blocks) == (6, 5)


def test_unreadable_swap_falls_back_to_the_cached_prefix():
    store = RecordingStore()
    manager = small_manager(8, store=store)
    compute(manager, 1, prompt(1, 5))
    ticket = manager.swap_out(1)
    serve(manager, prompt(2, 5))
    store.unreadable = True
    assert manager.swap_in(1, ticket) == 3 * BLOCK
    assert hit_of(manager, prompt(1, 5)) == 3 * BLOCK
    assert store.free_swap_blocks == 100


@pytest.mark.parametrize(
    "misuse",
    [
        lambda manager: manager.reserve(1, 1),
        lambda manager: manager.reserve(8, 1),
        lambda manager: manager.reserve(-1, 1),
        lambda manager: manager.reserve(0, 258),
        lambda manager: manager.reserve_many(ints(0), ints(1, 2)),
        lambda manager: manager.commit(ints(0), ints(3 * BLOCK + 1)),
        lambda manager: manager.commit(ints(0), ints(1)),
        lambda manager: manager.open(0, manager.new_hashes(), 1, 0),
        lambda manager: manager.fork(0, 0, BLOCK),
        lambda manager: manager.fork(0, 1, 4 * BLOCK),
        lambda manager: manager.fork(0, 1, 1),
        lambda manager: manager.release_rows([0]),
    ],
)
def test_misuse_raises_and_harms_nothing(misuse):
    manager = small_manager(8, windows=[5])
    compute(manager, 0, prompt(1, 3))
    with pytest.raises(ValueError, match=r"slot|length|position|fork"):
        misuse(manager)
    manager.check()


def test_the_check_finds_a_table_that_was_written_over():
    manager = small_manager(8)
    compute(manager, 0, prompt(1, 2))
    row = manager.tables.blocks[0][0]
    saved, row[1] = row[1], row[0]
    with pytest.raises(RuntimeError, match="references"):
        manager.check()
    row[1] = saved


def test_steps_leave_no_python_objects_behind():
    manager = BlockManager.simulated(4096, block_size=16, max_slots=64, max_model_len=1024)
    slots, lengths = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    for slot in range(64):
        open_slot(manager, slot, [slot])
    before = sys.getallocatedblocks()
    for _ in range(1000):
        lengths += 1
        manager.reserve_many(slots, lengths)
        manager.commit(slots, lengths)
    assert manager.live_blocks == 64 * 63
    assert sys.getallocatedblocks() - before < 500  # other threads make a few, a leak 1,000


def test_rows_of_closed_slots_go_back_and_their_neighbours_stay():
    manager = BlockManager.simulated(8, block_size=16, max_slots=64, max_model_len=131_072)
    manager.tables.tokens[:] = 7
    before = psutil.Process().memory_info().rss
    manager.release_rows([slot for slot in range(64) if slot != 9])
    assert before - psutil.Process().memory_info().rss > 28 << 20
    assert (manager.tables.tokens[9] == 7).all()
