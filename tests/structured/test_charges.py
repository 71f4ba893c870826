"""What grammars are charged, and what they give back."""

import asyncio
import threading
import weakref
from types import SimpleNamespace

import psutil
import pytest

from ebbtide import InvalidRequestError, SamplingParams
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.serving.grammars import GrammarGate
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.serving.memory.sizes import TRIAL_PROCESS_BYTES
from ebbtide.structured.trial_process import TrialProcess
from ebbtide.types.sizes import MIB
from tests.server.servers import wait_until


def gate_with(room):
    budget = RequestBudget.fixed(room)
    return GrammarGate(budget), budget


def generation(llm, regex):
    constraint = llm._model.inputs.grammars.read(StructuredOutputsParams(regex=regex))
    model = SimpleNamespace(name="tiny", inputs=llm._model.inputs)
    return SimpleNamespace(constraint=constraint, model=model)


def test_a_trial_that_could_never_fit_is_refused(loaded):
    async def scenario():
        gate, _ = gate_with(16 * MIB)
        with pytest.raises(InvalidRequestError, match="raise --memory-limit"):
            await gate.verify(generation(loaded, "never"))

    asyncio.run(scenario())


def test_a_trial_is_charged_for_as_long_as_it_holds_memory(loaded, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def attempt(*arguments):
        began.set()
        return may_end.wait(60)

    monkeypatch.setattr(loaded._model.inputs.grammars, "attempt", attempt)
    monkeypatch.setattr("ebbtide.serving.grammars.TRIAL_IDLE_SECONDS", 0.05)

    async def scenario():
        gate, budget = gate_with(128 * MIB)
        leaver = asyncio.create_task(gate.verify(generation(loaded, "left")))
        await asyncio.to_thread(began.wait, 60)
        leaver.cancel()
        await asyncio.wait([leaver])
        assert budget._in_use > TRIAL_PROCESS_BYTES
        may_end.set()
        await gate.verify(generation(loaded, "next"))
        assert budget._in_use == TRIAL_PROCESS_BYTES
        await asyncio.sleep(0.1)
        assert budget._in_use == 0

    asyncio.run(scenario())


def test_an_idle_trial_process_leaves_no_zombie_and_is_started_again():
    process = TrialProcess(idle_seconds=0.05)
    vocabulary = {"size": 1, "special": [], "end": 0}
    question = {"kind": "regex", "text": "yes", "style": [], "seconds": 5, "num_bytes": 64 * MIB}
    for _ in range(2):
        assert "yes" in process.ask(vocabulary, question)["lark"]
        [child] = process._children
        wait_until(lambda pid=child.pid: not psutil.pid_exists(pid), "the process to be gone")


def test_sleep_gives_back_the_vocabularys_trees(llm):
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="yes"))
    llm.generate("Hi", params)
    [model] = llm._client.core._models.values()
    compiler = weakref.ref(model.engine._scheduler.grammars._compiler)
    llm.sleep()
    llm.wake_up()
    assert compiler() is None
    assert llm.generate("Hi", params)[0].outputs[0].text == "yes"


def test_grammars_take_turns_on_one_event_loop_after_another(loaded):
    gate = GrammarGate(RequestBudget.fixed())

    async def verify(*regexes):
        generations = [generation(loaded, regex) for regex in regexes]
        await asyncio.gather(*map(gate.verify, generations))
        return [each.constraint.grammar.lark for each in generations]

    assert all(asyncio.run(verify("first", "second")) + asyncio.run(verify("third", "fourth")))
