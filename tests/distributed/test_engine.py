"""An engine on two ranks: the same answer under any load, and memory that follows it on both."""

import dataclasses
import os
import re
import shutil
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import psutil
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cpu.lora import CpuAdapterStore
from ebbtide.backends.cpu.runner import CpuRunner
from ebbtide.distributed.collectives import TorchTpGroup
from ebbtide.kv_cache import disk_tier
from ebbtide.lora.locate import refer_to
from ebbtide.sampling_params import BeamSearchParams, StructuredOutputsParams
from ebbtide.types.errors import EngineDeadError, ModelLoadError
from ebbtide.types.sizes import MIB
from ebbtide.weights.files import locate_model
from tests.adapters import write_adapter
from tests.checkpoints import write_checkpoint
from tests.distributed.ranks import has_ended, new_ranks
from tests.engine.hosting import KV_BYTES_PER_TOKEN, Driver, Gate, write_kv_heavy_model
from tests.mtp_heads import save_with_head
from tests.server.servers import wait_until
from tests.weights.replacing import overwrite

pytestmark = pytest.mark.usefixtures("frozen_heap")  # removing a model collects

PLAIN = {"speculative_config": "off", "max_model_len": 4096}
# The usual KV for each token, in half the layers: the ranks' exchanges are most of a step.
SHAPE = {"num_hidden_layers": 2, "num_attention_heads": 16, "num_key_value_heads": 16}
SHAPE |= {"max_position_embeddings": 4096}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = write_kv_heavy_model(tmp_path_factory.mktemp("model"), **SHAPE)
    with new_ranks() as others:
        driver = Driver(folder, "", tensor_parallel_size=2, num_threads=2, **PLAIN)
    with closing(driver.host):
        (driver.other_rank,) = others
        yield driver
    assert has_ended(driver.other_rank)


@contextmanager
def hosted(driver, name="a", **keywords):
    usual = {"model": driver.settings.model.model, "max_num_batched_tokens": 128, "max_num_seqs": 8}
    settings = driver.settings.for_another_model(usual | PLAIN | keywords)
    driver.host.add_model(name, settings, locate_model(settings.model, with_weights=True))
    try:
        yield
    finally:
        driver.host.remove_model(name)
        driver.run()


def requests(driver, one_at_a_time=False):
    """Three prompts, of which two begin alike, and choices that fork inside a block."""
    cases = [(70, 0, {}), (50, 1, {"n": 2}), (90, 0, {"repetition_penalty": 1.3})]
    ids = []
    for length, seed, params in cases:
        ids.append(driver.add("a", length, 30, seed, temperature=1.0, seed=3, **params))
        if one_at_a_time:
            driver.run()
    driver.run()
    return [sorted(driver.tokens[each]) for each in ids]  # the choices' tokens come in any order


@pytest.fixture(scope="module")
def alone(shared):
    with hosted(shared, enable_prefix_caching=False):
        return requests(shared, one_at_a_time=True)


def test_a_prefix_on_disk_is_a_hit_only_if_every_rank_has_its_part(
    shared, alone, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk_tier, "LEAST_PATIENCE_SECONDS", 60)
    monkeypatch.setattr(disk_tier, "UNNOTICED_SECONDS", 60)

    def disk_hits(**keywords):
        with hosted(shared, **keywords):
            assert requests(shared, one_at_a_time=True) == alone
            shared.host.sleep()
            shared.host.wake_up()
            before = shared.model().engine.disk_hits
            assert requests(shared) == alone
            assert shared.model().engine.disk_hits - before == 80 + 48
            return before

    assert disk_hits() == disk_hits(prefix_cache_dir=tmp_path) == 0
    assert disk_hits(prefix_cache_dir=tmp_path) == 80 + 48
    ranks = {path.name.partition("-")[0] for path in tmp_path.glob("*.kv")}
    assert len(ranks) == 2
    for rank in ranks:
        for path in tmp_path.glob(f"{rank}-*"):
            path.unlink()
        assert disk_hits(prefix_cache_dir=tmp_path) == 0


