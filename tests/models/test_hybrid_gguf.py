"""A hybrid model is the same list of ops, with the same weights, from GGUF as from its source."""

from dataclasses import fields, is_dataclass

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from ebbtide.ops.recurrent import GatedDeltaNet
from ebbtide.ops.trace import MatMul, Op
from ebbtide.ops.weights import Parameter
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.quantized import is_grouped
from ebbtide.weights.views import read_floats
from tests.checkpoints import read_tensors
from tests.families import HYBRIDS, save_family
from tests.gguf_files import converted, write_gguf
from tests.hybrid_gguf_files import with_stacked_projections
from tests.mtp_heads import WITH_HEADS, save_with_head

NEMOTRON_LAYERS = ["linear_attention", "full_attention"]
# GGUF cannot hold some of what the tiny models have.
CHANGES = {
    "qwen3_next": {"mlp_only_layers": []},
    "nemotron_h": {"layers_block_type": [*NEMOTRON_LAYERS, "moe"], "num_hidden_layers": 3},
}


def model_of(path, mtp=True):
    settings = ModelSettings(str(path))
    return build_model(fetch_model(settings), settings, mtp=mtp)


def contents(value):
    """All the numbers and names that an op's field holds, but those of its inputs."""
    if isinstance(value, Parameter):
        floats = np.concatenate([read_floats(part, 0, part.shape[0]) for part in value.parts])
        return [value.convert(floats) if value.convert else floats]
    if hasattr(value, "read"):
        return [(value.read(0, value.shape[0]).astype(np.uint32) << 16).view(np.float32)]
    if isinstance(value, Op):
        return []
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    if isinstance(value, tuple):
        return [leaf for each in value for leaf in contents(each)]
    return [value]


def assert_same(model, source):
    assert model.cache_specs == source.cache_specs
    for op, expected in zip(model.ops + model.mtp_ops, source.ops + source.mtp_ops, strict=True):
        assert op.name == expected.name
        for field in fields(op):
            pairs = zip(
                *(contents(getattr(each, field.name)) for each in (op, expected)), strict=True
            )
            for ours, theirs in pairs:
                if isinstance(theirs, float | np.ndarray):
                    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-7)
                else:
                    assert ours == theirs, (op.name, field.name)


@pytest.mark.parametrize("family", HYBRIDS)
def test_what_the_converter_did_is_undone(tmp_path, family, caplog):
    save = save_with_head if family in WITH_HEADS else save_family
    source = save(tmp_path / "source", family, 8, **CHANGES.get(family, {}))
    path = write_gguf(tmp_path / "m.gguf", *converted(source), Type.BF16)
    assert_same(model_of(path), model_of(source))
    assert bool(model_of(path).mtp_ops) == (family in WITH_HEADS)
    assert not model_of(path, mtp=False).mtp_ops
    assert [each for each in caplog.records if each.name.startswith("ebbtide")] == []


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("granite_hybrid", {"num_local_experts": 0, "position_embedding_type": "rope"}),
        ("nemotron_h", {"layers_block_type": [*NEMOTRON_LAYERS, "mlp"], "num_hidden_layers": 3}),
        ("lfm3", {"use_sandwich_norm": False}),
    ],
    ids=str,
)
def test_rarer_models_are_the_same_too(tmp_path, family, changes):
    source = save_family(tmp_path / "source", family, 8, **changes)
    assert_same(model_of(write_gguf(tmp_path / "m.gguf", *converted(source))), model_of(source))


def test_qwen3_5s_projections_may_be_stacked_and_its_layers_given_by_their_interval(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_5")
    metadata, tensors = converted(source)
    metadata |= {"qwen35.attention.recurrent_layers": None, "qwen35.full_attention_interval": 2}
    path = write_gguf(tmp_path / "m.gguf", metadata, with_stacked_projections(tensors))
    assert_same(model_of(path), model_of(source))


def test_the_first_files_of_qwen3_next_keep_the_interleaved_projection(tmp_path):
    source = save_family(tmp_path / "source", "qwen3_next", **CHANGES["qwen3_next"])
    (metadata, tensors), stored = converted(source), read_tensors(source)
    for index in (0, 2):
        whole = stored[f"model.layers.{index}.linear_attn.in_proj_qkvz.weight"].astype(np.float32)
        changes = {"attn_qkv": None, "attn_gate": None, "ssm_in": whole}
        tensors |= {f"blk.{index}.{name}.weight": values for name, values in changes.items()}
    assert_same(model_of(write_gguf(tmp_path / "m.gguf", metadata, tensors)), model_of(source))


def test_reordered_heads_keep_the_files_integers(tmp_path):
    metadata, tensors = converted(save_family(tmp_path / "source", "qwen3_5", 8))
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors, Type.Q4_1)
    stored = gguf.GGUFReader(path).tensors
    plain = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    expected = model_of(write_gguf(tmp_path / "plain.gguf", metadata, plain))
    ops = model_of(path).ops
    assert any(isinstance(op, GatedDeltaNet) for op in ops)
    for op, other in zip(ops, expected.ops, strict=True):
        if isinstance(op, MatMul):
            for part, values in zip(op.weight.parts, other.weight.parts, strict=True):
                assert is_grouped(part)
                rows = part.read_groups(3, 70)
                weights = (rows.codes - 8.0) * rows.scales.repeat(32, 1) + rows.offsets.repeat(
                    32, 1
                )
                np.testing.assert_allclose(weights, contents(values)[0][3:70], rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"lfm2.attention.head_count_kv": [0, 4]}, "a list of 3 numbers"),
        ({"lfm2.attention.head_count_kv": [0.5, 4.0, 0.0]}, "a whole number, or one for each"),
        ({"lfm2.nextn_predict_layers": 3}, "from 0 to 2"),
        ({"lfm2.shortconv.l_cache": 4}, r"shortconv.conv.weight of shape \[128, 3\]"),
        (
            {"lfm2.attention.sliding_window": 30, "lfm2.attention.sliding_window_pattern": None},
            "sliding_window is 30",
        ),
        ({"prism.hadamard.version": 1}, "its weights are rotated"),
    ],
    ids=str,
)
def test_metadata_that_cannot_be_run_is_refused_by_name(tmp_path, changes, cause):
    metadata, tensors = converted(save_family(tmp_path / "source", "lfm2", 8))
    with pytest.raises(ModelLoadError, match=cause):
        model_of(write_gguf(tmp_path / "m.gguf", metadata | changes, tensors))
