"""Makes sure that what is written for one alternative of a `oneOf` matches no other.

A grammar can only offer the alternatives side by side, as it does those of an `anyOf`. This runs
in the trial process, on schemas that nothing has checked, so what it cannot read says nothing.
"""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator
from functools import cached_property
from typing import Any

from ebbtide.structured.schema.parts import (
    Part,
    Target,
    constants,
    listed,
    named,
    names,
    of_one_value,
)

_MOST_LEVELS = 6  # of properties and unions that a proof goes into
_TYPE_NAMES: dict[type, str] = {
    **{type(None): "null", bool: "boolean", int: "number", float: "number"},
    **{str: "string", list: "array", dict: "object"},
}
_TYPES = frozenset(_TYPE_NAMES.values())
_BOUNDS = {
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
}
_FORMATS_APART = {"date", "date-time", "time", "duration", "email", "ipv4", "ipv6", "uuid"}


def keep_apart(parts: list[Part], closed: Collection[int], target: Target) -> None:
    """Narrows alternatives where that tells them apart. Raises ValueError where nothing does.

    `closed` has the ids of the parts that are to get no other keys. `target` follows a `$ref`.
    """
    unions = [part for part in parts if isinstance(part.get("oneOf"), list)]
    # All are found first, since an output is judged by the schema as it came.
    narrowed = [each for part in unions for each in _narrowings(part, closed, target)]
    for alternative, with_keys, without_keys in narrowed:
        # llguidance takes nothing beside a `$ref` that is recursive.
        own = target(alternative) or alternative
        if own.get("type") != "object":
            own = alternative
            own["type"] = "object"
        if with_keys:
            own["required"] = list(dict.fromkeys(names(own, "required") + with_keys))
        if without_keys and isinstance(alternative.setdefault("properties", {}), dict):
            alternative["properties"] |= dict.fromkeys(without_keys, False)


def _narrowings(
    part: Part, closed: Collection[int], target: Target
) -> Iterator[tuple[Part, list[str], list[str]]]:
    """Each alternative that must be an object, the keys that it needs, and those it must lack."""
    alternatives = part["oneOf"]
    shared = {key: value for key, value in part.items() if key != "oneOf"}
    given = [_Values([each, shared], (), target) for each in alternatives]
    # These are told apart by something that the schema does not show: a mapping, or a function.
    may_overlap = "discriminator" in part or any(_is_class(each, target) for each in alternatives)
    for index, alternative in enumerate(alternatives):
        written = _Values([alternative, shared], closed, target)
        # `properties` and `required` let anything pass that is no object, which nobody means.
        is_object = isinstance(alternative, dict) and written.is_meant_as_object
        if is_object:
            written.types = frozenset({"object"})
        with_keys, without_keys = [], []
        for other_index, other in enumerate(given):
            if other_index == index or written.excludes(other):
                continue
            if is_object and (needed := other.required - written.required):
                without_keys.append(min(needed))
            elif is_object and (tag := written.key_that_tells_from(other)) is not None:
                with_keys.append(tag)
                written.required.add(tag)
            elif not may_overlap:
                first, second = sorted((index, other_index))
                raise ValueError(
                    f"a value may match both oneOf[{first}] and oneOf[{second}], which cannot be "
                    "ruled out. Use anyOf"
                )
        if is_object:
            yield alternative, with_keys, without_keys


def _is_class(alternative: Any, target: Target) -> bool:
    """As pydantic writes one: a reference to a definition whose title is its name."""
    definition = target(alternative) if isinstance(alternative, dict) else None
    return definition is not None and alternative["$ref"] == f"#/$defs/{definition.get('title')}"


