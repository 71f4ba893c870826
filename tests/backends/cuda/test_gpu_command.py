"""`make test-gpu`'s own code with no GPU: the script, its check of versions, and the benchmark."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.gpu import kernels, stages
from benchmarks.gpu.models import CONFIGS, TINY, Sizes
from ebbtide.backends.cpu.standalone import Chunk
from ebbtide.ops.attention import Attention
from ebbtide.ops.trace import MatMul
from scripts import check_gpu_requirements

ROOT = Path(__file__).parents[3]


def test_the_benchmark_sends_each_load_over_http(tmp_path):
    output = tmp_path / "gpu.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--tiny", "--device", "cpu"]
    command += ["--output", output, "--stages", "llama", "llama-static"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    results = json.loads(output.read_text())
    assert results["targets"]["elastic_over_static"]["bursts mean_ttft_ms"] > 0
    llama = results["stages"]["llama"]
    assert llama["all_at_once"]["completed"] == TINY.requests
    assert llama["same_answer"]["same_under_load"] == llama["same_answer"]["replies"] > 0


def test_a_failed_check_or_stage_fails_the_run():
    passed = {"start": {}, "bursts": {"checks": {"the limit held": True}}}
    failed = {"bursts": {"checks": {"the limit held": False}}, "error": "it ran out of time"}
    assert stages.failures({"a": passed, "b": failed}) == [
        "b, bursts: not true that the limit held",
        "b: it ran out of time",
    ]


@pytest.mark.parametrize(("name", "op"), [("hybrid", "gated delta net"), ("fp8", "experts")])
def test_each_op_gets_a_share_of_the_roofline(name, op):
    _, (_, shares) = kernels.measure_kernels(name, TINY, "cpu")
    assert {op, "attention", "output head", "sampling"} <= shares.keys()
    assert all(each["share_of_roofline"] > 0 for each in shares.values())


def test_the_published_widths_build_and_cost_what_they_should():
    models = {name: kernels.two_layers_of(name, Sizes()) for name in CONFIGS}
    qkv, quantized = (
        kernels.cost_of(next(op for op in ops if isinstance(op, MatMul)), [Chunk(0, 0, 1)])
        for ops in (models["llama"].ops, models["awq"].ops)
    )
    assert qkv == pytest.approx((2 * 4096 * 6144, 2 * 4096 * 6144), rel=0.001)
    assert 0.25 < quantized.num_bytes / qkv.num_bytes < 0.3
    attention = next(op for op in models["llama"].ops if isinstance(op, Attention))
    cost = kernels.cost_of(attention, [Chunk(0, 100_000, 1)])
    assert cost == pytest.approx((100_000 * 4096, 100_000 * 4 * 4096), rel=0.001)


def test_a_wrong_version_is_named_before_the_build(monkeypatch, capsys):
    versions = {"triton": "3.5.1", "uvicorn": None, "transformers": "5.17.0"}
    real = check_gpu_requirements.installed
    monkeypatch.setattr(
        check_gpu_requirements, "installed", lambda each: versions.get(each.name, real(each))
    )
    monkeypatch.setenv("CXX", "no-such-compiler")
    programs, *_, packages = check_gpu_requirements.problems()
    assert "no-such-compiler" in programs
    assert [line.split(">")[0].split("<")[0] for line in packages.split("\n  ")[1:]] == [
        "uvicorn",
        "triton",
    ]
    assert "(3.5.1 is installed)" in packages
    assert "5.17.0 is installed" in capsys.readouterr().err


@pytest.mark.parametrize("failing", ["nothing", "check_gpu_requirements", "test_memory.py tests"])
def test_the_script_goes_on_after_a_failed_test_but_not_a_failed_check(failing, tmp_path):
    """Python and CMake only note their arguments."""
    calls = tmp_path / "calls"
    for name in ("python", "cmake"):
        (tmp_path / name).write_text(
            f'#!/bin/bash\necho "{name} $*" | head -n 1 >>{calls}\n'
            f'[[ "$*" != *sys.executable* ]] || echo "$0"\n[[ "$*" != *"{failing}"* ]]\n'
        )
        (tmp_path / name).chmod(0o755)
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PYTHON": "python",
        "BUILD": str(tmp_path / "a build"),
        "RESULTS": str(tmp_path / "out"),
    }
    command = [ROOT / "scripts" / "test_gpu.sh", "--requests", "7"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode == 0) == (failing == "nothing"), run.stderr
    lines = calls.read_text().splitlines()
    if failing == "check_gpu_requirements":
        assert failing in lines[-1]
        return
    assert lines[-1].endswith("--requests 7")
    named = [word.removeprefix("--ignore=") for line in lines for word in line.split()]
    assert all((ROOT / word).exists() for word in named if word.startswith(("tests/", "scripts/")))
    assert {word for word in named if word.endswith("-kernels")} <= stages.STAGES.keys()
