"""Gemma 4, Muse Glimmer, Ministral 3 and Granite from GGUF files, against their safetensors."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.types.errors import ModelLoadError
from tests.families import save_family
from tests.gguf_files import write_gguf
from tests.listed_gguf_files import converted_by_list
from tests.models.test_gguf_models import distance, logits


@pytest.mark.parametrize(
    "family", ["gemma4_e", "gemma4_moe", "muse_glimmer", "mistral3", "granite", "granite_moe"]
)
def test_each_architecture_gives_the_logits_of_its_source(family, tmp_path, caplog):
    source = save_family(tmp_path / "source", family, num_heads=8)
    expected, contents = logits(source), converted_by_list(source)
    exact = logits(write_gguf(tmp_path / "exact.gguf", *contents, Type.BF16))
    assert distance(exact, expected) < 0.005
    # The median, since a token whose experts were nearly tied may get others.
    error = np.abs(logits(write_gguf(tmp_path / "q8.gguf", *contents, Type.Q8_0)) - expected)
    assert 0 < np.median(error) < 0.1 * expected.std()
    assert [each.message for each in caplog.records if each.name.startswith("ebbtide")] == []


@pytest.mark.parametrize("stored", [Type.Q4_0, Type.Q5_K, Type.Q6_K, Type.IQ2_S], ids=str)
def test_a_quantized_table_of_per_layer_embeddings_gives_its_exact_values(stored, tmp_path):
    sizes = {"hidden_size_per_layer_input": 256}
    metadata, tensors = converted_by_list(save_family(tmp_path / "source", "gemma4_e", **sizes))
    table = "per_layer_token_embd.weight"
    path = write_gguf(
        tmp_path / "m.gguf", metadata, tensors, lambda name: stored if name == table else Type.F32
    )
    (blocks,) = (each.data for each in gguf.GGUFReader(path).tensors if each.name == table)
    plain = tensors | {table: gguf.dequantize(blocks, stored)}
    ours = logits(path)
    # In F32 the table has more bits than bf16, for which `auto` would run all else in float16.
    expected = logits(write_gguf(tmp_path / "plain.gguf", metadata, plain), dtype="bfloat16")
    assert distance(ours, expected) < 0.005
    np.testing.assert_array_equal(logits(path, chunk=5, num_threads=1), ours)


@pytest.mark.parametrize(
    ("family", "tensor", "cause"),
    [
        ("muse_glimmer", "blk.1.attn_q_norm.weight", "must hold one factor"),
        ("muse_glimmer", "blk.0.attn_k_norm.weight", "attn_k_norm ones"),
        ("gemma4_e", "rope_freqs.weight", "not that of proportional RoPE"),
    ],
)
def test_a_tensor_that_stands_for_a_setting_must_have_its_form(family, tensor, cause, tmp_path):
    metadata, tensors = converted_by_list(save_family(tmp_path / "source", family))
    tensors[tensor][1] = 2.5
    with pytest.raises(ModelLoadError, match=cause):
        logits(write_gguf(tmp_path / "m.gguf", metadata, tensors))
