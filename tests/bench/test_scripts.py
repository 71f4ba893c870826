"""The parts of `benchmarks/` that need no other engine."""

import itertools
import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from benchmarks import feature_costs
from benchmarks.pairs import compare
from benchmarks.peers.driver import Job, run_steps
from benchmarks.soaking.judging import answer_of, answer_on, growth
from ebbtide.bench.serve.http_client import Address
from ebbtide.bench.serve.local_server import LocalServer
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.core import EngineCore
from ebbtide.types.sizes import GIB, MIB, format_bytes
from tests.bench.serve.mock_server import event

SCRIPTS = Path(__file__).parents[2] / "benchmarks"


def test_pairs_find_a_small_cost_on_a_machine_that_keeps_slowing():
    slowness = (1.05**run for run in itertools.count())
    result = compare(lambda: next(slowness), lambda: 1.02 * next(slowness), pairs=8)
    assert result.ratio == pytest.approx(1.02, abs=0.002)
    assert result.control_ratio == pytest.approx(1.0, abs=0.002)


def test_time_in_a_nested_call_is_counted_once():
    accounts = feature_costs.Accounts(clock=iter([0, 10, 13, 20, 24, 100]).__next__)
    inner = accounts.timed("inner", lambda: None)
    accounts.timed("outer", lambda: (inner(), inner()))()
    assert accounts.nanoseconds == {"inner": 7, "outer": 93}
    assert accounts.share("inner") == 0.07


def test_the_costs_of_features_are_found_in_a_real_engine(tiny_llama):
    settings = EngineSettings.from_keywords(tiny_llama, device="cpu")
    with closing(EngineCore(settings)) as core:
        core.add_model(feature_costs.NAME, settings)
        burst = feature_costs.parse_burst("3x40x6")
        accounts, counts = feature_costs.measure(core, burst, 2, False, np.random.default_rng(0))
    assert set(+accounts.nanoseconds) == {"blocks", "faults", "drafts", "rest"}
    assert counts["hits"] == 0 < counts["new_bytes"]


@pytest.mark.parametrize("planned", [1500 * MIB, 16 * GIB])
def test_a_servers_plan_is_read_in_whichever_unit_it_is_logged(tmp_path, planned):
    log = tmp_path / "serve.log"
    log.write_text(f"  Total without the KV cache  {format_bytes(planned)}\n  KV cache  1.0 MiB\n")
    server = LocalServer(Address.from_url("http://127.0.0.1:8000"), pid=0, log=log)
    assert server.planned_non_kv_bytes() == planned


def test_driver_keeps_its_concurrency_and_feeds_answers_back():
    class Counting:
        """Each token is the length of the sequence before it."""

        def __init__(self):
            self.running, self.prompts, self.batch_sizes = {}, [], set()

        def add(self, key, prompt, output_len):
            self.prompts.append(prompt)
            self.running[key] = list(range(len(prompt), len(prompt) + output_len))

        def step(self):
            self.batch_sizes.add(len(self.running))
            news = [(key, [left.pop(0)], not left) for key, left in self.running.items()]
            self.running = {key: left for key, left in self.running.items() if left}
            return news

    engine = Counting()
    report = run_steps(engine, Job([[[70], [80]], [[71, 71]], [[72]]], output_len=2, concurrency=2))
    assert report.answers == [[[1, 2], [4, 5]], [[2, 3]], [[1, 2]]]
    assert engine.prompts == [[70], [71, 71], [70, 1, 2, 80], [72]]
    assert engine.batch_sizes == {2}


def test_comparison_prints_its_table_and_saves_every_run(smol_135m, tmp_path):
    questions, saved = tmp_path / "questions.jsonl", tmp_path / "result.json"
    questions.write_text('{"turns": ["Name a colour.", "And another?"]}')
    flags = f"chat:1 --engines ebbtide --chat-output-len 2 --cache-dir {tmp_path}"
    files = ["--model", smol_135m, "--mt-bench", questions, "--output-json", saved]
    command = [sys.executable, SCRIPTS / "compare.py", *flags.split(), *files]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    (chat,) = json.loads(saved.read_text())["workloads"]
    assert len(chat["first_token_seconds"]["ebbtide"]) == 2
    assert f"| Ebbtide | {chat['seconds']['ebbtide'][0]:.2f} " in table


