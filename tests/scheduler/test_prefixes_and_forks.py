"""Work that is shared: cached prefixes, prefixes that arrive together, and `n > 1`."""

import numpy as np
import pytest

from tests.scheduler.toy import Toy, prompt, request, solo


def test_a_repeated_prompt_computes_only_its_last_block():
    toy = Toy()
    (first,), (second,) = (toy.run(request(index, prompt(100), max_tokens=3)) for index in (0, 1))
    assert first == second
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 96)
    stats = toy.engine.stats()
    assert (stats.prefix_cache_queries, stats.prefix_cache_hits) == (200, 96)
    assert (stats.prompt_tokens, stats.generation_tokens) == (200, 6)


def test_a_prompt_of_whole_blocks_recomputes_the_block_whose_logits_are_needed():
    toy = Toy()
    toy.run(request(0, prompt(64), max_tokens=3))
    again = request(1, prompt(64), max_tokens=3)
    assert toy.run(again) == [solo(again)]
    assert toy.answers[1].num_cached_tokens == 48


def test_the_next_turn_of_a_chat_hits_the_generated_tokens():
    toy = Toy()
    (turn,) = toy.run(request(0, prompt(20), max_tokens=45))
    following = request(1, [*prompt(20), *turn.choices[0].tokens, 3, 4], max_tokens=5)
    assert toy.run(following) == [solo(following)]
    assert toy.answers[1].num_cached_tokens == 64


def test_another_salt_and_a_reset_cache_hit_nothing():
    toy = Toy()
    for index, salt in enumerate(["a", "b", None, "a"]):
        toy.run(request(index, prompt(40), max_tokens=1, salt=salt))
    toy.engine.reset_prefix_cache()
    toy.run(request(4, prompt(40), max_tokens=1, salt="a"))
    assert [toy.answers[index].num_cached_tokens for index in range(5)] == [0, 0, 0, 32, 0]


@pytest.mark.parametrize("budget", [2048, 16, 5])
def test_a_cached_prompt_is_still_scored_at_every_position(budget):
    toy = Toy(max_num_batched_tokens=budget)
    for index in (0, 1):
        scored = request(index, prompt(3 * 16 + 5), max_tokens=2, prompt_logprobs=2, logprobs=2)
        assert toy.run(scored) == [solo(scored)]
        assert len(toy.answers[index].prompt_scores) == 52


def test_a_hit_that_is_evicted_while_its_request_waits_is_not_used():
    toy = Toy(num_blocks=12, max_model_len=192, max_num_seqs=1)
    toy.run(request(0, prompt(64), max_tokens=1))
    grower = request(1, prompt(20, 1), max_tokens=170)
    late = request(2, prompt(70), max_tokens=10)
    assert toy.run(grower, late) == [solo(grower), solo(late)]
    assert toy.answers[2].num_cached_tokens == 0


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("budget", [2048, 40])
def test_requests_that_arrive_together_compute_their_prefix_once(budget, overlaps):
    toy = Toy(max_num_batched_tokens=budget, overlaps=overlaps)
    requests = [
        request(index, np.concatenate([prompt(96), prompt(5, 1 + index)]), max_tokens=4)
        for index in range(6)
    ]
    assert toy.run(*requests) == [solo(each) for each in requests]
    assert toy.tokens_computed == 96 + 6 * (5 + 3)


def test_a_request_that_waits_for_a_prefix_holds_nobody_up():
    toy = Toy()
    for index, seed in enumerate([0, 0, 1]):
        toy.engine.add(request(index, prompt(40, seed), max_tokens=4))
    toy.step()
    assert toy.start_order == [0, 2]


@pytest.mark.parametrize("caching", [True, False])
def test_eight_choices_hold_one_copy_of_the_prompt(caching):
    toy = Toy(caching=caching)
    eight = request(0, prompt(165), max_tokens=6, n=8, temperature=1, seed=1, logprobs=1)
    toy.engine.add(eight)
    toy.step()
    toy.step()
    assert toy.blocks.live_blocks == 10 + 8
    toy.run()
    assert toy.answers[0] == solo(eight)
    assert toy.tokens_computed == 165 + 8 * 5
    assert len({tuple(choice.tokens) for choice in toy.answers[0].choices.values()}) == 8


@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"max_num_seqs": 3}, {"num_blocks": 4}])
def test_more_choices_than_slots_or_blocks_still_complete(scarce):
    many = request(0, prompt(37), max_tokens=27, n=7, temperature=1, seed=1)
    assert Toy(max_model_len=64, **scarce).run(many) == [solo(many)]


def test_unseeded_copies_differ_and_follow_the_engines_seed():
    def texts(seed):
        copies = [request(index, prompt(9), max_tokens=12, temperature=1) for index in range(6)]
        return [tuple(answer.choices[0].tokens) for answer in Toy(seed=seed).run(*copies)]

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1)}) == 12
