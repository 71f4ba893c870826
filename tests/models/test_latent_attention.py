"""DeepSeek-V3 and GLM-4.7-Flash: their sizes, their GGUF files, and their MTP layers."""

import json
import re

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.cli import main
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.step import SamplerSpec
from tests.checkpoints import edit_json, read_tensors, write_json, write_tensors
from tests.families import family_config, save_family
from tests.gguf_files import vocabulary, write_gguf
from tests.models.test_build import build
from tests.models.test_gguf_models import distance, logits

GGUF_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "leading_dense_block_count": "first_k_dense_replace",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "expert_count": "n_routed_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "rope.dimension_count": "qk_rope_head_dim",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}


def converted(folder, splits_kv_b=True):
    """As llama.cpp's converter does it, or did before it split kv_b."""
    config = {"first_k_dense_replace": 1} | json.loads((folder / "config.json").read_text())
    config |= config["rope_parameters"]
    own = {key: config.get(name) for key, name in GGUF_KEYS.items()}
    if config["rope_type"] == "yarn":
        own["rope.scaling.type"] = "yarn"
        own["rope.scaling.yarn_log_multiplier"] = 0.1 * config["mscale_all_dim"]
    latent, rope, key = (
        config["kv_lora_rank"],
        config["qk_rope_head_dim"],
        config["qk_nope_head_dim"],
    )
    own |= {"attention.key_length": latent + rope, "attention.value_length": latent}
    suffix = "_mla" if splits_kv_b else ""
    own[f"attention.key_length{suffix}"] = key + rope
    own[f"attention.value_length{suffix}"] = config["v_head_dim"]

    source = {}
    for name, values in sorted(read_tensors(folder).items()):
        if re.search(r"experts\.\d", name):
            source.setdefault(re.sub(r"experts\.\d", "experts", name), []).append(values)
        elif "kv_b_proj" in name and splits_kv_b:
            heads = values.reshape(config["num_attention_heads"], -1, latent)
            source[name.replace("kv_b", "k_b")] = heads[:, :key].swapaxes(1, 2)
            source[name.replace("kv_b", "v_b")] = heads[:, key:]
        else:
            source[name.replace("correction_bias", "correction.bias")] = values
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.DEEPSEEK2, own["block_count"])
    tensors = {
        names.get_name(name, try_suffixes=(".weight", ".bias")): np.array(
            values, np.float32, order="C"
        )
        for name, values in source.items()
    }
    metadata = {f"deepseek2.{key}": value for key, value in own.items()}
    return {"general.architecture": "deepseek2", **metadata, **vocabulary(folder)}, tensors


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("deepseek"), "deepseek_v3", num_heads=8)


@pytest.mark.parametrize(
    ("family", "changes", "splits_kv_b"),
    [
        ("deepseek_v3", {}, True),
        ("deepseek_v3", {"q_lora_rank": None}, False),
        ("glm4_moe_lite", {}, True),
    ],
    ids=str,
)
def test_a_gguf_file_gives_the_logits_of_its_source(tmp_path, family, changes, splits_kv_b):
    source = save_family(tmp_path / "source", family, num_heads=8, **changes)
    expected, parts = logits(source), converted(source, splits_kv_b)
    assert distance(logits(write_gguf(tmp_path / "a.gguf", *parts, Type.BF16)), expected) < 0.005
    for stored, tolerance in ((Type.Q8_0, 0.1), (Type.Q5_1, 0.25)):
        path = write_gguf(tmp_path / f"{stored.name}.gguf", *parts, stored)
        found = logits(path)
        assert 0 < np.median(np.abs(found - expected)) < tolerance * expected.std()
        np.testing.assert_array_equal(logits(path, chunk=5, num_threads=1), found)


