"""Threads, interrupts, sleep and the end of an `LLM`."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ebbtide import LLM, EngineDeadError, InvalidRequestError, ModelLoadError, SamplingParams
from tests.checkpoints import write_checkpoint

SEEDED = SamplingParams(seed=1, max_tokens=24, ignore_eos=True)
LONG = SamplingParams(seed=1, max_tokens=1000, ignore_eos=True)


def answer(llm, prompt="a", params=SEEDED):
    return llm.generate(prompt, params, use_tqdm=False)[0].outputs


def after_next_step(llm, monkeypatch, action):
    """Runs `action` once on the engine's thread, while a request is certain to be open."""
    step = llm._client.core.step

    def step_then_act():
        monkeypatch.setattr(llm._client.core, "step", step)
        outputs = step()
        action()
        return outputs

    monkeypatch.setattr(llm._client.core, "step", step_then_act)


def hold_until_next_command(llm):
    """Keeps the engine from finishing a request before the test has acted on it."""
    while llm._client._commands.empty():
        time.sleep(0.001)


def test_calls_from_many_threads_get_their_solo_answers(tiny):
    prompts = [f"prompt {number}" for number in range(24)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda prompt: answer(tiny, prompt), prompts))
    assert together == [answer(tiny, prompt) for prompt in prompts]


def test_ctrl_c_aborts_the_call_and_leaves_the_llm_usable(tiny, stats_of, monkeypatch):
    expected, before = answer(tiny), stats_of(tiny).generation_tokens

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        hold_until_next_command(tiny)

    after_next_step(tiny, monkeypatch, interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            tiny.generate(["a", "b"], LONG)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert answer(tiny) == expected
    assert stats_of(tiny).generation_tokens - before == 2 + SEEDED.max_tokens


def test_ctrl_c_cuts_a_long_step_short(smol_135m, stats_of):
    with LLM(smol_135m, max_num_batched_tokens=8000) as llm:
        backend = llm._client.core._backend

        def interrupt_once_the_step_runs():
            while backend.progress == 0:
                time.sleep(0.001)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Thread(target=interrupt_once_the_step_runs).start()
            with pytest.raises(KeyboardInterrupt):
                answer(llm, {"prompt_token_ids": [7] * 8000})
        finally:
            signal.signal(signal.SIGINT, previous)
        assert len(answer(llm)[0].token_ids) == SEEDED.max_tokens
        assert stats_of(llm).num_steps == SEEDED.max_tokens


def open_stream(llm, monkeypatch):
    """A stream and its first output. The engine takes no other step before the next command."""

    def hold_second_step():
        monkeypatch.setattr(llm._client.core, "step", hold)

    def hold():
        monkeypatch.undo()
        hold_until_next_command(llm)
        return []

    after_next_step(llm, monkeypatch, hold_second_step)
    stream = llm.stream("a", SEEDED)
    return stream, next(stream)


def test_closing_a_stream_aborts_it(tiny, stats_of, monkeypatch):
    before = stats_of(tiny).generation_tokens
    stream, _ = open_stream(tiny, monkeypatch)
    stream.close()
    answer(tiny)
    assert stats_of(tiny).generation_tokens - before == 1 + SEEDED.max_tokens


@pytest.mark.parametrize("level", [0, 1, 2])
def test_answers_are_the_same_after_sleep_and_refused_during_it(tiny, level):
    expected = answer(tiny)
    tiny.sleep(level)
    with pytest.raises(InvalidRequestError, match="wake_up"):
        answer(tiny)
    if level:
        assert not tiny.wake_up(["weights"])
    assert tiny.wake_up()
    assert answer(tiny) == expected


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_sleep_treats_an_open_request_as_its_mode_says(tiny, monkeypatch, mode):
    [whole] = answer(tiny)
    stream, first = open_stream(tiny, monkeypatch)
    tiny.sleep(1, mode)
    tiny.wake_up()
    deltas = [output.outputs[0] for output in (first, *stream)]
    token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
    expected = (whole.token_ids[:1], "abort") if mode == "abort" else (whole.token_ids, "length")
    assert (token_ids, deltas[-1].finish_reason) == expected


def test_a_failing_engine_fails_its_callers_instead_of_hanging_them(tiny_llama, monkeypatch):
    with LLM(tiny_llama) as llm:
        after_next_step(llm, monkeypatch, lambda: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineDeadError, match="ZeroDivisionError"):
                answer(llm)


def test_close_fails_a_call_in_progress_and_later_ones(tiny_llama, monkeypatch):
    llm = LLM(tiny_llama)
    running = threading.Event()
    after_next_step(llm, monkeypatch, lambda: (running.set(), hold_until_next_command(llm)))
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(answer, llm)
        call.add_done_callback(lambda _: running.set())  # or a call that fails would hang the test
        running.wait()
        llm.close()
        with pytest.raises(EngineDeadError, match="closed"):
            call.result()
    llm.close()
    with pytest.raises(EngineDeadError, match="closed"):
        answer(llm)


def test_del_gives_back_the_threads_and_the_weights(tiny, tmp_path):
    write_checkpoint(tmp_path, weights=False, hidden_size=1024, intermediate_size=8192)
    process = psutil.Process()
    threads = set(threading.enumerate())
    llm = LLM(tmp_path, load_format="dummy")
    answer(llm, params=SamplingParams(max_tokens=1))
    loaded, reference = process.memory_info().rss, weakref.ref(llm)
    del llm
    assert reference() is None
    assert set(threading.enumerate()) <= threads
    assert loaded - process.memory_info().rss > 100 * 2**20  # of 108 MiB of weights


def test_del_and_gc_collect_end_an_llm_that_a_cycle_holds(tiny_llama):
    class Wrapper:
        def __init__(self):
            self.itself = self
            self.llm = LLM(tiny_llama)

    threads = set(threading.enumerate())
    wrapper = Wrapper()
    answer(wrapper.llm)
    del wrapper
    gc.collect()
    assert set(threading.enumerate()) <= threads


def test_a_load_that_fails_leaves_no_thread(tmp_path):
    (write_checkpoint(tmp_path) / "tokenizer.json").write_text("{}")
    before = {thread.id for thread in psutil.Process().threads()}
    with pytest.raises(ModelLoadError, match=r"tokenizer\.json"):
        LLM(tmp_path)
    # A thread stays listed for a moment after it has been joined.
    for _ in range(500):
        left = {thread.id for thread in psutil.Process().threads()} - before
        if not left:
            break
        time.sleep(0.01)
    assert not left


def test_script_ends_cleanly_with_a_stream_open_and_imports_no_heavy_library(tiny_llama):
    script = (
        "import sys, ebbtide\n"
        "assert 'numpy' not in sys.modules\n"
        "llm = ebbtide.LLM(sys.argv[1])\n"
        "stream = llm.stream('a', ebbtide.SamplingParams(max_tokens=1000, ignore_eos=True))\n"
        "next(stream)\n"
        "assert not {'torch', 'transformers', 'jinja2', 'huggingface_hub'} & set(sys.modules)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tiny_llama],
        capture_output=True,
        text=True,
        env=os.environ | {"EBBTIDE_LOG_LEVEL": "WARNING"},
    )
    assert (done.returncode, done.stderr) == (0, "")
