"""On the real CPU backend, tokens and logprobs are bit for bit those of the request's solo run."""

import contextlib
import functools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebbtide.backends.cpu.block_store import CpuBlockStore
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.model import ModelSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine.engine import Engine
from ebbtide.kv_cache.drafting import DraftingBlockManager
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.models.build import build_model
from ebbtide.request import ModelLimits
from ebbtide.weights.files import locate_model
from tests.checkpoints import TOKENIZER_SIZE, write_checkpoint
from tests.scheduler import schedules
from tests.scheduler.beam_oracle import beams_of, transformers_beams
from tests.scheduler.drafting import Drafting, any_drafting
from tests.scheduler.toy import DelayedRunner, Driver, prompt, request

SHAPES = {
    "full": {},
    "windowed": {"sliding_window": 37},
    "mixed": {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]},
    "8-bit cache": {"head_dim": 80},  # wide enough for its keys to be rotated
    "8-bit windowed cache": {"sliding_window": 37},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def build(name):
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), **SHAPES[name])
        kv_cache_dtype = "int8" if name.startswith("8-bit") else "auto"
        model_settings = ModelSettings(model=str(folder), kv_cache_dtype=kv_cache_dtype)
        return build_model(locate_model(model_settings, with_weights=True), model_settings)

    return {name: build(name) for name in SHAPES}


@contextlib.contextmanager
def cpu_engine(
    model,
    max_model_len=schedules.MAX_MODEL_LEN,
    pool_tokens=2048,
    block_size=16,
    threads=1,
    caching=False,
    overlaps=False,
    drafting=None,
    draft_model=None,
    quantization=None,
    **scheduling,
):
    scheduling = SchedulerSettings(**{"max_num_seqs": 8, **scheduling})
    slots = scheduling.max_num_seqs
    with contextlib.ExitStack() as stack:
        thread_pool = stack.enter_context(contextlib.closing(ThreadPool(threads)))
        shape = StepShape(scheduling.token_budget(max_model_len), slots, block_size, TOKENIZER_SIZE)
        ledger = Ledger(1 << 30, background=False)

        def load(model, shape):
            runner = CpuRunner(model, thread_pool, shape, quantization)
            pools = [
                PagePool(ledger, PageLayout.for_blocks(size), max_blocks=pool_tokens // block_size)
                for size in runner.block_bytes
            ]
            runner.attach_cache([pool.region for pool in pools])
            runner.load_weights()
            return runner, pools

        runner, pools = load(model, shape)
        regions = [pool.region for pool in pools]
        manager, draft_runner = BlockManager, None
        if drafting and drafting.method == "draft_model":
            draft_shape = StepShape(drafting.draft_budget, slots, block_size, 0)
            draft_runner, draft_pools = load(draft_model, draft_shape)
            manager = functools.partial(
                DraftingBlockManager, draft_pools=draft_pools, draft_specs=draft_model.cache_specs
            )
        store = CpuBlockStore(regions, runner.block_bytes, ledger, swap_bytes=1 << 24)
        stack.callback(store.close)
        if overlaps:
            runner = store = DelayedRunner(runner, store)
        blocks = manager(
            pools,
            model.cache_specs,
            store,
            block_size=block_size,
            max_slots=slots,
            max_model_len=max_model_len,
            enable_prefix_caching=caching,
        )
        limits = ModelLimits(max_model_len, model.vocab_size, slots, TOKENIZER_SIZE)
        speculator = drafting and drafting.speculator(
            blocks, overlaps, draft_runner, model.vocab_size
        )
        yield Driver(Engine(runner, blocks, scheduling, limits, speculator=speculator), blocks)


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    shape=st.sampled_from(list(SHAPES)),
    requests=schedules.requests(
        TOKENIZER_SIZE,
        top_p=st.sampled_from([1.0, 0.8]),
        top_k=st.sampled_from([0, 20]),
        min_p=st.sampled_from([0.0, 0.05]),
        presence_penalty=st.sampled_from([0.0, 1.0]),
        repetition_penalty=st.sampled_from([1.0, 1.3]),
        logit_bias=st.sampled_from([None, {7: 4.0}]),
    ),
    scheduling=schedules.scheduler_settings(),
    block_size=st.sampled_from([16, 32, 128]),
    pool_tokens=st.sampled_from([128, 256, 2048]),
    threads=st.integers(1, 3),
    caching=st.sampled_from([True, True, False]),
    overlaps=st.booleans(),
    drafting=any_drafting(),
    draft_shape=st.sampled_from(list(SHAPES)),
    quantization=st.sampled_from([None, "int8", "int4"]),
    seed=st.integers(0, 1000),
)
def test_every_request_gets_its_solo_answer(
    models,
    shape,
    requests,
    scheduling,
    block_size,
    pool_tokens,
    threads,
    caching,
    overlaps,
    drafting,
    draft_shape,
    quantization,
    seed,
):
    with cpu_engine(models[shape], quantization=quantization) as alone:
        expected = [alone.run(each)[0] for each in requests]
    with cpu_engine(
        models[shape],
        pool_tokens=pool_tokens,
        block_size=block_size,
        threads=threads,
        caching=caching,
        overlaps=overlaps,
        drafting=drafting,
        draft_model=models[draft_shape],
        quantization=quantization,
        **scheduling,
    ) as loaded:
        schedules.disturb(loaded, requests, seed)
    assert [loaded.answers[each.request_id] for each in requests] == expected


