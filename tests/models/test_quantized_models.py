"""Whole models in quantised safetensors, against transformers on the dequantised weights."""

import json
import tracemalloc

import numpy as np
import pytest

from benchmarks.tensor_parallel import Ranks
from ebbtide.backends.cpu import packing
from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.packed_cache import Origin
from ebbtide.config.model import ModelSettings
from ebbtide.distributed.sharding import shard_model
from ebbtide.models.build import build_model
from ebbtide.ops.weights import Linear
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.files import locate_model
from tests.checkpoints import edit_json, read_tensors, write_checkpoint, write_json, write_tensors
from tests.families import reference_model, save_family, save_model
from tests.models.comparing import PROMPT, run_in_chunks, their_logprobs
from tests.quantized_files import FP8, SCHEMES, USUALLY_SKIPPED, quantize, quantized_tensors

SIZES = {"hidden_size": 128, "intermediate_size": 192}
UP = "model.layers.1.mlp.up_proj"


@pytest.fixture(scope="module")
def ranks():
    started = {size: Ranks(size) for size in (1, 2)}
    yield started
    for each in started.values():
        each.close()


def assert_like(ranks, folder, twin):
    """About as near to transformers as `int8` is on the dequantised model, or nearer.

    Any integer format rounds its inputs to bytes, and how far that moves the logprobs depends on
    the family. The median leaves out the positions where it changes a choice of experts.
    """
    theirs = their_logprobs(twin, PROMPT)

    def error_of(logprobs):
        return np.median(np.abs(logprobs[:-1] - theirs).mean(axis=1))

    bound = 1.5 * error_of(ranks[1].logprobs(twin, PROMPT, quantization="int8"))
    for each in ranks.values():
        assert error_of(each.logprobs(folder, PROMPT, chunk=89)) < bound


def model_of(folder, with_weights=True, **settings):
    settings = ModelSettings(model=str(folder), **settings)
    return build_model(locate_model(settings, with_weights), settings)


def packed(model, origin=None):
    """Of a model without experts. Returns the packer, and the bytes of its layers' matrices."""
    weights = packing.PackedWeights(choose_kernels(), 1, origin=origin)
    matrices = [matrix for op in model.ops for matrix in op.products if isinstance(matrix, Linear)]
    for matrix in matrices:
        weights.add(matrix)
    return weights, sum(map(weights.stored_bytes, matrices[:-1]))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_gives_the_dequantised_logprobs_on_one_rank_and_two(ranks, scheme, tmp_path):
    folder = write_checkpoint(tmp_path / "model", attention_bias=True, **SIZES)
    quantize(folder, scheme, tmp_path / "twin")
    assert_like(ranks, folder, tmp_path / "twin")


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        *(("qwen3_moe", scheme) for scheme in ("fp8 by block", "gptq in order", "mixed")),
        ("mixtral", "awq"),
        ("qwen3_5_moe", "nvfp4"),
        ("qwen3_next", "gptq"),
        ("nemotron_h", "nvfp4"),
        ("gemma4_moe", "nvfp4"),
        ("gemma4_e", "int4"),
        ("mistral3", "fp8"),
        ("deepseek_v3", "fp8 by block"),
        ("phi3", "awq"),
        ("gpt2", "gptq"),
    ],
)
def test_a_family_gives_the_dequantised_logprobs_on_one_rank_and_two(
    ranks, family, scheme, tmp_path
):
    changes = {"original_max_position_embeddings": 16} if family == "phi3" else {}
    folder = save_family(tmp_path / "model", family, num_heads=8, **changes)
    quantize(folder, scheme, tmp_path / "twin", f"{USUALLY_SKIPPED}|.*in_proj_[ab].weight")
    assert_like(ranks, folder, tmp_path / "twin")


def test_stacked_experts_and_a_quantised_head_and_router_run(ranks, tmp_path):
    theirs = reference_model("qwen3_moe", num_heads=8)
    folder = save_model(theirs, tmp_path / "model", save_original_format=False)
    quantize(folder, "fp8 by block", tmp_path / "twin", skipped="")
    assert_like(ranks, folder, tmp_path / "twin")


@pytest.mark.parametrize("scheme", ["gptq in order", "awq", "nvfp4"])
def test_quantised_embeddings_are_looked_up(ranks, scheme, tmp_path):
    folder = write_checkpoint(tmp_path / "model", tie_word_embeddings=True, **SIZES)
    quantize(folder, scheme, tmp_path / "twin", skipped="")
    assert_like(ranks, folder, tmp_path / "twin")


@pytest.mark.parametrize("scheme", sorted(set(SCHEMES) - {"mixed", "gptq in many orders"}))
def test_weights_take_about_their_size_on_disk_as_planned_and_as_dummies(scheme, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1}
    plain = read_tensors(write_checkpoint(tmp_path, **sizes))
    stored, _ = quantized_tensors(plain, scheme)
    on_disk = sum(each.nbytes for name, each in stored.items() if "_proj" in name)
    quantize(tmp_path, scheme)
    _, size = packed(model_of(tmp_path))
    assert size == pytest.approx(on_disk, rel=0.12)
    assert packed(model_of(tmp_path, with_weights=False))[1] == size
    assert packed(model_of(tmp_path, load_format="dummy"))[1] == size
    if "order" not in scheme:  # a rank's columns of such a matrix are no whole groups
        assert packed(shard_model(model_of(tmp_path), 1, 2))[1] < 0.52 * size


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "awq", "gptq in order"])
def test_dummy_weights_give_ordinary_logprobs(scheme, tmp_path):
    write_checkpoint(tmp_path, weights=False, quantization_config=SCHEMES[scheme][0], **SIZES)
    method = SCHEMES[scheme][0]["quant_method"]
    _, logprobs = run_in_chunks(tmp_path, load_format="dummy", quantization=method)
    assert 0.5 < np.std([each.logprob for each in logprobs[-1].values()]) < 2


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "awq", "gptq in order"])
def test_loading_holds_no_more_than_it_says_and_no_whole_matrix(scheme, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 8192, "num_hidden_layers": 1}
    skipped = r"(?!.*up_proj|.*gate_proj).*"
    weights, _ = packed(
        model_of(quantize(write_checkpoint(tmp_path, **sizes), scheme, None, skipped))
    )
    tracemalloc.start()
    try:
        weights.load()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < weights.loading_bytes < 2 * 512 * 8192


