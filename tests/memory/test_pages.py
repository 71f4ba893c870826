import gc
import subprocess
import sys
import time

import psutil
import pytest

from ebbtide.memory.pages import HUGE_PAGE_BYTES, Ledger, PageLayout, PagePool
from ebbtide.types.errors import SettingsError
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
)

pytestmark = pytest.mark.usefixtures("frozen_heap")

MIB = 1 << 20
PAGE = UNIT_LAYOUT.page_bytes
REAL_LAYOUT = PageLayout.for_blocks(MIB // 4)


def quiet_ledger(pages):
    return Ledger(pages * PAGE, background=False)


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


def write_blocks(manager, slot, num_blocks):
    blocks = manager.pools[0].region.memory.reshape(-1, REAL_LAYOUT.block_bytes)
    for block in manager.tables.blocks[0][slot, :num_blocks]:
        blocks[block] = 1


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def interleave(manager, num_requests, num_blocks):
    for slot in range(num_requests):
        open_slot(manager, slot, prompt(slot, num_blocks))
    for length in range(BLOCK, num_blocks * BLOCK + 1, BLOCK):
        for slot in range(num_requests):
            assert manager.reserve(slot, length)
            manager.commit(ints(slot), ints(length))


# Blocks of 16, 32 and 128 tokens of SmolLM2 135M, 360M and 1.7B, Llama 3.1 8B and 70B.
@pytest.mark.parametrize("token_bytes", [23_040, 40_960, 196_608, 131_072, 327_680])
@pytest.mark.parametrize("block_size", [16, 32, 128])
def test_pages_are_whole_huge_pages_with_little_padding(token_bytes, block_size):
    layout = PageLayout.for_blocks(token_bytes * block_size)
    assert layout.page_bytes % HUGE_PAGE_BYTES == 0
    padding = 1 - layout.blocks_per_page * layout.block_bytes / layout.page_bytes
    assert 0 <= padding <= (0.02 if block_size < 128 else 0.07)
    assert layout.page_bytes <= layout.block_bytes + 16 * MIB


def test_a_large_budget_costs_nothing_until_it_is_used():
    before = resident()
    ledger = Ledger(20 << 30, background=False)
    layout = PageLayout.for_blocks(4096)
    manager = manager_on(ledger, layout=layout, max_blocks=layout.blocks_in(ledger.limit))
    assert len(manager.pools[0].region.memory) == 20 << 30
    assert ledger.used == 0
    assert resident() - before < 4 * MIB


def test_the_fullest_page_is_filled_first():
    manager = manager_on(quiet_ledger(8))
    for slot in range(12):
        open_slot(manager, slot, [])
        manager.reserve(slot, 1)
    table = manager.tables.blocks[0]
    fullest = table[5, 0] // PAGE
    for slot in (0, 1, 2, 5, 8, 9, 10, 11):
        manager.free(slot)
    open_slot(manager, 0, [])
    manager.reserve(0, 1)
    assert table[0, 0] // PAGE == fullest


def test_an_empty_page_goes_back_only_after_the_delay():
    ledger = Ledger(8 * PAGE, release_delay=100, background=False)
    manager = manager_on(ledger, reserve_bytes=PAGE)
    open_slot(manager, 0, [])
    manager.reserve(0, 16 * BLOCK)
    manager.free(0)
    ledger.settle(after=50)
    assert manager.pools[0].pages.spare == 4
    ledger.settle(after=101)
    assert manager.pools[0].pages.spare == 1


def test_the_reserve_is_refilled_but_not_against_a_host_that_is_short():
    ledger = quiet_ledger(16)
    manager = manager_on(ledger, reserve_bytes=2 * PAGE)
    compute(manager, 0, prompt(1, 12))
    ledger.settle()
    assert manager.pools[0].pages == (11, 2, 3, 0, 0)
    assert ledger.give_back(100 * PAGE) == 2 * PAGE
    ledger.settle()
    assert manager.pools[0].pages.spare == 0


def test_pressure_takes_spare_pages_then_the_stalest_cache_then_asks_for_more():
    ledger = quiet_ledger(4)
    stale, fresh, busy = (manager_on(ledger, max_blocks=100) for _ in range(3))
    assert ledger.charge("idle weights", PAGE)
    asked = []

    def unload(missing):
        asked.append(missing)
        ledger.refund("idle weights")
        return True

    ledger.on_pressure = unload
    serve(stale, prompt(1, 4))
    open_slot(fresh, 0, prompt(1, 4))
    fresh.reserve(0, 8 * BLOCK)
    fresh.commit(ints(0), ints(4 * BLOCK))
    fresh.free(0)
    open_slot(busy, 0, [])

    history = []
    for pages in range(1, 6):
        granted = busy.reserve(0, pages * 4 * BLOCK)
        history.append((granted, stale.cached_blocks, fresh.cached_blocks, len(asked)))
        assert ledger.used <= ledger.limit
    assert history == [
        (True, 4, 4, 0),
        (True, 0, 4, 0),
        (True, 0, 0, 0),
        (True, 0, 0, 1),
        (False, 0, 0, 2),
    ]
    assert asked == [PAGE, PAGE]


def test_a_model_reuses_its_own_stale_blocks_before_it_takes_a_fresher_cache():
    ledger = quiet_ledger(2)
    first, second = manager_on(ledger), manager_on(ledger)
    serve(first, prompt(1, 4))
    serve(second, prompt(1, 4))
    serve(first, prompt(2, 4))
    assert second.cached_blocks == 4
    serve(first, prompt(3, 4))
    assert (first.cached_blocks, second.cached_blocks) == (8, 0)


def test_a_request_waits_for_pages_that_another_model_holds():
    ledger = quiet_ledger(3)
    first, second = manager_on(ledger), manager_on(ledger)
    open_slot(second, 0, prompt(2, 8))
    compute(first, 0, prompt(1, 8))
    assert not second.reserve(0, 8 * BLOCK)
    first.free(0)
    assert second.reserve(0, 8 * BLOCK)


def test_a_charge_evicts_what_it_must_and_a_refused_one_nothing():
    ledger = quiet_ledger(4)
    manager = manager_on(ledger)
    serve(manager, prompt(1, 12))
    compute(manager, 1, prompt(2, 4))
    assert not ledger.charge("prompts", 3 * PAGE + 1)
    assert (manager.cached_blocks, ledger.charges) == (12, {})
    assert ledger.charge("prompts", 1)
    assert hit_of(manager, prompt(1, 12)) == 8 * BLOCK
    with pytest.raises(ValueError, match="refund"):
        ledger.refund("prompts", 2)


def test_under_a_lowered_limit_pages_go_back_as_soon_as_they_are_left():
    ledger = quiet_ledger(4)
    manager = manager_on(ledger)
    compute(manager, 0, prompt(1, 8))
    compute(manager, 1, prompt(2, 7))
    ledger.set_limit(3 * PAGE)
    assert ledger.available == -PAGE
    assert manager.reserve(1, 8 * BLOCK)
    assert not manager.reserve(1, 9 * BLOCK)
    manager.free(0)
    assert ledger.used == 3 * PAGE
    assert manager.reserve(1, 12 * BLOCK)


def test_reuse_by_age_does_not_spread_a_model_past_its_share():
    manager = manager_on(quiet_ledger(8))
    interleave(manager, num_requests=4, num_blocks=8)
    for slot in range(4):
        manager.free(slot)
    manager.set_share(2 * PAGE)
    compute(manager, 0, prompt(9, 8))
    assert manager.live_bytes == 2 * PAGE
    assert not manager.reserve(0, 9 * BLOCK)
    manager.set_share(None)
    assert manager.reserve(0, 9 * BLOCK)


def test_cached_blocks_expire_and_live_ones_do_not():
    ledger = quiet_ledger(8)
    manager = manager_on(ledger, ttl=100)
    serve(manager, prompt(1, 4))
    compute(manager, 1, prompt(2, 4))
    ledger.settle(after=50)
    assert manager.cached_blocks == 4
    ledger.settle(after=101)
    assert (hit_of(manager, prompt(1, 4)), hit_of(manager, prompt(2, 4))) == (0, 4 * BLOCK)
    assert ledger.used == PAGE


def test_a_static_pool_keeps_its_pages_until_it_sleeps():
    ledger = quiet_ledger(4)
    manager = manager_on(ledger, max_blocks=12, elastic=False)
    serve(manager, prompt(1, 12))
    ledger.settle(after=1e6)
    assert ledger.give_back(PAGE) == 0
    assert not ledger.charge("weights", 2 * PAGE)
    manager.sleep()
    assert ledger.used == 0
    assert ledger.charge("weights", 2 * PAGE)
    assert not manager.wake()
    ledger.refund("weights")
    assert manager.wake()
    assert ledger.used == 3 * PAGE
    assert serve(manager, prompt(1, 12)) == 0


def test_a_static_pool_is_resident_from_the_start_or_refused():
    ledger = Ledger(40 * MIB, background=False)
    before = resident()
    pool = PagePool(ledger, REAL_LAYOUT, max_blocks=128, elastic=False)
    assert resident() - before > 30 * MIB
    assert pool.pages.unbacked == 0
    with pytest.raises(SettingsError, match=r"33,554,432 bytes .* 8,388,608"):
        PagePool(ledger, REAL_LAYOUT, max_blocks=128, elastic=False)


def test_closing_a_ledger_ends_its_thread():
    gc.collect()
    before = psutil.Process().num_threads()
    ledger = Ledger(PAGE)
    assert psutil.Process().num_threads() == before + 1
    ledger.close()
    ledger.close()
    wait_until(lambda: psutil.Process().num_threads() == before)


def test_a_forked_child_can_exit_without_the_thread():
    program = (
        "import os, time; from ebbtide.memory.pages import Ledger; ledger = Ledger(1); "
        "time.sleep(0.2); os.fork() and os.wait()"
    )
    assert (
        subprocess.run([sys.executable, "-W", "ignore", "-c", program], timeout=60).returncode == 0
    )


def test_a_model_that_is_dropped_leaves_the_ledger_empty():
    ledger = quiet_ledger(4)
    manager = manager_on(ledger)
    serve(manager, prompt(1, 4))
    compute(manager, 1, prompt(2, 4))
    del manager
    assert ledger.used == 0


def test_shrinking_an_interleaved_cache_brings_resident_bytes_down_to_the_cap():
    ledger = Ledger(1 << 30, background=False)
    manager = manager_on(ledger, layout=REAL_LAYOUT)
    before = resident()
    interleave(manager, num_requests=40, num_blocks=10)
    for slot in range(40):
        write_blocks(manager, slot, 10)
        manager.free(slot)
    assert resident() - before > 95 * MIB

    ledger.give_back(90 * MIB)
    assert resident() - before < 12 * MIB
    assert manager.cached_blocks == 40


def test_memory_goes_back_after_a_burst_with_no_call_from_python():
    ledger = Ledger(1 << 30, release_delay=0.2)
    manager = manager_on(ledger, layout=REAL_LAYOUT, ttl=0.2, reserve_bytes=4 * MIB)
    wait_until(lambda: ledger.used == 4 * MIB)
    time.sleep(0.3)  # the thread is now asleep until it is roused
    before = resident()
    compute(manager, 0, prompt(1, 256))
    write_blocks(manager, 0, 256)
    assert resident() - before > 55 * MIB
    manager.free(0)
    wait_until(lambda: ledger.used == 4 * MIB)
    assert resident() - before < 4 * MIB


def test_a_prompts_pages_are_faulted_in_ahead_and_keep_what_was_written():
    ledger = quiet_ledger(1 << 30)
    manager = manager_on(ledger, layout=REAL_LAYOUT, reserve_bytes=2 * MIB)
    before = resident()
    compute(manager, 0, prompt(1, 256))
    write_blocks(manager, 0, 16)
    assert resident() - before < 16 * MIB
    ledger.settle()
    assert resident() - before > 60 * MIB
    blocks = manager.pools[0].region.memory.reshape(-1, REAL_LAYOUT.block_bytes)
    assert blocks[manager.tables.blocks[0][0, :16]].all()


def test_the_pages_of_an_aborted_prompt_are_not_faulted_in():
    ledger = quiet_ledger(1 << 30)
    manager = manager_on(ledger, layout=REAL_LAYOUT, reserve_bytes=2 * MIB)
    before = resident()
    open_slot(manager, 0, prompt(1, 256))
    assert manager.reserve(0, 256 * BLOCK)
    manager.free(0)
    ledger.settle()
    assert resident() - before < 16 * MIB
