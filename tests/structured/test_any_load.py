"""A grammar's answer is the same however its request is scheduled."""

import itertools
import json

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.sampling_params import StructuredOutputsParams, Thinking
from ebbtide.scheduler import grammars
from ebbtide.serving.inputs.processor import RequestInput
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.matcher import GrammarMatcher
from ebbtide.weights.files import locate_model
from tests.engine.test_same_answer import cpu_engine
from tests.scheduler.drafting import Drafting
from tests.structured.schemas import SCHEMAS, array

CONSTRAINTS = [
    {"json": SCHEMAS[3]},
    {"json": SCHEMAS[1]},
    None,
    {"regex": "(red cat, ){5}[a-c]{3}"},
    {"json": SCHEMAS[3], "thinking": Thinking("", "e", is_open=True)},
    {"json": SCHEMAS[3]},
]


@pytest.fixture(scope="module")
def model(padded_llama):
    settings = ModelSettings(model=str(padded_llama))
    return build_model(locate_model(settings, with_weights=True), settings)


def checked(loaded, request_id, prompt, params):
    given = [RequestInput(prompt, params)]
    return loaded._model.inputs.process(given, lambda: request_id, tries_grammars=True)[0].request


@pytest.fixture(scope="module")
def requests(loaded):
    built = []
    for index, constraint in enumerate(CONSTRAINTS):
        structure = constraint and StructuredOutputsParams(**constraint)
        params = SamplingParams(
            n=1 + index % 3, seed=index, max_tokens=60, logprobs=1, structured_outputs=structure
        )
        built.append(checked(loaded, index, "the red cat, " * (1 + index), params))
    return built


def answers(loaded, model, batches, **options):
    with cpu_engine(model, max_model_len=128, draft_model=model, **options) as driver:
        driver.engine.set_vocabulary(loaded._model.inputs.vocabulary)
        found = [answer for batch in batches for answer in driver.run(*batch)]
        return found, driver.engine.stats()


@pytest.fixture(scope="module")
def alone(loaded, model, requests):
    return answers(loaded, model, [[request] for request in requests])[0]


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_seqs": 2, "max_num_batched_tokens": 7, "caching": True},
        {"pool_tokens": 160},
        {"pool_tokens": 160, "preemption_mode": "swap", "overlaps": True},
        {"num_scheduler_steps": 4, "overlaps": True},
        {"num_scheduler_steps": 4, "multi_step_stream_outputs": False},
        {"drafting": Drafting("ngram"), "pool_tokens": 160},
        {"drafting": Drafting("draft_model"), "overlaps": True},
        {"overlaps": True, "drafting": Drafting("ngram", shortest_ngram=4)},
    ],
    ids=lambda options: ",".join(options),
)
def test_no_schedule_changes_the_answer(loaded, model, requests, alone, options):
    together, stats = answers(loaded, model, [requests], **options)
    assert together == alone
    assert stats.num_preemptions or "pool_tokens" not in options


def test_steps_overlap_while_requests_have_grammars(loaded, model, requests, alone, monkeypatch):
    monkeypatch.setattr(grammars, "_LEAST_ALLOWANCE_SECONDS", 60)
    with cpu_engine(model, max_model_len=128, overlaps=True) as driver:
        driver.engine.set_vocabulary(loaded._model.inputs.vocabulary)
        assert driver.run(requests[3]) == [alone[3]]
        num_steps = driver.engine.stats().num_steps
        assert driver.engine._runner.num_overlapped == num_steps - 1
    assert num_steps <= len(alone[3].choices[0].tokens) + 1


def test_a_late_mask_that_fails_ends_only_its_request(loaded, model, requests, alone, monkeypatch):
    fill, calls = GrammarMatcher.fill, itertools.count()

    def failing(matcher, mask):
        if next(calls) >= 3:
            raise GrammarError("it is full")
        fill(matcher, mask)

    monkeypatch.setattr(GrammarMatcher, "fill", failing)
    monkeypatch.setattr(grammars, "_LEAST_ALLOWANCE_SECONDS", 60)
    with cpu_engine(model, max_model_len=128, overlaps=True) as driver:
        driver.engine.set_vocabulary(loaded._model.inputs.vocabulary)
        failed, plain = driver.run(requests[3], requests[2])
    assert plain == alone[2]
    assert failed.choices[0].ending[0] == "error"
    assert failed.choices[0].tokens == alone[3].choices[0].tokens[: len(failed.choices[0].tokens)]


def test_speculation_gives_the_same_valid_json(padded_llama):
    schema = array({"enum": ["north", "northern"]}, 6, 6)
    structure = StructuredOutputsParams(json=schema)
    params = SamplingParams(structured_outputs=structure, temperature=0, max_tokens=200)
    texts = []
    for config in ("off", {"prompt_lookup_min": 1, "adaptive": False}):
        with LLM(padded_llama, speculative_config=config) as llm:
            texts.append(llm.generate("Hello", params, use_tqdm=False)[0].outputs[0].text)
            metrics = {metric.name: metric for metric in llm.get_metrics()}
    assert metrics["vllm:spec_decode_num_accepted_tokens"].value > 0
    assert texts[0] == texts[1]
    assert len(json.loads(texts[0])) == 6


def test_a_request_may_be_aborted_while_its_grammar_compiles(loaded, model, requests):
    with cpu_engine(model) as driver:
        driver.engine.set_vocabulary(loaded._model.inputs.vocabulary)
        driver.engine.add(requests[1])
        driver.engine.abort(1)
        [answer] = driver.run(requests[0])
        assert answer.choices[0].tokens
        assert {choice.ending[0] for choice in driver.answers[1].choices.values()} == {"abort"}
