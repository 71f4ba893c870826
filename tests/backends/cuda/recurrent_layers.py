"""Recurrent ops with no model around them, and their formulas token by token in float64."""

import torch
from torch.nn.functional import conv1d, pad, silu, softplus

from ebbtide.ops.recurrent import GatedDeltaNet, Mamba2, ShortConv
from ebbtide.ops.trace import HiddenInput
from ebbtide.ops.weights import Parameter

EPSILON = 1e-5
STEP_LIMITS = (0.01, 2.0)


def recurrent_op(kind, shape):
    """Its parameters are only names."""

    def named(*fields):
        return {field: Parameter(()) for field in fields}

    if kind == "conv":
        projected = HiddenInput(3 * shape.value_width)
        return ShortConv(projected=projected, shape=shape, **named("conv"))
    width = shape.num_channels + shape.value_width + shape.num_heads
    common = named("conv", "decay_rates", "step_bias", "norm_weight")
    common |= {"shape": shape, "epsilon": EPSILON}
    if kind == "delta":
        return GatedDeltaNet(projected=HiddenInput(width + shape.num_heads), **common)
    more = named("skip", "conv_bias") | {"step_limits": STEP_LIMITS}
    return Mamba2(projected=HiddenInput(width), **common, **more)


def random_parameters(op):
    shape = op.shape
    values = {op.conv: torch.randn(shape.num_channels, shape.conv_size) / 2}
    if shape.key_size:
        values[op.decay_rates] = -torch.logspace(-2, 1.5, shape.num_heads)
        values[op.step_bias] = torch.linspace(-5, 1, shape.num_heads)
        values[op.norm_weight] = torch.rand(shape.value_size) + 0.5
    if isinstance(op, Mamba2):
        values[op.norm_weight] = torch.rand(op.width) + 0.5
        values[op.skip] = torch.randn(shape.num_heads)
        values[op.conv_bias] = torch.randn(shape.num_channels)
    return values


def whole_sequence(op, parameters, projected):
    """[rows, width], from a state of zeros."""
    own = {name: values.cpu().double() for name, values in parameters.items()}
    shape, rows = op.shape, projected.cpu().double()
    heads, keys, width = shape.num_heads, shape.key_width, op.width

    def convolve(x):
        padded = pad(x.T, (shape.conv_size - 1, 0))
        return conv1d(padded, own[op.conv][:, None], own.get(op.conv_bias), groups=x.shape[1]).T

    def by_head(x):
        x = x.unflatten(1, (shape.num_key_heads, -1))
        return x.repeat_interleave(heads // shape.num_key_heads, 1)

    def rms_norm(x):
        return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt()

    if isinstance(op, ShortConv):
        b, c, x = rows.chunk(3, 1)
        return c * convolve(b * x)
    is_delta = isinstance(op, GatedDeltaNet)
    if is_delta:
        channels, z, b, a = rows.split([shape.num_channels, width, heads, heads], 1)
        q, k, v = silu(convolve(channels)).split([keys, keys, width], 1)
        q, k = (x * (x.square().sum(-1, True) + 1e-6).rsqrt() for x in map(by_head, (q, k)))
        q, steps, factors = q / shape.key_size**0.5, softplus(a + own[op.step_bias]), b.sigmoid()
    else:
        z, channels, dt = rows.split([width, shape.num_channels, heads], 1)
        v, k, q = silu(convolve(channels)).split([width, keys, keys], 1)
        q, k = by_head(q), by_head(k)
        steps = factors = softplus(dt + own[op.step_bias]).clamp(*STEP_LIMITS)

    v, answers = v.unflatten(1, (heads, -1)), []
    state = torch.zeros(heads, shape.key_size, shape.value_size, dtype=torch.float64)
    for row in range(len(rows)):
        state = state * (own[op.decay_rates] * steps[row]).exp()[:, None, None]
        news = v[row] - is_delta * torch.einsum("hk,hkv->hv", k[row], state)
        state = state + torch.einsum("hk,hv->hkv", k[row], factors[row, :, None] * news)
        answers.append(torch.einsum("hk,hkv->hv", q[row], state))
    answers = torch.stack(answers)
    if is_delta:
        return (rms_norm(answers) * own[op.norm_weight]).flatten(1) * silu(z)
    gated = (answers + own[op.skip][:, None] * v).flatten(1) * silu(z)
    return rms_norm(gated.unflatten(1, (shape.num_key_heads, -1))).flatten(1) * own[op.norm_weight]
