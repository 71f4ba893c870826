"""`ebbtide plan --device cuda --memory-limit 72GiB` for every published config."""

import re
import shutil

import pytest

from ebbtide.backends.cuda.discovery import STAND_IN_VARIABLE
from ebbtide.cli import main

# Billions of weights, without a vision tower, and the bits that they average in the config's
# format. Nemotron's configs name no quantisation, so they are planned in bf16.
FITTING = {
    "Qwen--Qwen3-30B-A3B-FP8": (30.5, 8.4),
    "Qwen--Qwen3-VL-30B-A3B-Instruct": (30.5, 16),
    "Qwen--Qwen3-VL-4B-Instruct": (4.02, 16),
    "Qwen--Qwen3.5-27B": (27.3, 16),
    "Qwen--Qwen3.5-35B-A3B": (35.5, 16),
    "bge_large": (0.335, 16),
    "google--gemma-4-26B-A4B": (25.2, 16),
    "meta-models--Muse-Glimmer-30B": (27.85, 16),
    "nvidia--Gemma-4-26B-A4B-NVFP4": (25.2, 5.6),
    "nvidia--Gemma-4-31B-IT-NVFP4": (30.7, 8.2),
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (31.6, 16),
    "nvidia--NVIDIA-Nemotron-3.5-Lightning-30B-A3B-NVFP4": (32.9, 16),
    "nvidia--Qwen3.6-27B-NVFP4": (27.3, 6.2),
    "nvidia--Qwen3.6-35B-A3B-NVFP4": (35.5, 5.1),
    "openai--gpt-oss-120b": (116.8, 4.5),
    "openai--gpt-oss-20b": (20.9, 5.3),
    "qwen3_embedding_8b": (8.19, 16),
}
TOO_LARGE = [
    "Qwen--Qwen3.5-122B-A10B",
    "deepseek_v3",
    "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
]


@pytest.fixture
def plan(shared_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv(STAND_IN_VARIABLE, "libabsent.so.1")  # so that a GPU here is not planned for

    def run(name, *flags):
        shutil.copy(shared_data / "models" / "configs" / f"{name}.json", tmp_path / "config.json")
        status = main(["plan", str(tmp_path), "--device=cuda", "--memory-limit=72GiB", *flags])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run


@pytest.mark.parametrize("name", FITTING)
def test_a_config_that_fits_is_planned_with_its_weights_in_their_format(plan, name):
    status, printed = plan(name)
    assert status == 0
    number, unit = re.search(r"Weights +([\d.,]+) ([MG])iB", printed).groups()
    billions, bits = FITTING[name]
    num_bytes = float(number.replace(",", "")) * {"M": 2**20, "G": 2**30}[unit]
    assert num_bytes == pytest.approx(billions * 1e9 * bits / 8, rel=0.05)


@pytest.mark.parametrize("name", TOO_LARGE)
def test_one_that_is_too_large_is_refused_with_its_sizes_and_what_would_help(plan, name):
    status, printed = plan(name)
    assert status != 0
    assert re.search(r"does not fit .* 72.0 GiB: its weights take [\d,.]+ GiB", printed)
    assert "--tensor-parallel-size" in printed


def test_only_a_default_step_gives_way_to_a_model_that_barely_fits(plan):
    assert "2,048 tokens a step" in plan("Qwen--Qwen3.5-35B-A3B")[1]
    assert "does not fit" in plan("Qwen--Qwen3.5-35B-A3B", "--max-num-batched-tokens=8192")[1]
