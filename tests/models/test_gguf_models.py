"""Models from GGUF files, against the same models from safetensors and from transformers."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide import LLM, SamplingParams
from ebbtide.backends.cpu.formats import format_of
from ebbtide.backends.cpu.runner import StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.batch.identity import describe_model
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import ModelSettings
from ebbtide.engine_core.resolution import dry_run
from ebbtide.models.build import build_model
from ebbtide.types.errors import SettingsError
from ebbtide.types.step import SamplerSpec
from ebbtide.weights.files import locate_model
from tests.checkpoints import write_checkpoint
from tests.families import load_reference, save_family
from tests.gguf_files import convert, converted, write_gguf

KEPT_SMALL_TYPES = (Type.Q2_K, Type.Q3_K, Type.IQ4_NL, Type.IQ4_XS)

LENGTH = 60
TOKEN_IDS = np.random.default_rng(0).integers(300, size=LENGTH)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
# GGUF cannot hold some of what the tiny models have.
CHANGES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "rope_scaling": YARN},
    "qwen3_moe": {"mlp_only_layers": []},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32},
    "smollm3": {"num_hidden_layers": 5, "no_rope_layer_interval": 4},
}


def logits(path, chunk=LENGTH, num_threads=2, dtype="auto"):
    settings = ModelSettings(model=str(path), dtype=dtype)
    model = build_model(locate_model(settings, with_weights=True), settings)
    rig = Standalone(model, num_threads, StepShape(LENGTH, 1, 16, 0), LENGTH)
    rig.tables.tokens[0, :LENGTH] = TOKEN_IDS
    chunks = [Chunk(0, start, chunk, chunk) for start in range(0, LENGTH, chunk)]
    sampler = SamplerSpec(prompt_len=LENGTH)
    return np.concatenate([rig.runner.logits_of(rig.batch([each], sampler)) for each in chunks])


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "family",
    [*CHANGES, "qwen3", "phi3", "gpt2", "qwen3_5", "lfm3", "granite_hybrid"],
)
def test_each_architecture_gives_the_logits_of_its_source(family, tmp_path):
    source = save_family(tmp_path / "source", family, num_heads=8, **CHANGES.get(family, {}))
    expected = logits(source)
    assert distance(logits(convert(source, tmp_path / "exact.gguf", Type.BF16)), expected) < 0.005
    # The median, since a token whose experts were nearly tied may get others.
    error = np.abs(logits(convert(source, tmp_path / "q8.gguf", Type.Q8_0)) - expected)
    assert 0 < np.median(error) < 0.1 * expected.std()


def test_llama_3s_scaling_comes_from_its_tensor(tmp_path):
    source = write_checkpoint(tmp_path / "source", rope_scaling=LLAMA3)
    metadata, tensors = converted(source)
    metadata = {key: value for key, value in metadata.items() if "scaling" not in key}
    scaled = load_reference(source).model.rotary_emb.inv_freq.numpy()
    divisors = {"rope_freqs.weight": np.float32(10_000 ** (-np.arange(8) / 8) / scaled)}
    expected = logits(source)
    with_them = logits(write_gguf(tmp_path / "a.gguf", metadata, tensors | divisors))
    without = logits(write_gguf(tmp_path / "b.gguf", metadata, tensors))
    assert distance(with_them, expected) < 0.005 < 0.05 < distance(without, expected)


@pytest.mark.parametrize(
    "types",
    [
        *("Q4_0", "Q4_1 Q5_1 Q5_0", "Q4_K Q6_K Q5_K", "Q8_0 Q4_K F16 Q6_K", "Q2_K", "Q3_K IQ1_M"),
        *("IQ3_S IQ1_S Q4_K", "IQ2_XXS IQ2_XS IQ2_S IQ3_XXS", "IQ4_XS IQ4_NL Q5_K"),
        *("TQ1_0 TQ2_0", "NVFP4"),
    ],
    ids=str,
)
def test_mixed_types_keep_their_values_and_the_same_answer(types, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    metadata, tensors = converted(write_checkpoint(tmp_path / "source", **sizes))
    kinds, order = [Type[name] for name in types.split()], sorted(tensors)

    def type_of(name):
        return kinds[order.index(name) % len(kinds)]

    path = write_gguf(tmp_path / "m.gguf", metadata, tensors, type_of)
    stored = gguf.GGUFReader(path).tensors
    plain = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in stored}
    ours = logits(path)
    assert distance(ours, logits(write_gguf(tmp_path / "plain.gguf", metadata, plain))) < 0.05
    np.testing.assert_array_equal(logits(path, chunk=5, num_threads=1), ours)


def test_llm_takes_all_that_it_needs_from_the_file(tiny_llama, tmp_path):
    metadata, tensors = converted(tiny_llama)
    metadata |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 7}
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors, tensors_per_part=8)
    messages, params = [{"role": "user", "content": "Hello"}], SamplingParams(temperature=0)
    with LLM(str(tiny_llama)) as source, LLM(str(path)) as llm:
        (expected,), (found,) = (each.chat(messages, params) for each in (source, llm))
        defaults = llm.get_default_sampling_params()
    assert found.prompt_token_ids == expected.prompt_token_ids
    assert found.outputs[0].text == expected.outputs[0].text
    assert (defaults.temperature, defaults.top_k) == (0.6, 7)
    assert locate_model(ModelSettings(model=str(path)), False).end_token_ids == {0, 2}

    foreign = write_gguf(tmp_path / "x.gguf", metadata | {"tokenizer.ggml.pre": "new"}, tensors)
    with LLM(str(foreign), tokenizer=str(tiny_llama)) as llm:
        assert llm.chat(messages, params)[0].outputs[0].text == expected.outputs[0].text


@pytest.mark.parametrize(
    ("stored", "changes", "notice"),
    [
        (Type.Q4_0, {"quantization": "int8"}, "100% of its weights in 2 to 6 bits"),
        (Type.Q4_0, {"load_format": "dummy"}, "dummy weights are bf16"),
        (Type.F16, {}, ""),
        (Type.Q8_0, {"quantization": "int4"}, ""),
        (Type.Q4_0, {}, ""),
        (Type.Q4_1, {}, ""),
        (Type.IQ4_NL, {}, ""),
        (lambda name: Type.Q4_1 if "ffn_up" in name else Type.Q4_0, {}, "in Q4_0, Q4_1 that"),
    ],
)
def test_a_format_that_is_not_kept_gets_a_notice(
    tiny_llama, tmp_path, caplog, stored, changes, notice
):
    path = convert(tiny_llama, tmp_path / "m.gguf", stored)
    dry_run([EngineSettings.from_keywords(path, device="cpu", **changes)])
    assert notice in caplog.text
    assert len(caplog.records) == bool(notice)


def test_smollm3s_layers_without_rope_are_those_that_the_file_lists(tmp_path):
    has_rope = [False, True, True]
    changes = {"num_hidden_layers": 3, "no_rope_layers": list(map(int, has_rope))}
    source = save_family(tmp_path / "source", "smollm3", num_heads=8, **changes)
    metadata, tensors = converted(source)
    metadata["smollm3.attention.rope_pattern"] = has_rope
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors)
    assert distance(logits(path), logits(source)) < 0.005


@pytest.mark.parametrize("stored", [*KEPT_SMALL_TYPES, Type.IQ2_XS], ids=str)
def test_a_small_type_takes_about_its_size_on_disk_or_gets_a_notice(stored, tmp_path, caplog):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    path = convert(write_checkpoint(tmp_path / "source", **sizes), tmp_path / "m.gguf", stored)
    settings = ModelSettings(str(path))
    model = build_model(locate_model(settings, with_weights=True), settings)
    on_disk = next(t.n_bytes for t in gguf.GGUFReader(path).tensors if "ffn_down" in t.name)
    down = next(each for op in model.ops for each in op.products if each.role == "mlp_down")
    in_memory = 4 * 256 * format_of(down, down.parts, None, model.dtype).lines_for(512)
    is_kept = stored in KEPT_SMALL_TYPES
    dry_run([EngineSettings.from_keywords(path, device="cpu")])
    assert (in_memory <= 1.15 * on_disk) == is_kept
    assert (f"weights in {stored.name} that are widened as they load" in caplog.text) != is_kept


@pytest.mark.parametrize("stored", [*KEPT_SMALL_TYPES, Type.IQ2_XS, Type.IQ3_S], ids=str)
def test_experts_in_a_small_type_keep_their_values(stored, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    source = save_family(tmp_path / "source", "qwen3_moe", mlp_only_layers=[], **sizes)
    metadata, tensors = converted(source)
    path = write_gguf(
        tmp_path / "m.gguf", metadata, tensors, lambda name: stored if "exps" in name else Type.F32
    )
    plain = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    assert distance(logits(path), logits(write_gguf(tmp_path / "p.gguf", metadata, plain))) < 0.05


def test_nvfp4_with_a_scale_for_each_matrix_keeps_its_values(tmp_path):
    metadata, tensors = converted(write_checkpoint(tmp_path / "source", intermediate_size=128))
    stems = [name[: -len("weight")] for name in tensors if "blk" in name and "norm" not in name]
    scales = {stem + "scale": np.float32([0.3 + at / 9]) for at, stem in enumerate(stems)}
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors | scales, Type.NVFP4)
    plain = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors}
    for stem in stems:
        plain[stem + "weight"] *= plain.pop(stem + "scale")
    assert distance(logits(path), logits(write_gguf(tmp_path / "p.gguf", metadata, plain))) < 0.05


def test_a_draft_must_have_the_files_tokens(tiny_llama, tmp_path):
    metadata, tensors = converted(tiny_llama)
    same = write_gguf(tmp_path / "same.gguf", metadata, tensors, Type.Q4_0)
    LLM(str(tiny_llama), speculative_config={"model": str(same)}).close()
    metadata["tokenizer.ggml.tokens"][-1] = "other"
    other = write_gguf(tmp_path / "other.gguf", metadata, tensors)
    with pytest.raises(SettingsError, match="its token 299 is 'other'"):
        LLM(str(same), speculative_config={"model": str(other)})
    for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        metadata[key] = metadata[key][:-1]
    tensors |= {name: tensors[name][:-1] for name in ("token_embd.weight", "output.weight")}
    fewer = write_gguf(tmp_path / "fewer.gguf", metadata, tensors)
    with pytest.raises(SettingsError, match="rows for only 299 of the 300 tokens"):
        LLM(str(tiny_llama), speculative_config={"model": str(fewer)})


def test_a_batch_job_that_an_earlier_release_began_still_knows_the_files_config(tmp_path):
    path = convert(write_checkpoint(tmp_path / "source"), tmp_path / "m.gguf")
    settings = EngineSettings.from_keywords(model=str(path))
    digest = describe_model(locate_model(settings.model, with_weights=False), settings)["config"]
    assert digest == "c678a1d69a48c3a9d061443506899cbc0c501195947a605e397a4a89846b42d9"
