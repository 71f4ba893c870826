"""RoPE frequencies from a config: plain, linear, dynamic, llama3, YaRN, LongRoPE, proportional.

The arithmetic is float32, as in transformers: models were tuned and scored with those roundings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ebbtide.ops.weights import Rope
from ebbtide.types.arrays import Float32Array
from ebbtide.types.checks import shown
from ebbtide.weights.json_files import Fields

MAX_CONTEXT = 2**27
_MAX_FACTOR = 1e6
_MIN_FACTOR = 1e-6
_THETAS = (1.001, 1e30)
# Some checkpoints carry these under any type. Where a type has no use for them they mean nothing.
_HARMLESS_KEYS = ("finetuned", "original_max_position_embeddings")
# A vision tower reads these. In text, a token's three positions are equal.
_HARMLESS_KEYS_OF_MROPE = ("mrope_section", "mrope_interleaved")


@dataclass(frozen=True)
class Positions:
    rope: Rope | None  # None where positions are learned
    context: int  # tokens, as vLLM derives it
    longest_context: int  # what the scaling was set up for, which a user may ask for instead
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Unscaled:
    theta: float
    frequencies: Float32Array
    context: int  # the config's own
    trained_context: int  # before any extension
    max_model_len: int | None


def read_positions(
    config: Fields,
    head_size: int,
    context: int,
    usual_theta: float = 10_000.0,
    partial_rotary: bool = False,
    max_model_len: int | None = None,
) -> Positions:
    scaling = _scaling_fields(config)
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind == "su" or (kind == "yarn" and "long_factor" in scaling.values):
        kind = "longrope"  # as the first Phi-3 configs named it
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise scaling.error(
            f"RoPE type {shown(kind)} is not supported. These are: {', '.join(_SCALINGS)}."
        )
    theta = _holder("rope_theta", config, scaling).number("rope_theta", *_THETAS, usual_theta)
    rotary_size = _read_rotary_size(config, scaling, head_size, partial_rotary)
    frequencies = _frequencies(theta, rotary_size)
    if kind == "proportional":  # the pairs span the whole head, and the slowest do not rotate
        frequencies = _frequencies(theta, head_size)
        frequencies[rotary_size // 2 :] = 0
    key = "original_max_position_embeddings"
    trained_context = (config if config.has(key) else scaling).integer(key, 1, MAX_CONTEXT, context)
    unscaled = _Unscaled(theta, frequencies, context, trained_context, max_model_len)
    positions = _SCALINGS[kind](scaling, unscaled)

    for key in scaling.unasked():
        if key not in _HARMLESS_KEYS + _HARMLESS_KEYS_OF_MROPE and scaling.has(key):
            raise scaling.error(f"{shown(key)} is not a known setting of RoPE type {kind}.")
    return positions


def plain_rope(config: Fields, theta_key: str, head_size: int) -> Rope:
    return Rope(_frequencies(config.number(theta_key, *_THETAS, 10_000.0), head_size))


def axial_rope(theta: float, head_size: int, axes: tuple[int, int]) -> Rope:
    """For patches on a grid: half of a head's pairs turn by each of the two axes."""
    half = _frequencies(theta, head_size // 2)
    return Rope(np.tile(half, 2), axes=tuple(axis for axis in axes for _ in half))


def with_mrope(rope: Rope, section: Sequence[int]) -> Rope:
    """Interleaved: frequencies go by time, row and column in turn. Once an axis has had its number
    in `section`, time takes its turns."""
    turns = (divmod(index, 3) for index in range(len(rope.frequencies)))
    return replace(rope, axes=tuple(axis if turn < section[axis] else 0 for turn, axis in turns))


def _frequencies(theta: float, rotary_size: int) -> Float32Array:
    exponents = np.arange(0, rotary_size, 2, dtype=np.float32) / np.float32(rotary_size)
    # A float32 power differs in its last bit from one CPU to another; a rounded float64 does not.
    powers = float(np.float32(theta)) ** exponents.astype(np.float64)
    frequencies: Float32Array = np.reciprocal(powers.astype(np.float32))
    return frequencies


def _scaling_fields(config: Fields) -> Fields:
    """`rope_scaling` is the older spelling, and wins where both are set."""
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(config.get(key, {}), dict):
            raise config.wrong(key, "an object")
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    return Fields(config.get(key, {}), f"{key} in {config.origin}")


def _holder(key: str, config: Fields, scaling: Fields) -> Fields:
    """Where a setting stands that the older spelling has at the top and the newer one inside."""
    newer = Fields(config.get("rope_parameters", {}), f"rope_parameters in {config.origin}")
    holders = [fields for fields in (scaling, config, newer) if fields.has(key)]
    return holders[0] if holders else config


def _read_rotary_size(config: Fields, scaling: Fields, head_size: int, may_be_part: bool) -> int:
    key = "partial_rotary_factor"
    holder = _holder(key, config, scaling)
    share = holder.number(key, 0, 1, default=1)
    if share != 1 and not may_be_part:
        raise holder.wrong(key, "1 in this architecture")
    size = int(head_size * share)
    # As in transformers, an odd part of a head takes in one more element.
    if not size or (size % 2 and size == head_size):
        name = "head_dim" if share == 1 else f"head_dim times {key}"
        raise config.error(f"{name} comes to {size}; it must be even and above 0, for RoPE.")
    return size


def _plain(scaling: Fields, base: _Unscaled) -> Positions:
    if scaling.get("factor", 1) != 1:
        raise scaling.error("it has a factor, but no rope_type that says how to apply it.")
    return Positions(Rope(base.frequencies), base.context, base.context)


def _linear(scaling: Fields, base: _Unscaled) -> Positions:
    factor = scaling.number("factor", _MIN_FACTOR, _MAX_FACTOR)
    context = _scaled_context(base.context, factor)
    return Positions(Rope(base.frequencies / np.float32(factor)), context, context)


def _dynamic(scaling: Fields, base: _Unscaled) -> Positions:
    """Dynamic NTK, with the one theta that suits the longest text, for LongRoPE's reason."""
    factor = scaling.number("factor", 1, _MAX_FACTOR)
    longest = _scaled_context(base.context, factor)
    length = base.max_model_len or base.context
    if length <= base.context:
        return Positions(Rope(base.frequencies), base.context, longest)
    size = 2 * len(base.frequencies)
    growth = (factor * length / base.context - (factor - 1)) ** (size / max(size - 2, 1))
    notice = (
        f"max_model_len is above {base.context:,}, so dynamic RoPE scales every text as one of "
        f"{length:,} tokens. Short texts get better answers without that."
    )
    rope = Rope(_frequencies(min(base.theta * growth, _THETAS[1]), size))
    return Positions(rope, base.context, longest, (notice,))


def _proportional(scaling: Fields, base: _Unscaled) -> Positions:
    factor = scaling.number("factor", _MIN_FACTOR, _MAX_FACTOR, default=1)
    return Positions(Rope(base.frequencies / np.float32(factor)), base.context, base.context)


def _llama3(scaling: Fields, base: _Unscaled) -> Positions:
    factor = scaling.number("factor", _MIN_FACTOR, _MAX_FACTOR)
    low = scaling.number("low_freq_factor", _MIN_FACTOR, _MAX_FACTOR)
    high = scaling.number("high_freq_factor", low, _MAX_FACTOR)
    turns = base.frequencies * np.float32(base.trained_context / (2 * math.pi))
    kept = _ramp(turns, low, high)
    return Positions(Rope(_blend(base.frequencies, factor, kept)), base.context, base.context)


def _yarn(scaling: Fields, base: _Unscaled) -> Positions:
    factor = scaling.number("factor", _MIN_FACTOR, _MAX_FACTOR, base.context / base.trained_context)
    num_pairs = len(base.frequencies)

    def pair_that_turns(key: str, default: float) -> float:
        """The fractional index of the pair that turns so many times in the trained context."""
        turns = scaling.number(key, 0, _MAX_FACTOR, default) or default
        return num_pairs * math.log(base.trained_context / (turns * 2 * math.pi), base.theta)

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if scaling.boolean("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    pairs = np.arange(num_pairs, dtype=np.float32)
    kept = 1 - _ramp(pairs, max(first, 0), min(last, 2 * num_pairs - 1))
    rope = Rope(_blend(base.frequencies, factor, kept), _yarn_scale(scaling, factor))
    longest = max(base.context, _scaled_context(base.trained_context, factor))
    notices: tuple[str, ...] = ()
    if scaling.get("attn_factor", 1) != 1:  # DeepSeek-R1-0528-Qwen3 has it
        meant = rope.scale * scaling.number("attn_factor", _MIN_FACTOR, _MAX_FACTOR)
        notices = (
            "YaRN's attn_factor is passed over, as in transformers and vLLM. To apply it, set "
            f"attention_factor to {meant:.6g} in its place.",
        )
    return Positions(rope, base.context, longest, notices)


def _yarn_scale(scaling: Fields, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above = scaling.number("mscale", 0, _MAX_FACTOR, 0)
    below = scaling.number("mscale_all_dim", 0, _MAX_FACTOR, 0)
    suggested = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    scale = scaling.number("attention_factor", _MIN_FACTOR, _MAX_FACTOR, suggested)
    # Fine-tunes of Ministral 3 have it, to make vLLM agree with transformers.
    if not scaling.boolean("apply_yarn_scaling", True) and scale != 1:
        raise scaling.error(
            "apply_yarn_scaling is false, which vLLM follows and transformers does not. With "
            f"--hf-overrides, set attention_factor to 1 or {scale:.6g} in its place."
        )
    return scale


def _longrope(scaling: Fields, base: _Unscaled) -> Positions:
    """One set of factors serves every position, as in vLLM.

    transformers changes to the long factors when the longest text of a batch outgrows the trained
    context. A token's keys would then depend on what comes after it, and beside it.
    """
    short, long = (_read_factors(scaling, key, base) for key in ("short_factor", "long_factor"))
    factor = scaling.number("factor", _MIN_FACTOR, _MAX_FACTOR, base.context / base.trained_context)
    suggested = math.sqrt(1 + math.log(max(factor, 1), max(base.trained_context, 2)))
    scale = scaling.number("attention_factor", _MIN_FACTOR, _MAX_FACTOR, suggested)
    usual_context = min(base.context, base.trained_context)
    if (base.max_model_len or 0) <= base.trained_context:
        return Positions(Rope(base.frequencies / short, scale), usual_context, base.context)
    notice = (
        f"max_model_len is above {base.trained_context:,}, so LongRoPE's long factors apply to "
        "every text. Short texts get better answers without them."
    )
    return Positions(Rope(base.frequencies / long, scale), usual_context, base.context, (notice,))


def _read_factors(scaling: Fields, key: str, base: _Unscaled) -> Float32Array:
    factors, count = scaling.get(key), len(base.frequencies)
    if not isinstance(factors, list | tuple) or len(factors) != count:
        raise scaling.wrong(key, f"a list of {count} numbers")
    entries = Fields({f"{key}[{at}]": each for at, each in enumerate(factors)}, scaling.origin)
    checked = [entries.number(name, _MIN_FACTOR, _MAX_FACTOR) for name in entries.values]
    return np.array(checked, np.float32)


def _ramp(values: Float32Array, start: float, end: float) -> Float32Array:
    """0 up to `start` and 1 from `end` on."""
    width = end - start or 0.001
    ramp: Float32Array = (values - np.float32(start)) / np.float32(width)
    return ramp.clip(0, 1)


def _blend(frequencies: Float32Array, factor: float, kept: Float32Array) -> Float32Array:
    """Slows each frequency by `factor`, except for the share of it that is `kept`."""
    blended: Float32Array = (1 - kept) * (frequencies / np.float32(factor)) + kept * frequencies
    return blended


def _scaled_context(context: int, factor: float) -> int:
    return min(max(int(context * factor), 1), MAX_CONTEXT)


_SCALINGS: dict[str, Callable[[Fields, _Unscaled], Positions]] = {
    "default": _plain,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
