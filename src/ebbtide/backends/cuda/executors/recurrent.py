"""The ops that keep a recurrent state."""

from collections.abc import Mapping
from functools import partial

import torch

from ebbtide.backends.cuda.kernels.recurrent.convolution import convolve, keep_inputs
from ebbtide.backends.cuda.kernels.recurrent.layout import MAX_KEY_SIZE, Chunks, Layer, Sizes
from ebbtide.backends.cuda.kernels.recurrent.norm import GatedNorm, gated_norm
from ebbtide.backends.cuda.kernels.recurrent.scan import TILE_ROWS, scan
from ebbtide.backends.cuda.kernels.recurrent.stepwise import recur
from ebbtide.backends.cuda.step.forward import Executor, Forward
from ebbtide.backends.cuda.step.states import STATE_CHUNKS, States, has_scan
from ebbtide.backends.interface import TpGroup
from ebbtide.ops.recurrent import GatedDeltaNet, Mamba2, Recurrent, ShortConv
from ebbtide.ops.trace import Op
from ebbtide.types.errors import ModelLoadError


def states_and_chunks(forward: Forward) -> tuple[States, Chunks]:
    states = forward.states
    assert states is not None
    make = partial(states.chunks, forward.extras[STATE_CHUNKS], forward.layout)
    return states, forward.once(Chunks, make)


def _recurrent(forward: Forward, op: Recurrent, projected: torch.Tensor) -> torch.Tensor:
    states, chunks = states_and_chunks(forward)
    layer = _layer(forward, op, states)
    result = mixed = convolve(projected, layer, chunks)
    if isinstance(op, GatedDeltaNet | Mamba2):
        answers = mixed.new_empty((mixed.shape[0], op.width), dtype=torch.float32)
        if has_scan(forward.layout):
            scan(projected, mixed, layer, chunks, answers)
        recur(projected, mixed, layer, chunks, answers)
        result = gated_norm(answers, projected, mixed, layer.sizes, _norm(forward, op))
    keep_inputs(projected, mixed, layer, chunks)
    return result


def _layer(forward: Forward, op: Recurrent, states: States) -> Layer:
    parameters = forward.weights.parameters
    decay_rates = step_bias = None
    if isinstance(op, GatedDeltaNet | Mamba2):
        decay_rates, step_bias = parameters[op.decay_rates], parameters[op.step_bias]
    return Layer(
        sizes=Sizes.of(op),
        pages=states.pages,
        states=states.layers[op.layer],
        conv=parameters[op.conv],
        conv_bias=None if op.conv_bias is None else parameters[op.conv_bias],
        decay_rates=decay_rates,
        step_bias=step_bias,
    )


def _norm(forward: Forward, op: GatedDeltaNet | Mamba2) -> GatedNorm:
    parameters = forward.weights.parameters
    if isinstance(op, GatedDeltaNet):
        return GatedNorm(parameters[op.norm_weight], op.epsilon, skip=None)
    norm = GatedNorm(parameters[op.norm_weight], op.epsilon, parameters[op.skip])
    if op.ranks_per_group == 1:
        return norm
    assert forward.tp_group is not None
    return norm._replace(across_ranks=partial(_mean_in_group, forward.tp_group, op.ranks_per_group))


def _mean_in_group(tp_group: TpGroup, ranks_per_group: int, own: torch.Tensor) -> torch.Tensor:
    by_group = own.new_zeros((tp_group.size // ranks_per_group, own.shape[0]))
    group = tp_group.rank // ranks_per_group
    by_group[group].copy_(own)
    tp_group.sum_tensor(by_group)
    return by_group[group] / ranks_per_group


def _widths(op: Recurrent) -> Mapping[object, int]:
    widths: dict[object, int] = {"convolved": op.shape.num_channels, "normed": 2 * op.width}
    if op.shape.key_size:
        widths["answers"] = 2 * op.width
        widths["scores, solvers and gates"] = op.shape.num_heads * (2 * TILE_ROWS + 4)
    return widths


def _check(op: Recurrent) -> None:
    if op.shape.key_size > MAX_KEY_SIZE:
        raise ModelLoadError(
            f"the model's recurrent states have keys of {op.shape.key_size:,} elements; "
            f"the CUDA kernels take at most {MAX_KEY_SIZE}. Use --device cpu."
        )


EXECUTORS: dict[type[Op], Executor] = dict.fromkeys(
    (ShortConv, GatedDeltaNet, Mamba2),
    Executor(_recurrent, _widths, _check, extras=lambda op: [STATE_CHUNKS]),
)
