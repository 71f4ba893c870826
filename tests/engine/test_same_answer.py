"""On the real CPU backend, tokens and logprobs are bit for bit those of the request's solo run."""

import contextlib
import copy
import functools
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import HealthCheck, event, given, settings
from hypothesis import strategies as st

from ebbtide.backends.cpu.block_store import CpuBlockStore
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import ModelSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.engine_core.engine import Engine
from ebbtide.engine_core.hosting.adapters import AdapterCache
from ebbtide.kv_cache.drafting import DraftingBlockManager
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.lora.locate import refer_to
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.models.build import build_model
from ebbtide.models.lora import LoraFitter
from ebbtide.request import ModelLimits
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.weights.files import locate_model
from tests.adapters import EVERYTHING, write_adapter
from tests.checkpoints import TOKENIZER_SIZE, write_checkpoint
from tests.engine.hosting import Driver as HostDriver
from tests.engine.with_images import add_image, encoder_cache
from tests.families import save_family
from tests.gguf_files import save_in_small_types
from tests.gpt_oss_files import save_in_mxfp4
from tests.kv_cache.on_disk import PATIENCE, attach_disk
from tests.models.pooling import running as pooling
from tests.mtp_heads import WITH_HEADS, add_head, save_with_head
from tests.pictures import picture, saved
from tests.quantized_files import quantize
from tests.scheduler import schedules
from tests.scheduler.beam_oracle import beams_of, transformers_beams
from tests.scheduler.drafting import Drafting, any_drafting
from tests.scheduler.toy import DelayedRunner, Driver, erratic_times, prompt, request
from tests.vision_checkpoints import save_vision_family

