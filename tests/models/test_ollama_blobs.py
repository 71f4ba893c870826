"""Files in the form that Ollama publishes, against the same models in llama.cpp's.

The differences are those that Ollama's `llama/compat` undoes.
"""

import re

import numpy as np
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.gguf.model import open_gguf
from ebbtide.weights.gguf.tokens import end_token_ids
from tests import gpt_oss_files
from tests.families import reference_model, save_family, save_model
from tests.gguf_files import converted, write_gguf
from tests.listed_gguf_files import converted_by_list
from tests.models import test_latent_attention
from tests.models.test_gguf_models import logits
from tests.models.test_hybrid_gguf import CHANGES

TOWERS = {name: np.ones((4, 32), np.float32) for name in ("v.blk.0.attn_q.weight", "mm.0.weight")}
STYLE, PRE, TOKENS = (f"tokenizer.ggml.{key}" for key in ("model", "pre", "tokens"))


def write_blob(folder, parts, keys, names=(), architecture=None, more_tensors=None):
    """`keys` are under the architecture's name, and `names` are replacements in the tensors'."""
    metadata, tensors = parts
    old = metadata["general.architecture"]
    new = architecture or old
    metadata = {re.sub(rf"^{old}\.", f"{new}.", key): value for key, value in metadata.items()}
    metadata |= {f"{new}.{key}": value for key, value in keys.items()}
    for pattern, replacement in names:
        assert any(re.search(pattern, name) for name in tensors)
        tensors = {re.sub(pattern, replacement, name): each for name, each in tensors.items()}
    metadata["general.architecture"] = new
    return write_gguf(folder / "sha256-00ff", metadata, tensors | (more_tensors or {}))


def assert_same_logits(folder, parts, *args, **changes):
    expected = logits(write_gguf(folder / "plain.gguf", *parts))
    np.testing.assert_array_equal(logits(write_blob(folder, parts, *args, **changes)), expected)


