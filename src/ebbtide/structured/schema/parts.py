"""Finds the parts of a JSON schema. Nothing has checked it, so what is unreadable is skipped."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias
from urllib.parse import unquote

Part: TypeAlias = dict[str, Any]
Target: TypeAlias = Callable[[Part], Part | None]  # follows a part's `$ref`

COMBINE = ("allOf", "anyOf", "oneOf")
_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "propertyNames")


def subschemas(schema: Any, target: Target) -> list[Part]:
    """Only where a schema is expected: "$ref" may also be a property, or inside a const."""

    def children(part: Part) -> list[Any]:
        by_name = (
            each for keyword in _HOLD_SCHEMAS_BY_NAME for each in named(part, keyword).values()
        )
        # OpenAPI keeps the targets under "components".
        return [*by_name, *map(part.get, (*_HOLD_SCHEMAS, *COMBINE)), target(part)]

    return _reachable([schema], children)


def of_one_value(schemas: Iterable[Any], target: Target, ways: Iterable[str]) -> list[Part]:
    """The schemas, and what they lead to by `$ref` and those keywords of `COMBINE`."""
    return _reachable(list(schemas), lambda part: [target(part), *map(part.get, ways)])


def target_in(schema: Part, part: Part) -> Part | None:
    """What the part's `$ref` points to, if that is a path from the root."""
    first, *steps = unquote(str(part.get("$ref"))).split("/")
    found: Any = schema if first == "#" else None
    for step in steps:
        if isinstance(found, list) and step.isdecimal() and int(step) < len(found):
            found = found[int(step)]
        elif isinstance(found, dict):
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return found if isinstance(found, dict) else None


def listed(part: Part, keyword: str) -> list[Any]:
    value = part.get(keyword)
    return value if isinstance(value, list) else []


def named(part: Part, keyword: str) -> dict[str, Any]:
    value = part.get(keyword)
    return value if isinstance(value, dict) else {}


def names(part: Part, keyword: str) -> list[str]:
    return [each for each in listed(part, keyword) if isinstance(each, str)]


def count(part: Part, keyword: str) -> int | None:
    value = part.get(keyword)
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**64 else None


def constants(part: Part) -> list[Any]:
    return [part["const"]] if "const" in part else listed(part, "enum")


def item_schemas(part: Part) -> tuple[list[Any], Any]:
    """Those of an array's first items and that of the others, in any draft's words."""
    if isinstance(part.get("items"), list):
        return part["items"], part.get("additionalItems", True)
    return listed(part, "prefixItems"), part.get("items", True)


def _reachable(pending: list[Any], children: Callable[[Part], list[Any]]) -> list[Part]:
    found: dict[int, Part] = {}
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            pending += children(part)
    return list(found.values())
