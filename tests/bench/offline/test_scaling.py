"""`ebbtide bench scaling`: its simulation on cases worked out by hand, and the command."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.bench.offline import limits
from ebbtide.bench.offline.replay import Machine, makespan, replay, typical_trace
from ebbtide.bench.offline.roofline import model_cost
from ebbtide.cli.commands import run_command
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.types.step import TracedJob

# Its step has 16 TB of KV.
HUGE = '{"num_hidden_layers":500,"head_dim":256,"max_position_embeddings":20000}'


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(limits, "_BUFFER_BYTES", 8 << 20)


@pytest.fixture
def points(tiny_llama, tmp_path):
    def run(flags):
        path = tmp_path / "scaling.json"
        flags = f"{tiny_llama} --repeats 2 --output-json {path} {flags}"
        assert run_command(["bench", "scaling", *flags.split()]) == 0
        return {each["num_threads"]: each for each in json.loads(path.read_text())["points"]}

    return run


def test_a_free_thread_takes_from_the_end_of_a_busy_ones_share():
    assert makespan([5, 1, 1, 1, 1, 1], 2) == pytest.approx(5, abs=1e-6)
    assert makespan([1, 4, 1, 1], 2) == 5
    assert makespan([1] * 5, 4) == pytest.approx(2, abs=1e-6)


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=60), st.integers(1, 20))
def test_a_job_takes_what_any_greedy_schedule_may(tasks, num_threads):
    mean, longest = sum(tasks) / num_threads, max(tasks)
    assert max(mean, longest) - 1e-4 <= makespan(tasks, num_threads) <= mean + longest + 1e-4


def test_only_a_shared_job_pays_a_barrier_and_memory_may_bound_it():
    trace = [
        TracedJob("norm", 0, [3.0]),
        TracedJob("linear", 10, [2.0] * 4),
        TracedJob("linear", 70, [2.0] * 4),
    ]
    replayed = replay(trace, Machine(num_threads=4, barrier_seconds=0.5, bandwidth=10))
    assert replayed.elapsed == {"norm": 3, "linear": 2.5 + 7.5}
    assert replayed.work == {"norm": 3, "linear": 16}


def test_a_task_that_was_held_up_once_has_its_usual_cost():
    traces = [[TracedJob("linear", 0, tasks)] for tasks in ([9], [1, 2], [50, 2], [1, 60])]
    assert typical_trace(traces) == [TracedJob("linear", 0, [1, 2])]


def test_threads_beyond_the_cores_are_only_simulated(points, tmp_path, capsys):
    found = points("--by-op --sample")
    assert list(found) == [1, 2, 4, 8, 16, 32, 64, 128]
    assert [len(each["measured"]) for each in found.values()] == [2, 2, *[0] * 6]
    assert found[1]["busy_share"] == pytest.approx(1)
    assert 0 < found[128]["busy_share"] < 1
    assert "simulation" in capsys.readouterr().out
    saved = str(tmp_path / "scaling.json")
    assert run_command(["bench", "compare", saved, saved]) == 0
    assert "2 threads" in capsys.readouterr().out


def test_threads_beyond_a_list_of_cpus_are_not_measured(points, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", str(min(os.sched_getaffinity(0))))
    assert [len(each["measured"]) for each in points("--num-threads 1 2").values()] == [2, 0]


def test_a_result_has_its_number_types(points, tmp_path):
    points("--num-threads 1 --dtype half --kv-cache-dtype int8")
    saved = json.loads((tmp_path / "scaling.json").read_text())
    assert (saved["dtype"], saved["kv_cache_dtype"]) == ("float16", "int8")


def test_a_slow_memory_takes_as_long_as_the_models_weights_do(points, tiny_llama):
    settings = ModelSettings(str(tiny_llama))
    cost = model_cost(build_model(fetch_model(settings), settings))
    head = cost.head * cost.head_bytes_per_weight
    seconds = points("--num-threads 64 --bandwidth 1e-9 --layer-factor 3")[64]["simulated"]
    assert seconds["output head"] == pytest.approx(head, abs=10)
    in_layers = seconds["linear"] + seconds["gated linear"]
    assert in_layers == pytest.approx(3 * (cost.weight_bytes - head), abs=10)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--context 1024", "Lower --context"),
        ("--num-threads 2 --bandwidth 9", "does nothing"),
        (f"--context 16384 --batch-size 1024 --hf-overrides {HUGE}", "does not fit"),
    ],
)
def test_what_cannot_be_measured_is_refused(tiny_llama, capsys, flags, complaint):
    assert run_command(["bench", "scaling", str(tiny_llama), *flags.split()]) == 2
    assert complaint in capsys.readouterr().err
