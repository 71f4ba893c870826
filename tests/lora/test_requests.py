"""`lora_request` in Python, and adapters in the cache, the queue and the memory budget."""

import asyncio
import shutil
import time

import numpy as np
import pytest

from ebbtide import (
    LLM,
    AsyncEngineArgs,
    AsyncLLMEngine,
    BeamSearchParams,
    InvalidRequestError,
    ModelLoadError,
    SamplingParams,
    SettingsError,
)
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.lora.locate import refer_to
from ebbtide.lora.request import LoRARequest
from ebbtide.scheduler.waiting import PATIENCE
from ebbtide.types.sizes import MIB
from tests.adapters import EVERYTHING, write_adapter
from tests.checkpoints import write_checkpoint
from tests.config.command_line import serve_settings
from tests.scheduler.toy import request

GREEDY = SamplingParams(temperature=0, max_tokens=12, logprobs=1, ignore_eos=True)
TEXT = "the red cat and the blue cat of the green world is " * 6


@pytest.fixture(scope="module")
def adapters(tiny_llama, tmp_path_factory):
    folders = [
        write_adapter(tmp_path_factory.mktemp("adapter"), tiny_llama, rank, rank, EVERYTHING)
        for rank in (2, 8, 40)
    ]
    return [LoRARequest(f"a{index}", 1 + index, each) for index, each in enumerate(folders)]


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, enable_lora=True) as llm:
        yield llm


def run(llm, adapter, prompts=TEXT):
    return llm.generate(prompts, GREEDY, lora_request=adapter, use_tqdm=False)


def test_the_base_gives_the_bits_of_an_engine_without_lora(llm, tiny_llama, adapters):
    *own, base = run(llm, [*adapters, None], [TEXT] * 4)
    with LLM(tiny_llama) as plain:
        assert run(plain, None)[0].outputs == base.outputs
        with pytest.raises(InvalidRequestError, match="enable_lora"):
            run(plain, adapters[0])
    assert [each.lora_request for each in (*own, base)] == [*adapters, None]
    assert len({each.outputs[0].cumulative_logprob for each in (*own, base)}) == 4


def test_chats_streams_beams_and_the_async_engine_use_the_adapter(llm, tiny_llama, adapters):
    adapter, messages = adapters[1], [{"role": "user", "content": "Hello"}]
    [chat] = llm.chat(messages, GREEDY, False, lora_request=adapter)
    [expected] = run(llm, adapter, [chat.prompt_token_ids])[0].outputs
    assert chat.outputs[0].token_ids == expected.token_ids
    assert run(llm, None, [chat.prompt_token_ids])[0].outputs[0].token_ids != expected.token_ids
    for deltas in (
        llm.stream_chat(messages, GREEDY, lora_request=adapter),
        llm.stream(chat.prompt_token_ids, GREEDY, lora_request=adapter),
    ):
        assert [id_ for each in deltas for id_ in each.outputs[0].token_ids] == expected.token_ids
    search = BeamSearchParams(1, 12, ignore_eos=True)
    [beams] = llm.beam_search([chat.prompt_token_ids], search, adapter)
    assert beams.sequences[0].tokens[-12:] == expected.token_ids

    async def ask(engine):
        assert await engine.add_lora(adapters[0])
        with pytest.raises(ModelLoadError, match="absent"):
            await engine.add_lora(LoRARequest("absent", 9, "absent"))
        outputs = engine.generate(chat.prompt_token_ids, GREEDY, "0", lora_request=adapter)
        last = [each async for each in outputs][-1]
        assert (last.lora_request, await engine.list_loras()) == (adapter, {1, 2})
        assert [await engine.remove_lora(1) for _ in range(2)] == [True, False]
        assert await engine.list_loras() == {2}
        return last.outputs[0]

    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(tiny_llama, enable_lora=True))
    try:
        assert asyncio.run(ask(engine)) == expected
    finally:
        engine.shutdown()


def test_cached_prefixes_go_by_an_adapters_content(llm, tiny_llama, adapters, tmp_path):
    llm.reset_prefix_cache()
    own = LoRARequest("own", 1, write_adapter(tmp_path / "own", tiny_llama, seed=1))
    copy = LoRARequest("copy", 2, shutil.copytree(own.path, tmp_path / "copy"))
    hits = [run(llm, each)[0].num_cached_tokens > 0 for each in (None, own, own, copy, adapters[0])]
    assert hits == [False, False, True, True, False]
    [before] = run(llm, own)
    write_adapter(own.path, tiny_llama, seed=2)
    [after] = run(llm, own)
    assert after.num_cached_tokens == 0
    assert after.outputs != before.outputs


def test_a_relative_path_follows_the_working_directory(llm, tiny_llama, tmp_path, monkeypatch):
    for seed in (3, 4):
        folder = write_adapter(tmp_path / str(seed) / "adapter", tiny_llama, seed=seed)
        monkeypatch.chdir(folder.parent)
        [expected] = run(llm, LoRARequest("whole", 1, folder))
        assert run(llm, LoRARequest("relative", 2, "adapter"))[0].outputs == expected.outputs


