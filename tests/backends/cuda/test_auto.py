"""`--device auto` takes the GPU only if everything allows it, and otherwise says why not."""

import re
import sys
import sysconfig
import tomllib

import pytest
import torch
import triton

from ebbtide import LLM, ModelLoadError, SamplingParams
from ebbtide.backends.cuda import discovery, self_check
from ebbtide.backends.cuda.executors import experts
from ebbtide.backends.cuda.kernels import weight_tiles
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.device_choice import choose_device
from ebbtide.engine_core.resolution import dry_run
from tests.backends.cuda.stand_in import ON_GPU, ROOT
from tests.backends.cuda.test_driver import refusal_and_notices
from tests.checkpoints import edit_json, write_checkpoint
from tests.families import family_config

needs_stand_in = pytest.mark.skipif(ON_GPU, reason="the kernels cannot run on both in one process")


@pytest.fixture
def check_does(tmp_path, monkeypatch):
    """Has the self-check's process run that code instead."""

    def replace_with(code):
        (tmp_path / "other_check.py").write_text(f"import os, sys, time\n{code}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setattr(discovery, "_SELF_CHECK", "other_check")

    return replace_with


def resource_for(*models, **keywords):
    settings = [EngineSettings.from_keywords(model, **keywords) for model in models]
    return choose_device(settings[0], settings).resource


@pytest.mark.usefixtures("gpu")
def test_a_gpu_that_passes_the_real_check_is_taken_without_a_word(tiny_llama, caplog):
    assert resource_for(tiny_llama, num_threads=1) == "GPU"
    assert not caplog.messages


@needs_stand_in
def test_the_check_finds_a_kernel_that_computes_wrongly(gpu, monkeypatch, capsys):
    halved = weight_tiles._SCALE_BYTE_BITS.value - (1 << 23)
    monkeypatch.setattr(weight_tiles, "_SCALE_BYTE_BITS", triton.language.constexpr(halved))
    assert self_check.main("0") == 1
    assert "the logits differ from plain torch's by" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('noise'); print('RuntimeError: no kernel image'); sys.exit(1)", "no kernel image"),
        ("os.kill(os.getpid(), 11)", "signal 11"),
        ("time.sleep(600)", "it took over"),
    ],
)
def test_a_failed_check_leaves_the_cpu_and_no_context(
    stand_in, check_does, tiny_llama, caplog, monkeypatch, code, cause
):
    check_does(code)
    monkeypatch.setattr(discovery, "_SELF_CHECK_SECONDS", 0.1 if "sleep" in code else 300)
    with LLM(tiny_llama, max_model_len=32) as llm:
        (result,) = llm.generate([[5, 6]], SamplingParams(max_tokens=1), use_tqdm=False)
    assert len(result.outputs[0].token_ids) == 1
    (notice,) = (each for each in caplog.messages if "GPU" in each)
    assert re.match(f"Running on the CPU, although there is a GPU: a check .*{cause}", notice)
    assert stand_in["cuDevicePrimaryCtxRetain"] == 0


@pytest.mark.usefixtures("stand_in")
def test_one_model_past_the_kernels_limits_takes_all_to_the_cpu(
    check_does, tiny_llama, tmp_path, caplog, monkeypatch
):
    check_does("time.sleep(600)")  # it is not waited for
    monkeypatch.setattr(experts, "MAX_EXPERTS", 2)
    family_config("mixtral").save_pretrained(tmp_path / "mixtral")
    assert resource_for(tiny_llama, tmp_path / "mixtral") == "CPU"
    (notice,) = caplog.messages
    assert "experts in a layer; the CUDA kernels take at most 2" in notice


@pytest.mark.usefixtures("stand_in")
def test_a_model_that_nothing_runs_gets_its_own_error_and_no_notice(check_does, tmp_path, caplog):
    check_does("")
    folder = write_checkpoint(tmp_path / "model")
    edit_json(folder / "config.json", hidden_act="unknown")
    with pytest.raises(ModelLoadError, match="hidden_act"):
        dry_run([EngineSettings.from_keywords(folder)])
    assert "CPU" not in caplog.text


@pytest.mark.usefixtures("stand_in")
def test_naming_the_gpu_skips_the_check(check_does, tiny_llama):
    check_does("sys.exit(1)")
    assert resource_for(tiny_llama, device="cuda") == "GPU"


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda patch: patch.setattr(torch, "__version__", "2.9.1+cu128"), "torch 2.9.1+cu128 is"),
        (lambda patch: patch.setattr(triton, "__version__", "3.5.0"), "needs 3.6 or later"),
        (lambda patch: patch.setenv("CC", "absent-cc"), "C compiler, and CC is 'absent-cc'"),
        (lambda patch: (patch.delenv("CC", False), patch.setenv("PATH", "")), "neither gcc nor"),
        (lambda patch: patch.setattr(sysconfig, "get_path", lambda *_: sys.prefix), "Python.h is"),
    ],
)
def test_a_missing_tool_is_named_in_one_line(caplog, monkeypatch, spoil, cause):
    spoil(monkeypatch)
    refusal, (notice,) = refusal_and_notices(caplog)
    assert cause in refusal
    assert cause in notice


def test_the_least_versions_are_those_of_the_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    least = [f"{name}>={a}.{b}" for name, (a, b) in discovery.LEAST_VERSIONS.items()]
    assert project["optional-dependencies"]["cuda"] == least
