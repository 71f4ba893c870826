"""Timings and figures, from replies whose clock is made up."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ebbtide.bench.serve.http_client import Response
from ebbtide.bench.serve.load import LoadResult
from ebbtide.bench.serve.replies import RequestResult, read_reply
from ebbtide.bench.serve.summary import LATENCIES, report, summarize
from tests.bench.serve.mock_server import event

DONE = b"data: [DONE]\n\n"


def read(pieces):
    """Piece i arrives i + 1 seconds after the request is sent."""
    outcome = RequestResult(start=0.0, prompt_tokens=0)
    timed = [(101.0 + index, piece) for index, piece in enumerate(pieces)]
    read_reply(Response(200, timed, timed[-1][0]), 100.0, True, outcome)
    assert outcome.error is None
    return outcome


def text(content, finish_reason=None):
    return event({"choices": [{"text": content, "finish_reason": finish_reason}]})


def delta(finish_reason=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish_reason}]})


def usage(tokens):
    counts = {"prompt_tokens": 9, "completion_tokens": tokens}
    return event({"choices": [], "usage": counts | {"prompt_tokens_details": {"cached_tokens": 8}}})


def test_tpot_is_the_time_after_the_first_token_over_the_other_tokens():
    outcome = read([text("a"), text("bcd"), text("e", "length"), usage(5), DONE])
    assert (outcome.ttft, outcome.itls, outcome.latency) == (1, [1, 1], 3)
    assert outcome.tpot == (3 - 1) / (5 - 1)
    assert (outcome.prompt_tokens, outcome.cached_tokens) == (9, 8)


@pytest.mark.parametrize("opening", [delta(role="assistant", content=""), text(""), b": ping\n\n"])
def test_chunk_without_a_token_does_not_fake_the_first_one(opening):
    outcome = read([opening, delta(content="a"), delta(content="b"), delta("stop"), usage(2), DONE])
    assert (outcome.ttft, outcome.itls) == (2, [1])


def test_token_without_text_is_still_the_first():
    assert read([text(""), text("é", "length"), usage(2), DONE]).ttft == 1


def test_thinking_is_a_token_and_not_part_of_the_answer():
    outcome = read([delta(role="assistant", reasoning="hm"), delta("stop", content="a"), DONE])
    assert (outcome.ttft, outcome.text, outcome.output_tokens) == (1, "a", 2)


@given(st.lists(st.integers(0, 400), max_size=30), st.sampled_from([b"\n", b"\r\n"]))
def test_stream_reads_the_same_however_it_is_cut(cuts, newline):
    whole = b'data:{"choices":[{"text":"\xc3\xa9"}]}\n\n: ping\n\n' + text("b", "stop") + usage(2)
    whole = (whole + DONE).replace(b"\n", newline)
    edges = [0, *sorted(cuts), len(whole)]
    outcome = read([whole[start:end] for start, end in itertools.pairwise(edges)])
    assert (outcome.text, outcome.output_tokens, len(outcome.itls)) == ("éb", 2, 1)


@pytest.mark.parametrize("count", [-5, 10**400])
@pytest.mark.parametrize("name", ["prompt_tokens", "completion_tokens"])
def test_a_count_that_cannot_be_fails_its_request_and_not_the_run(name, count):
    counts = {"prompt_tokens": 1, "completion_tokens": 1, name: count}
    stream = text("a", "stop") + event({"choices": [], "usage": counts})
    outcome = RequestResult(start=0.0, prompt_tokens=0)
    read_reply(Response(200, [(1.0, stream)], 1.0), 0.0, True, outcome)
    assert name in outcome.error
    assert summarize(LoadResult(1.0, [outcome]))["failed"] == 1


def test_figures_match_a_hand_calculation():
    outcomes = [
        RequestResult(0.0, 10, latency=0.5, ttft=0.1, itls=[0.1, 0.3], output_tokens=3),
        RequestResult(0.2, 20, latency=1.5, ttft=0.3, itls=[1.2], output_tokens=4),
        RequestResult(0.6, 30, latency=0.2, ttft=0.2, output_tokens=1),
        RequestResult(0.7, 99, latency=0.2, error="HTTP 429: Full."),
    ]
    figures = summarize(LoadResult(2.0, outcomes), [99], {"ttft": 350, "tpot": 250})
    expected = {
        "completed": 3,
        "failed": 1,
        "total_input_tokens": 60,
        "total_output_tokens": 8,
        "request_throughput": 1.5,
        "request_goodput": 1.0,
        "output_throughput": 4.0,
        "total_token_throughput": 34.0,
        "max_output_tokens_per_s": 6,
        "max_concurrent_requests": 3,
        "mean_ttft_ms": 200,
        "p99_ttft_ms": 298,
        "mean_tpot_ms": 300,
        "std_tpot_ms": 100,
        "median_itl_ms": 300,
        "median_e2el_ms": 500,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    lines = [" ".join(line.split()) for line in report(figures, list(LATENCIES)).splitlines()]
    assert {"1 HTTP 429: Full.", "Mean TTFT (ms): 200.00", "P99 TTFT (ms): 298.00"} <= set(lines)
