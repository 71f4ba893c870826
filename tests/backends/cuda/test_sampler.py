"""The device's sampler against the CPU's, which draws with the same noise, on the same logits."""

from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np
import pytest
import torch

from ebbtide.backends.cpu.standalone import Chunk, Standalone
from ebbtide.backends.cuda.kernels import draws, logits
from ebbtide.backends.cuda.step import sampler, tables
from ebbtide.backends.cuda.step.sampler_settings import pack_bits
from ebbtide.backends.interface import StepShape
from ebbtide.ops import Model
from ebbtide.ops.attention import Attention
from ebbtide.ops.trace import Embed, LmHead, MatMul, OutputRows, trace
from ebbtide.ops.weights import Linear
from ebbtide.types.cache import attention_spec
from ebbtide.types.step import NO_LOGPROBS, NO_MASK, PENDING_TOKEN, SamplerSpec, TokenMasks
from tests.backends.cuda.rig import Rig

KINDS = 16  # of rows of logits; a row's input token, modulo this, picks one
SHAPE = StepShape(max_tokens=48, max_slots=24, block_size=16, max_top_logprobs=700)
CONTEXT = 1200


@dataclass(eq=False)
class Values:
    values: np.ndarray

    @property
    def shape(self):
        return self.values.shape

    def read(self, start, stop):
        return self.values[start:stop].astype(ml_dtypes.bfloat16, order="C").view(np.uint16)


def given_logits(rows, cap=None):
    """A model whose logits are exact on any backend."""
    vocab_size = rows.shape[1]
    x = Embed(Linear((Values(np.eye(KINDS)[np.arange(vocab_size) % KINDS]),)))
    head = LmHead(OutputRows(x), Linear((Values(rows.T),), role="vocabulary"), cap)
    return Model(trace(head), (attention_spec(1, 1, 16),), vocab_size, 2**20)


def with_attention(rows, cap=None):
    """The CPU takes no model without it. Its result goes unused."""
    model = given_logits(rows, cap)
    qkv = MatMul(model.ops[0], Linear((Values(np.zeros((48, KINDS))),)))
    attention = Attention(qkv, 1, 1.0, model.cache_specs[0])
    return replace(model, ops=trace(attention, model.ops[-1]))


def hard_logits(vocab_size):
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((KINDS, vocab_size)) * rng.choice([0.3, 1, 3], (KINDS, 1))
    rows[0] = 0
    rows[1] = rows[1].round()  # ties, and zeros of both signs
    rows[2, 5::256] += 9  # the best tokens share a lane of the scan
    rows[3] = -np.abs(rows[3]) - 40
    return rows


@pytest.fixture
def narrow(monkeypatch):
    """Several scans in a row, slices in a step and pieces in an upload, at sizes that are quick."""
    for module in (logits, draws):
        monkeypatch.setattr(module, "scan_width", lambda vocab_size: 256)
    monkeypatch.setattr(sampler, "SLICE_ROWS", 8)
    monkeypatch.setattr(sampler, "PENALTY_WORKERS", 3)
    monkeypatch.setattr(sampler, "MAX_EDITS", 50)
    monkeypatch.setattr(tables, "MAX_PATCHES", 1000)


def both(rows):
    ours = Rig(given_logits(rows), SHAPE, CONTEXT, dtype=torch.bfloat16)
    theirs = Standalone(with_attention(rows), 1, SHAPE, CONTEXT)
    known = np.ones(rows.shape[1] - 7, np.bool_)
    known[[0, 261]] = False
    for rig in (ours, theirs):
        rig.runner.set_known_tokens(known)
    return ours, theirs


