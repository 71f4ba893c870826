"""`--kv-cache-dtype fp8` and `--dtype auto` on a GPU, against transformers."""

import ml_dtypes
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from ebbtide.backends.cuda.backend import CudaBackend
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.loader import ModelLoader
from ebbtide.ops.attention import Attention
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.types.sizes import GIB
from ebbtide.weights.files import locate_model
from tests.backends.cuda.rig import model_of
from tests.backends.cuda.served import errors_of, greedy
from tests.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.families import reference_model

# The values' is so small that most of them are clamped, so a scale that is not used shows.
SCALES = 0.013, 0.0011
ATTENTION = "model.layers.0.self_attn"


def with_scales(folder, scales):
    write_checkpoint(folder, num_hidden_layers=1)
    added = {f"{ATTENTION}.{name}": np.array(value, np.float32) for name, value in scales.items()}
    write_tensors(folder, read_tensors(folder) | added)
    return folder


def planned(folder, **keywords):
    settings = EngineSettings.from_keywords(str(folder), device="cuda", **keywords)
    files = locate_model(settings.model, with_weights=True)
    return ModelLoader(CudaBackend(72 * GIB), "model", settings, files)


class Fp8Cache(DynamicCache):
    def update(self, keys, values, *args, **keywords):
        def rounded(x, scale):
            codes = (x.numpy() / np.float32(scale)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
            return torch.tensor(codes.astype(np.float32) * np.float32(scale))

        return super().update(*map(rounded, (keys, values), SCALES), *args, **keywords)


def test_an_fp8_cache_is_rounded_with_the_checkpoints_scales(serve, tmp_path):
    folder = with_scales(tmp_path, dict(zip(("k_scale", "v_scale"), SCALES, strict=True)))
    llm = serve(folder, kv_cache_dtype="fp8_e4m3")
    (output,) = llm.generate({"prompt_token_ids": list(range(3, 23))}, greedy(3))
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def error_with(cache):
        @torch.no_grad()
        def logprobs(tokens):
            logits = theirs(torch.tensor([tokens]), past_key_values=cache()).logits
            return logits[0, :-1].log_softmax(-1).numpy()

        return errors_of(output, logprobs).mean()

    assert error_with(Fp8Cache) < 0.03 < 0.2 < error_with(DynamicCache)


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, (1, 1)),
        ({"k_proj.k_scale": 2, "v_proj.v_scale": [3]}, (2, 3)),
        ({"k_scale": [[[2]], [[5]]], "v_scale": [[[4]], [[3]]]}, (5, 4)),
        ({"kv_scale": 7}, (7, 7)),
    ],
)
def test_each_spelling_of_the_scales_is_read(stored, expected, tmp_path):
    model = model_of(with_scales(tmp_path, stored), kv_cache_dtype="fp8")
    assert [op.kv_scales for op in model.ops if isinstance(op, Attention)] == [expected]


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf, []])
def test_a_scale_that_cannot_be_one_is_refused_by_name(scale, tmp_path):
    with pytest.raises(ModelLoadError, match=f"{ATTENTION}.v_scale"):
        model_of(with_scales(tmp_path, {"v_scale": scale}), kv_cache_dtype="fp8")


def test_fp8_halves_a_block_and_int8_is_refused(tmp_path):
    write_checkpoint(tmp_path)
    plain, fp8 = (planned(tmp_path, kv_cache_dtype=each).size(64) for each in ("auto", "fp8"))
    assert plain.layouts[0].block_bytes == 2 * fp8.layouts[0].block_bytes
    with pytest.raises(SettingsError, match=r"int8 is not supported on a GPU.*fp8"):
        planned(tmp_path, kv_cache_dtype="int8").size(64)


@pytest.mark.parametrize("stored", ["float16", "bfloat16"])
def test_auto_keeps_the_checkpoints_bits(stored, tmp_path):
    runner = planned(write_checkpoint(tmp_path, dtype=stored)).runner(64).inner
    runner_dtype = runner._design.dtype
    weights = runner._design.survey.weights.load(torch.device("cpu"))
    head = weights.matrices[runner._design.survey.head.weight].rows[:300]
    assert runner_dtype == getattr(torch, stored)
    expected = read_tensors(tmp_path)["lm_head.weight"].astype(np.float32)
    assert np.array_equal(head.float().numpy(), expected)


def test_auto_is_bfloat16_for_a_family_that_overflows_float16(tmp_path):
    gemma = reference_model("gemma2")
    for weight in gemma.parameters():
        weight.data *= 1.001  # more bits than bfloat16 has
    gemma.half().save_pretrained(tmp_path)
    choice = planned(tmp_path).choices["dtype"]
    assert choice.value == "bfloat16"
    assert "overflow" in choice.reason
