"""Reads a schema's `pattern`, in ECMAScript's syntax with Python's and Rust's additions."""

import re
from dataclasses import dataclass
from typing import TypeAlias

Ranges: TypeAlias = tuple[tuple[int, int], ...]  # of code points: sorted, with both ends inside


@dataclass(frozen=True, slots=True)
class Characters:
    """Any one of the ranges or of the named classes, or if `is_negated` any other."""

    ranges: Ranges
    named: str = ""  # such as \p{L} and [:digit:], which only llguidance knows
    is_negated: bool = False


@dataclass(frozen=True, slots=True)
class Concat:
    parts: "tuple[Node, ...]"


@dataclass(frozen=True, slots=True)
class Alternation:
    options: "tuple[Node, ...]"
    flags: str = ""  # as in (?i:...)


@dataclass(frozen=True, slots=True)
class Repeat:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, slots=True)
class Look:
    body: "Node"
    is_ahead: bool
    is_positive: bool


Node: TypeAlias = Characters | Concat | Alternation | Repeat | Look

LAST_CODE_POINT = 0x10FFFF
ANY = Characters(((0, LAST_CODE_POINT),))
ANY_TEXT = Repeat(ANY, 0, None)
START = Look(ANY, is_ahead=False, is_positive=False)
END = Look(ANY, is_ahead=True, is_positive=False)

_CLASSES: dict[str, Ranges] = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": (
        *((0x09, 0x0D), (0x20, 0x20), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680)),
        *((0x2000, 0x200A), (0x2028, 0x2029), (0x202F, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000)),
    ),
}
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "0": 0, "a": 7, "b": 8}
_LOOKS = {"=": (True, True), "!": (True, False), "<=": (False, True), "<!": (False, False)}
_WORD = Characters(_CLASSES["w"])
_CODE_POINT = r"\\(?:[ux]\{(H+)\}|U(H{8})|u(H{4})|x(H{2}))".replace("H", "[0-9a-fA-F]")
_QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Node:
    """Raises ValueError."""
    parser = _RegexParser(pattern)
    flags = parser.take(r"\(\?([a-zA-Z]+)\)")
    parser.dot_matches_all = bool(flags and "s" in flags[1])
    node = parser.choice(flags[1] if flags else "")
    if parser.position < len(pattern):
        raise ValueError("it has an unopened group")
    return node


def complement(ranges: Ranges) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return (*gaps, (start, LAST_CODE_POINT)) if start <= LAST_CODE_POINT else tuple(gaps)


def _single(code: int) -> Characters:
    return Characters(((code, code),))


def _word_edge(is_edge: bool) -> Node:
    sides = ((before, before != is_edge) for before in (True, False))
    looks = ((Look(_WORD, False, before), Look(_WORD, True, after)) for before, after in sides)
    return Alternation(tuple(map(Concat, looks)))


class _RegexParser:
    def __init__(self, text: str) -> None:
        self.position = 0
        self.dot_matches_all = False
        self._text = text

    def take(self, regex: str) -> re.Match[str] | None:
        found = re.compile(regex, re.DOTALL).match(self._text, self.position)
        if found:
            self.position = found.end()
        return found

    def choice(self, flags: str = "") -> Node:
        options = [self._concat()]
        while self.take(r"\|"):
            options.append(self._concat())
        flags = re.sub("[su]", "", flags).rstrip("-")  # `dot_matches_all` has dealt with s
        return Alternation(tuple(options), flags) if len(options) > 1 or flags else options[0]

    def _concat(self) -> Node:
        parts = []
        while not self.take(r"(?=[|)]|\Z)"):
            node = self._atom()
            if found := self.take(r"([*+?])\??"):
                node = Repeat(node, *_QUANTIFIERS[found[1]])
            elif found := self.take(r"\{(\d+)(,(\d*))?\}\??"):
                most = found[3] if found[2] else found[1]
                node = Repeat(node, int(found[1]), int(most) if most else None)
            parts.append(node)
        return Concat(tuple(parts))

    def _atom(self) -> Node:
        if self.take(r"\^|\\A"):
            return START
        if self.take(r"\$|\\[Zz]"):
            return END
        if found := self.take(r"\\([bB])"):
            return _word_edge(found[1] == "b")
        if self.take(r"\\[1-9]|\\k<|\(\?P="):
            raise ValueError("it has a back-reference")
        if self.take(r"\("):
            return self._group()
        if found := self.take(r"\[(\^?)"):
            return self._class(bool(found[1]))
        if self.take(r"\."):
            return ANY if self.dot_matches_all else Characters(complement(((10, 10),)))
        if self.take("[*+?]"):
            raise ValueError("it has a repetition of nothing")
        return self._character()

    def _group(self) -> Node:
        look = self.take(r"\?(<?[=!])")
        opening = None if look else self.take(r"\?(?:P?<\w+>|([a-zA-Z-]*):)")
        flags = (opening and opening[1]) or ""
        outside = self.dot_matches_all
        if "s" in flags:
            self.dot_matches_all = "s" in flags.partition("-")[0]
        body = self.choice(flags)
        self.dot_matches_all = outside
        if not self.take(r"\)"):
            raise ValueError("it has an unclosed group")
        return Look(body, *_LOOKS[look[1]]) if look else body

    def _class(self, is_negated: bool) -> Node:
        ranges: list[tuple[int, int]] = []
        named = ""
        # Only where no later bracket could close it is [] empty, as ECMAScript has it.
        if self.take(r"\](?=[^\[\]]*\])"):
            ranges.append((ord("]"), ord("]")))
        while not self.take(r"\]"):
            if found := self.take(r"\[:\^?[a-z]+:\]"):
                named += found[0]
                continue
            first = self._character()
            if len(first.ranges) == 1 and self.take(r"-(?!\]|\\[dwsDWSpP])"):
                ranges.append((first.ranges[0][0], self._character().ranges[0][1]))
                if ranges[-1][0] > ranges[-1][1]:
                    raise ValueError("it has a range that runs backwards")
            else:
                ranges += first.ranges
                named += first.named
        return Characters(complement(complement(tuple(ranges))), named, is_negated)

    def _character(self) -> Characters:
        if found := self.take(r"\\([dws])"):
            return Characters(_CLASSES[found[1]])
        if found := self.take(r"\\([DWS])"):
            return Characters(complement(_CLASSES[found[1].lower()]))
        if found := self.take(r"\\[pP](\{[\w= ]+\}|[A-Z])"):
            return Characters((), found[0])
        if found := self.take(r"\\u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)"):
            return _single(ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be")))
        if found := self.take(_CODE_POINT):
            return _single(min(int(found[found.lastindex or 0], 16), LAST_CODE_POINT))
        if found := self.take(r"\\c([a-zA-Z])"):
            return _single(ord(found[1]) % 32)
        if found := self.take(r"\\(.)"):
            return _single(_CONTROLS.get(found[1], ord(found[1])))
        if found := self.take(r"[^\\]"):
            return _single(ord(found[0]))
        raise ValueError("it has an unclosed class or escape")
