import numpy as np
import pytest
import torch
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from ebbtide.models.layers.rope import read_positions
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.json_files import Fields

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def read(config, head_size=64):
    return read_positions(Fields(config, "config.json"), head_size, context=32768)


@pytest.mark.parametrize("head_size", [10, 128])
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"rope_theta": 100000, "rope_scaling": None},
        {"rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}},
        {"rope_theta": 7.0, "rope_parameters": {"rope_theta": 5e5}},
        {"rope_theta": 1e6, "rope_scaling": {"type": "linear", "factor": 2.5}},
        {"rope_parameters": {"rope_type": "linear", "type": "linear", "factor": 4.0}},
        {"rope_theta": 5e5, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 8192}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"rope_theta": 1e6, "rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}},
        {"rope_scaling": {**YARN, "factor": None}},
        {"rope_scaling": {**YARN, "attention_factor": 0.8, "finetuned": True}},
        {"rope_scaling": {**YARN, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}},
        {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}},
        {"rope_scaling": {**YARN, "mscale": 2.0}},
        {"rope_scaling": {**YARN, "mscale": 1, "mscale_all_dim": 1, "apply_yarn_scaling": False}},
        {"rope_scaling": {**YARN, "apply_yarn_scaling": True}},
        {"rope_scaling": {**YARN, "attn_factor": 0.88}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 512},
    ],
    ids=str,
)
def test_frequencies_and_scale_are_those_of_transformers(config, head_size):
    rope = read(config, head_size).rope
    copied = {key: dict(v) if isinstance(v, dict) else v for key, v in config.items()}
    theirs = LlamaRotaryEmbedding(
        LlamaConfig(head_dim=head_size, max_position_embeddings=32768, **copied)
    )
    assert rope.frequencies.dtype == np.float32
    np.testing.assert_allclose(rope.frequencies, theirs.inv_freq.numpy(), rtol=5e-7)
    assert rope.scale == pytest.approx(theirs.attention_scaling, rel=1e-12)


@pytest.mark.parametrize("length", [1024, 1500, 4096])
def test_dynamic_scaling_is_that_of_transformers_for_the_longest_text(length):
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    config = Fields({"rope_scaling": scaling}, "config.json")
    positions = read_positions(config, 64, 1024, max_model_len=length)
    theirs = LlamaRotaryEmbedding(
        LlamaConfig(head_dim=64, max_position_embeddings=1024, rope_scaling=dict(scaling))
    )
    theirs(torch.zeros(1), torch.arange(length)[None])
    np.testing.assert_allclose(positions.rope.frequencies, theirs.inv_freq.numpy(), rtol=1e-6)
    assert (positions.context, positions.longest_context) == (1024, 4096)
    assert bool(positions.notices) == (length > 1024)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"rope_scaling": {"type": "banana", "factor": 2}}, "RoPE type 'banana' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2, "alpha": 9}}, "'alpha' is not"),
        ({"rope_scaling": {"type": ["linear"]}}, "is not supported"),
        ({"rope_scaling": "linear"}, "must be an object"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "factor is 0"),
        ({"rope_scaling": {**YARN, "extrapolation_factor": 2}}, "'extrapolation_factor' is not"),
        ({"rope_scaling": {**YARN, "apply_yarn_scaling": False}}, "factor to 1 or 1.13863"),
        ({"rope_scaling": {**LLAMA3, "high_freq_factor": 0.5}}, "high_freq_factor is 0.5"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "'full_attention' is not"),
        ({"rope_theta": "1e4"}, "rope_theta is '1e4'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(config, cause):
    with pytest.raises(ModelLoadError, match=cause):
        read(config)
