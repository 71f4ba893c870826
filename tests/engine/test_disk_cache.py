"""A prefix that has left memory comes back from disk, with the same bits or not at all."""

import functools
import os
import shutil
import time
import weakref
from contextlib import closing, contextmanager

import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.engine_core.disk_cache import clearing, key
from ebbtide.kv_cache import disk_tier
from ebbtide.memory.disk_store import DiskStore, ReadProgress
from ebbtide.platform.build import code_digest
from ebbtide.weights.content import Stamp
from tests.checkpoints import write_checkpoint
from tests.engine.hosting import Driver
from tests.families import save_family
from tests.kv_cache.on_disk import PATIENCE, segments
from tests.mtp_heads import save_with_head
from tests.server.servers import wait_until
from tests.weights.replacing import overwrite

PROMPT = list(range(5, 106))
CACHED = 96
PARAMS = SamplingParams(temperature=1, seed=1, max_tokens=40, logprobs=5, ignore_eos=True)
SMALL = {"num_threads": 1, "max_model_len": 256, "max_num_seqs": 4}
KINDS = {
    "full": write_checkpoint,
    "sliding": functools.partial(
        write_checkpoint, sliding_window=21, layer_types=["sliding_attention", "full_attention"]
    ),
    "latent": functools.partial(save_family, family="deepseek_v3"),
    "hybrid with an MTP head": functools.partial(save_with_head, family="qwen3_5"),
}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """Or a busy machine's disk would be given up on."""
    monkeypatch.setattr(disk_tier, "LEAST_PATIENCE_SECONDS", PATIENCE)
    monkeypatch.setattr(disk_tier, "UNNOTICED_SECONDS", PATIENCE)


def ask(llm, prompt=PROMPT):
    """Returns the tokens that were cached, and the answer."""
    [output] = llm.generate({"prompt_token_ids": prompt}, PARAMS, use_tqdm=False)
    choice = output.outputs[0]
    return output.num_cached_tokens, (list(choice.token_ids), choice.logprobs)


def ask_once(model, **keywords):
    with LLM(model, **SMALL | keywords) as llm:
        return ask(llm)


def empty_memory(llm):
    llm.sleep()
    llm.wake_up()


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_has_the_same_bits_after_a_pause_and_after_a_restart(tmp_path, kind):
    KINDS[kind](model := tmp_path / "model")
    with LLM(model, enable_prefix_caching=False, **SMALL) as plain:
        _, first = ask(plain)
        next_prompt = [*PROMPT, *first[0], 7]
        _, second = ask(plain, next_prompt)
    with LLM(model, **SMALL) as llm:
        assert ask(llm) == (0, first)
        empty_memory(llm)
        assert ask(llm) == (CACHED, first)
    assert ask_once(model, prefix_cache_dir=tmp_path / "cache") == (0, first)
    with LLM(model, prefix_cache_dir=tmp_path / "cache", **SMALL) as llm:
        cached, answer = ask(llm, next_prompt)
        assert (cached >= CACHED, answer) == (True, second)
        assert ask(llm) == (CACHED, first)
        [stats] = llm._client.call("stats").models.values()
        assert cached <= stats.engine.disk_hits <= stats.engine.prefix_cache_hits == cached + CACHED


def test_the_checkpoint_at_the_end_of_a_hybrids_output_is_kept_but_not_those_before(tmp_path):
    save_family(tmp_path, family="qwen3_5")
    with LLM(tmp_path, speculative_config="off", **SMALL) as llm:
        [output] = llm.generate(PROMPT, SamplingParams(max_tokens=130, ignore_eos=True))
        empty_memory(llm)
        tokens = [*PROMPT, *output.outputs[0].token_ids]
        assert ask(llm, tokens[:210])[0] == CACHED
        assert llm.generate(tokens, SamplingParams(max_tokens=1))[0].num_cached_tokens == 224


def test_other_weights_under_the_same_name_are_a_miss_and_a_copy_of_the_same_a_hit(tmp_path):
    model, kept = tmp_path / "model", {"prefix_cache_dir": tmp_path / "cache"}
    write_checkpoint(model)
    shutil.copytree(model, tmp_path / "original")
    _, first = ask_once(model, **kept)
    data = bytearray((weights := model / "model.safetensors").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 2000] = bytes(2000)
    weights.write_bytes(data)
    assert ask_once(model, **kept) == (0, ask_once(model)[1]) != (0, first)
    shutil.copy(tmp_path / "original" / weights.name, weights)
    assert ask_once(model, **kept) == (CACHED, first)