@pytest.fixture
def gemma3(tmp_path):
    metadata, tensors = converted(save_family(tmp_path / "source", "gemma3"))
    keys = {"rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6}
    keys |= {"rope.scaling.type": None, "rope.scaling.factor": None}
    keys |= {"final_logit_softcapping": None, "attn_logit_softcapping": None}
    return metadata | {f"gemma3.{key}": value for key, value in keys.items()}, tensors


def test_the_small_gemma_3_has_its_thetas_elsewhere_and_a_softcap_by_mistake(gemma3, tmp_path):
    keys = {"rope.freq_base": None, "rope.global.freq_base": 2e5, "final_logit_softcapping": 30.0}
    keys |= {"rope.freq_base_swa": None, "rope.local.freq_base": 500.0}
    gemma3[0].update({"gemma3.rope.freq_base": 2e5, "gemma3.rope.freq_base_swa": 500.0})
    assert_same_logits(tmp_path, gemma3, keys | {"attention.layer_norm_rms_epsilon": None})


def test_a_gemma_3_with_a_tower_lacks_its_theta_and_its_factor_of_8(gemma3, tmp_path):
    gemma3[0].update({"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0})
    keys = dict.fromkeys(("rope.freq_base", "rope.scaling.type", "rope.scaling.factor"))
    keys |= {"mm.tokens_per_image": 256, "vision.block_count": 1}
    assert_same_logits(tmp_path, gemma3, keys, more_tensors=TOWERS)


def test_a_gemma_3_with_a_token_too_many_and_no_template_chats(gemma3, tmp_path):
    metadata, _ = gemma3
    bos = metadata[TOKENS][metadata["tokenizer.ggml.bos_token_id"]]
    metadata[TOKENS].append("<image_soft_token>")
    metadata["tokenizer.ggml.token_type"].append(4)
    metadata["tokenizer.chat_template"] = None
    path = write_blob(tmp_path, gemma3, {"mm.tokens_per_image": 256})
    turns = {"system": "Be brief.", "user": "Hi ", "assistant": "Hello"}
    messages = [{"role": role, "content": text} for role, text in turns.items()]
    with LLM(str(path)) as llm:
        (reply,) = llm.chat([*messages, messages[1]], SamplingParams(max_tokens=1))
        prompt = llm.get_tokenizer().decode(reply.prompt_token_ids, skip_special_tokens=False)
    assert prompt == (
        f"{bos}<start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n"
        "<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    )


def test_gemma_4(tmp_path):
    parts = converted_by_list(save_family(tmp_path / "source", "gemma4_moe"))
    names = [(r"ffn_down_exps\.scale", "ffn_gate_inp.per_expert_scale")]
    towers = TOWERS | {"a.conv1d.0.weight": np.ones(4, np.float32)}
    assert_same_logits(tmp_path, parts, {"audio.block_count": 1}, names, more_tensors=towers)


def test_gpt_oss(tmp_path):
    model = reference_model("gpt_oss")
    save_model(model, tmp_path / "source")
    parts = gpt_oss_files.converted(model, tmp_path / "source")
    keys = {"expert_feed_forward_length": None, "rope.scaling.type": None}
    names = [("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention", "ffn")]
    assert_same_logits(tmp_path, parts, keys, names, "gptoss")


def test_glm_4_7_flash(tmp_path):
    parts = test_latent_attention.converted(save_family(tmp_path / "source", "glm4_moe_lite"), True)
    keys = {}
    for key in ("attention.key_length", "attention.value_length"):
        keys |= {key: parts[0][f"deepseek2.{key}_mla"], f"{key}_mla": 512}
    assert_same_logits(tmp_path, parts, keys, architecture="glm4moelite")


def test_ministral_3(tmp_path):
    parts = converted_by_list(save_family(tmp_path / "source", "mistral3"))
    parts[0]["mistral3.rope.scaling.yarn_beta_fast"] = 4.0
    keys = {"rope.scaling.mscale": 1.0, "spatial_merge_size": 2, "image_token_index": 10}
    for new, old in (
        ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"),
        ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
        ("attention.temperature_scale", "rope.scaling_beta"),
    ):
        keys |= {new: None, old: parts[0][f"mistral3.{new}"]}
    assert_same_logits(tmp_path, parts, keys, more_tensors=TOWERS)


def test_qwen_3_5(tmp_path):
    parts = converted(save_family(tmp_path / "source", "qwen3_5"))
    kv_heads = parts[0]["qwen35.attention.head_count_kv"]
    by_layer = [0 if each else kv_heads for each in parts[0]["qwen35.attention.recurrent_layers"]]
    keys = {"attention.head_count_kv": by_layer, "ssm.v_head_reordered": True}
    keys |= {"rope.mrope_interleaved": True, "mrope_sections": [2, 1, 1], "image_token_id": 5}
    others = TOWERS | {"mtp.fc.weight": np.ones((4, 32), np.float32)}
    assert_same_logits(tmp_path, parts, keys, [("ssm_dt.bias", "ssm_dt")], more_tensors=others)
    with pytest.raises(ModelLoadError, match="v_head_reordered' is False"):
        logits(write_blob(tmp_path / "source", parts, {"ssm.v_head_reordered": False}))


def test_lfm2(tmp_path):
    parts = converted(save_family(tmp_path / "source", "lfm2"))
    names = [("token_embd_norm", "output_norm")]
    assert_same_logits(tmp_path, parts, {"feed_forward_length": 12_288}, names)


def test_nemotron_omni_with_latent_experts(tmp_path):
    parts = converted(save_family(tmp_path / "source", "nemotron_h", **CHANGES["nemotron_h"]))
    names = [("latent_down", "latent_in"), ("latent_up", "latent_out")]
    keys = {"moe_latent_size": None, "rope.freq_base": 1e4, "rope.dimension_count": 8}
    assert_same_logits(tmp_path, parts, keys, names, "nemotron_h_omni", TOWERS)


@pytest.mark.parametrize(
    ("architecture", "stated", "expected"),
    [
        ("gptoss", {STYLE: "gpt2", PRE: "default"}, {PRE: "gpt-4o"}),
        ("mistral3", {STYLE: "gpt2", PRE: "default"}, {PRE: "tekken"}),
        ("gemma4", {STYLE: "llama"}, {STYLE: "gemma4"}),
        ("gemma3", {STYLE: "llama"}, {"tokenizer.ggml.add_space_prefix": False}),
        ("llama", {STYLE: "gpt2", TOKENS: ["a"] * 128_009 + ["<|eot_id|>"]}, {PRE: "llama-bpe"}),
        ("llama", {STYLE: "gpt2", PRE: "default", TOKENS: ["a"]}, {PRE: "default"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tokenizer_gets_its_true_kind(architecture, stated, expected, tmp_path):
    path = write_gguf(tmp_path / "blob", stated | {"general.architecture": architecture}, {})
    assert expected.items() <= open_gguf(path).metadata.items()


def test_every_listed_end_token_ends_a_text(tmp_path):
    metadata = {TOKENS: list("abcd"), "tokenizer.ggml.eos_token_ids": [1, 3, 9]}
    assert end_token_ids(open_gguf(write_gguf(tmp_path / "blob", metadata, {}))) == (1, 3)
