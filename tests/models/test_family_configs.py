"""What each family assumes, refuses and passes over in config.json and among its tensors."""

import sys

import numpy as np
import pytest
from transformers import AutoConfig

from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.config.model import ModelSettings
from ebbtide.models.build import read_spec
from ebbtide.models.registry import REGISTRY
from ebbtide.types.cache import attention_spec
from ebbtide.weights.files import locate_model
from tests.checkpoints import read_tensors, write_json, write_tensors
from tests.families import family_config, save_family
from tests.models.test_build import attentions, build, refusal

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "ffn_dim", "num_hidden_layers")
SIZES += ("num_attention_heads", "n_embd", "n_layer", "n_head")


def outline(folder, config, **keywords):
    write_json(folder / "config.json", config)
    return build(folder, with_weights=False, **keywords)


def described(folder, config):
    """Every field of every layer's spec, with RoPE's frequencies in full."""
    write_json(folder / "config.json", config)
    settings = ModelSettings(str(folder))
    with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
        return repr(read_spec(locate_model(settings, with_weights=False), settings))


@pytest.mark.parametrize("model_type", [entry.model_type for entry in REGISTRY])
def test_a_key_that_is_left_out_gets_transformers_default(tmp_path, model_type):
    whole = AutoConfig.for_model(model_type).to_diff_dict()
    text = whole.get("text_config", whole)
    sparse = {"model_type": model_type} | {key: text[key] for key in SIZES if key in text}
    if model_type in ("idefics3", "smolvlm"):  # their own default is only for no text_config at all
        text["rms_norm_eps"] = AutoConfig.for_model("llama").rms_norm_eps
    expected = described(tmp_path, whole)
    assert described(tmp_path, sparse) == expected
    assert expected.endswith(", [])")  # no notice


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen2", {"use_sliding_window": False}, "use_sliding_window is False"),
        ("qwen2", {"use_mrope": True}, "use_mrope is True"),
        ("qwen3", {"num_experts": 4}, "num_experts is 4, which is not supported in Qwen3For"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "from 1 to 6"),
        ("qwen3_moe", {"num_experts": 9, "num_local_experts": 6}, "num_experts is 9"),
        ("qwen3_moe", {"mlp_only_layers": [[1]]}, "a list of layer numbers"),
        ("mixtral", {"num_local_experts": 2048, "num_hidden_layers": 40}, "limit is 65,536"),
        ("gemma2", {"final_logit_softcapping": 0}, "final_logit_softcapping is 0"),
        ("gemma2", {"sliding_window_pattern": 3}, "sliding_window_pattern is 3"),
        ("gemma3", {"attn_logit_softcapping": 50}, "attn_logit_softcapping is 50"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            "gemma3",
            {"rope_parameters": {"full_attention": {}, "sliding_attention": {"factor": 2}}},
            "'full_attention' is not a known setting",
        ),
        ("mistral3", {"llama_4_scaling": {"beta": 0.5}}, "llama_4_scaling is"),
        ("phi3", {"partial_rotary_factor": 0.5}, "short_factor"),
        ("phi3", {"partial_rotary_factor": 0.01}, "above 0"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "a 0 or a 1 for each of 3 layers"),
        ("smollm3", {"no_rope_layers": [1, [0], 1]}, "no_rope_layers is"),
        ("llama", {"no_rope_layer_interval": 4}, "not supported in LlamaForCausalLM"),
        ("opt", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ("opt", {"sliding_window": 37}, "sliding_window is 37"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "quick_gelu"}, "activation_function is 'quick_gelu'"),
    ],
    ids=str,
)
def test_what_a_family_cannot_run_is_refused_by_name(tmp_path, family, changes, cause):
    write_json(tmp_path / "config.json", family_config(family).to_diff_dict())
    assert cause in refusal(tmp_path, load_format="dummy", hf_overrides=changes)


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("qwen3_moe", "model.layers.0.mlp.shared_expert.up_proj.weight"),
        ("gemma3_multimodal", "audio_tower.weight"),
        ("gpt2", "transformer.h.0.attn.c_attn.scale"),
    ],
)
def test_a_tensor_that_a_family_has_no_use_for_is_named(tmp_path, family, extra):
    tensors = read_tensors(save_family(tmp_path, family))
    write_tensors(tmp_path, tensors | {extra: np.ones(1, np.float32)})
    assert f"unclaimed tensor '{extra}':" in refusal(tmp_path)


