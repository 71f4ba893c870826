"""Reads production traces: Azure's CSV of times and lengths, and Mooncake's with prefix hashes."""

import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import dateutil.parser

from ebbtide.bench.data.files import DataFileError, fold, read_records, read_table
from ebbtide.types.checks import shown

TOKENS_PER_HASH = 512
MAX_LENGTH = 100_000_000
MAX_YEARS = 100  # from the first request to the last

_AZURE_COLUMNS = {
    "TIMESTAMP": ("time", "arrival"),
    "ContextTokens": ("input_length", "input_tokens", "prompt_tokens"),
    "GeneratedTokens": ("output_length", "output_tokens", "completion_tokens"),
}
_MOONCAKE_KEYS = ("timestamp", "input_length", "output_length", "hash_ids")

# Digits in groups of three, such as 1,313 or 1.313 or 1 313, and perhaps zeros after the point.
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s_])\d{3}(?:\1\d{3})*(?=(?:(?!\1)[.,]0+)?$)")
_DECIMAL = re.compile(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d+)?")
_YEAR_LAST = re.compile(r"(\d{1,2})([./-])(\d{1,2})\2\d{2,4}(?!\d)")
_SPREADSHEET_DAYS = (36_526, 73_051)  # how a spreadsheet counts the years 2000 to 2099
_EPOCH_MILLISECONDS = 1e11  # as seconds, this would be the year 5138


@dataclass(frozen=True, slots=True)
class TraceEntry:
    arrival: float  # seconds after the first request
    input_len: int
    output_len: int
    hash_ids: tuple[int, ...] = ()  # one for each TOKENS_PER_HASH tokens of the prompt


def read_azure_trace(path: Path) -> list[TraceEntry]:
    """Returns the entries in order of arrival."""
    rows = read_table(path, _AZURE_COLUMNS)
    times = _seconds(path, [(line, cells[0]) for line, cells in rows])
    inputs = _lengths(path, "ContextTokens", [(line, cells[1]) for line, cells in rows])
    outputs = _lengths(path, "GeneratedTokens", [(line, cells[2]) for line, cells in rows])
    return _in_order(path, times, inputs, outputs, [()] * len(rows))


def read_mooncake_trace(path: Path) -> list[TraceEntry]:
    """Returns the entries in order of arrival. The file's times are in milliseconds."""
    times, inputs, outputs, hashes = [], [], [], []
    numbers: dict[str, int] = {}
    for line, record in read_records(path):
        if missing := [key for key in _MOONCAKE_KEYS if record.get(fold(key)) is None]:
            raise DataFileError(path, f'a Mooncake record needs "{missing[0]}"', line)
        time, input_len, output_len, ids = (record[fold(key)] for key in _MOONCAKE_KEYS)
        milliseconds = _number(str(time).strip())
        if milliseconds is None or (isinstance(time, str) and _GROUPED.match(time)):
            problem = f"timestamp {shown(time)} is not a plain number of milliseconds"
            raise DataFileError(path, problem, line)
        if not (isinstance(ids, list) and all(isinstance(id_, int | float | str) for id_ in ids)):
            raise DataFileError(path, f"hash_ids {shown(ids)} is not a list of ids", line)
        times.append(milliseconds / 1000)
        inputs.append((line, str(input_len).strip()))
        outputs.append((line, str(output_len).strip()))
        # Only equality matters, so ids of any spelling are numbered as they first appear.
        names = (str(id_).strip().removesuffix(".0") for id_ in ids)
        hashes.append(tuple(numbers.setdefault(name, len(numbers)) for name in names))
    input_lens = _lengths(path, "input_length", inputs)
    return _in_order(path, times, input_lens, _lengths(path, "output_length", outputs), hashes)


READERS = {"azure": read_azure_trace, "mooncake": read_mooncake_trace}


def _in_order(
    path: Path,
    times: list[float],
    inputs: list[int],
    outputs: list[int],
    hashes: Sequence[tuple[int, ...]],
) -> list[TraceEntry]:
    first = min(times)
    if max(times) - first > MAX_YEARS * 365 * 86_400:
        problem = f"its times span over {MAX_YEARS} years. Check their unit, and for a stray one."
        raise DataFileError(path, problem)
    arrivals = [round(time - first, 6) for time in times]
    entries = map(TraceEntry, arrivals, inputs, outputs, hashes)
    return sorted(entries, key=lambda entry: entry.arrival)


