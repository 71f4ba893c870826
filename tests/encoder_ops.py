"""Small random encoders of odd sizes, and what their ops mean, in plain float64."""

import numpy as np
from scipy import special

from ebbtide.ops.elementwise import Clamp, JoinColumns, Multiply, Standardize
from ebbtide.ops.encoder import (
    Activate,
    AddTableRows,
    Encoder,
    EncoderAttention,
    EncoderBatch,
    MergeRows,
    Normalize,
    Pool,
    RelativeBias,
    RowInput,
)
from ebbtide.ops.trace import AddPositions, Embed, MatMul, PostNorm, PreNorm, Scale
from ebbtide.ops.weights import Linear, Norm, Parameter, Rope
from ebbtide.weights.views import InMemory, read_floats

WIDTH = 72
MAX_LENGTH = 600
POOL_KINDS = ("cls", "last", "mean", "max", "mean_sqrt_len", "weighted_mean")
FUNCTIONS = {
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * special.expit(x),
    "tanh": np.tanh,
    "sigmoid": special.expit,
}


class Weights:
    def __init__(self):
        self.random = np.random.default_rng(0)

    def tensor(self, *shape, spread=1.0, mean=0.0):
        values = self.random.normal(mean, spread, shape).astype(np.float32)
        return InMemory(shape, (values.view(np.uint32) >> 16).astype(np.uint16))

    def table(self, num_rows, role="positions"):
        return Linear((self.tensor(num_rows, WIDTH),), role=role)

    def times(self, x, *widths, residual=None, **keywords):
        parts = tuple(self.tensor(width, x.width, spread=x.width**-0.5) for width in widths)
        biases = tuple(self.tensor(width, spread=0.2) for width in widths)
        return MatMul(x, Linear(parts, biases, **keywords), residual)

    def norm(self, width=WIDTH, centered=True):
        bias = self.tensor(width, spread=0.2) if centered else None
        return Norm(self.tensor(width, spread=0.2, mean=1), 1e-5, bias)

    def attention(self, x, num_heads, num_kv_heads, size, residual=None, **keywords):
        qkv = self.times(x, num_heads * size, num_kv_heads * size, num_kv_heads * size)
        heads = EncoderAttention(qkv, num_heads, num_kv_heads, size, 2 * size**-0.5, **keywords)
        return self.times(heads, WIDTH, residual=residual)


def text_encoder(dtype="bfloat16"):
    """Norms after the sums, as in BERT, and a relative bias."""
    weights = Weights()
    x = AddPositions(Embed(weights.table(100, "vocabulary")), weights.table(MAX_LENGTH))
    x = PostNorm(AddTableRows(x, weights.table(2), "types"), weights.norm())
    buckets = weights.random.integers(8, size=41).astype(np.int32)
    bias = RelativeBias(Parameter((weights.tensor(8, 3),)), buckets)
    for layer in ({"relative_bias": bias}, {"reach": 21, "softcap": 3.0}, {}):
        x = PostNorm(weights.attention(x, 3, 3, 32, residual=x, **layer), weights.norm())
        inner = weights.times(x, 133, activation="gelu")
        x = PostNorm(weights.times(inner, WIDTH, residual=x), weights.norm())
    pooled = Pool(x, POOL_KINDS)
    score = Activate(weights.times(Activate(weights.times(pooled, 21), "tanh"), 3), "sigmoid")
    return Encoder({"rows": x, "unit": Normalize(pooled), "score": score}, dtype=dtype)


