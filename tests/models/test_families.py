"""Every family against transformers in fp32, on tiny checkpoints that transformers saved."""

import copy
import functools
import json
import re

import numpy as np
import pytest

from ebbtide import LLM, SamplingParams
from tests.checkpoints import (
    copy_checkpoint,
    edit_json,
    read_tensors,
    write_json,
    write_tensors,
)
from tests.families import (
    DEEPSEEK_YARN,
    FAMILIES,
    GPT_OSS_ROPE,
    LFM3_ROPE,
    MINISTRAL3_ROPE,
    WINDOW,
    neutral_norm_weight,
    reference_model,
    save_family,
    save_model,
    weights_of,
)
from tests.models.comparing import (
    PROMPT,
    TOLERANCE,
    assert_unlike,
    errors,
    run_and_compare,
    run_in_chunks,
    their_logprobs,
)
from tests.models.ties import logprobs_with_our_ties

LONGROPE = FAMILIES["phi3"][1]["rope_scaling"]
WHOLE_ROPE = {"rope_type": "default", "rope_theta": 100.0}
# Settings of each family's config, changed to what an engine that missed them would do.
MISSED = {
    "mistral": [{"sliding_window": None}, {"sliding_window": WINDOW + 1}],
    "mixtral": [{"sliding_window": None}, {"num_experts_per_tok": 1}, {"rope_theta": 1e4}],
    "qwen2": [{"use_sliding_window": False}, {"max_window_layers": 0}],
    "qwen3_moe": [{"norm_topk_prob": False}, {"num_experts_per_tok": 2}],
    "gemma2": [
        {"attn_logit_softcapping": None},
        {"final_logit_softcapping": None},
        {"query_pre_attn_scalar": 32},
        {"sliding_window": 1024},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"hidden_activation": "silu"},
    ],
    "gemma3": [
        {"rope_local_base_freq": 5000.0},
        {"rope_scaling": None},
        {"sliding_window_pattern": 6},
        {"sliding_window": WINDOW + 1},
    ],
    "phi3": [
        {"sliding_window": None},
        {"rope_scaling": LONGROPE | {"attention_factor": 1.0}},
        {"rope_scaling": LONGROPE | {"short_factor": LONGROPE["long_factor"]}},
    ],
    "smollm3": [{"no_rope_layers": [1, 1, 1]}, {"no_rope_layers": [0, 1, 0]}],
    "qwen3_5": [{"partial_rotary_factor": 0.5}, {"rope_theta": 100.0}],
    "qwen3_5_moe": [{"num_experts_per_tok": 1}],
    "qwen3_next": [{"norm_topk_prob": False}],
    "lfm2": [{"rope_theta": 1e4}],
    "lfm2_moe": [{"norm_topk_prob": False}, {"routed_scaling_factor": 1.5}],
    "lfm3": [
        {"sliding_window": WINDOW + 1},
        {"rope_parameters": LFM3_ROPE | {"full_attention": {"rope_theta": 100.0}}},
        {"rope_parameters": LFM3_ROPE | {"sliding_attention": LFM3_ROPE["full_attention"]}},
    ],
    "nemotron_h": [
        {"mlp_hidden_act": "relu"},
        {"routed_scaling_factor": 1.0},
        {"norm_topk_prob": False},
        {"time_step_limit": (0.0, 0.1)},
    ],
    "granite_hybrid": [
        {"embedding_multiplier": 1.0},
        {"residual_multiplier": 1.0},
        {"attention_multiplier": 0.5},
        {"logits_scaling": 1.0},
        {"position_embedding_type": "rope"},
    ],
    "gemma4_e": [
        {"sliding_window": WINDOW + 1},
        {"final_logit_softcapping": None},
        {"rope_parameters": LFM3_ROPE | {"full_attention": WHOLE_ROPE}},
        {"rope_parameters": LFM3_ROPE | {"sliding_attention": WHOLE_ROPE}},
        {"hidden_activation": "silu"},
    ],
    "gemma4_moe": [{"top_k_experts": 2}],
    "muse_glimmer": [
        {"sliding_window": WINDOW + 1},
        {"layer_rope_theta": [1e4] * 3},
        {"qk_scale_factor": 1.0},
        {"output_multiplier": 1.0},
        {"final_logit_softcapping": 1e4},
        {"post_norm_eps": 0.1},
    ],
    "mistral3": [
        {"rope_parameters": MINISTRAL3_ROPE | {"llama_4_scaling_beta": 0.0}},
        {"rope_parameters": MINISTRAL3_ROPE | {"mscale_all_dim": 0.0}},
    ],
    "granite": [
        {"embedding_multiplier": 1.0},
        {"residual_multiplier": 1.0},
        {"attention_multiplier": 0.5},
        {"logits_scaling": 1.0},
    ],
    "granite_moe": [{"num_experts_per_tok": 1}, {"residual_multiplier": 1.0}],
    "deepseek_v3": [
        {"rope_interleave": False},
        {"rope_parameters": DEEPSEEK_YARN | {"mscale": None, "mscale_all_dim": None}},
        {"rope_parameters": DEEPSEEK_YARN | {"original_max_position_embeddings": 512}},
        {"topk_group": 3},
        {"routed_scaling_factor": 1.0},
        {"norm_topk_prob": False},
    ],
    "glm4_moe_lite": [{"rope_interleave": False}, {"routed_scaling_factor": 1.0}],
    "gpt_oss": [
        {"swiglu_limit": 100.0},
        {"swiglu_alpha": 1.0},
        {"sliding_window": WINDOW + 1},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"rope_parameters": GPT_OSS_ROPE | {"truncate": True}},
    ],
    "opt": [{"activation_function": "gelu"}],
    "gpt2": [{"activation_function": "relu"}, {"scale_attn_by_inverse_layer_idx": True}],
}

