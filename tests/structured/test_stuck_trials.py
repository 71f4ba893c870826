"""Whatever happens to the process that tries grammars, the next grammar is served."""

import contextlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from ebbtide.structured import trial_process
from ebbtide.structured.trial_process import TrialProcess
from ebbtide.types.errors import OverloadedError

INTRODUCTION = {"size": 8, "special": [[0, "<end>"]], "end": 0}


def question(text="a+"):
    style = [False, False, None]
    return {"kind": "regex", "text": text, "style": style, "seconds": 30, "num_bytes": 2**29}


@pytest.fixture
def process(monkeypatch):
    monkeypatch.setattr(trial_process, "TRIAL_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(trial_process, "_WALL_PER_CPU_SECOND", 0)
    process = TrialProcess(idle_seconds=60)
    yield process
    trial_process._end(process._children)


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(500):
            if process.status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.01)
        return False
    return True


@pytest.mark.parametrize("sent", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize("text", ["b+", "(?x)b+" + " " * 300_000], ids=["short", "past the pipe"])
def test_a_trial_process_that_is_stopped_or_killed_is_replaced(process, sent, text):
    process.ask(INTRODUCTION, question())
    old = psutil.Process(process._children[0].pid)
    old.send_signal(sent)
    assert "b+" in process.ask(INTRODUCTION, question(text))["lark"]
    assert has_ended(old)


@pytest.mark.parametrize("sent", [signal.SIGSTOP, signal.SIGKILL])
@pytest.mark.parametrize("hits_fork", [True, False])
def test_a_trial_that_is_interrupted_refuses_nothing(process, sent, hits_fork):
    process.ask(INTRODUCTION, question())
    old = psutil.Process(process._children[0].pid)
    slow = question("|".join(f"w{n}x" for n in range(30_000)))
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(process.ask, INTRODUCTION, slow)
        while not (forks := old.children()):
            assert not answer.done()
        (forks[0] if hits_fork else old).send_signal(sent)
        assert "w29999x" in answer.result()["lark"]
    assert has_ended(old)
    assert has_ended(forks[0])


def test_processes_that_all_hang_at_their_start_give_an_error_that_may_be_retried(
    process, monkeypatch
):
    start = process._start

    def start_and_stop():
        start()
        os.kill(process._children[0].pid, signal.SIGSTOP)

    with monkeypatch.context() as patch:
        patch.setattr(process, "_start", start_and_stop)
        patch.setattr(trial_process, "TRIAL_TIMEOUT_SECONDS", 0.005)
        with pytest.raises(OverloadedError, match="Retry"):
            process.ask(INTRODUCTION, question())
    assert process.ask(INTRODUCTION, question())["lark"]