def decoder_as_encoder(dtype="bfloat16", kind="last"):
    """Norms before the blocks, grouped KV heads, RoPE, and causal layers."""
    weights = Weights()
    x = Embed(weights.table(100, "vocabulary"), scale=1.5)
    rope = Rope(np.float32(0.6) ** np.arange(11, dtype=np.float32), scale=1.1)
    for reach in (None, 40):
        norms = weights.norm(22, centered=False), weights.norm(22, centered=False)
        layer = {"causal": True, "reach": reach, "rope": rope, "qk_norms": norms}
        normed = PreNorm(x, weights.norm(centered=False))
        x = weights.attention(normed, 6, 2, 22, residual=x, **layer)
        inner = weights.times(PreNorm(x, weights.norm()), 50, 50, activation="silu", gated=True)
        x = PostNorm(weights.times(inner, WIDTH), weights.norm(centered=False), residual=x)
        x = Scale(x, Parameter((weights.tensor(1, spread=0.1, mean=0.8),)))
    return Encoder({"pooled": Pool(x, (kind,))}, dtype=dtype)


def vision_tower(dtype="bfloat16"):
    """Patches, RoPE on two axes, unfused ops, and merged rows from two depths."""
    weights = Weights()
    x = weights.times(RowInput("patches", 27), WIDTH)
    x = AddTableRows(x, weights.table(9), "corners", "shares")
    frequencies = np.tile(np.float32(0.7) ** np.arange(18, dtype=np.float32), 2)
    rope = Rope(frequencies, axes=(0,) * 18 + (1,) * 18)
    bounds = Parameter((InMemory((2,), np.array([0xBF80, 0x3F00], np.uint16)),))  # -1 and 0.5
    merged = []
    for sections, kind in ((1, "concat"), (2, "mean")):
        layer = {"rope": rope, "rope_sections": sections, "value_norm_epsilon": 1e-6}
        x = weights.attention(PreNorm(x, weights.norm()), 2, 2, 72, residual=x, **layer)
        gate = Activate(Clamp(weights.times(x, 37), bounds), "gelu_tanh")
        up = JoinColumns((weights.times(x, 30), weights.times(x, 7)))
        x = weights.times(Multiply(gate, up), WIDTH, residual=x)
        merged.append(weights.times(MergeRows(x, 4, kind), 19))
    means, scales = (Parameter((weights.tensor(19),)) for _ in range(2))
    outputs = {"deep": merged[0], "last": Standardize(merged[1], means, scales)}
    return Encoder(outputs | {"pooled": Pool(merged[1], ("mean",))}, dtype=dtype)


def random_sequence(length, seed=0):
    """The inputs of all these encoders, with the rows that pooling leaves out."""
    random = np.random.default_rng([length, seed])
    inputs = {
        "tokens": random.integers(100, size=length, dtype=np.int32),
        "types": random.integers(2, size=length, dtype=np.int32),
        "grid": random.integers(30, size=(length, 2), dtype=np.int32),
        "corners": random.integers(9, size=(length, 4), dtype=np.int32),
        "shares": random.random((length, 4), np.float32),
        "patches": random.standard_normal((length, 27), np.float32),
    }
    return inputs, length % 3


def batch_of(sequences, **keywords):
    all_inputs, pool_starts = zip(*sequences, strict=True)
    lengths = np.array([len(inputs["tokens"]) for inputs in all_inputs], np.int32)
    joined = {name: np.concatenate([each[name] for each in all_inputs]) for name in all_inputs[0]}
    return EncoderBatch(lengths, joined, np.array(pool_starts, np.int32), **keywords)


def reference(encoder, sequence):
    """The outputs for one sequence."""
    results = {}
    for op in encoder.ops:
        results[op] = _compute(op, results, *sequence)
        if getattr(op, "residual", None) and not isinstance(op, Scale):
            results[op] = results[op] + results[op.residual]
    return {name: results[op] for name, op in encoder.outputs.items()}


def _values(*sources):
    return np.concatenate([read_floats(each, 0, each.shape[0]) for each in sources], dtype=float)


