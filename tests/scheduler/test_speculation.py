"""Drafts on the toy model: what is proposed, what is counted, and when drafting is left alone."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide import _blocks
from ebbtide.scheduler.spec_decode.costs import StepCosts
from tests.scheduler.drafting import Drafting, DraftingToy
from tests.scheduler.toy import PIECES, STATE, prompt, request, solo


def positions_computed(toy):
    return max(start + count for step in toy.runner.steps for _, start, count in step)


class ModelledClock:
    """A step takes the longer of reading the weights and of its rows' arithmetic."""

    def __init__(self, rows_per_read=8, draft_size=0.05):
        self.rows_per_read = rows_per_read
        self.draft_size = draft_size
        self.toy = None
        self._totals = defaultdict(lambda: [0.0])  # by runner, after each of its steps

    def __call__(self):
        toy = self.toy
        return self._seconds(toy.runner) + self.draft_size * self._seconds(toy.draft_runner)

    def _seconds(self, runner):
        if runner is None:
            return 0
        totals = self._totals[runner]
        for step in runner.steps[len(totals) - 1 :]:
            rows = sum(count for _, _, count in step)
            totals.append(totals[-1] + max(1, rows / self.rows_per_read))
        return totals[-1]


def modelled_run(drafting, requests, **machine):
    clock = ModelledClock(**machine)
    clock.toy = DraftingToy(drafting, clock, num_blocks=2048, max_num_seqs=64)
    clock.toy.run(*requests)
    return clock.toy, clock()


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_model_that_drafts_for_itself_is_always_right(mode, overlaps):
    """So its KV, its noise and its penalties are right, through forks, hits and preemption."""
    toy = DraftingToy(
        Drafting("draft_model", draft_budget=16),
        windows=(None, 20),
        preemption_mode=mode,
        overlaps=overlaps,
    )
    params = {"max_tokens": 40, "temperature": 1.0, "frequency_penalty": 0.5, "logprobs": 2}
    requests = [request(i, prompt(35 + i), seed=i, n=1 + i, **params) for i in range(3)]
    for each in requests:
        toy.engine.add(each)
    for _ in range(8):
        toy.step()
    toy.engine.preempt_all()
    toy.run()
    assert [toy.answers[i] for i in range(3)] == [solo(each, (None, 20)) for each in requests]
    assert toy.counts.num_accepted_tokens == toy.counts.num_draft_tokens > 120


@pytest.mark.parametrize("windows", [(None,), (None, STATE)])
def test_one_sequences_drafts_leave_the_steps_of_the_others_overlapped(windows):
    toy = DraftingToy(Drafting("ngram", shortest_ngram=4), overlaps=True, windows=windows)
    sampled = {"max_tokens": 40, "temperature": 2.0}
    requests = [request(i, prompt(12, i), seed=i, **sampled) for i in range(1, 7)]
    requests.append(request(0, prompt(12), max_tokens=50, frequency_penalty=-2.0))  # it repeats
    assert toy.run(*requests) == [solo(each, windows) for each in requests]
    assert toy.counts.num_accepted_tokens > 20
    assert len(toy.runner.steps) == 40
    assert toy.front.num_overlapped == 39


def test_the_counts_add_up_to_the_tokens_made():
    toy = DraftingToy(Drafting("draft_model", wrong_one_in=3))
    toy.run(request(0, prompt(10), max_tokens=100))
    counts, steps = toy.counts, toy.runner.steps
    assert len(steps) + counts.num_accepted_tokens == 100
    assert counts.num_draft_tokens == sum(step[0][2] - 1 for step in steps[1:])
    assert counts.num_drafts == sum(step[0][2] > 1 for step in steps[1:])
    assert counts.accepted_by_position == sorted(counts.accepted_by_position, reverse=True)
    assert 0 < counts.num_accepted_tokens < counts.num_draft_tokens


@pytest.mark.parametrize("ending", ["max_tokens", "context", "stop_token_ids", "eos", "stop"])
def test_no_draft_runs_past_the_end(ending):
    whole = solo(request(0, prompt(10), max_tokens=22)).choices[0].tokens
    last = next(i for i in range(7, 22) if whole[i] not in whole[:i] and whole[i] > 9)
    params = {
        "max_tokens": {"max_tokens": last + 1},
        "context": {},
        "stop_token_ids": {"stop_token_ids": [whole[last]]},
        "eos": {"eos": (whole[last],)},
        "stop": {"stop": [PIECES[whole[last]].decode()]},
    }[ending]
    asked = request(0, prompt(10), **{"max_tokens": 22} | params)
    toy = DraftingToy(Drafting("draft_model", max_draft=30), max_model_len=32)
    (answer,) = toy.run(asked)
    assert answer == solo(asked)
    assert len(toy.runner.steps) == 2
    assert positions_computed(toy) == 10 + len(answer.choices[0].tokens) - 1


