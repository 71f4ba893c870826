"""A mixture with biases, a clamp and a router of its own, against NumPy, and on two ranks."""

import numpy as np

from ebbtide.ops.experts import Clamp, MoE
from ebbtide.ops.recurrent import ShortConv
from ebbtide.ops.trace import HiddenInput, HiddenOutput, PreNorm
from ebbtide.ops.weights import Linear, Norm, Parameter, ShardAxis
from tests.backends.cpu.test_hybrid_ops import (
    HIDDEN,
    WIDTH,
    Random,
    logits_of,
    logits_on_ranks,
    model_of,
    rig_of,
)

INNER, NUM_EXPERTS, TOP_K = 70, 5, 2


def values(source):
    return source.values.astype(np.float64)


def product(x, linear, part=0):
    return x @ values(linear.parts[part]).T + values(linear.biases[part])


def expert(seed):
    parts = tuple(Random(INNER, WIDTH, seed=seed + each) for each in range(2))
    biases = tuple(Random(INNER, seed=seed + each) for each in range(2))
    down, down_bias = Random(WIDTH, INNER, seed=seed), Random(WIDTH, seed=seed)
    return (
        Linear(parts, biases, "silu", gated=True, shard_axis=ShardAxis("outputs")),
        Linear((down,), (down_bias,), shard_axis=ShardAxis("inputs")),
    )


def plain_result(op, x):
    normed = x / np.sqrt(np.mean(x * x)) * values(op.router_input.norm.weight)
    odds = np.exp(op.score_scale * product(normed, op.router))
    chosen, result = np.argsort(odds)[-TOP_K:], 0
    for index in chosen:
        (up, down), limit = op.experts[index], op.clamp.limit
        gate, linear = np.minimum(product(x, up), limit), product(x, up, 1).clip(-limit, limit)
        inner = gate / (1 + np.exp(-op.clamp.gain * gate)) * (linear + 1)
        weight = odds[index] / odds[chosen].sum() * values(op.expert_scales.parts[0])[index]
        result += weight * product(inner, down)
    return result


def test_biases_a_clamp_and_a_routers_own_input_are_right_on_one_rank_and_on_two():
    x = HiddenInput(WIDTH)
    op = MoE(
        x,
        Linear((Random(NUM_EXPERTS, WIDTH),), (Random(NUM_EXPERTS),), role="router"),
        tuple(expert(2 * index) for index in range(NUM_EXPERTS)),
        TOP_K,
        renormalize=True,
        clamp=Clamp(limit=1.25, gain=1.702),
        router_input=PreNorm(x, Norm(Random(WIDTH, seed=20), 0.0)),
        score_scale=0.4,
        expert_scales=Parameter((Random(NUM_EXPERTS, seed=21),)),
    )
    model = model_of(ShortConv, x=HiddenOutput(op))
    expected = [plain_result(op, row) for row in HIDDEN]
    whole, split = np.zeros((2, *HIDDEN.shape), np.float32)
    logits_of(rig_of(model), hidden_input=HIDDEN, hidden_output=whole)
    logits_on_ranks(model, 2, hidden_input=HIDDEN, hidden_output=split)
    np.testing.assert_allclose(whole, expected, atol=0.04)
    np.testing.assert_allclose(split, expected, atol=0.04)