def test_soak_sees_one_answer_in_a_stream_and_a_reply_and_notices_any_change():
    def choice(text, logprob, **more):
        return {"index": 0, "text": text, "logprobs": {"token_logprobs": logprob}, **more}

    whole = json.dumps({"choices": [choice("ab", [-1.0, -2.0], finish_reason="stop")]}).encode()
    chunks = [choice("a", [-1.0], finish_reason=None), choice("b", [-2.0], finish_reason="stop")]
    stream = b"".join(event({"choices": [chunk]}) for chunk in chunks) + b"data: [DONE]\n\n"
    assert answer_of(stream, streamed=True) == answer_of(whole, streamed=False)
    for old, new in ((b"-2.0", b"-2.0000001"), (b'"b"', b'"c"'), (b"stop", b"length")):
        assert answer_of(stream.replace(old, new), True) != answer_of(whole, False)
    with pytest.raises(ValueError, match="DONE"):
        answer_of(stream.removesuffix(b"data: [DONE]\n\n"), streamed=True)


def test_soak_reads_the_other_protocols_whole_and_streamed():
    usage, parts = {"output_tokens": 2}, [{"text": "ab"}]
    deltas = [{"type": "response.output_text.delta", "delta": each} for each in "ab"]
    ending = {"type": "response.incomplete", "response": {"usage": usage}}
    blocks = [{"type": "content_block_delta", "delta": {"text": each}} for each in "ab"]
    for route, whole, events in (
        ("/v1/responses", {"output": [{"content": parts}]}, [*deltas, ending]),
        ("/v1/messages", {"content": parts}, [*blocks, {"type": "message_delta", "usage": usage}]),
    ):
        assert answer_on(route, json.dumps(whole | {"usage": usage}).encode(), False) == ("ab", 2)
        assert answer_on(route, b"".join(map(event, events)), True) == ("ab", 2)
        with pytest.raises(ValueError, match="ends in"):
            answer_on(route, b"".join(map(event, events[:-1])), True)


def test_soak_tells_a_leak_from_a_passing_rise():
    rests = [
        {"bytes": 10 * at, "threads": 8 + (at == 5), "handles": 9, "processes": 2}
        for at in range(6)
    ]
    assert growth(rests) == {"bytes": 30, "threads": 0, "handles": 0, "processes": 0}


def test_real_workloads_take_the_better_run_of_a_peer_and_outlive_its_failure(tiny_llama, tmp_path):
    """The stand-in is twice as fast with -rtr, and fails on 16 requests."""
    script = """#!/bin/sh
        case "$*" in *"-npl 16"*) exit 1;; *-rtr*) rate=8;; *) rate=4;; esac
        echo "| PP | TG | B | N_KV | T_PP s | S_PP t/s | T_TG s | S_TG t/s |"
        echo "| 1 | 1 | 1 | 1 | 1.0 | 999.0 | 1.0 | 999.0 |"
        echo "| 1 | 1 | 1 | 1 | 1.0 | ${rate}0.0 | 1.0 | $rate.0 |"
    """
    for name in ("llama-batched-bench", "llama-sweep-bench"):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o700)
    flags = ["--ik-llama-cpp", tmp_path, "--prompt-len", "20", "--rounds", "1"]
    command = [sys.executable, SCRIPTS / "family_speed.py", tiny_llama, *flags]
    table = subprocess.run(command, capture_output=True, text=True).stdout
    rows = [[cell.strip() for cell in line.split("|")] for line in table.splitlines()[3:]]
    theirs = {row[2]: row[5] for row in rows}
    assert theirs == {"one request": "8.0", "16 requests": "fails", "prompt": "80.0"}
