"""Draws latency against throughput for results of `ebbtide bench serve`, a point for each load."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Drawing

from ebbtide.bench.report.figures import Figure
from ebbtide.bench.report.significance import Estimate, estimate
from ebbtide.bench.serve.summary import LATENCIES
from ebbtide.io.logs import one_line
from ebbtide.io.output_files import Sources, writing
from ebbtide.types.errors import SettingsError

_COLOURS = ("#0b6e99", "#e08a1e")
_THROUGHPUT = "output_throughput"

Curve = dict[str, dict[str, Estimate]]  # by load, then by figure


def draw(sides: Mapping[str, Sequence[Figure]], path: Path, sources: Sources) -> None:
    curves = {one_line(label): _curve(figures) for label, figures in sides.items()}
    measured = {name for curve in curves.values() for point in curve.values() for name in point}
    panels = [name for name in ("ttft", "tpot", "e2el") if f"mean_{name}_ms" in measured]
    if not panels:
        raise SettingsError("--plot has nothing to draw: no request completed.")
    with matplotlib.rc_context({"text.parse_math": False}):  # the labels are a user's text
        drawing = Drawing(figsize=(4 * len(panels) + 1, 4.2), dpi=110, layout="constrained")
        (row,) = drawing.subplots(1, len(panels), squeeze=False)
        for axes, name in zip(row, panels, strict=True):
            for (label, curve), colour in zip(curves.items(), _COLOURS, strict=False):
                _draw_curve(axes, curve, name, label, colour)
            axes.set(title=LATENCIES[name], xlabel="output tokens a second", ylabel="ms")
            axes.margins(0.15)
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.3)
        drawing.legend(*row[-1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        with writing(path, sources) as file:
            drawing.savefig(file, format=path.suffix[1:].lower())


def _curve(figures: Sequence[Figure]) -> Curve:
    """From the lightest load to the heaviest. Past saturation, throughput does not tell which."""
    points: Curve = {}
    for figure in figures:
        points.setdefault(figure.part, {})[figure.name] = estimate(figure.samples)
    return dict(sorted(points.items(), key=lambda item: _numbers_in(item[0])))


def _numbers_in(load: str) -> list[float]:
    words = load.replace(",", " ").split()
    return [float(word) for word in words if word == "inf" or _is_decimal(word)]


def _is_decimal(word: str) -> bool:
    return word.replace(".", "", 1).isdecimal()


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
