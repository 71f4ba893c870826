"""What `--dtype auto` comes to: float16 where bf16 would round the weights, and otherwise bf16.

float16 has three more bits, without which GPT-2's best token changes at one position in 27. bf16
is quicker where the CPU multiplies it.
"""

import math
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from ebbtide.config.choices import Choice, derived
from ebbtide.config.model import ModelSettings
from ebbtide.types.dtype import Dtype
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.layout import find_weight_files
from ebbtide.weights.quantization.registry import KEYS
from ebbtide.weights.safetensors_file import open_safetensors
from ebbtide.weights.stored import StoredTensor

_WIDER_TYPES = ("F16", "F32")
_SAMPLED_WEIGHTS = 256  # of each matrix


def choose_dtype(files: ModelFiles, settings: ModelSettings) -> Choice:
    """From the weights if they are on this machine, asked for or not."""
    if _is_quantized(files, settings):
        return derived("bfloat16", "the weights are quantised, which rounds far more")
    if _has_more_bits(files, settings):
        return derived("float16", "bfloat16 would round the checkpoint's weights")
    return derived("bfloat16", "it holds the checkpoint's weights")


def expected_dtype(files: ModelFiles, settings: ModelSettings) -> Dtype:
    """From config.json or a GGUF header alone, and so the same before and after a download."""
    is_wider = not _is_quantized(files, settings) and _states_more_bits(files, settings)
    return settings.asked_dtype or ("float16" if is_wider else "bfloat16")


def rounding_notices(files: ModelFiles, settings: ModelSettings) -> list[str]:
    if settings.dtype != "bfloat16" or not files.weight_files:
        return []
    if choose_dtype(files, settings).value == "bfloat16":
        return []
    return [f"{files.name} has weights that bf16 rounds. --dtype float16 keeps more of their bits."]


def _is_quantized(files: ModelFiles, settings: ModelSettings) -> bool:
    if settings.rounding is not None:
        return True
    if files.gguf is not None:
        return usual_type(files.gguf.tensors.values()) not in ("BF16", *_WIDER_TYPES)
    return any(map(files.config.get, KEYS))


def _has_more_bits(files: ModelFiles, settings: ModelSettings) -> bool:
    if settings.load_format != "dummy":
        with suppress(ModelLoadError):  # whoever needs the weights will meet it again
            if files.gguf is None:
                first, *others = files.weight_files or find_weight_files(files.name, files.folder)
                tensors = list(open_safetensors(first).values())
                if usual_type(tensors) == "BF16":
                    return False
                tensors += [each for path in others for each in open_safetensors(path).values()]
                return _would_be_rounded(tensors)
            if files.gguf.paths:
                return _would_be_rounded(list(files.gguf.tensors.values()))
    return _states_more_bits(files, settings)


def _states_more_bits(files: ModelFiles, settings: ModelSettings) -> bool:
    if files.gguf is not None:
        return usual_type(files.gguf.tensors.values()) in _WIDER_TYPES
    text_config = files.config.get("text_config")
    for config in (files.config, text_config if isinstance(text_config, dict) else {}):
        if stated := config.get("dtype") or config.get("torch_dtype"):
            return stated in ("float16", "float32")
    # Configs without the key date from when weights were saved in float32.
    return settings.load_format != "dummy"


def usual_type(tensors: Iterable[StoredTensor]) -> str | None:
    weights = Counter[str]()
    for tensor in tensors:
        weights[tensor.type.name] += math.prod(tensor.shape)
    return weights.most_common(1)[0][0] if weights else None


def _would_be_rounded(tensors: list[StoredTensor]) -> bool:
    """Many files in F16 or F32 are a bf16 model that was widened, which lose nothing in bf16."""
    if (usual := usual_type(tensors)) not in _WIDER_TYPES:
        return False
    for tensor in tensors:
        # Converters compute some vectors anew, such as Mamba 2's decays, which are [heads, 1].
        is_vector = sum(length > 1 for length in tensor.shape) < 2
        if tensor.type.name != usual or is_vector:
            continue
        size, num_bytes = math.prod(tensor.shape), tensor.type.num_bytes
        first, count = size // 2, min(_SAMPLED_WEIGHTS, size - size // 2)
        sample = tensor.source.read(tensor.offset + num_bytes(first), num_bytes(count))
        bits = sample.view(tensor.type.block).astype(np.float32).view(np.uint32)
        if (bits & 0xFFFF).any():
            return True
    return False
