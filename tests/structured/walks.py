"""Follows a constraint as the engine does, with no model, over bytes and a few longer tokens."""

import json
import random
from types import SimpleNamespace

import numpy as np

from ebbtide.request import Grammar, Vocabulary
from ebbtide.structured.compiler import Compiler
from ebbtide.structured.errors import GrammarError
from ebbtide.structured.lark import to_lark
from ebbtide.structured.matcher import GrammarMatcher, allows, consume
from ebbtide.structured.schema.rewrite import JsonStyle

LONGER = ['","', '", "', '",', '"]', '"}', '["', '{"', '":', "},", "],", ", ", ' "', 'a"', "ab"]
LONGER += ["true", "false", "x" * 50, "日本", '\\"', "1,", "}]"]
PIECES = [bytes([byte]) for byte in range(256)] + [each.encode() for each in LONGER] + [b"<end>"]
END = len(PIECES) - 1
VOCABULARY = Vocabulary(
    b"".join(PIECES),
    np.cumsum([0, *map(len, PIECES)], dtype=np.int32),
    np.arange(len(PIECES)) == END,
    np.ones(len(PIECES), np.bool_),
)
COMPILER = Compiler(VOCABULARY, len(PIECES), END)
RULES = SimpleNamespace(thinking=None, header=(), adjust_ends=lambda mask: None)


class Walker:
    def __init__(self, constraint, kind="json"):
        """Raises ValueError if it is refused."""
        text = constraint if isinstance(constraint, str) else json.dumps(constraint)
        self._compiled = COMPILER.get(Grammar(to_lark(kind, text, JsonStyle())))
        try:
            self._compiled.start.result()
        except GrammarError as error:
            raise ValueError(str(error)) from None

    def cursor(self):
        return GrammarMatcher(self._compiled.start.result(), self._compiled.guards, RULES)

    def takes(self, text):
        cursor = self.cursor()
        for token in text.encode():
            if not allows(mask_of(cursor), token):
                return False
            cursor.advance(token, consume)
        return allows(mask_of(cursor), END)

    def texts(self, count, liked='"]}', most_tokens=300):
        """Those of `count` random walks that end. Tokens with a `liked` character come often."""
        rng = random.Random(0)
        weights = [1 + 40 * any(each in piece for each in liked.encode()) for piece in PIECES]
        texts = []
        for _ in range(count):
            cursor, text = self.cursor(), b""
            for _ in range(most_tokens):
                bits = np.unpackbits(mask_of(cursor).view(np.uint8), bitorder="little")
                allowed = np.flatnonzero(bits).tolist()
                [token] = rng.choices(allowed, [weights[each] for each in allowed])
                if token == END:
                    texts.append(text.decode())
                    break
                cursor.advance(token, consume)
                text += PIECES[token]
        return texts


def mask_of(cursor):
    mask = np.empty(-(-len(PIECES) // 32), np.int32)
    cursor.fill(mask)
    return mask
