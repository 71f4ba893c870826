"""What describes a vision tower: its part of config.json, its processor's config, an mmproj."""

import contextlib
import json
import struct

import numpy as np

from ebbtide.config.model import ModelSettings
from ebbtide.models.build import build_model, fetch_model
from fuzz.target import NotAnInputError, Target, as_object, as_seeds
from fuzz.targets.checkpoints import GGUF_TENSORS, SIZES, gguf_bytes, gguf_metadata_of, write_input

_MOST_SIDE = 256  # pixels, of a tile that is cut into patches
_VIT = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2, "image_size": 4}
_SIGLIP = _VIT | {"num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4 = {"vocab_size_per_layer_input": 12, "global_head_dim": 16, "pad_token_id": 1}
_CONFIGS = (
    {"model_type": "idefics3", "vision_config": _SIGLIP, "scale_factor": 2, "image_token_id": 3},
    {"model_type": "gemma3", "vision_config": _SIGLIP, "mm_tokens_per_image": 1},
    {
        "model_type": "qwen3_vl",
        "num_hidden_layers": 2,
        "rope_scaling": {"mrope_section": [4, 2, 2]},
        "vision_config": _VIT | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]},
    },
    _GEMMA4
    | {"model_type": "gemma4"}
    | {"vision_config": _SIGLIP | {"num_key_value_heads": 1, "use_clipped_linears": True}},
    _GEMMA4 | {"model_type": "gemma4_unified", "vision_config": {"mm_embed_dim": 8}},
)
_PROCESSOR = {"image_processor": {"image_mean": [0.5, 0.4, 0.3], "image_std": 0.5}}
_KEYS = {"embedding_length": 32, "block_count": 1, "attention.head_count": 2, "patch_size": 2}
_KEYS |= {"image_size": 4, "projector.scale_factor": 2, "image_mean": [0.5] * 3}
# As `gguf_bytes` takes them, in float32.
_TENSORS = {
    **{f"v.blk.0.{name}.weight": (0, 128, 32, 32) for name in ("ffn_up", "attn_q", "attn_k")},
    "v.position_embd.weight": (0, 128, 4, 32),
    "v.deepstack.0.fc1.weight": (0, 128, 32, 32),
}


def _build(model):
    """With random weights. A tower that cannot be used is a refusal."""
    settings = ModelSettings(str(model), load_format="dummy")
    built = build_model(fetch_model(settings), settings)
    if (vision := built.vision) is None:
        raise NotAnInputError(built.why_no_vision)
    if (side := vision.config.tile_size or vision.config.pixels_per_token) <= _MOST_SIDE:
        batch = vision.batch_of(np.zeros((side, side, 3), np.uint8))
        assert batch.lengths[0] % vision.rows_per_token == 0


@contextlib.contextmanager
def vision_config(folder):
    """config.json. Its key `processor` goes to processor_config.json."""

    def parse(data):
        processor = as_object(data).get("processor", {})
        write_input(folder / "config.json", data)
        write_input(folder / "processor_config.json", json.dumps(processor).encode())
        _build(folder)

    seeds = as_seeds(*(SIZES | config | {"processor": _PROCESSOR} for config in _CONFIGS))
    yield Target(parse, seeds, ["models/towers/*.py", "weights/vision_files.py"])


@contextlib.contextmanager
def mmproj(folder):
    """The metadata of a `model` and of its `mmproj`, as JSON. Without one, the file is Ollama's."""

    def parse(data):
        files = as_object(data)
        (folder / "mmproj.gguf").unlink(missing_ok=True)
        try:
            tensors = GGUF_TENSORS | ({} if "mmproj" in files else _TENSORS)
            write_input(folder / "model.gguf", gguf_bytes(files.get("model", {}), tensors))
            if "mmproj" in files:
                write_input(folder / "mmproj.gguf", gguf_bytes(files["mmproj"], _TENSORS))
        except (struct.error, TypeError, AttributeError, OverflowError, UnicodeEncodeError):
            raise NotAnInputError("GGUF cannot hold this") from None
        _build(folder / "model.gguf")

    own = {f"clip.vision.{key}": value for key, value in _KEYS.items()}
    ollamas = {f"vision.{key}": value for key, value in _KEYS.items()}
    seeds = [
        {"model": gguf_metadata_of(name, {}, {}), "mmproj": own | {"clip.projector_type": kind}}
        for name, kind in (("llama", "idefics3"), ("gemma3", "gemma3"))
    ]
    qwens = {"block_count": 2, "rope.dimension_sections": [4, 2, 2, 0]}
    qwens |= {"vision.deepstack_visual_indexes": [0]}
    seeds.append({"model": gguf_metadata_of("qwen3vl", ollamas | qwens, {})})
    yield Target(parse, as_seeds(*seeds), ["models/towers/gguf.py", "weights/gguf/projector.py"])
