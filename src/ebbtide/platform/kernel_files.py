"""Reads the small files of /proc and /sys. One that is missing or odd counts as empty."""

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

MAX_CPUS = 8192  # Linux's own limit


def read_text(path: Path) -> str:
    try:
        # Some kernels end a list of CPUs with a NUL.
        return path.read_text(errors="replace").rstrip("\0").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_fields(path: Path) -> dict[str, int]:
    rows = (line.split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def read_list(path: Path) -> list[int]:
    try:
        return parse_list(read_text(path))
    except ValueError:
        return []


def parse_list(text: str) -> list[int]:
    """Takes CPUs or nodes as the kernel writes them, such as 0-3,8. Keeps their order."""
    numbers: dict[int, None] = {}
    for item in text.split(","):
        ends = [end.strip() for end in item.split("-")]
        if len(ends) > 2 or not all(end.isdecimal() and len(end) < 10 for end in ends):
            raise ValueError("is not a list of numbers such as 0-7,16")
        first, last = int(ends[0]), int(ends[-1])
        if not first <= last < MAX_CPUS:
            raise ValueError(f"needs ranges that rise, and numbers below {MAX_CPUS:,}")
        numbers.update(dict.fromkeys(range(first, last + 1)))
    return list(numbers)


def format_list(numbers: Iterable[int]) -> str:
    ranges = []
    for _, run in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(ranges)
