"""What hybrid models and MTP heads ask of the CPU runner, on lists of ops that no family made."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ebbtide.backends.cpu.isa import choose_kernels
from ebbtide.backends.cpu.packing import PackedWeights
from ebbtide.backends.cpu.runner import CpuRunner, StepShape
from ebbtide.backends.cpu.standalone import Chunk, Rig
from ebbtide.backends.cpu.threads import ThreadPool
from ebbtide.distributed.sharding import check_shardable, shard_model
from ebbtide.ops import Model
from ebbtide.ops.experts import MoE
from ebbtide.ops.recurrent import GatedDeltaNet, Mamba2, ShortConv, StateShape
from ebbtide.ops.trace import (
    Concat,
    Embed,
    HiddenInput,
    HiddenOutput,
    LmHead,
    MatMul,
    PreNorm,
    trace,
)
from ebbtide.ops.weights import Linear, Norm, Parameter, ShardAxis
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.types.quantized import GroupFormat
from ebbtide.weights.checkpoint import SafetensorsCheckpoint
from ebbtide.weights.views import read_floats, rows_of

WIDTH, VOCABULARY, LENGTH = 37, 50, 23
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=LENGTH)
SHAPE = StepShape(LENGTH, max_slots=1, block_size=16, max_top_logprobs=0)


class Random:
    """A `TensorSource`, whose values follow from its shape and seed."""

    def __init__(self, *shape, seed=0):
        values = np.random.default_rng([seed, *shape]).standard_normal(shape)
        self.shape = shape
        self.values = (values / (shape[1] ** 0.5 if shape[1:] else 1)).astype(ml_dtypes.bfloat16)

    def read(self, start, stop):
        return self.values[start:stop].view(np.uint16)


def floats(weight):
    return np.concatenate([part.values for part in weight.parts]).astype(np.float64)


TABLE = Linear((Random(VOCABULARY, WIDTH),), role="vocabulary")


def by_heads(sections, *other_axes):
    """The parts and the axis of a weight with these (heads, head size) along its outputs."""
    parts = (Random(n * size, *other_axes, seed=i) for i, (n, size) in enumerate(sections))
    return {
        "parts": tuple(parts),
        "shard_axis": ShardAxis("outputs", tuple(n for n, _ in sections)),
    }


def recurrent_op(kind, x, num_key_heads):
    shape = StateShape(conv_size=4, value_size=7, num_heads=4, key_size=5)
    shape = replace(shape, num_key_heads=num_key_heads)
    keys, values, scalars = (num_key_heads, 5), (4, 7), (4, 1)
    scan = {
        "shape": shape,
        "decay_rates": Parameter(**by_heads([scalars]), convert=lambda logs: -np.exp(logs - 1)),
        "step_bias": Parameter(**by_heads([scalars])),
        "epsilon": 1e-5,
    }
    if kind is GatedDeltaNet:
        channels = [keys, keys, values]
        sections = [*channels, values, scalars, scalars]
        others = scan | {"norm_weight": Parameter((Random(7),))}
    elif kind is Mamba2:
        channels = [values, keys, keys]
        sections = [values, *channels, scalars]
        others = scan | {"norm_weight": Parameter(**by_heads([values]))}
        others |= {"skip": Parameter(**by_heads([scalars]))}
    else:
        channels, sections, others = [values], [values] * 3, {"shape": StateShape(4, 28)}
    return kind(
        projected=MatMul(x, Linear(**by_heads(sections, WIDTH))),
        conv=Parameter(**by_heads(channels, 4)),
        conv_bias=Parameter(**by_heads(channels)),
        **others,
    )


def model_of(kind, num_key_heads=2, x=None, then=lambda x: x):
    mixer = recurrent_op(kind, x or Embed(TABLE), num_key_heads)
    output = Linear((Random(WIDTH, mixer.width),), shard_axis=ShardAxis("inputs", (4,)))
    ops = trace(LmHead(then(MatMul(mixer, output)), TABLE))
    return Model(ops, (mixer.cache,), VOCABULARY, LENGTH)


def rig_of(model, **options):
    rig = Rig(CpuRunner(model, ThreadPool(1), SHAPE, **options), 1, 16, LENGTH)
    rig.tables.tokens[0, :LENGTH] = TOKENS
    rig.regions[0].memory.fill(0xFF)  # NaN
    return rig


def logits_of(rig, **hidden):
    return rig.runner.logits_of(replace(rig.batch([Chunk(0, 0, LENGTH, LENGTH)]), **hidden))


def assert_close(found, expected):
    """Some instruction sets round the inputs of a product to bf16."""
    assert np.abs(found - expected).mean() < 0.01 * expected.std()


class ThreadRank:
    """As much of a `TpGroup` as a model with a whole vocabulary needs."""

    def __init__(self, rank, offers, barrier):
        self.rank, self.size, self._offers, self._barrier = rank, len(offers), offers, barrier

    def sum(self, values):
        self._offers[self.rank] = values.copy()
        self._barrier.wait()
        values[:] = sum(self._offers)
        self._barrier.wait()


def logits_on_ranks(model, size, **hidden):
    check_shardable("it", model, size)
    offers, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def on_rank(rank):
        tp_group = ThreadRank(rank, offers, barrier)
        return logits_of(rig_of(shard_model(model, rank, size), tp_group=tp_group), **hidden)

    with ThreadPoolExecutor(size) as threads, np.errstate(all="ignore"):
        return list(threads.map(on_rank, range(size)))


HIDDEN = np.random.default_rng(1).standard_normal((LENGTH, WIDTH)).astype(np.float32)


@pytest.mark.parametrize("kind", [GatedDeltaNet, Mamba2, ShortConv])
@pytest.mark.parametrize(("num_key_heads", "size"), [(2, 2), (1, 2), (2, 4)])
def test_ranks_give_the_logits_of_one_also_where_they_share_a_group(kind, num_key_heads, size):
    model = model_of(kind, num_key_heads, HiddenInput(WIDTH))
    whole = logits_of(rig_of(model), hidden_input=HIDDEN)
    for split in logits_on_ranks(model, size, hidden_input=HIDDEN):
        assert_close(split, whole)


def test_a_size_that_does_not_divide_the_heads_is_refused():
    with pytest.raises(SettingsError, match=r"4 recurrent heads and 2 groups .* are 1, 2, 4\."):
        check_shardable("it", model_of(Mamba2), 3)
    with pytest.raises(SettingsError, match="does not divide the 28 channels"):
        check_shardable("it", model_of(ShortConv), 3)


def test_ranks_add_the_bias_of_a_latent_projection_once():
    def mlp(width, seed):
        up = Linear((Random(64, width, seed=seed),), (), "relu2", shard_axis=ShardAxis("outputs"))
        return up, Linear((Random(width, 64, seed=seed),), shard_axis=ShardAxis("inputs"))

    def experts(x):
        out_of = Linear((Random(WIDTH, 9),), (Random(WIDTH),), shard_axis=ShardAxis("sums"))
        latent = Linear((Random(9, WIDTH),), (Random(9),)), out_of
        router, routed = Linear((Random(2, WIDTH),), role="router"), (mlp(9, 1), mlp(9, 2))
        return MoE(x, router, routed, 2, True, shared=mlp(WIDTH, 3), latent=latent, scale=0.5)

    model = model_of(ShortConv, x=HiddenInput(WIDTH), then=experts)
    whole = logits_of(rig_of(model), hidden_input=HIDDEN)
    assert_close(logits_on_ranks(model, 2, hidden_input=HIDDEN)[0], whole)


@pytest.mark.parametrize("kind", [GatedDeltaNet, Mamba2, ShortConv])
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_drafts_that_are_taken_back_leave_no_trace(kind, quantization):
    rig = rig_of(model_of(kind).with_max_drafts(3), quantization=quantization)
    whole = logits_of(rig)
    position, accepted = 0, 0
    for num_right in (2, 0, 3, 1, 3):
        rig.tables.tokens[0, :LENGTH] = TOKENS
        rig.tables.tokens[0, position + 1 + num_right :] = 0
        logits = rig.runner.logits_of(rig.batch([Chunk(0, position, 4, 4, 3, accepted)]))
        assert np.array_equal(logits[: 1 + num_right], whole[position:][: 1 + num_right])
        position, accepted = position + 1 + num_right, num_right


def test_a_step_needs_its_states_and_its_hidden_rows():
    rig = rig_of(model_of(Mamba2, x=HiddenInput(WIDTH), then=HiddenOutput))
    with pytest.raises(ValueError, match="needs a state for each chunk"):
        logits_of(rig, hidden_input=HIDDEN, states=None)
    for wrong in (None, HIDDEN[1:], HIDDEN[:, 1:].copy()):
        with pytest.raises(ValueError, match="a row of hidden input"):
            logits_of(rig, hidden_input=wrong)
    with pytest.raises(ValueError, match="hidden output has too few rows"):
        logits_of(rig, hidden_input=HIDDEN, hidden_output=HIDDEN[1:].copy())


def test_a_convolution_that_is_too_long_is_refused():
    op = ShortConv(
        projected=Embed(TABLE), shape=StateShape(17, 8), conv=Parameter((Random(8, 17),))
    )
    with pytest.raises(ModelLoadError, match="have 17 taps; the CPU kernels take at most 16"):
        rig_of(Model(trace(LmHead(op, TABLE)), (op.cache,), VOCABULARY, LENGTH))


def joined_model(scale=1.0):
    norms = Norm(Random(WIDTH, seed=1), 1e-6), Norm(Random(WIDTH, seed=2), 1e-6)
    both = Concat(PreNorm(Embed(TABLE), norms[0]), PreNorm(HiddenInput(WIDTH), norms[1]))
    projection = Linear((Random(WIDTH, 2 * WIDTH),), (Random(WIDTH),))
    joined = HiddenOutput(MatMul(both, projection, scale=scale))
    return model_of(ShortConv, x=joined), norms, projection


def test_two_normed_inputs_go_into_one_product_whose_rows_come_out():
    model, norms, projection = joined_model(scale=0.25)
    rows = np.full((LENGTH + 1, WIDTH), np.nan, np.float32)
    logits_of(rig_of(model), hidden_input=HIDDEN, hidden_output=rows)
    normed = [
        x / np.sqrt((x * x).mean(axis=1, keepdims=True)) * norm.weight.values.astype(np.float64)
        for x, norm in zip((floats(TABLE)[TOKENS], HIDDEN), norms, strict=True)
    ]
    bias = projection.biases[0].values.astype(np.float64)
    assert_close(rows[:-1], 0.25 * (np.hstack(normed) @ floats(projection).T + bias))
    assert np.isnan(rows[-1]).all()


def test_a_parameter_keeps_its_float32_and_may_not_be_nan(tmp_path):
    values = np.array([7.001, 7.002, 7.003, np.nan], np.float32)  # alike in bf16
    save_file({"bias": values}, tmp_path / "model.safetensors")
    source = SafetensorsCheckpoint("it", [tmp_path / "model.safetensors"]).take("bias", 4)
    assert np.array_equal(read_floats(rows_of(source, 1, 3), 0, 2), values[1:3])
    weights = PackedWeights(choose_kernels(), 1)
    weights.add(Parameter((source,)))
    with pytest.raises(ModelLoadError, match="NaN or infinity in tensor 'bias'"):
        weights.load()


@dataclass(frozen=True)
class Grouped:
    shape: tuple[int, int]
    group_format: GroupFormat
    read_groups = None


def test_parts_keep_their_formats_though_the_last_ones_are_narrow():
    """A Q4_K_M file has Qwen3.5's q, k and v in 6 bits, and z, b and a in 4."""
    six, four = GroupFormat(6, 16, False), GroupFormat(4, 32, True)
    sizes = [(256, six), (128, four), (48, four), (48, four)]
    weight = Linear(tuple(Grouped((rows, 256), each) for rows, each in sizes))
    weights = PackedWeights(choose_kernels(), 1)
    weights.add(weight)
    assert [column for column, _ in weights.segments(weight)] == [0, 256]
    assert weights.stored_bytes(weight) < 0.85 * weight.num_weights
