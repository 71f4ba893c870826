"""Makes sure that what is written for one alternative of a `oneOf` matches no other.

A grammar can only offer the alternatives side by side, as it does those of an `anyOf`. This runs
in the trial process, on schemas that nothing has checked, so what it cannot read says nothing.
"""

import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

Part: TypeAlias = dict[str, Any]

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


def keep_apart(parts: list[Part], closed: Collection[int], target: Callable[[Part], Any]) -> None:
    """Narrows alternatives where that tells them apart. Raises ValueError where nothing does.

    `closed` has the ids of the parts that are to get no other keys. `target` follows a `$ref`.
    """
    narrowed: list[tuple[Part, list[str]]] = []
    for part in parts:
        if isinstance(part.get("oneOf"), list):
            narrowed += _narrowings(part, closed, target)
    # Only now, since an output is judged by the schema as it came.
    for alternative, keys in narrowed:
        alternative["type"] = "object"
        if keys and isinstance(alternative.setdefault("properties", {}), dict):
            alternative["properties"] |= dict.fromkeys(keys, False)


def _narrowings(
    part: Part, closed: Collection[int], target: Callable[[Part], Any]
) -> Iterator[tuple[Part, list[str]]]:
    """The alternatives that must be objects, each with the keys that it must do without."""
    alternatives = part["oneOf"]
    shared = {key: value for key, value in part.items() if key != "oneOf"}
    given = [_Values([each, shared], (), target) for each in alternatives]
    for index, alternative in enumerate(alternatives):
        written = _Values([alternative, shared], closed, target)
        # `properties` and `required` let anything pass that is no object, which nobody means.
        is_object = isinstance(alternative, dict) and written.is_meant_as_object
        if is_object:
            written.types = frozenset({"object"})
        keys = []
        for other_index, other in enumerate(given):
            if other_index == index or written.excludes(other):
                continue
            needed = other.required - written.required
            if not (is_object and needed):
                first, second = sorted((index, other_index))
                raise ValueError(
                    f"a value may match both oneOf[{first}] and oneOf[{second}], which cannot be "
                    "ruled out. Use anyOf"
                )
            keys.append(min(needed))
        if is_object:
            yield alternative, keys


class _Values:
    """What is known of the values that match all of some schemas."""

    def __init__(
        self, schemas: list[Any], closed: Collection[int], target: Callable[[Part], Any]
    ) -> None:
        self._closed = closed
        self._target = target
        self._children: dict[str, _Values] = {}
        self._parts: list[Part] = []
        self.types = _TYPES
        pending, seen = list(schemas), set()
        while pending:
            part = pending.pop()
            if part is False:
                self.types = frozenset()
            elif isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                self._parts.append(part)
                self.types &= _types_of(part)
                pending += [target(part), *_listed(part, "allOf")]

    @property
    def is_meant_as_object(self) -> bool:
        speaks_of_keys = any("properties" in part or "required" in part for part in self._parts)
        return self.types == {"object"} or (self.types == _TYPES and speaks_of_keys)

    @cached_property
    def required(self) -> set[str]:
        names = (name for part in self._parts for name in _listed(part, "required"))
        return {name for name in names if isinstance(name, str)}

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
    def _constants(self) -> set[Hashable]:
        """Empty if the values are not listed. All arrays count as one value, as do all objects."""
        values = next(filter(None, map(_constants_of, self._parts)), [])
        return {
            (_TYPE_NAMES[type(value)], None if isinstance(value, list | dict) else value)
            for value in values
        }

    @cached_property
    def _unions(self) -> "list[list[_Values]]":
        unions = (_listed(*each) for each in itertools.product(self._parts, ("anyOf", "oneOf")))
        return [
            [_Values([each], self._closed, self._target) for each in union]
            for union in unions
            if union
        ]


def _types_of(part: Part) -> frozenset[str]:
    if constants := _constants_of(part):
        return frozenset(_TYPE_NAMES[type(value)] for value in constants)
    names = _listed(part, "type") or [part.get("type")]
    found = frozenset("number" if name == "integer" else str(name) for name in names)
    return found if found <= _TYPES else _TYPES


def _constants_of(part: Part) -> list[Any]:
    return [part["const"]] if "const" in part else _listed(part, "enum")


def _listed(part: Part, keyword: str) -> list[Any]:
    value = part.get(keyword)
    return value if isinstance(value, list) else []
