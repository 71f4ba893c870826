"""Prepares a user's JSON schema for llguidance. It runs in the trial process."""

import functools
import json
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from ebbtide.text.one_of import keep_apart
from ebbtide.types.checks import is_nested_deeper

MAX_SCHEMA_DEPTH = 64  # of objects and arrays
# One space, or a new line with some indentation. With no bound, a model may write it for ever.
DEFAULT_WHITESPACE = r"\x20|\n[\x20\t]{0,8}"

_HOLD_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINE = ("allOf", "anyOf", "oneOf")
_SPEAK_OF_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
_ENFORCED_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_DRAFT = re.compile(
    r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?"
)
_ASK_NOTHING = {"uniqueItems": (False,), "propertyNames": (True, {}, {"type": "string"})}
# llguidance counts in 64 bits, and generated schemas give their types' whole ranges as bounds.
_LARGEST_BOUND = 9 * 10**18
_LOOKS_AROUND_OR_BACK = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")


class JsonStyle(NamedTuple):
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


def prepared_schema(schema: Any, style: JsonStyle) -> str:
    """Changes `schema`, and returns its text. Raises ValueError."""
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    if is_nested_deeper(schema, MAX_SCHEMA_DEPTH):
        raise ValueError(f"it is nested too deeply, over {MAX_SCHEMA_DEPTH} levels")
    options = _options(schema.get("x-guidance", {}), style)
    parts = _subschemas(schema)
    for part in parts:
        _check_reference(part, schema.get("$id"))
        _restate(part, bool(options.get("lenient")))
    closed = _parts_to_close(parts, style)
    if not (options.get("lenient") or options.get("coerce_one_of")):
        keep_apart(parts, set(map(id, closed)), functools.partial(_target, schema))
    for part in closed:
        part["additionalProperties"] = False
    schema["x-guidance"] = options | {"coerce_one_of": True}
    return json.dumps(schema, allow_nan=False)


def _restate(part: dict[str, Any], is_lenient: bool) -> None:
    """Rewords what generators of schemas write and llguidance would refuse."""
    for keyword, value in list(part.items()):
        if (value is None and keyword != "const") or value in _ASK_NOTHING.get(keyword, ()):
            del part[keyword]
    if draft := _DRAFT.fullmatch(str(part.pop("$schema", ""))):
        scheme = "http" if draft[1].startswith("draft-") else "https"
        part["$schema"] = f"{scheme}://json-schema.org/{draft[1]}/schema"
    if isinstance(part.get("format"), str) and part["format"] not in _ENFORCED_FORMATS:
        del part["format"]  # JSON Schema makes a format that is not known a mere note
    if part.get("not") in (True, {}):  # no value at all, as zod writes "undefined"
        part.clear()
        part["allOf"] = [False]
    if "unevaluatedProperties" in part and part.keys().isdisjoint(("$ref", *_COMBINE)):
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))
    for keyword in ("minimum", "exclusiveMinimum"):
        if isinstance(part.get(keyword), int | float):
            part[keyword] = max(part[keyword], -_LARGEST_BOUND)
    for keyword in ("maximum", "exclusiveMaximum"):
        if isinstance(part.get(keyword), int | float):
            part[keyword] = min(part[keyword], _LARGEST_BOUND)
    if is_lenient and _LOOKS_AROUND_OR_BACK.search(str(part.get("pattern", ""))):
        del part["pattern"]


def _parts_to_close(parts: list[dict[str, Any]], style: JsonStyle) -> list[dict[str, Any]]:
    silent = [part for part in parts if part.keys().isdisjoint(_SPEAK_OF_OTHER_KEYS)]
    if style.disable_additional_properties:
        return [part for part in silent if "properties" in part or "patternProperties" in part]
    # Where several parts describe one object, none of them knows all its keys.
    if any(map(_shares_its_object, parts)):
        return []
    return list(filter(_lists_all_it_needs, silent))


def _options(own: Any, style: JsonStyle) -> dict[str, Any]:
    """A schema may have options for llguidance of its own, and they come first."""
    if not isinstance(own, dict):
        raise ValueError("x-guidance must be an object")
    is_compact = style.disable_any_whitespace or style.whitespace_pattern == ""
    options: dict[str, Any] = {"whitespace_flexible": not is_compact} | own
    if options["whitespace_flexible"] and not options.get("whitespace_pattern"):
        options["whitespace_pattern"] = style.whitespace_pattern or DEFAULT_WHITESPACE
    return options


def _subschemas(schema: dict[str, Any]) -> list[dict[str, Any]]:
    """Only where a schema is expected: "$ref" may also be a property, or inside a const."""
    found: dict[int, dict[str, Any]] = {}
    pending: list[Any] = [schema]
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in found:
            found[id(part)] = part
            for keyword in _HOLD_SCHEMAS_BY_NAME:
                if isinstance(part.get(keyword), dict):
                    pending += part[keyword].values()
            pending += map(part.get, (*_HOLD_SCHEMAS, *_COMBINE))
            pending.append(_target(schema, part))  # OpenAPI keeps them under "components"
    return list(found.values())


def _target(schema: dict[str, Any], part: dict[str, Any]) -> dict[str, Any] | None:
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


def _check_reference(part: dict[str, Any], own_id: Any) -> None:
    """This only words the refusal well: llguidance is built with no way to fetch anything."""
    reference = part.get("$ref")
    if isinstance(reference, str):
        document = reference.partition("#")[0]
        if document != own_id and ("://" in document or document.startswith("file:")):
            raise ValueError(
                f"$ref {reference[:100]!r} is remote, and is never fetched. Put it in $defs"
            )


def _shares_its_object(part: dict[str, Any]) -> bool:
    ways = sum(keyword in part for keyword in ("properties", "$ref", *_COMBINE))
    is_extended = ways > 1 or (ways and "properties" not in part and "required" in part)
    return bool(is_extended) or (isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1)


def _lists_all_it_needs(part: dict[str, Any]) -> bool:
    properties, required = part.get("properties"), part.get("required", [])
    return (
        isinstance(properties, dict)
        and isinstance(required, list)
        and bool(properties)
        and "minProperties" not in part
        and all(isinstance(name, str) and name in properties for name in required)
    )
