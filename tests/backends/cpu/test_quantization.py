"""int8 and int4 through `LLM`, and the file that keeps their packed weights."""

import logging
import os
import time
import tracemalloc

import numpy as np
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide._kernels import supported_kernels
from ebbtide.backends.cpu import packing
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model
from ebbtide.types.errors import SettingsError
from ebbtide.weights import content
from ebbtide.weights.files import locate_model
from tests.checkpoints import TOKENIZER_SIZE, read_tensors, write_checkpoint, write_tensors
from tests.weights.replacing import overwrite, rename_over

PROMPT = np.random.default_rng(0).integers(3, TOKENIZER_SIZE, 60).tolist()
ODD_SHAPE = {
    "hidden_size": 112,
    "intermediate_size": 201,
    "num_attention_heads": 7,
    "num_key_value_heads": 1,
    "attention_bias": True,
    "mlp_bias": True,
}


def scores(folder, **settings):
    llm = LLM(str(folder), max_model_len=64, **settings)
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [output] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
    scored = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    return np.array([entry[token].logprob for token, entry in scored])


def runner_of(folder, quantization, with_weights=True):
    settings = ModelSettings(str(folder))
    model = build_model(locate_model(settings, with_weights), settings)
    return CpuRunner(model, ThreadPool(2), StepShape(16, 1, 16, 0), quantization)


@pytest.mark.parametrize("isa", [kernels.name for kernels in supported_kernels()])
@pytest.mark.parametrize("tied", [False, True])
def test_each_format_is_as_far_from_bf16_as_its_bits_allow(tmp_path, monkeypatch, isa, tied):
    monkeypatch.setenv("EBBTIDE_ISA", isa)
    folder = write_checkpoint(tmp_path, tie_word_embeddings=tied, **ODD_SHAPE)
    exact = scores(folder)
    errors = {name: (scores(folder, quantization=name) - exact).std() for name in ("int8", "int4")}
    assert 0.01 < errors["int8"] < 0.05 * exact.std() < errors["int4"] < 0.25 * exact.std()


def test_the_standard_model_has_the_documented_sizes(smol_360m):
    sizes = [runner_of(smol_360m, name, False).weight_bytes for name in (None, "int8", "int4")]
    assert [round(size / 1e6) for size in sizes] == [726, 365, 229]


def test_loading_holds_only_a_few_rows_that_are_not_yet_quantized(tmp_path):
    folder = write_checkpoint(
        tmp_path, hidden_size=512, intermediate_size=4096, num_hidden_layers=1
    )
    runner = runner_of(folder, "int4")
    tracemalloc.start()
    try:
        runner.load_weights()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 512 * 4096  # half of one tensor


@pytest.mark.parametrize("name", ["bitsandbytes", "quark"])
def test_another_method_is_refused_with_those_that_exist(tiny_llama, name):
    with pytest.raises(SettingsError, match=f"int8 or int4.*{name}"):
        LLM(str(tiny_llama), quantization=name)


def test_vllms_name_for_gguf_gets_a_notice(tiny_llama, caplog):
    with caplog.at_level(logging.WARNING, "ebbtide"):
        assert np.array_equal(scores(tiny_llama, quantization="gguf"), scores(tiny_llama))
    assert "gguf has no effect" in caplog.text


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """A model whose quantising counts as slow, its scores, and the file that was kept."""
    monkeypatch.setattr(packing, "SLOW_SECONDS", 0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = write_checkpoint(tmp_path / "model")
    first = scores(folder, quantization="int4")
    [file] = (tmp_path / "cache" / "ebbtide").iterdir()
    return folder, first, file


def test_a_second_start_reads_the_kept_weights(kept, monkeypatch):
    folder, first, _ = kept
    monkeypatch.delattr(packing.PackedWeights, "_pack")
    assert np.array_equal(scores(folder, quantization="int4"), first)


@pytest.mark.parametrize(
    ("harm", "verdict"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:3000] + bytes([data[3000] ^ 1]) + data[3001:], "damaged"),
        (lambda data: data.replace(b"weights\n\x01", b"weights\n\x09", 1), "stale"),
    ],
)
def test_a_harmed_file_is_made_again(kept, caplog, harm, verdict):
    folder, first, file = kept
    whole = file.read_bytes()
    file.write_bytes(harm(whole))
    with caplog.at_level(logging.WARNING, "ebbtide"):
        assert np.array_equal(scores(folder, quantization="int4"), first)
    assert verdict in caplog.text
    assert file.read_bytes() == whole