@pytest.fixture
def twins(tmp_path):
    """Two models that differ only in their weights' values."""
    folders = tmp_path / "model", tmp_path / "other"
    for seed, folder in enumerate(folders):
        write_checkpoint(folder, seed=seed)
    return folders


def test_other_weights_with_the_same_stamp_are_a_miss(twins, tmp_path, monkeypatch):
    """As on read-only images whose file times are all zero."""
    monkeypatch.setattr(Stamp, "of", lambda status: Stamp(1, 1, status.st_size, 0, 0))
    kept = {"served_model_name": "a", "prefix_cache_dir": tmp_path / "cache"}
    assert [ask_once(model, **kept)[0] for model in (*twins, twins[0])] == [0, 0, CACHED]


def test_weights_that_are_replaced_between_finding_and_reading_get_no_old_prefix(twins, tmp_path):
    model, other = twins
    with closing((driver := Driver(model, prefix_cache_dir=tmp_path / "cache")).host) as host:
        driver.add("a", 100, 5)
        driver.run()
        host.sleep()
        host.remove_model("a")
        host.wake_up()
        overwrite(model / "model.safetensors", other / "model.safetensors")
        host.add_model("a", driver.settings, driver.files)
        again = driver.add("a", 100, 5)
        driver.run()
        assert driver.cached[again] == 0
        host.reset_prefix_cache()
        host.sleep()
        assert segments(tmp_path / "cache") == []


def test_the_file_of_a_replaced_or_closed_model_is_given_back(twins, tmp_path):
    def open_files():
        links = (os.path.realpath(each.path) for each in os.scandir("/proc/self/fd"))
        return sum(link.startswith(str(tmp_path)) and link.endswith("(deleted)") for link in links)

    model, other = twins
    with LLM(model, swap_dir=tmp_path, **SMALL) as llm:
        ask(llm)
        [blocks] = (weakref.ref(each.blocks) for each in llm._client.core._models.values())
        llm.sleep()
        overwrite(model / "model.safetensors", other / "model.safetensors")
        llm.wake_up()
        wait_until(lambda: open_files() == 1, "the file to be closed")
        assert blocks() is None
    wait_until(lambda: open_files() == 0, "the file to be closed")


def test_whatever_changes_the_bits_changes_the_key(tiny_llama, tmp_path, monkeypatch):
    cached_with = functools.partial(ask_once, tiny_llama, prefix_cache_dir=tmp_path)
    changes = [
        {},
        {"quantization": "int8"},
        {"kv_cache_dtype": "int8"},
        {"hf_overrides": {"rms_norm_eps": 0.01}},
        {"load_format": "dummy"},
        {"load_format": "dummy", "seed": 1},
    ]
    assert [cached_with(**each)[0] for each in changes] == [0] * len(changes)
    with monkeypatch.context() as patch:
        patch.setattr(key, "build_digest", lambda: "another build")
        assert cached_with()[0] == 0
    monkeypatch.setattr(key, "hash_file", None)  # the folder knows the digest by now
    assert cached_with(seed=1, num_threads=2, max_num_batched_tokens=32)[0] == CACHED
    monkeypatch.setenv("EBBTIDE_ISA", "portable")
    assert cached_with()[0] == 0


def test_the_builds_digest_follows_its_files_and_distrusts_one_changed_while_running(tmp_path):
    files = [tmp_path / "kernels.so", tmp_path / "rope.py"]
    for path in files:
        path.write_bytes(b"one")
    before = code_digest(files, time.time_ns())
    assert code_digest(files, time.time_ns()) == before
    assert len({before, code_digest(files, 0), code_digest(files, 0)}) == 3
    files[0].write_bytes(b"two")
    assert code_digest(files, time.time_ns()) != before


@pytest.mark.parametrize("in_folder", [False, True])
def test_a_reset_clears_the_disk_too(tiny_llama, tmp_path, in_folder):
    with LLM(tiny_llama, prefix_cache_dir=tmp_path if in_folder else None, **SMALL) as llm:
        ask(llm)
        empty_memory(llm)
        assert bool(segments(tmp_path)) == in_folder
        llm.reset_prefix_cache()
        empty_memory(llm)
        assert (segments(tmp_path), ask(llm)[0]) == ([], 0)


