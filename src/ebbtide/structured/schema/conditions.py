"""Says `not`, `if`, `dependencies`, `contains` and `unevaluated...` with `anyOf` and `allOf`.

What comes out may allow less than the keyword did, and never more.
"""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

from ebbtide.structured.schema.parts import (
    COMBINE,
    Part,
    Target,
    constants,
    count,
    item_schemas,
    listed,
    named,
    names,
    of_one_value,
)

_TYPES = ("null", "boolean", "number", "string", "array", "object")
_MOST_LEVELS = 8  # that a negation goes into
# Each doubles the object's alternatives. Any further one is met whether or not its key comes.
_MOST_OPTIONAL_DEPENDENCIES = 5
_PLACES_OF_CONTAINED = 4  # the item that an array must contain is one of its first so many
_OPPOSITE_BOUNDS = {
    **{"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"},
    **{"exclusiveMinimum": "maximum", "exclusiveMaximum": "minimum"},
}
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_CONTAINS = ("contains", "minContains", "maxContains")
_RESTATED = (*_DEPENDENCIES, *_CONTAINS, "unevaluatedItems", "unevaluatedProperties")
_SIZES = {"Length": "string", "Items": "array"}


def take_conditions(part: Part, target: Target) -> list[Any]:
    """Removes those keywords. Returns new schemas, all of which must hold in their place."""
    found = list(_dependencies(part))
    if "not" in part:
        found.append(_negation(part.pop("not"), target))
    test, then, otherwise = (part.pop(keyword, None) for keyword in ("if", "then", "else"))
    if test is not None and (then, otherwise) != (None, None):
        passed = {"allOf": [test, True if then is None else then]}
        failed = {"allOf": [_negation(test, target), True if otherwise is None else otherwise]}
        found.append({"anyOf": [passed, failed]})
    least, most = count(part, "minContains"), count(part, "maxContains")
    if "contains" in part:
        found.append(_containing(part["contains"], 1 if least is None else least, most, target))
    if "unevaluatedItems" in part:
        lengths = (len(item_schemas(each)[0]) for each in of_one_value([part], target, ["allOf"]))
        if item_schemas(part)[1] is True:
            found.append(_array([True] * max(lengths), part["unevaluatedItems"]))
    if "unevaluatedProperties" in part and "additionalProperties" not in part:
        found.append(_only_evaluated(part, target))
    for keyword in _RESTATED:
        part.pop(keyword, None)
    return found


def keys_spoken_of(schemas: list[Any], target: Target) -> list[str]:
    parts = of_one_value(schemas, target, COMBINE)
    return [key for part in parts for key in (*named(part, "properties"), *names(part, "required"))]


def _dependencies(part: Part) -> Iterator[Any]:
    rules = [rule for keyword in _DEPENDENCIES for rule in named(part, keyword).items()]
    for index, (key, needed) in enumerate(rules):
        met = {"required": needed} if isinstance(needed, list) else needed
        if index >= _MOST_OPTIONAL_DEPENDENCIES:
            yield met
        else:
            yield {"anyOf": [{"properties": {key: False}}, {"allOf": [{"required": [key]}, met]}]}


def _containing(wanted: Any, least: int, most: int | None, target: Target) -> Any:
    if most is not None:
        others = _negation(wanted, target)
        sizes = range(least, min(most + 1, least + _PLACES_OF_CONTAINED))
        arrays = [_array([wanted] * size, others) | {"minItems": size} for size in sizes]
    else:
        places = range(_PLACES_OF_CONTAINED if least else 1)
        firsts = ([True] * place + [wanted] * least for place in places)
        arrays = [_array(first, True) | {"minItems": len(first)} for first in firsts]
    return {"anyOf": arrays}


def _array(first: list[Any], others: Any) -> Part:
    """In the spelling that llguidance reads under every draft."""
    return {"items": first, "additionalItems": others}


def _only_evaluated(part: Part, target: Target) -> Any:
    def only_keys_of(*schemas: Any) -> Part:
        parts = of_one_value(schemas, target, ["allOf"])
        closed: Part = {"additionalProperties": part["unevaluatedProperties"]}
        for keyword in ("properties", "patternProperties"):
            closed[keyword] = {key: True for each in parts for key in named(each, keyword)}
        return closed

    branches = listed(part, "anyOf") or listed(part, "oneOf")
    ways = [{"allOf": [copy.deepcopy(each), only_keys_of(part, each)]} for each in branches]
    return {"anyOf": ways} if ways else only_keys_of(part)


def _negation(schema: Any, target: Target, levels: int = _MOST_LEVELS) -> Any:
    if not isinstance(schema, dict) or not levels:
        return schema is False
    ways = list(_ways_to_fail(schema, target, levels - 1))
    return {"anyOf": ways} if ways else False


def _ways_to_fail(part: Part, target: Target, levels: int) -> Iterator[Any]:
    """A keyword that is not dealt with gives no way, which only narrows."""
    if "type" in part:
        given = listed(part, "type") or [part["type"]]
        given = ["number" if name == "integer" else name for name in given]
        yield {"type": [name for name in _TYPES if name not in given]}
    if values := constants(part):
        yield from _other_values(values)
    for key in names(part, "required"):
        yield {"type": "object", "properties": {key: False}}
    for key, child in named(part, "properties").items():
        failing = {key: _negation(child, target, levels)}
        yield {"type": "object", "properties": failing, "required": [key]}
    for keyword, opposite in _OPPOSITE_BOUNDS.items():
        if type(part.get(keyword)) in (int, float):
            yield {"type": "number", opposite: part[keyword]}
    for size, type_name in _SIZES.items():
        if least := count(part, f"min{size}"):
            yield {"type": type_name, f"max{size}": least - 1}
        if (most := count(part, f"max{size}")) is not None:
            yield {"type": type_name, f"min{size}": most + 1}
    if isinstance(part.get("pattern"), str):
        yield {"type": "string", "pattern": rf"^(?![\s\S]*(?:{part['pattern']}))"}
    if "contains" in part and "minContains" not in part:
        yield {"type": "array", "items": _negation(part["contains"], target, levels)}
    if "not" in part:
        yield copy.deepcopy(part["not"])
    for each in (target(part), *listed(part, "allOf")):
        yield _negation(each, target, levels)
    for keyword in ("anyOf", "oneOf"):
        if members := listed(part, keyword):
            yield {"allOf": [_negation(each, target, levels) for each in members]}


def _other_values(values: list[Any]) -> Iterator[Part]:
    if simple := [each for each in (None, True, False) if not any(v is each for v in values)]:
        yield {"enum": simple}
    strings = "|".join(re.escape(each) for each in values if isinstance(each, str))
    has_strings = any(isinstance(each, str) for each in values)
    yield {"type": "string"} | ({"pattern": f"^(?!(?:{strings})$)"} if has_strings else {})
    numbers = sorted(each for each in values if type(each) in (int, float))
    for low, high in itertools.pairwise([None, *numbers, None]):
        yield {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    for kind, type_name in ((list, "array"), (dict, "object")):
        if not any(isinstance(each, kind) for each in values):
            yield {"type": type_name}
