"""Tiny random checkpoints of every family that takes images, built and saved by transformers.

Each has its image processor's settings, and the tokenizer of `checkpoints.py` with the family's
image tokens after its own. Its ChatML template takes content as a list of parts.
"""

import copy
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.checkpoints import TOKENIZER_SIZE, edit_json, read_tensors, write_json, write_tensors
from tests.families import EAGER, FAMILIES, family_config, randomized, save_model

VOCAB_SIZE = 320
IMAGE_TOKEN = TOKENIZER_SIZE  # the first of a family's tokens
_TOKENS = {
    "idefics3": (
        *("<image>", "<fake_token_around_image>", "<global-img>"),
        *(f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)),
    ),
    "qwen3_vl": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"),
    "gemma3": ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
    "gemma4": ("<|image|>", "<|image>", "<image|>"),
}
# What a prompt has for an image.
PLACEHOLDERS = {
    "idefics3": "<image>",
    "qwen3_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
}
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{{ part['text'] if part['type'] == 'text' else 'PLACEHOLDER' }}{% endfor %}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
PROCESSORS = {
    # Tiles of 9 tokens, and at most five for an image.
    "idefics3": _PIXELS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
    # From 4 to 48 tokens.
    "qwen3_vl": _PIXELS
    | {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 256, "longest_edge": 3072}},
    "gemma3": _PIXELS | {"size": {"height": 32, "width": 32}, "image_seq_length": 16},
    "gemma4": {"patch_size": 2, "pooling_kernel_size": 3, "max_soft_tokens": 70}
    | {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False},
}
_PROCESSOR_CLASSES = {
    "idefics3": "Idefics3ImageProcessor",
    "qwen3_vl": "Qwen2VLImageProcessor",
    "gemma3": "Gemma3ImageProcessor",
    "gemma4": "Gemma4ImageProcessor",
}

_WIDTHS = {"hidden_size": 40, "intermediate_size": 54}
_SIGLIP = _WIDTHS | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_QWEN = _WIDTHS | {"depth": 3, "num_heads": 2, "patch_size": 4, "num_position_embeddings": 25}
_GEMMA4 = _WIDTHS | {"num_hidden_layers": 2, "patch_size": 2, "position_embedding_size": 216}
_GEMMA4 |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 20}
_MROPE = {"rope_type": "default", "rope_theta": 30.0, "mrope_interleaved": True}
_QWEN3_VL_TEXT = {"num_hidden_layers": 3, "rope_parameters": _MROPE | {"mrope_section": [10, 4, 2]}}
_QWEN3_5_TEXT = {
    "rope_parameters": _MROPE | {"mrope_section": [4, 3, 1], "partial_rotary_factor": 0.5}
}
_SEES_AHEAD = {
    "use_bidirectional_attention": "vision",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_WITHOUT_E = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
# Every token takes every expert, so that no near tie of the router falls the other way.
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3}
# The kind of processor, the model type, the family of its text model with what differs in that,
# and its `vision_config`.
VISION_FAMILIES = {
    "idefics3": ("idefics3", "idefics3", "llama", {}, _SIGLIP | {"image_size": 24}),
    "smolvlm": ("idefics3", "smolvlm", "llama", {}, _SIGLIP | {"image_size": 24}),
    "qwen3_vl": (
        *("qwen3_vl", "qwen3_vl", "qwen3"),
        _QWEN3_VL_TEXT | {"model_type": "qwen3_vl_text"},
        _QWEN | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_vl_moe": (
        *("qwen3_vl", "qwen3_vl_moe", "qwen3_moe"),
        _QWEN3_VL_TEXT | _EXPERTS | {"model_type": "qwen3_vl_moe_text"},
        _QWEN | {"deepstack_visual_indexes": [1]},
    ),
    "qwen3_5": ("qwen3_vl", "qwen3_5", "qwen3_5", _QWEN3_5_TEXT, _QWEN),
    "qwen3_5_moe": ("qwen3_vl", "qwen3_5_moe", "qwen3_5_moe", _QWEN3_5_TEXT | _EXPERTS, _QWEN),
    "gemma3": ("gemma3", "gemma3", "gemma3", {}, _SIGLIP | {"image_size": 32}),
    "gemma4_e": ("gemma4", "gemma4", "gemma4_e", {}, _GEMMA4 | {"use_clipped_linears": True}),
    "gemma4_moe": (
        *("gemma4", "gemma4", "gemma4_moe"),
        _SEES_AHEAD | {"model_type": "gemma4_text", "num_experts": 3},
        _GEMMA4 | {"standardize": True},
    ),
    "gemma4_unified": (
        *("gemma4", "gemma4_unified", "gemma4_e"),
        _SEES_AHEAD | {"model_type": "gemma4_unified_text"} | _WITHOUT_E,
        {"patch_size": 2, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 72},
    ),
}
OF_TOWER = ("vision", "visual", "connector", "multi_modal_projector")


def kind_of(family):
    return VISION_FAMILIES[family][0]


