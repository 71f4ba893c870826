"""GGUF files give what their sources do. benchmarks/pooling_gguf.py uses llama.cpp's converter."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from ebbtide.types.errors import ModelLoadError
from tests.checkpoints import read_tensors, write_tensors
from tests.gguf_files import write_gguf
from tests.models.pooling.running import error_of, pooled, save_family, some_inputs
from tests.pooling_models import write_modules

INPUTS = [each.clip(2) for each in some_inputs()]  # a file forgets which id is padding
SIZES = {"hidden_size": 96, "intermediate_size": 64}
ENCODER = {"attention.causal": False, "attention.layer_norm_epsilon": 1e-12}
DECODER = {"attention.layer_norm_rms_epsilon": 1e-6, "attention.head_count_kv": 1}
# By family: llama.cpp's architecture, its keys, and sentence-transformers' modules.
CASES = {
    "bert": ("bert", ENCODER | {"attention.layer_norm_epsilon": 0.05, "pooling_type": 1}, {}),
    "roberta": (
        "bert",
        ENCODER | {"context_length": 200, "pooling_type": 2},
        {"modes": ["cls_token"]},
    ),
    "nomic_bert": ("nomic-bert", ENCODER | {"rope.freq_base": 1000.0, "pooling_type": 1}, {}),
    "qwen3": ("qwen3", DECODER | {"pooling_type": 3}, {"modes": ["lasttoken"]}),
    "gemma": (
        "gemma-embedding",
        DECODER
        | {"pooling_type": 1, "rope.freq_base": 1e6, "attention.sliding_window": 22}
        | {"attention.sliding_window_pattern": 2},
        {"dense": [128, 96]},
    ),
}


def convert(folder, family, types=gguf.GGMLQuantizationType.F32):
    """The names are those of llama.cpp's own package."""
    architecture, keys, _ = CASES[family]
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(number, 3), {}
    for name, values in read_tensors(folder).items():
        name = name.removeprefix("bert.").removeprefix("roberta.")
        if family == "roberta" and "position_embeddings" in name:
            values = values[2:]
        if family == "gemma" and name.endswith("norm.weight"):
            values = values + 1
        if not name.startswith("pooler."):
            name = {"classifier.weight": "classifier.out_proj.weight"}.get(name, name)
            spellings = (
                names.get_name(each, (".weight", ".bias")) for each in (name, f"model.{name}")
            )
            tensors[next(filter(None, spellings))] = values.squeeze() if values.size > 1 else values
    for at, path in enumerate(sorted(folder.glob("*_Dense/model.safetensors")), start=2):
        tensors[f"dense_{at}.weight"] = load_file(path)["linear.weight"]
    sizes = {"embedding_length": 96, "feed_forward_length": 64, "block_count": 3}
    keys = sizes | {"context_length": 202, "attention.head_count": 3} | keys
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    path = folder.parent / f"{types.name}.gguf"
    return write_gguf(path, metadata | {"general.architecture": architecture}, tensors, types)


@pytest.mark.parametrize("family", CASES)
def test_an_embedder_gives_the_vectors_of_its_source(tmp_path, family):
    save_family(source := tmp_path / "source", family, **SIZES)
    expected = pooled(write_modules(source, width=96, **CASES[family][2]), INPUTS, "embed")
    assert error_of(pooled(convert(source, family), INPUTS, "embed"), expected) < 0.001
    in_8_bits = convert(source, family, gguf.GGMLQuantizationType.Q8_0)
    assert error_of(pooled(in_8_bits, INPUTS, "embed"), expected) < 0.2


def test_a_reranker_gives_the_scores_of_its_source(tmp_path):
    save_family(source := tmp_path / "source", "roberta", "ForSequenceClassification", **SIZES)
    ours, expected = (
        pooled(each, INPUTS, "classify") for each in (convert(source, "roberta"), source)
    )
    assert np.array_equal(ours, expected)


def test_a_reranker_that_lost_its_pooler_to_the_converter_is_refused(tmp_path):
    save_family(source := tmp_path / "source", "bert", "ForSequenceClassification", **SIZES)
    tensors = read_tensors(source)
    del tensors["classifier.bias"]
    write_tensors(source, tensors)
    with pytest.raises(ModelLoadError, match="lacks the pooler"):
        pooled(convert(source, "bert"), INPUTS, "classify")
