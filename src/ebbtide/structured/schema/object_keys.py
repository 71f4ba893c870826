"""Says `propertyNames`, `minProperties` and `maxProperties` in ways that llguidance takes."""

import re
from typing import Any

from ebbtide.structured.schema.formats import KEY_PATTERNS
from ebbtide.structured.schema.parts import Part, Target, constants, count, listed, named, names

_LONGEST_KEY_WITH_PATTERN = 64  # the two together take an automaton, with states for each length
_NEVER = "(?!)"


def restate_property_names(part: Part, target: Target) -> None:
    if (schema := part.pop("propertyNames", True)) is True:
        return
    listed_keys, patterns = _listed_keys(schema, target), _key_patterns(schema, target)
    if listed_keys is None and not patterns:
        return
    values = part.get("additionalProperties", True)
    properties, by_pattern = named(part, "properties"), named(part, "patternProperties")
    for key in listed_keys or names(part, "required"):
        matching = [each for pattern, each in by_pattern.items() if is_found(pattern, key)]
        properties.setdefault(key, {"allOf": matching} if matching else values)
    for key in properties:
        is_listed = listed_keys is None or key in listed_keys
        if not (is_listed and all(is_found(pattern, key) for pattern in patterns)):
            properties[key] = False
    if listed_keys is not None:
        by_pattern = {}
    elif by_pattern:
        by_pattern = {_all_of([own, *patterns]): each for own, each in by_pattern.items()}
    else:
        by_pattern = {_all_of(patterns): values}
    # In this order, and together, since llguidance reads the keywords as they come.
    new = {"properties": properties, "patternProperties": by_pattern, "additionalProperties": False}
    for keyword, value in new.items():
        part.pop(keyword, None)
        part[keyword] = value


def restate_property_counts(part: Part) -> None:
    """llguidance counts optional properties only up to one, and only in a closed object."""
    least, most = count(part, "minProperties") or 0, count(part, "maxProperties")
    properties, required = named(part, "properties"), names(part, "required")
    optional = [key for key in properties if key not in required and properties[key] is not False]
    if not optional or (least <= len(required) and most is None):
        return
    if least <= len(required) + len(optional):
        part.pop("patternProperties", None)
        part["additionalProperties"] = False
    room = len(optional) if most is None else max(0, most - len(required))
    if room >= len(optional) and part.get("additionalProperties") is False:
        part.pop("maxProperties", None)
    lacking = max(0, least - len(required))
    if lacking <= 1 and ("maxProperties" not in part or room == 1):
        return
    part["required"] = required + optional[:lacking]
    properties |= dict.fromkeys(optional[room:], False)
    if lacking <= len(optional):
        part.pop("minProperties", None)
        part.pop("maxProperties", None)


def _listed_keys(schema: Any, target: Target) -> list[str] | None:
    """None unless the schema lists them, by itself or in each of its alternatives."""
    if not isinstance(schema, dict):
        return None
    if values := constants(target(schema) or schema):
        return [key for key in values if isinstance(key, str)]
    lists = [_listed_keys(each, target) for each in listed(schema, "anyOf")]
    return [key for each in lists for key in each or ()] if lists and all(lists) else None


def _key_patterns(schema: Any, target: Target) -> list[str]:
    """A key must have them all."""
    if not isinstance(schema, dict):
        return [_NEVER] if schema is False else []
    if "type" in schema and "string" not in (listed(schema, "type") or [schema["type"]]):
        return [_NEVER]
    patterns = []
    for each in (target(schema), *listed(schema, "allOf")):
        patterns += _key_patterns(each, target)
    if isinstance(schema.get("pattern"), str):
        patterns.append(schema["pattern"])
    elif whole := KEY_PATTERNS.get(str(schema.get("format"))):
        patterns.append(f"^(?:{whole})$")
    if values := constants(schema):
        keys = "|".join(re.escape(each) for each in values if isinstance(each, str))
        patterns.append(f"^(?:{keys or _NEVER})$")
    if members := listed(schema, "anyOf") or listed(schema, "oneOf"):
        patterns.append("|".join(_all_of(_key_patterns(each, target)) for each in members))
    least, most = count(schema, "minLength") or 0, count(schema, "maxLength")
    if most is not None and patterns:
        most = max(least, min(most, _LONGEST_KEY_WITH_PATTERN))
    if least or most is not None:
        patterns.append(rf"^[\s\S]{{{least},{'' if most is None else most}}}$")
    return patterns


def _all_of(patterns: list[str]) -> str:
    if len(patterns) == 1:
        return patterns[0]
    return "^" + "".join(rf"(?=[\s\S]*(?:{each}))" for each in patterns)


def is_found(pattern: str, key: str) -> bool:
    try:
        return re.search(pattern, key) is not None
    except re.error:  # in a syntax that Python lacks; whoever listed the key meant it to be used
        return True
