"""Requests never work on more memory than the engine has granted, and all of them get a turn."""

import asyncio
import random
import tracemalloc

import numpy as np
import pytest
from ebbtide.memory.admission import Admission, Lease
from ebbtide.memory.request_sizes import queued_bytes, reply_bytes

from ebbtide.memory.sizes import GIB, MIB
from ebbtide.types.errors import InvalidRequestError, OverloadedError
from ebbtide.types.requests import EngineRequest, Grammar, ModelLimits
from ebbtide.types.sampling import SamplingParams

LIMITS = ModelLimits(max_model_len=8192, vocab_size=300, max_num_seqs=4, max_logprobs=20)


def request(prompt_len=100, lark=None, **params):
    prompt, grammar = np.zeros(prompt_len, np.int32), lark and Grammar(lark)
    return EngineRequest(0, prompt, SamplingParams(**params), grammar=grammar)


class Engine:
    """Grants what is asked a moment later, as the child process does."""

    def __init__(self, room, most=None):
        self.room, self.most, self.granted = room, most or room, 0
        self.admission = Admission(Lease(0, self.room, self.most, planned=1 << 40), self.ask)

    def ask(self, num_bytes):
        asyncio.get_running_loop().call_soon(self.grant, num_bytes)

    def grant(self, num_bytes):
        self.granted = min(num_bytes, self.most)
        self.admission.update(Lease(self.granted, self.room, self.most, planned=1 << 40))

    async def enter(self, model, engine_request, body_bytes=20_000):
        ticket = self.admission.ticket()
        try:
            await ticket.hold(body_bytes)
            await ticket.prepare()
            ticket.enqueue(model, [engine_request])
            await ticket.admit([engine_request], LIMITS)
        except BaseException:
            ticket.close()
            raise
        return ticket


async def let_others_run():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize("seed", range(5))
def test_a_flood_with_disconnects_completes_within_what_was_granted(seed):
    draw = random.Random(seed)

    async def main():
        engine, replying = Engine(80 * MIB), []

        async def client():
            listed, lark = draw.choice([None, 5, 20]), draw.choice([None, None, "x", "y", "z"])
            wanted = request(draw.randrange(1, 2000), lark, prompt_logprobs=listed)
            with await engine.enter(draw.choice("ab"), wanted):
                replying.append(reply_bytes(wanted))
                try:
                    assert sum(replying) <= engine.granted
                    await let_others_run()
                finally:
                    replying.remove(reply_bytes(wanted))

        clients = [asyncio.create_task(client()) for _ in range(150)]
        for leaver in clients[::3]:
            await asyncio.sleep(0)
            leaver.cancel()
        results = await asyncio.wait_for(asyncio.gather(*clients, return_exceptions=True), 60)
        assert [result for i, result in enumerate(results) if i % 3] == [None] * 100
        assert engine.admission.held_bytes == 0

    asyncio.run(main())


def test_two_thousand_ordinary_requests_are_admitted_at_once():
    async def main():
        engine = Engine(GIB)
        ordinary = request(1000, max_tokens=500)
        entering = [engine.enter("a", ordinary, body_bytes=5000) for _ in range(2000)]
        assert len(await asyncio.wait_for(asyncio.gather(*entering), 60)) == 2000

    asyncio.run(main())


def test_a_flood_on_one_model_is_refused_while_another_model_gets_in():
    async def main():
        engine, flood = Engine(32 * MIB), []
        while not any(task.done() and task.exception() for task in flood[-1:]):
            flood.append(asyncio.create_task(engine.enter("a", request(2000, prompt_logprobs=1))))
            await let_others_run()
        assert isinstance(flood[-1].exception(), OverloadedError)
        assert sum(not task.done() for task in flood) > 50
        await asyncio.wait_for(engine.enter("b", request()), 60)

    asyncio.run(main())


