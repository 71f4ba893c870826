"""Checkpoints with more bits than bf16 has, against transformers in float32."""

import json

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from ebbtide import LLM, SamplingParams
from ebbtide._kernels import supported_kernels
from ebbtide.backends.cpu.backend import CpuHardware
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import ModelSettings
from ebbtide.engine_core.resolution import dry_run
from ebbtide.models.build import build_model, fetch_model
from ebbtide.types.errors import ModelLoadError
from tests.checkpoints import (
    TOKENIZER_SIZE,
    edit_json,
    read_tensors,
    write_checkpoint,
    write_tensors,
    write_tokenizer,
)
from tests.families import load_reference, reference_model
from tests.gguf_files import convert
from tests.lora.test_against_peft import adapted, check
from tests.models.comparing import PROMPT, errors, our_logprobs, run_in_chunks, their_logprobs

# Of a logprob at the median position. Rounding the weights to bf16 gives over 0.01.
TOLERANCE = 0.005


def save_finer(folder, family, dtype=torch.float16, **changes):
    """Returns the model in float32. Its values fill the bits of `dtype`."""
    model = reference_model(family, **changes)
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data *= 1 + torch.rand_like(parameter) / 64
    model.to(dtype).save_pretrained(folder)
    write_tokenizer(folder)
    return load_reference(folder)


def error_of(path, model, **settings):
    token_ids, ours = run_in_chunks(path, **settings)
    return np.median(errors(ours, their_logprobs(model, token_ids)))


def resolved_dtype(path, **settings):
    resolution = dry_run([EngineSettings.from_keywords(str(path), device="cpu", **settings)])
    return resolution.settings[0].model.dtype


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fp16")
    return folder, save_finer(folder, "llama", num_heads=8)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gpt2", torch.float32),
        ("gemma3", torch.float32),
        ("mixtral", torch.float16),
        ("gpt_oss", torch.float16),
        ("deepseek_v3", torch.float16),
        ("qwen3_next", torch.float32),
    ],
)
def test_by_default_a_checkpoint_keeps_the_bits_that_bf16_would_round(family, dtype, tmp_path):
    model = save_finer(tmp_path, family, dtype)
    rounded = error_of(tmp_path, model, dtype="bfloat16")
    assert error_of(tmp_path, model) < min(rounded / 4, 2 * TOLERANCE)


@pytest.mark.parametrize("name", [kernels.name for kernels in supported_kernels()])
def test_every_instruction_set_runs_it_whatever_the_load(llama, name, monkeypatch):
    monkeypatch.setenv("EBBTIDE_ISA", name)
    folder, model = llama
    asked = {"top": 5, "new_tokens": 5}
    token_ids, whole = our_logprobs(folder, 2 * PROMPT, num_threads=1, **asked)
    assert np.median(errors(whole, their_logprobs(model, token_ids))) < TOLERANCE
    load = {"max_num_batched_tokens": 29, "max_num_seqs": 4, "num_threads": 3, "block_size": 32}
    assert our_logprobs(folder, 2 * PROMPT, **asked, **load) == (token_ids, whole)


@pytest.mark.parametrize("stored", [Type.F16, Type.F32], ids=str)
def test_a_gguf_file_keeps_them(llama, stored, tmp_path):
    folder, model = llama
    assert error_of(convert(folder, tmp_path / "m.gguf", stored), model) < TOLERANCE


def test_two_ranks_keep_them(llama):
    assert error_of(*llama, tensor_parallel_size=2) < TOLERANCE


def test_it_is_a_base_for_adapters(tmp_path):
    model = adapted(save_finer(tmp_path / "base", "llama"), tmp_path / "adapter")
    check(model, tmp_path / "base", tmp_path / "adapter", tolerance=2 * TOLERANCE)


def test_a_draft_model_changes_no_token(llama):
    folder, _ = llama
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True, logprobs=2)

    def answer(speculation):
        with LLM(folder, speculative_config=speculation) as llm:
            return llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)[0].outputs

    assert answer({"model": str(folder), "num_speculative_tokens": 3}) == answer("off")