# With seed 0, three experts lie within 0.11 at a position where rounding the activations to bf16
# reorders them, in transformers too. Only ties between two are resolved.
SEEDS = {"qwen3_next": 1}


def seeded_model(family, **changes):
    return reference_model(family, seed=SEEDS.get(family, 0), **changes)


class Saved:
    def __init__(self, family, folder):
        self.model = seeded_model(family)
        self.folder = save_model(self.model, folder)

    @functools.cached_property
    def answer(self):
        return run_in_chunks(self.folder)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return functools.cache(lambda family: Saved(family, tmp_path_factory.mktemp(family)))


@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_decode_give_transformers_logprobs(saved, family, caplog):
    token_ids, ours = saved(family).answer
    ours_logged = [each for each in caplog.records if each.name.startswith("ebbtide")]
    assert [each.message for each in ours_logged if each.levelname == "WARNING"] == []
    errors_from = functools.partial(errors, ours)
    error = errors_from(logprobs_with_our_ties(saved(family).model, token_ids, errors_from))
    assert error[: len(PROMPT)].mean() < TOLERANCE
    assert error[len(PROMPT) :].mean() < TOLERANCE
    assert np.quantile(error, 0.95) < 2 * TOLERANCE
    assert error.max() < 4 * TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_any_missing_norm_weight_or_bias_would_fail(saved, family):
    model = copy.deepcopy(saved(family).model)
    kinds = {}
    for name, parameter in weights_of(model).items():
        # Without RoPE, the keys' bias adds the same to all of a query's scores.
        has_no_effect = re.search(r"vision|projector|decoder.*k_proj\.bias", name)
        if (parameter.ndim == 1 or name.endswith("bias")) and not has_no_effect:
            kinds.setdefault(re.sub(r"\.\d+\.", ".", name), []).append(parameter)
    assert len(kinds) >= 3
    effects = {}
    for kind, parameters in kinds.items():
        kept = [parameter.data.clone() for parameter in parameters]
        for parameter in parameters:
            parameter.data.fill_(0 if kind.endswith("bias") else neutral_norm_weight(model, kind))
        token_ids, ours = saved(family).answer
        effects[kind] = errors(ours, their_logprobs(model, token_ids)).mean()
        for parameter, values in zip(parameters, kept, strict=True):
            parameter.data = values
    assert min(effects.values()) > 2 * TOLERANCE, effects


@pytest.mark.parametrize(
    ("family", "change"), [(name, each) for name in MISSED for each in MISSED[name]], ids=str
)
def test_a_missed_window_cap_or_other_setting_would_fail(saved, family, change):
    assert_unlike(seeded_model(family, **change), *saved(family).answer)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": WINDOW}
         | {"max_window_layers": 1}),
        ("qwen3_moe", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": []}
         | {"use_sliding_window": True, "sliding_window": WINDOW, "num_experts_per_tok": 6}),
        ("gemma3", {"final_logit_softcapping": 5.0, "tie_word_embeddings": False}),
        ("smollm3", {"no_rope_layers": [0, 1, 1], "attention_bias": True}
         | {"use_sliding_window": True, "sliding_window": WINDOW, "mlp_bias": True}),
        ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 2}
         | {"rope_parameters": DEEPSEEK_YARN | {"mscale_all_dim": 0.5}}),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse", "dense"], "num_experts_per_tok": 6}
         | {"attention_bias": True}),
        ("opt", {"enable_bias": False, "layer_norm_elementwise_affine": False}),
        ("opt", {"_remove_final_layer_norm": True, "activation_function": "gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "n_inner": None, "hidden_size": 105}),
    ],
    ids=str,
)  # fmt: skip
def test_rarer_settings_give_transformers_logprobs(tmp_path, family, changes):
    run_and_compare(save_family(tmp_path, family, **changes))


