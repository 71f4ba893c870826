"""The parts of `benchmarks/` that need no other engine."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.pairs import compare
from benchmarks.peers.driver import Job, run_steps
from ebbtide.bench.http_client import Address
from ebbtide.bench.local_server import LocalServer
from ebbtide.memory.sizes import GIB, MIB, format_bytes

SCRIPTS = Path(__file__).parents[2] / "benchmarks"


def test_pairs_find_a_small_cost_on_a_machine_that_keeps_slowing():
    slowness = (1.05**run for run in itertools.count())
    result = compare(lambda: next(slowness), lambda: 1.02 * next(slowness), pairs=8)
    assert result.ratio == pytest.approx(1.02, abs=0.002)
    assert result.control_ratio == pytest.approx(1.0, abs=0.002)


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
