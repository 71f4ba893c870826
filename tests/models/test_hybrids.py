"""What only the hybrid families have, against transformers in fp32."""

import copy
import functools
import json
import re

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ebbtide import cli
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.ops.recurrent import GatedDeltaNet
from ebbtide.weights.views import read_floats
from tests.checkpoints import TOKENIZER_SIZE, read_tensors, write_json, write_tensors
from tests.families import (
    EAGER,
    HYBRIDS,
    family_config,
    randomized,
    reference_model,
    save_family,
    save_model,
)
from tests.models.comparing import TOLERANCE, errors, our_logprobs, run_in_chunks, their_logprobs
from tests.models.test_build import build, refusal
from tests.models.ties import logprobs_with_our_ties

TEXT = np.random.default_rng(1).integers(3, TOKENIZER_SIZE, 1900).tolist()


def median_error(ours, model, token_ids):
    """Not the mean: at some positions, rounding swaps two experts whose scores are close."""
    return np.median(errors(ours, their_logprobs(model, token_ids)))


@pytest.fixture(scope="module")
def long_run(tmp_path_factory):
    """By family: transformers' model, 2,000 tokens of which we decoded 100, and our logprobs."""

    @functools.cache
    def run(family):
        model = reference_model(family)
        folder = save_model(model, tmp_path_factory.mktemp(family))
        sizes = {"max_num_batched_tokens": 300, "max_num_seqs": 4}
        return model, *our_logprobs(folder, TEXT, top=10, new_tokens=100, **sizes)

    return run


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_state_does_not_drift_in_2000_tokens(long_run, family):
    model, token_ids, ours = long_run(family)
    error = errors(ours, their_logprobs(model, token_ids))
    first, *_, decoded = medians = [np.median(part) for part in np.array_split(error, 20)]
    assert max(medians) < TOLERANCE
    assert decoded < 2 * first
    assert error.mean() < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "granite_hybrid"])
def test_a_state_that_forgot_after_some_hundred_tokens_would_fail(long_run, family):
    model, token_ids, ours = long_run(family)
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            bias = model.get_parameter(name.replace("A_log", "dt_bias"))
            parameter.data = parameter.maximum((0.02 / torch.nn.functional.softplus(bias)).log())
    assert median_error(ours, model, token_ids) > TOLERANCE


def without_the_first_tap(weight):
    weight[..., 0] = 0


def without_gates(weight):
    weight.view(-1, 2, 32, weight.shape[1])[:, 1] = 0


@pytest.mark.parametrize(
    ("family", "tensors", "damage"),
    [
        ("qwen3_5", "conv1d", without_the_first_tap),
        ("qwen3_5", "q_proj", without_gates),
        ("qwen3_5", "in_proj_a", torch.Tensor.zero_),
        ("qwen3_5", "in_proj_b", torch.Tensor.zero_),
        ("qwen3_5_moe", "shared_expert_gate", torch.Tensor.zero_),
        ("qwen3_5_moe", "shared_expert.down_proj", torch.Tensor.zero_),
        ("qwen3_next", "in_proj_ba", torch.Tensor.zero_),
        ("lfm2", "conv.conv", without_the_first_tap),
        ("lfm3", "conv.conv", without_the_first_tap),
        ("lfm3", "g_proj", torch.Tensor.zero_),
        ("nemotron_h", "conv1d", without_the_first_tap),
        ("nemotron_h", "shared_experts.down_proj", torch.Tensor.zero_),
        ("nemotron_h", "fc2_latent_proj", torch.Tensor.zero_),
        ("granite_hybrid", "shared_mlp.output_linear", torch.Tensor.zero_),
    ],
)
def test_a_missing_tap_gate_or_expert_would_fail(long_run, family, tensors, damage):
    model, token_ids, ours = long_run(family)
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if name.endswith(f"{tensors}.weight"):
            damage(parameter.data)
    assert median_error(ours[:199], model, token_ids[:200]) > TOLERANCE


GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("family", "changes", "missed"),
    [
        (
            "qwen3_5",
            {"attention_bias": True, "tie_word_embeddings": True, "rope_scaling": YARN},
            {},
        ),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 3, "linear_conv_kernel_dim": 2}, {}),
        ("qwen3_5", {"head_dim": 20}, {}),  # of which 5 would rotate
        ("qwen3_next", {"norm_topk_prob": False, "linear_num_key_heads": 6}, {}),
        ("lfm2", {"conv_bias": True, "block_auto_adjust_ff_dim": False}, {}),
        ("lfm2_moe", {"use_expert_bias": False, "routed_scaling_factor": 1.5}, {}),
        ("lfm3", {"use_sandwich_norm": False, "attention_bias": True}, {}),
        ("lfm3", {"use_attention_gate": False, "tie_word_embeddings": False}, {}),
        ("nemotron_h", GROUPS | {"moe_latent_size": None}, {"topk_group": 4}),
        ("nemotron_h", {"mlp_bias": True, "use_bias": True, "use_conv_bias": False}, {}),
        ("nemotron_h", {"time_step_limit": (0.05, 0.3)}, {"time_step_limit": (0.0, 0.3)}),
        ("granite_hybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}, {}),
        ("nemotron_h", {"head_dim": 7, "mtp_layers_block_type": ["full_attention", "mlp"]}, {}),
        ("granite_hybrid", {"mamba_n_groups": 7, "mamba_proj_bias": True}, {}),
    ],
    ids=str,
)
def test_rarer_settings_give_transformers_logprobs(tmp_path, family, changes, missed):
    model = reference_model(family, **changes)
    token_ids, ours = run_in_chunks(save_model(model, tmp_path))
    error = errors(ours, their_logprobs(model, token_ids))
    assert np.quantile(error, 0.75) < TOLERANCE
    if missed:
        assert (
            median_error(ours, reference_model(family, **changes | missed), token_ids) > TOLERANCE
        )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_is_taken_out_of_a_multimodal_checkpoint(tmp_path, family, caplog):
    text = family_config(family).to_dict()
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
    vision |= {
        "patch_size": 2,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": 4,
    }
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision)
    model = randomized(AutoModelForImageTextToText.from_config(config, **EAGER))
    folder = save_model(model, tmp_path)
    assert any(".visual." in name for name in read_tensors(folder))
    token_ids, ours = run_in_chunks(folder)
    errors_from = functools.partial(errors, ours)
    assert np.median(errors_from(logprobs_with_our_ties(model, token_ids, errors_from))) < TOLERANCE
    assert "does not read" not in caplog.text


def test_vectors_in_fp32_keep_their_precision_and_get_no_notice(tmp_path, caplog):
    tensors = read_tensors(save_family(tmp_path, "qwen3_5"))
    (name,) = (each for each in tensors if each.endswith("layers.0.linear_attn.A_log"))
    values = np.linspace(0.123456, 2, len(tensors[name]), dtype=np.float32)
    write_tensors(tmp_path, tensors | {name: values})
    first = next(op for op in build(tmp_path).ops if isinstance(op, GatedDeltaNet))
    np.testing.assert_array_equal(read_floats(first.decay_rates.parts[0], 0, len(values)), values)
    assert "rounded" not in caplog.text


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_5", {"linear_num_key_heads": 4}, "a divisor of the 6 value heads"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, 'it must be "silu" or "swish"'),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3_5", {"linear_conv_kernel_dim": 17}, "from 2 to 16"),
        ("qwen3_5", {"layer_types": ["conv", [], 3]}, "layer_types has 'conv'"),
        ("qwen3_5", {"num_hidden_layers": 2}, "an entry for each of 2 layers"),
        ("qwen3_next", {"use_sliding_window": True}, "use_sliding_window is True"),
        ("lfm2", {"intermediate_size": 1}, "the MLP's width comes to 0"),
        ("lfm2", {"full_attn_idxs": 1}, "a list of layer numbers"),
        ("lfm3", {"sliding_window": None}, "layer_types has 'sliding_attention'"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "a text of the letters"),
        ("nemotron_h", {"layers_block_type": ["mlp"]}, "none of its layers has attention"),
        ("nemotron_h", {"num_hidden_layers": 4}, "num_hidden_layers is 4; it must be 5"),
        ("nemotron_h", {"n_group": 6}, "two experts in each group"),
        ("nemotron_h", {"n_group": 3, "num_experts_per_tok": 3}, "topk_group is 1"),
        ("nemotron_h", {"time_step_limit": [1, 0]}, "a least and a greatest step"),
        ("granite_hybrid", {"mamba_n_heads": 5}, "cuts 224 channels"),
        ("granite_hybrid", {"position_embedding_type": "alibi"}, "position_embedding_type is"),
        ("granite_hybrid", {"logits_scaling": 0}, "logits_scaling is 0"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, family, changes, cause):
    family_config(family).save_pretrained(tmp_path)
    assert cause in refusal(tmp_path, load_format="dummy", hf_overrides=changes)


def test_each_published_config_is_planned_at_transformers_size(shared_data, tmp_path, caplog):
    paths = sorted((shared_data / "models/configs").iterdir())
    paths = [path for path in paths if re.search(r"Qwen3\.\d|Nemotron", path.name)]
    assert len(paths) >= 8
    for path in paths:
        config = json.loads(path.read_text())
        config.pop("quantization_config", None)
        write_json(tmp_path / "config.json", config)
        with torch.device("meta"):
            text = AutoConfig.for_model(**config.get("text_config", config))
            num_weights = AutoModelForCausalLM.from_config(text).num_parameters()
        runner = CpuRunner(build(tmp_path, False), ThreadPool(1), StepShape(16, 1, 16, 0))
        assert runner.weight_bytes == pytest.approx(2 * num_weights, rel=0.005), path.name
    assert [each.message for each in caplog.records if each.name.startswith("ebbtide")] == []
    assert cli.main(["plan", str(tmp_path), "--memory-limit", "200GiB"]) == 0
