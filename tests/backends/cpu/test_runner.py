"""The CPU runner on every instruction set that this machine has, with no scheduler above it."""

import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest
from scipy import special, stats

from ebbtide._kernels import supported_kernels
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.platform.system import resident_bytes
from ebbtide.types.errors import EbbtideError, SettingsError
from ebbtide.types.step import SamplerSpec, StepInterrupted
from ebbtide.weights.files import locate_model
from tests.checkpoints import write_checkpoint

INSTRUCTION_SETS = [kernels.name for kernels in supported_kernels()]
LENGTH = 290  # more than one span of attention
TOKENS = np.random.default_rng(0).integers(300, size=LENGTH)


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("EBBTIDE_ISA", request.param)
    return request.param


@pytest.fixture(scope="module")
def odd_llama(tmp_path_factory):
    return write_checkpoint(
        tmp_path_factory.mktemp("odd"),
        hidden_size=77,
        intermediate_size=133,
        num_attention_heads=7,
        num_key_value_heads=1,
        head_dim=22,
        attention_bias=True,
        mlp_bias=True,
    )


def model_of(folder, **keywords):
    settings = ModelSettings(str(folder), **keywords)
    return build_model(locate_model(settings, with_weights=True), settings)


def rig_of(folder, num_threads=2, block_size=16, **keywords):
    shape = StepShape(2 * LENGTH, max_slots=2, block_size=block_size, max_top_logprobs=0)
    rig = Standalone(model_of(folder, **keywords), num_threads, shape, LENGTH)
    rig.tables.tokens[:, :LENGTH] = TOKENS
    for region in rig.regions:
        region.memory.fill(0xFF)  # NaN
    return rig


def all_logits(rig):
    return rig.runner.logits_of(rig.batch([Chunk(0, 0, LENGTH, LENGTH)]))


def test_every_instruction_set_matches_transformers(odd_llama, instruction_set):
    import torch
    from transformers import AutoModelForCausalLM

    theirs = AutoModelForCausalLM.from_pretrained(odd_llama, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor(TOKENS[None])).logits[0].numpy()
    rig = rig_of(odd_llama)
    assert rig.runner.instruction_set == instruction_set
    assert np.abs(all_logits(rig) - expected).mean() < 0.015 * expected.std()


def test_an_8_bit_cache_changes_the_logits_a_little(odd_llama, instruction_set):
    exact = all_logits(rig_of(odd_llama))
    error = np.abs(all_logits(rig_of(odd_llama, kv_cache_dtype="int8")) - exact).mean()
    assert 0 < error < 0.03 * exact.std()


@pytest.mark.parametrize(
    ("num_threads", "block_size", "dtype"),
    [(2, 32, "auto"), (5, 128, "auto"), (3, 64, "int8"), (128, 16, "auto")],
)
def test_logits_do_not_depend_on_how_the_work_is_cut(
    odd_llama, instruction_set, num_threads, block_size, dtype
):
    expected = all_logits(rig_of(odd_llama, num_threads=1, kv_cache_dtype=dtype))
    rig = rig_of(odd_llama, num_threads, block_size, kv_cache_dtype=dtype)
    start = 0
    for length in [1, 2, 13, 200, 7, 30, *[1] * 37]:
        outputs = min(length, 3)
        neighbour = [Chunk(1, 0, 1 + start % 50, 0)] if start % 2 else []
        logits = rig.runner.logits_of(rig.batch([*neighbour, Chunk(0, start, length, outputs)]))
        start += length
        np.testing.assert_array_equal(logits, expected[start - outputs : start])


def test_draws_follow_the_softmax_of_the_logits(odd_llama, instruction_set):
    rig = rig_of(odd_llama)
    batch = rig.batch([Chunk(0, 0, 3)])
    probabilities = special.softmax(rig.runner.logits_of(batch)[0].astype(np.float64) / 1.3)
    draws = []
    for seed in range(6000):
        batch.new_samplers = [(0, SamplerSpec(prompt_len=3, seed=seed, temperature=1.3))]
        rig.runner.submit(batch)
        draws.append(rig.runner.collect().token_ids[0])
    counts = np.bincount(draws, minlength=len(probabilities))
    expected = probabilities * len(draws)
    rare = expected < 5
    observed = [*counts[~rare], counts[rare].sum()]
    assert stats.chisquare(observed, [*expected[~rare], expected[rare].sum()]).pvalue > 1e-3


def test_weights_that_come_back_give_the_same_logits(odd_llama):
    rig = rig_of(odd_llama)
    before = all_logits(rig)
    rig.runner.unload_weights()
    with pytest.raises(RuntimeError, match="not loaded"):
        all_logits(rig)
    rig.runner.load_weights()
    np.testing.assert_array_equal(all_logits(rig), before)


def test_memory_is_taken_at_load_and_given_back_at_unload(smol_135m):
    model = model_of(smol_135m)
    slack = 24 << 20
    before = resident_bytes()
    runner = CpuRunner(model, ThreadPool(2), StepShape(2048, 128, 16, 20))
    assert resident_bytes() - before < slack
    runner.load_weights()
    assert abs(resident_bytes() - before - runner.weight_bytes) < slack
    runner.unload_weights()
    assert resident_bytes() - before < slack


def test_a_runner_is_freed_without_the_collector(odd_llama):
    gc.disable()
    try:
        rig = rig_of(odd_llama)
        all_logits(rig)
        weights = weakref.ref(rig.runner._weights)
        del rig
        assert weights() is None
    finally:
        gc.enable()


def test_a_file_cut_short_after_it_was_opened_fails_the_load(tmp_path):
    runner = CpuRunner(model_of(write_checkpoint(tmp_path)), ThreadPool(2), StepShape(16, 1, 16, 0))
    with (tmp_path / "model.safetensors").open("r+b") as file:
        file.truncate(5000)
    with pytest.raises(EbbtideError, match=r"model\.safetensors"):
        runner.load_weights()


def test_a_batch_that_names_a_block_outside_the_cache_is_refused(odd_llama):
    rig = rig_of(odd_llama)
    batch = rig.batch([Chunk(0, 0, 20)])
    blocks = np.full_like(rig.tables.blocks[0], 1 << 20)
    with pytest.raises(ValueError, match="block id"):
        rig.runner.submit(replace(batch, tables=replace(rig.tables, blocks=(blocks,))))


def test_an_interrupted_step_gives_up_and_the_runner_goes_on(odd_llama):
    rig = rig_of(odd_llama)
    expected = all_logits(rig)
    rig.pool.interrupted = True
    with pytest.raises(StepInterrupted):
        all_logits(rig)
    rig.pool.interrupted = False
    np.testing.assert_array_equal(all_logits(rig), expected)


def test_the_best_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("EBBTIDE_ISA", raising=False)
    assert choose_kernels().name == INSTRUCTION_SETS[-1]
    monkeypatch.setenv("EBBTIDE_ISA", " Portable ")
    assert choose_kernels().name == "portable"


def test_an_instruction_set_that_the_cpu_lacks_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("EBBTIDE_ISA", "altivec")
    with pytest.raises(SettingsError, match=r"'altivec'.*portable"):
        choose_kernels()
