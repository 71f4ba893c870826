"""Writes a schema's `pattern` in Rust's syntax, and keeps counted repetitions within the lexer."""

import re

from ebbtide.structured.schema.look_around import descendants, without_look_around
from ebbtide.structured.schema.regex_syntax import (
    ANY_TEXT,
    END,
    START,
    Alternation,
    Characters,
    Concat,
    Look,
    Node,
    Repeat,
    parse,
)

# The lexer takes a state for each byte that it counts, and has 16,384 for one text.
MAX_COUNTED_CHARACTERS = 4000
MAX_COUNTED_ASCII = 12_000
_NOTHING = r"[^\x{0}-\x{10ffff}]"
_SURROGATES = range(0xD800, 0xE000)
# Operations on classes, flags that change the syntax, and flags that begin part-way.
_ONLY_RUST = re.compile(r"(&&|--|~~)\[|\(\?[a-zA-Z]*x[a-zA-Z-]*[:)]|.\(\?[a-zA-Z-]+\)")
_COUNTED = r"(?P<atom>\[(?:\\.|[^\]\\\n])*\]?/?|\\[xupP]\{\w*\}|\\.|.)"
_COUNT = r"(?:\{(?P<least>\d+)(?:,(?P<most>\d*))?\})?"
_ASCII_ATOM = re.compile(r"(\[(?!\^)(\\[dwnrt\W]|[ -\[\]-~])*\]/?|\\[dw]|\w)", re.ASCII)


def rust_patterns(pattern: str, may_split: bool = True) -> list[str]:
    """Patterns that a text must all have. Raises ValueError."""
    if _ONLY_RUST.search(pattern):
        return [pattern]
    try:
        node = parse(pattern)
        return [_search(each) for each in (_conjuncts(node) if may_split else [node])]
    except ValueError as error:
        raise ValueError(f"the pattern {pattern[:100]!r} cannot be enforced: {error}") from None


def whole_regex(pattern: str) -> str:
    """Matches all of each text in which one of `rust_patterns` is found. Raises ValueError."""
    if _ONLY_RUST.search(pattern):
        raise ValueError(f"the pattern {pattern[:100]!r} cannot be enforced on a bare string")
    return _text(_to_the_ends(parse(pattern), at_start=True, at_end=True))


def with_counts_narrowed(text: str, is_lark: bool = False) -> str:
    """Lowers the upper counts of a regex or grammar to what can be followed. Raises ValueError."""

    def narrowed(found: re.Match[str]) -> str:
        if not found["least"]:
            return found[0]
        is_ascii = _ASCII_ATOM.fullmatch(found["atom"])
        limit = MAX_COUNTED_ASCII if is_ascii else MAX_COUNTED_CHARACTERS
        if int(found["least"]) > limit:
            raise ValueError(f"it asks for {found['least']} repetitions; the limit is {limit:,}")
        if int(found["most"] or 0) > limit:
            return f"{found['atom']}{{{found['least']},{limit}}}"
        return found[0]

    if not re.search(r"[{,]\d{4}", text):
        return text
    strings = r'"(?:\\.|[^"\\\n])*"|' if is_lark else ""
    return re.sub(strings + _COUNTED + _COUNT, narrowed, text)


def _conjuncts(node: Node) -> list[Node]:
    """Each look ahead from the start is a pattern of its own, and most then need no automaton."""
    if isinstance(node, Alternation) and len(node.options) == 1:
        return [Alternation((each,), node.flags) for each in _conjuncts(node.options[0])]
    if not isinstance(node, Concat) or node.parts[:1] != (START,):
        return [node]
    found: list[Node] = []
    rest = list(node.parts[1:])
    while rest and isinstance(look := rest[0], Look) and look.is_ahead and look != END:
        found.append(Concat((START, look.body if look.is_positive else look)))
        del rest[0]
    return [*found, Concat((START, *rest))]


def _search(node: Node) -> str:
    if _is_plain(node, at_start=True, at_end=True):
        return with_counts_narrowed(_text(node))
    whole = without_look_around(node)
    return _NOTHING if whole is None else _text(Concat((START, whole, END)))


def _is_plain(node: Node, at_start: bool, at_end: bool) -> bool:
    """Whether it looks at nothing but the text's ends, from its own ends."""
    match node:
        case Concat(parts):
            last = len(parts) - 1
            return all(
                _is_plain(part, at_start and index == 0, at_end and index == last)
                for index, part in enumerate(parts)
            )
        case Alternation(options):
            return all(_is_plain(each, at_start, at_end) for each in options)
        case Look():
            return (at_start and node == START) or (at_end and node == END)
    return not any(isinstance(each, Look) for each in descendants(node))


def _to_the_ends(node: Node, at_start: bool, at_end: bool) -> Node:
    """For a plain node: any text takes the place of each anchor that it lacks, and none is left."""
    match node:
        case Concat(parts) if parts:
            last = len(parts) - 1
            return Concat(
                tuple(
                    _to_the_ends(part, at_start and index == 0, at_end and index == last)
                    for index, part in enumerate(parts)
                )
            )
        case Alternation(options, flags):
            return Alternation(tuple(_to_the_ends(o, at_start, at_end) for o in options), flags)
    before = (ANY_TEXT,) if at_start and node != START else ()
    after = (ANY_TEXT,) if at_end and node != END else ()
    return Concat((*before, *(() if isinstance(node, Look) else (node,)), *after))


def _text(node: Node) -> str:
    match node:
        case Characters():
            return _class_text(node)
        case Concat(parts):
            return "".join(map(_text, parts))
        case Alternation(options, flags):
            return f"(?{flags}:{'|'.join(map(_text, options))})"
        case Repeat(body, least, most):
            atom = (
                _text(body) if isinstance(body, Characters | Alternation) else f"(?:{_text(body)})"
            )
            return f"{atom}{{{least},{'' if most is None else most}}}"
        case Look():
            return "^" if node == START else "$"


def _class_text(characters: Characters) -> str:
    members = []
    for first, last in characters.ranges:
        low = _SURROGATES.stop if first in _SURROGATES else first
        high = _SURROGATES.start - 1 if last in _SURROGATES else last
        if low <= high:
            members.append(_escaped(low) if low == high else f"{_escaped(low)}-{_escaped(high)}")
    inside = "".join(members) + characters.named
    if not inside:
        return "(?s:.)" if characters.is_negated else _NOTHING
    if characters.is_negated:
        return f"[^{inside}]"
    return inside if len(inside) == 1 else f"[{inside}]"


def _escaped(code: int) -> str:
    character = chr(code)
    if character.isascii() and character.isprintable():
        return f"\\{character}" if character in r"\.+*?()|[]{}^$#&-~" else character
    return f"\\x{{{code:x}}}"
