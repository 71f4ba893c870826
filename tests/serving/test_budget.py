"""The front end's budget, beside an engine that answers only now and then."""

import asyncio
import contextlib
import random
import threading
import tracemalloc

import numpy as np
import pytest

from ebbtide.memory.lease import LEAST_REQUEST_BYTES, Lease
from ebbtide.request import EngineRequest
from ebbtide.sampling_params import SamplingParams
from ebbtide.serving.memory import budget as budget_module
from ebbtide.serving.memory.account import Spare
from ebbtide.serving.memory.budget import HelperProcess, RequestBudget
from ebbtide.serving.memory.leasing import Leaseholder
from ebbtide.serving.memory.sizes import list_bytes
from ebbtide.serving.memory.workers import Workers
from ebbtide.types import allowance
from ebbtide.types.errors import InvalidRequestError, OverloadedError
from ebbtide.types.sizes import KIB, MIB


class Rig:
    def __init__(self, monkeypatch, most=128 * MIB):
        self.most, self.asked, self.resident, self.overrun = most, 0, 0, 0
        monkeypatch.setattr("ebbtide.serving.memory.leasing.resident_bytes", lambda: self.resident)
        monkeypatch.setattr("ebbtide.serving.memory.leasing.keep_heaps_trimmable", lambda: None)
        monkeypatch.setattr("ebbtide.serving.memory.leasing.gc.collect", lambda: None)
        monkeypatch.setattr(budget_module, "_PATIENCE_SECONDS", 0.01)
        monkeypatch.setattr(budget_module, "_MOST_WAIT_SECONDS", 0.1)
        monkeypatch.setattr(budget_module, "_SEARCH_SECONDS", 0.001)
        self.budget = RequestBudget(Leaseholder(self.lease(), self.ask))
        self.shed = []

    def ask(self, num_bytes):
        self.asked = num_bytes

    def lease(self):
        self.granted = max(LEAST_REQUEST_BYTES, min(self.asked, self.most))
        room = max(self.most // 2, LEAST_REQUEST_BYTES)
        return Lease(self.granted, room, self.most, 0, self.overrun)

    def answer(self):
        self.budget.update(self.lease())

    async def claim(self, num_bytes, **options):
        account = self.budget.open(lambda error: self.shed.append((account, error)))
        task = asyncio.ensure_future(account.claim("all", num_bytes, "Send less", **options))
        while not task.done():
            await asyncio.sleep(0)
            self.answer()
        task.result()
        return account

    async def fill(self, num_bytes, **options):
        accounts = []
        with contextlib.suppress(OverloadedError):
            while True:
                accounts.append(await self.claim(num_bytes, **options))
        return accounts


@pytest.fixture
def run(monkeypatch):
    return lambda scenario: asyncio.run(scenario(Rig(monkeypatch)))


@pytest.mark.parametrize("seed", range(8))
def test_whatever_comes_and_goes_stays_within_the_grant_and_is_given_back(run, seed):
    rng, live = random.Random(seed), {}

    async def client(rig, number):
        await asyncio.sleep(rng.random() * 0.2)
        size, work = (int(2 ** rng.uniform(10, 26)) for _ in range(2))
        with (
            contextlib.suppress(OverloadedError, InvalidRequestError),
            rig.budget.open() as account,
        ):
            try:
                await account.claim("body", size, "Send less")
                live[number] = size
                await rig.budget.reserve(work, work, "Send less")
                try:
                    live[number] += work
                    assert sum(live.values()) <= rig.granted
                    await asyncio.sleep(rng.random() * 0.005)
                finally:
                    live[number] -= work
                    rig.budget.release(work)
                await asyncio.sleep(rng.random() * 0.02)
                return True
            finally:
                live.pop(number, None)

    async def scenario(rig):
        tasks = [asyncio.create_task(client(rig, number)) for number in range(200)]
        while not all(task.done() for task in tasks):
            await asyncio.sleep(rng.random() * 0.01)
            rng.choice(tasks).cancel()
            assert sum(live.values()) <= rig.granted
            rig.answer()
        assert sum(bool(task.result()) for task in tasks if not task.cancelled()) > 5
        assert rig.budget.held_bytes == 0
        rig.budget._settle()
        assert rig.asked == LEAST_REQUEST_BYTES

    run(scenario)


def test_each_flood_leaves_room_for_what_is_smaller_or_more_urgent(run):
    async def scenario(rig):
        assert await rig.fill(200 * KIB)
        assert await rig.fill(40 * KIB, spare=Spare.CROWDED_MODEL)
        assert await rig.fill(40 * KIB)
        await rig.claim(KIB, spare=Spare.NOTHING)
        await rig.budget.wait_for_connection(8 * KIB)
        assert rig.budget.held_bytes <= rig.most // 2
        assert not rig.shed

    run(scenario)


def test_one_request_may_pass_the_usual_room_and_one_that_never_fits_gets_the_numbers(run):
    async def scenario(rig):
        await rig.claim(90 * MIB)
        await rig.claim(40 * KIB)
        with pytest.raises(OverloadedError):
            await rig.claim(90 * MIB)
        with pytest.raises(
            InvalidRequestError, match=r"needs 200.* MiB .* leaves 10\d.* Send less"
        ):
            await rig.claim(200 * MIB)

    run(scenario)


def test_one_large_grammar_keeps_no_small_request_out(run):
    async def scenario(rig):
        await rig.claim(KIB, shared={"grammar": 70 * MIB})
        await rig.claim(40 * KIB)
        assert not rig.shed

    run(scenario)


def test_holders_that_have_grown_make_way_for_a_small_request_and_only_for_that(run):
    async def scenario(rig):
        holders = [await rig.claim(MIB) for _ in range(8)]
        for number, account in enumerate(holders):
            account.charge("output", (6 + number) * MIB)
        with pytest.raises(OverloadedError):
            await rig.claim(MIB)
        assert not rig.shed
        await rig.claim(40 * KIB)
        assert 0 < len(rig.shed) < 4
        assert rig.shed[0][0] is holders[-1]

    run(scenario)


def test_a_small_request_waits_for_what_cannot_be_shed_and_is_about_to_go(run):
    async def scenario(rig):
        trial = await rig.claim(0, shared={"process": 16 * MIB})
        trial.on_shed, rig.overrun = None, 200 * MIB
        rig.answer()
        asyncio.get_running_loop().call_later(0.005, trial.close)
        await rig.claim(40 * KIB)
        assert rig.budget.held_bytes == 40 * KIB

    run(scenario)


def test_what_requests_share_is_charged_once_until_the_last_has_gone(run):
    async def scenario(rig):
        first, second = [await rig.claim(KIB, shared={"grammar": 9 * MIB}) for _ in range(2)]
        first.close()
        assert rig.budget.held_bytes == 9 * MIB + KIB
        second.close()
        assert rig.budget.held_bytes == 0

    run(scenario)


def test_only_clients_that_keep_the_server_waiting_lose_their_place(run):
    async def scenario(rig):
        holders = await rig.fill(2 * MIB)
        for account in holders[::2]:
            account.set_waiting(True)
        await asyncio.sleep(0.02)
        await rig.claim(2 * MIB)
        assert {account for account, _ in rig.shed} < set(holders[::2])

    run(scenario)


@pytest.mark.parametrize("where", ["resident", "overrun"])
def test_memory_that_nobody_charged_is_leased_and_then_costs_the_largest_its_place(run, where):
    async def scenario(rig):
        small, large, _ = [await rig.claim(size) for size in (40 * KIB, 20 * MIB, 2 * MIB)]
        setattr(rig, where, 80 * MIB)
        rig.answer()
        assert rig.asked > 80 * MIB
        assert not rig.shed
        setattr(rig, where, 127 * MIB)
        rig.answer()
        assert [account for account, _ in rig.shed] == [large]
        assert small.num_bytes == 40 * KIB

    run(scenario)


def test_a_helpers_charge_hides_no_memory_of_the_server(run):
    async def scenario(rig):
        await rig.claim(0, shared={HelperProcess("trial"): 32 * MIB})
        rig.resident = 30 * MIB
        rig.answer()
        assert rig.asked > 62 * MIB

    run(scenario)


def test_reading_stops_until_the_engine_has_granted_more(run):
    async def scenario(rig):
        changes = []
        rig.budget.on_shortage_change = lambda: changes.append(rig.budget.is_short)
        rig.budget.open().charge("heads", 14 * MIB)
        rig.answer()
        assert changes == [True, False]

    run(scenario)


def test_reading_stops_until_those_that_were_shed_have_let_go(run):
    async def scenario(rig):
        holders = await rig.fill(2 * MIB)
        rig.asked = rig.most
        holders[0].charge("heads", 60 * MIB)
        rig.answer()
        assert not rig.budget.is_short
        holders[1].charge("heads", 40 * MIB)
        assert (len(rig.shed), rig.budget.is_short) == (1, True)
        await rig.budget.wait_while_short()

    run(scenario)


def test_requests_outlast_a_lowered_limit_and_it_can_be_raised_again(run):
    async def scenario(rig):
        first, *_ = await rig.fill(2 * MIB)
        rig.most = LEAST_REQUEST_BYTES
        rig.answer()
        first.charge("output", 64 * KIB)
        assert not rig.shed
        assert not rig.budget.is_short
        await rig.claim(KIB, spare=Spare.NOTHING)
        assert await Workers(rig.budget).run(100, lambda: "parsed") == "parsed"

    run(scenario)


def test_work_is_run_again_with_the_memory_that_it_asks_for():
    def work(num_bytes):
        attempts.append(num_bytes)
        allowance.keep(num_bytes)
        return "done"

    async def scenario():
        workers = Workers(RequestBudget.fixed(64 * MIB))
        assert await workers.run(10, lambda: work(40 * MIB)) == "done"
        with pytest.raises(InvalidRequestError, match="--memory-limit"):
            await workers.run(10, lambda: work(64 * MIB))

    attempts = []
    asyncio.run(scenario())
    assert attempts == [40 * MIB, 40 * MIB, 64 * MIB]


def test_work_whose_caller_has_left_keeps_its_memory_until_it_ends():
    began, may_end = threading.Event(), threading.Event()

    async def scenario():
        budget = RequestBudget.fixed(64 * MIB)
        task = asyncio.create_task(
            Workers(budget).run(MIB, lambda: began.set() or may_end.wait(60))
        )
        await asyncio.to_thread(began.wait, 60)
        task.cancel()
        waiting = asyncio.create_task(budget.reserve(50 * MIB, 50 * MIB, ""))
        await asyncio.sleep(0.05)
        assert not waiting.done()
        may_end.set()
        await waiting

    asyncio.run(scenario())


@pytest.mark.parametrize(
    "fields",
    [
        lambda ids: {"allowed_token_ids": list(ids)},
        lambda ids: {"logit_bias": {token: token / 1e6 for token in ids}},
    ],
)
def test_long_sampling_fields_are_charged_what_they_take(fields):
    tracemalloc.start()
    try:
        request = EngineRequest(0, np.ones(1), SamplingParams(**fields(range(1000, 50_000))))
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert taken <= list_bytes(request) < 2 * taken
