import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.safetensors_file import open_safetensors


def bf16_bits(tensor):
    return tensor.to(torch.bfloat16).view(torch.uint16).numpy()


def file_bytes(header, data=bytes(12)):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12], **changes}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_any_range_of_rows_reads_as_torch_rounds_it(path, dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = {"vector": (13,), "matrix": (13, 7)}
    tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    safetensors.torch.save_file({name: t.to(dtype) for name, t in tensors.items()}, path)
    for name, stored in open_safetensors(path).items():
        expected = bf16_bits(tensors[name].to(dtype))
        for start, stop in [(0, 13), (3, 4), (5, 5), (9, 99)]:
            np.testing.assert_array_equal(
                stored.read(start, stop), expected[start:stop], strict=True
            )


def test_ties_round_to_even_and_every_finite_fp16_value_converts(path):
    upper_halves = np.arange(0x7F7F, dtype=np.uint32) << 16
    near_ties = (upper_halves[:, None] + np.uint32([0x7FFF, 0x8000, 0x8001])).view(np.float32)
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    tensors = {"fp32": torch.tensor(near_ties), "fp16": torch.tensor(halves[np.isfinite(halves)])}
    safetensors.torch.save_file(tensors, path)
    for name, stored in open_safetensors(path).items():
        np.testing.assert_array_equal(stored.read(0, stored.shape[0]), bf16_bits(tensors[name]))


def test_a_file_cut_anywhere_is_called_truncated(path):
    whole = file_bytes({"w": entry()})
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ModelLoadError, match=r"model\.safetensors is truncated"):
            open_safetensors(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>\n<html>", "not a safetensors file"),
        ((2**60).to_bytes(8, "little") + b"{}", "its header claims"),
        (file_bytes(b"{oops"), "header cannot be read"),
        (file_bytes(b'{"w":' + b"[" * 100_000), "header cannot be read"),
        (file_bytes({"w": 5}), "entry of tensor 'w'"),
        (file_bytes({"w": entry(shape=[-2, -3])}), "entry of tensor 'w'"),
        (file_bytes({"w": entry(shape=[2.5])}), "entry of tensor 'w'"),
        (file_bytes({"w": entry(data_offsets=[0])}), "entry of tensor 'w'"),
        (file_bytes({"w": entry(shape=[2**40, 2**20])}), "not the size of"),
        (file_bytes({"w": entry(shape=[2**40], data_offsets=[0, 2**41])}), "truncated"),
        (file_bytes({"w": entry(), "v": entry()}), "overlaps"),
        (file_bytes({"w": entry(data_offsets=[2, 14])}, bytes(14)), "gap"),
        (file_bytes({"w": entry()}, bytes(20)), "8 bytes follow"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_before_anything_large_is_allocated(path, content, cause):
    path.write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(ModelLoadError, match=cause):
            open_safetensors(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@given(changes=st.dictionaries(st.integers(0, 75), st.integers(0, 255), min_size=1, max_size=3))
def test_a_header_with_random_damage_is_read_or_refused_in_one_line(tmp_path_factory, changes):
    content = bytearray(file_bytes({"w": entry()}))
    for position, byte in changes.items():
        content[position] = byte
    path = tmp_path_factory.getbasetemp() / "random-damage.safetensors"
    path.write_bytes(content)
    try:
        outcome = str(open_safetensors(path))
    except ModelLoadError as error:
        outcome = str(error)
    assert path.name in outcome
    assert outcome.isprintable()


def test_a_file_that_changed_after_it_was_opened_is_an_error(path):
    path.write_bytes(file_bytes({"w": entry()}))
    os.utime(path, (1, 1))
    tensor = open_safetensors(path)["w"]
    assert not tensor.read(0, 2).any()

    path.write_bytes(file_bytes({"w": entry()}, b"\x01" * 12))
    with pytest.raises(ModelLoadError, match="has changed since"):
        tensor.read(0, 2)
    path.unlink()
    with pytest.raises(ModelLoadError, match="No such file"):
        tensor.read(0, 2)
