"""Takes a restated schema apart, for a grammar that `%json` can write only in pieces.

What comes out may allow less than the schema did, and never more.
"""

import copy
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from ebbtide.chat.tool_parsers.arguments import ALL_KINDS
from ebbtide.structured.schema.object_keys import is_found
from ebbtide.structured.schema.parts import (
    Part,
    Target,
    constants,
    count,
    listed,
    named,
    names,
    subschemas,
)
from ebbtide.structured.schema.value_types import own_kinds

_MOST_ALTERNATIVES = 1024


class Members(NamedTuple):
    """One choice of an object's keys."""

    keys: dict[str, bool]  # the listed ones in order, and whether each is required
    least_others: int
    most_others: int | None


class Alternative:
    """Parts whose own keywords must all hold. What they refer to and combine is among them."""

    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts
        self.kinds = ALL_KINDS.intersection(*map(own_kinds, parts))

    def constants(self) -> list[Any] | None:
        """None unless a part lists the values."""
        lists = [constants(part) for part in self.parts if "const" in part or "enum" in part]
        if not lists:
            return None
        common = set.intersection(*(set(map(json.dumps, each)) for each in lists))
        return [value for value in lists[0] if json.dumps(value) in common]

    def bounds(self, size: str) -> tuple[int, int | None]:
        """`size` is "Length", "Items" or "Properties"."""
        least = max((count(part, f"min{size}") or 0 for part in self.parts), default=0)
        mosts = (count(part, f"max{size}") for part in self.parts)
        return least, min((most for most in mosts if most is not None), default=None)

    def schemas_under(self, key: str) -> list[Any]:
        schemas = []
        for part in self.parts:
            by_pattern = named(part, "patternProperties")
            own = [each for pattern, each in by_pattern.items() if is_found(pattern, key)]
            if key in named(part, "properties"):
                own.append(part["properties"][key])
            schemas += own or [part.get("additionalProperties", True)]
        return schemas

    def key_patterns(self) -> list[str]:
        found = (pattern for part in self.parts for pattern in named(part, "patternProperties"))
        return list(dict.fromkeys(found))

    def schemas_under_others(self, pattern: str | None) -> list[Any]:
        """For a key that is not listed, and has this one of `key_patterns` alone, or none."""
        return [
            named(part, "patternProperties").get(pattern, part.get("additionalProperties", True))
            if pattern is not None
            else part.get("additionalProperties", True)
            for part in self.parts
        ]

    def keys(self) -> dict[str, bool]:
        keys = {key: False for part in self.parts for key in named(part, "properties")}
        return keys | {key: True for part in self.parts for key in names(part, "required")}

    def members(self, keys: dict[str, bool]) -> Iterator[Members]:
        """The ways to meet `minProperties` and `maxProperties` with these keys."""
        least, most = self.bounds("Properties")
        optional = [key for key, is_required in keys.items() if not is_required]
        num_required = len(keys) - len(optional)
        if most is not None and most < max(least, num_required):
            return
        lacking = max(0, least - num_required)
        room = len(optional) if most is None else min(most - num_required, len(optional))
        most_others = None if most is None else most - num_required - room
        is_choice = 0 < lacking < len(optional) or 0 < room < len(optional)
        for first in range(len(optional) if is_choice else 1):
            taken = (optional[first:] + optional[:first])[:room]
            needed = set(taken[:lacking])
            dropped = set(optional).difference(taken)
            chosen = {key: keys[key] or key in needed for key in keys if key not in dropped}
            yield Members(chosen, lacking - len(needed), most_others)


def alternatives(schemas: list[Any], target: Target) -> list[Alternative]:
    """A value fits all the schemas if it fits one of these. Raises ValueError."""
    found = []
    # Each has the parts so far, and what is still to hold: a schema, or a list to choose from.
    ways: list[tuple[list[Part], list[Any]]] = [([], schemas)]
    while ways:
        parts, pending = ways.pop()
        if not pending:
            found.append(Alternative(parts))
            if len(found) > _MOST_ALTERNATIVES:
                raise ValueError(f"a value has more than {_MOST_ALTERNATIVES:,} alternatives")
            continue
        first, *rest = pending
        if isinstance(first, list):
            ways += [(parts, [option, *rest]) for option in reversed(first)]
        elif isinstance(first, dict) and not any(first is part for part in parts):
            referred = [_target_of(first, target)] if "$ref" in first else []
            choices = [listed(first, keyword) for keyword in ("anyOf", "oneOf") if keyword in first]
            ways.append(([*parts, first], [*referred, *listed(first, "allOf"), *choices, *rest]))
        elif first is not False:
            ways.append((parts, rest))
    return found


def standalone(schemas: list[Any], target: Target) -> Part:
    """A new schema for all of them, with only the definitions that they lead to."""
    parts = subschemas(schemas, target)
    referring = [part for part in parts if "$ref" in part]
    targets = {id(each): each for each in (_target_of(part, target) for part in referring)}
    numbers = {key: str(number) for number, key in enumerate(targets)}
    copies: dict[int, Any] = {}
    definitions = {numbers[key]: each for key, each in targets.items()}
    schema: Part = copy.deepcopy({"allOf": schemas, "$defs": definitions}, copies)
    for part in referring:
        copies[id(part)]["$ref"] = f"#/$defs/{numbers[id(target(part))]}"
    for part in parts:
        for keyword in ("$id", "$schema", "$defs", "definitions"):
            copies[id(part)].pop(keyword, None)
    return schema


def _target_of(part: Part, target: Target) -> Part:
    if (found := target(part)) is None:
        raise ValueError(f"$ref {str(part['$ref'])[:100]!r} is no path to a part of the schema")
    return found
