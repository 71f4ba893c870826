"""KV pages through the driver's virtual memory calls: the allocator, the fence, copies and swap."""

import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebbtide._blocks import CudaContext
from ebbtide.backends.cuda.block_store import CudaBlockStore
from ebbtide.backends.cuda.discovery import find_gpu
from ebbtide.backends.cuda.memory import open_pools, page_layouts
from ebbtide.config.memory import CacheSettings
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.memory.pages import Ledger
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.types.cache import attention_spec
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB, KIB, MIB
from tests.backends.cuda import prefill_mapping
from tests.backends.cuda.stand_in import ON_GPU

BLOCK = 16
LAYERS = 3
BLOCKS_PER_PAGE = 3
PAGE_TOKENS = BLOCK * BLOCKS_PER_PAGE


def ids(*numbers):
    return np.array(numbers, np.int32)


class Cache:
    """One model's blocks. Three fill a granule but for some padding."""

    def __init__(self, gpu, context, ledger, *, static_blocks=None, swap_bytes=GIB):
        self.context = context
        specs = (attention_spec(LAYERS, 1, 1),)
        block_bytes = context.granularity // BLOCKS_PER_PAGE // 16 * 16
        (self.layout,) = layouts = page_layouts(specs, [block_bytes], context.granularity, BLOCK, 0)
        needs = SimpleNamespace(
            specs=specs,
            layouts=layouts,
            max_blocks=static_blocks,
            static_blocks=static_blocks,
            token_budget=BLOCK,
            cache=CacheSettings(),
        )
        pools, backings = open_pools(context, needs, ledger, 64 * self.layout.page_bytes)
        self.pool, self.backing = pools[0], backings[0]
        self.bytes = torch.from_dlpack(self.backing.dlpack(gpu.is_stand_in))
        self.store = CudaBlockStore(backings, [self.layout.block_bytes], swap_bytes)
        self.blocks = BlockManager(
            pools, specs, self.store, block_size=BLOCK, max_slots=4, max_model_len=1024
        )
        self.awake = self.blocks.wake()
        self._prompts = 0

    def open(self, slot, num_tokens):
        """Returns whether the slot got its blocks."""
        self._prompts += 1
        self.blocks.tables.tokens[slot, :num_tokens] = self._prompts
        self.blocks.open(slot, self.blocks.new_hashes(), num_tokens, 0)
        if not self.blocks.reserve(slot, num_tokens):
            self.blocks.free(slot)
            return False
        self.blocks.commit(ids(slot), ids(num_tokens))
        return True

    def views(self, slot, num_tokens):
        for block in self.blocks.tables.blocks[0][slot, : -(-num_tokens // BLOCK)].tolist():
            yield from self.bytes[:, block // BLOCKS_PER_PAGE, block % BLOCKS_PER_PAGE]

    def write(self, slot, num_tokens, mark):
        for index, view in enumerate(self.views(slot, num_tokens)):
            view.fill_((mark + index) % 251)
        self.context.advance_fence()

    def holds(self, slot, num_tokens, mark):
        views = enumerate(self.views(slot, num_tokens))
        return all(bool((view == (mark + index) % 251).all()) for index, view in views)


def setting_up(gpu, pages=8, **ledger_options):
    context = CudaContext(gpu.driver, gpu.ordinal)
    options = {"background": False} | ledger_options
    return gpu, context, Ledger(pages * LAYERS * context.granularity, **options)


@pytest.fixture
def small(stand_in):
    """A stand-in whose pages take little time to fill."""
    stand_in["granularity"] = 4 * KIB
    return find_gpu("cuda")


@pytest.fixture
def any_gpu(request):
    return request.getfixturevalue("gpu" if ON_GPU else "small")


@pytest.mark.parametrize(
    ("layers", "block_bytes", "limit", "blocks", "page_bytes"),
    [
        (32, 64 * KIB, 22 * GIB, 32, 64 * MIB),
        (32, 64 * KIB, 72 * GIB, 128, 256 * MIB),
        (32, 20 * KIB, 72 * GIB, 102, 64 * MIB),
        (2, 3 * MIB, GIB, 2, 12 * MIB),
    ],
)
def test_a_page_is_whole_granules_of_every_layer(layers, block_bytes, limit, blocks, page_bytes):
    (layout,) = page_layouts([attention_spec(layers, 1, 1)], [block_bytes], 2 * MIB, BLOCK, limit)
    assert (layout.blocks_per_page, layout.page_bytes) == (blocks, page_bytes)


def test_the_gpus_memory_follows_the_pages(gpu):
    _, context, ledger = parts = setting_up(gpu, pages=40)
    cache = Cache(*parts)
    page = cache.layout.page_bytes
    cache.bytes[0, 0, 0].fill_(1)  # on a GPU, torch takes memory for its first kernel
    free = context.memory_info()[0]
    assert cache.open(0, 4 * PAGE_TOKENS)
    assert free - context.memory_info()[0] == pytest.approx(4 * page, abs=page / 2)
    assert ledger.used == 4 * page
    assert cache.blocks.tables.blocks[0][0, :12].min() >= BLOCKS_PER_PAGE  # page 0 is for padding
    cache.blocks.free(0)
    cache.blocks.sleep()
    assert context.memory_info()[0] == pytest.approx(free, abs=page / 2)
    assert ledger.used == 0


def test_forks_and_swap_keep_every_layers_bytes(any_gpu):
    cache = Cache(*setting_up(any_gpu))
    length = 7 * BLOCK + 5
    assert cache.open(0, length)
    cache.write(0, length, mark=1)
    cache.blocks.tables.tokens[1:3] = cache.blocks.tables.tokens[0]
    assert cache.blocks.fork(0, 1, length)
    assert cache.holds(1, length, mark=1)

    ticket = cache.blocks.swap_out(1)
    assert cache.store.swap_used == 8 * cache.layout.block_bytes
    cache.blocks.free(0)
    cache.blocks.sleep()
    assert cache.blocks.wake()
    assert cache.open(3, BLOCK)  # so that the blocks come back in other places
    assert cache.blocks.swap_in(2, ticket) == length
    assert cache.holds(2, length, mark=1)
    assert cache.store.swap_used == 0


ACTIONS = st.tuples(
    st.sampled_from(["open", "open", "free", "swap", "sleep", "idle", "squeeze"]),
    st.integers(0, 1),
    st.integers(0, 3),
    st.integers(1, 3 * PAGE_TOKENS),
)


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(st.lists(ACTIONS, min_size=15, max_size=30))
def test_any_history_of_two_models_keeps_the_bytes_the_rules_and_the_limit(
    small, stand_in, actions
):
    _, _, ledger = parts = setting_up(small, pages=6)
    caches = [Cache(*parts), Cache(*parts)]
    stand_in["elsewhere"], before = 0, stand_in["used"]
    held = {}  # by model and slot: the length and the mark
    for mark, (action, model, slot, length) in enumerate(actions):
        cache = caches[model]
        if action in ("open", "free") and held.pop((model, slot), None):
            cache.blocks.free(slot)
        if action == "open" and cache.open(slot, length):
            cache.write(slot, length, mark)
            held[model, slot] = (length, mark)
            for view in cache.views(slot, length):
                stand_in.launch(view.data_ptr(), len(view))
            cache.context.advance_fence()
        elif action == "swap" and (model, slot) in held:
            ticket = cache.blocks.swap_out(slot)
            ledger.give_back(GIB)
            if cache.blocks.swap_in(slot, ticket) is None:
                cache.blocks.drop(ticket)
                del held[model, slot]
        elif action == "sleep":
            for key in [key for key in held if key[0] == model]:
                cache.blocks.free(key[1])
                del held[key]
            cache.blocks.sleep()
            assert cache.blocks.wake()
        elif action == "idle":
            ledger.settle(after=1000)
        elif action == "squeeze":  # another process leaves a few granules, or goes
            room = stand_in["total"] - stand_in["used"] - slot * 2 * stand_in["granularity"]
            stand_in["elsewhere"] = 0 if stand_in["elsewhere"] else room
        cache.blocks.check()
        assert stand_in["used"] - before == ledger.used <= ledger.limit
    assert all(caches[model].holds(slot, *held[model, slot]) for model, slot in held)
    assert stand_in["cuMemGetInfo_v2"] == 0


@pytest.mark.parametrize("is_fenced", [True, False])
def test_a_page_is_unmapped_only_behind_the_fence(small, stand_in, is_fenced):
    _, context, _ = parts = setting_up(small)
    context.set_stream(77)
    cache = Cache(*parts)
    assert cache.open(0, BLOCK)
    stand_in.launch(next(cache.views(0, BLOCK)).data_ptr(), 16, stream=77)
    if is_fenced:
        context.advance_fence()
    cache.blocks.free(0)
    cache.blocks.sleep()
    assert stand_in.take_breaches() == (
        [] if is_fenced else ["cuMemUnmap: unfinished work uses it"]
    )
    if not is_fenced:  # the stand-in kept that piece, so the addresses cannot be freed
        del cache
        assert stand_in.take_breaches() == ["cuMemAddressFree: a part of it is still mapped"]
        context.advance_fence()
        context.wait_for_fence()


@pytest.mark.parametrize("steps_since", [1, 1000])
def test_a_release_waits_for_the_pages_last_step_and_not_the_newest(small, stand_in, steps_since):
    _, context, ledger = parts = setting_up(small)
    cache = Cache(*parts)
    context.advance_fence()
    context.wait_for_fence()

    def step(slot):
        stand_in.launch(next(cache.views(slot, BLOCK)).data_ptr(), 16)
        context.advance_fence()

    assert cache.open(0, PAGE_TOKENS)
    assert cache.open(1, PAGE_TOKENS)
    step(0)
    cache.blocks.free(0)
    for _ in range(steps_since):
        step(1)
    assert ledger.give_back(GIB) == cache.layout.page_bytes
    assert stand_in["unfinished"] >= min(steps_since, 100)


@pytest.mark.parametrize("load", prefill_mapping.LOADS)
def test_a_fast_prefill_maps_nothing_on_the_steps_thread(stand_in, load):
    """The background thread's work is done here, as far as the time of each step pays for it."""
    ledger, unspent_us = Ledger(prefill_mapping.LIMIT, background=False), 0

    def run_background(seconds):
        nonlocal unspent_us
        watched, stand_in["watched_thread"] = stand_in["watched_thread"], 0
        page_us = blocks.pools[0].layout.page_bytes // (2 * MIB) * (190 + 36)
        num_pages, unspent_us = divmod(unspent_us + round(1e6 * seconds), page_us)
        ledger.settle(most_pages=num_pages)
        stand_in["watched_thread"] = watched

    engine, blocks = prefill_mapping.idle_engine(stand_in, ledger, run_background)
    idle_bytes = ledger.used
    prefill_mapping.prefill(engine, prefill_mapping.LOADS[load])
    assert stand_in["watched_us"] == 0
    assert stand_in["other_us"] > 100_000 // 16 * (190 + 36)
    blocks.reset_prefix_cache()
    ledger.settle(after=10)
    assert ledger.used == idle_bytes


def test_an_aborted_prompt_leaves_no_page_mapped_for_it(stand_in):
    ledger = Ledger(prefill_mapping.LIMIT, background=False)
    engine, blocks = prefill_mapping.idle_engine(stand_in, ledger, lambda seconds: None)
    idle_bytes = ledger.used
    engine.add(EngineRequest(0, np.ones(30_000, np.int32), SamplingParams(max_tokens=1)))
    engine.step()
    engine.abort(0)
    while engine.has_work:
        engine.step()
    blocks.reset_prefix_cache()
    ledger.settle(after=10)
    assert ledger.used == idle_bytes


def test_pages_are_mapped_for_the_prompts_that_are_to_come(small):
    _, _, ledger = parts = setting_up(small, pages=60)
    cache = Cache(*parts)
    ledger.settle()
    reserve = cache.pool.pages.spare
    cache.blocks.open(0, cache.blocks.new_hashes(), 10 * PAGE_TOKENS, 0)
    cache.blocks.map_ahead(5 * PAGE_TOKENS)
    ledger.settle(after=10)
    assert cache.pool.pages.spare == reserve + 15
    assert cache.blocks.has_room_for_prompts()
    ledger.set_limit(9 * cache.layout.page_bytes)
    assert not cache.blocks.has_room_for_prompts()


@pytest.mark.parametrize("call", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
@pytest.mark.parametrize("after", [0, 1, LAYERS + 2])
def test_a_driver_out_of_memory_is_an_ordinary_refusal(small, stand_in, call, after):
    _, context, ledger = parts = setting_up(small)
    cache = Cache(*parts)
    before = stand_in["used"]
    stand_in.fail(call, after)
    assert not cache.open(0, 2 * PAGE_TOKENS)
    assert context.take_refused_bytes() == cache.layout.page_bytes
    assert stand_in["used"] - before == ledger.used == after // LAYERS * cache.layout.page_bytes
    stand_in.mend(call)
    assert cache.open(0, 2 * PAGE_TOKENS)
    assert context.take_refused_bytes() == 0


@pytest.mark.parametrize(
    ("call", "after"),
    [("cuMemAddressReserve", 0), ("cuMemCreate", 0), ("cuMemMap", 2), ("cuMemsetD8Async", 0)],
)
def test_a_cache_that_cannot_be_set_up_leaves_nothing(small, stand_in, call, after):
    before = stand_in["used"], stand_in["reservations"]
    stand_in.fail(call, after)
    with pytest.raises(SettingsError, match="CUDA_ERROR_OUT_OF_MEMORY"):
        Cache(*setting_up(small))
    assert (stand_in["used"], stand_in["reservations"]) == before


def test_a_static_cache_is_mapped_whole_or_not_at_all(small, stand_in):
    _, _, ledger = parts = setting_up(small)
    stand_in.fail("cuMemCreate", after=2 * LAYERS)
    cache = Cache(*parts, static_blocks=(4 * BLOCKS_PER_PAGE,))
    assert (cache.awake, ledger.used) == (False, 0)
    stand_in.mend("cuMemCreate")
    assert cache.blocks.wake()
    calls = stand_in["cuMemMap"]
    assert cache.open(0, 4 * PAGE_TOKENS)
    cache.write(0, 4 * PAGE_TOKENS, mark=0)
    assert stand_in["cuMemMap"] == calls


def test_swap_that_is_full_or_cannot_be_pinned_is_refused(small, stand_in, caplog):
    cache = Cache(*setting_up(small), swap_bytes=2 * LAYERS * stand_in["granularity"] // 3)
    assert cache.open(0, 3 * BLOCK)
    assert cache.open(1, 2 * BLOCK)
    assert cache.blocks.swap_out(0) is None
    stand_in.fail("cuMemHostAlloc")
    assert cache.blocks.swap_out(1) is None
    assert "cannot pin" in caplog.text
    stand_in.mend("cuMemHostAlloc")
    before = stand_in["pinned"]
    ticket = cache.blocks.swap_out(1)
    assert stand_in["pinned"] - before == cache.store.swap_used > 0
    cache.blocks.drop(ticket)
    assert stand_in["pinned"] == before


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_background_thread_has_the_context_and_can_be_paused(any_gpu):
    _, _, ledger = parts = setting_up(any_gpu, pages=100, background=True, release_delay=0.0)
    cache = Cache(*parts)
    eventually(lambda: cache.pool.pages.spare == 2)
    with ledger.paused():
        assert cache.open(0, 5 * PAGE_TOKENS)
        cache.write(0, 5 * PAGE_TOKENS, mark=3)
        assert cache.holds(0, 5 * PAGE_TOKENS, mark=3)
        cache.blocks.free(0)
        cache.blocks.reset_prefix_cache()
        time.sleep(0.15)
        assert cache.pool.pages.spare == 5
    eventually(lambda: cache.pool.pages[1:] == (2, 0, 0, 0))
    assert cache.context.take_refused_bytes() == 0
    ledger.close()


def test_everything_goes_back_with_the_last_tensor(small, stand_in):
    counts = ("used", "reservations", "contexts", "pushed")
    before = [stand_in[name] for name in counts]
    cache = Cache(*setting_up(small))
    assert cache.open(0, PAGE_TOKENS)
    padding = cache.bytes[1, 0, 0]
    del cache
    assert not padding.any()
    del padding
    assert [stand_in[name] for name in counts] == before
