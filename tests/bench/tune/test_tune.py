"""The search, against made-up machines with a known best; and the command, with real servers."""

import json
import math
import random
import signal
import sys

import psutil
import pytest
import yaml

from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.report.significance import margin_of_mean
from ebbtide.bench.serve.http_client import Address
from ebbtide.bench.serve.load import Target, run_load
from ebbtide.bench.tune import report
from ebbtide.bench.tune.search import Search, Verdict
from ebbtide.bench.tune.space import Space
from ebbtide.bench.tune.trials import Bench, Runs, Trial
from ebbtide.cli import main
from ebbtide.config.engine import EngineSettings
from ebbtide.config.server import ServerSettings
from tests.config.command_line import serve_settings
from tests.server.servers import PATIENCE, has_ended, wait_until

START = EngineSettings.from_keywords("m").public() | vars(ServerSettings())
START |= {"max_num_batched_tokens": 2048, "num_threads": 8}


def space(fixed=(), start=START, sequences=1000, tokens=100_000):
    return Space(start, fixed, sequences, tokens, streams=True, may_draft=True, preempts=True)


class Machine:
    """Each run takes ten seconds, and scores `truth` with noise."""

    def __init__(self, truth, noise=0.0, seed=0):
        self.now, self.runs = 0.0, []
        self._truth, self._noise, self._random = truth, noise, random.Random(seed)

    def run(self, changes, time_limit, why):
        self.runs.append(changes)
        self.now += min(10, time_limit)
        if time_limit < 10:
            return Trial(changes, time_limit, problem="stopped", ran_out_of_time=True)
        if (score := self._truth(START | changes)) is None:
            return Trial(changes, 10, problem="failed")
        return Trial(changes, 10, score * self._random.gauss(1, self._noise))

    def tune(self, budget=600):
        first = self.run({}, budget, "")
        return Search(self.run, space(), first, budget, lambda: self.now).verdict()


def hill(settings):
    distance = abs(math.log2(settings["max_num_seqs"] / 512))
    distance += abs(math.log2(settings["max_num_batched_tokens"] / 256))
    return 100 * 0.9**distance * (1.1 if settings["stream_interval"] > 1 else 1)


def test_the_search_climbs_to_the_best_combination():
    verdict = Machine(hill).tune()
    best = {"max_num_seqs": 512, "max_num_batched_tokens": 256, "stream_interval": 8}
    assert verdict.advised == best
    assert verdict.share_of_best == pytest.approx(hill(START) / 110)


def test_noise_alone_is_seldom_taken_for_a_gain():
    verdicts = [Machine(lambda _: 100, noise=0.1, seed=seed).tune() for seed in range(100)]
    assert sum(bool(each.best) for each in verdicts) > 80  # something nearly always looks better
    assert sum(each.is_gain for each in verdicts) <= 6
    unsure = next(each for each in verdicts if each.best and not each.is_gain)
    assert "within noise" in report.conclusion(unsure, "defaults", "tokens/s")[0]


def test_a_real_gain_is_found_through_noise():
    for seed in range(20):
        verdict = Machine(hill, noise=0.03, seed=seed).tune()
        assert hill(START | verdict.advised) > 1.2 * hill(START)


@pytest.mark.parametrize("budget", [100, 105, 137, 250, 10_000])
def test_the_budget_is_kept_and_the_best_is_still_checked(budget):
    machine = Machine(hill, noise=0.001)
    verdict = machine.tune(budget)
    assert machine.now <= budget
    assert verdict.is_gain
    assert (verdict.num_untried > 0) == (budget < 250)


def test_settings_that_fail_are_not_advised():
    verdict = Machine(lambda each: None if each["max_num_seqs"] > 128 else hill(each)).tune()
    assert verdict.advised == {"max_num_batched_tokens": 256, "stream_interval": 8}


