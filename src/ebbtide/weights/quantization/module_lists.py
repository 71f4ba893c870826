"""The lists of modules in a quantization config: names, globs, regular expressions and classes.

Tools write them in the names that a model had in memory, whose prefix may not be the checkpoint's.
"""

import fnmatch
import math
import re
import time
from collections.abc import Sequence
from typing import Self

import regex

from ebbtide.weights.json_files import Fields

MAX_MODULE_NAMES = 2**18
MAX_RULES = 256  # lists, each of which is asked of every module
MAX_ENTRY_LENGTH = 1000
MAX_PATTERN_CHARACTERS = 2**16  # in a list
MAX_MATCHING_SECONDS = 10.0  # of CPU time, for all the modules of a model
REGEX_MARK = "re:"

_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "backbone.")
_PREFIX = "model."  # stands for any of those
_HEAD = "lm_head"
_EMBEDDING = re.compile(r"(.*\.)?(embed_\w+|embeddings|wte|wpe)")
_REGEX_SIGNS = re.compile(r"[\\^$+(|]")  # transformers takes any entry for a regular expression
_GLOB_SIGNS = re.compile(r"[*?\[]")


class ModuleList:
    """A name stands for any module that has it as a run of whole parts: `mlp` for `0.mlp.up`."""

    def __init__(self, entries: Sequence[str], config: Fields, key: str) -> None:
        """`config` and `key` say where they are from, for errors."""
        self._config, self._key = config, key
        self._names: set[str] = set()
        patterns, size = [], 0
        for entry in entries:
            if len(entry) > MAX_ENTRY_LENGTH:
                raise config.wrong(key, f"made of names of at most {MAX_ENTRY_LENGTH:,} characters")
            if entry.startswith(REGEX_MARK) or _REGEX_SIGNS.search(entry):
                patterns.append(entry.removeprefix(REGEX_MARK))
                size += _unrolled_size(entry)
            elif _GLOB_SIGNS.search(entry):
                glob = _usual_name(entry.removeprefix(".") if entry.startswith(".*") else entry)
                patterns += [_as_regex(glob), _as_regex(glob.rstrip(".") + ".*")]
                size += len(entry)
            else:
                self._names.add(_usual_name(entry).strip("."))
        if size > MAX_PATTERN_CHARACTERS:
            raise config.error(
                f"the patterns in {key} have over {MAX_PATTERN_CHARACTERS:,} characters, with "
                "each repeat counted. That is the limit."
            )
        self._first_parts = {name.partition(".")[0] for name in self._names}
        self._pattern = self._compiled(patterns) if patterns else None
        self._seconds_left = MAX_MATCHING_SECONDS

    @classmethod
    def read(cls, config: Fields, *keys: str, besides: Sequence[str] = ()) -> Self:
        """Of the first of `keys` that is there."""
        key = max(keys, key=config.has)
        return cls([*names_at(config, key), *besides], config, key)

    @classmethod
    def every_linear(cls, config: Fields) -> Self:
        return cls(["Linear"], config, "")

    def __contains__(self, module: object) -> bool:
        assert isinstance(module, str)
        if ("Embedding" if _EMBEDDING.fullmatch(module) else "Linear") in self._names:
            return True
        name = _usual_name(module)
        return self._is_named(name.split(".")) or self._is_matched(name)

    def _is_named(self, parts: Sequence[str]) -> bool:
        starts = (at for at, part in enumerate(parts) if part in self._first_parts)
        runs = (parts[at : last + 1] for at in starts for last in range(at, len(parts)))
        return any(".".join(run) in self._names for run in runs)

    def _is_matched(self, name: str) -> bool:
        if self._pattern is None:
            return False
        spellings = [name]
        if name.startswith(_PREFIX):
            spellings += [prefix + name.removeprefix(_PREFIX) for prefix in _PREFIXES]
        started, left = time.thread_time(), max(self._seconds_left, 0)
        try:
            return any(self._pattern.match(each, timeout=left) for each in spellings)
        except (TimeoutError, MemoryError):
            raise self._config.error(
                f"the patterns in {self._key} take over {MAX_MATCHING_SECONDS:g} s to match."
            ) from None
        finally:
            self._seconds_left -= time.thread_time() - started

    def _compiled(self, patterns: Sequence[str]) -> regex.Pattern[str]:
        whole = "|".join(f"(?:{pattern})" for pattern in patterns)
        try:
            re.compile(whole)  # the syntax is that of `re`, which has no time limit
            return regex.compile(whole, cache_pattern=False)
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            problem = getattr(error, "msg", "it is too large")
            raise self._config.error(
                f"{self._key} has a regular expression that cannot be read: {problem}."
            ) from None


def names_at(config: Fields, key: str) -> list[str]:
    names = config.get(key, [])
    is_list = isinstance(names, list) and len(names) <= MAX_MODULE_NAMES
    if not is_list or not all(isinstance(name, str) for name in names):
        raise config.wrong(key, f"a list of at most {MAX_MODULE_NAMES:,} names")
    return list(names)


def _unrolled_size(pattern: str) -> int:
    """At most: compiling writes out the least number of each repeat, as in `a{3,}`."""
    counts = re.findall(r"\{\D*(\d+)", pattern)
    return len(pattern) * math.prod(max(int(count), 1) for count in counts)


def _as_regex(glob: str) -> str:
    return fnmatch.translate(glob).replace(r"\z", r"\Z")  # Python 3.14's, which `regex` may lack


def _usual_name(name: str) -> str:
    if name.endswith(f".{_HEAD}"):
        return _HEAD
    prefix = next(filter(name.startswith, _PREFIXES), None)
    return name if prefix is None else _PREFIX + name.removeprefix(prefix)
