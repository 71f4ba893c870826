"""What each step computes: batching, chunking, order, preemption, lookahead and overlap."""

import pytest

from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.scheduler.waiting import PATIENCE
from ebbtide.types.errors import InvalidRequestError, SettingsError
from tests.scheduler.toy import Toy, prompt, request, solo


def counts(toy):
    return [[count for _, _, count in step] for step in toy.runner.steps]


def crowd(count=8, **params):
    return [
        request(index, prompt(20, index), max_tokens=80, temperature=index % 2, seed=5, **params)
        for index in range(count)
    ]


def test_a_long_prompt_is_chunked_around_running_requests():
    toy = Toy(max_num_batched_tokens=32)
    toy.engine.add(request(0, prompt(4), max_tokens=6))
    toy.step()
    toy.run(request(1, prompt(70, 1), max_tokens=2))
    assert counts(toy) == [[4], [1, 31], [1, 31], [1, 8], [1, 1], [1]]


def test_without_chunked_prefill_a_prompt_waits_for_a_step_that_holds_it():
    toy = Toy(max_model_len=100, max_num_batched_tokens=100, enable_chunked_prefill=False)
    toy.run(*(request(index, prompt(60, index), max_tokens=2) for index in range(2)))
    assert counts(toy) == [[60], [1, 60], [1]]


def test_without_chunked_prefill_the_budget_must_hold_the_context():
    assert SchedulerSettings(enable_chunked_prefill=False).token_budget(8192) == 8192
    with pytest.raises(SettingsError, match=r"512.*8,192"):
        SchedulerSettings(max_num_batched_tokens=512, enable_chunked_prefill=False).token_budget(
            8192
        )


@pytest.mark.parametrize(("length", "max_tokens"), [(200, 1), (100, 100), (0, 1), (4, None)])
def test_a_request_that_could_never_run_is_refused_and_costs_others_nothing(length, max_tokens):
    toy = Toy(num_blocks=8, max_model_len=128)
    with pytest.raises(InvalidRequestError, match="128"):
        toy.engine.add(request(0, prompt(length), max_tokens=max_tokens))
    fitting = request(1, prompt(100), max_tokens=28)
    assert toy.run(fitting) == [solo(fitting)]


@pytest.mark.parametrize("mode", ["recompute", "swap"])
@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_give_the_same_tokens(mode, caching):
    toy = Toy(num_blocks=16, preemption_mode=mode, caching=caching)
    requests = crowd(frequency_penalty=0.5)
    assert toy.run(*requests) == [solo(each) for each in requests]
    assert toy.engine.stats().num_preemptions > 0
    if mode == "swap":
        assert toy.tokens_computed == 8 * 99, "swapping computes nothing twice"


def test_full_swap_falls_back_to_recomputation():
    toy = Toy(num_blocks=16, preemption_mode="swap", swap_blocks=3, caching=False)
    requests = crowd()
    assert toy.run(*requests) == [solo(each) for each in requests]
    assert toy.runner.num_swapped_out > 0
    assert toy.tokens_computed > 8 * 99


def test_first_come_is_first_served_whatever_the_priority():
    toy = Toy(max_num_seqs=1)
    toy.run(*(request(index, prompt(4), max_tokens=2, priority=-index) for index in range(4)))
    assert toy.start_order == [0, 1, 2, 3]


def test_requests_that_arrive_together_are_served_strictly_by_priority():
    toy = Toy(max_num_seqs=1, scheduling_policy="priority")
    count = 3 * PATIENCE
    toy.run(*(request(index, prompt(2), max_tokens=1, priority=-index) for index in range(count)))
    assert toy.start_order == list(range(count))[::-1]


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("scarce", [{"max_num_seqs": 1}, {"num_blocks": 4}])
def test_an_urgent_request_displaces_a_running_one(scarce, overlaps):
    toy = Toy(scheduling_policy="priority", max_model_len=64, overlaps=overlaps, **scarce)
    patient = request(0, prompt(40), max_tokens=20, priority=5)
    urgent = request(1, prompt(40, 1), max_tokens=2)
    toy.engine.add(patient)
    toy.step()
    toy.engine.add(urgent)
    for _ in range(4):
        toy.step()
    assert toy.answers[1] == solo(urgent)
    toy.run()
    assert toy.answers[0] == solo(patient)


@pytest.mark.parametrize("overlaps", [False, True])
def test_only_a_more_urgent_request_passes_a_long_prompt_that_takes_the_whole_budget(overlaps):
    toy = Toy(scheduling_policy="priority", max_num_batched_tokens=16, overlaps=overlaps)
    long = request(0, prompt(200), max_tokens=2, priority=5)
    equal = request(1, prompt(10, 1), max_tokens=2, priority=5)
    urgent = request(2, prompt(10, 2), max_tokens=2)
    toy.engine.add(long)
    toy.step()
    assert toy.run(equal, urgent) == [solo(equal), solo(urgent)]
    assert counts(toy)[:4] == [[16], [10, 6], [1, 15], [16]]
    assert toy.start_order == [2, 0, 1]
    assert toy.answers[0] == solo(long)


def test_a_displaced_sequence_leaves_its_share_of_the_budget_to_the_urgent_one():
    whole_prompts = {"enable_chunked_prefill": False, "max_num_batched_tokens": 48}
    toy = Toy(scheduling_policy="priority", max_num_seqs=1, max_model_len=48, **whole_prompts)
    toy.engine.add(request(0, prompt(4), max_tokens=9, priority=5))
    toy.step()
    urgent = request(1, prompt(48, 1), max_tokens=0, prompt_logprobs=0)
    assert toy.run(urgent) == [solo(urgent)]


