"""Prefix hits for a toy model with recurrent state: where checkpoints go, and what gives way."""

import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebbtide.kv_cache.manager import BlockManager
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from tests.scheduler import schedules
from tests.scheduler.drafting import Drafting, DraftingToy
from tests.scheduler.toy import STATE, VOCAB_SIZE, Toy, prompt, request, solo

HYBRID = (None, STATE)
any_groups = pytest.mark.parametrize("groups", [HYBRID, (STATE,), (24, STATE)], ids=str)


def hybrid(groups=HYBRID, drafting=None, **options):
    options = {"num_blocks": 1024, "num_states": 64, "max_model_len": 1024} | options
    return DraftingToy(drafting, windows=groups, **options)


def joined(*parts):
    return np.concatenate(parts)


def ask(toy, tokens, max_tokens=1, **options):
    """Returns the tokens of the prompt that were cached, and the output."""
    asked = request(len(toy.answers), tokens, max_tokens=max_tokens, **options)
    (answer,) = toy.run(asked)
    assert answer == solo(asked, toy.runner.groups)
    return answer.num_cached_tokens, answer.choices[0].tokens


def cached(toy, tokens, **options):
    return ask(toy, tokens, **options)[0]


def num_checkpoints(toy):
    return toy.engine.stats().states.num_checkpoints


@any_groups
@pytest.mark.parametrize("length", [17, 96, 97, 111])
def test_the_same_prompt_again_computes_only_its_last_block(groups, length):
    toy = hybrid(groups)
    assert cached(toy, prompt(length)) == 0
    assert cached(toy, prompt(length)) == (length - 1) // 16 * 16


@any_groups
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("method", [None, "mtp", "draft_model"])
def test_a_prompt_that_extends_an_earlier_one_computes_what_is_new(groups, method, overlaps):
    drafting = method and Drafting(method, max_draft=20, wrong_one_in=9)
    toy = hybrid(groups, drafting, overlaps=overlaps, max_num_batched_tokens=50)
    history = prompt(70)
    for turn, max_tokens in enumerate([1, 30, 49, 64, 100, 77]):
        known = len(history) if turn else 0
        history = joined(history, prompt(5 + 7 * turn, seed=1 + turn))
        hit, output = ask(toy, history, max_tokens)
        assert known - 64 <= hit <= known
        history = joined(history, output)
    assert method is None or toy.counts.num_accepted_tokens > 100


def test_an_output_keeps_one_checkpoint_however_long_it_is():
    toy = hybrid()
    _, output = ask(toy, prompt(40), 300)
    assert num_checkpoints(toy) == 2
    assert cached(toy, joined(prompt(40), output)) == 336


def test_a_turn_that_drops_earlier_thinking_starts_from_the_named_place():
    toy = hybrid()
    history = prompt(100)
    for turn in range(1, 6):
        known = len(history) - 30 if turn > 1 else 0
        history = joined(history, prompt(40, seed=turn))
        thinking = prompt(90, seed=20 + turn)
        hit = cached(toy, joined(history, thinking), checkpoints=(100, len(history)))
        assert hit == known // 16 * 16
        history = joined(history, prompt(30, seed=10 + turn))


@any_groups
@pytest.mark.parametrize("checkpoints", [(), (200,)])
@pytest.mark.parametrize("budget", [64, 2048])
def test_eight_conversations_compute_their_system_prompt_once(groups, checkpoints, budget):
    toy = hybrid(groups, max_num_batched_tokens=budget)
    prompts = [joined(prompt(200), prompt(90, seed=1 + index)) for index in range(8)]
    asked = [request(*each, max_tokens=1, checkpoints=checkpoints) for each in enumerate(prompts)]
    assert toy.run(*asked) == [solo(each, groups) for each in asked]
    assert toy.tokens_computed == 192 + 8 * 98


