"""gpt-oss with its experts in MXFP4. test_families.py has it in bf16."""

import functools
import json
import re

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.bench.offline.roofline import model_cost, roofline_seconds
from ebbtide.cli import main
from ebbtide.config.model import ModelSettings
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import MIB
from ebbtide.weights.files import locate_model
from tests.checkpoints import (
    copy_checkpoint,
    edit_json,
    read_tensors,
    write_checkpoint,
    write_json,
    write_tensors,
)
from tests.families import save_model
from tests.gpt_oss_files import SKIPPED, converted, save_in_mxfp4, write_as_gguf
from tests.memory.test_plan import mebibytes
from tests.models.comparing import TOLERANCE, errors, run_in_chunks, their_logprobs
from tests.models.test_build import build, refusal
from tests.models.test_gguf_models import distance, logits

DOWN = "model.layers.1.mlp.experts.down_proj"
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": SKIPPED}
# The defaults are those of the larger published model.
PUBLISHED = {"model_type": "gpt_oss", "quantization_config": MXFP4}
LAYERS_AND_EXPERTS = {"20b": (24, 32), "120b": (36, 128)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """With the limit that a GGUF file implies."""
    folder = tmp_path_factory.mktemp("mxfp4")
    return save_in_mxfp4(folder, swiglu_limit=7.0), folder


@pytest.mark.parametrize(
    ("quantization", "tolerance"), [(None, TOLERANCE), ("int8", 0.1), ("int4", 0.6)]
)
def test_mxfp4_gives_transformers_logprobs_and_stays_under_any_quantization(
    saved, quantization, tolerance
):
    model, folder = saved
    token_ids, ours = run_in_chunks(folder, quantization=quantization)
    # The median, since a token whose experts were nearly tied may get others.
    assert np.median(errors(ours, their_logprobs(model, token_ids))) < tolerance
    cost = functools.partial(model_cost, build(folder))
    assert cost(quantization).moe_layers == cost(None).moe_layers


def test_a_layer_that_the_config_skips_is_read_in_bf16(tmp_path):
    model = save_in_mxfp4(tmp_path, skipped_layers=[1])
    token_ids, ours = run_in_chunks(tmp_path)
    assert np.median(errors(ours, their_logprobs(model, token_ids))) < TOLERANCE
    for with_weights in (True, False):
        small, large = model_cost(build(tmp_path, with_weights)).moe_layers
        assert large.expert_bytes > 2.5 * small.expert_bytes


def test_a_bf16_checkpoint_that_kept_its_quantization_config_loads(saved, tmp_path):
    expected = logits(save_model(saved[0], tmp_path))
    edit_json(tmp_path / "config.json", quantization_config=MXFP4)
    np.testing.assert_array_equal(logits(tmp_path), expected)


def test_gguf_gives_the_logits_of_its_source(saved, tmp_path):
    metadata, tensors = converted(*saved)
    path = write_as_gguf(tmp_path / "mxfp4.gguf", metadata, tensors)
    np.testing.assert_allclose(logits(path), logits(saved[1]), atol=1e-4)
    np.testing.assert_array_equal(logits(path, chunk=5, num_threads=1), logits(path))
    exact = logits(write_as_gguf(tmp_path / "bf16.gguf", metadata, tensors, Type.BF16))
    assert distance(exact, logits(save_model(saved[0], tmp_path / "bf16"))) < 0.005
    usual = logits(write_as_gguf(tmp_path / "q8.gguf", metadata, tensors, others=Type.Q8_0))
    assert 0 < np.median(np.abs(usual - exact)) < 0.1 * exact.std()


def test_the_end_of_a_harmony_message_does_not_end_a_gguf_models_reply(saved, tmp_path):
    metadata, tensors = converted(*saved)
    metadata["tokenizer.ggml.tokens"][-3:] = "<|end|>", "<|return|>", "<|call|>"
    settings = ModelSettings(str(write_as_gguf(tmp_path / "m.gguf", metadata, tensors)))
    assert locate_model(settings, with_weights=False).end_token_ids == {0, 2, 298, 299}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("_scales", None, f"missing tensor {DOWN}_scales"),
        ("_scales", lambda values: values[:, :, 1:].copy(), f"{DOWN}_scales of shape"),
        ("_blocks", lambda values: values.view(np.int8), "_blocks as 'I8', where MXFP4 calls for"),
        ("_scales", lambda values: values | 255, "_scales' has a scale that is not a number"),
    ],
)
def test_a_damaged_checkpoint_is_refused_with_the_tensors_name(
    saved, tmp_path, name, change, message
):
    tensors = read_tensors(copy_checkpoint(saved[1], tmp_path))
    values = tensors.pop(DOWN + name)
    write_tensors(tmp_path, tensors | ({DOWN + name: change(values)} if change else {}))
    with pytest.raises(ModelLoadError, match=re.escape(message)):
        logits(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 100}, "intermediate_size is 100; it must be a multiple of 32"),
        ({"experts_per_token": 3}, "experts_per_token is 3"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"quantization_config": MXFP4 | {"modules_to_not_convert": [1]}}, "modules_to_not_conv"),
        ({"quantization_config": {"quant_method": "fp8"}}, "'fp8'; it must be mxfp4"),
    ],
)
def test_a_config_that_cannot_be_run_is_refused(tmp_path, change, message):
    write_json(tmp_path / "config.json", PUBLISHED | change)
    assert message in refusal(tmp_path, with_weights=False)