def test_a_flood_of_urgent_requests_starves_nobody():
    toy = Toy(max_num_seqs=2, scheduling_policy="priority")
    patient = request(0, prompt(20), max_tokens=30, priority=10**9)
    toy.engine.add(patient)
    for index in range(1, 4 * PATIENCE):
        toy.engine.add(request(2 * index, prompt(3), max_tokens=2))
        toy.engine.add(request(2 * index + 1, prompt(3), max_tokens=2))
        toy.step()
    assert toy.engine.num_waiting > PATIENCE
    assert toy.answers[0] == solo(patient)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("steps", range(0, 40, 3))
def test_abort_frees_everything_in_every_state(steps, overlaps):
    toy = Toy(num_blocks=8, max_num_batched_tokens=16, preemption_mode="swap", overlaps=overlaps)
    survivor = request(0, prompt(30), max_tokens=60)
    toy.engine.add(survivor)
    toy.engine.add(request(1, prompt(45, 1), max_tokens=70, n=2, prompt_logprobs=1))
    for _ in range(steps):
        toy.step()
    toy.engine.abort(1)
    toy.engine.abort(1)
    toy.engine.abort(99)
    toy.run()
    assert [toy.answers[1].choices[index].ending[0] for index in (0, 1)] == ["abort", "abort"]
    assert toy.answers[0] == solo(survivor)


def test_a_request_waits_while_the_budget_has_no_room_for_it():
    toy = Toy()
    only = request(0, prompt(20), max_tokens=6)
    toy.blocks.set_share(0)
    toy.engine.add(only)
    toy.step()
    assert toy.engine.stalled
    toy.blocks.set_share(None)
    toy.run()
    assert toy.answers[0] == solo(only)


def test_a_lone_sequence_that_is_refused_memory_waits_and_loses_nothing():
    toy = Toy(max_model_len=300)
    growing = request(1, prompt(250), max_tokens=16)
    toy.blocks.set_share(16)  # one page of 16 blocks
    toy.engine.add(growing)
    for _ in range(12):
        toy.step()
    assert toy.engine.stalled
    assert toy.engine.num_running == 1
    toy.blocks.set_share(None)
    toy.run()
    assert toy.answers[1] == solo(growing)
    assert toy.tokens_computed == 265


def test_nothing_starts_while_the_engine_is_not_admitting():
    toy = Toy()
    requests = crowd(3)
    for each in requests:
        toy.engine.add(each)
    toy.step()
    toy.engine.admitting = False
    toy.engine.preempt_all()
    toy.step()
    assert (toy.engine.stalled, toy.engine.num_waiting, toy.blocks.live_blocks) == (True, 3, 0)
    toy.engine.admitting = True
    toy.run()
    assert [toy.answers[index] for index in range(3)] == [solo(each) for each in requests]


def test_lookahead_slots_are_reserved_but_never_past_the_last_token():
    held = {}
    for max_tokens in (10, 100):
        toy = Toy(num_lookahead_slots=40)
        toy.engine.add(request(0, prompt(10), max_tokens=max_tokens))
        toy.step()
        held[max_tokens] = toy.blocks.live_blocks
    assert held == {10: 2, 100: 4}


def test_lookahead_is_rolled_back_before_anyone_is_preempted():
    toy = Toy(num_blocks=6, num_lookahead_slots=64)
    toy.engine.add(request(0, prompt(4), max_tokens=90))
    toy.engine.add(request(1, prompt(4, 1), max_tokens=30))
    toy.run()
    assert toy.engine.stats().num_preemptions == 0


@pytest.mark.parametrize(("streams", "sizes"), [(True, [1] * 10), (False, [1, 4, 4, 1])])
def test_multi_step_streams_each_step_or_each_decision(streams, sizes):
    toy = Toy(num_scheduler_steps=4, multi_step_stream_outputs=streams)
    toy.engine.add(request(0, prompt(5), max_tokens=10))
    assert [len(toy.step().token_ids) for _ in sizes] == sizes
    assert not toy.engine.has_work


@pytest.mark.parametrize("overlaps", [False, True])
def test_multi_step_gives_no_token_past_a_stop(overlaps):
    tokens = solo(request(0, prompt(5), max_tokens=30)).choices[0].tokens
    toy = Toy(num_scheduler_steps=16, multi_step_stream_outputs=False, overlaps=overlaps)
    requests = [request(at, prompt(5), max_tokens=30, stop_token_ids=[tokens[at]]) for at in (3, 6)]
    assert toy.run(*requests) == [solo(each) for each in requests]


def test_an_overlapping_runner_gets_each_step_before_the_last_is_collected():
    toy = Toy(overlaps=True)
    requests = crowd(2)
    assert toy.run(*requests) == [solo(each) for each in requests]
    assert toy.front.num_pending_seen == 2 * 79
    assert toy.tokens_computed == 2 * 99


def test_a_slot_is_not_reused_while_an_uncollected_step_holds_it():
    toy = Toy(overlaps=True, max_num_seqs=1, num_blocks=2)
    toy.engine.add(request(0, prompt(20), max_tokens=10))
    toy.step()
    toy.engine.abort(0)
    assert toy.blocks.live_blocks == 2
    successor = request(1, prompt(20, 1), max_tokens=10)
    assert toy.run(successor) == [solo(successor)]
