"""Quantised checkpoints through the whole engine, against transformers on what they stand for."""

from collections import Counter

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFReader, quants

from ebbtide.backends.cuda.weights import WeightPlan
from ebbtide.distributed.sharding import shard_model
from ebbtide.types.errors import ModelLoadError
from tests.backends.cuda.rig import DEVICE, model_of
from tests.backends.cuda.served import greedy
from tests.backends.cuda.stand_in import ON_GPU
from tests.backends.cuda.test_number_types import planned
from tests.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.families import reference_model, save_model
from tests.gguf_files import convert
from tests.models.comparing import errors, their_logprobs
from tests.quantized_files import FP8, SCHEMES, USUALLY_SKIPPED, quantize, quantized_tensors

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
PROMPT = np.random.default_rng(0).integers(3, 300, 18).tolist()
# The mean error of a logprob. Rounding the weights to 8 bits gives 0.03.
TOLERANCE = 0.004 if ON_GPU else 0.001


@pytest.fixture
def error_against(serve):
    def error(reference, model, **settings):
        """Over a prompt and a graph's decode."""
        llm = serve(str(model), max_model_len=32, max_num_batched_tokens=32, **settings)
        (result,) = llm.generate([PROMPT], greedy(2, prompt_logprobs=3), use_tqdm=False)
        assert llm.capturer.num_replays
        (output,) = result.outputs
        expected = their_logprobs(reference, [*PROMPT, *output.token_ids])
        return errors([*result.prompt_logprobs[1:], *output.logprobs], expected).mean()

    return error


def formats_of(model, quantization=None):
    """How many segments have each kind of code."""
    matrices = WeightPlan(model.ops, torch.float16, quantization).load(DEVICE).matrices
    return Counter(each.stored.format.codes for own in matrices.values() for each in own.segments)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_the_dequantised_logprobs(scheme, error_against, tmp_path):
    folder = write_checkpoint(tmp_path / "model", attention_bias=True, **SIZES)
    quantize(folder, scheme, tmp_path / "twin")
    assert formats_of(model_of(folder))["float"] == 2 + (scheme == "mixed")  # the vocabulary's
    assert error_against(tmp_path / "twin", folder) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "scheme", "skipped"),
    [
        ("qwen3_moe", "mixed", None),
        ("mixtral", "gptq in many orders", None),
        ("deepseek_v3", "fp8 by block", None),
        ("qwen3_moe", "nvfp4", ""),  # the embeddings, the head and the router too
        ("qwen3", "gptq in order", ""),  # tied
    ],
)
def test_experts_embeddings_and_heads(family, scheme, skipped, error_against, tmp_path):
    few = {"num_hidden_layers": 1, "num_experts": 4, "num_experts_per_tok": 2}
    layers = {"deepseek_v3": {}, "qwen3_moe": few}.get(family, {"num_hidden_layers": 1})
    folder = save_model(reference_model(family, num_heads=8, **layers), tmp_path / "model")
    quantize(folder, scheme, tmp_path / "twin", USUALLY_SKIPPED if skipped is None else skipped)
    assert (
        error_against(tmp_path / "twin", folder) < 0.008
    )  # some scales or weights are rounded to 16 bits


def test_a_gguf_file_of_mixed_types(error_against, tmp_path):
    sizes = SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4}
    theirs = reference_model("qwen3", **sizes)
    types = {"token_embd": Type.Q6_K, "attn_q": Type.Q4_K, "attn_k": Type.Q4_K}
    types |= {"attn_v": Type.Q5_K, "attn_output": Type.Q8_0, "ffn_gate": Type.Q3_K}
    types |= {"ffn_up": Type.IQ4_XS, "ffn_down": Type.MXFP4}
    source = save_model(theirs, tmp_path / "source")
    path = convert(source, tmp_path / "a.gguf", lambda name: types.get(name.split(".")[-2]))
    layer = theirs.model.layers[0]
    modules = [theirs.model.embed_tokens]
    modules += [getattr(layer.self_attn, f"{each}_proj") for each in "qkvo"]
    modules += [getattr(layer.mlp, f"{each}_proj") for each in ("gate", "up", "down")]
    stored = {each.name.split(".")[-2]: each for each in GGUFReader(path).tensors}
    for name, module in zip(types, modules, strict=True):
        module.weight.data[:] = torch.tensor(quants.dequantize(stored[name].data, types[name]))
    assert formats_of(model_of(path)) == dict.fromkeys(
        ["int3", "int4", "int5", "int6", "int8", "iq4", "e2m1"], 1
    )
    assert error_against(theirs, path) < 0.008  # some scales or weights are rounded to 16 bits


def test_the_flag_rounds_weights_as_they_load(error_against, tmp_path):
    folder = write_checkpoint(tmp_path, **SIZES)
    eight, four = (error_against(folder, folder, quantization=each) for each in ("int8", "int4"))
    assert TOLERANCE < eight < 0.05
    assert 3 * eight < four < 0.6


def test_the_flag_leaves_a_checkpoints_four_bits_and_rounds_its_eight_only_to_four(tmp_path):
    model = model_of(quantize(write_checkpoint(tmp_path, **SIZES), "mixed"))
    assert formats_of(model) == {"float": 3, "int4": 1, "e4m3": 3, "e2m1": 2}
    assert formats_of(model, "int8") == {"int8": 3, "int4": 1, "e4m3": 3, "e2m1": 2}
    assert formats_of(model, "int4") == {"int5": 3, "int4": 3, "e2m1": 2}


@pytest.mark.parametrize("scheme", ["fp8 by block", "int8", "awq", "gptq in order", "nvfp4"])
def test_a_plan_without_the_tensors_has_the_sizes_of_the_load(scheme, tmp_path):
    folder = quantize(write_checkpoint(tmp_path, **SIZES), scheme)
    real, dummy = model_of(folder), model_of(folder, load_format="dummy")
    assert formats_of(dummy) == formats_of(real)
    for size in (1, 2):
        shards = (shard_model(each, 0, size) for each in (real, dummy))
        assert len({WeightPlan(each.ops, torch.float16).num_bytes for each in shards}) == 1


def test_a_code_that_is_not_a_number_is_refused(tmp_path):
    folder, name = write_checkpoint(tmp_path, **SIZES), "mlp.up_proj.weight"
    tensors, _ = quantized_tensors(read_tensors(folder), "fp8")
    quantize(folder, "fp8")
    tensors[f"model.layers.0.{name}"][5, 7] = FP8("nan")
    write_tensors(folder, tensors)
    with pytest.raises(ModelLoadError, match=f"{name}.* has NaN"):
        formats_of(model_of(folder))


@pytest.mark.parametrize("stored", [Type.Q2_K, Type.Q4_K, Type.Q8_0, Type.IQ2_XS], ids=str)
def test_a_gguf_type_gets_a_notice_if_it_grows_on_a_gpu(stored, tmp_path, caplog):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    path = convert(write_checkpoint(tmp_path / "source", **sizes), tmp_path / "m.gguf", stored)
    model = planned(path).model
    down = next(op for op in model.ops if any(each.role == "mlp_down" for each in op.products))
    in_file = next(each.n_bytes for each in GGUFReader(path).tensors if "ffn_down" in each.name)
    in_memory = WeightPlan([down], torch.float16).num_bytes - 4 * 256  # less each row's factor
    assert ("are widened as they load" in caplog.text) == (in_memory > 1.15 * in_file)