def _compute(op, results, inputs, pool_start):
    x = results[op.inputs[0]] if op.inputs else None
    match op:
        case RowInput():
            return inputs[op.key].astype(float)
        case Embed():
            return _values(*op.table.parts)[inputs["tokens"]] * op.scale
        case AddPositions():
            return _values(*op.table.parts)[: len(x)]
        case AddTableRows():
            rows = _values(*op.table.parts)[inputs[op.ids].reshape(len(x), -1)]
            return (rows * (inputs[op.factors][..., None] if op.factors else 1)).sum(1)
        case PreNorm() | PostNorm():
            return _normed(x, op.norm)
        case MatMul(weight=weight):
            sums = x @ _values(*weight.parts).T + _values(*weight.biases)
            gate, up = np.split(sums, 2, 1) if weight.gated else (sums, 1)
            return FUNCTIONS[weight.activation](gate) * up if weight.activation else sums
        case EncoderAttention():
            return _attended(op, x, inputs["grid"])
        case MergeRows():
            groups = x.reshape(-1, op.count, x.shape[1])
            return groups.mean(1) if op.kind == "mean" else groups.reshape(len(groups), -1)
        case Pool():
            return _pooled(x, min(pool_start, len(x) - 1), op.kinds)
        case Activate():
            return FUNCTIONS[op.function](x)
        case Normalize():
            return x / np.linalg.norm(x, axis=1, keepdims=True)
        case Scale():
            return x * _values(*op.factor.parts)
        case Clamp():
            return x.clip(*_values(*op.bounds.parts))
        case Multiply():
            return x * results[op.right]
        case Standardize():
            return (x - _values(*op.mean.parts)) * _values(*op.scale.parts)
    return np.hstack([results[part] for part in op.parts])


def _normed(x, norm):
    if norm.bias is not None:
        x = x - x.mean(-1, keepdims=True)
    x = x / np.sqrt((x**2).mean(-1, keepdims=True) + norm.epsilon) * _values(norm.weight)
    return x if norm.bias is None else x + _values(norm.bias)


def _pooled(x, first, kinds):
    rows = x[first:]
    results = {
        "cls": rows[0],
        "last": rows[-1],
        "mean": rows.mean(0),
        "max": rows.max(0),
        "mean_sqrt_len": rows.sum(0) / np.sqrt(len(rows)),
        "weighted_mean": np.average(rows, 0, np.arange(first, len(x)) + 1),
    }
    return np.concatenate([results[kind] for kind in kinds])[None]


def _rotated(heads, op, grid):
    places = grid[:, op.rope.axes] if op.rope.axes else np.arange(len(heads))[:, None]
    angles = (places * op.rope.frequencies.astype(float)).reshape(len(heads), op.rope_sections, -1)
    pairs = heads.reshape(*heads.shape[:2], op.rope_sections, 2, -1)
    turns = op.rope.scale * np.exp(1j * angles)[:, None]
    turned = (pairs[..., 0, :] + 1j * pairs[..., 1, :]) * turns
    return np.stack([turned.real, turned.imag], -2).reshape(heads.shape)


def _attended(op, qkv, grid):
    heads = qkv.reshape(len(qkv), -1, op.head_size)
    queries, keys, values = np.split(heads, [op.num_heads, op.num_heads + op.num_kv_heads], 1)
    if op.qk_norms:
        queries, keys = map(_normed, (queries, keys), op.qk_norms)
    if op.rope:
        queries, keys = _rotated(queries, op, grid), _rotated(keys, op, grid)
    if op.value_norm_epsilon is not None:
        values = values / np.sqrt((values**2).mean(-1, keepdims=True) + op.value_norm_epsilon)
    group = op.num_heads // op.num_kv_heads
    keys, values = (each.repeat(group, 1).swapaxes(0, 1) for each in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * op.scale
    distances = np.arange(len(qkv)) - np.arange(len(qkv))[:, None]
    if op.relative_bias:
        table, buckets = op.relative_bias
        scores += _values(*table.parts).T[
            :, buckets.take(distances + len(buckets) // 2, mode="clip")
        ]
    if op.softcap:
        scores = op.softcap * np.tanh(scores / op.softcap)
    hidden = (op.causal & (distances > 0)) | (abs(distances) > (op.reach or len(qkv)))
    weights = special.softmax(np.where(hidden, -np.inf, scores), -1)
    return (weights @ values).swapaxes(0, 1).reshape(len(qkv), -1)
