"""Weights that are not numbers are refused as they load, in every kind of file."""

import math

import numpy as np
import pytest
import safetensors.torch

from ebbtide import LLM
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.checkpoint import GgufCheckpoint
from ebbtide.weights.gguf.model import open_gguf
from ebbtide.weights.stored import check_finite
from tests.checkpoints import write_checkpoint
from tests.gguf_files import convert


def test_exactly_the_finite_values_pass():
    bits = np.arange(2**16, dtype=np.uint16)
    is_finite = np.isfinite((bits.astype(np.uint32) << 16).view(np.float32))
    check_finite(bits[is_finite], "file", "tensor")
    check_finite(bits[:0], "file", "tensor")
    for value in bits[~is_finite]:
        with pytest.raises(ModelLoadError):
            check_finite(np.array([0, value, 0x8000], np.uint16), "file", "tensor")


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_a_model_with_one_nan_is_refused_by_the_tensors_name(tmp_path, quantization):
    path = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] = math.nan
    safetensors.torch.save_file(tensors, path)
    with pytest.raises(ModelLoadError, match=r"NaN .* 'model.layers.1.mlp.up_proj.weight'"):
        LLM(str(tmp_path), skip_tokenizer_init=True, quantization=quantization)


def test_a_nan_in_a_gguf_file_is_refused(tiny_llama, tmp_path):
    path = convert(tiny_llama, tmp_path / "m.gguf")
    content, at = path.read_bytes(), open_gguf(path).tensors["output_norm.weight"].offset
    path.write_bytes(content[:at] + b"\xff" * 4 + content[at + 4 :])
    tensor = GgufCheckpoint(open_gguf(path)).take("output_norm.weight", 64)
    with pytest.raises(ModelLoadError, match=r"NaN .* 'output_norm.weight'"):
        tensor.read(0, 64)
