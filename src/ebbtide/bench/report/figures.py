"""Finds, in each kind of saved result, the figures that can be compared and their repeats."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ebbtide.bench.report.saved import SavedResult
from ebbtide.types.checks import shown

_LARGEST = 1e30
_SMALLEST = 1e-30  # less counts as zero, so that no square or ratio overflows
_LATENCY_KEY = re.compile(r"(mean|median|p[\d.]+)_(ttft|tpot|itl|e2el)_ms")
_CASE_SIZES = {
    "batch_size": "batch",
    "block_size": "block",
    "input_len": "in",
    "output_len": "out",
    "num_lookahead_slots": "ahead",
}
_LEAST_JUDGED_SHARE = 0.1  # of a step; shorter kinds of op take microseconds, and are noisy

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Rule:
    higher_is_better: bool = False
    is_judged: bool = True  # others are shown, and decide nothing
    is_exact: bool = False  # the same work gives the same value, so any change is real
    threshold: float | None = None  # the least change that matters, in place of --threshold


_RATE = Rule(higher_is_better=True)
_COST = Rule()
_SHOWN = Rule(is_judged=False)
_FAILURES = Rule(is_exact=True, threshold=0.0)


@dataclass(frozen=True)
class Figure:
    part: str  # the case, step or load that it belongs to; may be empty
    name: str
    rule: Rule
    samples: list[float]


def figures_of(result: SavedResult) -> list[Figure]:
    if result.kind not in _READERS:
        kinds = ", ".join(_READERS)
        raise result.error(
            f"a result of {shown(result.kind)} cannot be compared; these can: {kinds}"
        )
    try:
        figures = [figure for figure in _READERS[result.kind](result.fields) if figure.samples]
    except ValueError as problem:
        raise result.error(str(problem)) from None
    if not figures:
        raise result.error(f"it has none of the figures of bench {result.kind}")
    return figures


def _serve(fields: Fields) -> Iterator[Figure]:
    for point in _objects(fields, "sweep") or [fields]:
        rate = point.get("request_rate")
        part = "rate inf" if rate in ("inf", None) else f"rate {_load(rate)}"
        if concurrency := fields.get("max_concurrency"):
            part += f", at most {_load(concurrency)} open"
        rules = dict.fromkeys(("request_throughput", "output_throughput"), _RATE)
        rules |= {"total_token_throughput": _SHOWN, "request_goodput": _RATE}
        for key in point:
            if found := _LATENCY_KEY.fullmatch(key):
                # A chunk may hold several tokens, so gaps grow when drafts speed a reply up.
                rules[key] = _COST if found[1] == "mean" and found[2] != "itl" else _SHOWN
        yield from _repeated(part, point, rules | {"total_cached_tokens": _SHOWN})
        yield _failures(part, point)


def _throughput(fields: Fields) -> Iterator[Figure]:
    rules = {
        "tokens_per_second": _RATE,
        "output_tokens_per_second": _RATE,
        "requests_per_second": _SHOWN,
        "elapsed_time": _SHOWN,
        "share_of_limit": _SHOWN,
    }
    yield from _repeated("", fields, rules)


def _latency(fields: Fields) -> Iterator[Figure]:
    latencies = fields.get("latencies") or [fields.get("avg_latency")]
    if not isinstance(latencies, list):
        raise ValueError(f"latencies must be a list, not {shown(latencies)}")
    yield Figure("", "latency", _COST, _numbers("latencies", latencies))


def _limits(fields: Fields) -> Iterator[Figure]:
    yield from _repeated("", fields, dict.fromkeys(("bandwidth", "flops", "int8_ops"), _RATE))


def _kernels(fields: Fields) -> Iterator[Figure]:
    seconds, repeats = _object(fields, "seconds"), _object(fields, "repeats")
    for step in seconds:
        runs = _objects(repeats, step) or [_object(seconds, step)]
        totals = [1000 * sum(_numbers(step, list(run.values()))) for run in runs]
        yield Figure(step, "total_ms", _COST, totals)
        for kind in runs[0]:
            samples = [1000 * spent for spent in _numbers(kind, [run.get(kind) for run in runs])]
            is_large = sum(samples) >= _LEAST_JUDGED_SHARE * sum(totals)
            yield Figure(step, f"{kind} ms", _COST if is_large else _SHOWN, samples)


def _scheduler(fields: Fields) -> Iterator[Figure]:
    rules = {"total_ms": _COST, "decode_step_us": _COST, "admit_us_per_request": _SHOWN}
    for case in _objects(fields, "cases"):
        sizes = [f"{word} {_load(case.get(key))}" for key, word in _CASE_SIZES.items()]
        yield from _repeated(", ".join([str(case.get("name")), *sizes]), case, rules)


def _memory(fields: Fields) -> Iterator[Figure]:
    sizes = ("before_bytes", "peak_bytes", "mean_bytes", "after_bytes")
    rules = dict.fromkeys((*sizes, "mean_ttft_ms", "mean_tpot_ms"), _COST)
    runs = _object(fields, "runs")
    for name in runs:
        yield from _repeated(name, _object(runs, name), rules)
        yield _failures(name, runs[name])


def _quality(fields: Fields) -> Iterator[Figure]:
    exact = Rule(is_exact=True)
    rules = {
        # A change of a few hundredths in these two is a visibly worse model.
        "perplexity": replace(exact, threshold=0.01),
        "agreement": replace(exact, threshold=0.01, higher_is_better=True),
        "mean_kl": exact,
    }
    shown_only = ("perplexity_ratio", "median_kl", "p99_kl", "max_kl", "weight_bytes")
    yield from _repeated("", fields, rules | dict.fromkeys(shown_only, _SHOWN))


_READERS: dict[str, Callable[[Fields], Iterator[Figure]]] = {
    "serve": _serve,
    "throughput": _throughput,
    "latency": _latency,
    "kernels": _kernels,
    "limits": _limits,
    "scheduler": _scheduler,
    "memory": _memory,
    "quality": _quality,
}


def _repeated(part: str, fields: Fields, rules: Mapping[str, Rule]) -> Iterator[Figure]:
    """A result without `repeats` is its own single run."""
    runs = _objects(fields, "repeats") or [fields]
    for name, rule in rules.items():
        samples = _numbers(name, [run.get(name) for run in runs])
        yield Figure(part, name, rule, samples or _numbers(name, [fields.get(name)]))


def _failures(part: str, fields: Fields) -> Figure:
    """Failed requests are left out of every other figure, and so may make those look better."""
    runs = _objects(fields, "repeats") or [fields]
    failed = sum(_numbers("failed", [run.get("failed") for run in runs]))
    sent = failed + sum(_numbers("completed", [run.get("completed") for run in runs]))
    return Figure(part, "failed_percent", _FAILURES, [100 * failed / sent] if sent else [])


def _numbers(name: str, values: list[Any]) -> list[float]:
    """Null stands for what was not measured."""
    numbers = []
    for value in values:
        if value is None:
            continue
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST:
            raise ValueError(f"{shown(name)} must be a number from 0 up, not {shown(value)}")
        numbers.append(float(value) if value >= _SMALLEST else 0.0)
    return numbers


def _load(value: Any) -> str:
    """2 and 2.0 name the same load."""
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _object(fields: Fields, key: str) -> Fields:
    value = fields.get(key) or {}
    if not isinstance(value, dict):
        raise ValueError(f"{shown(key)} must be an object, not {shown(value)}")
    return value


def _objects(fields: Fields, key: str) -> list[Fields]:
    value = fields.get(key) or []
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        raise ValueError(f"{shown(key)} must be a list of objects, not {shown(value)}")
    return value
