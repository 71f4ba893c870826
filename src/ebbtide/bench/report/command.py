"""`ebbtide bench compare`: what changed between two saved results, and whether it is real."""

import argparse
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ebbtide.bench import options
from ebbtide.bench.data.files import DataFileError
from ebbtide.bench.report import results
from ebbtide.bench.report.changes import Change, Comparison, Key, Side, compare
from ebbtide.bench.report.saved import result_files
from ebbtide.bench.report.significance import Estimate
from ebbtide.io.logs import one_line
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import format_bytes

REGRESSED = 1
_LONGEST_CELL = 80
_MOST_NAMED = 8
_LARGE_GROUPS = {"settings", "server", "machine", "arguments"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 1 if B is worse, and 2 if the two cannot be compared."
    add = parser.add_argument
    add("before", type=options.path, metavar="A.json", help="the baseline: a file or a folder")
    add("after", type=options.path, metavar="B.json", help="what is compared with it")
    add(
        "--threshold",
        type=_percent,
        default=5.0,
        metavar="PERCENT",
        help="the least change that matters (default: 5)",
    )
    add(
        "--plot",
        type=options.path,
        metavar="FILE",
        help="draw bench serve's latency against throughput: PNG, SVG or PDF",
    )
    add("--output-json", type=options.path, metavar="FILE", help="save the comparison")


def run(args: argparse.Namespace) -> int:
    folders = args.before.resolve(), args.after.resolve()
    if args.output_json and args.output_json.resolve().parent in folders:
        raise SettingsError(
            f"{args.output_json} would later be read as a result. Write it elsewhere."
        )
    results.check_plot(args.plot)
    inputs = [*result_files(args.before), *result_files(args.after)]
    sources = results.check_outputs([args.output_json, args.plot], inputs)
    try:
        before, after = Side.read(args.before), Side.read(args.after)
    except DataFileError as error:  # its exit status would be that of a regression
        raise SettingsError(str(error)) from None
    comparison = compare(before, after, args.threshold / 100)
    if args.plot and before.kind != "serve":
        raise SettingsError(f"--plot draws results of bench serve, not of bench {before.kind}.")
    for line in _report(before, after, comparison, args.threshold):
        print(one_line(line))
    if args.output_json:
        record = _record(before, after, comparison)
        results.write_result(args.output_json, "comparison", record, sources)
    if args.plot:
        from ebbtide.bench.report.sweep_plot import draw

        sides = {f"A: {args.before.name}": before, f"B: {args.after.name}": after}
        curves = {label: list(side.figures.values()) for label, side in sides.items()}
        draw(curves, args.plot, sources)
    return REGRESSED if comparison.count("worse") else 0


def _percent(text: str) -> float:
    return options.number(0, 1000)(text.removesuffix("%"))


def _report(before: Side, after: Side, comparison: Comparison, threshold: float) -> Iterator[str]:
    yield f"bench {before.kind}: A is {before.path}, and B is {after.path}"
    yield ""
    heading = ("", "A", "spread", "B", "spread", "change", "")
    title, *rows = _align([heading, *map(_row, comparison.changes)], "<>>>>><")
    yield title
    by_part = itertools.groupby(zip(comparison.changes, rows, strict=True), lambda at: at[0].part)
    for part, pairs in by_part:
        if part:
            yield part
        yield from (row for _, row in pairs)
    for side, keys in (("A", comparison.only_before), ("B", comparison.only_after)):
        if keys:
            yield f"Only in {side}: {_name_some(keys, comparison)}"
    yield ""
    if comparison.differences:
        yield from _other_differences(before, after, comparison)
    else:
        yield "No setting or detail of the machine differs."
    yield ""
    yield from _conclusion(comparison, threshold)


def _other_differences(before: Side, after: Side, comparison: Comparison) -> Iterator[str]:
    listed = comparison.differences
    for label, side, other in (("A", before, after), ("B", after, before)):
        # Another tool's result has none of these, and each would be a row that says nothing.
        absent = (_groups_of(other) - _groups_of(side)) & _LARGE_GROUPS
        if absent:
            yield f"{label} does not record: {', '.join(sorted(absent))}."
        listed = {name: pair for name, pair in listed.items() if _group(name) not in absent}
    if listed:
        facts = [(name, a or "-", b or "-") for name, (a, b) in listed.items()]
        yield from _align([("What else differs", "A", "B"), *facts], "<<<")


def _group(fact: str) -> str:
    return fact.partition(".")[0]


def _groups_of(side: Side) -> set[str]:
    return set(map(_group, side.facts))


def _conclusion(comparison: Comparison, threshold: float) -> Iterator[str]:
    if comparison.workloads_differ:
        yield "The workloads differ, so a change need not come from the engine."
    timed = [each for each in comparison.changes if each.verdict and not each.rule.is_exact]
    if any(min(each.before.count, each.after.count) == 1 for each in timed):
        yield "A figure without repeats has no spread, so a quiet machine's is assumed."
    if unclear := comparison.count("unclear"):
        yield (
            f"{_figures(unclear)} moved by {threshold:g}% or more, but within the noise. "
            "More repeats would tell."
        )
    worse, better = comparison.count("worse"), comparison.count("better")
    if worse:
        yield f"Regression: B is worse in {_figures(worse)}, and better in {better}."
    else:
        yield f"No regression: B is better in {_figures(better)}." if better else "No regression."


def _figures(count: int) -> str:
    return f"{count} figure" if count == 1 else f"{count} figures"


def _name_some(keys: Sequence[Key], comparison: Comparison) -> str:
    shared = {change.part for change in comparison.changes}
    names = list(
        dict.fromkeys(f"{part} {name}".strip() if part in shared else part for part, name in keys)
    )
    rest = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return "; ".join(names[:_MOST_NAMED]) + rest


def _row(change: Change) -> tuple[str, ...]:
    show = format_bytes if change.name.endswith("_bytes") else _number
    return (
        f"  {change.name}" if change.part else change.name,
        show(change.before.value),
        _spread(change.before),
        show(change.after.value),
        _spread(change.after),
        f"{change.share:+.1%}" if math.isfinite(change.share) else "from 0",
        "WORSE" if change.verdict == "worse" else change.verdict or "",
    )


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{value:.4g}"


def _spread(side: Estimate) -> str:
    if side.spread is None or not side.value:
        return "-"
    return f"{side.spread / side.value:.1%} of {side.count}"


def _align(rows: Sequence[Sequence[str]], sides: str) -> list[str]:
    cells = [[_cut(one_line(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in cells]


def _cut(cell: str) -> str:
    """Keeps both ends: two paths often differ only at the last."""
    half = _LONGEST_CELL // 2
    return cell if len(cell) <= _LONGEST_CELL else f"{cell[: half - 3]}...{cell[-half:]}"


def _record(before: Side, after: Side, comparison: Comparison) -> dict[str, Any]:
    def side(estimate: Estimate) -> dict[str, Any]:
        return {"value": estimate.value, "spread": estimate.spread, "repeats": estimate.count}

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
