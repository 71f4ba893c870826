"""Finds, in each kind of saved result, the figures that can be compared and their repeats."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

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


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


# By benchmark, then by figure. Other figures are found by the form of the result.
_RULES = {
    "serve": _each(_RATE, "request_throughput output_throughput")
    | {"total_token_throughput": _SHOWN, "request_goodput": _RATE},
    "throughput": _each(_RATE, "tokens_per_second output_tokens_per_second")
    | _each(_SHOWN, "requests_per_second elapsed_time share_of_limit"),
    "latency": {},
    "kernels": {},
    "scaling": {},
    "limits": _each(_RATE, "bandwidth flops int8_ops int4_ops"),
    "scheduler": {"total_ms": _COST, "decode_step_us": _COST, "admit_us_per_request": _SHOWN},
    "memory": _each(_COST, "before_bytes peak_bytes mean_bytes after_bytes")
    | _each(_COST, "mean_ttft_ms mean_tpot_ms"),
    "quality": {
        # A change of a few hundredths in these two is a visibly worse model.
        "perplexity": Rule(is_exact=True, threshold=0.01),
        "agreement": Rule(is_exact=True, threshold=0.01, higher_is_better=True),
        "mean_kl": Rule(is_exact=True),
        **_each(_SHOWN, "perplexity_ratio median_kl p99_kl max_kl weight_bytes"),
    },
}


@dataclass(frozen=True)
class Figure:
    part: str  # the case, step or load that it belongs to; may be empty
    name: str
    rule: Rule
    samples: list[float]


def figures_of(kind: str, fields: Fields) -> list[Figure]:
    """Raises ValueError if the result is not one that the benchmark `kind` could have saved."""
    if kind not in _RULES:
        kinds = ", ".join(_RULES)
        raise ValueError(f"a result of {shown(kind)} cannot be compared; these can: {kinds}")
    if figures := [figure for figure in _read(kind, fields) if figure.samples]:
        return figures
    raise ValueError(f"it has none of the figures of bench {kind}")


def _read(kind: str, fields: Fields) -> Iterator[Figure]:
    rules = _RULES[kind]
    match kind:
        case "serve":
            for point in _objects(fields, "sweep") or [fields]:
                yield from _at_one_load(point, fields.get("max_concurrency"), rules)
        case "latency":
            latencies = _series(fields, "latencies")
            latencies = latencies or _numbers("latencies", [fields.get("avg_latency")])
            yield Figure("", "latency", _COST, latencies)
        case "kernels":
            seconds, repeats = _object(fields, "seconds"), _object(fields, "repeats")
            for step in seconds:
                yield from _in_one_step(step, _objects(repeats, step) or [_object(seconds, step)])
        case "scaling":
            for point in _objects(fields, "points"):
                steps = [1000 * seconds for seconds in _series(point, "measured")]
                yield Figure(f"{_load(point.get('num_threads'))} threads", "step_ms", _COST, steps)
        case "scheduler":
            for case in _objects(fields, "cases"):
                sizes = [f"{word} {_load(case.get(key))}" for key, word in _CASE_SIZES.items()]
                yield from _repeated(", ".join([str(case.get("name")), *sizes]), case, rules)
        case "memory":
            for name in (runs := _object(fields, "runs")):
                yield from _repeated(name, _object(runs, name), rules)
        case _:
            yield from _repeated("", fields, rules)


def _at_one_load(point: Fields, concurrency: Any, rules: dict[str, Rule]) -> Iterator[Figure]:
    rate = point.get("request_rate")
    part = "rate inf" if rate is None else f"rate {_load(rate)}"
    if concurrency:
        part += f", at most {_load(concurrency)} open"
    # A chunk may hold several tokens, so gaps grow when drafts speed a reply up.
    latencies = {
        key: _COST if found[1] == "mean" and found[2] != "itl" else _SHOWN
        for key in point
        if (found := _LATENCY_KEY.fullmatch(key))
    }
    return _repeated(part, point, rules | latencies | {"total_cached_tokens": _SHOWN})


def _in_one_step(step: str, runs: list[Fields]) -> Iterator[Figure]:
    totals = [1000 * sum(_numbers(step, list(run.values()))) for run in runs]
    yield Figure(step, "total_ms", _COST, totals)
    for kind in runs[0]:
        samples = [1000 * spent for spent in _numbers(kind, [run.get(kind) for run in runs])]
        is_large = sum(samples) >= _LEAST_JUDGED_SHARE * sum(totals)
        yield Figure(step, f"{kind} ms", _COST if is_large else _SHOWN, samples)


def _repeated(part: str, fields: Fields, rules: Mapping[str, Rule]) -> Iterator[Figure]:
    """A result without `repeats` is its own single run."""
    runs = _objects(fields, "repeats") or [fields]

    def samples(name: str) -> list[float]:
        return _numbers(name, [run.get(name) for run in runs])

    for name, rule in rules.items():
        yield Figure(part, name, rule, samples(name) or _numbers(name, [fields.get(name)]))
    # Failed requests are left out of every other figure, and so may make those look better.
    failed = sum(samples("failed"))
    if sent := failed + sum(samples("completed")):
        yield Figure(part, "failed_percent", _FAILURES, [100 * failed / sent])


def _numbers(name: str, values: list[Any]) -> list[float]:
    """Null stands for what was not measured."""
    measured = [value for value in values if value is not None]
    for value in measured:
        if type(value) not in (int, float) or not 0 <= value <= _LARGEST:
            raise ValueError(f"{shown(name)} must be a number from 0 up, not {shown(value)}")
    return [float(value) if value >= _SMALLEST else 0.0 for value in measured]


def _series(fields: Fields, key: str) -> list[float]:
    values = fields.get(key) or []
    if not isinstance(values, list):
        raise ValueError(f"{key} must be a list, not {shown(values)}")
    return _numbers(key, values)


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