@any_groups
def test_a_place_where_two_prompts_parted_is_a_hit_for_the_third(groups):
    toy = hybrid(groups)
    hits = [cached(toy, joined(prompt(200), prompt(90, seed))) for seed in (1, 2, 3, 4)]
    assert hits == [0, 0, 192, 192]
    assert toy.engine.stats().states.missed_tokens == 192


def test_a_long_prompt_has_checkpoints_along_it():
    toy = hybrid()
    cached(toy, prompt(900))
    assert cached(toy, joined(prompt(600), prompt(9, seed=1))) == 512


def test_those_along_a_prompt_leave_the_last_room_to_the_one_at_its_end():
    toy = hybrid(num_states=3, max_num_batched_tokens=1024)
    cached(toy, prompt(900))
    assert cached(toy, prompt(900)) == 896


def test_a_hit_needs_the_keys_and_values_too():
    toy = hybrid(num_blocks=8)
    cached(toy, prompt(100))
    cached(toy, prompt(120, seed=1))
    assert num_checkpoints(toy) == 2
    assert cached(toy, prompt(100)) == 0


@any_groups
def test_checkpoints_obey_salts_and_resets(groups):
    toy = hybrid(groups)
    hits = [cached(toy, prompt(100), salt=salt) for salt in ("a", "b", None, "a")]
    assert hits == [0, 0, 0, 96]
    toy.engine.add(request(100, prompt(100, seed=1), max_tokens=100))
    toy.step()
    toy.engine.reset_prefix_cache()
    toy.run()
    assert num_checkpoints(toy) == 0
    assert cached(toy, prompt(100), salt="a") == 0
    assert toy.engine.stats().states.missed_tokens == 0


def test_without_prefix_caching_a_sequence_has_one_state_and_no_more():
    toy = hybrid(caching=False)
    ask(toy, prompt(300), 100, checkpoints=(100,))
    assert list(toy.runner.memory[-1]) == [0]


@pytest.mark.parametrize(
    "options", [{"n": 4}, {"n": 2, "beam": (4, 1.0)}], ids=["choices", "beams"]
)
def test_branches_compute_the_prompt_once(options):
    toy = hybrid()
    toy.run(request(0, prompt(100), max_tokens=60, temperature=1, **options))
    assert toy.tokens_computed == 100 + 4 * 59
    assert num_checkpoints(toy) == (1 if "beam" in options else 5)


@pytest.mark.parametrize(("mode", "computed_again"), [("swap", 0), ("recompute", 11)])
def test_a_preempted_sequence_goes_on_from_its_state_or_its_last_checkpoint(mode, computed_again):
    toy = hybrid(preemption_mode=mode)
    toy.engine.add(asked := request(0, prompt(40), max_tokens=150))
    for _ in range(100):
        toy.step()
    toy.engine.preempt_all()
    toy.run()
    assert toy.answers[0] == solo(asked, HYBRID)
    assert toy.tokens_computed == 189 + computed_again


def test_with_room_for_one_state_a_sequence_takes_its_checkpoint_over():
    toy = hybrid(num_states=2)
    cached(toy, prompt(100))
    toy.engine.add(request(100, prompt(9, seed=1), max_tokens=20))
    toy.step()
    assert cached(toy, joined(prompt(100), prompt(20, seed=2))) == 96
    assert len(toy.runner.steps[2]) == 2


def test_an_overload_does_not_cost_the_system_prompt_its_checkpoint():
    toy = hybrid(num_states=4)
    prompts = [joined(prompt(200), prompt(20, seed=1 + index)) for index in range(24)]
    answers = toy.run(*(request(i, each, max_tokens=3 + i % 7) for i, each in enumerate(prompts)))
    assert [answer.num_cached_tokens for answer in answers] == [0] + 23 * [192]