def test_an_mtp_layer_changes_nothing_but_any_other_is_refused(deepseek, tmp_path):
    metadata, tensors = converted(deepseek)
    expected = logits(write_gguf(tmp_path / "a.gguf", metadata, tensors))
    tensors |= {"blk.2.nextn.enorm.weight": np.ones(128, np.float32)}
    with pytest.raises(ModelLoadError, match=r"unclaimed tensor 'blk.2.nextn"):
        logits(write_gguf(tmp_path / "b.gguf", metadata, tensors))
    metadata |= {"deepseek2.block_count": 3, "deepseek2.nextn_predict_layers": 1}
    np.testing.assert_array_equal(
        logits(write_gguf(tmp_path / "c.gguf", metadata, tensors)), expected
    )

    folder = save_family(tmp_path / "source", "deepseek_v3", num_heads=8)
    write_tensors(folder, read_tensors(folder) | {"model.layers.2.enorm.weight": np.ones(128, "f")})
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    np.testing.assert_array_equal(logits(folder), logits(deepseek))
    edit_json(folder / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(ModelLoadError, match=r"unclaimed tensor 'model.layers.2.enorm"):
        logits(folder)


@pytest.mark.parametrize(
    "changes", [{"expert_gating_func": 1}, {"attention.temperature_scale": 0.1}], ids=str
)
def test_other_models_of_the_same_gguf_architecture_are_refused(deepseek, tmp_path, changes):
    metadata, tensors = converted(deepseek)
    metadata |= {f"deepseek2.{key}": value for key, value in changes.items()}
    with pytest.raises(ModelLoadError, match=f"deepseek2.{min(changes)} is"):
        logits(write_gguf(tmp_path / "m.gguf", metadata, tensors))


def test_a_step_of_several_waves_gives_the_logits_of_small_steps(deepseek):
    length = 420
    rig = Standalone(build(deepseek), 2, StepShape(2 * length, 2, 16, 0), length)
    rig.tables.tokens[:, :length] = np.random.default_rng(0).integers(300, size=(2, length))

    def logits_of(*chunks):
        return rig.runner.logits_of(rig.batch(list(chunks), SamplerSpec(prompt_len=length)))

    together = logits_of(Chunk(0, 0, length, 150), Chunk(1, 0, length, 300))
    apart = [
        np.concatenate([logits_of(Chunk(slot, at, 60, 60)) for at in range(0, length, 60)])
        for slot in range(2)
    ]
    np.testing.assert_array_equal(together, np.concatenate([apart[0][-150:], apart[1][-300:]]))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"n_group": 4}, "a divisor of the 6 experts"),
        ({"topk_group": 1}, "topk_group is 1"),
        ({"kv_lora_rank": 600}, "at most 512"),
        ({"qk_rope_head_dim": 128}, "at most 64"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_run_is_refused_with_the_cause(tmp_path, changes, cause):
    write_json(tmp_path / "config.json", family_config("deepseek_v3").to_diff_dict() | changes)
    with pytest.raises(ModelLoadError, match=cause):
        CpuRunner(build(tmp_path, with_weights=False), ThreadPool(1), StepShape(16, 1, 16, 0))


# GLM-4.7-Flash has transformers' defaults, but for the keys of the last two lines.
GLM = {"model_type": "glm4_moe_lite", "vocab_size": 154_880, "hidden_size": 2048}
GLM |= {"intermediate_size": 10_240, "num_hidden_layers": 47, "num_attention_heads": 20}
GLM |= {"topk_method": "noaux_tc", "num_nextn_predict_layers": 1, "partial_rotary_factor": 1.0}
GLM |= {"rope_theta": 1_000_000, "rope_scaling": None}


@pytest.mark.parametrize(
    ("name", "kv_cache_dtype", "token_bytes", "num_weights"),
    [
        ("deepseek_v3", "auto", 61 * (512 + 64) * 2, 671e9),
        ("glm", "auto", 47 * (512 + 64) * 2, 29.9e9),
        ("glm", "int8", 47 * (512 + 64 + 2 * 2), 29.9e9),
    ],
)
def test_the_plan_counts_each_latent_once(
    request, tmp_path, capsys, caplog, name, kv_cache_dtype, token_bytes, num_weights
):
    config = GLM
    if name != "glm":
        path = request.getfixturevalue("shared_data") / "models" / "configs" / f"{name}.json"
        config = json.loads(path.read_text())
    write_json(tmp_path / "config.json", config)
    flags = ["--memory-limit", "2000GiB", "--kv-cache-dtype", kv_cache_dtype]
    assert main(["plan", str(tmp_path), *flags]) == 0
    printed = capsys.readouterr()
    assert "does not read" not in printed.err + caplog.text
    assert f"KV cache per token: {token_bytes:,} bytes\n" in printed.out

    model = build(tmp_path, with_weights=False, kv_cache_dtype=kv_cache_dtype)
    runner = CpuRunner(model, ThreadPool(1), StepShape(16, 1, 16, 0))
    assert runner.block_bytes == [16 * token_bytes]
    assert runner.weight_bytes == pytest.approx(2 * num_weights, rel=0.01)
