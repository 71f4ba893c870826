"""Checks what a user gave against the declared settings, and builds the groups from it."""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, get_type_hints

from ebbtide.config.declare import Setting
from ebbtide.config.parsing.flag_parser import suggestion
from ebbtide.config.parsing.vllm_flags import VLLM_FLAGS, VllmFlag
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

Group = TypeVar("Group")

COMMAND_LINE = "command line"
KEYWORD = "keyword"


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

    def read(self, setting: Setting) -> Any:
        """The checked value, or None for the default."""
        try:
            return setting.checked(self.value)
        except ValueError as problem:
            value = "" if setting.secret else f", not {shown(self.value)}"
            raise self.error(f"{self.spell(setting.name)} {problem}{value}") from None


Layer = dict[str, Given]  # what one place gives, by the setting's name


def settings_of(*groups: Any) -> Mapping[str, Setting]:
    """The declared settings of these groups, by name, in the order of their declaration."""
    return _read_declarations(groups)


@functools.cache
def _read_declarations(groups: tuple[Any, ...]) -> Mapping[str, Setting]:
    found = {}
    for group in groups:
        annotations = get_type_hints(group)
        for field in dataclasses.fields(group):
            found[field.name] = dataclasses.replace(
                field.metadata[Setting], name=field.name, annotation=annotations[field.name]
            )
    return found


def from_keywords(keywords: Mapping[str, Any]) -> Layer:
    given: Layer = {}
    for key, value in keywords.items():
        if name_of(key) in given:
            raise SettingsError(f"{name_of(key)} is given twice; keep one spelling of it")
        given[name_of(key)] = Given(value, KEYWORD)
    return given


@dataclass(frozen=True)
class Checked:
    """Values that have passed their checks, and where each came from."""

    values: dict[str, Any] = dataclasses.field(repr=False)
    sources: dict[str, str]

    def build(self, group: type[Group]) -> Group:
        names = settings_of(group).keys() & self.values.keys()
        return group(**{name: self.values[name] for name in names})


def check(given: Mapping[str, Given], groups: Iterable[type[Any]]) -> Checked:
    """Reads each value for its setting. Other names get vLLM's table, or are refused."""
    settings = settings_of(*groups)
    refuse_unknown(given, settings)
    values = {}
    for name, item in given.items():
        if name not in settings:
            _check_vllm_flag(VLLM_FLAGS[name], item)
        elif (value := item.read(settings[name])) is not None:
            values[name] = value
    return Checked(values, {name: given[name].source for name in values})


def refuse_unknown(given: Mapping[str, Given], known: Collection[str]) -> None:
    for name, item in given.items():
        if name not in known and name not in VLLM_FLAGS:
            hint = suggestion(item.spell(name), map(item.spell, [*known, *VLLM_FLAGS]))
            spelling = re.split(r"[\s:=]", item.spell(name))[0]  # a value may have run into it
            raise item.error(f"unknown setting {shown(spelling)}{hint}")


def _check_vllm_flag(flag: VllmFlag, given: Given) -> None:
    if given.value is None or flag.is_neutral(given.value):
        return
    spelling = given.spell(flag.name)
    if flag.is_harmless:
        notice(spelling, flag.help)
        return
    is_object = "{" in str(given.value)  # vLLM's loaders and connectors take credentials in theirs
    value = "" if flag.is_switch or is_object else f" {shown(given.value)}"
    advice = f"Use {flag.neutral[0]} or leave it out." if flag.neutral else "Leave it out."
    raise given.error(f"{spelling}{value} is not supported: {flag.help}. {advice}")


def notice(spelling: str, reason: str) -> None:
    """Tells the user that a setting is accepted and changes nothing."""
    logger.warning("%s has no effect: %s.", spelling, reason)