def test_a_draft_models_prompt_is_cached_by_salt():
    toy = DraftingToy(Drafting("draft_model"))
    first_starts = []
    for index, salt in enumerate([None, None, "salt"]):
        toy.draft_runner.steps.clear()
        toy.run(request(index, prompt(50), max_tokens=5, salt=salt))
        first_starts.append(toy.draft_runner.steps[0][0][1])
    assert first_starts == [0, 48, 0]


def test_a_draft_gives_up_its_blocks_before_any_sequence_does():
    toy = DraftingToy(Drafting("draft_model"), num_blocks=13)
    requests = [request(i, prompt(8, i), max_tokens=110) for i in range(2)]
    assert toy.run(*requests) == list(map(solo, requests))
    assert toy.engine.stats().num_preemptions == 0
    assert 0 < toy.counts.num_accepted_tokens < 150


def test_a_failed_draft_pass_leaves_the_engine_usable():
    toy = DraftingToy(Drafting("draft_model"))
    toy.engine.add(request(0, prompt(20), max_tokens=20))
    toy.step()
    toy.draft_runner.submit = lambda batch: 1 / 0
    with pytest.raises(ZeroDivisionError):
        toy.step()
    del toy.draft_runner.submit
    again = request(1, prompt(20), max_tokens=20)
    assert toy.run(again) == [solo(again)]


def test_drafts_are_long_when_they_are_right_and_rows_are_cheap():
    requests = [request(0, prompt(20), max_tokens=120)]
    _, plain = modelled_run(None, requests)
    _, drafting = modelled_run(Drafting("draft_model", 7, adaptive=True), requests)
    assert drafting < plain / 3


@pytest.mark.parametrize(
    ("drafting", "batch_size", "draft_size"),
    [
        (Drafting("draft_model", 8, adaptive=True, wrong_one_in=1), 1, 0.05),
        (Drafting("draft_model", 8, adaptive=True, wrong_one_in=3), 1, 0.9),
        (Drafting("ngram", 8, adaptive=True), 8, 0),
        (Drafting("ngram", 8, adaptive=True), 64, 0),
        (Drafting("draft_model", 8, adaptive=True, wrong_one_in=4), 64, 0.05),
    ],
    ids=["wrong draft", "dear draft", "chance matches", "busy n-grams", "busy draft"],
)
def test_drafting_that_does_not_pay_is_given_up(drafting, batch_size, draft_size):
    length = 240 // batch_size + 8
    requests = [request(i, prompt(8, i), max_tokens=length) for i in range(batch_size)]
    _, plain = modelled_run(None, requests)
    toy, seconds = modelled_run(drafting, requests, draft_size=draft_size)
    assert seconds < 1.03 * plain
    if batch_size == 64 and toy.draft_runner:
        assert len({slot for step in toy.draft_runner.steps for slot, _, _ in step}) <= 1


@pytest.mark.parametrize("per_row", [0.08, 0.4])
def test_a_rows_price_is_learnt_through_noise_and_a_pause(per_row):
    random, costs = np.random.default_rng(0), StepCosts()
    for step in range(120):
        rows = int(random.integers(1, 8))
        seconds = (1 + per_row * (rows - 1)) * random.uniform(0.95, 1.05)
        costs.observe_decode(1, rows, 50 if step in (0, 30) else seconds)
    assert costs.price(1) == pytest.approx((1, per_row), rel=0.2)
    assert costs.price(16) is None


@given(
    tokens=st.lists(st.integers(0, 3), min_size=2, max_size=30),
    shortest=st.integers(1, 3),
    extra=st.integers(0, 4),
    stride=st.integers(1, 5),
)
def test_the_index_finds_the_longest_earlier_occurrence(tokens, shortest, extra, stride):
    def common(source, length):
        pairs = zip(tokens[:source][::-1], tokens[:length][::-1], strict=False)
        return next((i for i, (a, b) in enumerate(pairs) if a != b), source)

    longest, results = shortest + extra, np.zeros((2, 1), np.int32)
    indexes = _blocks.NgramIndexes(np.array([tokens], np.int32), results, shortest, longest)
    for length in range(1, len(tokens) + 1, stride):
        found = indexes.match(np.zeros(1, np.int32), np.array([length], np.int32))
        best = min(longest, max((common(source, length) for source in range(length)), default=0))
        source, match_length = results[:, 0].tolist()
        assert found == (best >= shortest)
        if found:
            assert source < length
            assert match_length == common(source, length) >= best


def test_the_index_follows_a_copy_through_a_long_and_repetitive_text():
    text = np.random.default_rng(0).integers(0, 6, 3000, np.int32)
    text[100:102] = 7  # where the copy is picked up
    tokens = np.concatenate([text, text[100:]])[None]
    results = np.zeros((2, 1), np.int32)
    indexes = _blocks.NgramIndexes(tokens, results, 2, 16)
    for length in range(10, tokens.shape[1], 2):
        indexes.match(np.zeros(1, np.int32), np.array([length], np.int32))
        assert length < 3002 or results[0, 0] == length - 2900
