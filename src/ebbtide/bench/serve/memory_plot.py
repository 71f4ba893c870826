"""Draws the runs of `ebbtide bench memory`, side by side on one scale."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ebbtide.io.output_files import Sources, writing
from ebbtide.types.sizes import MIB

_TITLES = {"elastic": "Elastic (the default)", "static": "Static (--no-elastic-kv)"}
_MEMORY_COLOUR = "#0b6e99"
_LOAD_COLOUR = "#e08a1e"


def draw(runs: Mapping[str, Mapping[str, Any]], caption: str, path: Path, sources: Sources) -> None:
    figure = Figure(figsize=(10, 4.2), dpi=110, layout="constrained")
    grid = figure.subplots(
        2, len(runs), sharex="col", sharey="row", squeeze=False, height_ratios=(3, 1)
    )
    for (name, run), memory, load in zip(runs.items(), *grid, strict=True):
        times = [time for time, _ in run["resident"]]
        sizes = [size / MIB for _, size in run["resident"]]
        memory.set_title(f"{_TITLES[name]}: {run['mean_bytes'] / MIB:,.0f} MiB on average")
        memory.plot(times, sizes, color=_MEMORY_COLOUR)
        memory.fill_between(times, sizes, color=_MEMORY_COLOUR, alpha=0.15, linewidth=0)
        load.fill_between(*_open_requests(run["requests"]), step="post", color=_LOAD_COLOUR)
        load.set(xlabel="seconds", xlim=(0, max(times[-1], 1)))
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    highest = max(run["peak_bytes"] for run in runs.values()) / MIB
    grid[0, 0].set(ylabel="resident memory, MiB", ylim=(0, 1.08 * highest))
    grid[1, 0].set(ylabel="open requests", ylim=(0, None))
    figure.supxlabel(caption, fontsize="small", color="dimgray", parse_math=False)
    with writing(path, sources) as file:
        figure.savefig(file, format=path.suffix[1:].lower())


def _open_requests(spans: Sequence[tuple[float, float]]) -> tuple[list[float], list[int]]:
    """The times at which the number of open requests changed, and the number from then on."""
    changes = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    return [time for time, _ in changes], list(accumulate(change for _, change in changes))
