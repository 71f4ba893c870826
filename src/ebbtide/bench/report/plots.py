"""The benchmarks' pictures. Import this only to draw: matplotlib is an extra."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Drawing

from ebbtide.bench.report.figures import Figure
from ebbtide.bench.report.significance import Estimate
from ebbtide.bench.serve.summary import LATENCIES
from ebbtide.io.logs import one_line
from ebbtide.io.output_files import Sources, writing
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import MIB

_COLOURS = _BLUE, _ORANGE = "#0b6e99", "#e08a1e"
_CACHE_TITLES = {"elastic": "Elastic (the default)", "static": "Static (--no-elastic-kv)"}
_THROUGHPUT = "output_throughput"

Curve = dict[str, dict[str, Estimate]]  # by load, then by figure


@contextlib.contextmanager
def _drawing(inches: float, path: Path, sources: Sources) -> Iterator[Drawing]:
    with matplotlib.rc_context({"text.parse_math": False}):  # the labels are a user's text
        yield (drawing := Drawing(figsize=(inches, 4.2), dpi=110, layout="constrained"))
        for axes in drawing.axes:
            axes.spines[["top", "right"]].set_visible(False)
        with writing(path, sources) as file:
            drawing.savefig(file, format=path.suffix[1:].lower())


def draw_memory(runs: Mapping[str, Any], caption: str, path: Path, sources: Sources) -> None:
    """The runs of `bench memory`, side by side on one scale."""
    with _drawing(10, path, sources) as drawing:
        grid = drawing.subplots(2, len(runs), sharex="col", sharey="row", height_ratios=(3, 1))
        for (name, run), memory, load in zip(runs.items(), *grid, strict=True):
            times = [time for time, _ in run["resident"]]
            sizes = [size / MIB for _, size in run["resident"]]
            mean = run["mean_bytes"] / MIB
            memory.set_title(f"{_CACHE_TITLES[name]}: {mean:,.0f} MiB on average")
            memory.plot(times, sizes, color=_BLUE)
            memory.fill_between(times, sizes, color=_BLUE, alpha=0.15, linewidth=0)
            events = [event for start, end in run["requests"] for event in ((start, 1), (end, -1))]
            moments, steps = zip(*sorted(events), strict=True)
            load.fill_between(moments, [*itertools.accumulate(steps)], step="post", color=_ORANGE)
            load.set(xlabel="seconds", xlim=(0, max(times[-1], 1)))
        for axes in grid.flat:
            axes.grid(axis="y", alpha=0.3)
        highest = max(run["peak_bytes"] for run in runs.values()) / MIB
        grid[0, 0].set(ylabel="resident memory, MiB", ylim=(0, 1.08 * highest))
        grid[1, 0].set(ylabel="open requests", ylim=(0, None))
        drawing.supxlabel(caption, fontsize="small", color="dimgray")


def draw_sweeps(sides: Mapping[str, Iterable[Figure]], path: Path, sources: Sources) -> None:
    """Latency against throughput for results of `bench serve`, with a point for each load."""
    curves = {one_line(label): _curve(figures) for label, figures in sides.items()}
    measured = {name for curve in curves.values() for point in curve.values() for name in point}
    panels = [name for name in ("ttft", "tpot", "e2el") if f"mean_{name}_ms" in measured]
    if not panels:
        raise SettingsError("--plot has nothing to draw: no request completed.")
    with _drawing(4 * len(panels) + 1, path, sources) as drawing:
        (row,) = drawing.subplots(1, len(panels), squeeze=False)
        for axes, name in zip(row, panels, strict=True):
            for (label, curve), colour in zip(curves.items(), _COLOURS, strict=False):
                _draw_curve(axes, curve, name, label, colour)
            axes.set(title=LATENCIES[name], xlabel="output tokens a second", ylabel="ms")
            axes.margins(0.15)
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.grid(alpha=0.3)
        drawing.legend(*row[-1].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _curve(figures: Iterable[Figure]) -> Curve:
    """From the lightest load to the heaviest. Past saturation, throughput does not tell which."""
    points: Curve = {}
    for figure in sorted(figures, key=_load_of):
        points.setdefault(figure.part, {})[figure.name] = Estimate(figure.samples)
    return points


def _load_of(figure: Figure) -> list[float]:
    return list(map(float, re.findall(r"inf|\d+\.?\d*(?:e[+-]\d+)?", figure.part)))


def _draw_curve(axes: Axes, curve: Curve, latency: str, label: str, colour: str) -> None:
    for statistic, style in (("mean", "o-"), ("p99", ".:")):
        key = f"{statistic}_{latency}_ms"
        points = {load: at for load, at in curve.items() if key in at and _THROUGHPUT in at}
        if not points:
            continue
        rates = [at[_THROUGHPUT].value for at in points.values()]
        times = [at[key].value for at in points.values()]
        spreads = [at[key].spread or 0.0 for at in points.values()]
        axes.errorbar(rates, times, spreads, fmt=style, color=colour, label=f"{label}, {statistic}")
        if statistic == "mean":
            # Near saturation the points crowd together, so their labels differ in height.
            heights = itertools.cycle((-11, 5, -20))
            for load, rate, time, height in zip(points, rates, times, heights, strict=False):
                text = one_line(load)[:40]
                place: dict[str, Any] = {"xytext": (4, height), "textcoords": "offset points"}
                axes.annotate(text, (rate, time), color=colour, fontsize="x-small", **place)
