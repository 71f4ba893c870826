"""What only Gemma 4 has: its spellings, and a table that stays in its file."""

import json
import os

import numpy as np
import pytest

from ebbtide import LLM, SamplingParams
from tests.checkpoints import edit_json, read_tensors, write_json, write_tensors
from tests.families import FAMILIES, save_family
from tests.models.comparing import PROMPT, run_and_compare, run_in_chunks
from tests.models.test_build import refusal
from tests.weights.replacing import overwrite, rename_over

WEIGHTS = "model.safetensors"


def output_of(llm, prompt=PROMPT):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    [result] = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return result.outputs[0]


def answer(llm, prompt=PROMPT):
    output = output_of(llm, prompt)
    assert output.finish_reason == "length", output.stop_reason
    return output.token_ids, output.cumulative_logprob


def failure(llm, prompt=PROMPT):
    output = output_of(llm, prompt)
    assert (output.finish_reason, list(output.token_ids)) == ("error", [])
    return output.stop_reason


def is_open(path):
    links = (f"/proc/self/fd/{each}" for each in os.listdir("/proc/self/fd"))
    return str(path) in map(os.path.realpath, links)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """The weights of another model of the same shapes, and its answer."""
    folder = save_family(tmp_path_factory.mktemp("other"), "gemma4_e", num_heads=8, seed=1)
    with LLM(folder, num_threads=1) as llm:
        return folder / WEIGHTS, answer(llm)


def test_the_12b_models_class_gives_transformers_logprobs(tmp_path):
    changes = {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}
    run_and_compare(save_family(tmp_path, "gemma4_e", **changes))


def test_a_window_that_spans_the_context_leaves_each_kind_of_layer_its_own_kv(tmp_path):
    sizes = {"sliding_window": 2000, "global_head_dim": 32}
    run_and_compare(save_family(tmp_path, "gemma4_e", **sizes))


def test_the_published_spelling_and_its_unused_tensors_give_the_same_answer(tmp_path):
    expected = run_in_chunks(save_family(tmp_path, "gemma4_e"))
    size = FAMILIES["gemma4_e"][1]["global_head_dim"]
    assert "per_layer_config" in json.loads((tmp_path / "config.json").read_text())
    edit_json(tmp_path / "config.json", remove=["per_layer_config"], global_head_dim=size)
    tensors = {
        name.replace("model.", "model.language_model.", 1): each
        for name, each in read_tensors(tmp_path).items()
    }
    unused = [
        f"language_model.layers.4.self_attn.{each}" for each in ("k_proj", "v_proj", "k_norm")
    ]
    unused += ["audio_tower.output_proj", "embed_audio.embedding_projection"]
    tensors |= {f"model.{name}.weight": np.ones(1, np.float32) for name in unused}
    write_tensors(tmp_path, tensors)
    assert run_in_chunks(tmp_path) == expected


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ({"num_kv_shared_layers": 3}, "leaves each kind of layer its KV"),
        ({"vocab_size_per_layer_input": 299}, "vocab_size_per_layer_input is 299"),
        ({"per_layer_config": {"2": {"intermediate_size": 8}}}, "sets 'intermediate_size'"),
        ({"per_layer_config": {"2": {"head_dim": 8}}}, "its heads differ"),
        ({"per_layer_config": {"2": {"num_key_value_heads": 3}}}, "must divide"),
        ({"per_layer_config": [1]}, "an object for each layer"),
        ({"rope_parameters": {"rope_type": "default"}}, "needs RoPE type proportional"),
    ],
    ids=str,
)
def test_what_cannot_be_run_is_refused_by_name(other, changes, cause):
    assert cause in refusal(other[0].parent, load_format="dummy", hf_overrides=changes)


def test_a_file_that_is_renamed_over_serves_on_until_the_model_sleeps(tmp_path, other):
    path = save_family(tmp_path, "gemma4_e", num_heads=8) / WEIGHTS
    with LLM(tmp_path, num_threads=1, enable_prefix_caching=False) as llm:
        before = answer(llm)
        rename_over(path, other[0])
        assert answer(llm) == before != other[1]
        llm.sleep()
        assert not is_open(f"{path} (deleted)")
        llm.wake_up()
        assert answer(llm) == other[1]
        assert is_open(path)
    assert not is_open(path)


@pytest.mark.parametrize(("change", "num_ranks"), [("cut", 1), ("rewritten", 1), ("rewritten", 2)])
def test_a_file_that_is_written_to_fails_its_request_and_is_then_loaded_anew(
    tmp_path, other, change, num_ranks
):
    path = save_family(tmp_path, "gemma4_e", num_heads=8) / WEIGHTS
    with LLM(tmp_path, num_threads=num_ranks, tensor_parallel_size=num_ranks) as llm:
        answer(llm)
        os.truncate(path, 1000) if change == "cut" else overwrite(path, other[0])
        assert "has changed since it was opened" in failure(llm)
        if change == "cut":
            path.write_bytes(other[0].read_bytes())
        token_ids, logprob = answer(llm)
    assert (token_ids, logprob) == (other[1][0], pytest.approx(other[1][1], abs=0.05))


def test_a_row_that_is_not_finite_fails_only_the_steps_that_need_it(tmp_path):
    tensors = read_tensors(save_family(tmp_path, "gemma4_e"))
    tensors["model.embed_tokens_per_layer.weight"][0, 5] = np.nan
    write_tensors(tmp_path, tensors)
    with LLM(tmp_path, num_threads=1) as llm:
        before = answer(llm)
        assert "NaN or infinity" in failure(llm, [7, 0, 9])
        assert answer(llm) == before


def test_a_token_that_the_generation_config_suppresses_is_never_drawn(tmp_path):
    with LLM(save_family(tmp_path, "gemma4_e"), num_threads=1) as llm:
        best = answer(llm)[0][0]
    write_json(tmp_path / "generation_config.json", {"suppress_tokens": [best, 10**6]})
    with LLM(tmp_path, num_threads=1) as llm:
        assert best not in answer(llm, [*PROMPT, best])[0] + answer(llm)[0]
