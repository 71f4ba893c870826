"""Products, lookups and mixtures of experts in each format, against torch in double precision."""

from dataclasses import dataclass
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from ebbtide.backends.cuda.executors.experts import EXECUTORS
from ebbtide.backends.cuda.kernels import products as kernels
from ebbtide.backends.cuda.linear import packing, products
from ebbtide.backends.cuda.linear.products import look_up, multiply
from ebbtide.backends.cuda.weights import WeightPlan
from ebbtide.ops.encoder import RowInput
from ebbtide.ops.experts import Clamp, MoE
from ebbtide.ops.trace import Embed, MatMul
from ebbtide.ops.weights import Linear, Parameter
from ebbtide.types.quantized import Grouping, ScaledFormat, ScaledRows
from ebbtide.weights.gguf.blocks import TYPES
from ebbtide.weights.gguf.tensors import QuantizedMatrix
from ebbtide.weights.views import InMemory, columns_of, row_runs
from tests.backends.cuda.rig import DEVICE, PRECISE
from tests.backends.cuda.test_encoders import PeakBytes

FP16, BF16 = torch.float16, torch.bfloat16
FP8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
DECODED = {kind.name for kind in quants._type_traits} - {"BF16"}  # by the gguf package
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


# Each maker returns a matrix as a reader hands it over, and the values that it stands for.


def floats(*shape, gain=None):
    values = (torch.randn(shape) * (gain or shape[-1] ** -0.5)).to(BF16)
    return InMemory(shape, values.view(torch.int16).numpy().view(np.uint16)), values.double()


@dataclass(eq=False)
class Scaled:
    shape: tuple
    scaled_format: ScaledFormat
    rows: ScaledRows

    def read_scaled(self, start, stop):
        return ScaledRows(*(None if each is None else each[start:stop] for each in self.rows))