@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_prefix_hits_forks_and_preemption_change_no_token(shared, alone, mode):
    scarce = {"num_gpu_blocks_override": 12, "max_model_len": 128, "max_num_batched_tokens": 40}
    with hosted(shared, preemption_mode=mode, **scarce):
        assert requests(shared) == alone == requests(shared)
        stats = shared.model().engine
    assert stats.num_preemptions > 0
    assert stats.prefix_cache_hits > 0


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h"])
def test_a_hybrid_has_its_hits_forks_swap_and_mtp_head_on_both_ranks(shared, tmp_path, family):
    hybrid = {"model": str(save_with_head(tmp_path, family, num_heads=8)), "max_model_len": 128}
    with hosted(shared, enable_prefix_caching=False, **hybrid):
        alone = requests(shared, one_at_a_time=True)
    scarce = {
        "num_gpu_blocks_override": 12,
        "max_num_batched_tokens": 40,
        "preemption_mode": "swap",
    }
    with hosted(shared, speculative_config={"adaptive": False}, **hybrid, **scarce):
        assert requests(shared) == alone == requests(shared)
        stats = shared.model().engine
    assert min(stats.num_preemptions, stats.prefix_cache_hits, stats.drafts.num_drafts) > 0
    assert len(stats.drafts.accepted_by_position) == 4