def test_the_keys_that_ministral_3_is_given_for_vllm_change_nothing(tmp_path):
    config = family_config("mistral3").to_diff_dict()
    expected, text = described(tmp_path, config), config["text_config"]
    text["rope_parameters"]["apply_yarn_scaling"] = False
    text["llama_4_scaling"] = {"original_max_position_embeddings": 16, "beta": 0.3}
    assert described(tmp_path, config) == expected


def test_a_multimodal_config_with_few_keys_is_gemma_3_4b(tmp_path, caplog):
    text = {"hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8}}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    config["torch_dtype"] = "bfloat16"  # which the published one states, outside text_config
    vision = {"image_size": 896, "patch_size": 14}
    model = outline(tmp_path, config | {"vision_config": vision, "image_token_index": 262_144})
    assert model.cache_specs == (attention_spec(5, 4, 256), attention_spec(29, 4, 256, 1024))
    assert (model.vocab_size, model.max_position_embeddings) == (262_208, 131_072)
    assert caplog.messages == []
    cut = outline(tmp_path, config, hf_overrides={"text_config": {"num_hidden_layers": 6}})
    assert cut.cache_specs == (attention_spec(1, 4, 256), attention_spec(5, 4, 256, 1024))


def test_gemma_3s_windowed_layers_keep_their_rope_under_an_override_or_a_short_context(tmp_path):
    config = family_config("gemma3", max_position_embeddings=30).to_diff_dict()
    usual = attentions(outline(tmp_path, config))
    assert [op.cache.sliding_window for op in usual] == [None] * 3
    unscaled = attentions(outline(tmp_path, config, hf_overrides={"rope_scaling": None}))
    np.testing.assert_array_equal(unscaled[0].rope.frequencies, usual[0].rope.frequencies)
    np.testing.assert_array_equal(unscaled[1].rope.frequencies, usual[1].rope.frequencies * 8)


@pytest.mark.parametrize("name", ["longrope", "su", "yarn"])
def test_longropes_usual_context_is_the_trained_one(tmp_path, name):
    config = family_config("phi3").to_diff_dict()
    config["rope_parameters"]["rope_type"] = name
    assert outline(tmp_path, config).max_position_embeddings == 256
    assert outline(tmp_path, config, max_model_len=1024).max_position_embeddings == 1024
    assert "1,024 tokens" in refusal(tmp_path, load_format="dummy", max_model_len=1025)


def test_nothing_allows_a_context_past_the_learned_positions(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    write_json(tmp_path / "config.json", family_config("opt").to_diff_dict())
    assert "no weights for later" in refusal(tmp_path, load_format="dummy", max_model_len=1025)


@pytest.mark.parametrize(
    ("model_type", "num_weights"),
    [("mixtral", 46.70e9), ("gemma2", 2.614e9), ("phi3", 3.821e9), ("gpt2", 124.4e6)],
)
def test_weights_are_planned_at_the_published_models_size(tmp_path, model_type, num_weights):
    """transformers' defaults are Mixtral-8x7B, Gemma 2 2B, Phi-3-mini and GPT-2."""
    model = outline(tmp_path, AutoConfig.for_model(model_type).to_diff_dict(), dtype="bfloat16")
    runner = CpuRunner(model, ThreadPool(1), StepShape(2048, 8, 16, 0))
    assert runner.weight_bytes == pytest.approx(2 * num_weights, rel=0.01)
