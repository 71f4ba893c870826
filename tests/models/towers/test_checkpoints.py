"""Towers in safetensors as they are really saved: renamed, quantised, missing or damaged."""

import json

import numpy as np
import pytest

from ebbtide import LLM, SamplingParams
from ebbtide.types.errors import InvalidRequestError, SettingsError
from ebbtide.weights.safetensors_file import open_safetensors
from tests.checkpoints import copy_checkpoint, edit_json, read_tensors, write_tensors
from tests.models.towers.running import build, encode, prompt_of, reference
from tests.quantized_files import USUALLY_SKIPPED, quantize
from tests.vision_checkpoints import save_vision_model


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.fixture
def own_copy(saved, tmp_path):
    return lambda family: copy_checkpoint(saved(family), tmp_path / family)


def edit_tensors(folder, edit):
    write_tensors(folder, edit(read_tensors(folder)))
    return folder


def edit_vision_config(folder, **changes):
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | changes)


@pytest.mark.parametrize("family", ["gemma3", "gemma4_unified"])
def test_the_names_that_transformers_has_in_memory(saved, family, tmp_path):
    folder = save_vision_model(reference(family), family, tmp_path, save_original_format=False)
    assert read_tensors(folder).keys() != read_tensors(saved(family)).keys()
    np.testing.assert_array_equal(encode(folder), encode(saved(family)))


def test_the_names_of_the_published_gemma_3(saved, own_copy):
    def nested(tensors):
        old, new = "vision_tower.", "vision_tower.vision_model."
        return {name.replace(old, new): values for name, values in tensors.items()}

    folder = edit_tensors(own_copy("gemma3"), nested)
    np.testing.assert_array_equal(encode(folder), encode(saved("gemma3")))


def test_infinite_bounds_clamp_nothing(own_copy):
    def unbounded(tensors):
        ends = ("_min", "_max")
        return {
            n: np.asarray(t * np.inf, t.dtype) if n.endswith(ends) else t
            for n, t in tensors.items()
        }

    with_bounds = encode(folder := edit_tensors(own_copy("gemma4_e"), unbounded))
    edit_tensors(folder, lambda tensors: {name: t for name, t in tensors.items() if t.ndim})
    edit_vision_config(folder, use_clipped_linears=False)
    assert distance(with_bounds, encode(folder)) < 0.01


def test_quantization_leaves_a_tower_as_it_is(saved, own_copy):
    expected = encode(saved("qwen3_vl"))
    np.testing.assert_array_equal(encode(saved("qwen3_vl"), quantization="int4"), expected)
    folder = quantize(own_copy("qwen3_vl"), "int8", skipped=f"{USUALLY_SKIPPED}|.*visual.*")
    np.testing.assert_array_equal(encode(folder), expected)


def test_a_quantised_tower_has_the_values_of_its_codes(own_copy, tmp_path):
    twin = tmp_path / "twin"
    folder = quantize(own_copy("qwen3_vl_moe"), "fp8 by block", twin)
    stored = open_safetensors(folder / "model.safetensors")
    assert "model.visual.merger.linear_fc1.weight_scale_inv" in stored
    assert distance(encode(folder), encode(twin, dtype="bfloat16")) < 0.01
    experts = [
        next(op for op in build(each).ops if op.name == "experts") for each in (folder, twin)
    ]
    np.testing.assert_array_equal(*(op.experts[1][0].parts[1].read(0, 44) for op in experts))


def test_without_a_processors_config_the_published_models_is_assumed(own_copy):
    ((folder := own_copy("qwen3_vl")) / "preprocessor_config.json").unlink()
    processor = build(folder).vision.config.processor
    assert (processor["image_std"], processor["size"]["longest_edge"]) == ([0.5] * 3, 4096**2)


def without_tower(folder):
    edit_tensors(folder, lambda tensors: {n: t for n, t in tensors.items() if "visual" not in n})


def with_one_more_tensor(folder):
    more = {"model.visual.blocks.0.ls1": np.ones(3, np.float32)}
    edit_tensors(folder, lambda tensors: tensors | more)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (without_tower, "missing tensor model.visual.patch_embed"),
        (with_one_more_tensor, "unclaimed tensor 'model.visual.blocks.0.ls1'"),
        (lambda folder: edit_vision_config(folder, hidden_act="quick_gelu"), "quick_gelu"),
        (lambda folder: edit_vision_config(folder, num_heads=4), "multiple of 4"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{"), "not valid JSON"),
        (lambda folder: edit_json(folder / "preprocessor_config.json", image_std=0), "image_std"),
    ],
)
def test_a_tower_that_cannot_be_used_says_why(own_copy, damage, reason, caplog):
    damage(folder := own_copy("qwen3_vl"))
    model = build(folder)
    assert model.vision is None
    assert reason in model.why_no_vision
    assert reason in caplog.text


def test_such_a_model_still_serves_text(own_copy):
    without_tower(folder := own_copy("qwen3_vl"))
    with LLM(str(folder), max_model_len=256) as llm:
        with pytest.raises(InvalidRequestError, match=r"only text.*missing tensor"):
            llm.generate([prompt_of("qwen3_vl")], use_tqdm=False)
        (result,) = llm.generate(
            "Hello", SamplingParams(min_tokens=3, max_tokens=3), use_tqdm=False
        )
    assert len(result.outputs[0].token_ids) == 3


def test_mmproj_is_refused_for_safetensors(saved):
    with pytest.raises(SettingsError, match="mmproj is for a GGUF model"):
        build(saved("gemma3"), mmproj="mmproj.gguf")
