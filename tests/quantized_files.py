"""Rewrites a checkpoint in a quantised scheme, beside a twin with the weights that it stands for.

These writers are for whole models of any family, at no cost in time. What the schemes' own
libraries write is in `weights/quantization/`, made by `benchmarks/quantized_files.py`.
"""

import re
import zlib
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from tests.checkpoints import copy_checkpoint, edit_json, read_tensors, write_tensors

FP8 = ml_dtypes.float8_e4m3fn
# What tools leave alone: embeddings, the head, routers, gates of one output, and convolutions.
USUALLY_SKIPPED = r".*(embed|wte|wpe|lm_head|\.gate\.|router|expert_gate|\.conv|vision).*"

# Each writer takes a float32 matrix and its name, and returns its tensors and their values.


def fp8(weight, name, block=(1 << 20, 1 << 20), part="weight_scale_inv"):
    rows, columns = (
        np.arange(size) // step for size, step in zip(weight.shape, block, strict=True)
    )
    scales = np.zeros((rows[-1] + 1, columns[-1] + 1), np.float32)
    np.maximum.at(scales, np.ix_(rows, columns), np.abs(weight) / 448)
    # So that a scale in the wrong place is far off, as it is with trained weights.
    scales *= np.random.default_rng(0).uniform(1, 4, scales.shape).astype(np.float32)
    spread = scales[np.ix_(rows, columns)]
    codes = (weight / spread).astype(FP8)
    stored = scales.reshape(()) if block[0] > 1 << 19 else scales
    tensors = {"weight": codes, part: stored, "input_scale": np.ones((), np.float32)}
    return tensors, codes.astype(np.float32) * spread


def nvfp4(weight, name, modelopt=True):
    groups = weight.reshape(len(weight), -1, 16)
    whole = (
        np.abs(weight).max() / np.float32(6 * 448) * np.float32(1 + zlib.crc32(name.encode()) % 3)
    )
    scales = (np.abs(groups).max(-1) / 6 / whole).astype(FP8)
    spread = scales.astype(np.float32)[..., None] * whole
    floats = np.clip(groups / spread, -6, 6).astype(ml_dtypes.float4_e2m1fn)
    codes = floats.view(np.uint8).reshape(weight.shape)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    if modelopt:
        tensors = {"weight": packed, "weight_scale_2": np.array(whole)}
    else:
        tensors = {"weight_packed": packed, "weight_global_scale": np.array([1 / whole])}
    values = (floats.astype(np.float32) * spread).reshape(weight.shape)
    return tensors | {"weight_scale": scales}, values


def _integers(weight, bits, groups, symmetric):
    """Unsigned codes, scales, zero points and values, where `groups` has each input's."""
    top, members = 2**bits - 1, [weight[:, groups == at] for at in range(groups.max() + 1)]
    low = np.stack([each.min(1, initial=0) for each in members], 1)
    high = np.stack([each.max(1, initial=0) for each in members], 1)
    if symmetric:
        low, high = np.minimum(low, -high), np.maximum(high, -low)
    scales = ((high - low) / top).astype(np.float16)
    zeros = (
        np.full(low.shape, 2 ** (bits - 1)) if symmetric else np.rint(-low / scales).clip(0, top)
    )
    spread = scales.astype(np.float32)[:, groups]
    codes = np.rint(weight / spread + zeros[:, groups]).clip(0, top)
    return codes, scales, zeros, ((codes - zeros[:, groups]) * spread).astype(np.float32)


def _words(codes, bits, order=None):
    """Packs each row, from the low bits up."""
    count = 32 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]).astype(np.uint32)
    fields = padded.reshape(len(codes), -1, count)[..., order or slice(None)]
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return np.bitwise_or.reduce(fields << shifts, axis=-1).view(np.int32)


def _groups(name, width, size, order):
    """Matrices with equal inputs have one order, as in real files, unless `order` is "own"."""
    groups = np.arange(width, dtype=np.int32) // size
    seed = zlib.crc32(name.encode()) if order == "own" else width
    return np.random.default_rng(seed).permutation(groups) if order else groups


def awq(weight, name, size=64):
    groups, order = _groups(name, weight.shape[1], size, None), [0, 2, 4, 6, 1, 3, 5, 7]
    codes, scales, zeros, values = _integers(weight, 4, groups, False)
    packed = {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order)}
    return packed | {"scales": scales.T}, values


