"""Writes fixed text in Lark, where a special token can be matched only by its id."""

import json
import re
from collections.abc import Mapping


class Terms:
    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self.special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def __call__(self, text: str) -> str:
        """A sequence of terms, which is empty for an empty text."""
        ids = self.special_ids
        parts = filter(None, self._special.split(text))
        return " ".join(f"<[{ids[part]}]>" if part in ids else literal(part) for part in parts)

    def first_part(self, text: str) -> str:
        """The special token that it starts with, or else all up to its first."""
        return next(filter(None, self._special.split(text)))

    def plain_start(self, text: str) -> str:
        """Up to its first special token."""
        return self._special.split(text)[0]

    def plain_end(self, text: str) -> str:
        """From its last special token on."""
        return self._special.split(text)[-1]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
