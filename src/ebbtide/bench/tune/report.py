"""What `ebbtide tune` says at its end, and the config file that it writes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ebbtide.bench.tune.search import LEAST_GAIN, Verdict
from ebbtide.bench.tune.trials import FEWEST_PAIRS, Runs, Trial, as_flags
from ebbtide.config.choices import Choice, groups_of
from ebbtide.config.display.effective import Effective, rows_of
from ebbtide.config.display.writing import as_yaml
from ebbtide.config.layers import ServeSettings

_KEEPS_UP = 0.9  # of a run that passes before its last request is even due
_WIDE_MARGIN = 0.1
_FEW_REQUESTS = 32


def conclusion(verdict: Verdict, start: str, unit: str) -> list[str]:
    """`start` names the starting settings, in the plural: "defaults"."""
    score = f"{verdict.start_score:,.2f} {unit}"
    best = as_flags(verdict.best)
    if not verdict.best:
        lines = [f"Keep the {start}: at {score}, nothing that was tried did better."]
    elif not verdict.is_checked:
        lines = [
            f"Keep the {start}, at {score}. {best} looked better, but {FEWEST_PAIRS} pairs of runs "
            "to check that could not be finished. Raise --time-budget."
        ]
    elif verdict.is_gain:
        lines = [f"Use {best}.", _comparison(verdict, start, unit)]
    else:
        lines = [
            f"Keep the {start}: they are within noise, or within {LEAST_GAIN:.0%}, of the best "
            f"that was found, {best}.",
            _comparison(verdict, start, unit),
        ]
        if verdict.margin > _WIDE_MARGIN * verdict.start_score:
            lines.append("The noise is large. Longer runs or a quieter machine could show a gain.")
    if verdict.num_untried:
        lines.append(f"Changes that there was no time to try: {verdict.num_untried}.")
    return lines


def _comparison(verdict: Verdict, start: str, unit: str) -> str:
    score, margin = verdict.start_score, verdict.margin
    gain = verdict.best_score - score
    if score:
        change = f"{gain / score:+.1%} ± {margin / score:.1%}"
    else:
        change = f"{gain:+,.2f} ± {margin:,.2f}"
    return (
        f"In {len(verdict.pairs)} new pairs of runs that gave {verdict.best_score:,.2f} {unit}, "
        f"and the {start} {verdict.start_score:,.2f}: {change} (95% interval). "
        f"The {start} reach {verdict.share_of_best:.0%} of the best."
    )


def remarks(runs: Runs, first: Trial, verdict: Verdict, user_chose_count: bool) -> Iterator[str]:
    """Where the workload or the goal leaves the settings little to decide."""
    figures, requests, bounds_ms = first.figures, runs.requests, runs.bench.bounds_ms
    if bounds_ms and not verdict.best_score:
        medians = ", ".join(f"{name}:{figures[f'median_{name}_ms'] or 0:.0f}" for name in bounds_ms)
        yield f"No request met the bounds: the medians were {medians}. Loosen them or the load."
    all_are_good = figures["request_goodput"] in (None, figures["request_throughput"])
    last_arrival = max(request.arrival for request in requests)
    if all_are_good and last_arrival >= _KEEPS_UP * figures["duration"]:
        yield "The server keeps up with this load, so the rate of requests sets the figure."
    if not user_chose_count and len(requests) < _FEW_REQUESTS:
        yield "So few requests may not show how a busy server does. A larger budget allows more."


def config_text(settings: ServeSettings, verdict: Verdict, comments: Sequence[str]) -> str:
    """Holds only what the user gave and what was found, so the rest follows future defaults."""
    (model,) = settings.models
    groups = [*(group for _, group in groups_of(model)), settings.server, settings.cluster]
    found = {
        name: Choice(value, "derived", "by `ebbtide tune`")
        for name, value in verdict.advised.items()
    }
    found |= {
        name: Choice(None, "derived", "named without a value") for name in settings.blank_keys
    }
    rows = [
        replace(row, written=row.value)
        for row in rows_of(groups, model.sources, found)
        if row.source != "default"
    ]
    return as_yaml(Effective([], [rows]), comments)