def test_an_adapter_whose_files_are_gone_serves_until_it_must_be_read(llm, tiny_llama, tmp_path):
    gone = LoRARequest("gone", 1, write_adapter(tmp_path / "gone", tiny_llama, seed=7))
    [expected] = run(llm, gone)
    shutil.rmtree(gone.path)
    assert run(llm, gone)[0].outputs == expected.outputs
    llm.sleep()
    llm.wake_up()
    failed, other = run(llm, [gone, None], [TEXT] * 2)
    assert failed.outputs[0].finish_reason == "error"
    assert "adapter 'gone'" in failed.outputs[0].stop_reason
    assert other.outputs[0].finish_reason == "length"


class Host:
    """An engine that is stepped by hand."""

    def __init__(self, model, **keywords):
        usual = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "speculative_config": "off"}
        self.settings = EngineSettings.from_keywords(model, enable_lora=True, **usual | keywords)
        self.core = EngineCore(self.settings)
        self.core.add_model("m", self.settings)
        self.num_added = 0
        self.finished = []

    def ref(self, folder):
        ref, _ = refer_to(folder.name, str(folder), self.settings.model)
        self.core.check_adapter("m", ref)
        return ref

    def add(self, ref, length=20, max_tokens=4):
        tokens = np.random.default_rng(self.num_added).integers(3, 300, length)
        added = request(self.num_added, tokens, max_tokens=max_tokens)
        added.adapter = ref
        self.core.add("m", added)
        self.num_added += 1
        return added.request_id

    def step(self):
        for end in (end for outputs in self.core.step() for end in outputs.finished):
            assert end.reason == "length", end
            self.finished.append(end.request_id)
        stats = self.core.stats()
        assert stats.charged <= stats.limit
        return stats.models["m"]


@pytest.fixture
def host():
    made = []
    yield lambda *args, **keywords: made.append(Host(*args, **keywords)) or made[-1]
    for each in made:
        each.core.close()


def test_under_max_loras_others_pass_a_waiting_adapter_but_not_for_ever(host, tiny_llama, tmp_path):
    host = host(tiny_llama, max_loras=1, max_cpu_loras=1)
    busy, rare = (host.ref(write_adapter(tmp_path / str(n), tiny_llama, seed=n)) for n in (0, 1))
    host.add(busy)
    waiting = host.add(rare)
    for _ in range(4 * PATIENCE):
        host.add(busy)
        stats = host.step()
        assert len(stats.engine.lora.running) <= 1 >= stats.adapters.num_loaded
    assert 4 < host.finished.index(waiting) <= PATIENCE + 1


def test_idle_adapters_make_way_for_a_long_sequence_and_go_with_time(host, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "num_key_value_heads": 4, "max_position_embeddings": 4096}
    base = write_checkpoint(tmp_path / "base", **sizes)
    host = host(base)
    limit = host.core.set_memory_limit(host.core.plan.least_limit + MIB)
    refs = [host.ref(write_adapter(tmp_path / str(n), base, 32, n)) for n in range(16)]
    with pytest.raises(ModelLoadError, match=r"needs .* Raise --memory-limit"):
        host.ref(write_adapter(tmp_path / "huge", base, 512))

    def finish():
        while host.core.has_work:
            stats = host.step()
        return stats

    for ref in refs:
        host.add(ref)
    crowded = finish()
    host.add(refs[0], length=4090)
    assert finish().adapters.num_loaded < crowded.adapters.num_loaded

    host.core.set_memory_limit(limit + 64 * MIB)
    for ref in refs:
        host.add(ref)
    assert finish().adapters.num_loaded == len(refs)
    shutil.rmtree(refs[3].folder)
    later = time.monotonic() + 61
    monkeypatch.setattr(time, "monotonic", lambda: later)
    host.core.maintain()
    assert host.step().adapters.num_loaded == 1  # it could not be read again
    host.core.sleep()
    assert not any("adapters" in account for account in host.core.budget.ledger.charges)


def test_lora_modules_are_read_in_both_of_vllms_forms():
    as_json = '{"name": "b=c", "path": "org/b", "base_model_name": "m"}'
    [settings] = serve_settings(f"m --enable-lora --lora-modules a=/x=y '{as_json}'").models
    assert settings.lora.modules == [("a", "/x=y", None), ("b=c", "org/b", "m")]
    again = {"enable_lora": True, "lora_modules": list(settings.lora.lora_modules)}
    assert EngineSettings.from_keywords("m", **again).lora == settings.lora


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--lora-modules a=b", "needs --enable-lora"),
        ("--enable-lora --lora-modules a", "NAME=PATH"),
        ("--enable-lora --lora-modules =b", "a name"),
        ("--enable-lora --lora-modules a=b a=c", "name of its own"),
        ("--enable-lora --lora-modules m=b", "name of a model"),
        ("--enable-lora --max-loras 4 --max-cpu-loras 2", "max_cpu_loras"),
        ("--enable-lora --lora-target-modules q_proj", "not supported"),
    ],
)
def test_flags_that_cannot_hold_are_refused(flags, complaint):
    with pytest.raises(SettingsError, match=complaint):
        serve_settings(f"m {flags}")
