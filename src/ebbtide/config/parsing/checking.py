"""Checks what a user gave against the declared settings, and builds the groups from it."""

import dataclasses
import functools
import logging
import reprlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast, get_type_hints

from ebbtide.config.declare import Declaration
from ebbtide.config.parsing.flag_parser import suggestion
from ebbtide.config.parsing.values import alternatives, convert
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

Group = TypeVar("Group")

COMMAND_LINE = "command line"
KEYWORD = "keyword"

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlevel = 2


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def name_of(spelling: str) -> str:
    return spelling.removeprefix("--").replace("-", "_")


@dataclass(frozen=True)
class Given:
    """A value as the user gave it. None means the default."""

    value: Any = dataclasses.field(repr=False)
    source: str  # COMMAND_LINE, KEYWORD, or a place in a file such as "serve.yaml, line 3"

    def spell(self, name: str) -> str:
        """A setting's name as it is written where this value came from."""
        if self.source == KEYWORD:
            return name
        return flag_of(name) if self.source == COMMAND_LINE else name.replace("_", "-")

    def error(self, message: str) -> SettingsError:
        in_file = self.source not in (COMMAND_LINE, KEYWORD)
        return SettingsError(f"{self.source}: {message}" if in_file else message)


@dataclass(frozen=True)
class Setting:
    """One declared field of a settings group."""

    name: str
    annotation: Any
    default: Any
    declaration: Declaration

    def read(self, given: Given) -> Any:
        """The checked value, or None for the default."""
        if self._asks_for_default(given.value):
            return None
        try:
            if self.declaration.parse is not None:
                value = self.declaration.parse(given.value)
            else:
                value = convert(given.value, self.annotation)
            self._check_range(value)
        except ValueError as problem:
            shown = "" if self.declaration.secret else f", not {_brief.repr(given.value)}"
            raise given.error(f"{given.spell(self.name)} {problem}{shown}") from None
        return value

    def _asks_for_default(self, value: Any) -> bool:
        if value is None:
            return True
        if self.default is not None or not isinstance(value, str):
            return False
        if str in alternatives(self.annotation):
            return value in ("", "None")
        return value.lower() in ("", "none", "null", "auto")

    def _check_range(self, value: Any) -> None:
        if not isinstance(value, int | float):
            return
        if (minimum := self.declaration.minimum) is not None and value < minimum:
            raise ValueError(f"must be at least {minimum:,}")
        if (maximum := self.declaration.maximum) is not None and value > maximum:
            raise ValueError(f"must be at most {maximum:,}")


def settings_of(*groups: type[Any]) -> Mapping[str, Setting]:
    """The declared settings of these groups, by name, in the order of their declaration."""
    # mypy takes a class for unhashable, because it looks at its instances' `__hash__`.
    return _read_declarations(cast(Hashable, groups))


@functools.cache
def _read_declarations(groups: Any) -> Mapping[str, Setting]:
    found = {}
    for group in groups:
        annotations = get_type_hints(group)
        for field in dataclasses.fields(group):
            found[field.name] = Setting(
                field.name, annotations[field.name], field.default, field.metadata[Declaration]
            )
    return found


def from_keywords(keywords: Mapping[str, Any]) -> dict[str, Given]:
    given: dict[str, Given] = {}
    for key, value in keywords.items():
        if name_of(key) in given:
            raise SettingsError(f"{name_of(key)} is given twice; keep one spelling of it")
        given[name_of(key)] = Given(value, KEYWORD)
    return given


@dataclass(frozen=True)
class Checked:
    """Values that have passed their checks, and where each came from."""

    values: Mapping[str, Any] = dataclasses.field(repr=False)
    sources: Mapping[str, str]

    def build(self, group: type[Group]) -> Group:
        names = settings_of(group).keys() & self.values.keys()
        return group(**{name: self.values[name] for name in names})


def check(given: Mapping[str, Given], groups: Iterable[type[Any]]) -> Checked:
    """Reads each value for its setting. Other names get vLLM's table, or are refused."""
    settings = settings_of(*groups)
    values = {}
    for name, item in given.items():
        if name in settings:
            if (value := settings[name].read(item)) is not None:
                values[name] = value
        elif name in VLLM_FLAGS:
            _check_vllm_flag(name, item)
        else:
            hint = suggestion(item.spell(name), map(item.spell, [*settings, *VLLM_FLAGS]))
            raise item.error(f"unknown setting {_brief.repr(item.spell(name))}{hint}")
    return Checked(values, {name: given[name].source for name in values})


def _check_vllm_flag(name: str, given: Given) -> None:
    flag = VLLM_FLAGS[name]
    if given.value is None or flag.is_neutral(given.value):
        return
    if flag.is_harmless:
        notice(given.spell(name), flag.reason)
        return
    is_object = "{" in str(given.value)  # vLLM's loaders and connectors take credentials in theirs
    shown = "" if flag.is_switch or is_object else f" {_brief.repr(given.value)}"
    advice = f"Use {flag.neutral[0]} or leave it out." if flag.neutral else "Leave it out."
    raise given.error(f"{given.spell(name)}{shown} is not supported: {flag.reason}. {advice}")


def notice(spelling: str, reason: str) -> None:
    """Tells the user that a setting is accepted and changes nothing."""
    logger.warning("%s has no effect: %s.", spelling, reason)
