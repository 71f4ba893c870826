"""The CPU's encoder runner on every instruction set that this machine has."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ebbtide._kernels import ThreadPool, supported_kernels
from ebbtide.backends.cpu.encoder.runner import CpuEncoderRunner
from ebbtide.ops.encoder import Encoder, EncoderAttention, EncoderShape, Pool, RowInput
from ebbtide.ops.trace import PreNorm
from ebbtide.platform.system import resident_bytes
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.step import StepInterrupted
from tests.encoder_ops import (
    MAX_LENGTH,
    Weights,
    batch_of,
    decoder_as_encoder,
    random_sequence,
    reference,
    text_encoder,
    vision_tower,
)

ENCODERS = [text_encoder, decoder_as_encoder, vision_tower]
SHAPE = EncoderShape(max_rows=2000, max_sequences=8)
# The dtype, the quantisation, and the relative error that they may have.
FORMATS = [("bfloat16", None, 0.025), ("float16", None, 0.002)]
FORMATS += [("bfloat16", "int8", 0.12), ("bfloat16", "int4", 0.6)]


def loaded(encoder, quantization=None, pool=None, shape=SHAPE):
    runner = CpuEncoderRunner(encoder, pool or ThreadPool(1), shape, quantization)
    runner.load_weights()
    return runner


def run(runner, sequences, seconds=None, **keywords):
    runner.start(batch_of(sequences, **keywords))
    while (outputs := runner.advance(seconds)) is None:
        pass
    return outputs


@cache
def expected_of(make):
    """The longest has two spans of attention, and ends in another wave than it starts in."""
    lengths = (4, 132, 300, 20) if make is vision_tower else (1, 131, 301, 17)
    sequences = [random_sequence(length) for length in lengths]
    results = [reference(make(), sequence) for sequence in sequences]
    return sequences, {name: np.vstack([each[name] for each in results]) for name in results[0]}


@pytest.mark.parametrize("instruction_set", [kernels.name for kernels in supported_kernels()])
@pytest.mark.parametrize(("dtype", "quantization", "tolerance"), FORMATS)
@pytest.mark.parametrize("make", ENCODERS)
def test_outputs_match_plain_arithmetic(
    make, dtype, quantization, tolerance, instruction_set, monkeypatch
):
    monkeypatch.setenv("EBBTIDE_ISA", instruction_set)
    sequences, expected = expected_of(make)
    runner = loaded(make(dtype), quantization)
    runner._scratch.memory[:] = 0xFF  # NaN, as another pass may leave
    outputs = run(runner, sequences)
    for name, values in expected.items():
        assert outputs[name].shape == values.shape
        assert np.linalg.norm(outputs[name] - values) < tolerance * np.linalg.norm(values), name


@cache
def runners_of(make, dtype, quantization):
    return [loaded(make(dtype), quantization, ThreadPool(count)) for count in (1, 3)]


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    make=st.sampled_from(ENCODERS),
    number_format=st.sampled_from(FORMATS),
    lengths=st.lists(st.integers(1, 24) | st.integers(1, 340), min_size=1, max_size=5),
    seconds=st.sampled_from([None, 0]),
    data=st.data(),
)
def test_a_sequence_has_the_same_bits_in_any_batch(make, number_format, lengths, seconds, data):
    alone, shared = runners_of(make, *number_format[:2])
    multiple = 4 if make is vision_tower else 1
    sequences = [random_sequence(-(-length // multiple) * multiple) for length in lengths]
    name = data.draw(st.sampled_from(list(make().outputs)))
    together = run(shared, sequences, seconds, outputs=(name,))
    assert list(together) == [name]
    expected = np.vstack([run(alone, [sequence])[name] for sequence in sequences])
    np.testing.assert_array_equal(together[name], expected)


def test_a_long_op_is_cut_into_pieces_that_change_no_bit():
    weights = Weights()
    qkv = weights.times(RowInput("patches", 1024), 3 * 1024)
    encoder = Encoder({"rows": weights.times(EncoderAttention(qkv, 8, 8, 128, 0.1), 16)})
    inputs, _ = random_sequence(1500)
    inputs["patches"] = weights.random.standard_normal((1500, 1024), np.float32)
    outputs, counts = [], []
    for num_threads in (1, 2):  # a piece has so much work for each thread
        runner = loaded(encoder, "int8", ThreadPool(num_threads))
        runner.start_profile()
        outputs.append(run(runner, [(inputs, 0)], seconds=0)["rows"])
        kinds = [span.name for span in runner.stop_profile()]
        counts.append(np.array([kinds.count("attention"), kinds.count("linear")]))
    assert (counts[0] > counts[1]).all()
    np.testing.assert_array_equal(*outputs)


def test_scratch_follows_the_batch_and_is_given_back():
    runner = loaded(text_encoder(), shape=EncoderShape(max_rows=10**6, max_sequences=16))
    sequences = [random_sequence(MAX_LENGTH)] * 10
    expected = run(runner, sequences[:1], outputs=("unit",))["unit"]
    runner.release_scratch()
    before = resident_bytes()
    run(runner, sequences, outputs=("unit",))
    stated = runner.scratch_bytes(10 * MAX_LENGTH)
    assert stated / 2 < resident_bytes() - before < stated + (2 << 20)
    runner.unload_weights()
    assert resident_bytes() - before < 2 << 20
    runner.load_weights()
    np.testing.assert_array_equal(run(runner, sequences[:1])["unit"], expected)


def test_an_interrupted_or_dropped_pass_leaves_nothing_behind():
    pool, sequences = ThreadPool(1), [random_sequence(9)]
    runner = loaded(text_encoder(), pool=pool)
    expected = run(runner, sequences)["rows"]
    runner.start(batch_of([random_sequence(50)]))
    assert runner.advance(0) is None
    np.testing.assert_array_equal(run(runner, sequences)["rows"], expected)
    runner.start(batch_of(sequences))
    pool.interrupted = True
    with pytest.raises(StepInterrupted):
        runner.advance()
    pool.interrupted = False
    with pytest.raises(RuntimeError, match="no pass"):
        runner.advance()
    np.testing.assert_array_equal(run(runner, sequences)["rows"], expected)


@pytest.mark.parametrize(
    ("make", "lengths", "changed", "complaint"),
    [
        (text_encoder, [4], {"tokens": np.array([1, 2, 100, 3])}, "from 0 to 99"),
        (text_encoder, [4], {"types": np.array([0, -1, 0, 0])}, "from 0 to 1"),
        (text_encoder, [4], {"tokens": np.array([1, 2])}, "for 4 rows"),
        (text_encoder, [4], {"types": None}, "no input 'types'"),
        (text_encoder, [MAX_LENGTH + 1], {}, "'positions' must be from 0 to 599"),
        (text_encoder, [2] * 9, {}, "9 sequences"),
        (text_encoder, [500] * 5, {}, "2,500 rows"),
        (text_encoder, [3, 0], {}, "positive"),
        (vision_tower, [6], {}, "multiple of 4"),
        (vision_tower, [4], {"patches": np.zeros((4, 26))}, "has shape"),
        (vision_tower, [4], {"grid": np.zeros((4, 1))}, "has shape"),
        (vision_tower, [4], {"shares": np.zeros((4, 3))}, "shape of 'corners'"),
    ],
)
def test_a_bad_batch_is_refused(make, lengths, changed, complaint):
    batch = batch_of([random_sequence(length) for length in lengths])
    inputs = {name: each for name, each in (batch.inputs | changed).items() if each is not None}
    with pytest.raises(ValueError, match=complaint):
        runners_of(make, "bfloat16", None)[0].start(replace(batch, inputs=inputs))


def test_rows_that_may_be_rounded_for_products_cannot_be_pooled():
    normed = PreNorm(RowInput("patches", 72), Weights().norm())
    with pytest.raises(ModelLoadError, match="only for a product"):
        CpuEncoderRunner(Encoder({"pooled": Pool(normed, ("cls",))}), ThreadPool(1), SHAPE)
