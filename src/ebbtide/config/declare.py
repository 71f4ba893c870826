"""How a setting is declared. Its flag, `LLM()` keyword and config key all follow from this."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from ebbtide.config.parsing.values import alternatives, convert

Value = TypeVar("Value")


@dataclasses.dataclass(frozen=True)
class Setting:
    default: Any
    help: str
    aliases: tuple[str, ...] = ()  # other spellings of the flag, such as "-tp"
    minimum: float | None = None
    maximum: float | None = None
    # Turns what the user gave into the value, where the field's type is not enough to say how.
    parse: Callable[[Any], Any] | None = None
    secret: bool = False  # kept out of logs and saved results
    why: str = ""  # the default is what it is, for `ebbtide config`
    # Those of its field, which `settings_of` fills in.
    name: str = ""
    annotation: Any = None

    def checked(self, given: Any) -> Any:
        """The value, or None for the default. Raises ValueError as `convert` does."""
        if given is None or (self.default is None and self._is_word_for_nothing(given)):
            return None
        value = self.parse(given) if self.parse else convert(given, self.annotation)
        if value is not None and self.minimum is not None and value < self.minimum:
            raise ValueError(f"must be at least {self.minimum:,}")
        if value is not None and self.maximum is not None and value > self.maximum:
            raise ValueError(f"must be at most {self.maximum:,}")
        return value

    def _is_word_for_nothing(self, given: Any) -> bool:
        if not isinstance(given, str):
            return False
        if str in alternatives(self.annotation):
            return given in ("", "None")
        return given.lower() in ("", "none", "null", "auto")


def setting(default: Value, help: str, **options: Any) -> Value:
    """Declares a field of a frozen settings dataclass. The annotation gives its type or choices."""
    declared = Setting(default, help, **options)
    return dataclasses.field(
        default=default, repr=not declared.secret, metadata={Setting: declared}
    )