@pytest.mark.parametrize(
    ("shape", "mode"), [("full", "recompute"), ("full", "swap"), ("8-bit cache", "swap")]
)
def test_a_small_pool_preempts_and_changes_nothing(models, shape, mode):
    requests = [
        request(
            index,
            prompt(20, index, TOKENIZER_SIZE),
            max_tokens=80,
            temperature=index % 2,
            seed=index,
            frequency_penalty=0.5 * (index % 3),
            logprobs=1,
        )
        for index in range(8)
    ]
    with (
        cpu_engine(models[shape]) as roomy,
        cpu_engine(models[shape], pool_tokens=256, caching=True, preemption_mode=mode) as tight,
    ):
        assert tight.run(*requests) == roomy.run(*requests)
        assert tight.engine.stats().num_preemptions > roomy.engine.stats().num_preemptions == 0


@pytest.mark.parametrize("temperature", [0, 0.3])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_drafts_are_both_accepted_and_rejected_and_change_nothing(models, method, temperature):
    """The draft has the target's weights and a window. Few tokens are allowed, so n-grams recur."""
    params = {"temperature": temperature, "seed": 1, "logprobs": 2, "presence_penalty": 0.2}
    params |= {"allowed_token_ids": [5, 6, 7], "max_tokens": 60, "n": 2}
    asked = request(0, prompt(60, 0, TOKENIZER_SIZE), **params)
    with (
        cpu_engine(models["full"]) as plain,
        cpu_engine(models["full"], drafting=Drafting(method), draft_model=models["mixed"]) as quick,
    ):
        assert quick.run(asked) == plain.run(asked)
        counts = quick.engine.stats().drafts
    assert 0 < counts.num_accepted_tokens < counts.num_draft_tokens


def test_unseeded_copies_and_the_choices_of_one_request_all_differ(models):
    copies = [request(index, prompt(9), max_tokens=12, temperature=1, n=2) for index in range(6)]
    with cpu_engine(models["full"]) as driver:
        answers = driver.run(*copies)
    texts = {tuple(choice.tokens) for answer in answers for choice in answer.choices.values()}
    assert len(texts) == 12


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("shape", ["full", "mixed"])
def test_beams_are_those_of_transformers_over_the_same_logits(models, shape, length_penalty):
    with cpu_engine(models[shape], max_model_len=320, caching=True) as driver:

        @functools.cache
        def logprobs_after(tokens):
            asking = request(len(driver.answers), tokens, max_tokens=1, logprobs=TOKENIZER_SIZE)
            (every,) = driver.run(asking)[0].choices[0].scores
            return np.array(every.top_logprobs, np.float32)[np.argsort(every.top_token_ids)]

        search = request(
            0,
            prompt(300, 0, TOKENIZER_SIZE),
            max_tokens=16,
            n=4,
            beam=(4, length_penalty),
            stop_token_ids=list(range(0, TOKENIZER_SIZE, 12)),
        )
        (answer,) = driver.run(search)
        expected, scores = transformers_beams(search, logprobs_after, TOKENIZER_SIZE)
    assert beams_of(answer, length_penalty) == (expected, pytest.approx(scores, rel=1e-4))
