"""Compares the settings that a config file or a result recorded with those in effect today."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebbtide.config.display.effective import Effective, Row, plain
from ebbtide.config.display.writing import served_name
from ebbtide.config.engine import ALL_GROUPS
from ebbtide.config.parsing.checking import Layer, name_of, settings_of
from ebbtide.config.parsing.file import RECORD_KEY, read_config_file
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS
from ebbtide.io.redaction import HIDDEN, redacted_data
from ebbtide.types.errors import SettingsError

_SETTINGS = settings_of(*ALL_GROUPS)
# By default these follow what is free at the moment, so only what the user set is compared.
_OF_THE_MOMENT = ("memory_limit", "host_memory_limit")


@dataclass(frozen=True)
class Saved:
    """Values by setting, as plain data. None is "left to Ebbtide", with no record of the result."""

    shared: Mapping[str, Any]
    models: Sequence[Mapping[str, Any]]  # at least one, which may not name its `model`

    @property
    def model_ids(self) -> list[str]:
        ids = (each.get("model") for each in self.models)
        return list(dict.fromkeys(each for each in ids if each and isinstance(each, str)))


class Difference(NamedTuple):
    model: str | None  # None for what all the models share
    setting: str
    saved: Any
    today: Any
    source: str  # of today's value, or "gone"
    reason: str


def read_saved_config(path: str) -> Saved:
    """Takes settings that no longer exist, and values that are no longer allowed."""
    shared, models = read_config_file(path)
    if not models:
        shared, models = {}, [shared]
    saved = Saved(_values(shared), list(map(_values, models)))
    if _SETTINGS.keys().isdisjoint(itertools.chain(saved.shared, *saved.models)):
        raise SettingsError(
            f"{path} holds no settings. Give a config file or a benchmark's result."
        )
    return saved


def differences(saved: Saved, today: Effective) -> list[Difference]:
    """Of the settings that were saved. One that the file lacks follows today's default anyway."""
    shared = {row.name: row for row in today.shared}
    found: list[Difference] = []
    for values in saved.models:
        rows = _counterpart(values, today, is_alone=len(saved.models) == 1)
        if rows is None:
            found.append(Difference(None, "model", values.get("model"), None, "gone", "not given"))
            continue
        by_name = shared | {row.name: row for row in rows}
        for name, value in {**saved.shared, **values}.items():
            if (row := by_name.get(name)) is None and name not in VLLM_FLAGS:
                change = _gone(name, value)
            elif row is not None and _has_changed(value := _read(name, value), row):
                model = None if name in shared else served_name(rows)
                value = redacted_data(value)
                change = Difference(model, name, value, row.value, row.source, row.reason)
            else:
                continue
            if change not in found:
                found.append(change)
    return found


def _values(given: Layer) -> dict[str, Any]:
    values = {name: item.value for name, item in given.items()}
    record = values.pop(RECORD_KEY, None)
    if record is None:
        record = {}
    if not (isinstance(record, dict) and all(isinstance(each, dict) for each in record.values())):
        raise given[RECORD_KEY].error(f"{RECORD_KEY} must hold lines of `name: {{value: ...}}`")
    for name in values.keys() & _SETTINGS.keys():
        if _read(name, values[name]) is None:
            values[name] = _SETTINGS[name].default
    for key, entry in record.items():
        name = name_of(key)
        # JSON records every setting, and YAML only those that it does not state.
        was_derived = entry.get("source", "derived") == "derived"
        # A value that was edited in since counts for more than the record.
        is_left_open = name not in _SETTINGS or _is_default(name, values.get(name))
        if was_derived and is_left_open and name not in _OF_THE_MOMENT:
            values[name] = entry.get("value")
    return values


def _is_default(name: str, value: Any) -> bool:
    return _read(name, value) in (None, plain(_SETTINGS[name].default))


def _read(name: str, value: Any) -> Any:
    """One spelling for a value, so that 4K equals 4096."""
    try:
        return plain(_SETTINGS[name].checked(value))
    except ValueError:
        return value


def _has_changed(saved: Any, today: Row) -> bool:
    if _SETTINGS[today.name].secret or saved == today.value:
        return False
    is_left_open_in_both = today.source == "derived" and _is_default(today.name, saved)
    return not (is_left_open_in_both and saved in (None, today.written))


def _gone(name: str, value: Any) -> Difference:
    """Text under an unknown name may be a key whose name was mistyped."""
    is_number_or_switch = re.fullmatch(r"-?[\d.]{1,10}|true|false|none", str(value).lower())
    shown = value if is_number_or_switch else HIDDEN
    return Difference(None, name, shown, None, "gone", "it is not a setting any more")


def _counterpart(
    values: Mapping[str, Any], today: Effective, is_alone: bool
) -> Sequence[Row] | None:
    """Today's model of the same served name, or else of the same id, or else the only one."""
    names = _read("served_model_name", values.get("served_model_name"))
    for rows in today.models:
        if isinstance(names, list) and served_name(rows) in names:
            return rows
    for rows in today.models:
        if any(row.name == "model" and row.value == values.get("model") for row in rows):
            return rows
    return today.models[0] if is_alone else None
