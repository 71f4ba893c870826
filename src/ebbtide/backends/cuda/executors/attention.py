"""The op of attention over the paged cache."""

from collections.abc import Mapping

import torch

from ebbtide.backends.cuda.kernels.attention import MAX_HEAD_SIZE, PIECE_FIELDS, Pieces, attend
from ebbtide.backends.cuda.kernels.paging import HeadNorms, RopeAngles, write_cache
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.ops.attention import Attention
from ebbtide.ops.trace import Op
from ebbtide.ops.weights import Rope
from ebbtide.types.errors import ModelLoadError


def rope_angles(forward: Forward, rope: Rope) -> RopeAngles:
    def make() -> RopeAngles:
        angles = forward.inputs.positions.unsqueeze(1) * forward.weights.frequencies[rope]
        return RopeAngles(angles.cos(), angles.sin(), float(rope.scale))

    return forward.once(rope, make)


def _pieces(forward: Forward) -> list[Pieces]:
    inputs, tiling = forward.inputs, forward.tiling
    kinds = (
        (inputs.long_pieces, tiling.long_rows, 0),
        (inputs.short_pieces, tiling.short_rows, tiling.max_cut),
    )
    return [
        Pieces(records.view(-1, PIECE_FIELDS), rows_per_tile, max_cut)
        for records, rows_per_tile, max_cut in kinds
        if records.numel()
    ]


def _attention(forward: Forward, op: Attention, qkv: torch.Tensor) -> torch.Tensor:
    cache, inputs = forward.caches[op.group][op.layer], forward.inputs
    angles = None if op.rope is None else rope_angles(forward, op.rope)
    norms = None
    if op.qk_norms is not None:
        query_gain, key_gain = (forward.weights.norms[norm][0] for norm in op.qk_norms)
        norms = HeadNorms(query_gain, key_gain, op.qk_norms[0].epsilon)
    queries = write_cache(qkv, cache, inputs.slots, inputs.positions, angles, norms)
    # Padding rows stay as they are found. No op mixes rows, so that harms no other.
    attended = torch.empty_like(queries)
    for pieces in forward.once(Pieces, lambda: _pieces(forward)):
        attend(queries, cache, pieces, attended, op.scale, op.softcap)
    return forward.output_rows(attended) if op.outputs_only else attended


def _widths(op: Attention) -> Mapping[object, int]:
    return {
        op.rope: 2 * 3 * len(op.rope.frequencies) if op.rope else 0,
        "last layer's qkv": op.qkv.width,
        "queries, and two layers' results": 3 * op.width,
    }


def _check(op: Attention) -> None:
    if feature := _missing_feature(op):
        raise ModelLoadError(
            f"the CUDA backend cannot run the model's {feature}. Use --device cpu."
        )
    if op.cache.head_size > MAX_HEAD_SIZE:
        raise ModelLoadError(
            f"the model's heads have {op.cache.head_size:,} elements; "
            f"the CUDA kernels take at most {MAX_HEAD_SIZE}."
        )


def _missing_feature(op: Attention) -> str | None:
    match op:
        case Attention(gate=str()):
            return "attention with an output gate"
        case Attention(kv_in_row="none"):
            return "layers that share a KV cache"
        case Attention(kv_in_row="keys"):
            return "attention whose keys are also its values"
        case Attention() if op.value_norm_epsilon is not None:
            return "attention with a norm on its values"
        case Attention() if op.sinks is not None:
            return "attention sinks"
        case Attention() if op.query_scale is not None:
            return "query scale by position"
    return None


EXECUTORS: dict[type[Op], Executor] = {Attention: Executor(_attention, _widths, _check)}