def test_a_reset_on_a_slow_disk_holds_up_no_step(tiny_llama, monkeypatch):
    monkeypatch.setattr(clearing, "_MOST_SECONDS", PATIENCE)
    with closing((driver := Driver(tiny_llama, serving=True)).host) as host:
        with monkeypatch.context() as patch:
            patch.setattr(DiskStore, "flush", lambda _, seconds: time.sleep(seconds))
            reset = host.reset_prefix_cache()
            request = driver.add("a", 100, 5)
            driver.run(until=lambda: request in driver.reasons)
            assert not reset.done()
        driver.run()
        assert reset.result() is True


def test_no_disk_space_turns_the_tier_off_and_a_folder_then_gets_a_notice(
    tiny_llama, tmp_path, caplog
):
    keywords = {"prefix_cache_dir": tmp_path / "cache", "prefix_cache_disk_space": 0}
    with LLM(tiny_llama, **SMALL | keywords) as llm:
        ask(llm)
        empty_memory(llm)
        assert ask(llm)[0] == 0
    assert "prefix_cache_dir" in caplog.text
    assert not (tmp_path / "cache").exists()


def test_a_draft_models_prefix_comes_back_too(tiny_llama, tmp_path):
    drafts = {"model": str(tiny_llama), "num_speculative_tokens": 3, "adaptive": False}
    keywords = {"speculative_config": drafts, "prefix_cache_dir": tmp_path}
    _, first = ask_once(tiny_llama, **keywords)
    with LLM(tiny_llama, **SMALL | keywords) as llm:
        [model] = llm._client.core._models.values()
        draft_store = model.blocks.draft.disk.store
        while draft_store.is_opening:
            time.sleep(0.01)
        assert ask(llm) == (CACHED, first)
        assert draft_store.stats().read_bytes > 0


@contextmanager
def hanging_reads(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(DiskStore, "progress", lambda *_, **__: ReadProgress(False, 0, 0))
        yield


@pytest.fixture
def paused(tiny_llama):
    """Two models. The first has computed a prompt, which is now only on disk."""
    driver = Driver(tiny_llama, "ab", max_model_len=256)
    with closing(driver.host):
        driver.first = driver.add("a", 100, 5)
        driver.run()
        driver.host.sleep()
        driver.host.wake_up()
        yield driver


def test_a_read_holds_up_no_other_request_and_those_that_share_it_read_once(paused, monkeypatch):
    with hanging_reads(monkeypatch):
        waiting = [paused.add("a", 100, 5) for _ in range(2)]
        others = [paused.add(name, 30, 100, prompt_seed=1) for name in "ab"]
        paused.run(until=lambda: all(each in paused.reasons for each in others))
        for _ in range(520):  # more than a model without memory would get
            paused.step()
        assert not any(each in paused.cached or each in paused.reasons for each in waiting)
    paused.run()
    assert [paused.tokens[each] for each in waiting] == [paused.tokens[paused.first]] * 2
    assert [paused.cached[each] for each in waiting] == [CACHED] * 2
    assert paused.model().engine.disk_hits == CACHED


def test_a_short_prompt_does_not_wait_for_a_long_read_that_begins_with_it(paused, monkeypatch):
    progress = DiskStore.progress

    def hang_the_first(store, read, **options):
        return progress(store, read, **options) if read else ReadProgress(False, 0, 0)

    monkeypatch.setattr(DiskStore, "progress", hang_the_first)
    long, short = paused.add("a", 100, 5), paused.add("a", 20, 5)
    paused.run(until=lambda: short in paused.reasons, most_steps=5000)
    assert (paused.cached[short], long in paused.cached) == (16, False)
    monkeypatch.setattr(DiskStore, "progress", progress)
    paused.run()
    assert (paused.cached[long], paused.tokens[long]) == (CACHED, paused.tokens[paused.first])


def test_a_disk_that_hangs_is_given_up_on_and_the_prompt_is_computed(paused, monkeypatch):
    monkeypatch.setattr(disk_tier, "LEAST_PATIENCE_SECONDS", 0.01)
    with hanging_reads(monkeypatch):
        again = paused.add("a", 100, 5)
        paused.run()
    assert (paused.cached[again], paused.tokens[again]) == (0, paused.tokens[paused.first])


def test_a_request_that_is_aborted_while_it_is_read_holds_nothing(paused, monkeypatch):
    with hanging_reads(monkeypatch):
        again = paused.add("a", 100, 5)
        paused.step()
        assert paused.model().kv_pages["live"] > 0
        paused.host.abort(again)
        paused.run()
    assert (paused.reasons[again], paused.model().kv_pages["live"]) == ("abort", 0)