def test_the_checkpoint_that_a_conversation_has_left_behind_gives_way_first():
    toy = hybrid(num_states=4)
    start = time.monotonic()
    cached(toy, prompt(100, seed=1))
    cached(toy, prompt(100))
    cached(toy, prompt(200))
    time.sleep(time.monotonic() - start)  # the oldest is now at most twice as old as any other
    cached(toy, prompt(100, seed=2))
    kept = [prompt(100, seed=1), prompt(200), prompt(100, seed=2)]
    assert [cached(toy, each) for each in kept] == [96, 192, 96]
    assert cached(toy, prompt(100)) == 0


def test_a_checkpoint_does_not_age_while_its_request_runs():
    toy = hybrid(num_states=6)
    toy.engine.add(request(0, prompt(100), max_tokens=300))
    for seed in range(1, 9):
        toy.engine.add(request(seed, prompt(20, seed), max_tokens=1))
        for _ in range(30):
            toy.step()
    toy.run()
    assert cached(toy, prompt(100)) == 96
    assert cached(toy, prompt(20, seed=1)) == 0


class OneBudget(Toy):
    """KV and states come out of `num_blocks` bytes. A KV block takes 1, and a state 8."""

    def __init__(self, blocks_per_page=(1, 1), **options):
        self.layouts = [
            PageLayout(size, count, size * count)
            for size, count in zip((1, 8), blocks_per_page, strict=True)
        ]
        super().__init__(windows=HYBRID, **options)

    def make_blocks(self, num_blocks, specs, store, **options):
        self.ledger = Ledger(num_blocks, background=False)
        pools = [
            PagePool(self.ledger, layout, ttl=600, reserve_bytes=0, simulated=True)
            for layout in self.layouts
        ]
        return BlockManager(pools, specs, store, **options)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    requests=schedules.requests(VOCAB_SIZE),
    scheduling=schedules.scheduler_settings(),
    states_per_page=st.sampled_from([1, 2]),
    spare_bytes=st.sampled_from([0, 4, 8, 12, 28]),
    overlaps=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_room_for_one_whole_sequence_is_enough_for_any_load(
    requests, scheduling, states_per_page, spare_bytes, overlaps, seed
):
    context = schedules.MAX_MODEL_LEN
    budget = context // 16 + 8 * states_per_page + spare_bytes
    options = {"num_blocks": budget, "max_model_len": context, "overlaps": overlaps}
    toy = OneBudget((4, states_per_page), **options, **scheduling)
    schedules.disturb(toy, requests, seed)  # which fails if the engine stalls
    for each in requests:
        assert each.beam or toy.answers[each.request_id] == solo(each, HYBRID)


def test_checkpoints_give_way_to_keys_and_values_and_then_expire():
    toy = OneBudget(num_blocks=64, max_model_len=1024)
    for seed in range(5):
        cached(toy, prompt(20, seed))
    assert num_checkpoints(toy) == 5
    ask(toy, prompt(56 * 16 - 1, seed=9))
    assert num_checkpoints(toy) == 0
    assert toy.engine.stats().num_preemptions == 0
    cached(toy, prompt(20))
    toy.ledger.settle(after=590)
    assert num_checkpoints(toy) == 1
    toy.ledger.settle(after=610)
    assert (num_checkpoints(toy), toy.ledger.used) == (0, 0)


@pytest.mark.parametrize("method", ["draft_model", "mtp"])
@pytest.mark.parametrize("mode", ["recompute", "swap"])
def test_a_model_that_drafts_for_itself_is_always_right(method, mode):
    """So the state that guesses start from is right, through forks, hits and preemption."""
    toy = hybrid(drafting=Drafting(method, draft_budget=16), preemption_mode=mode)
    asked = [
        request(i, prompt(35 + i), n=1 + i, max_tokens=60, temperature=1, seed=i) for i in range(3)
    ]
    for each in asked:
        toy.engine.add(each)
    for _ in range(8):
        toy.step()
    toy.engine.preempt_all()
    toy.run()
    assert [toy.answers[i] for i in range(3)] == [solo(each, HYBRID) for each in asked]
    assert toy.counts.num_accepted_tokens == toy.counts.num_draft_tokens > 200