def test_longropes_long_factors_apply_once_the_context_is_raised(tmp_path, caplog):
    folder = save_family(tmp_path, "phi3", original_max_position_embeddings=64)
    run_and_compare(folder, max_model_len=1024)
    assert "long factors" in caplog.text


def in_older_spelling(family, config):
    """As transformers 4 saved it, with the keys that the test's config was made from."""
    newer = ("layer_types", "rope_parameters", "_sliding_window_pattern", "num_local_experts")
    older = {key: value for key, value in config.items() if key not in newer}
    theta = config.get("rope_parameters", {}).get("rope_theta")
    return older | {"rope_theta": theta} | FAMILIES[family][1]


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe", "gemma2", "gemma3_multimodal", "phi3"])
def test_the_older_spelling_of_a_config_gives_the_same_answer(saved, family, tmp_path):
    path = copy_checkpoint(saved(family).folder, tmp_path) / "config.json"
    config = json.loads(path.read_text())
    if "text_config" in config:
        edit_json(path, text_config=in_older_spelling(family, config["text_config"]))
    else:
        write_json(path, in_older_spelling(family, config))
    assert run_in_chunks(tmp_path) == saved(family).answer


@pytest.mark.parametrize(
    "family",
    [
        "mixtral",
        "qwen3_moe",
        "gemma3_multimodal",
        "qwen3_5_moe",
        "lfm2_moe",
        "lfm3",
        "nemotron_h",
        "granite_hybrid",
    ],
)
def test_the_newer_names_of_tensors_give_the_same_answer(saved, family, tmp_path):
    save_model(saved(family).model, tmp_path, save_original_format=False)
    assert read_tensors(tmp_path).keys() != read_tensors(saved(family).folder).keys()
    assert run_in_chunks(tmp_path) == saved(family).answer


@pytest.mark.parametrize(
    ("family", "prefix", "relic"),
    [("gpt2", "transformer.", "h.1.attn.masked_bias"), ("opt_350m", "model.", "decoder.version")],
)
def test_a_checkpoint_of_the_bare_model_gives_the_same_answer(
    saved, tmp_path, family, prefix, relic
):
    tensors = read_tensors(copy_checkpoint(saved(family).folder, tmp_path))
    bare = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    write_tensors(tmp_path, bare | {relic: np.ones(1, np.float32)})
    assert run_in_chunks(tmp_path) == saved(family).answer


# Settings, and the error that they may give at the median position.
FORMATS = {
    "bf16": ({}, TOLERANCE),
    "float16": ({"dtype": "float16"}, TOLERANCE / 5),
    "int8": ({"quantization": "int8", "kv_cache_dtype": "int8"}, 0.2),
    "int4": ({"quantization": "int4"}, 0.9),
}


@pytest.mark.parametrize("number_format", FORMATS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_format_is_near_transformers_and_the_same_under_load(saved, family, number_format):
    settings, tolerance = FORMATS[number_format]
    folder = saved(family).folder
    token_ids, alone = run_in_chunks(folder, **settings) if settings else saved(family).answer
    # Not the mean: at some positions the rounding swaps experts whose scores are close.
    assert np.median(errors(alone, their_logprobs(saved(family).model, token_ids))) < tolerance
    assert (alone == saved(family).answer[1]) == (not settings)

    # Among requests that share its prefix, in a pool too small for them, cut and threaded anew.
    prompts = [{"prompt_token_ids": ids} for ids in (PROMPT[:70], PROMPT[::-1], PROMPT[9:], PROMPT)]
    params = SamplingParams(max_tokens=30, seed=0, ignore_eos=True, logprobs=5)
    load = {"max_num_batched_tokens": 57, "max_num_seqs": 4, "num_threads": 3, "block_size": 32}
    with LLM(str(folder), max_model_len=128, num_gpu_blocks_override=9, **load, **settings) as llm:
        [crowded] = llm.generate(prompts, params, use_tqdm=False)[-1].outputs
    assert list(crowded.token_ids) == token_ids[len(PROMPT) :]
    for some, whole in zip(crowded.logprobs, alone[-30:], strict=True):
        assert all(entry.logprob == whole[token_id].logprob for token_id, entry in some.items())
