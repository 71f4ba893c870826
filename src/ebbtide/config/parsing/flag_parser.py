"""An argument parser that takes vLLM's spellings of a flag and reports a mistake in one line."""

import argparse
import difflib
import json
import logging
import re
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from ebbtide.config.parsing.llama_cpp_flags import LLAMA_CPP_FLAGS
from ebbtide.config.parsing.values import parse_bool, parse_json_object
from ebbtide.types.errors import SettingsError

logger = logging.getLogger(__name__)

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]+)?(?:=(.*))?", re.DOTALL)
_LONGEST_NAME = 80


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message that offers the known name nearest to a mistyped one, if any is near."""
    names = sorted(known)
    wanted = name[:_LONGEST_NAME].lower()
    # A prefix says more than a count of edits does.
    longer = [other for other in names if other.startswith(wanted) and len(wanted) > 3]
    nearest = difflib.get_close_matches(wanted, longer, n=1, cutoff=0)
    nearest = nearest or difflib.get_close_matches(wanted, names, n=1, cutoff=0.7)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class FlagParser(argparse.ArgumentParser):
    """Adds to argparse: `--snake_case`, `--switch=False`, `--json.key value`, and suggestions.

    A unique prefix of a flag gets a notice, as a later flag may break it. Raises `SettingsError`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_command_line(self, words: Sequence[str]) -> argparse.Namespace:
        """Like `parse_args`, and positional arguments may stand between flags."""
        self.usage = self._short_usage()
        words = self._normalise(words)
        # The intermixed parser loses `--`, and hides from the help what positionals default to.
        if not {"--", "-h", "--help"}.isdisjoint(words):
            return super().parse_args(words)
        return self.parse_intermixed_args(words)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_args(self._normalise(args), namespace)

    def error(self, message: str) -> NoReturn:
        raise SettingsError(f"{message} (see `{self.prog} --help`)")

    def _short_usage(self) -> str:
        """argparse would list every flag in the usage line, and then again below it."""
        forms: dict[int | str | None, str] = {"?": "[{}]", "*": "[{} ...]", "+": "{} ..."}
        positionals = [
            forms.get(action.nargs, "{}").format(action.metavar or action.dest)
            for action in self._get_positional_actions()
        ]
        return " ".join([self.prog, *positionals, "[flags]"])

    def _normalise(self, words: Iterable[str] | None) -> list[str]:
        """Rewrites the words in the one spelling that argparse knows."""
        pending = deque(sys.argv[1:] if words is None else words)
        result: list[str] = []
        whole: dict[str, str] = {}
        dotted: dict[str, list[tuple[str, str | None]]] = {}
        while pending and pending[0] != "--":
            word = pending.popleft()
            match = _FLAG.fullmatch(re.sub(r"^-O(\d)$", r"-O=\1", word))
            if match is None or self._is_for_argparse(match[1]):
                result.append(word)
                continue
            flag, path, value = self._known_flag(match[1]), match[2], match[3]
            count = self._option_string_actions[flag].nargs
            if count == 0:
                if value is None and pending and pending[0].lower() in ("true", "false"):
                    value = pending.popleft()
                result += self._switch(flag + (path or ""), value)
                continue
            takes_one = count is None or path is not None
            if value is None and takes_one and pending and not self._is_flag(pending[0]):
                value = pending.popleft()  # it may start with a dash, as -1e3 does
            if value == "--":
                raise SettingsError(f"{flag} cannot take -- as its value")  # argparse drops it
            if path is not None:
                dotted.setdefault(flag, []).append((path, value))
            elif value is None:
                result.append(flag)
            else:
                result.append(f"{flag}={value}")
                whole[flag] = value
        for flag, parts in dotted.items():
            result.append(f"{flag}={_assemble(flag, whole.get(flag, '{}'), parts)}")
        return result + list(pending)

    def _is_for_argparse(self, spelling: str) -> bool:
        """Whether to pass a flag on as it is written."""
        return False

    def _is_flag(self, word: str) -> bool:
        match = _FLAG.fullmatch(word)
        if match is None:
            return word == "--"
        return word.startswith("--") or match[1] in self._option_string_actions

    def _known_flag(self, spelling: str) -> str:
        flag = spelling.replace("_", "-")
        actions = self._option_string_actions
        if flag in actions:
            return flag
        longer = sorted(name for name in actions if flag.startswith("--") and name.startswith(flag))
        takes_a_model = "--max-model-len" in actions
        if flag in LLAMA_CPP_FLAGS and takes_a_model and len(longer) != 1:
            raise SettingsError(f"{flag} is llama.cpp's flag. {LLAMA_CPP_FLAGS[flag]}")
        if not longer:
            hint = suggestion(flag, actions) or f"; see `{self.prog} --help`"
            raise SettingsError(f"unknown flag {spelling[:_LONGEST_NAME]}{hint}")
        # Two names of one flag are no ambiguity, unless one is the other's negation.
        if len({(actions[name], name.startswith("--no-")) for name in longer}) > 1:
            raise SettingsError(f"flag {spelling} is ambiguous: it may be {', '.join(longer)}")
        logger.warning("Taking %s for %s.", spelling, longer[0])
        return longer[0]

    def _switch(self, flag: str, value: str | None) -> list[str]:
        if value is None:
            return [flag]
        try:
            if parse_bool(value):
                return [flag]
        except ValueError as problem:
            raise SettingsError(f"{flag} {problem}, not {value[:_LONGEST_NAME]!r}") from None
        opposite = f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        return [opposite] if opposite in self._option_string_actions else []


def _assemble(flag: str, whole: str, parts: list[tuple[str, str | None]]) -> str:
    """The JSON text of a flag's object, with its dotted parts laid over it."""
    try:
        target = parse_json_object(whole)
        for path, text in parts:
            _set_path(target, path, text)
        return json.dumps(parse_json_object(target))
    except ValueError as problem:
        raise SettingsError(f"{flag} {problem}") from None


def _set_path(target: dict[str, Any], path: str, text: str | None) -> None:
    """Stores `--flag.a.b text` as {"a": {"b": text}}. A final `+` appends to a list."""
    if text is None:
        raise ValueError(f"needs a value for {path}")
    *parents, key = path[1:].removesuffix("+").split(".")
    for parent in parents:
        target = target.setdefault(parent, {})
        if not isinstance(target, dict):
            raise ValueError(f"cannot set {path}: {parent!r} already has a value")
    if not path.endswith("+"):
        target[key] = _json_or_text(text)
    elif isinstance(items := target.setdefault(key, []), list):
        items.extend(_json_or_text(item) for item in text.split(","))
    else:
        raise ValueError(f"cannot append to {key!r}, which is not a list")


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text
