"""One caller's many choices, prompts or beams keep no other caller out, and none starves."""

import pytest

from tests.scheduler.toy import Toy, prompt, request

CROWDS = {
    "choices": [request(0, prompt(20), n=40, max_tokens=60, temperature=1, seed=1, group=0)],
    "prompts": [request(i, prompt(20, i), max_tokens=60, group=0) for i in range(40)],
    "beams": [request(0, prompt(20), beam=(16, 1.0), max_tokens=60, group=0)],
}


@pytest.mark.parametrize("crowd", CROWDS.values(), ids=CROWDS)
def test_a_newcomer_runs_at_once_beside_a_caller_who_has_every_slot(crowd):
    toy = Toy(num_blocks=1024)
    for each in crowd:
        toy.engine.add(each)
    for _ in range(5):
        toy.step()
    assert not toy.engine._scheduler.running.slots.free
    toy.engine.add(request(100, prompt(5, 99), max_tokens=3, group=100))
    for _ in range(3):
        toy.step()
    assert toy.answers[100].choices[0].ending is not None
    toy.run()
    assert [toy.answers[each.request_id] for each in crowd] == Toy(num_blocks=1024).run(*crowd)


def test_many_choices_finish_while_newcomers_keep_the_queue_full():
    toy = Toy(num_blocks=1024)
    toy.engine.add(request(0, prompt(20), n=40, max_tokens=4, group=0))
    for newcomer in range(1, 400):
        toy.engine.add(request(newcomer, prompt(5, newcomer), max_tokens=4, group=newcomer))
        if newcomer % 8 == 0:
            toy.step()
    assert toy.engine.num_waiting > 50
    assert sum(choice.ending is not None for choice in toy.answers[0].choices.values()) == 40