def gptq(weight, name, bits=4, size=64, symmetric=True, order=None, v1=True):
    groups = _groups(name, weight.shape[1], size, order)
    codes, scales, zeros, values = _integers(weight, bits, groups, symmetric)
    less = _words(np.full((1, 32 // bits), v1), bits)
    packed = {"qweight": _words(codes, bits).T, "qzeros": _words(zeros.T, bits) - less}
    return packed | {"scales": scales.T, "g_idx": groups}, values


def packed_integers(weight, name, bits=4, size=32, symmetric=True, order=None):
    groups = _groups(name, weight.shape[1], size, order)
    codes, scales, zeros, values = _integers(weight, bits, groups, symmetric)
    tensors = {"weight_packed": _words(codes, bits), "weight_scale": scales}
    tensors |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    tensors |= {"weight_g_idx": groups} if order else {}
    return tensors | {"weight_shape": np.array(weight.shape)}, values


def int8(weight, name):
    codes, scales, _, values = _integers(weight, 8, np.zeros(weight.shape[1], int), True)
    return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, values


def compressed(*groups):
    """The config, from (targets, the weights' settings)."""
    stated = {f"group_{at}": {"targets": t, "weights": w} for at, (t, w) in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "config_groups": stated, "ignore": ["lm_head"]}


def _gptq(bits=4, size=64, symmetric=True, order=None, v1=True):
    config = {"quant_method": "gptq", "bits": bits, "group_size": size, "sym": symmetric}
    config |= {"desc_act": bool(order), "checkpoint_format": "gptq" if v1 else "gptq_v2"}
    return config, {
        "": partial(gptq, bits=bits, size=size, symmetric=symmetric, order=order, v1=v1)
    }


_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_FP8_BY_CHANNEL = partial(fp8, block=(1, 1 << 20), part="weight_scale")
# The config, and the writer for the modules that a regular expression is the first to be found in.
SCHEMES = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": None}, {"": fp8}),
    "fp8 by block": (
        {"quant_method": "fp8", "weight_block_size": [48, 48]},
        {"": partial(fp8, block=(48, 48))},
    ),
    "int8": (compressed((["Linear"], {"num_bits": 8, "strategy": "channel"})), {"": int8}),
    "int4": (compressed((["Linear"], _INT4)), {"": packed_integers}),
    "int4 in order": (
        compressed((["Linear"], _INT4 | {"symmetric": False, "actorder": "group"})),
        {"": partial(packed_integers, symmetric=False, order="shared")},
    ),
    "nvfp4": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        {"": nvfp4},
    ),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 64}, {"": awq}),
    "gptq": _gptq(),
    "gptq in order": _gptq(size=32, symmetric=False, order="shared"),
    "gptq in many orders": _gptq(size=32, symmetric=False, order="own", v1=False),
    "gptq of 8 bits": _gptq(bits=8, size=48, symmetric=False, order="shared"),
    # Q, K and V differ, as do gate and up, and some experts from the others.
    "mixed": (
        compressed(
            (["Linear"], {"num_bits": 8, "type": "float", "strategy": "channel"}),
            ([r"re:.*(q_proj|experts\.1\.)"], _INT4),
            (["re:.*(gate|down)_proj$"], _NVFP4),
        ),
        {
            r"q_proj|experts\.1\.": packed_integers,
            "(gate|down)_proj$": partial(nvfp4, modelopt=False),
            "v_proj": None,
            "": _FP8_BY_CHANNEL,
        },
    ),
}


def quantized_tensors(tensors, scheme, skipped=USUALLY_SKIPPED):
    """Returns the tensors to store, and those that they stand for."""
    writers, stored, plain = SCHEMES[scheme][1], {}, dict(tensors)
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        writer = next(each for pattern, each in writers.items() if re.search(pattern, module))
        if tensor.ndim == 1 or name.endswith("bias") or re.fullmatch(skipped, name) or not writer:
            stored[name] = tensor
            continue
        is_transposed = re.search(r"\.c_(attn|proj|fc)", name)  # GPT-2's
        matrices = (tensor.T if is_transposed else tensor).astype(np.float32)
        if tensor.ndim == 2:
            parts, values = writer(matrices, name)
        else:
            made = [writer(each, f"{name}{at}") for at, each in enumerate(matrices)]
            parts = {part: np.stack([each[0][part] for each in made]) for part in made[0][0]}
            values = np.stack([each[1] for each in made])
        plain[name] = np.ascontiguousarray(values.T if is_transposed else values)
        for part, each in parts.items():
            stored[_tensor_name(name, part)] = each.copy(order="C")
    return stored, plain


def _tensor_name(weight, part):
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + part
    return weight + (part.removeprefix("weight") if part.startswith("weight") else f"_{part}")


def quantize(folder, scheme, twin=None, skipped=USUALLY_SKIPPED) -> Path:
    """In place. `twin` is a folder for the dequantised model, in float32."""
    stored, plain = quantized_tensors(read_tensors(folder), scheme, skipped)
    if twin is not None:
        write_tensors(copy_checkpoint(folder, twin), plain)
    write_tensors(folder, stored)
    edit_json(Path(folder) / "config.json", quantization_config=SCHEMES[scheme][0])
    return Path(folder)
