"""GGUF's types against the `gguf` package, and files that are cut short, damaged or foreign."""

import contextlib
import random
import struct
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, stated_config
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.errors import EbbtideError, ModelLoadError
from ebbtide.types.quantized import is_grouped
from ebbtide.weights.files import locate_model
from ebbtide.weights.gguf.blocks import TYPES, UNSUPPORTED_TYPES
from ebbtide.weights.gguf.checkpoint import GgufCheckpoint
from ebbtide.weights.gguf.model import open_gguf
from ebbtide.weights.gguf.tensors import QuantizedMatrix
from ebbtide.weights.stored import StoredFile
from ebbtide.weights.views import alternate_rows, columns_of, row_runs
from tests.gguf_files import convert, converted, write_gguf

TOKENS = "tokenizer.ggml.tokens"


def load(path):
    settings = ModelSettings(model=str(path))
    files = locate_model(settings, with_weights=True)
    build_model(files, settings)
    Tokenizer(files.gguf)


def refusal(path):
    with pytest.raises(ModelLoadError) as caught:
        load(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def content(tiny_llama, tmp_path_factory):
    return convert(tiny_llama, tmp_path_factory.mktemp("gguf") / "m.gguf", Type.Q4_0).read_bytes()


# The package cannot read these two. By name: the type's number, and the levels of its codes.
PLAIN_TYPES = {"Q1_0": (41, [-1, 1]), "Q2_0": (42, [-1, 0, 1, 2])}
PACKAGE_TYPES = [Type(number) for number, each in TYPES.items() if each.name not in PLAIN_TYPES]


@pytest.mark.parametrize("stored", PACKAGE_TYPES, ids=lambda stored: stored.name)
def test_each_type_reads_as_the_gguf_package_does(stored, tmp_path):
    values = np.random.default_rng(0).standard_normal((9, 512), np.float32)
    path = write_gguf(tmp_path / "m.gguf", {}, {"output.weight": values}, stored)
    expected = gguf.dequantize(gguf.GGUFReader(path).tensors[0].data, stored)[2:]

    tensor = GgufCheckpoint(open_gguf(path)).take("output.weight", 9, 512)
    read = tensor.read(2, 100).view(ml_dtypes.bfloat16).astype(np.float32)
    slack = 1e-6 * np.abs(expected).max()
    np.testing.assert_allclose(read, expected, rtol=2**-8, atol=slack)
    assert tensor.read(9, 9).shape == (0, 512)
    assert is_grouped(tensor) == (stored.name not in ("F32", "F16", "BF16"))
    if is_grouped(tensor) and not tensor.group_format.levels:
        form = tensor.group_format.without_spans
        rows = tensor.read_groups(2, 9).without_spans(tensor.group_format)
        assert rows.codes.max() < 2**form.bits
        assert (rows.offsets is not None) == form.has_offsets
        weights = (rows.codes - 2.0 ** (form.bits - 1)) * rows.scales.repeat(form.group_size, 1)
        weights += rows.offsets.repeat(form.group_size, 1) if form.has_offsets else 0
        np.testing.assert_allclose(weights, expected, atol=slack)


@pytest.mark.parametrize("stored", [Type.Q2_K, Type.Q3_K], ids=lambda stored: stored.name)
@pytest.mark.parametrize(
    ("start", "stop", "span_blocks"), [(256, 768, 4), (384, 768, 2), (192, 384, 1), (96, 192, 0)]
)
def test_columns_keep_their_values_in_the_longest_spans_that_they_can(
    stored, start, stop, span_blocks, tmp_path
):
    values = np.random.default_rng(0).standard_normal((9, 768), np.float32)
    path = write_gguf(tmp_path / "m.gguf", {}, {"output.weight": values}, stored)
    expected = gguf.dequantize(gguf.GGUFReader(path).tensors[0].data, stored)
    tensor = GgufCheckpoint(open_gguf(path)).take("output.weight", 9, 768)
    part = alternate_rows(columns_of(row_runs(tensor, [5, 0], 4), start, stop))[1]
    assert part.group_format.span_blocks == span_blocks
    found = part.read_groups(0, 4).values(part.group_format)
    np.testing.assert_array_equal(found, expected[[6, 8, 1, 3], start:stop])


@pytest.mark.parametrize("name", PLAIN_TYPES)
def test_a_type_of_one_or_two_bits_is_its_scale_times_its_levels(name, tmp_path):
    number, levels = PLAIN_TYPES[name]
    bits, draw = len(levels) // 2, random.Random(0)
    blocks = [(scale, draw.randbytes(16)) for scale in (0.5, -3, 0.125, 7)]
    (tmp_path / "raw").write_bytes(b"".join(struct.pack("<e16s", *block) for block in blocks))
    expected = [
        scale * levels[(int.from_bytes(codes, "little") >> at) % len(levels)]
        for scale, codes in blocks
        for at in range(0, 128, bits)
    ]
    source = StoredFile.at(tmp_path / "raw")
    tensor = QuantizedMatrix(source, name, TYPES[number], (2, len(expected) // 2), 0)
    assert tensor.read_floats(0, 2).ravel().tolist() == expected


@pytest.mark.parametrize("stored", [Type.NVFP4, Type.Q4_1], ids=lambda stored: stored.name)
def test_a_scale_beside_a_matrix_multiplies_it_or_each_of_its_experts(stored, tmp_path):
    values = np.random.default_rng(0).standard_normal((3, 5, 128), np.float32)
    tensors = {"up.weight": values[0], "up.scale": np.float32([0.3])}
    tensors |= {"exps.weight": values, "exps.scale": np.float32([2, 0.1, 7])}
    tensors |= {"up.input_scale": np.float32([9])}
    path = write_gguf(tmp_path / "m.gguf", {}, tensors, stored)
    plain = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    checkpoint = GgufCheckpoint(open_gguf(path))
    found = checkpoint.take("up.weight", 5, 128).read_floats(0, 5)
    np.testing.assert_allclose(found, 0.3 * plain["up.weight"], atol=1e-5)
    found = checkpoint.take("exps.weight", 3, 5, 128).read_floats(4, 99)
    scaled = plain["exps.weight"] * tensors["exps.scale"][:, None, None]
    np.testing.assert_allclose(found, scaled.reshape(15, 128)[4:], atol=1e-5)
    checkpoint.finish()


def test_every_other_type_is_refused_by_name(tmp_path):
    for stored in set(Type) - set(TYPES):
        assert UNSUPPORTED_TYPES[stored] == stored.name
    tensors = {"output.weight": np.ones((2, 256), np.float32)}
    assert "as Q8_K, which" in refusal(write_gguf(tmp_path / "m.gguf", {}, tensors, Type.Q8_K))


def test_a_file_cut_anywhere_is_called_truncated(content, tmp_path):
    for size in (0, 3, 7, *range(20, 9000, 131), len(content) - 32):
        (tmp_path / "m.gguf").write_bytes(content[:size])
        assert "truncated" in refusal(tmp_path / "m.gguf")


def test_enormous_claims_allocate_nothing(content, tmp_path):
    tokens = content.index(TOKENS.encode()) + len(TOKENS)
    kinds = content.index(b"token_type") + len("token_type")
    table = content.index(b"token_embd.weight") + len("token_embd.weight")
    counts = (8, 16, 24, tokens + 8, tokens + 16, kinds + 8, table + 4, table + 12, table + 24)
    tracemalloc.start()
    for at in counts:
        for claim in (2**26, 2**40, 2**64 - 32):
            path = tmp_path / f"{at}-{claim}.gguf"
            path.write_bytes(content[:at] + struct.pack("<Q", claim) + content[at + 8 :])
            assert "Delete it and download it again" in refusal(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20


def test_any_damage_to_the_header_loads_or_is_refused_in_words(content, tmp_path):
    draw, header_bytes = random.Random(0), content.index(b"output_norm.weight")
    for attempt in range(150):
        damaged = bytearray(content)
        at = draw.choice([draw.randrange(800), draw.randrange(header_bytes)])
        damaged[at] = draw.choice([0, 1, 8, 9, 255, draw.randrange(256)])
        (tmp_path / f"{attempt}.gguf").write_bytes(damaged)
        with contextlib.suppress(EbbtideError):  # anything else fails the test
            load(tmp_path / f"{attempt}.gguf")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs", "Git LFS pointer"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
    ],
)
def test_other_files_are_told_apart(content, tmp_path, start, message):
    (tmp_path / "m.gguf").write_bytes(start + content[len(start) :])
    assert message in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("keys", "changed", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba' is not supported"),
        ({"general.type": "adapter"}, {}, "not a whole model"),
        ({"llama.block_count": 3}, {}, "missing tensor blk.2."),
        ({"llama.block_count": 1}, {}, "unclaimed tensor 'blk.1."),
        ({"llama.block_count": 2**30}, {}, "llama.block_count is"),
        ({"llama.embedding_length": None}, {}, "llama.embedding_length is missing"),
        ({"llama.attention.head_count": [4, 4]}, {}, "head_count is 2 numbers"),
        ({"llama.feed_forward_length": 2**17}, {}, "of shape [96, 64], where"),
        ({"llama.attention.causal": False}, {}, "generates text"),
        ({"llama.attention.new_trick": 1}, {}, "'llama.attention.new_trick' is 1, which is not"),
        ({"llama.final_logit_softcapping": 30.0}, {}, "final_logit_softcapping' is 30.0"),
        ({"llama.attention.sliding_window": 8}, {}, "sliding_window' is 8"),
        ({"llama.attention.rope_pattern": [True, False]}, {}, "rope_pattern' is 2 numbers"),
        ({"llama.rope.freq_base_swa": 5.0}, {}, "freq_base_swa' is 5.0"),
        ({"llama.rope.scaling.attn_factor": 1.2}, {}, "attn_factor' is 1.2"),
        ({TOKENS: ["a", "b"]}, {}, "a list of 300 strings"),
        ({"tokenizer.ggml.pre": "kimi-k2"}, {}, "pre-tokenizer 'kimi-k2' is not supported"),
        ({"tokenizer.ggml.model": "t5"}, {}, "--tokenizer"),
        ({"tokenizer.ggml.merges": ["Hel lo"]}, {}, "merges that do not fit"),
        ({}, {"rope_freqs.weight": np.ones(5, np.float32)}, "must hold 8 floats"),
        ({}, {"token_embd.weight": None}, "missing tensor token_embd.weight"),
    ],
)
def test_an_inconsistent_file_is_refused(tiny_llama, tmp_path, keys, changed, message):
    metadata, tensors = converted(tiny_llama)
    assert message in refusal(write_gguf(tmp_path / "m.gguf", metadata | keys, tensors | changed))


def test_keys_that_change_nothing_are_passed_over(tiny_llama, tmp_path):
    metadata, tensors = converted(tiny_llama)
    keys = {"vocab_size": 300, "attention.value_length": 16, "vision.block_count": 2}
    keys |= {"logit_scale": 1.0, "attention.sliding_window": 2**20, "expert_used_count": 0}
    keys |= {"rope.scaling.yarn_beta_fast": 0.0, "rope.dimension_sections": [4, 2, 2, 0]}
    more = {f"llama.{key}": value for key, value in keys.items()} | {"quantize.imatrix.file": "x"}
    specs = []
    for name, stated in (("plain", metadata), ("more", metadata | more)):
        settings = ModelSettings(str(write_gguf(tmp_path / f"{name}.gguf", stated, tensors)))
        specs.append(stated_config(locate_model(settings, with_weights=False), settings))
    assert specs[0] == specs[1]


def test_a_quantised_vector_and_a_repeated_tensor_are_named(content, tmp_path):
    kind = content.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    (tmp_path / "vector.gguf").write_bytes(content[:kind] + b"\x02" + content[kind + 1 :])
    assert "'output_norm.weight' as Q4_0, which is for mat" in refusal(tmp_path / "vector.gguf")
    (tmp_path / "twice.gguf").write_bytes(content.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"))
    assert "damaged: tensor 'blk.0.ffn_up.weight' is there twice" in refusal(
        tmp_path / "twice.gguf"
    )


def test_a_scale_that_is_not_a_number_is_noticed(content, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(content)
    at = open_gguf(path).tensors["output.weight"].offset
    (tmp_path / "nan.gguf").write_bytes(content[:at] + b"\xff\xff" + content[at + 2 :])
    tensor = GgufCheckpoint(open_gguf(tmp_path / "nan.gguf")).take("output.weight", 300, 64)
    with pytest.raises(ModelLoadError, match="scale that is not a number"):
        tensor.read_groups(0, 1)


def test_parts_must_all_be_there_and_keep_their_names(tiny_llama, tmp_path):
    first = convert(tiny_llama, tmp_path / "m.gguf", tensors_per_part=8)
    second, third = (first.with_name(f"m-0000{part}-of-00003.gguf") for part in (2, 3))
    assert len(open_gguf(second).tensors) == 21
    third.rename(tmp_path / "renamed.gguf")
    assert f"{third} is missing" in refusal(first)
    assert "is part 3 of 3" in refusal(tmp_path / "renamed.gguf")
    third.write_bytes(second.read_bytes())
    assert "is part 2 of 3" in refusal(first)