def test_goodput_may_rise_from_nothing():
    verdict = Machine(lambda each: 2.0 * (each["max_num_seqs"] <= 16)).tune()
    assert verdict.advised == {"max_num_seqs": 16}
    assert "reach 0%" in report.conclusion(verdict, "defaults", "requests/s")[1]


def test_the_interval_is_students():
    # Tables give t = 4.303 for three samples, and these have a standard deviation of 1.
    assert margin_of_mean([1, 2, 3]) == pytest.approx(4.303 / math.sqrt(3), abs=0.001)


def test_a_gain_that_could_not_be_checked_is_not_claimed():
    verdict = Verdict({"max_num_seqs": 8}, [(1, 2), (1, 2)], [1], 0)
    assert (verdict.advised, verdict.share_of_best) == ({}, None)
    assert "Raise --time-budget" in report.conclusion(verdict, "defaults", "tokens/s")[0]


def test_only_settings_that_are_free_and_can_matter_are_tried():
    def names(space):
        return {name for changes in space.first_changes() for name in changes}

    sizes = {"max_num_seqs", "max_num_batched_tokens"}
    everything = sizes | {"num_scheduler_steps", "multi_step_stream_outputs", "stream_interval"}
    everything |= {"speculative_config", "preemption_mode", "num_threads"}
    assert names(space()) == everything
    for name in everything - {"num_scheduler_steps"}:
        assert names(space(fixed={name})) == everything - {name}
    assert names(space(sequences=1, tokens=20)) == everything - sizes
    whole_prompts = START | {"enable_chunked_prefill": False}
    assert "max_num_batched_tokens" not in names(space(start=whole_prompts))


def test_the_workload_grows_to_suit_the_budget(capsys):
    class Steady:
        def run(self, requests, changes, time_limit):
            duration = 0.1 * len(requests)
            return Trial(changes, 1 + duration, 5.0, figures={"duration": duration})

    runs = Runs(Steady(), [SampleRequest("a", 1, 1)] * 1000, 600, "tokens/s", "defaults")
    assert 600 / 40 < runs.first_of_a_size_that_fits(list).seconds <= 600 / 25
    assert f"{len(runs.requests)} requests with the defaults: 5.00" in capsys.readouterr().err


def test_a_load_is_stopped_at_its_time_limit(mock):
    late = SampleRequest("a", 1, 1, arrival=3600)
    with pytest.raises(TimeoutError):
        run_load(Target(Address.from_url(mock.url), "m"), [late], time_limit=0.01)


def test_the_command_writes_the_gain_with_the_given_settings(
    tiny_llama, tmp_path, monkeypatch, capsys
):
    sent = []

    def run(bench, requests, changes, time_limit):
        sent.append((bench, requests))
        figures = {"max_concurrent_requests": 40, "duration": 100, "request_throughput": 9}
        score = 3.0 if changes.get("max_num_seqs") == 8 else 1.0
        figures["request_goodput"] = score
        return Trial(changes, 0.1, score, figures=figures, settings=START)

    monkeypatch.setattr(Bench, "run", run)
    trace, output = tmp_path / "trace.csv", tmp_path / "tuned.yaml"
    rows = "".join(f"{index / 10},{20 + index},5\n" for index in range(40))
    trace.write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + rows)
    flags = f"--dataset-name azure --dataset-path {trace} --num-prompts 40 --goodput ttft:50 tpot:9"
    given = "-q int8 --port 81 --api-key s3cr --max-num-batched-tokens 2048"
    assert main(f"tune {tiny_llama} {flags} {given} -o {output}".split()) == 0

    assert "Use --max-num-seqs=8." in capsys.readouterr().out
    expected = {"model": str(tiny_llama), "quantization": "int8", "max-num-batched-tokens": 2048}
    written = {"version": 1, "port": 81, "api-key": None, "max-num-seqs": 8}
    assert yaml.safe_load(output.read_text()) == expected | written
    assert serve_settings(f"--config {output}").models[0].scheduler.max_num_seqs == 8
    bench, requests = sent[0]
    assert bench.bounds_ms == {"ttft": 50, "tpot": 9}
    in_runs = {"model", "quantization", "max_num_batched_tokens", "speculative_config"}
    assert bench.settings.keys() == in_runs
    assert (requests[-1].arrival, requests[-1].prompt_len) == (3.9, 59)


