"""Changes an input a little. JSON mostly stays JSON, so that it gets past the first check."""

import ast
import copy
import json
import math
import random
import re
from collections.abc import Callable, Iterable
from pathlib import Path

import ebbtide

_EDGES = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 64, 255, 2**16, 2**31, 2**32, 2**63, 2**64, 10**400),
    *(-(2**63) - 1, 0.0, 0.5, 1.0, -0.5, 1e-45, 1e-320, 1e39, 1e308, math.inf, -math.inf, math.nan),
    *("", " ", "0", "-1", "1e999", "9" * 5000, "\0", "\n", "\ud800", "é🦩", "²", "٣", "a" * 5000),
    *([], [[]], [None], [0], [-1], [""], [{}], {}, {"": None}),
)
_TEXTS = [json.dumps(edge).strip('"').encode() for edge in _EDGES]
_PIECE = re.compile(rb"[\w.+-]+|.", re.DOTALL)
_LONGEST_WORD = 40


def words_in(patterns: Iterable[str]) -> list[str]:
    """The short strings and the fields' names in some of the source: what a parser looks for."""
    words = set()
    for pattern in patterns:
        paths = sorted(Path(ebbtide.__file__).parent.glob(pattern))
        assert paths, f"no source file matches {pattern}"
        for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                words.add(node.value)
            elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                words.add(node.target.id)
    return sorted(word for word in words if 0 < len(word) <= _LONGEST_WORD and " " not in word)


class Mutator:
    def __init__(self, words: list[str], mutate_bytes: Callable[[bytes], bytes] | None = None):
        """`mutate_bytes` is libFuzzer's, which knows what the code has compared its input with."""
        self._words = words
        self._mutate_bytes = mutate_bytes
        self._random = random.Random()

    def mutate(self, data: bytes, seed: int) -> bytes:
        self._random.seed(seed)
        if self._random.random() < 0.85 and (changed := self._change_json(data)):
            return changed
        if self._mutate_bytes is not None and self._random.random() < 0.6:
            return self._mutate_bytes(data)
        return self._change_piece(data)

    def _change_piece(self, data: bytes) -> bytes:
        """Replaces or repeats a word or a byte."""
        choice = self._random.choice
        pieces = _PIECE.findall(data) or [b""]
        place = self._random.randrange(len(pieces))
        word = choice(self._words).encode(errors="replace")
        noise = self._random.randbytes(len(pieces[place]))
        repeated = pieces[place][:_LONGEST_WORD] * choice((2, 100, 1100))
        replacements = (b"", word, word.replace(b"_", b"-"), noise, repeated)
        pieces[place] = choice((*replacements, choice(_TEXTS), choice(pieces)))
        return b"".join(pieces)

    def _change_json(self, data: bytes) -> bytes | None:
        try:
            root = [json.loads(data)]
            for _ in range(self._random.choice((1, 1, 2, 4))):
                self._change_value(root)
            return json.dumps(root[0]).encode()
        except (ValueError, RecursionError):
            return None

    def _change_value(self, root: list) -> None:
        choice = self._random.choice
        container, key = root, 0
        while isinstance(inner := container[key], dict | list) and inner:
            if container is not root and self._random.random() < 0.2:
                break
            container, key = inner, choice(_keys(inner))
        old = container[key]
        new = choice((choice(_EDGES), choice(_EDGES), choice(self._words), self._near(old)))
        if self._random.random() < 0.1:
            new = container[choice(_keys(container))]
        new = copy.deepcopy(new)
        action = "replace" if container is root else choice(("replace", "replace", "add", "remove"))
        if action == "replace":
            container[key] = new
        elif action == "remove":
            del container[key]
        elif isinstance(container, dict):
            container[choice(self._words)] = new
        else:
            container.insert(key, new)

    def _near(self, value: object) -> object:
        if type(value) is int:
            return self._random.choice((value + 1, value - 1, value * 2, value // 2, str(value)))
        if isinstance(value, str):
            return self._change_piece(value.encode(errors="replace")).decode(errors="replace")
        return self._random.choice(([value], {self._random.choice(self._words): value}))


def _keys(container: dict | list) -> list:
    return list(container) if isinstance(container, dict) else list(range(len(container)))
