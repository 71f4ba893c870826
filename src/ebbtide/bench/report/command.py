"""`ebbtide bench compare`: what changed between two saved results, and whether it is real."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data.files import DataFileError
from ebbtide.bench.report import results
from ebbtide.bench.report.changes import Change, Comparison, Side
from ebbtide.bench.report.significance import Estimate
from ebbtide.bench.report.text import table
from ebbtide.io.logs import one_line
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import format_bytes

REGRESSED = 1
_MOST_NAMED = 8
_LARGE_GROUPS = {"settings", "server", "machine", "arguments"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if B is worse, and 2 if the two cannot be compared."
    add = options.section(parser)
    add("before", options.path, "the baseline: a file or a folder", metavar="A.json")
    add("after", options.path, "what is compared with it", metavar="B.json")
    add("--threshold", _percent, "the least change that matters", default=5.0, metavar="PERCENT")
    add("--plot", options.plot, "draw bench serve's latency against throughput: PNG, SVG or PDF")
    add("--output-json", options.path, "save the comparison")


def run(args: argparse.Namespace) -> int:
    folders = args.before.resolve(), args.after.resolve()
    if (saved := args.output_json) and saved.resolve().parent in folders:
        raise SettingsError(f"{saved} would later be read as a result. Write it elsewhere.")
    inputs = [*results.result_files(args.before), *results.result_files(args.after)]
    sources = results.check_outputs([saved, args.plot], inputs)
    try:
        before, after = Side(args.before), Side(args.after)
    except DataFileError as error:  # its exit status would be that of a regression
        raise SettingsError(str(error)) from None
    comparison = Comparison(before, after, args.threshold / 100)
    if args.plot and before.kind != "serve":
        raise SettingsError(f"--plot draws results of bench serve, not of bench {before.kind}.")
    print(one_line(f"bench {before.kind}: A is {before.path}, and B is {after.path}"))
    conclusion = _conclusion(comparison, args.threshold)
    for paragraph in (_changes(comparison), _other_differences(comparison), conclusion):
        print("", *map(one_line, paragraph), sep="\n")
    results.write_result(saved, "comparison", _record(comparison), sources)
    if args.plot:
        from ebbtide.bench.report.plots import draw_sweeps

        sides = comparison.sides.items()
        curves = {f"{label}: {side.path.name}": side.figures.values() for label, side in sides}
        draw_sweeps(curves, args.plot, sources)
    return REGRESSED if comparison.count("worse") else 0


def _percent(text: str) -> float:
    return options.Between(0, 1000)(text.removesuffix("%"))


def _changes(comparison: Comparison) -> Iterator[str]:
    heading = ("", "A", "spread", "B", "spread", "change", "")
    title, *rows = table([heading, *map(_row, comparison.changes)], "<>>>>><")
    yield title
    current = ""
    for change, row in zip(comparison.changes, rows, strict=True):
        if change.part not in (current, ""):
            yield (current := change.part)
        yield row
    shared = {change.part for change in comparison.changes}
    for side, keys in comparison.only_in.items():
        labels = (f"{part} {name}".strip() if part in shared else part for part, name in keys)
        if names := list(dict.fromkeys(labels)):
            rest = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            yield f"Only in {side}: {'; '.join(names[:_MOST_NAMED])}{rest}"


def _other_differences(comparison: Comparison) -> Iterator[str]:
    if not comparison.differences:
        yield "No setting or detail of the machine differs."
    rows = [(name, *values) for name, values in comparison.differences.items()]
    groups = {_group(name) for name in comparison.differences} & _LARGE_GROUPS
    for label, side in comparison.sides.items():
        # Another tool's result has none of these, and each would be a row that says nothing.
        if absent := groups - set(map(_group, side.facts)):
            yield f"{label} does not record: {', '.join(sorted(absent))}."
        rows = [row for row in rows if _group(row[0]) not in absent]
    if rows:
        yield from table([("What else differs", "A", "B"), *rows], "<<<")


def _group(fact: str) -> str:
    return fact.partition(".")[0]


def _conclusion(comparison: Comparison, threshold: float) -> Iterator[str]:
    if comparison.workloads_differ:
        yield "The workloads differ, so a change need not come from the engine."
    if any(min(each.before.count, each.after.count) == 1 for each in comparison.noisy):
        yield "A figure without repeats has no spread, so a quiet machine's is assumed."
    if unclear := comparison.count("unclear"):
        moved = f"{_figures(unclear)} moved by {threshold:g}% or more"
        yield f"{moved}, but within the noise. More repeats would tell."
    worse, better = comparison.count("worse"), comparison.count("better")
    if worse:
        yield f"Regression: B is worse in {_figures(worse)}, and better in {better}."
    else:
        yield f"No regression: B is better in {_figures(better)}." if better else "No regression."


def _figures(count: int) -> str:
    return f"{count} figure" if count == 1 else f"{count} figures"


def _row(change: Change) -> list[str]:
    cells = [f"  {change.name}" if change.part else change.name]
    for side in (change.before, change.after):
        value, spread = side.value, side.spread
        number = f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"
        cells.append(format_bytes(value) if change.name.endswith("_bytes") else number)
        cells.append(
            "-" if spread is None or not value else f"{spread / value:.1%} of {side.count}"
        )
    cells.append(f"{change.share:+.1%}" if math.isfinite(change.share) else "from 0")
    return [*cells, "WORSE" if change.verdict == "worse" else change.verdict or ""]


def _record(comparison: Comparison) -> dict[str, Any]:
    def side(estimate: Estimate) -> dict[str, Any]:
        return {"value": estimate.value, "spread": estimate.spread, "repeats": estimate.count}

    before, after = comparison.sides.values()
    return {
        "kind": before.kind,
        "a": str(before.path),
        "b": str(after.path),
        "regression": bool(comparison.count("worse")),
        "figures": [
            {
                "part": change.part,
                "name": change.name,
                "a": side(change.before),
                "b": side(change.after),
                "change": change.share,
                "verdict": change.verdict,
            }
            for change in comparison.changes
        ],
        "differences": {name: {"a": a, "b": b} for name, (a, b) in comparison.differences.items()},
    }
