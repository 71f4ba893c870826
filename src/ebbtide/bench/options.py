"""How the benchmarks declare their flags, and the kinds of value that those take."""

import argparse
import contextlib
import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebbtide.config.parsing.checking import flag_of, notice
from ebbtide.config.parsing.values import parse_int, parse_json_object, parse_seconds
from ebbtide.types.errors import SettingsError

MAX_COUNT = 10_000_000
MAX_FACTOR = 1e9
MAX_REPEATS = 1000
_PLOT_FORMATS = (".png", ".svg", ".pdf")


@dataclass(frozen=True)
class Between:
    """Reads a number, and refuses one outside its range."""

    lowest: float
    highest: float
    is_whole: bool = False

    def __call__(self, text: str) -> float:
        with contextlib.suppress(ValueError):
            value = parse_int(text) if self.is_whole else float(text)
            if self.lowest <= value <= self.highest:
                return value
        if self.is_whole:
            raise refusal(f"a whole number from {self.lowest} to {self.highest:,}", text)
        raise refusal(f"a number from {self.lowest:g} to {self.highest:g}", text)


@dataclass(frozen=True)
class Duration:
    """Reads seconds or a time with a unit, and refuses one outside its range."""

    lowest: float
    highest: float

    def __call__(self, text: str) -> float:
        with contextlib.suppress(ValueError):
            if self.lowest <= (seconds := parse_seconds(text)) <= self.highest:
                return seconds
        limits = f"from {self.lowest:g} to {self.highest:g} seconds"
        raise refusal(f"a time such as 90s, 20m or 2h, {limits}", text)


def whole(lowest: int, highest: int = MAX_COUNT) -> Between:
    return Between(lowest, highest, is_whole=True)


count = whole(1)
count_or_zero = whole(0)
repeats = whole(1, MAX_REPEATS)
positive = Between(1 / MAX_FACTOR, MAX_FACTOR)
positive_or_infinite = Between(1 / MAX_FACTOR, math.inf)


def path(text: str) -> Path:
    return Path(text).expanduser()


def plot(text: str) -> Path:
    if path(text).suffix.lower() not in _PLOT_FORMATS:
        raise argparse.ArgumentTypeError(f"{text} must end in {', '.join(_PLOT_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("needs matplotlib, which Ebbtide's `plot` extra installs")
    return path(text)


def json_object(text: str) -> dict[str, Any]:
    try:
        return parse_json_object(text)
    except ValueError as problem:
        raise argparse.ArgumentTypeError(str(problem)) from None


def pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise argparse.ArgumentTypeError("must be KEY=VALUE")  # not shown: it may be a secret
    return key.strip(), value.strip()


def refusal(expected: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"must be {expected}, not {text[:40]!r}")


SWITCH = {"action": "store_true"}
TOGGLE = {"action": argparse.BooleanOptionalAction}  # has a --no- form too
LIST: dict[str, Any] = {"nargs": "+", "action": "extend"}
_METAVARS = {path: "FILE", plot: "FILE", json_object: "JSON", pair: "KEY=VALUE"}


def section(parser: argparse.ArgumentParser, title: str | None = None) -> Callable[..., None]:
    """Returns a function that adds a flag, under `title` in the help.

    A flag's `kind` is SWITCH, TOGGLE, a tuple of choices, or a function that reads its value.
    """
    group = parser.add_argument_group(title) if title else parser

    def add(names: str, kind: Any, help: str = "", **form: Any) -> None:
        if isinstance(kind, tuple):
            kind = {"choices": kind}
        elif isinstance(kind, Between):
            kind = {"type": kind, "metavar": "N" if kind.is_whole else "X"}
        elif isinstance(kind, Duration):
            kind = {"type": kind, "metavar": "TIME"}
        elif callable(kind):
            kind = {"type": kind, "metavar": _METAVARS.get(kind)}
        if type(form.get("default")) in (int, float, str):
            help += " (default: %(default)s)"
        group.add_argument(*names.split(), help=help, **kind | form)

    return add


def add_repeats(add: Callable[..., None]) -> None:
    add("--repeats", repeats, "measure N times, which gives `bench compare` a spread", default=1)


def refuse_unused(args: argparse.Namespace, names: str, reason: str) -> None:
    """Stops at a flag that was given and would do nothing. `names` have a default of None."""
    for name in names.split():
        if getattr(args, name) is not None:
            raise SettingsError(f"{flag_of(name)} does nothing {reason}. Leave it out.")


def drop_unused(args: argparse.Namespace, names: str, reason: str) -> None:
    """For flags that vLLM passes over, where a refusal would stop a working script."""
    for name in names.split():
        if getattr(args, name) is not None:
            notice(flag_of(name), reason)
            setattr(args, name, None)


def fill_in(args: argparse.Namespace, defaults: dict[str, Any]) -> None:
    """For defaults that depend on other flags."""
    vars(args).update({name: defaults[name] for name in defaults if getattr(args, name) is None})


def refuse_gpu(device: str, reason: str) -> None:
    """For a benchmark that runs on the CPU, even where `auto` would pick a GPU."""
    if device not in ("auto", "cpu"):
        raise SettingsError(f"--device {device} is not supported here: {reason}. Leave it out.")