def scaled(num_rows, width, codes, group_size, has_zeros=False, order=None):
    """Every finite code comes up, subnormal floats included."""
    random = np.random.default_rng(torch.randint(1 << 30, ()).item())
    groups, grouping = np.arange(width, dtype=np.int32) // group_size, None
    if order:
        groups = random.permutation(groups) if order == "even" else random.choice(groups, width)
        grouping = Grouping(groups.tobytes(), order == "even", lambda: groups)
    top, shape = 16 if codes == "int4" else 256, (num_rows, -(-width // group_size))
    stored = random.integers(top, size=(num_rows, width), dtype=np.uint8)
    zeros = random.integers(top, size=shape).astype(np.float32) if has_zeros else None
    if codes in FP8:
        stored[~np.isfinite(stored.view(FP8[codes]).astype(np.float32))] = 1
        values = stored.view(FP8[codes]).astype(np.float64)
    else:
        values = stored - (top / 2 if zeros is None else zeros[:, groups])
    scales = random.uniform(0.3, 1.5, shape) * random.choice([-1, 1], shape)
    scales = scales.astype(np.float16) * np.float32(2) ** -np.round(
        np.log2(values.std() * width**0.5)
    )
    rows = ScaledRows(stored, scales.astype(np.float32), zeros)
    source = Scaled((num_rows, width), ScaledFormat(codes, group_size, has_zeros, grouping), rows)
    return source, torch.tensor(values * rows.scales[:, groups].astype(np.float64))


def gguf(num_rows, width, name):
    """Random blocks, as the gguf package decodes them. Their scales are all about as large."""
    kind = GGMLQuantizationType[name]
    size, num_bytes = GGML_QUANT_SIZES[kind]
    random, own = np.random.default_rng(kind), TYPES[kind]
    data = random.integers(256, size=(num_rows * width // size, num_bytes), dtype=np.uint8)
    blocks = data.view(own.block)
    for field in {"scale", "depth", "minimum"} & set(own.block.names):
        blocks[field] = random.uniform(0.001, 0.004, blocks.shape)
    if name == "MXFP4":
        data[:, 0] = random.integers(110, 125, len(data))
    elif name == "NVFP4":
        data[:, :4] &= 0x7F
    elif name == "IQ1_M":
        data[:, -1] = data[:, -1] & 0x0F | 0x10
    file = SimpleNamespace(name="", read=lambda at, size: data.ravel()[at : at + size].copy())
    values = quants.dequantize(data.reshape(num_rows, -1), kind)
    return QuantizedMatrix(file, "", own, (num_rows, width), 0), torch.tensor(values).double()


def loaded(op, dtype, quantization=None):
    return WeightPlan([op], dtype, quantization).load(DEVICE)


def rows(num_rows, width, dtype):
    return torch.randn(num_rows, width).to(DEVICE, dtype)


def assert_close(actual, expected, dtype=None, roundings=4):
    """Errors are measured against a row's typical value, since sums cancel."""
    step = max(torch.finfo(dtype or actual.dtype).eps, 2e-6)
    size = expected.square().mean(1, keepdim=True).sqrt()
    errors = (actual.double().cpu() - expected).abs() / (size + expected.abs())
    assert errors.max() < roundings * step


FORMATS = {
    "fp8 by channel": (scaled, "e4m3", 1 << 20),
    "fp8 by block": (scaled, "e4m3", 128),
    "e5m2 by 32": (scaled, "e5m2", 32),
    "int8 by channel": (scaled, "int8", 1 << 20),
    "int8 with a zero point": (scaled, "int8", 1 << 20, True),
    "int8 by 48 in order": (scaled, "int8", 48, True, "even"),
    "int4 by 256": (scaled, "int4", 256),
    "int4 by 64 with zero points": (scaled, "int4", 64, True),
    "int4 in uneven groups": (scaled, "int4", 128, True, "uneven"),
    "mxfp4": (gguf, "MXFP4"),
    "nvfp4": (gguf, "NVFP4"),
    "iq4": (gguf, "IQ4_NL"),
    "q5_0": (gguf, "Q5_0"),
}


def made(name, num_rows, width):
    make, *arguments = FORMATS.get(name, (floats,))
    return make(num_rows, width, *arguments)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("num_rows", [3, 17, 20], ids=["few rows", "many", "widened"])
def test_each_format_multiplies_by_the_files_own_weights(name, num_rows, monkeypatch):
    monkeypatch.setattr(products, "MOST_FUSED_ROWS", 19)
    monkeypatch.setattr(kernels, "_LEAST_SPLIT_INPUTS", 128)
    width = 320 if FORMATS[name][0] is gguf else 300
    (part, values), (bias, biases) = made(name, 21, width), floats(21)
    op = MatMul(None, Linear((part,), (bias,)))
    matrix, x = loaded(op, PRECISE).matrices[op.weight], rows(num_rows, width, PRECISE)
    assert not matrix.is_floats
    assert_close(multiply(x, matrix), x.double().cpu() @ values.T + biases)


@pytest.mark.parametrize("name", [each.name for each in TYPES.values() if each.name in DECODED])
def test_every_gguf_type_is_looked_up_to_within_float16s_rounding_of_its_scales(name):
    part, values = gguf(5, 256, name)
    op, ids = Embed(Linear((part,), role="vocabulary")), [4, 0, 4, 2]
    table = loaded(op, PRECISE).matrices[op.table]
    assert not table.is_floats
    found = look_up(table, torch.tensor(ids, dtype=torch.int32, device=DEVICE), scale=3.0)
    assert_close(found, 3 * values[ids], FP16, roundings=2)


@pytest.mark.parametrize("name", ["fp8 by block", "int8 by 48 in order", "int4 by 256", "nvfp4"])
def test_a_ranks_rows_and_columns_stay_quantised(name, monkeypatch):
    monkeypatch.setattr(packing, "_SLICE_WEIGHTS", 7 * 512)
    whole, values = made(name, 40, 512)
    part = columns_of(row_runs(whole, [28, 4], 9), 160, 352)
    op = MatMul(None, Linear((part,)))
    matrix, x = loaded(op, PRECISE).matrices[op.weight], rows(2, 192, PRECISE)
    assert not matrix.is_floats
    own = torch.cat([values[28:37], values[4:13]])[:, 160:352]
    assert_close(multiply(x, matrix), x.double().cpu() @ own.T)


@pytest.mark.parametrize(
    ("names", "dtype", "num_rows", "activation"),
    [
        *((("floats",) * 2, BF16, 2, each) for each in ACTIVATIONS),
        (("floats", "int4 in uneven groups"), FP16, 5, "silu"),
        (("fp8 by block", "int4 by 256"), BF16, 66, "silu"),
        (("int4 by 256", "floats"), BF16, 70, "gelu"),
    ],
)
def test_parts_in_any_formats_share_one_epilogue(names, dtype, num_rows, activation, monkeypatch):
    monkeypatch.setattr(products, "MOST_FUSED_ROWS", 69)
    monkeypatch.setattr(products, "WIDENED_WEIGHTS", 128 * 128)
    parts, values = zip(*(made(name, 133, 128) for name in names), strict=True)
    biases, offsets = zip(*(floats(133, gain=2) for _ in names), strict=True)
    x = rows(num_rows, 128, dtype)
    sums = x.double().cpu() @ torch.cat(values).T + torch.cat(offsets)
    plain, gated = Linear(parts, biases), Linear(parts, biases, activation, gated=True)
    matrices = WeightPlan([MatMul(None, plain), MatMul(None, gated)], dtype).load(DEVICE).matrices

    expected = ACTIVATIONS[activation](sums[:, :133]) * sums[:, 133:]
    assert_close(multiply(x, matrices[gated], scale=0.5), 0.5 * expected, roundings=6)
    residual = rows(num_rows, 266, dtype)
    expected = residual.double().cpu() + 3 * sums
    assert multiply(x, matrices[plain], residual=residual, scale=3) is residual
    assert_close(residual, expected)


@pytest.mark.parametrize("name", ["floats", "int8 by channel"])
def test_logits_are_not_rounded_to_the_models_type(name):
    (part, values), x = made(name, 70, 64), rows(2, 64, BF16)
    op = MatMul(None, Linear((part,)))
    out = torch.empty(2, 70, device=DEVICE)
    assert multiply(x, loaded(op, BF16).matrices[op.weight], out=out, scale=0.25) is out
    assert_close(out, 0.25 * x.double().cpu() @ values.T)


@pytest.mark.parametrize(("quantization", "most_error"), [("int8", 0.009), ("int4", 0.087)])
def test_rounding_at_load_is_as_near_as_its_bits_allow(quantization, most_error):
    """Of normal weights. Rounding each 64 between their least and their most leaves 0.090."""
    part, values = floats(16, 1000)
    part.values[3], values[3] = 0, 0
    op = Embed(Linear((part,)))
    table = loaded(op, PRECISE, quantization).matrices[op.table]
    found = look_up(table, torch.arange(16, dtype=torch.int32, device=DEVICE)).cpu()
    assert most_error / 2 < (found - values).norm() / values.norm() < most_error
    assert found[3].abs().max() < 1e-20


@pytest.mark.parametrize(
    ("name", "quantization"), [("floats", None), ("floats", "int4"), ("int4 by 256", None)]
)
def test_a_load_takes_no_more_than_its_plan_says(name, quantization, monkeypatch):
    monkeypatch.setattr(packing, "_SLICE_WEIGHTS", 16 * 512)
    monkeypatch.setattr("gc.collect", lambda: 0)  # it is slow, and only kernels need it
    plan = WeightPlan([MatMul(None, Linear((made(name, 40, 512)[0],)))], FP16, quantization)
    with PeakBytes() as memory:
        plan.load(DEVICE)
    assert plan.num_bytes <= memory.peak <= plan.num_bytes + plan.loading_bytes


def plain_moe(op, values, x, router_input):
    def product(rows, weight):
        parts = torch.cat([values[each] for each in weight.parts])
        biases = torch.cat([values[each] for each in weight.biases]) if weight.biases else 0
        return rows @ parts.T + biases

    def mlp(rows, up, down, clamp=None):
        inner = product(rows, up)
        if not up.gated:
            return product(ACTIVATIONS[up.activation](inner), down)
        gate, linear = inner.chunk(2, -1)
        if clamp is None:
            return product(ACTIVATIONS[up.activation](gate) * linear, down)
        gate, linear = gate.clamp(max=clamp.limit), linear.clamp(-clamp.limit, clamp.limit)
        return product(gate * torch.sigmoid(clamp.gain * gate) * (linear + 1), down)

    count = len(op.experts)
    scores = op.score_scale * product(router_input, op.router)
    odds = scores[:, :count].sigmoid() if op.scoring == "sigmoid" else scores[:, :count].softmax(1)
    merits = odds + (values[op.choice_bias.parts[0]] if op.choice_bias else 0)
    groups = merits.unflatten(1, (op.num_groups, -1))
    worst = groups.topk(2).values.sum(2).argsort(descending=True, stable=True)[:, op.top_groups :]
    groups[torch.arange(len(x))[:, None], worst] = -torch.inf
    chosen = merits.argsort(descending=True, stable=True)[:, : op.top_k]
    shares = odds.gather(1, chosen)
    if op.renormalize:
        shares /= shares.sum(1, keepdim=True) + op.epsilon
    if op.expert_scales:
        shares *= values[op.expert_scales.parts[0]][chosen]
    inputs = product(x, op.latent[0]) if op.latent else x
    each = torch.stack([mlp(inputs, *expert, op.clamp) for expert in op.experts], 1)
    total = op.routed_scale * (shares[..., None] * each[torch.arange(len(x))[:, None], chosen]).sum(
        1
    )
    total = product(total, op.latent[1]) if op.latent else total
    if op.shared:
        total += mlp(x, *op.shared) * (
            scores[:, count, None].sigmoid() if op.has_shared_gate else 1
        )
    return op.scale * total


SIGMOID = {"scoring": "sigmoid", "choice_bias": True, "epsilon": 0.5, "routed_scale": 2.5}
MIXTURES = {
    "plain": (BF16, 3, 20, ["floats"], {"top_k": 3, "renormalize": False}),
    "many rows": (FP16, 75, 3, ["floats"], {"biases": True, "clamp": Clamp(1.0, 1.702)}),
    "groups": (
        PRECISE,
        5,
        12,
        ["floats"],
        SIGMOID | {"num_groups": 4, "top_groups": 2, "top_k": 3},
    ),
    "gated shared": (PRECISE, 3, 4, ["fp8 by block"], {"shared": True, "has_shared_gate": True}),
    "latent": (PRECISE, 3, 4, ["floats"], SIGMOID | {"shared": True, "latent": True, "scale": 0.3}),
    "own router input": (PRECISE, 3, 4, ["floats"], {"score_scale": 3.0, "expert_scales": True}),
    "mixed formats": (PRECISE, 4, 3, ["int4 in uneven groups", "floats", "int4 by 256"], {}),
    "many quantised": (FP16, 40, 3, ["int8 by 48 in order"], {"biases": True}),
}


@pytest.mark.parametrize("case", MIXTURES)
def test_a_mixture_of_experts(case, monkeypatch):
    monkeypatch.setattr(kernels, "_LEAST_SPLIT_INPUTS", 64)
    dtype, num_rows, count, names, options = MIXTURES[case]
    options, values = {"top_k": 2, "renormalize": True} | options, {}
    hidden, inner, has_biases = 136, 40, options.pop("biases", False)

    def kept(source, value):
        values[source] = value
        return source

    def linear(heights, width, name="floats", **more):
        parts = tuple(kept(*made(name, height, width)) for height in heights)
        biases = tuple(kept(*floats(height, gain=0.5)) for height in heights if has_biases)
        return Linear(parts, biases, **more)

    def mlp(width, first=0):
        up_name, down_name = (names[(first + each) % len(names)] for each in range(2))
        heights, activation = ([inner], "relu2") if case == "latent" else ([inner] * 2, "silu")
        up = linear(heights, width, up_name, activation=activation, gated=len(heights) == 2)
        return up, linear([width], inner, down_name)

    for name in {"choice_bias", "expert_scales"} & set(options):
        options[name] = Parameter((kept(*floats(count, gain=0.3)),))
    options["shared"] = mlp(hidden) if "shared" in options else None
    options["latent"] = (linear([48], hidden), linear([hidden], 48)) if case == "latent" else None
    router = linear([count, 1] if case == "gated shared" else [count], hidden, role="router")
    for each in (router.parts[0], *router.biases):  # a tie, which the lower index wins
        each.values[2], values[each][2] = each.values[0], values[each][0]
    given = {RowInput("", hidden): rows(num_rows, hidden, dtype) for _ in range(3)}
    x, residual, router_input = given
    options |= {"router_input": router_input} if "own" in case else {"residual": residual}
    experts = tuple(mlp(48 if case == "latent" else hidden, each) for each in range(count))
    op = MoE(x, router, experts, **options)
    plain = {each: tensor.double().cpu() for each, tensor in given.items()}
    expected = plain_moe(op, values, plain[x], plain[op.router_input or x])
    expected += plain[residual] if op.residual else 0

    given[x][1], given[router_input][1] = torch.nan, torch.inf  # as a padding row may be
    forward = SimpleNamespace(weights=loaded(op, dtype), extras={})
    actual = EXECUTORS[MoE].run(forward, op, *(given[each] for each in op.inputs))
    real = torch.arange(num_rows) != 1
    assert_close(actual[real], expected[real], roundings=8)