@pytest.mark.parametrize(
    ("scheme", "file", "content"),
    [
        ("nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": True}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_the_config_may_be_in_a_file_of_its_own(ranks, scheme, file, content, tmp_path):
    expected = ranks[1].logprobs(quantize(write_checkpoint(tmp_path), scheme), PROMPT)
    edit_json(tmp_path / "config.json", remove=["quantization_config"])
    with pytest.raises(ModelLoadError, match=r"layers\.0\.self_attn\.q_proj\.weight"):
        model_of(tmp_path)
    write_json(tmp_path / file, content)
    assert np.array_equal(ranks[1].logprobs(tmp_path, PROMPT), expected)
    write_json(tmp_path / file, content | {"quant_method": "hqq"})
    with pytest.raises(ModelLoadError, match=f"{file}.*'hqq'"):
        model_of(tmp_path)


def test_a_config_that_outlived_its_quantisation_changes_nothing(ranks, tmp_path):
    expected = ranks[1].logprobs(write_checkpoint(tmp_path), PROMPT)
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES["fp8"][0])
    assert np.array_equal(ranks[1].logprobs(tmp_path, PROMPT), expected)


def test_the_kept_copy_has_the_order_and_follows_the_config(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SLOW_SECONDS", 0)
    folder = quantize(write_checkpoint(tmp_path / "model", **SIZES), "gptq in order")
    origin = Origin("model", [folder / "model.safetensors"], tmp_path / "cache")

    def loaded_bytes():
        weights, _ = packed(model_of(folder), origin)
        weights.load()
        return weights._arena.memory.tobytes()

    first = loaded_bytes()
    assert len(list(origin.cache_dir.iterdir())) == 1
    assert loaded_bytes() == first
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | {"checkpoint_format": "gptq_v2"})
    assert loaded_bytes() != first


def put(value):
    def change(tensor):
        tensor.reshape(-1)[-1] = value
        return tensor

    return change


@pytest.mark.parametrize(
    ("scheme", "part", "change", "words"),
    [
        ("fp8", "weight_scale_inv", None, "missing"),
        ("fp8", "weight_scale_inv", put(np.nan), "not a number"),
        ("fp8", "weight", put(np.nan), "NaN"),
        ("fp8", "weight", lambda each: each.view(np.int8), "stored as 'I8'"),
        ("fp8", "pre_quant_scale", lambda _: np.ones(128, np.float32), "unclaimed"),
        ("fp8 by block", "weight_scale_inv", lambda each: each.T.copy(), r"\[3, 4\].*\[4, 3\]"),
        ("nvfp4", "weight_scale_2", None, "missing"),
        ("nvfp4", "weight_scale_2", put(np.inf), "out of range"),
        ("nvfp4", "weight_scale", put(-1), "negative"),
        ("nvfp4", "weight_scale", put(np.nan), "not a number"),
        ("nvfp4", "weight", lambda each: each.astype(FP8), "stored as 'F8_E4M3'"),
        ("int4", "weight_packed", lambda each: each[:, 1:].copy(), "shape"),
        ("int4", "weight_zero_point", lambda _: np.ones((192, 4), np.int8), "unclaimed"),
        ("int4 in order", "weight_zero_point", None, "missing"),
        ("int4 in order", "weight_g_idx", None, "missing"),
        ("awq", "qzeros", None, "missing"),
        ("awq", "scales", lambda each: each[:1], "shape"),
        ("awq", "scales", put(np.inf), "out of range"),
        ("gptq", "qzeros", put(0), "sym"),
        ("gptq", "g_idx", put(2), "group that has no scale"),
        ("gptq", "g_idx", put(-1), "group that has no scale"),
        ("gptq", "bias", lambda _: np.ones(192, np.float16), "unclaimed"),
    ],
)
def test_a_damaged_tensor_is_named(scheme, part, change, words, tmp_path):
    stored, _ = quantized_tensors(read_tensors(write_checkpoint(tmp_path, **SIZES)), scheme)
    before = stored.pop(f"{UP}.{part}", None)
    write_tensors(tmp_path, stored | ({f"{UP}.{part}": change(before)} if change else {}))
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES[scheme][0])
    with pytest.raises(ModelLoadError, match=words) as caught:
        packed(model_of(tmp_path))[0].load()
    assert f"{UP}.{part.removesuffix('_inv')}" in str(caught.value)


def test_what_older_tools_add_is_passed_over(tmp_path):
    stored, _ = quantized_tensors(read_tensors(write_checkpoint(tmp_path, **SIZES)), "gptq")
    stored[f"{UP}.bias"] = np.zeros(192, np.float16)
    for name in ("self_attn.k_scale", "self_attn.v_proj.v_scale", "mlp.up_proj.activation_scale"):
        stored[f"model.layers.0.{name}"] = np.ones((), np.float32)
    write_tensors(tmp_path, stored)
    edit_json(tmp_path / "config.json", quantization_config=SCHEMES["gptq"][0])
    assert model_of(tmp_path).vocab_size
