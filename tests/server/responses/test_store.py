"""The store of responses, against a plain dict."""

import asyncio
import contextlib
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide.server.openai.responses.store import ResponseStore, StoredResponse, item_id
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.types.errors import InvalidRequestError, OverloadedError
from ebbtide.types.sizes import KIB, MIB

OWNERS = (None, "a", "b")
PIECES = st.lists(
    st.builds(bytes.__mul__, st.sampled_from([b"x", b"y"]), st.sampled_from([1, 900, 20_000])),
    max_size=3,
).map(tuple)
STEPS = st.tuples(
    st.sampled_from(OWNERS), st.integers(0, 30) | st.builds(StoredResponse, PIECES, PIECES, PIECES)
)


def name(number):
    return f"resp_{number:032x}"


def of_size(number, num_bytes):
    return StoredResponse([b"%d" % number], [(b"%d " % number).ljust(num_bytes)], [])


@given(st.lists(STEPS, max_size=40))
@settings(max_examples=50)
def test_it_keeps_its_bound_and_gives_each_owner_only_its_own(steps):
    async def scenario():
        budget = RequestBudget.fixed(8 * MIB + 640 * KIB)
        store, made = ResponseStore(budget), {}
        for number, (owner, step) in enumerate(steps):
            if isinstance(step, int):
                was_there = store.get(owner, name(step)) is not None
                assert store.delete(owner, name(step)) == was_there
                made.pop((owner, step), None)
            else:
                store.put(owner, name(number), step)
                made[owner, number] = step
            assert budget.held_bytes == store.num_bytes <= store.capacity == 80 * KIB
        for number in range(len(steps)):
            for owner in OWNERS:
                found, whole = store.get(owner, name(number)), store.recall(owner, name(number))
                assert found is None or found == made[owner, number]
                assert whole == (found and found.inputs + found.outputs)
                item = store.recall(owner, item_id("msg", name(number), 1))
                assert item == ((found and found.outputs[1:2]) or None)
                store.delete(owner, name(number))
        assert budget.held_bytes == 0

    asyncio.run(scenario())


def test_a_flood_takes_only_its_own_place_and_no_more_memory_than_is_charged():
    async def scenario():
        store = ResponseStore(RequestBudget.fixed(16 * MIB))
        store.put("quiet", name(0), of_size(0, 100 * KIB))
        tracemalloc.start()
        for number in range(1, 5000):
            store.put("loud", name(number), of_size(number, 10))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert held <= store.num_bytes - 100 * KIB
        assert store.get("quiet", name(0))
        assert store.get("loud", name(4999))
        assert not store.get("loud", name(1))

    asyncio.run(scenario())


def test_a_long_conversation_is_kept_once():
    async def scenario():
        store = ResponseStore(RequestBudget.fixed(16 * MIB))
        for turn in range(1, 60):
            history = [(b"%d" % each).ljust(10 * KIB) for each in range(turn)]
            store.put(None, name(turn), StoredResponse([], history, []))
        assert store.get(None, name(1))

    asyncio.run(scenario())


@pytest.mark.parametrize("num_others", [0, 2])
def test_a_large_request_is_refused_for_its_sake_only_if_a_retry_could_succeed(num_others):
    async def scenario():
        budget = RequestBudget.fixed(16 * MIB)
        store = ResponseStore(budget)
        for number in range(8):
            store.put(None, name(number), of_size(number, 100 * KIB))
        for _ in range(num_others):
            budget.open().charge("request", 70 * KIB)
        with pytest.raises(OverloadedError) if num_others else contextlib.nullcontext():
            await budget.open().claim("request", 5 * MIB + 700 * KIB, "")
        kept = [number for number in range(8) if store.get(None, name(number))]
        assert kept == list(range(0 if num_others else 6, 8))

    asyncio.run(scenario())


def test_work_that_cannot_fit_beside_it_takes_nothing_and_is_not_told_to_retry():
    async def scenario():
        budget = RequestBudget.fixed(16 * MIB)
        store = ResponseStore(budget)
        store.put(None, name(0), of_size(0, 400 * KIB))
        more = budget.most_for_work + 1
        with pytest.raises(InvalidRequestError, match="raise --memory-limit"):
            await budget.reserve(more, more, "")
        assert store.get(None, name(0))

    asyncio.run(scenario())


def test_it_makes_way_for_open_requests_with_its_oldest():
    async def scenario():
        budget = RequestBudget.fixed(16 * MIB)
        store = ResponseStore(budget)
        for number in range(8):
            store.put(None, name(number), of_size(number, 100 * KIB))
        budget.open().charge("request", 12 * MIB + 400 * KIB)
        kept = [number for number in range(8) if store.get(None, name(number))]
        assert kept == [4, 5, 6, 7]
        assert budget.held_bytes == 12 * MIB + 400 * KIB + store.num_bytes

    asyncio.run(scenario())
