"""Turns a load's outcomes into figures under vLLM's keys, and those into a report."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebbtide.bench.report.text import labelled, table
from ebbtide.bench.serve.load import LoadResult
from ebbtide.bench.serve.replies import RequestResult

LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token",
    "itl": "Inter-token latency",
    "e2el": "End to end",
}
_MOST_CAUSES_SHOWN = 10


def summarize(
    load: LoadResult,
    percentiles: Sequence[float] = (99,),
    goodput_ms: Mapping[str, float] | None = None,
) -> dict[str, Any]:
    """Rates and latencies are of completed requests. What was not measured is None."""
    done = [outcome for outcome in load.outcomes if outcome.error is None]
    errors = Counter(outcome.error for outcome in load.outcomes if outcome.error is not None)
    input_tokens = sum(outcome.prompt_tokens for outcome in done)
    output_tokens = sum(outcome.output_tokens for outcome in done)
    cached = [outcome.cached_tokens for outcome in done if outcome.cached_tokens is not None]
    good = sum(_meets(outcome, goodput_ms or {}) for outcome in done)
    summary: dict[str, Any] = {
        "duration": load.duration,
        "completed": len(done),
        "failed": errors.total(),
        "failures": dict(errors.most_common()),
        "total_input_tokens": input_tokens,
        "total_cached_tokens": sum(cached) if cached else None,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) / load.duration,
        "request_goodput": good / load.duration if goodput_ms else None,
        "output_throughput": output_tokens / load.duration,
        "total_token_throughput": (input_tokens + output_tokens) / load.duration,
        "max_output_tokens_per_s": _peak_output_rate(done),
        "max_concurrent_requests": _peak_concurrency(load.outcomes),
    }
    samples = {
        "ttft": [outcome.ttft for outcome in done if outcome.ttft is not None],
        "tpot": [outcome.tpot for outcome in done if outcome.tpot is not None],
        "itl": [gap for outcome in done for gap in outcome.itls],
        "e2el": [outcome.latency for outcome in done],
    }
    for name, seconds in samples.items():
        for statistic, value in _statistics(seconds, percentiles).items():
            summary[f"{statistic}_{name}_ms"] = value
    return summary


def details(load: LoadResult) -> dict[str, list[Any]]:
    """A list for each measure, in seconds or tokens, with an item for every request."""
    outcomes = load.outcomes
    return {
        "input_lens": [outcome.prompt_tokens for outcome in outcomes],
        "output_lens": [0 if outcome.error else outcome.output_tokens for outcome in outcomes],
        "start_times": [outcome.start for outcome in outcomes],
        "queue_times": [outcome.queue_time for outcome in outcomes],
        "ttfts": [outcome.ttft for outcome in outcomes],
        "itls": [outcome.itls for outcome in outcomes],
        "latencies": [outcome.latency for outcome in outcomes],
        "generated_texts": [outcome.text for outcome in outcomes],
        "errors": [outcome.error or "" for outcome in outcomes],
    }


def report(summary: Mapping[str, Any], latencies: Sequence[str]) -> str:
    """A line for each figure under vLLM's label, which scripts look for."""
    totals = {
        "Successful requests": "completed",
        "Failed requests": "failed",
        "Peak concurrent requests": "max_concurrent_requests",
        "Benchmark duration (s)": "duration",
        "Total input tokens": "total_input_tokens",
        "Input tokens from the cache": "total_cached_tokens",
        "Total generated tokens": "total_output_tokens",
        "Request throughput (req/s)": "request_throughput",
        "Request goodput (req/s)": "request_goodput",
        "Output token throughput (tok/s)": "output_throughput",
        "Peak output token throughput (tok/s)": "max_output_tokens_per_s",
        "Total token throughput (tok/s)": "total_token_throughput",
    }
    lines = labelled({label: summary[key] for label, key in totals.items()})
    statistics = [key.removesuffix("_e2el_ms") for key in summary if key.endswith("_e2el_ms")]
    for name in latencies:
        keys = {f"{s.capitalize()} {name.upper()} (ms)": f"{s}_{name}_ms" for s in statistics}
        if measured := labelled({label: summary[key] for label, key in keys.items()}):
            lines += ["", LATENCIES[name], *measured]
    if failures := list(summary["failures"].items()):
        lines += ["", "Failures:"]
        lines += [f"{count:>8}  {cause}" for cause, count in failures[:_MOST_CAUSES_SHOWN]]
        if rest := sum(count for _, count in failures[_MOST_CAUSES_SHOWN:]):
            lines.append(f"{rest:>8}  with other messages, which a saved result lists")
    return "\n".join(lines)


def sweep_report(points: Sequence[Mapping[str, Any]]) -> list[str]:
    """A line for each rate."""
    columns = {
        "Requests/s": "request_throughput",
        "Goodput": "request_goodput",
        "Tokens/s": "output_throughput",
        "TTFT (ms)": "mean_ttft_ms",
        "TPOT (ms)": "mean_tpot_ms",
        "E2EL (ms)": "mean_e2el_ms",
        "Failed": "failed",
    }
    rows = ([f"{float(at['request_rate']):g}", *map(at.get, columns.values())] for at in points)
    return table([("Rate", *columns), *rows], ">")


def _statistics(seconds: list[float], percentiles: Sequence[float]) -> dict[str, float | None]:
    names = ["mean", "median", "std", *(f"p{percentile:g}" for percentile in percentiles)]
    if not seconds:
        return dict.fromkeys(names)
    ms = np.array(seconds) * 1000
    values = [ms.mean(), np.median(ms), ms.std(), *np.percentile(ms, percentiles)]
    return dict(zip(names, map(float, values), strict=True))


def _meets(outcome: RequestResult, goodput_ms: Mapping[str, float]) -> bool:
    """An answer of one token has no time per token, and so meets any target for it."""
    seconds = {"ttft": outcome.ttft, "tpot": outcome.tpot, "e2el": outcome.latency}
    return all((seconds[name] or 0.0) * 1000 <= most for name, most in goodput_ms.items())


def _peak_output_rate(done: Sequence[RequestResult]) -> float | None:
    """The most tokens in one whole second. A request's chunks share its tokens evenly."""
    tokens: dict[int, float] = {}
    for outcome in done:
        if outcome.ttft is not None:
            times = outcome.start + np.cumsum([outcome.ttft, *outcome.itls])
            for second, chunks in Counter(times.astype(int).tolist()).items():
                share = outcome.output_tokens * chunks / len(times)
                tokens[second] = tokens.get(second, 0.0) + share
    return max(tokens.values(), default=None)


def _peak_concurrency(outcomes: Sequence[RequestResult]) -> int:
    starts = np.sort([outcome.start for outcome in outcomes])
    ends = np.sort([outcome.start + outcome.latency for outcome in outcomes])
    open_at_each_start = np.arange(1, len(starts) + 1) - np.searchsorted(ends, starts, "right")
    return int(open_at_each_start.max(initial=0))
