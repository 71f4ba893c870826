"""A checkpoint's regular expressions: what is taken, how one is found, and a text that fits it.

They run on the `regex` package, as in transformers. It can say that a text may still come to
match, and it can be given a time limit.
"""

import re
import time
import warnings
from collections.abc import Callable, Iterable, Mapping

# No public module gives the tree of a pattern, from which come its size and a text that fits it.
from re import _parser  # type: ignore[attr-defined]
from typing import Any, TypeAlias, TypeVar

MAX_PATTERN_CHARACTERS = 1024
MAX_PATTERN_ITEMS = 10_000  # once its counted repetitions are written out, as `regex` does
MAX_MATCHING_MILLISECONDS = 100  # of the CPU for one reply, beyond `_SECONDS_PER_SEARCH`

HOLE = "\ufffe"  # no character; it stands for a name in an example

Match: TypeAlias = re.Match[str]  # `regex` has its own, with the same methods
Result = TypeVar("Result")

_SECONDS = MAX_MATCHING_MILLISECONDS / 1000
_SECONDS_PER_SEARCH = 1e-4
_BOUNDARY = "\uffff"  # no character; it stands for `\b` until its neighbours are known
# What `regex` has beyond `re`, and `re`'s nearest spelling.
_RESPELLINGS = ((r"\\[pP]\{[\w=: -]+\}", r"\\w"), (r"\(\?<(?=\w)", "(?P<"))
_OF_CATEGORIES = {"CATEGORY_SPACE": " ", "CATEGORY_DIGIT": "0", "CATEGORY_NOT_WORD": " "}


class MatchingTime:
    """What one reply may spend on patterns. A search past it raises `TimeoutError`."""

    def __init__(self) -> None:
        self._left = _SECONDS

    def run(self, search: Callable[..., Result], *arguments: Any, **options: Any) -> Result:
        self._left = min(self._left + _SECONDS_PER_SEARCH, _SECONDS)
        if self._left <= 0:
            raise TimeoutError
        start = time.thread_time()
        try:
            # Its clock is the process's, so it must keep the GIL, and gets room for other threads.
            return search(*arguments, **options, concurrent=False, timeout=2 * _SECONDS)
        finally:
            self._left -= time.thread_time() - start


class Pattern:
    """Raises ValueError."""

    def __init__(self, source: object, is_literal: bool = False) -> None:
        import regex  # only a model that declares a template pays for it

        if not isinstance(source, str) or len(source) > MAX_PATTERN_CHARACTERS:
            raise ValueError(f"a pattern is text of up to {MAX_PATTERN_CHARACTERS:,} characters")
        self.source = source
        self.is_literal = is_literal
        self.spellings: tuple[str, ...]  # in which to look for special tokens
        self.spellings = (re.sub(r"\\(\W)", r"\1", source),)
        for own, usual in _RESPELLINGS:
            source = re.sub(own, usual, source)
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = _parser.parse(source)
            if self._tree.state.flags & re.VERBOSE or _num_items(self._tree) > MAX_PATTERN_ITEMS:
                raise ValueError("it is verbose, or repeats too much")
            self.compiled = regex.compile(self.source, regex.DOTALL)
            # It never matches. So a partial match is where more text could change the outcome.
            self.undecided = regex.compile(f"(?>{self.source})(?!)", regex.DOTALL)
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            raise ValueError(f"the pattern {self.source[:80]!r} is not taken: {error}") from None

    @classmethod
    def of_literals(cls, literals: list[str]) -> "Pattern":
        # The longer comes first only where one begins another, so that the first stays the example.
        ordered = sorted(literals, key=lambda each: -sum(map(each.startswith, literals)))
        pattern = cls("|".join(map(re.escape, ordered)), is_literal=True)
        pattern.spellings = tuple(literals)
        return pattern

    @property
    def groups(self) -> list[str]:
        return list(self.compiled.groupindex)

    @property
    def has_alternatives(self) -> bool:
        """Outside all brackets, where they would take in any pattern that is joined to it."""
        return "|" in _outside_brackets(self.source)

    def example(self, **groups: str) -> str:
        """A short text that is likely to match, with these texts for its named groups."""
        numbers = self._tree.state.groupdict
        given = {numbers[name]: text for name, text in groups.items() if name in numbers}
        text = re.sub(rf"(?<=\w){_BOUNDARY}+(?=\w)", " ", _example(self._tree, given))
        return text.replace(_BOUNDARY, "")


def _outside_brackets(source: str) -> str:
    text, count = re.sub(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", "", source, flags=re.DOTALL), 1
    while count:
        text, count = re.subn(r"\([^()]*\)", "", text)
    return text


def _subtrees(argument: object) -> Iterable[Any]:
    if isinstance(argument, _parser.SubPattern):
        yield argument
    elif isinstance(argument, list | tuple):
        for each in argument:
            yield from _subtrees(each)


def _num_items(tree: Any) -> int:
    total = 0
    for operator, argument in tree:
        copies = argument[0] + 1 if operator.name.endswith("_REPEAT") else 1
        total += 1 + copies * sum(map(_num_items, _subtrees(argument)))
    return total


def _example(tree: Any, groups: Mapping[int, str]) -> str:
    parts = []
    for operator, argument in tree:
        match operator.name:
            case "LITERAL":
                parts.append(chr(argument))
            case "RANGE":
                parts.append(chr(argument[0]))
            case "CATEGORY":
                parts.append(_OF_CATEGORIES.get(argument.name, "a"))
            case "ANY" | "NOT_LITERAL" | "NEGATE":
                parts.append("a")
            case "IN":
                parts.append(_example(argument[:1], groups))
            case "SUBPATTERN" if argument[0] in groups:
                parts.append(groups[argument[0]])
            case "SUBPATTERN" | "BRANCH" | "ATOMIC_GROUP":
                parts.append(_example(next(iter(_subtrees(argument))), groups))
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, _, item = argument
                if least:
                    parts.append(least * _example(item, groups))
            case "AT" if argument.name == "AT_BOUNDARY":
                parts.append(_BOUNDARY)
    return "".join(parts)