SHAPES = {
    "full": {},
    "windowed": {"sliding_window": 37},
    "mixed": {"sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]},
    "8-bit cache": {"head_dim": 80},  # wide enough for its keys to be rotated
    "8-bit windowed cache": {"sliding_window": 37},
    "float16": {"dtype": "float16", "head_dim": 64},
    "float16 windowed": {"dtype": "float32", "sliding_window": 37},
}
# One family for each kind of recurrence, one with a window, and a model with no attention at all.
HYBRIDS = {
    "qwen3_5": functools.partial(save_with_head, family="qwen3_5"),
    "nemotron_h": functools.partial(save_with_head, family="nemotron_h"),
    "lfm3": functools.partial(save_family, family="lfm3"),
    "only recurrent": functools.partial(
        save_family, family="granite_hybrid", layer_types=3 * ["linear_attention"]
    ),
}
# Those with a kind of op, or a use of the cache, that the shapes above lack.
FAMILIES = {
    name: functools.partial(save_family, family=name)
    for name in ("gemma4_e", "gemma4_moe", "muse_glimmer", "mistral3", "granite", "granite_moe")
} | {"small GGUF types": save_in_small_types, "gpt_oss": save_in_mxfp4}
LATENT = {
    "latent cache": functools.partial(save_family, family="deepseek_v3"),
    "8-bit latent cache": functools.partial(save_family, family="glm4_moe_lite"),
    "float16 latent cache": functools.partial(save_family, family="deepseek_v3"),
}


def save_quantized(folder, scheme):
    return quantize(save_family(folder, "qwen3_moe", num_heads=8), scheme)


# One for each format of the kernels, and for each way of joining several. They have experts too.
QUANTIZED = {
    scheme: functools.partial(save_quantized, scheme=scheme)
    for scheme in ("fp8 by block", "nvfp4", "awq", "gptq", "gptq in order", "mixed")
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """By name. Those that have an MTP head are also there with it, as (name, "mtp").

    (name, "lora") has its files, and three adapters for it.
    """
    built = {}
    savers = HYBRIDS | FAMILIES | LATENT | QUANTIZED
    for name in (*SHAPES, *savers):
        folder = tmp_path_factory.mktemp("model")
        savers[name](folder) if name in savers else write_checkpoint(folder, **SHAPES[name])
        kv_cache_dtype = "int8" if name.startswith("8-bit") else "auto"
        dtype = "float16" if name.startswith("float16") else "auto"
        model_settings = ModelSettings(str(folder), dtype=dtype, kv_cache_dtype=kv_cache_dtype)
        files = locate_model(model_settings, with_weights=True)
        built[name] = build_model(files, model_settings)
        adapters = [
            write_adapter(folder / str(rank), model_settings.model, rank, rank, EVERYTHING)
            for rank in (3, 8, 17)
        ]
        refs = [refer_to(each.name, str(each), model_settings)[0] for each in adapters]
        built[name, "lora"] = files, refs
        if name in WITH_HEADS:
            built[name, "mtp"] = build_model(files, model_settings, mtp=True)
    return built


@contextlib.contextmanager
def cpu_engine(
    model,
    max_model_len=schedules.MAX_MODEL_LEN,
    pool_tokens=2048,
    num_states=32,
    block_size=16,
    threads=1,
    caching=False,
    disk=None,
    overlaps=False,
    drafting=None,
    draft_model=None,
    quantization=None,
    adapted_files=None,
    most_adapters=None,
    image_options=MappingProxyType({}),
    **scheduling,
):
    """`disk` is "private", or a folder."""
    scheduling = SchedulerSettings(**{"max_num_seqs": 8, **scheduling})
    slots = scheduling.max_num_seqs
    with contextlib.ExitStack() as stack:
        thread_pool = stack.enter_context(contextlib.closing(ThreadPool(threads)))
        shape = StepShape(scheduling.token_budget(max_model_len), slots, block_size, TOKENIZER_SIZE)
        ledger = Ledger(1 << 30, background=False)

        def most_blocks(spec):
            return num_states if isinstance(spec, RecurrentStateSpec) else pool_tokens // block_size

        def load(model, shape):
            runner = CpuRunner(model, thread_pool, shape, quantization)
            pools = [
                PagePool(ledger, PageLayout.for_blocks(size), max_blocks=most_blocks(spec))
                for spec, size in zip(model.cache_specs, runner.block_bytes, strict=True)
            ]
            runner.attach_cache([pool.region for pool in pools])
            runner.load_weights()
            return runner, pools

        model = model.with_max_drafts(drafting.max_draft if drafting else 0)
        runner, pools = load(model, shape)
        adapters = None
        if adapted_files:
            lora = EngineSettings.from_keywords("m", enable_lora=True, max_cpu_loras=most_adapters)
            fitter = LoraFitter(model, adapted_files, lora)
            adapters = AdapterCache(runner.adapter_store(), fitter, lora, ledger)
        regions = [pool.region for pool in pools]
        manager, draft_runner, draft_pools = BlockManager, None, []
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
        if model.mtp_ops:
            draft_runner = runner
        blocks = manager(
            pools,
            model.cache_specs,
            store,
            block_size=block_size,
            max_slots=slots,
            max_model_len=max_model_len,
            enable_prefix_caching=caching,
        )
        if disk and caching:
            managers = {b"model": blocks, b"draft": getattr(blocks, "draft", None)}
            for key, own_pools in ((b"model", pools), (b"draft", draft_pools)):
                if own_pools:
                    sizes = [pool.layout.block_bytes for pool in own_pools]
                    folder = None if disk == "private" else disk
                    tier = attach_disk(managers[key], own_pools, sizes, folder, key=key)
                    stack.callback(tier.close)
        limits = ModelLimits(max_model_len, model.vocab_size, slots, TOKENIZER_SIZE)
        speculator = drafting and drafting.speculator(
            blocks, overlaps, draft_runner, model.vocab_size, settings=scheduling
        )
        parts = {"speculator": speculator, "adapters": adapters}
        parts["step_times"] = erratic_times(scheduling)
        if model.vision is not None:
            parts["images"] = encoder_cache(model, thread_pool, ledger, shape, **image_options)
            stack.callback(lambda: parts["images"].drop_all())
        engine = Engine(runner, blocks, scheduling, limits, **parts)
        yield Driver(engine, blocks)


def leave_on_disk(driver, requests):
    copies = [copy.copy(each) for each in requests]
    for each in copies:
        each.request_id += 1000
    driver.run(*copies)
    driver.blocks.flush(PATIENCE)
    driver.blocks.drop_cached()


@pytest.mark.parametrize(
    "shapes",
    [SHAPES, HYBRIDS, FAMILIES | LATENT, QUANTIZED],
    ids=["attention", "hybrids", "families", "quantized"],
)
@settings(max_examples=60, suppress_health_check=list(HealthCheck))
@given(
    data=st.data(),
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
    num_states=st.sampled_from([32, 1, 3, 6]),
    threads=st.sampled_from([1, 2, 3, 19, 128]),
    caching=st.sampled_from([True, True, False]),
    tier=st.sampled_from([None, "private", "folder"]),
    overlaps=st.booleans(),
    quantization=st.sampled_from([None, "int8", "int4"]),
    seed=st.integers(0, 1000),
)
def test_every_request_gets_its_solo_answer(
    models,
    tmp_path_factory,
    shapes,
    data,
    requests,
    scheduling,
    block_size,
    pool_tokens,
    num_states,
    threads,
    caching,
    tier,
    overlaps,
    quantization,
    seed,
):
    shape = data.draw(st.sampled_from(list(shapes)))
    methods = ["draft_model", "ngram"] + ["mtp"] * (shape in WITH_HEADS)
    drafting = data.draw(any_drafting(methods))
    # A model that drafts for itself is always right, and most others seldom.
    draft_shape = data.draw(st.sampled_from([shape, *shapes, "full"]))
    files, adapters = models[shape, "lora"]
    if data.draw(st.booleans()):
        for each in requests:
            each.adapter = data.draw(st.sampled_from([*adapters, None]))
    with cpu_engine(models[shape], quantization=quantization, adapted_files=files) as alone:
        expected = [alone.run(each)[0] for each in requests]
    under_load = functools.partial(
        cpu_engine,
        models[(shape, "mtp") if drafting and drafting.method == "mtp" else shape],
        pool_tokens=pool_tokens,
        num_states=num_states,
        block_size=block_size,
        threads=threads,
        caching=caching,
        disk=tmp_path_factory.mktemp("prefixes") if tier == "folder" else tier,
        overlaps=overlaps,
        drafting=drafting,
        draft_model=models[draft_shape],
        quantization=quantization,
        adapted_files=files,
        most_adapters=data.draw(st.sampled_from([None, 1, 2])),
        **scheduling,
    )
    if caching and tier == "folder":
        with under_load() as before_restart:
            leave_on_disk(before_restart, requests)
    with under_load() as loaded:
        if caching and tier == "private":
            leave_on_disk(loaded, requests)
        schedules.disturb(loaded, requests, seed)
        event(f"hits on disk: {loaded.engine.stats().disk_hits > 0}")
    assert [loaded.answers[each.request_id] for each in requests] == expected


# Tiles; M-RoPE and deepstack; recurrent state and an MTP head; and tokens that see one another.
WITH_TOWERS = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4_unified")
# The first two have one size, and so the same tokens.
IMAGES = [saved(picture(*size, seed)) for seed, size in enumerate([(40, 24), (40, 24), (9, 70)])]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    """A function, since Hypothesis would print a model's ops without end when a test fails."""

    @functools.cache
    def built(family, mtp=False):
        folder = save_vision_family(tmp_path_factory.mktemp(family), family)
        if mtp:
            add_head(folder, family)
        model_settings = ModelSettings(str(folder))
        return build_model(locate_model(model_settings, with_weights=True), model_settings, mtp=mtp)

    return built


@pytest.mark.parametrize("family", WITH_TOWERS)
@settings(max_examples=4, suppress_health_check=list(HealthCheck))
@given(
    data=st.data(),
    requests=schedules.requests(TOKENIZER_SIZE),
    scheduling=schedules.scheduler_settings(),
    load=st.fixed_dictionaries(
        {
            "block_size": st.sampled_from([16, 32]),
            "pool_tokens": st.sampled_from([288, 2048]),
            "num_states": st.sampled_from([32, 1, 3]),
            "threads": st.sampled_from([1, 3]),
            "caching": st.sampled_from([True, True, False]),
            "disk": st.sampled_from([None, "private"]),
            "overlaps": st.booleans(),
        }
    ),
    most_idle_bytes=st.sampled_from([2**30, 0]),
    seed=st.integers(0, 1000),
)
def test_every_request_with_images_gets_its_solo_answer(
    vision_model, data, family, requests, scheduling, load, most_idle_bytes, seed
):
    model, context = vision_model(family), 288
    for each, random in zip(requests, np.random.default_rng(seed).spawn(8), strict=False):
        at = min(len(each.prompt_token_ids), int(random.choice([0, 15, 33])))
        for number in random.integers(len(IMAGES), size=random.choice([0, 1, 1, 2])):
            at = add_image(each, model.vision.config, IMAGES[number], at)
    tiles = [tile for each in requests for image in each.images for tile in image.tiles]
    least = max((tile.stop - tile.start for tile in tiles), default=1)
    least = least if model.vision.config.is_bidirectional else 1
    least = least if scheduling["enable_chunked_prefill"] else context
    scheduling["max_num_batched_tokens"] = max(scheduling["max_num_batched_tokens"], least)
    drafting = data.draw(
        any_drafting(["mtp"] if family in WITH_HEADS else ["draft_model", "ngram"])
    )
    with cpu_engine(model, context) as alone:
        expected = [alone.run(each)[0] for each in requests]
    with cpu_engine(
        vision_model(family, mtp=True) if drafting and family in WITH_HEADS else model,
        context,
        drafting=drafting,
        draft_model=vision_model("idefics3"),
        image_options={"most_idle_bytes": most_idle_bytes, "in_slices": True},
        **load,
        **scheduling,
    ) as loaded:
        if load["caching"] and load["disk"]:
            leave_on_disk(loaded, requests)
        schedules.disturb(loaded, requests, seed)
        assert not loaded.engine._images.is_in_use
    assert [loaded.answers[each.request_id] for each in requests] == expected


@pytest.mark.parametrize(
    ("shape", "mode"),
    [
        ("full", "recompute"),
        ("full", "swap"),
        ("8-bit cache", "swap"),
        ("qwen3_5", "recompute"),
        ("nemotron_h", "swap"),
    ],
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


@pytest.mark.parametrize("method", ["ngram", "draft_model", "mtp"])
@pytest.mark.parametrize("shape", ["qwen3_5", "nemotron_h"])
def test_a_recurrent_state_takes_back_the_drafts_that_are_rejected(models, shape, method):
    """So few tokens are allowed that any guess may be right. The next turn starts amid drafts."""
    params = {"temperature": 0.7, "seed": 1, "logprobs": 2, "allowed_token_ids": [5, 6, 7]}
    model = models[(shape, "mtp") if method == "mtp" else shape]
    options = {"drafting": Drafting(method), "draft_model": models["lfm3"], "caching": True}
    history = prompt(20, 0, TOKENIZER_SIZE).tolist()
    with cpu_engine(models[shape], 320) as plain, cpu_engine(model, 320, **options) as quick:
        for turn in range(4):
            asked = request(turn, history, max_tokens=70, **params)
            (answer,) = quick.run(asked)
            assert [answer] == plain.run(asked)
            assert answer.num_cached_tokens >= len(history) - 17 or not turn
            history += answer.choices[0].tokens
        counts = quick.engine.stats().drafts
    assert 20 < counts.num_accepted_tokens < counts.num_draft_tokens - 20


@pytest.mark.parametrize("shape", ["qwen3_5", "nemotron_h"])
def test_an_mtp_head_guesses_alike_after_a_hit_a_fork_a_swap_and_any_chunking(models, shape):
    def first_guesses(driver, request_id, n=1, swaps=False):
        """The head's logprob for its first guess at each position, which all of its KV affects."""
        runner, guesses = driver.engine._runner, {}
        submit, collect = runner.submit, runner.collect

        def watch(batch):
            submit(batch)
            if batch.is_mtp and batch.states:
                result = collect()
                runner.collect = lambda: result
                for start, logprob in zip(batch.starts, result.logprobs, strict=True):
                    assert guesses.setdefault(start, logprob) == logprob
            else:
                runner.collect = collect

        runner.submit = watch
        params = {"max_tokens": 30, "n": n, "temperature": 1, "top_k": 1}
        driver.engine.add(request(request_id, prompt(70, 0, TOKENIZER_SIZE), **params))
        while driver.engine.has_work:
            driver.step()
            if swaps and len(guesses) % 5 == 4:
                driver.engine.preempt_all()
        runner.submit, runner.collect = submit, collect
        return guesses

    options = {"drafting": Drafting("mtp"), "caching": True, "preemption_mode": "swap"}
    with cpu_engine(models[shape, "mtp"], **options) as whole:
        expected = first_guesses(whole, 0)
        assert first_guesses(whole, 1, n=2) == expected
        assert whole.answers[1].num_cached_tokens == 64
    with cpu_engine(models[shape, "mtp"], max_num_batched_tokens=9, **options) as chunked:
        assert first_guesses(chunked, 0, swaps=True) == expected
        assert chunked.engine.stats().num_preemptions > 0
    assert len(expected) > 20


def test_unseeded_copies_and_the_choices_of_one_request_all_differ(models):
    copies = [request(index, prompt(9), max_tokens=12, temperature=1, n=2) for index in range(6)]
    with cpu_engine(models["full"]) as driver:
        answers = driver.run(*copies)
    texts = {tuple(choice.tokens) for answer in answers for choice in answer.choices.values()}
    assert len(texts) == 12


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0])
@pytest.mark.parametrize("shape", ["full", "mixed", "qwen3_5"])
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


@pytest.fixture(scope="module")
def pooling_folders(tmp_path_factory):
    """One for each kind of attention and of head."""
    heads = {"bert": "ForSequenceClassification", "modernbert": "ForTokenClassification"}
    folders = {}
    for family in ("bert", "mpnet", "modernbert", "mistral", "gemma"):
        folders[family] = tmp_path_factory.mktemp(family)
        pooling.save_family(folders[family], family, heads.get(family, "Model"))
    return folders


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(
    data=st.data(),
    lengths=st.lists(st.integers(1, 200), min_size=1, max_size=9),
    quantization=st.sampled_from([None, "int8", "int4"]),
    load=st.fixed_dictionaries(
        {
            "num_threads": st.sampled_from([1, 2, 3, 19]),
            "max_num_seqs": st.sampled_from([2, 16]),
            "max_num_batched_tokens": st.sampled_from([50, 2048]),
            "target_step_seconds": st.sampled_from([0, 1e-9]),
        }
    ),
)
def test_every_input_of_a_pooling_model_gets_its_solo_result(
    pooling_folders, data, lengths, quantization, load
):
    folder = pooling_folders[data.draw(st.sampled_from(list(pooling_folders)))]
    inputs = [prompt(length, at, pooling.VOCAB_SIZE) for at, length in enumerate(lengths)]
    common = {"quantization": quantization, "skip_tokenizer_init": True}
    alone, loaded = HostDriver(folder, **common), HostDriver(folder, **common | load)
    with contextlib.closing(alone.host), contextlib.closing(loaded.host):
        task = data.draw(st.sampled_from(alone.limits["a"].pooling.tasks))
        solo = []
        for each in inputs:
            solo.append(alone.pool("a", [each], task))
            alone.run()
        together = loaded.pool("a", inputs, task)
        loaded.pool("a", inputs[::-1], task, use_activation=False)
        loaded.run()
        assert np.array_equal(loaded.rows(together), np.concatenate(list(map(alone.rows, solo))))
