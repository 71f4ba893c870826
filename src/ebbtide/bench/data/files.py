"""Reads JSON and CSV files the way people save them, for data sets, traces and results."""

import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ebbtide.io.user_text import read_user_text
from ebbtide.types.checks import shown
from ebbtide.types.errors import EbbtideError

MAX_FILE_BYTES = 2**30  # the whole ShareGPT data set is 0.7 GB
_MAX_TITLE_ROWS = 50
_SEPARATORS = ",;\t|"
_NEXT_VALUE = re.compile(r"[^\s\ufeff\x1a,]")


class DataFileError(EbbtideError, ValueError):
    """A data set, trace or result that cannot be read, or that could be read in two ways."""

    def __init__(self, path: Path, problem: str, line: int | None = None) -> None:
        super().__init__(f"{path}{f', line {line}' if line else ''}: {problem}")


def read_records(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The file's objects, with their keys folded."""
    for line, record in read_objects(path):
        yield line, {fold(key): item for key, item in record.items()}


def read_objects(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields each object of a JSON array or of JSON Lines, with its line."""
    text = read_user_text(path, MAX_FILE_BYTES, "data file")
    line, counted = 1, 0
    found = False
    try:
        for position, value in _json_values(text):
            line += text.count("\n", counted, position)
            counted = position
            if not isinstance(value, dict):
                raise DataFileError(path, f"expected a JSON object, not {shown(value)}", line)
            found = True
            yield line, value
    except json.JSONDecodeError as error:
        problem = f"not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}"
        raise DataFileError(path, problem, error.lineno) from None
    except DataFileError:
        raise
    except (RecursionError, ValueError):
        problem = "JSON that is nested too deeply, or a number too long, follows"
        raise DataFileError(path, problem, line) from None
    if not found:
        raise DataFileError(path, "the file has no records")


def read_table(path: Path, columns: Mapping[str, tuple[str, ...]]) -> list[tuple[int, list[str]]]:
    """Returns each row's line and cells, in the order of `columns`: names and their synonyms."""
    text = read_user_text(path, MAX_FILE_BYTES, "data file")
    separator, header_line, header, places = _find_header(path, text, columns)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if reader.line_num <= header_line or not any(cells) or cells[0].startswith("#"):
                continue
            if cells == header:  # files that were joined end to end
                continue
            if len(cells) <= max(places) or any(cells[len(header) :]):
                problem = f"the row has {len(cells)} cells and the header has {len(header)}"
                raise DataFileError(path, problem, reader.line_num)
            rows.append((reader.line_num, [cells[place] for place in places]))
    except csv.Error as error:
        raise DataFileError(path, f"not valid CSV: {error}", reader.line_num) from None
    if not rows:
        raise DataFileError(path, "the file has a header and no rows")
    return rows


def fold(name: str) -> str:
    """Makes `Context Tokens`, `context_tokens` and `ContextTokens` one name."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).lower()


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Yields top-level values, and the items of top-level arrays, one at a time with their offsets.

    Decoding a large file in one call would hold all of it as objects, and be deaf to Ctrl-C.
    """
    decode = json.JSONDecoder(strict=False).raw_decode
    in_array, position = False, 0
    while found := _NEXT_VALUE.search(text, position):
        if found[0] == ("]" if in_array else "["):
            in_array, position = not in_array, found.end()
        else:
            value, position = decode(text, found.start())
            yield found.start(), value
    if in_array:
        raise json.JSONDecodeError("the file ends inside an array", text, len(text))


def _find_header(
    path: Path, text: str, columns: Mapping[str, tuple[str, ...]]
) -> tuple[str, int, list[str], list[int]]:
    """Returns the separator, and the header's line, its cells, and the place of each column."""
    spellings = [{fold(name), *map(fold, others)} for name, others in columns.items()]
    for number, line in enumerate(text[: 2**16].split("\n")[:_MAX_TITLE_ROWS], 1):
        for separator in _SEPARATORS:
            row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            matches = [
                [place for place, cell in enumerate(row) if fold(cell) in names]
                for names in spellings
            ]
            if not all(matches):
                continue
            for name, places in zip(columns, matches, strict=True):
                if len(places) > 1:
                    raise DataFileError(path, f"{len(places)} columns could be {name}", number)
            header = [cell.strip() for cell in row]
            return separator, number, header, [places[0] for places in matches]
    wanted = ", ".join(columns)
    raise DataFileError(path, f"none of the first {_MAX_TITLE_ROWS} lines is a header of {wanted}")
