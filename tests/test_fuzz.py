"""Keeps the fuzz targets alive. `python -m fuzz` runs them in earnest."""

import pytest

from fuzz.mutation import Mutator, words_in
from fuzz.target import TARGETS, open_target

MUTATIONS = 40


@pytest.mark.usefixtures("frozen_heap")
@pytest.mark.parametrize("name", TARGETS)
def test_seeds_are_accepted_and_their_mutations_crash_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with open_target(name, tmp_path) as target:
        seeds = target.seeds
        for seed in seeds:
            target.parse(seed)
        mutator = Mutator(words_in(target.sources))
        inputs = [mutator.mutate(seeds[index % len(seeds)], index) for index in range(MUTATIONS)]
        verdicts = [target.accepts(data) for data in inputs]
    assert len(set(inputs) - set(seeds)) > MUTATIONS // 2
    assert name == "model_reply" or not all(verdicts)  # any text is a reply
