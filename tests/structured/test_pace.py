"""Costly grammars hold up nobody. Time is counted in steps, or on a clock that only masks move."""

import threading
from types import SimpleNamespace

import pytest

from ebbtide import SamplingParams
from ebbtide.request import Grammar
from ebbtide.sampling_params import StructuredOutputsParams
from ebbtide.scheduler import grammars, masks
from ebbtide.structured import compiler as compiling
from ebbtide.structured.matcher import GrammarMatcher
from tests.engine.test_same_answer import cpu_engine
from tests.scheduler.drafting import Drafting
from tests.structured.test_any_load import answers, checked, model  # noqa: F401
from tests.structured.walks import COMPILER

AMBIGUOUS = "start: r0\n" + "\n".join(
    f"r{n}: r{(n + 1) % 40} r{(n + 7) % 40} | r{(n + 3) % 40} r{n} | /[a-z]/" for n in range(40)
)
CHEAP = "start: /[0-9]{40}/"


def request(loaded, request_id, grammar, n=1, max_tokens=30):
    structure = grammar and StructuredOutputsParams(grammar=grammar)
    params = SamplingParams(
        n=n, seed=request_id, max_tokens=max_tokens, ignore_eos=True, structured_outputs=structure
    )
    return checked(loaded, request_id, "12 the red cat, 12 the red cat", params)


@pytest.fixture
def costs(monkeypatch):
    """Each thread's clock moves by a price for each mask: `of_letters`, or else 10 µs."""
    costs = SimpleNamespace(of_letters=0.0, by_thread={}, gate=threading.Event())
    costs.gate.set()
    fill, stepper = GrammarMatcher.fill, threading.get_ident()

    def thread_time():
        return costs.by_thread.get(threading.get_ident(), 0.0)

    def priced_fill(cursor, mask):
        if threading.get_ident() != stepper:
            assert costs.gate.wait(60)
        fill(cursor, mask)
        is_cheap = sum(int(word).bit_count() for word in mask.view("uint32")) < 20
        price = 1e-5 if is_cheap else costs.of_letters
        costs.by_thread[threading.get_ident()] = thread_time() + price

    clock = SimpleNamespace(thread_time=thread_time, perf_counter=lambda: 0.0)
    for module in (compiling, grammars, masks):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(GrammarMatcher, "fill", priced_fill)
    costs.of_steps = lambda: costs.by_thread.get(stepper, 0.0)
    return costs


@pytest.mark.parametrize("drafting", [None, Drafting("draft_model")], ids=["plain", "drafts"])
@pytest.mark.parametrize(("num_requests", "n"), [(1, 30), (30, 1)])
def test_a_steps_grammar_time_is_bounded(loaded, model, costs, num_requests, n, drafting):  # noqa: F811
    costs.of_letters = 0.0004
    costly = [request(loaded, 2 + index, AMBIGUOUS, n, 4) for index in range(num_requests)]
    others = [request(loaded, 0, None), request(loaded, 1, CHEAP)]
    options = {"max_num_seqs": 32, "drafting": drafting, "draft_model": model}
    with cpu_engine(model, max_model_len=128, **options) as driver:
        engine = driver.engine
        engine.set_vocabulary(loaded._model.inputs.vocabulary)
        for each in costly + others:
            engine.add(each)
        steps_of, steps_run, finished = {0: [], 1: []}, 0, []
        while engine.has_work:
            before = costs.of_steps()
            outputs = engine.step()
            assert costs.of_steps() - before < 0.001 + 2 * costs.of_letters
            assert not engine.stalled
            steps_run += bool(len(outputs.token_ids))
            finished += outputs.finished
            for request_id in steps_of.keys() & set(outputs.request_ids.tolist()):
                steps_of[request_id].append(steps_run)
    assert [each.reason for each in finished] == ["length"] * 32
    assert steps_of[0][-1] - steps_of[0][0] < len(steps_of[0])
    assert steps_of[1][-1] - steps_of[1][0] < len(steps_of[1]) + 3


def test_others_finish_while_a_costly_mask_is_being_made(loaded, model, costs):  # noqa: F811
    costs.of_letters = 0.01
    costs.gate.clear()
    with cpu_engine(model, max_model_len=128, max_num_seqs=130, pool_tokens=8192) as driver:
        engine = driver.engine
        engine.set_vocabulary(loaded._model.inputs.vocabulary)
        engine.add(request(loaded, 2, AMBIGUOUS, n=127, max_tokens=2))
        while not engine.step().started:
            pass
        engine.add(request(loaded, 0, None))
        engine.add(request(loaded, 1, CHEAP))
        finished = []
        while len(finished) < 2:
            finished += engine.step().finished
        assert {each.request_id for each in finished} == {0, 1}
        costs.gate.set()
        while engine.has_work:
            finished += engine.step().finished
    assert [each.reason for each in finished] == ["length"] * 129
    assert costs.of_steps() < 2 * costs.of_letters


@pytest.mark.parametrize("of_letters", [0.0004, 0.01])
@pytest.mark.parametrize(
    "options",
    [
        {"pool_tokens": 96, "max_num_seqs": 4, "max_num_batched_tokens": 7},
        {"num_scheduler_steps": 4, "multi_step_stream_outputs": False, "overlaps": True},
        {"drafting": Drafting("draft_model")},
    ],
    ids=["preemption", "multi-step", "drafts"],
)
def test_sitting_out_changes_no_answer(loaded, model, costs, options, of_letters):  # noqa: F811
    given = [(AMBIGUOUS, 5, 8), (None, 1, 20), (CHEAP, 2, 20), ("start: /[a-z]+/", 2, 20)]
    requests = [request(loaded, index, *each) for index, each in enumerate(given)]
    alone, _ = answers(loaded, model, [[each] for each in requests])
    costs.of_letters = of_letters
    assert answers(loaded, model, [requests], **options)[0] == alone


def test_a_grammar_that_is_slow_to_compile_holds_up_no_quick_one(monkeypatch):
    gate, compile_grammar = threading.Event(), COMPILER.compile

    def gated(grammar):
        assert not grammar.is_slow_to_compile or gate.wait(60)
        return compile_grammar(grammar)

    monkeypatch.setattr(COMPILER, "compile", gated)
    slow = COMPILER.get(Grammar('start: "slow"', is_slow_to_compile=True))
    assert not COMPILER.get(Grammar('start: "quick"')).start.result(30).is_error()
    assert not slow.start.done()
    gate.set()
