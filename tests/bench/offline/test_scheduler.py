"""`ebbtide bench scheduler` measures what it says, and the scheduler makes no garbage."""

import json
from dataclasses import replace

import pytest

from ebbtide.bench.offline.scheduler import Case, measure, standard_matrix
from ebbtide.cli import main


def test_the_command_saves_its_figures(tmp_path, capsys):
    path = tmp_path / "result.json"
    sizes = ["--batch-size", "4", "--input-len", "15000", "--output-len", "9", "--block-size", "32"]
    assert main(["bench", "scheduler", *sizes, "--output-json", str(path)]) == 0
    result = json.loads(path.read_text())
    assert result["total_ms"] > 0
    assert result["decode_step_us"] > 0
    assert result["admit_us_per_request"] > 0
    assert (result["gc_collections"], result["decode_steps"]) == (0, 8)
    assert "15000" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags", [["--batch-size", "0"], ["--block-size", "7"], ["--input-len", "4000000"]]
)
def test_a_bad_size_is_refused_by_name(flags, capsys):
    assert main(["bench", "scheduler", *flags]) != 0
    assert flags[0] in capsys.readouterr().err


def test_each_special_case_exercises_its_feature():
    cases = {case.name: replace(case, batch_size=64) for case in standard_matrix()}
    assert measure(cases["prefix hits"]).cached_tokens == 63 * (1400 // 16 * 16)
    assert measure(cases["swapping"]).preemptions > 0
    for name in ("beams", "sliding window"):
        result = measure(cases[name])
        assert (result.decode_steps, result.preemptions) == (49, 0)


@pytest.mark.parametrize("ngrams", [False, True])
def test_a_large_batch_needs_at_most_two_collections(ngrams):
    assert measure(Case(ngrams=ngrams)).gc_collections <= 2


def test_long_outputs_need_no_more_collections_than_short_ones():
    result = measure(Case(input_len=48, output_len=2000))
    assert result.gc_collections <= 2
    assert result.gc_full_collections == 0


def test_a_long_beam_search_keeps_no_object_for_each_token():
    result = measure(Case(batch_size=32, input_len=48, output_len=600, beam_width=4))
    assert result.gc_collections <= 2