def test_a_swap_file_that_only_one_rank_can_write_is_given_up(shared, alone, tmp_path):
    scarce = {"num_gpu_blocks_override": 12, "max_model_len": 128}
    limits = shared.other_rank.rlimit(psutil.RLIMIT_FSIZE)
    shared.other_rank.rlimit(psutil.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with hosted(shared, preemption_mode="swap", swap_dir=str(tmp_path), **scarce):
            assert requests(shared) == alone
            assert shared.model().engine.num_preemptions > 0
    finally:
        shared.other_rank.rlimit(psutil.RLIMIT_FSIZE, limits)


def test_a_draft_runs_whole_on_rank_0_whatever_its_heads(shared, alone, tmp_path):
    odd = write_checkpoint(tmp_path, hidden_size=48, num_attention_heads=3, num_key_value_heads=1)
    for draft in (odd, shared.settings.model.model):
        config = {"model": str(draft), "num_speculative_tokens": 3, "adaptive": False}
        with hosted(shared, speculative_config=config):
            assert requests(shared) == alone
            assert shared.model().engine.drafts.num_draft_tokens > 0


def test_models_go_on_side_by_side_after_a_sleep_in_mid_answer(shared, alone):
    with hosted(shared, "a"), hosted(shared, "b", quantization="int8"):
        other = shared.add("b", 40, 20)
        first = shared.add("a", 70, 30, 0, temperature=1.0, seed=3)
        shared.run(until=lambda: len(shared.tokens[first]) == 5)
        shared.host.sleep(level=1, mode="keep")
        shared.host.wake_up()
        shared.run()
    assert sorted(shared.tokens[first]) == alone[0]
    assert len(shared.tokens[other]) == 20


def test_the_other_rank_holds_and_gives_back_its_half_of_the_cache(shared):
    def resident():
        shared.host.maintain()
        return shared.other_rank.memory_info().rss

    with hosted(shared, max_num_batched_tokens=512):
        idle = resident()
        for seed in range(40):
            shared.add("a", 128, 1, seed)
        shared.run()
        half = 40 * 128 * KV_BYTES_PER_TOKEN // 2
        assert shared.model().kv_pages["cached"] == pytest.approx(2 * half, rel=0.1)
        assert half - 8 * MIB < resident() - idle < half + 32 * MIB
        shared.host.reset_prefix_cache()
        wait_until(lambda: resident() - idle < 16 * MIB, "the pages to be given back")


def test_a_step_that_is_interrupted_is_left_by_both_ranks(shared, alone):
    with hosted(shared, max_num_batched_tokens=4000):
        request, progress = shared.add("a", 4000, 1), shared.host._backend.progress

        def interrupt():
            wait_until(lambda: shared.host._backend.progress > progress)
            shared.host.set_interrupted(True)

        thread = threading.Thread(target=interrupt)
        thread.start()
        shared.run()
        thread.join()
        shared.host.set_interrupted(False)
        assert shared.reasons[request] == "abort"
        assert requests(shared) == alone


def test_both_ranks_leave_a_step_that_is_interrupted_just_before_its_mtp_head(
    shared, tmp_path, monkeypatch
):
    gather = TorchTpGroup.gather

    def interrupt_after(*arguments):
        gather(*arguments)  # the last exchange of the model's own pass
        shared.host.set_interrupted(True)

    folder = save_with_head(tmp_path, "qwen3_5", num_heads=8)
    with hosted(shared, model=str(folder), max_model_len=128, speculative_config={"method": "mtp"}):
        before = requests(shared)
        with monkeypatch.context() as patch:
            patch.setattr(TorchTpGroup, "gather", interrupt_after)
            request = shared.add("a", 20, 5)
            shared.run()
        shared.host.set_interrupted(False)
        assert shared.reasons[request] == "abort"
        assert requests(shared) == before


def test_a_model_that_differs_on_another_rank_is_refused_and_costs_nothing(
    shared, alone, tiny_llama
):
    elsewhere = dataclasses.replace(shared.settings.model, model=str(tiny_llama))
    settings = dataclasses.replace(
        shared.settings, model=dataclasses.replace(elsewhere, max_model_len=64)
    )
    with pytest.raises(ModelLoadError, match=r"rank 1: its copy of .* differs from rank 0's"):
        shared.host.add_model("a", settings, shared.files)
    with hosted(shared):
        assert requests(shared) == alone


def test_both_ranks_follow_the_content_of_their_files(shared, alone, tmp_path):
    weights = shared.files.weight_files[0]
    served = write_kv_heavy_model(tmp_path / "served", **SHAPE, seed=1)
    copy = shutil.copy(served / weights.name, tmp_path)
    with hosted(shared, model=str(served)):
        before = requests(shared)
        shared.host._models["a"].unload()
        overwrite(served / weights.name, Path(copy))
        request = shared.add("a", 70, 1)
        shared.run()
        assert shared.cached[request] == 64
        shared.host._models["a"].unload()
        overwrite(served / weights.name, weights)
        assert requests(shared) == alone != before


def test_steps_go_on_while_ranks_load_weights_or_an_adapter(shared, alone, tmp_path, monkeypatch):
    """The steps are bounded by time too."""
    folder = write_adapter(tmp_path, shared.settings.model.model)
    adapter, _ = refer_to("x", str(folder), shared.settings.model)
    with hosted(shared, target_step_seconds=0.002), hosted(shared, "b", enable_lora=True):
        expected = shared.add("b", 20, 10, adapter=adapter)
        shared.run()
        shared.host._models["b"].unload()
        with monkeypatch.context() as patch:
            patch.setattr(shared.host._background, "threaded", True)
            with Gate(CpuAdapterStore, "load") as second:
                with Gate(CpuRunner, "load_weights") as first:
                    adapted = shared.add("b", 20, 10, adapter=adapter)
                    shared.run(until=first.is_reached)
                    during = shared.add("a", 70, 30)
                    shared.run(until=lambda: during in shared.reasons)
                shared.run(until=second.is_reached)
                later = shared.add("a", 70, 30)
                shared.run(until=lambda: later in shared.reasons)
            shared.run()
        assert shared.tokens[adapted] == shared.tokens[expected]
        assert shared.tokens[during] == shared.tokens[later]
        assert requests(shared) == alone


def test_each_rank_has_its_own_cores_and_listens_on_loopback_alone(shared):
    allowed = os.sched_getaffinity(0)
    assert set(shared.other_rank.cpu_affinity()) < allowed or len(allowed) == 1
    assert shared.host._backend.placement.cpus | set(shared.other_rank.cpu_affinity()) == allowed
    assert {each.laddr.ip for each in shared.other_rank.net_connections()} == {"127.0.0.1"}


def test_an_llm_has_grammars_and_beams_and_fails_when_a_rank_is_killed(tiny_llama):
    def results(llm):
        grammar = StructuredOutputsParams(regex="( red| blue){4}")
        params = SamplingParams(temperature=0, max_tokens=30, structured_outputs=grammar)
        (constrained,) = llm.generate("Hello", params, use_tqdm=False)
        (beams,) = llm.beam_search([{"prompt": " red" * 14}], BeamSearchParams(3, max_tokens=6))
        return constrained.outputs[0].text, [beam.tokens for beam in beams.sequences]

    with LLM(tiny_llama) as whole:
        expected = results(whole)
    assert re.fullmatch("( red| blue){4}", expected[0])
    with new_ranks() as others:
        llm = LLM(tiny_llama, tensor_parallel_size=2)
    with llm:
        assert results(llm) == expected
        others[0].kill()
        with pytest.raises(EngineDeadError, match=r"rank 1 has ended: it was killed \(SIGKILL\)"):
            llm.generate("Hello", use_tqdm=False)
    assert not others[0].is_running()