def test_changed_weights_replace_their_kept_form(kept):
    folder, first, file = kept
    tensors = read_tensors(folder)
    tensors["lm_head.weight"] = tensors["lm_head.weight"][::-1].copy()
    write_tensors(folder, tensors)
    second = scores(folder, quantization="int4")
    assert not np.array_equal(second, first)
    assert np.array_equal(second, scores(folder, quantization="int4", quantization_cache_dir="off"))
    assert os.listdir(file.parent) == [file.name]


@pytest.mark.parametrize("replace", [overwrite, rename_over])
def test_other_weights_of_the_same_size_and_time_are_quantized_anew(kept, tmp_path, replace):
    folder, first, _ = kept
    other = write_checkpoint(tmp_path / "other", seed=1)
    replace(folder / "model.safetensors", other / "model.safetensors")
    content.known_digests.clear()  # as in a new process
    second = scores(folder, quantization="int4")
    assert not np.array_equal(second, first)
    assert np.array_equal(second, scores(other, quantization="int4", quantization_cache_dir="off"))


def test_a_touched_source_is_hashed_once_and_keeps_its_copy(kept, monkeypatch):
    folder, first, _ = kept
    monkeypatch.delattr(packing.PackedWeights, "_pack")
    (folder / "model.safetensors").touch()
    assert np.array_equal(scores(folder, quantization="int4"), first)
    content.known_digests.clear()  # as in a new process
    monkeypatch.delattr(content, "hash_file")
    assert np.array_equal(scores(folder, quantization="int4"), first)


def test_a_kept_copy_is_no_more_readable_than_its_source(kept):
    folder, _, file = kept
    (folder / "model.safetensors").chmod(0o600)
    file.chmod(0o644)
    scores(folder, quantization="int4")
    assert file.stat().st_mode & 0o777 == 0o600
    file.rename(file.with_suffix(".partial")).chmod(0o644)  # as a killed writer leaves it
    scores(folder, quantization="int4")
    assert file.stat().st_mode & 0o777 == 0o600
    assert file.parent.stat().st_mode & 0o777 == 0o700


def test_only_slow_quantising_is_kept(kept, monkeypatch):
    folder, _, file = kept
    scores(folder)
    scores(folder, quantization="int8", quantization_cache_dir="off")
    monkeypatch.setattr(packing, "SLOW_SECONDS", 1000)
    scores(folder, quantization="int8")
    assert os.listdir(file.parent) == [file.name]


def test_waiting_for_the_disk_is_not_slow_quantising(kept, monkeypatch):
    folder, _, file = kept
    pack = packing.PackedWeights._pack
    monkeypatch.setattr(packing.PackedWeights, "_pack", lambda *job: time.sleep(0.02) or pack(*job))
    monkeypatch.setattr(packing, "SLOW_SECONDS", 0.1)
    scores(folder, quantization="int8", num_threads=1)
    assert os.listdir(file.parent) == [file.name]


def test_a_folder_that_cannot_be_written_costs_only_a_warning(kept, caplog):
    folder, first, file = kept
    with caplog.at_level(logging.WARNING, "ebbtide"):
        again = scores(folder, quantization="int4", quantization_cache_dir=str(file / "below"))
    assert np.array_equal(again, first)
    assert "--quantization-cache-dir" in caplog.text
