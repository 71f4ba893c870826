"""The op of latent attention."""

from collections.abc import Mapping
from functools import cache, partial

import torch

from ebbtide.backends.cuda.executors.attention import rope_angles
from ebbtide.backends.cuda.kernels.latent import (
    MAX_LATENT_SIZE,
    MAX_ROPE_SIZE,
    attend_to_latents,
    partial_bytes,
    write_latents,
)
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.backends.cuda.step.inputs import ExtraInput
from ebbtide.backends.cuda.step.latent_tiles import LatentTiling, max_cut_pieces
from ebbtide.ops.attention import LatentAttention
from ebbtide.ops.trace import Op
from ebbtide.types.errors import ModelLoadError


@cache
def _tiling(num_heads: int, outputs_only: bool) -> tuple[LatentTiling, ExtraInput]:
    """Layers share them, so that a step describes its pieces once."""
    tiling = LatentTiling(num_heads, outputs_only)
    return tiling, ExtraInput(tiling.num_words, tiling.describe)


def _latent_attention(
    forward: Forward, op: LatentAttention, queries: torch.Tensor, latents: torch.Tensor
) -> torch.Tensor:
    layer, inputs, weights = forward.caches[op.group][op.layer], forward.inputs, forward.weights
    angles = rope_angles(forward, op.rope)
    norm = weights.norms[op.norm][0], op.norm.epsilon
    write_latents(latents, layer, inputs.slots, inputs.positions, *norm, angles, op.interleaved)
    angles = rope_angles(forward, op.rope, outputs_only=op.outputs_only)

    tiling, extra = _tiling(op.num_heads, op.outputs_only)
    pieces = forward.once(tiling, partial(tiling.pieces, forward.extras[extra], forward.layout))
    queries = queries.view(queries.shape[0], op.num_heads, -1)
    without_rope = queries[:, :, : op.key_up.num_inputs]
    absorbed = _multiply_heads(without_rope, weights.matrices[op.key_up].rows)
    attend_to_latents(absorbed, queries, layer, pieces, op.scale, angles, op.interleaved)
    return _multiply_heads(absorbed, weights.matrices[op.value_up].rows).flatten(1)


def _multiply_heads(x: torch.Tensor, stacked: torch.Tensor) -> torch.Tensor:
    """Each head of [rows, heads, inputs] by its own matrix. cuBLAS takes these strides."""
    matrices = stacked.view(x.shape[1], -1, x.shape[2])
    out = x.new_empty((x.shape[0], *matrices.shape[:2]))
    torch.bmm(x.transpose(0, 1), matrices.transpose(1, 2), out=out.transpose(0, 1))
    return out


def _widths(op: LatentAttention) -> Mapping[object, int]:
    return {
        (op.rope, op.outputs_only): 2 * 3 * len(op.rope.frequencies),
        "latents": op.latents.width,
        "absorbed queries": op.key_up.num_outputs,
        "two layers' latent results": 2 * op.width,
    }


def _check(op: LatentAttention) -> None:
    if op.cache.head_size > MAX_LATENT_SIZE or op.cache.rope_size > MAX_ROPE_SIZE:
        raise ModelLoadError(
            f"the model's latents have {op.cache.head_size:,} elements, and {op.cache.rope_size:,} "
            f"with RoPE; the CUDA kernels take at most {MAX_LATENT_SIZE} and {MAX_ROPE_SIZE}. "
            "Use --device cpu."
        )


EXECUTORS: dict[type[Op], Executor] = {
    LatentAttention: Executor(
        _latent_attention,
        _widths,
        _check,
        extras=lambda op: [_tiling(op.num_heads, op.outputs_only)[1]],
        fixed_bytes=lambda op: max_cut_pieces() * partial_bytes(op.cache),
    )
}
