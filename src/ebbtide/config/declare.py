"""How a setting is declared. Its flag, `LLM()` keyword and config key all follow from this."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Value = TypeVar("Value")


@dataclass(frozen=True)
class Declaration:
    help: str
    aliases: tuple[str, ...] = ()  # other spellings of the flag, such as "-tp"
    minimum: float | None = None
    maximum: float | None = None
    # Turns what the user gave into the value, where the field's type is not enough to say how.
    parse: Callable[[Any], Any] | None = None
    secret: bool = False  # kept out of logs and saved results
    why: str = ""  # the default is what it is, for `ebbtide config`


def setting(
    default: Value,
    help: str,
    *,
    aliases: tuple[str, ...] = (),
    minimum: float | None = None,
    maximum: float | None = None,
    parse: Callable[[Any], Any] | None = None,
    secret: bool = False,
    why: str = "",
) -> Value:
    """Declares a field of a frozen settings dataclass. The annotation gives its type or choices."""
    declaration = Declaration(help, aliases, minimum, maximum, parse, secret, why)
    return dataclasses.field(default=default, repr=not secret, metadata={Declaration: declaration})