def test_real_runs(tiny_llama, tmp_path, capsys):
    output, saved = tmp_path / "tuned.yaml", tmp_path / "result.json"
    # One change is left to try, and it gives the same goodput: none.
    fixed = "--max-num-seqs 4 --max-num-batched-tokens 64 --num-scheduler-steps 1 --num-threads 1"
    flags = "--num-prompts 3 --input-len 8 --output-len 4 --goodput ttft:0 --time-budget 1h"
    assert main(f"tune {tiny_llama} {fixed} {flags} -o {output} --output-json {saved}".split()) == 0
    captured = capsys.readouterr()
    assert "Keep the given settings" in captured.out
    assert "No request met the bounds" in captured.out
    assert "of 3600 s] trying --stream-interval=8: 0.00 good requests/s" in captured.err
    result = json.loads(saved.read_text())
    assert [run["changes"] for run in result["runs"]] == [{}, {"stream_interval": 8}, {}]
    assert {run["figures"]["total_output_tokens"] for run in result["runs"]} == {12}
    assert result["settings"]["max_num_seqs"] == 4
    assert serve_settings(f"--config {output}").server.stream_interval == 1
    assert main(f"config {tiny_llama} {fixed} --diff {saved}".split()) == 0, capsys.readouterr()
    assert main(f"tune {tiny_llama} {fixed} {flags} --stream-interval 1 -o {output}".split()) == 2
    assert "nothing to tune" in capsys.readouterr().err


def test_sigterm_leaves_no_server(tiny_llama, tmp_path):
    command = [sys.executable, "-m", "ebbtide", "tune", tiny_llama, "--input-len", "8"]
    command += [
        "--output-len",
        "4",
        "--num-prompts",
        "100",
        "--request-rate",
        "1",
        "--time-budget",
        "1h",
    ]
    with psutil.Popen(command, cwd=tmp_path) as tuner:
        wait_until(lambda: len(tuner.children(recursive=True)) >= 2)
        started = tuner.children(recursive=True)
        tuner.terminate()
        assert tuner.wait(PATIENCE) == 128 + signal.SIGTERM
    wait_until(lambda: all(map(has_ended, started)))


def test_a_workload_that_the_server_refuses_is_an_error(tiny_llama, tmp_path, capsys):
    flags = f"--num-prompts 1 --input-len 2000 -o {tmp_path}/tuned.yaml"
    assert main(f"tune {tiny_llama} {flags}".split()) == 1
    assert "1,024" in capsys.readouterr().err.splitlines()[-1]
    assert not (tmp_path / "tuned.yaml").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--goal goodput", "needs bounds"),
        ("--goal throughput --goodput ttft:1", "does nothing"),
        ("--time-budget soon", "such as 90s"),
        ("--time-budget 0", "such as 90s"),
        ("another/model", "one at a time"),
        ("-dp 2", "replicas"),
        ("--dataset-name sharegpt", "--dataset-path"),
        ("--config tuned.yaml", "would be overwritten"),
        ("-o .", "cannot write"),
        ("-o same --output-json same", "Name two files"),
        ("--no-stream --goodput ttft:1", "needs a stream"),
        (
            "--num-prompts 100 --input-len 4 --request-rate 1 --time-budget 1m",
            "Raise --time-budget",
        ),
    ],
)
def test_mistakes_are_refused_before_any_run(
    tiny_llama, tmp_path, monkeypatch, capsys, flags, cause
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(Bench, "run")
    (tmp_path / "tuned.yaml").write_text("port: 1\n")
    assert main(f"tune {tiny_llama} {flags}".split()) == 2
    assert cause in capsys.readouterr().err
    assert (tmp_path / "tuned.yaml").read_text() == "port: 1\n"
