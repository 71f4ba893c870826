"""Each reader gives the weights that its scheme's own library does, however it is read."""

import json
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from safetensors.torch import load_file
from safetensors.torch import save_file as save_torch_file

from ebbtide.types.quantized import is_grouped
from ebbtide.weights.quantization import transposed, words
from ebbtide.weights.quantization.checkpoint import QuantizedCheckpoint
from ebbtide.weights.quantization.registry import read_quantization
from ebbtide.weights.views import columns_of, rows_of, scheme_of
from tests.quantized_files import SCHEMES, quantized_tensors

HERE = Path(__file__).parent
SAMPLES = json.loads((HERE / "samples.json").read_text())
NAME = "model.layers.0.mlp.down_proj.weight"
BF16_ROUNDING = 2**-8


def take(path, config, name, *shape):
    quantization = read_quantization("model", {"quantization_config": config})
    checkpoint = QuantizedCheckpoint("model", [path], quantization)
    matrix = checkpoint.take(name, *shape)
    checkpoint.finish()
    return matrix


def both_readings(matrix, start, stop):
    """As bf16, and from the codes that the kernels get, if they get any."""
    yield matrix.read(start, stop).view(ml_dtypes.bfloat16).astype(np.float32)
    if is_grouped(matrix):
        values = matrix.read_groups(start, stop).values(matrix.group_format)
        order = matrix.group_format.order
        yield values if order is None else values[:, np.argsort(order.read())]


@pytest.mark.parametrize("scheme", SAMPLES)
def test_what_a_library_wrote_is_read_as_it_dequantises_it(scheme, tmp_path):
    samples = load_file(HERE / "samples.safetensors")
    own = {key.split("/")[1]: each for key, each in samples.items() if key.startswith(f"{scheme}/")}
    inputs, expected = samples["inputs"].numpy(), own.pop("products").numpy()
    save_torch_file(own, tmp_path / "model.safetensors")
    matrix = take(tmp_path / "model.safetensors", SAMPLES[scheme], NAME, len(expected), len(inputs))
    assert is_grouped(matrix) != ("8" in scheme)  # four bits are not widened
    for values in both_readings(matrix, 0, len(expected)):
        assert np.abs(values @ inputs - expected).max() < 4 * BF16_ROUNDING * expected.std()


@settings(max_examples=120)
@given(
    scheme=st.sampled_from(list(SCHEMES)),
    num_rows=st.sampled_from([1, 8, 13, 200]),
    width=st.sampled_from([16, 64, 96, 160, 256]),
    cuts=st.lists(st.integers(0, 200), min_size=2, max_size=5),
    columns=st.sampled_from([None, (0, 1), (1, 2), (1, 4)]),
    skipped_bytes=st.sampled_from([1, 1 << 20]),
)
def test_any_rows_and_columns_are_those_of_the_whole(
    tmp_path_factory, scheme, num_rows, width, cuts, columns, skipped_bytes
):
    weight = np.random.default_rng(width).standard_normal((num_rows, width), np.float32)
    stored, plain = quantized_tensors({NAME: weight}, scheme)
    save_file(stored, path := tmp_path_factory.mktemp("matrix") / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transposed, "BAND_WEIGHTS", 1)  # bands of 64 rows
        patch.setattr(words, "GATHERING_BYTES", 1000)
        patch.setattr(words, "_LEAST_SKIPPED_BYTES", skipped_bytes)
        matrix, expected = take(path, SCHEMES[scheme][0], NAME, num_rows, width), plain[NAME]
        if columns:
            first, end = (at * width // 4 for at in columns)
            matrix, expected = columns_of(matrix, first, end), expected[:, first:end]
            matrix = rows_of(matrix, 0, num_rows)
        assert scheme_of(matrix) is not None
        for start, stop in pairwise(cuts):
            for values in both_readings(matrix, start, stop):
                np.testing.assert_allclose(values, expected[start:stop], BF16_ROUNDING, 1e-6)


@pytest.mark.parametrize("scheme", ["fp8", "fp8 by block", "int8", "int4", "nvfp4"])
def test_each_expert_of_a_stack_has_its_own_scales(scheme, tmp_path):
    name, shape = "model.layers.0.mlp.experts.down_proj", (3, 56, 128)
    weight = np.random.default_rng(0).standard_normal(shape, np.float32)
    weight *= np.float32([1, 10, 100])[:, None, None]
    stored, plain = quantized_tensors({name: weight}, scheme)
    save_file(stored, tmp_path / "model.safetensors")
    matrix = take(tmp_path / "model.safetensors", SCHEMES[scheme][0], name, *shape)
    for values in both_readings(matrix, 5, 160):
        np.testing.assert_allclose(values, plain[name].reshape(-1, 128)[5:160], BF16_ROUNDING)


def test_a_zero_point_of_0_survives_the_first_format_of_gptq(tmp_path):
    weight = np.random.default_rng(0).standard_normal((16, 64), np.float32)
    weight[[2, 3, 7]] = np.abs(weight[[2, 3, 7]])
    stored, plain = quantized_tensors({NAME: weight}, "gptq in order")
    save_file(stored, tmp_path / "model.safetensors")
    matrix = take(tmp_path / "model.safetensors", SCHEMES["gptq in order"][0], NAME, 16, 64)
    for values in both_readings(matrix, 0, 16):
        np.testing.assert_allclose(values, plain[NAME], BF16_ROUNDING, 1e-6)
