"""Types for the benchmarks' flags, each with its range."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ebbtide.config.parsing.checking import flag_of, notice
from ebbtide.config.parsing.values import parse_int, parse_json_object
from ebbtide.types.errors import SettingsError

MAX_COUNT = 10_000_000
MAX_FACTOR = 1e9
MAX_REPEATS = 1000


def whole(lowest: int, highest: int = MAX_COUNT) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            if lowest <= (value := parse_int(text)) <= highest:
                return value
        except ValueError:
            pass
        raise _refusal(f"a whole number from {lowest} to {highest:,}", text)

    return parse


def number(lowest: float, highest: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if lowest <= (value := float(text)) <= highest:
                return value
        except ValueError:
            pass
        raise _refusal(f"a number from {lowest:g} to {highest:g}", text)

    return parse


count = whole(1)
count_or_zero = whole(0)
positive = number(1 / MAX_FACTOR, MAX_FACTOR)
positive_or_infinite = number(1 / MAX_FACTOR, math.inf)


def path(text: str) -> Path:
    return Path(text).expanduser()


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


def add_repeats(add_argument: Callable[..., object]) -> None:
    add_argument(
        "--repeats",
        type=whole(1, MAX_REPEATS),
        default=1,
        metavar="N",
        help="measure N times, which gives `bench compare` a spread (default: 1)",
    )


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


def _refusal(expected: str, text: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"must be {expected}, not {text[:40]!r}")


def refuse_gpu(device: str, reason: str) -> None:
    """For a benchmark that runs on the CPU, even where `auto` would pick a GPU."""
    if device not in ("auto", "cpu"):
        raise SettingsError(f"--device {device} is not supported here: {reason}. Leave it out.")