def test_requests_share_a_grammars_charge_and_give_it_back():
    async def main():
        engine = Engine(128 * MIB)
        admission = engine.admission
        with await engine.enter("a", request(lark="one")):
            for_one = admission.held_bytes
            with await engine.enter("a", request(lark="one")):
                assert admission.held_bytes < for_one + MIB
            with await engine.enter("a", request(lark="two")):
                assert admission.held_bytes > for_one + 8 * MIB
            assert admission.held_bytes == for_one
        assert admission.held_bytes == 0

    asyncio.run(main())


def test_many_different_grammars_wait_their_turn_and_leave_room_for_another_model():
    async def main():
        engine = Engine(128 * MIB)
        flood = [
            asyncio.create_task(engine.enter("a", request(lark=f"{n}"), 99)) for n in range(99)
        ]
        await let_others_run()
        assert 1 < sum(task.done() for task in flood) < 8
        with await asyncio.wait_for(engine.enter("b", request(lark="0"), 99), 60):
            for task in flood:
                (await asyncio.wait_for(task, 60)).close()
        assert engine.admission.held_bytes == 0

    asyncio.run(main())


def test_a_reply_larger_than_the_usual_room_is_its_models_only_one():
    async def main():
        engine = Engine(16 * MIB, most=64 * MIB)
        small = await engine.enter("a", request())
        large = asyncio.create_task(engine.enter("a", request(4000, prompt_logprobs=20)))
        await let_others_run()
        assert not large.done()
        small.close()
        await asyncio.wait_for(large, 60)

    asyncio.run(main())


def test_a_reply_that_could_never_fit_is_refused_with_the_numbers():
    async def main():
        engine = Engine(16 * MIB)
        with pytest.raises(InvalidRequestError, match=r"leaves 8\.0 MiB.*fewer logprobs"):
            await engine.enter("a", request(4000, prompt_logprobs=20))
        assert engine.admission.held_bytes == 0

    asyncio.run(main())


@pytest.mark.parametrize("other", [request(), request(4000, prompt_logprobs=20)])
def test_a_queue_of_large_replies_does_not_starve_another_model(other):
    async def main():
        engine, large = Engine(16 * MIB, most=64 * MIB), request(4000, prompt_logprobs=20)
        flood = [asyncio.create_task(engine.enter("a", large, 100)) for _ in range(10)]
        await let_others_run()
        late = asyncio.create_task(engine.enter("b", other, 100))
        for task in flood[:2]:
            await let_others_run()
            if not late.done():
                (await task).close()
        await let_others_run()
        assert late.done()

    asyncio.run(main())


def test_a_queue_outlasts_a_lowered_limit_and_the_limit_can_be_raised_again():
    async def main():
        engine, served = Engine(64 * MIB), asyncio.Event()

        async def client():
            with await engine.enter("a", request(1000, prompt_logprobs=5), 16_000):
                await served.wait()

        clients = asyncio.gather(*(client() for _ in range(300)))
        await let_others_run()
        engine.room = engine.most = 16 * MIB
        engine.grant(16 * MIB)
        with pytest.raises(OverloadedError):
            await engine.admission.ticket().hold(30)
        await engine.admission.ticket(urgent=True).hold(30)
        served.set()
        await asyncio.wait_for(clients, 60)

    asyncio.run(main())


def test_a_body_is_read_no_further_until_the_engine_has_made_room():
    async def main():
        asks = []
        lease = Lease(16 * MIB, GIB, GIB, planned=1 << 40)
        admission = Admission(lease, asks.append)
        ticket = admission.ticket()
        await ticket.hold(MIB)
        reading = asyncio.create_task(ticket.hold(10 * MIB))
        await let_others_run()
        assert not reading.done()
        admission.update(Lease(asks[-1], GIB, GIB, planned=1 << 40))
        await asyncio.wait_for(reading, 60)

    asyncio.run(main())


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
        queued = request(**fields(range(1000, 50_000)))
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert taken <= queued_bytes(queued) < 2 * taken
