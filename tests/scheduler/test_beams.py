"""Beam search in the engine, against transformers' over the toy model's logits."""

import functools

import pytest

from tests.scheduler.beam_oracle import beams_of, transformers_beams
from tests.scheduler.toy import (
    EOS,
    VOCAB_SIZE,
    Reference,
    Toy,
    ending_of,
    prompt,
    request,
    score,
)


@functools.cache
def logprobs_after(tokens):
    model = Reference((None,))
    return [model.feed(token) for token in tokens][-1]


@pytest.mark.parametrize("length_penalty", [0.0, 1.0, 2.0, -1.0])
@pytest.mark.parametrize("width", [2, 5])
@pytest.mark.parametrize(
    "params",
    [
        {},
        {"eos": (EOS,)},
        {"eos": (EOS,), "stop_token_ids": [3, 9, 20]},
        {"eos": (EOS,), "stop_token_ids": [3, 9], "min_tokens": 4},
        {"eos": (EOS,), "stop": ["a", "ef"]},
    ],
    ids=str,
)
def test_beams_are_those_of_transformers(params, width, length_penalty):
    search = request(
        0, prompt(6, width), max_tokens=10, n=width, beam=(width, length_penalty), **params
    )
    is_over = (lambda tokens: ending_of(search, tokens) is not None) if "stop" in params else None
    expected, scores = transformers_beams(search, logprobs_after, VOCAB_SIZE, is_over)
    (answer,) = Toy().run(search)
    assert beams_of(answer, length_penalty) == (expected, pytest.approx(scores, rel=1e-4))
    for choice in answer.choices.values():
        assert choice.ending == ending_of(search, choice.tokens)


def test_beams_share_the_prompt_and_compute_each_token_once():
    toy = Toy(caching=False)
    toy.engine.add(request(0, prompt(165), max_tokens=8, beam=(4, 1.0)))
    for _ in range(7):
        toy.step()
        assert toy.blocks.live_blocks == 10 + 4
    toy.run()
    assert toy.tokens_computed == 165 + 4 * 7


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"max_num_seqs": 2}, {"num_blocks": 3}])
def test_more_beams_than_slots_or_blocks_give_the_same_result(scarce, overlaps):
    search = request(0, prompt(30), max_tokens=18, n=3, beam=(3, 1.0), logprobs=2)
    assert Toy(max_model_len=48, overlaps=overlaps, **scarce).run(search) == Toy().run(search)


def test_each_token_of_a_beam_has_its_logprobs():
    (answer,) = Toy().run(request(0, prompt(6), max_tokens=7, n=3, beam=(3, 1.0), logprobs=8))
    for choice in answer.choices.values():
        assert choice.scores == [
            score(logprobs_after((*prompt(6), *choice.tokens[:index])), token, 8)
            for index, token in enumerate(choice.tokens)
        ]


def test_a_width_above_the_vocabulary_still_ends_every_choice():
    width = VOCAB_SIZE + 8
    (answer,) = Toy().run(request(0, prompt(6), max_tokens=1, n=width, beam=(width, 1.0)))
    lengths = [len(answer.choices[index].tokens) for index in range(width)]
    assert lengths == [1] * VOCAB_SIZE + [0] * 8