@pytest.mark.parametrize("cache", ["bfloat16", "int8"])
def test_the_kv_cache_may_have_another_type(llama, cache):
    assert error_of(*llama) < error_of(*llama, kv_cache_dtype=cache) < 0.1


def test_the_kv_cache_alone_may_be_float16(llama, tmp_path):
    assert run_in_chunks(llama[0], kv_cache_dtype="float16") == run_in_chunks(llama[0])
    model = load_reference(write_checkpoint(tmp_path))
    assert error_of(tmp_path, model, kv_cache_dtype="float16") < error_of(tmp_path, model) / 2


def test_steps_are_sized_by_the_speed_of_the_kernels_that_run_it():
    def speeds(name, has_float16):
        return CpuHardware(arithmetic=name, num_threads=8).machine(has_float16)

    assert speeds("amx", True) == speeds(choose_kernels(True).name, False) != speeds("amx", False)


def test_weights_and_activations_outside_the_range_of_float16_lose_nothing(tmp_path):
    save_finer(tmp_path, "llama", torch.float32)
    expected = run_in_chunks(tmp_path)
    factors = {"up_proj": np.float32(2**30), "down_proj": np.float32(2**-30)}
    tensors = read_tensors(tmp_path)
    for name, tensor in tensors.items():
        tensors[name] = tensor * factors.get(name.split(".")[-2], 1)
    write_tensors(tmp_path, tensors)
    assert run_in_chunks(tmp_path) == expected


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_weight_that_is_not_finite_is_named(tmp_path, dtype, value):
    tensors = read_tensors(write_checkpoint(tmp_path, dtype=dtype))
    tensors["lm_head.weight"] = tensors["lm_head.weight"].copy()
    tensors["lm_head.weight"][TOKENIZER_SIZE - 1, 3] = value
    write_tensors(tmp_path, tensors)
    with pytest.raises(ModelLoadError, match="NaN or infinity in tensor 'lm_head"):
        LLM(tmp_path, dtype="half")


class TestAuto:
    def test_the_tensors_count_and_not_the_config(self, llama, tmp_path):
        assert resolved_dtype(llama[0]) == "float16"
        edit_json(write_checkpoint(tmp_path) / "config.json", torch_dtype="float32")
        assert resolved_dtype(tmp_path) == "bfloat16"

    def test_a_bf16_model_that_was_widened_goes_back(self, tmp_path):
        tensors = read_tensors(write_checkpoint(tmp_path))
        expected = run_in_chunks(tmp_path)
        write_tensors(tmp_path, {name: each.astype(np.float32) for name, each in tensors.items()})
        assert run_in_chunks(tmp_path) == expected
        assert resolved_dtype(convert(tmp_path, tmp_path / "m.gguf", Type.F16)) == "bfloat16"

    def test_quantised_weights_stay_with_bf16(self, llama, tmp_path):
        assert resolved_dtype(llama[0], quantization="int8") == "bfloat16"
        assert resolved_dtype(convert(llama[0], tmp_path / "m.gguf", Type.Q8_0)) == "bfloat16"

    @pytest.mark.parametrize(
        ("stated", "expected"),
        [("bfloat16", "bfloat16"), ("float16", "float16"), (None, "float16")],
    )
    def test_a_plan_without_weights_goes_by_the_config(self, tmp_path, stated, expected):
        config = write_checkpoint(tmp_path, weights=False) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"torch_dtype": stated}))
        assert resolved_dtype(tmp_path) == expected

    @pytest.mark.parametrize(("dtype", "count"), [("auto", 0), ("half", 0), ("bfloat16", 1)])
    def test_only_rounding_to_bf16_gets_a_notice(self, llama, caplog, dtype, count):
        settings = ModelSettings(str(llama[0]), dtype=dtype)
        build_model(fetch_model(settings), settings)
        assert caplog.text.count("has weights that bf16 rounds") == len(caplog.records) == count