def _lengths(path: Path, name: str, cells: list[tuple[int, str]]) -> list[int]:
    # Lengths are whole, so 1.313 has a thousands mark. Only 1.000 can be read in two ways.
    round_cells = all(cell.endswith((".000", ",000")) for _, cell in cells)
    three_decimals = round_cells and not all(_GROUPED.match(cell) for _, cell in cells)
    if round_cells and not three_decimals:
        line, cell = cells[0]
        problem = f"{name} {shown(cell)} could have thousands or decimals. Write digits only."
        raise DataFileError(path, problem, line)
    lengths = []
    for line, cell in cells:
        grouped = None if three_decimals else _GROUPED.match(cell)
        value = _number(cell if grouped is None else re.sub(r"\D", "", grouped[0]))
        if value is None or not value.is_integer() or not 0 <= value <= MAX_LENGTH:
            problem = f"{name} {shown(cell)} is not a whole number from 0 to {MAX_LENGTH:,}"
            raise DataFileError(path, problem, line)
        lengths.append(int(value))
    return lengths


def _number(text: str) -> float | None:
    if not _DECIMAL.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def _seconds(path: Path, cells: list[tuple[int, str]]) -> list[float]:
    """Reads a column of dates, or of numbers of seconds, as seconds from any origin."""
    if _number(cells[0][1]) is not None:
        return _numeric_seconds(path, cells)
    year_last = [(line, match) for line, cell in cells if (match := _YEAR_LAST.search(cell))]
    day_first = any(int(match[1]) > 12 or match[2] == "." for _, match in year_last)
    month_first = any(int(match[3]) > 12 for _, match in year_last)
    if day_first and month_first:
        raise DataFileError(path, "some dates put the day first and some the month. Use one form.")
    seconds = _date_seconds(path, cells, day_first)
    # The order of day and month matters only if it changes the gaps.
    if year_last and not (day_first or month_first) and seconds != _date_seconds(path, cells, True):
        line, match = year_last[0]
        problem = f"{match[0]} could have the day or the month first. Write dates as 2023-11-16."
        raise DataFileError(path, problem, line)
    return seconds


def _numeric_seconds(path: Path, cells: list[tuple[int, str]]) -> list[float]:
    values = []
    for line, cell in cells:
        if (value := _number(cell)) is None:
            raise DataFileError(path, f"time {shown(cell)} is not a number like the first", line)
        values.append(value)
    if _SPREADSHEET_DAYS[0] <= min(values) <= max(values) < _SPREADSHEET_DAYS[1]:
        problem = (
            f"time {cells[0][1]} could be seconds or a spreadsheet's days. "
            "Write dates as 2023-11-16 18:15:46.680, or seconds from 0."
        )
        raise DataFileError(path, problem, cells[0][0])
    return [value / 1000 for value in values] if min(values) > _EPOCH_MILLISECONDS else values


def _date_seconds(path: Path, cells: list[tuple[int, str]], day_first: bool) -> list[float]:
    dates = []
    for line, cell in cells:
        date = _date(cell, day_first)
        if date is None:
            problem = f"time {shown(cell)} is not a date and time like 2023-11-16 18:15:46.680"
            raise DataFileError(path, problem, line)
        dates.append(date if date.tzinfo else date.replace(tzinfo=UTC))
    return [(date - dates[0]).total_seconds() for date in dates]


def _date(text: str, day_first: bool) -> datetime | None:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        pass
    # Without an hour, as in a spreadsheet's 15:46.7, minutes would be taken for hours.
    if len(text) > 100 or ":" not in text or re.fullmatch(r"\d+:\d+([.,]\d+)?", text):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # an unknown zone name changes no gap
            date = dateutil.parser.parse(text, dayfirst=day_first and not text[:4].isdigit())
        date.utcoffset()  # an offset of a day or more is refused only as it is used
    except (ValueError, ArithmeticError):
        return None
    return date
