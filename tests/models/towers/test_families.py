"""Every family that takes images against transformers in fp32, through `LLM`."""

import copy
import functools
import re

import pytest
import torch

from tests.models.comparing import TOLERANCE
from tests.models.towers.running import errors_of, reference, run
from tests.vision_checkpoints import VISION_FAMILIES


@pytest.fixture(scope="module")
def results(saved):
    return functools.cache(lambda family: run(saved(family), family))


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_a_prompt_with_two_images_gets_transformers_logprobs(results, family):
    errors = errors_of(results(family), family)
    assert errors.mean() < TOLERANCE
    assert errors[-8:].mean() < 2 * TOLERANCE  # those that were decoded
    assert errors.max() < 6 * TOLERANCE


def changed(pattern, change):
    """Changes the parameters and buffers whose names match."""

    def apply(model, _):
        every = dict(model.named_parameters()) | dict(model.named_buffers())
        found = [tensor for name, tensor in every.items() if re.search(pattern, name)]
        assert found
        for tensor in found:
            tensor.data.copy_(change(tensor.data.clone()))

    return apply


def with_attribute(module, name, value):
    def apply(model, _):
        owner = model.get_submodule(module)
        assert hasattr(owner, name)
        setattr(owner, name, value)

    return apply


def with_keyword(name, make):
    """`make` takes the number of tokens."""
    return lambda _, length: {name: make(length)}


def all_text(length):
    return torch.zeros(1, length, dtype=torch.long)


def plain_positions(length):
    return torch.arange(length).expand(3, 1, length)


def without_value_norms(model, _):
    for layer in model.model.vision_tower.encoder.layers:
        layer.self_attn.v_norm = torch.nn.Identity()


def with_own_per_layer_rows(model, _):
    model.config.text_config.pad_token_id = model.config.image_token_id


def transposed_grid(table):
    side = int(len(table) ** 0.5)
    return table.view(side, side, -1).transpose(0, 1).flatten(0, 1)


def columns_first(matrix):
    return matrix.view(len(matrix), 2, 2, -1).transpose(1, 2).flatten(1)


_MROPE = "model.language_model.rotary_emb", "mrope_section"
_PLAIN_POSITIONS = with_keyword("position_ids", plain_positions)
# Changes to transformers' model, to what an engine that missed a mechanism would compute.
MISSED = {
    "idefics3": {
        "the order of the positions": changed("position_embedding", transposed_grid),
        "the order of the pixel shuffle": changed("modality_projection", columns_first),
        "the last norm's bias": changed("post_layernorm.bias", torch.zeros_like),
    },
    "qwen3_vl": {
        "M-RoPE": _PLAIN_POSITIONS,
        "M-RoPE's sections": with_attribute(*_MROPE, [10, 1, 1]),
        "the first deepstack layer": changed(r"merger_list\.0\.linear_fc2", torch.zeros_like),
        "the second deepstack layer": changed(r"merger_list\.1\.linear_fc2", torch.zeros_like),
        "the tower's RoPE": changed("visual.*inv_freq", torch.zeros_like),
        "the positions' corners": with_attribute("model.visual", "interpolation_align_corners", 0),
        "the second frame": changed("patch_embed.proj.weight", lambda each: each[:, :, [0, 0]]),
    },
    "qwen3_vl_moe": {"deepstack": changed(r"merger_list\.0\.linear_fc2", torch.zeros_like)},
    "qwen3_5": {"M-RoPE": _PLAIN_POSITIONS, "its sections": with_attribute(*_MROPE, [8, 0, 0])},
    "qwen3_5_moe": {"M-RoPE": _PLAIN_POSITIONS},
    "gemma3": {
        "attention both ways": with_keyword("token_type_ids", all_text),
        "the norm's offset": changed("mm_soft_emb_norm", lambda each: each - 1),
    },
    "gemma4_e": {
        "clamped inputs": changed("input_(min|max)", lambda each: 100 * each),
        "clamped results": changed("output_(min|max)", lambda each: 100 * each),
        "the tower's RoPE": changed("vision_tower.*inv_freq", torch.zeros_like),
        "which table is for columns": changed("embedding_table", lambda each: each.flip(0)),
        "the pad token's per-layer rows": with_own_per_layer_rows,
    },
    "gemma4_moe": {
        "attention both ways": with_keyword("mm_token_type_ids", all_text),
        "the norm of the values": without_value_norms,
        "the mean": changed("std_bias", torch.zeros_like),
        "the deviation": changed("std_scale", torch.ones_like),
    },
    "gemma4_unified": {
        "causal full layers": with_keyword("attention_mask", lambda _: None),
        "which table is for columns": changed("pos_embedding", lambda each: each.flip(1)),
        "the first norm's bias": changed("patch_ln1.bias", torch.zeros_like),
    },
}


@pytest.mark.parametrize(
    ("family", "mechanism"), [(family, name) for family, own in MISSED.items() for name in own]
)
def test_the_comparison_fails_without_each_mechanism(results, family, mechanism):
    result, model = results(family), copy.deepcopy(reference(family))
    keywords = MISSED[family][mechanism](model, len(result[0])) or {}
    assert errors_of(result, family, model, **keywords).mean() > 1.5 * TOLERANCE
