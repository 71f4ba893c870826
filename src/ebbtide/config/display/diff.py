"""Compares the settings that a config file or a result recorded with those in effect today."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ebbtide.config.display.effective import Effective, Row, plain
from ebbtide.config.display.writing import served_name
from ebbtide.config.engine import ALL_GROUPS
from ebbtide.config.parsing.checking import KEYWORD, Given, name_of, settings_of
from ebbtide.config.parsing.file import RECORD_KEY, read_config_file
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS
from ebbtide.io.redaction import HIDDEN, redacted_data
from ebbtide.types.errors import SettingsError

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
    file = read_config_file(path, known=None)
    saved = Saved(_values(file.settings), list(map(_values, file.models)) or [{}])
    if len(file.models) == 0:
        saved = Saved({}, [saved.shared])
    names = {name for values in (saved.shared, *saved.models) for name in values}
    if names.isdisjoint(settings_of(*ALL_GROUPS)):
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
        for name, row, value in _changed({**saved.shared, **values}, by_name):
            if row is None:
                change = Difference(None, name, value, None, "gone", "it is not a setting any more")
            else:
                model = None if name in shared else served_name(rows)
                change = Difference(model, name, value, row.value, row.source, row.reason)
            if change not in found:
                found.append(change)
    return found


def _values(given: Mapping[str, Given]) -> dict[str, Any]:
    settings = settings_of(*ALL_GROUPS)
    values = {name: item.value for name, item in given.items() if name != RECORD_KEY}
    for name in values.keys() & settings.keys():
        if _read(name, values[name]) is None:
            values[name] = settings[name].default
    if RECORD_KEY in given and (record := given[RECORD_KEY].value) is not None:
        if not (
            isinstance(record, dict) and all(isinstance(each, dict) for each in record.values())
        ):
            raise given[RECORD_KEY].error(f"{RECORD_KEY} must hold lines of `name: {{value: ...}}`")
        for key, entry in record.items():
            name = name_of(key)
            # A value that was edited in since counts for more than the record.
            is_left_open = name not in settings or _is_default(name, values.get(name))
            if is_left_open and name not in _OF_THE_MOMENT and _was_derived(entry):
                values[name] = entry.get("value")
    return values


def _is_default(name: str, value: Any) -> bool:
    return _read(name, value) in (None, plain(settings_of(*ALL_GROUPS)[name].default))


def _was_derived(entry: Mapping[str, Any]) -> bool:
    """JSON records every setting, and YAML only those that it does not state."""
    return bool(entry.get("source", "derived") == "derived")


def _read(name: str, value: Any) -> Any:
    """One spelling for a value, so that 4K equals 4096."""
    try:
        return plain(settings_of(*ALL_GROUPS)[name].read(Given(value, KEYWORD)))
    except SettingsError:
        return value


def _changed(
    values: Mapping[str, Any], rows: Mapping[str, Row]
) -> Iterator[tuple[str, Row | None, Any]]:
    settings = settings_of(*ALL_GROUPS)
    for name, value in values.items():
        if (row := rows.get(name)) is None:
            if name not in VLLM_FLAGS:
                # Text under an unknown name may be a key whose name was mistyped.
                yield name, None, value if _is_number_or_switch(value) else HIDDEN
        elif not settings[name].declaration.secret:
            value = _read(name, value)
            is_left_open_in_both = row.source == "derived" and _is_default(name, value)
            if value != row.value and not (is_left_open_in_both and value in (None, row.written)):
                yield name, row, redacted_data(value)


def _is_number_or_switch(value: Any) -> bool:
    return re.fullmatch(r"-?[\d.]{1,10}|true|false|none", str(value).lower()) is not None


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
