"""Values that Ebbtide chooses for settings, each with its reason."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ebbtide.config.engine import ENGINE_GROUPS, EngineSettings
from ebbtide.config.parsing.checking import settings_of


class Choice(NamedTuple):
    value: Any
    source: Literal["preset", "derived"]
    reason: str
    replaces: bool = False  # a value that was given, and that does not suit this model


def derived(value: Any, reason: str) -> Choice:
    return Choice(value, "derived", reason)


def values_of(choices: Mapping[str, Choice]) -> dict[str, Any]:
    return {name: choice.value for name, choice in choices.items()}


def with_values(settings: EngineSettings, values: Mapping[str, Any]) -> EngineSettings:
    """They do not count as set by the user."""
    changed: dict[str, Any] = {
        "stream_interval": values.get("stream_interval", settings.stream_interval)
    }
    for field, group in groups_of(settings):
        if names := values.keys() & settings_of(type(group)).keys():
            changed[field] = dataclasses.replace(group, **{name: values[name] for name in names})
    return dataclasses.replace(settings, **changed)


def groups_of(settings: EngineSettings) -> Iterator[tuple[str, Any]]:
    """Each settings group, with the name of the field that holds it."""
    for field in dataclasses.fields(settings):
        if isinstance(group := getattr(settings, field.name), ENGINE_GROUPS):
            yield field.name, group
