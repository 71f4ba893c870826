"""What is checked beside llguidance as a text is written, and how that travels with the grammar.

A grammar cannot keep items distinct, and it counts characters and items with a state for each.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from ebbtide.structured.schema.parts import (
    COMBINE,
    Part,
    Target,
    constants,
    count,
    item_schemas,
    named,
    of_one_value,
)

NOWHERE = -1  # a place with nothing to check, in it or below it
_MARK = "\n// guards: "
# What is left to the grammar: lengths that add up to this, and arrays of up to this many items.
_MOST_COUNTED_CHARACTERS = 3000
_MOST_COUNTED_ITEMS = 500
LONGEST_TOKEN = 256  # a guard does not look at the token that opens a string


class Place(NamedTuple):
    """Where a value may stand. Alternatives that meet here are all held to the rules of each."""

    properties: dict[str, int]  # numbers of places
    other_properties: int
    first_items: list[int]
    other_items: int
    is_unique: bool
    most_items: int | None
    least_characters: int
    most_characters: int | None


class Guard(NamedTuple):
    """For one schema. Its value is at place 0."""

    follows: str  # the text before the value, such as a tool's name; empty at the start of the text
    is_object: bool
    places: list[Place]
    # For one argument of a call: it holds while the last call began with one of these texts.
    within: Sequence[str] = ()
    end: str = ""  # what follows its value, if that is a string without quotes


def text_guard(follows: str, end: str, most_characters: int, within: Sequence[str]) -> Guard:
    place = Place({}, NOWHERE, [], NOWHERE, False, None, 0, most_characters)
    return Guard(follows, False, [place], within, end)


def with_guards(lark: str, guards: list[Guard]) -> str:
    """Always adds a last line, so that no comment of a user's is taken for it."""
    if not any(guard.places for guard in guards):
        guards = []
    return f"{lark}{_MARK}{json.dumps(guards, separators=(',', ':'))}"


def guards_of(lark: str) -> list[Guard]:
    _, mark, text = lark.rpartition(_MARK)
    return [
        Guard(follows, is_object, [Place(*each) for each in places], *rest)
        for follows, is_object, places, *rest in (json.loads(text) if mark else [])
    ]


def take_guard(schema: Part, parts: list[Part], target: Target, follows: str) -> Guard | None:
    """Takes out of the schema what the guard is to check. Raises ValueError."""
    taken = _keywords_to_take(parts)
    if not taken:
        return None
    groups: list[list[Part]] = []
    numbers: dict[frozenset[int], int] = {}

    def number(schemas: list[Any]) -> int:
        group = of_one_value(schemas, target, COMBINE)
        key = frozenset(map(id, group))
        if group and key not in numbers:
            numbers[key] = len(groups)
            groups.append(group)
        return numbers.get(key, NOWHERE)

    def values(group: list[Part], keyword: str) -> list[int]:
        return [int(part[keyword]) for part in group if keyword in taken.get(id(part), ())]

    number([schema])
    places = []
    for group in groups:
        keys = dict.fromkeys(key for part in group for key in named(part, "properties"))
        arrays = list(map(item_schemas, group))
        indices = range(max(len(first) for first, _ in arrays))
        place = Place(
            {key: number([_values_of(part, key) for part in group]) for key in keys},
            number([_values_of(part, None) for part in group]),
            [
                number([[*first, rest][min(i, len(first))] for first, rest in arrays])
                for i in indices
            ],
            number([rest for _, rest in arrays]),
            bool(values(group, "uniqueItems")),
            min(values(group, "maxItems"), default=None),
            max(values(group, "minLength"), default=0),
            min(values(group, "maxLength"), default=None),
        )
        places.append(place)
    # Only now, and only from parts that have a place: llguidance refuses what is left elsewhere.
    for part in (part for group in groups for part in group):
        if part.get("uniqueItems"):
            _check_enough_values(part, target)
        for keyword in taken.get(id(part), ()):
            part.pop(keyword, None)
    return Guard(follows, schema.get("type") == "object", places)


def _keywords_to_take(parts: list[Part]) -> dict[int, list[str]]:
    """By the id of the part."""
    taken: dict[int, list[str]] = {}
    lengths: set[int] = set()
    for part in sorted(parts, key=_counted_characters):
        keywords = ["uniqueItems"] if part.get("uniqueItems") is True else []
        most_items = count(part, "maxItems") or 0
        if most_items > _MOST_COUNTED_ITEMS and most_items >= (count(part, "minItems") or 0):
            keywords.append("maxItems")
        lengths.add(_counted_characters(part))
        is_free = part.keys().isdisjoint(("pattern", "format", "enum", "const", "$ref", *COMBINE))
        is_possible = (count(part, "minLength") or 0) <= _counted_characters(part)
        if sum(lengths) > _MOST_COUNTED_CHARACTERS and is_free and is_possible:
            bounds = ("minLength", "maxLength")
            keywords += [each for each in bounds if (count(part, each) or 0) > LONGEST_TOKEN]
        if keywords:
            taken[id(part)] = keywords
    return taken


def _counted_characters(part: Part) -> int:
    most = count(part, "maxLength")
    return (count(part, "minLength") or 0) if most is None else most


def _values_of(part: Part, key: str | None) -> list[Any]:
    """The schemas that may apply under a key. None is any key that no part lists."""
    properties = named(part, "properties")
    own = properties[key] if key in properties else part.get("additionalProperties")
    return [own, *named(part, "patternProperties").values()]


def _check_enough_values(part: Part, target: Target) -> None:
    first, rest = item_schemas(part)
    needed = (count(part, "minItems") or 0) - len(first)
    for items in of_one_value([rest], target, ["allOf"]):
        size = len(constants(items)) or {"boolean": 2, "null": 1}.get(str(items.get("type")))
        bounds = items.get("minimum"), items.get("maximum")
        if items.get("type") == "integer" and all(type(each) is int for each in bounds):
            size = size or items["maximum"] - items["minimum"] + 1
        if size is not None and needed > size:
            raise ValueError(f"uniqueItems with minItems {needed} needs more than {size} values")