def random_spec(rng, history, vocab_size):
    def sometimes(value, otherwise=0):
        return value if rng.random() < 0.35 else otherwise

    def some_tokens(count):
        return tuple(rng.choice(40, count, replace=False).tolist())

    recent = tuple(history[-3:].tolist())
    words = [(*recent[rng.integers(4) :], token) for token in some_tokens(20)]
    return SamplerSpec(
        prompt_len=int(rng.integers(len(history) + 1)),
        seed=int(rng.integers(2**64, dtype=np.uint64)),
        choice=int(rng.integers(3)),
        temperature=float(rng.choice([0, 0.2, 1, 1, 1.7])),
        top_k=sometimes(int(rng.choice([1, 3, 50, 400, vocab_size - 1]))),
        top_p=sometimes(float(rng.choice([0.01, 0.5, 0.9])), 1.0),
        min_p=sometimes(0.1),
        presence_penalty=sometimes(1.5),
        frequency_penalty=sometimes(float(rng.choice([-0.25, 0.5]))),
        repetition_penalty=sometimes(float(rng.choice([0.5, 2])), 1.0),
        min_tokens=sometimes(len(history) // 2),
        end_token_ids=some_tokens(20),
        logit_bias=sometimes(tuple((token, 6.0) for token in some_tokens(30)), ()),
        allowed_token_ids=sometimes(some_tokens(int(rng.choice([2, 30]))), ()),
        bad_words=sometimes((*words, *((recent[-1] + 1, *word) for word in words)), ()),
    )


def assert_same(ours, theirs, num_top):
    np.testing.assert_array_equal(ours.token_ids, theirs.token_ids)
    for row in np.flatnonzero(num_top != NO_LOGPROBS):
        assert ours.ranks[row] == theirs.ranks[row]
        assert ours.logprobs[row] == pytest.approx(theirs.logprobs[row], abs=1e-4)
        top = row, slice(num_top[row])
        np.testing.assert_array_equal(ours.top_token_ids[top], theirs.top_token_ids[top])
        np.testing.assert_allclose(ours.top_logprobs[top], theirs.top_logprobs[top], atol=1e-4)


def compare_random_steps(vocab_size, num_slots, num_steps, widths):
    rng = np.random.default_rng(vocab_size)
    rigs = both(hard_logits(vocab_size))
    for _ in range(num_steps):
        tokens = rng.integers(40, size=rigs[0].tables.tokens.shape)
        lengths = rng.integers(1, 30, num_slots)
        lengths[0] = CONTEXT - 3
        counts = rng.choice([1, 1, 1, 2], num_slots)
        chunks = [Chunk(slot, lengths[slot] - 1, n, n) for slot, n in enumerate(counts)]
        specs = [random_spec(rng, tokens[slot, :n], vocab_size) for slot, n in enumerate(lengths)]
        num_top = rng.choice([NO_LOGPROBS] * len(widths) + widths, counts.sum()).astype(np.int32)
        targets = np.where(rng.random(counts.sum()) < 0.1, rng.choice([0, 9, vocab_size - 1]), -1)
        results = []
        for rig in rigs:
            rig.tables.tokens[:] = tokens
            batch = rig.batch(chunks)
            batch.new_samplers = list(enumerate(specs))
            batch.output_num_top, batch.output_targets = num_top, targets.astype(np.int32)
            rig.runner.submit(batch)
            results.append(rig.runner.collect())
        assert_same(*results, num_top)


@pytest.mark.usefixtures("narrow")
def test_any_settings_give_the_cpus_tokens_and_logprobs():
    compare_random_steps(700, num_slots=24, num_steps=2, widths=[0, 1, 20, 699])


def test_so_do_rows_of_several_full_scans():
    compare_random_steps(9001, num_slots=8, num_steps=1, widths=[5, 256])


def test_a_tiny_temperature_or_top_p_draws_the_best_token_in_half_precision():
    rows = np.zeros((KINDS, 64))
    rows[:, [7, 8]] = 39, 40  # over the temperature, far past the largest float16
    rig = Rig(given_logits(rows), SHAPE, CONTEXT, dtype=torch.float16)
    settings = [{"temperature": 1e-4}, {"temperature": 1e-5}, {"temperature": 2, "top_p": 1e-9}]
    batch = rig.batch([Chunk(slot, 0, 1) for slot in range(12)])
    batch.new_samplers = [(at, SamplerSpec(1, seed=at, **settings[at % 3])) for at in range(12)]
    assert rig.step(batch).token_ids.tolist() == [8] * 12


def test_a_token_that_is_still_on_the_device_counts_for_penalties_and_bad_words():
    rows = np.zeros((KINDS, 64))
    rows[:, [7, 8, 9]] = 3, 2, 1
    rig = Rig(given_logits(rows), SHAPE, CONTEXT, dtype=torch.bfloat16)
    first = rig.batch([Chunk(2, 0, 1), Chunk(0, 0, 1), Chunk(1, 0, 1)])
    first.new_samplers = [
        (0, SamplerSpec(1, presence_penalty=2.0)),
        (1, SamplerSpec(1, bad_words=((7, 7), (7, 8)))),
        (2, SamplerSpec(1, logit_bias=((9, 5.0),), bad_words=((7, 9),))),
    ]
    rig.runner.submit(first)
    rig.tables.tokens[:, 1] = PENDING_TOKEN
    rig.runner.submit(rig.batch([Chunk(0, 1, 1), Chunk(1, 1, 1), Chunk(2, 1, 1)]))
    assert rig.runner.collect().token_ids.tolist() == [9, 7, 7]
    assert rig.runner.collect().token_ids.tolist() == [8, 9, 9]

    # As after a rejected draft or a beam's turn, the host puts another token in that place.
    rig.tables.tokens[0, 1] = 8
    assert rig.step(rig.batch([Chunk(0, 1, 1)])).token_ids.tolist() == [7]


def test_a_grammars_mask_outranks_the_other_settings_and_leaves_logprobs_alone():
    rows = np.tile(-np.arange(70.0), (KINDS, 1))  # the lowest id that is left wins
    rig = Rig(given_logits(rows), SHAPE, CONTEXT, dtype=torch.bfloat16)
    cases = [
        (NO_MASK, SamplerSpec(1), 0),
        (0, SamplerSpec(1), 31),
        (1, SamplerSpec(1, temperature=1.0), 69),
        (0, SamplerSpec(1, allowed_token_ids=(3, 40)), 40),
        (0, SamplerSpec(0, bad_words=((0, 31),), min_tokens=5, end_token_ids=(32,)), 40),
        (0, SamplerSpec(0, allowed_token_ids=(3, 32), bad_words=((0, 32),)), 31),
        (0, SamplerSpec(1, allowed_token_ids=(3,), logit_bias=((32, 2.0),)), 32),
    ]
    masks, specs, expected = zip(*cases, strict=True)
    batch = rig.batch([Chunk(slot, 0, 1) for slot in range(len(cases))], num_top=1)
    batch.new_samplers = list(enumerate(specs))
    bits = np.stack([pack_bits(np.isin(np.arange(70), ids)) for ids in ([31, 32, 40], [69])])
    batch.masks = TokenMasks(np.array(masks, np.int32), bits)
    result = rig.step(batch)
    assert tuple(result.token_ids) == expected
    assert tuple(result.ranks - 1) == expected
    assert not result.top_token_ids.any()


def test_capped_and_broken_logits_give_valid_tokens_and_finite_logprobs():
    rows = hard_logits(300) * 8
    rig = Rig(given_logits(rows, cap=30.0), SHAPE, CONTEXT, dtype=torch.bfloat16)
    rig.tables.tokens[0, 0] = 5
    result = rig.step(rig.batch([Chunk(0, 0, 1)], SamplerSpec(1), num_top=3))
    exact = torch.tensor(rows[5]).bfloat16().double()
    expected = (30 * torch.tanh(exact / 30)).log_softmax(0).topk(3).values
    np.testing.assert_allclose(result.top_logprobs[0], expected, atol=1e-4)

    rows[:, 11], rows[:, 12] = np.inf, np.nan  # the product makes NaN of both
    for broken in (rows, np.full_like(rows, np.nan)):
        rig = Rig(given_logits(broken), SHAPE, CONTEXT, dtype=torch.bfloat16)
        spec = SamplerSpec(1, temperature=1.0, top_k=5, top_p=0.5)
        result = rig.step(rig.batch([Chunk(0, 0, 1)], spec, num_top=3))
        assert 0 <= result.token_ids[0] < 300
        assert np.isfinite([*result.logprobs, *result.top_logprobs[0]]).all()


def test_a_token_outside_the_vocabulary_never_reaches_the_device():
    rig = Rig(given_logits(np.zeros((KINDS, 64))), SHAPE, CONTEXT)
    with pytest.raises(ValueError, match="outside the vocabulary"):
        rig.step(rig.batch([Chunk(0, 0, 1)], SamplerSpec(1, logit_bias=((64, 1.0),))))
    rig.tables.tokens[1, 0] = 64
    with pytest.raises(ValueError, match="outside the vocabulary"):
        rig.step(rig.batch([Chunk(1, 0, 1)], SamplerSpec(1)))
    assert rig.step(rig.batch([Chunk(0, 0, 1)], SamplerSpec(1))).token_ids.tolist() == [0]