def test_mxfp4_is_refused_in_a_family_that_does_not_read_it(tmp_path):
    folder = write_checkpoint(tmp_path, quantization_config=MXFP4)
    assert re.search("quantization_config is .*mxfp4.* not supported in Llama", refusal(folder))


def test_dummy_weights_are_in_mxfp4_and_give_finite_logprobs(saved):
    dummy, real = (build(saved[1], load_format=each) for each in ("dummy", "auto"))
    assert model_cost(dummy) == model_cost(real)
    _, ours = run_in_chunks(saved[1], load_format="dummy")
    assert 0.5 < np.std([entry.logprob for entry in ours[-1].values()]) < 2


@pytest.mark.parametrize("size", LAYERS_AND_EXPERTS)
def test_the_plan_of_a_published_model_is_that_of_a_hand_calculation(
    size, shared_data, tmp_path, capsys, caplog
):
    config = json.loads((shared_data / f"models/configs/openai--gpt-oss-{size}.json").read_text())
    write_json(tmp_path / "config.json", config)
    build(tmp_path, with_weights=False)
    assert not caplog.records
    num_layers, num_experts = LAYERS_AND_EXPERTS[size]
    half = num_layers // 2 * 2 * 8 * 64 * 2  # K and V, of 8 heads of 64, in bf16

    assert main(["plan", str(tmp_path), "--memory-limit", "200GiB"]) == 0
    text = capsys.readouterr().out
    experts = num_experts * 3 * 2880 * (2880 * 4.25 / 8 + 4)  # with float32 biases
    attention = 2880 * (2 * 4096 + 2 * 512) * 2
    weights = num_layers * (experts + attention) + 2 * 201_088 * 2880 * 2
    assert mebibytes(text, "Weights") == pytest.approx(weights / MIB, rel=0.01)
    assert f"per token: {half:,} bytes, and {half:,} more within a window of 128 tokens" in text


def test_the_roofline_counts_each_matrix_at_its_own_size_and_rate(tmp_path):
    write_json(tmp_path / "config.json", PUBLISHED | {"num_hidden_layers": 2})
    cost = model_cost(build(tmp_path, with_weights=False))
    in_mxfp4, in_bf16 = 2 * 4 * 3 * 2880**2, 2 * 2880 * (2 * 4096 + 2 * 512 + 128)
    read = in_mxfp4 * 4.25 / 8 + 2 * (in_bf16 + 201_088 * 2880)
    assert cost.weight_bytes == pytest.approx(read, rel=1e-3)
    least = roofline_seconds(cost, [(10, 0)], bandwidth=1, flops=1, int4_ops=4)
    assert least == pytest.approx(10 * 2 * (in_bf16 + in_mxfp4 / 4), rel=1e-3)
