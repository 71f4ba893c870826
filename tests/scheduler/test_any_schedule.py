"""Whatever the schedule, each request gets what the toy model gives it with no scheduler at all."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.effort import examples
from tests.scheduler import schedules
from tests.scheduler.drafting import DraftingToy, any_drafting
from tests.scheduler.toy import STATE, VOCAB_SIZE, Toy, solo


@pytest.mark.parametrize(
    ("groups", "methods"),
    [
        ([(None,), (20,), (None, 5)], ["draft_model", "ngram"]),
        ([(None, STATE), (STATE,), (20, STATE)], ["draft_model", "ngram", "mtp"]),
    ],
    ids=["attention", "recurrent"],
)
@settings(max_examples=examples(90), suppress_health_check=list(HealthCheck))
@given(
    requests=schedules.requests(
        VOCAB_SIZE,
        stop=st.sampled_from([[], [], ["bc", "é"], ["cab", "a ", "y"]]),
        include_stop_str_in_output=st.booleans(),
        skip_special_tokens=st.booleans(),
    ),
    scheduling=schedules.scheduler_settings(),
    data=st.data(),
    block_size=st.sampled_from([16, 32]),
    pool_tokens=st.sampled_from([128, 192, 2048]),
    num_states=st.sampled_from([64, 1, 2, 5]),
    swap_blocks=st.sampled_from([1000, 4]),
    caching=st.sampled_from([True, True, False]),
    overlaps=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_every_request_gets_its_solo_answer(
    groups,
    methods,
    requests,
    scheduling,
    data,
    block_size,
    pool_tokens,
    num_states,
    swap_blocks,
    caching,
    overlaps,
    seed,
):
    windows = data.draw(st.sampled_from(groups))
    toy = DraftingToy(
        data.draw(any_drafting(methods)),
        num_states=num_states if STATE in windows else None,
        num_blocks=pool_tokens // block_size,
        block_size=block_size,
        max_model_len=schedules.MAX_MODEL_LEN,
        windows=windows,
        caching=caching,
        swap_blocks=swap_blocks,
        overlaps=overlaps,
        maps_ahead=overlaps and seed % 2 == 0,  # as on a GPU
        **scheduling,
    )
    aborted = schedules.disturb(toy, requests, seed, aborts=True)

    for request in requests:
        expected = Toy(windows=windows).run(request)[0] if request.beam else solo(request, windows)
        answer = toy.answers[request.request_id]
        if request.request_id not in aborted:
            assert answer == expected
            continue
        assert answer.choices.keys() == expected.choices.keys()
        for index, choice in answer.choices.items():
            whole = expected.choices[index]
            is_cut_short = choice.tokens == whole.tokens[: len(choice.tokens)]
            assert choice == whole or (is_cut_short and choice.ending[0] == "abort")
    for step in toy.runner.steps:
        assert sum(count for _, _, count in step) <= scheduling["max_num_batched_tokens"]