def vision_config(family, num_heads=7, text=None, vision=None, **changes):
    """`text` and `vision` go into those configs. `num_heads` is as in `family_config`."""
    kind, model_type, text_family, own_text, own_vision = VISION_FAMILIES[family]
    text = {"vocab_size": VOCAB_SIZE} | own_text | (text or {})
    if text_family == "gemma4_e":
        text["vocab_size_per_layer_input"] = VOCAB_SIZE
    text.setdefault("model_type", FAMILIES[text_family][0])
    text_config = family_config(text_family, num_heads, **text)
    vision = copy.deepcopy(own_vision | (vision or {}))
    values = {"image_token_id": IMAGE_TOKEN, "tie_word_embeddings": kind.startswith("gemma")}
    if kind == "qwen3_vl":
        vision["out_hidden_size"] = text_config.hidden_size
        others = ("vision_start_token_id", "vision_end_token_id", "video_token_id")
        values |= {key: IMAGE_TOKEN + 1 + at for at, key in enumerate(others)}
    elif kind == "gemma3":
        values = {"image_token_index": IMAGE_TOKEN, "mm_tokens_per_image": 16}
    text_config.tie_word_embeddings = kind.startswith("gemma")
    return AutoConfig.for_model(
        model_type, text_config=text_config.to_dict(), vision_config=vision, **values | changes
    )


def vision_model(family, num_heads=7, seed=0, **changes):
    """In fp32, with values that bf16 holds exactly. `changes` are `vision_config`'s."""
    config = vision_config(family, num_heads, **changes)
    model = randomized(AutoModelForImageTextToText.from_config(config, **EAGER), seed)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if any(part in name for part in OF_TOWER):
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(_tower_values(name, noise).bfloat16())
    return model


def _tower_values(name, noise):
    """Large enough that every part of a tower moves the logits."""
    if name.endswith(("_min", "_max")):
        return (0.7 + noise.sigmoid()) * (1 if name.endswith("_max") else -1)
    if name.endswith("std_bias"):
        return 8 * noise
    if name.endswith("bias"):
        return noise / 5
    if noise.ndim == 1:
        neutral = 0 if "mm_soft_emb_norm" in name else 1
        return (neutral + (noise / 3).clamp(-0.6, 0.6)) / (3 if "k_norm" in name else 1)
    if "pos" in name:
        return noise * 0.7
    return noise * (1.5 if "q_proj" in name or "qkv" in name else 1) / noise[0].numel() ** 0.5


def save_vision_model(model, family, folder, **options) -> Path:
    folder, kind = save_model(model, folder, **options), kind_of(family)
    if family == "qwen3_vl_moe":  # as it is published; transformers reads both layouts
        tensors = read_tensors(folder)
        stacks = {name: each for name, each in tensors.items() if ".experts." in name}
        write_tensors(folder, tensors | {name: each.mT.copy() for name, each in stacks.items()})
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(_TOKENS[kind]))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("PLACEHOLDER", PLACEHOLDERS[kind])
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    processor = PROCESSORS[kind] | {"image_processor_type": _PROCESSOR_CLASSES[kind]}
    if kind == "gemma4":  # the newer layout
        write_json(folder / "processor_config.json", {"image_processor": processor})
    else:
        write_json(folder / "preprocessor_config.json", processor)
    return folder


def save_vision_family(folder, family, num_heads=7, seed=0, **changes) -> Path:
    return save_vision_model(vision_model(family, num_heads, seed, **changes), family, folder)


def random_image(width, height, seed=0):
    """Blotches of a few pixels, which stay distinct when it is resized."""
    coarse = np.random.default_rng(seed).integers(256, size=(height // 5 + 1, width // 5 + 1, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize(
        (width, height), Image.Resampling.NEAREST
    )


def their_image_inputs(family, images):
    """What transformers' own image processor makes of them, as keywords for the model."""
    kind = kind_of(family)
    processor = getattr(transformers, f"{_PROCESSOR_CLASSES[kind]}Pil")(**PROCESSORS[kind])
    if family == "gemma4_unified":  # its own needs torchvision, and joins each 3 by 3 patches
        processor.patch_size, processor.pooling_kernel_size = 6, 1
    inputs = processor(images=[images] if kind == "idefics3" else images, return_tensors="pt")
    names = ("pixel_values", "image_grid_thw", "image_position_ids")
    return {name: inputs[name] for name in names if name in inputs}


def their_image_logprobs(model, family, token_ids, images, **keywords):
    """[len(token_ids) - 1, vocabulary] scores for all but the first token."""
    ids = torch.tensor([token_ids])
    inputs = their_image_inputs(family, images)
    if kind_of(family) != "idefics3":
        key = "token_type_ids" if family == "gemma3" else "mm_token_type_ids"
        inputs[key] = (ids == IMAGE_TOKEN).long()
    with torch.no_grad():
        if family == "gemma4_unified":  # its forward pass alone would differ from Google's code
            embedded = torch.zeros(1, len(token_ids), 1)
            masks = model.create_masks_for_generate(
                model.config, embedded, None, None, None, inputs["mm_token_type_ids"]
            )
            inputs["attention_mask"] = masks
        logits = model(ids, use_cache=False, **inputs | keywords).logits[0, :-1]
    return logits.log_softmax(-1).numpy()
