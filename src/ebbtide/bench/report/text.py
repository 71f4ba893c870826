"""How the benchmarks print: tables, and figures under their labels."""

from collections.abc import Iterable, Mapping, Sequence

from ebbtide.io.logs import one_line

_LONGEST_CELL = 80


def table(rows: Iterable[Sequence[object]], sides: str = "<") -> list[str]:
    """`sides` has < or > for each of the first columns. The rest are aligned to the right."""
    cells = [[_cell(value) for value in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = sides.ljust(len(widths), ">")
    forms = [f"{side}{width}" for side, width in zip(sides, widths, strict=True)]
    return ["  ".join(map(format, row, forms)).rstrip() for row in cells]


def labelled(figures: Mapping[str, float | None]) -> list[str]:
    """A line for each figure that was measured, in vLLM's form, which scripts look for."""
    measured = {label: value for label, value in figures.items() if value is not None}
    return [f"{label + ':':38}{_cell(value):>12}" for label, value in measured.items()]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2f}"
    text = "-" if value is None else one_line(str(value))
    half = _LONGEST_CELL // 2  # both ends are kept: two paths often differ only at the last
    return text if len(text) <= _LONGEST_CELL else f"{text[: half - 3]}...{text[-half:]}"
