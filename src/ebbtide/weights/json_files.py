"""Reads the JSON files of a checkpoint, and takes typed values out of them."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.stored import StoredFile

# The index of a mixture of experts with a hundred thousand tensors is about 10 MiB.
MAX_JSON_BYTES = 32 * 2**20
_LONGEST_KEY = 200  # characters, in an error


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise ModelLoadError(f"{path} must hold a JSON object, not {shown(value)}.")
    return value


def read_optional_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    return read_json_object(path) if os.path.exists(path) else {}


def read_optional_fields(path: Path) -> "Fields":
    return Fields(read_optional_object(path), str(path))


def read_json(path: Path) -> object:
    """Takes UTF-8 or UTF-16, with or without a byte-order mark."""
    file = StoredFile.at(path)
    if file.size > MAX_JSON_BYTES:
        raise ModelLoadError(f"{path} has {file.size:,} bytes; the limit is {MAX_JSON_BYTES:,}.")
    content = file.start(file.size)
    try:
        return json.loads(content)
    except UnicodeDecodeError as error:
        raise ModelLoadError(
            f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None
    except RecursionError:
        raise ModelLoadError(f"{path} is nested too deeply to read.") from None
    except ValueError as error:
        raise ModelLoadError(f"{path} is not valid JSON: {error}.") from None


class Fields:
    """Checked values of a JSON object, where null means absent. Remembers what was asked for."""

    def __init__(self, values: Mapping[str, Any], origin: str) -> None:
        self.values = values
        self.origin = origin
        self.asked: set[str] = set()

    def error(self, problem: str) -> ModelLoadError:
        return ModelLoadError(f"{self.origin}: {problem}")

    def wrong(self, key: str, expected: str) -> ModelLoadError:
        if self.values.get(key) is None:
            return self.error(f"{key} is missing; it must be {expected}.")
        return self.error(f"{key} is {shown(self.values[key])}; it must be {expected}.")

    def unasked(self) -> list[str]:
        return [key for key in self.values if key not in self.asked]

    def has(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def part(self, key: str) -> "Fields":
        """An object within this one, which is empty if it is absent."""
        if not isinstance(values := self.get(key, {}), Mapping):
            raise self.wrong(key, "an object")
        return Fields(values, f"{key[:_LONGEST_KEY]} in {self.origin}")

    def integer(self, key: str, low: int, high: int, default: int | None = None) -> int:
        value = self.get(key, default)
        if not is_whole_number(value) or not low <= value <= high:
            raise self.wrong(key, f"a whole number from {low:,} to {high:,}")
        return int(value)

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_number(value) or not low <= value <= high:
            raise self.wrong(key, f"a number from {low:g} to {high:g}")
        return float(value)

    def boolean(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)


def is_whole_number(value: Any) -> bool:
    """Some tools write 2 as 2.0."""
    return _is_number(value) and value == int(value)


def _is_number(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return isinstance(value, int) and not isinstance(value, bool)
