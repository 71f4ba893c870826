"""`EngineArgs`: the keywords of `LLM()` as an object, and as flags of another program."""

import argparse
import dataclasses
import functools
import os
from typing import Any, Self, TypeVar

from ebbtide.config.engine import ALL_GROUPS, EngineSettings
from ebbtide.config.parsing.arguments import KEYWORDS, add_keyword_flags, read_keyword_flags
from ebbtide.config.parsing.checking import from_keywords, refuse_unknown, settings_of

__all__ = ["AsyncEngineArgs", "EngineArgs"]

Parser = TypeVar("Parser", bound=argparse._ActionsContainer)


@functools.cache
def _fields_of(names: tuple[str, ...]) -> dict[str, dataclasses.Field[Any]]:
    made = dataclasses.make_dataclass("Keywords", names)
    return {field.name: field for field in dataclasses.fields(made)}


class _GivenFields:
    """An instance's fields are the keywords that it was given.

    So `LLM(**asdict(args))` leaves the others to the device and the preset, as `LLM()` does.
    """

    def __get__(self, instance: object, _: type) -> dict[str, dataclasses.Field[Any]]:
        return _fields_of(KEYWORDS if instance is None else tuple(vars(instance)))


class EngineArgs:
    """Its attributes may be changed until the engine is made. It works as a dataclass."""

    __dataclass_fields__ = _GivenFields()

    def __init__(self, model: str | os.PathLike[str] = "", **keywords: Any) -> None:
        refuse_unknown(from_keywords(keywords), settings_of(*ALL_GROUPS))
        vars(self).update(model=model, **keywords)

    def __getattr__(self, name: str) -> Any:
        """A setting that was not given reads as its default."""
        if name not in settings_of(*ALL_GROUPS):
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}")
        return settings_of(*ALL_GROUPS)[name].default

    def __repr__(self) -> str:
        return f"{type(self).__name__}(model={self.model!r}, ...)"

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds a flag for each keyword, unless the parser has that flag already."""
        add_keyword_flags(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        return cls(**read_keyword_flags(args))

    def to_settings(self) -> EngineSettings:
        return EngineSettings.from_keywords(**vars(self))


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that vLLM has for those of `AsyncLLMEngine`."""