class _Values:
    """What is known of the values that match all of some schemas."""

    def __init__(self, schemas: list[Any], closed: Collection[int], target: Target) -> None:
        self._closed = closed
        self._target = target
        self._children: dict[str, _Values] = {}
        self._parts = of_one_value(schemas, target, ["allOf"])
        members = [*schemas, *(each for part in self._parts for each in listed(part, "allOf"))]
        possible = frozenset() if any(each is False for each in members) else _TYPES
        self.types = possible.intersection(*map(_types_of, self._parts))

    @property
    def is_meant_as_object(self) -> bool:
        speaks_of_keys = any("properties" in part or "required" in part for part in self._parts)
        return self.types == {"object"} or (self.types == _TYPES and speaks_of_keys)

    @cached_property
    def required(self) -> set[str]:
        return {name for part in self._parts for name in names(part, "required")}

    def key_that_tells_from(self, other: "_Values") -> str | None:
        """A listed key whose value here can be none of the other's, as a tag with a default."""
        for key in (key for part in self._parts for key in named(part, "properties")):
            if self._child(key).types and self._child(key).excludes(other._child(key)):
                return key
        return None

    def excludes(self, other: "_Values", levels: int = _MOST_LEVELS) -> bool:
        """True only if no value is of both."""
        if self._constants and other._constants:
            return self._constants.isdisjoint(other._constants)
        if all(self._excludes_as(name, other, levels) for name in self.types & other.types):
            return True
        if levels <= 0:
            return False
        # A value matches a member of each union, so one union whose members are all ruled out does.
        for union in self._unions:
            if all(member.excludes(other, levels - 1) for member in union):
                return True
        for union in other._unions:
            if all(self.excludes(member, levels - 1) for member in union):
                return True
        return False

    def _excludes_as(self, type_name: str, other: "_Values", levels: int) -> bool:
        if type_name == "object":
            return levels > 0 and any(
                self._child(key).excludes(other._child(key), levels - 1)
                for key in self.required | other.required
            )
        if type_name == "string" and len(self._formats | other._formats) > 1:
            return True
        if type_name not in _BOUNDS:
            return False
        lower, upper = zip(self._range(type_name), other._range(type_name), strict=True)
        return bool(max(lower) > min(upper))

    def _range(self, type_name: str) -> tuple[tuple[float, int], tuple[float, int]]:
        """Each end is a number, and the side of it on which the range ends if it is left out."""
        least, most = _BOUNDS[type_name]
        lower = [(-math.inf, 0), *((bound, 0) for bound in self._numbers(least))]
        upper = [(math.inf, 0), *((bound, 0) for bound in self._numbers(most))]
        if type_name == "number":
            lower += ((bound, 1) for bound in self._numbers("exclusiveMinimum"))
            upper += ((bound, -1) for bound in self._numbers("exclusiveMaximum"))
        return max(lower), min(upper)

    def _numbers(self, keyword: str) -> list[float]:
        return [part[keyword] for part in self._parts if type(part.get(keyword)) in (int, float)]

    def _child(self, key: str) -> "_Values":
        if key not in self._children:
            schemas = []
            for part in self._parts:
                if isinstance(part.get("properties"), dict) and key in part["properties"]:
                    schemas.append(part["properties"][key])
                elif "patternProperties" not in part:
                    schemas.append(part.get("additionalProperties", id(part) not in self._closed))
            self._children[key] = _Values(schemas, self._closed, self._target)
        return self._children[key]

    @cached_property
    def _formats(self) -> set[str]:
        return {str(part.get("format")) for part in self._parts} & _FORMATS_APART

    @cached_property
    def _constants(self) -> set[Hashable]:
        """Empty if the values are not listed. All arrays count as one value, as do all objects."""
        values = next(filter(None, map(constants, self._parts)), [])
        return {
            (_TYPE_NAMES[type(value)], None if isinstance(value, list | dict) else value)
            for value in values
        }

    @cached_property
    def _unions(self) -> "list[list[_Values]]":
        unions = (listed(*each) for each in itertools.product(self._parts, ("anyOf", "oneOf")))
        return [
            [_Values([each], self._closed, self._target) for each in union]
            for union in unions
            if union
        ]


def _types_of(part: Part) -> frozenset[str]:
    if values := constants(part):
        return frozenset(_TYPE_NAMES[type(value)] for value in values)
    given = listed(part, "type") or [part.get("type")]
    found = frozenset("number" if name == "integer" else str(name) for name in given)
    return found if found <= _TYPES else _TYPES
