"""Prepares a user's JSON schema for llguidance. It runs in the trial process."""

import enum
import functools
import json
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from ebbtide.structured.guards.table import Guard, take_guard
from ebbtide.structured.schema import formats
from ebbtide.structured.schema.conditions import keys_spoken_of, take_conditions
from ebbtide.structured.schema.object_keys import restate_property_counts, restate_property_names
from ebbtide.structured.schema.one_of import keep_apart, require_tags
from ebbtide.structured.schema.parts import (
    COMBINE,
    Part,
    Target,
    count,
    listed,
    named,
    names,
    subschemas,
    target_in,
)
from ebbtide.structured.schema.patterns import MAX_COUNTED_CHARACTERS, rust_patterns
from ebbtide.types.checks import is_nested_deeper

# In a schema that a grammar embeds: the text that comes before its value. See `Guard`.
FOLLOWS = "x-follows"
# Beside it, if the schema is that of arguments that are not one JSON object: a `CallSyntax`.
CALL = "x-call"
HINT = {"lenient": True}  # under "x-guidance": what cannot be enforced is passed over
MAX_SCHEMA_DEPTH = 64  # of objects and arrays
# One space, or a new line with some indentation. With no bound, a model may write it for ever.
DEFAULT_WHITESPACE = r"\x20|\n[\x20\t]{0,8}"

_SPEAK_OF_OTHER_KEYS = ("additionalProperties", "unevaluatedProperties")
_CONDITIONS = ("if", "dependentSchemas")
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_KEYWORD = re.compile(
    r"\$\w+|id|definitions|type|enum|const|required|pattern|format|multipleOf|(all|any|one)Of"
    r"|items|properties|\w+(Items|Properties|Length)|(m|exclusiveM)(in|ax)imum"
)
_DRAFT = re.compile(
    r"https?://json-schema\.org/(draft-0[467]|draft/2019-09|draft/2020-12)/schema#?"
)
# llguidance counts in 64 bits, and generated schemas give their types' whole ranges as bounds.
_LARGEST_BOUND = 9 * 10**18
_WEB_URL_LENGTH = 2083  # the `maxLength` that marks pydantic's HttpUrl


class JsonStyle(NamedTuple):
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None


class Hints(enum.IntEnum):
    """How much is kept of the embedded schemas that are lenient, as a non-strict tool's is."""

    ALL = 0
    THOSE_THAT_COMPILE = 1
    OUTLINES = 2
    NONE = 3


def prepared_schema(schema: Any, style: JsonStyle, follows: str | None) -> tuple[str, list[Guard]]:
    """Its text, and any guard if what it `follows` is known. Changes it. Raises ValueError."""
    schema = {} if schema is True else schema
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return finished_schema(schema, restate_schema(schema, style), follows)


def restate_schema(schema: Part, style: JsonStyle, is_inline: bool = False) -> dict[str, Any]:
    """Says its structure in the keywords that llguidance has. Returns llguidance's options.

    `is_inline` allows whitespace only after a comma or a colon.
    """
    if is_nested_deeper(schema, MAX_SCHEMA_DEPTH):
        raise ValueError(f"it is nested too deeply, over {MAX_SCHEMA_DEPTH} levels")
    options = _options(schema.get("x-guidance", {}), style, is_inline)
    is_lenient = bool(options.get("lenient"))
    target = functools.partial(target_in, schema)
    parts = subschemas(schema, target)
    num_own_parts = len(parts)
    conditions = _tidy_and_take_conditions(schema, parts, target)
    closed = _parts_to_close(parts[:num_own_parts], style)
    if not (is_lenient or options.get("coerce_one_of")):
        keep_apart(parts, set(map(id, closed)) - conditions.keys(), target)
    require_tags(parts[:num_own_parts], target)
    for part in closed:
        _close(part, keys_spoken_of(conditions.get(id(part), []), target))
    for part in parts:
        if id(part) in conditions:
            part["allOf"] = listed(part, "allOf") + conditions[id(part)]
    for part in parts:
        restate_property_names(part, target)
        restate_property_counts(part)
    return options


def finished_schema(
    schema: Part, options: dict[str, Any], follows: str | None
) -> tuple[str, list[Guard]]:
    """The rest of `prepared_schema`, for a restated schema or a piece of one."""
    is_lenient = bool(options.get("lenient"))
    target = functools.partial(target_in, schema)
    parts = subschemas(schema, target)
    paths = {step for part in parts for step in unquote(str(part.get("$ref"))).split("/")}
    guard = None if follows is None else take_guard(schema, parts, target, follows)
    for part in parts:
        _drop_notes(part, paths)
        _restate_bounds(part)
        _restate_patterns(part, is_lenient)
    if guard is not None and any(place.is_unique for place in guard.places):
        options = {"json_allowed_escapes": 'nrbtf"\\'} | options  # one spelling for each string
    schema["x-guidance"] = options | {"coerce_one_of": True}
    return json.dumps(schema, allow_nan=False), [guard] if guard else []


def outline(schema: Part) -> Part:
    """What is left of a mere hint that cannot be compiled: its keys, and their plain types."""
    properties = {
        key: {"type": each["type"]} if isinstance(each, dict) and each.get("type") in _TYPES else {}
        for key, each in named(schema, "properties").items()
    }
    return {"type": "object", "properties": properties, "required": names(schema, "required")}


def _tidy_and_take_conditions(
    schema: Part, parts: list[Part], target: Target
) -> dict[int, list[Any]]:
    """Returns them by the id of their part, and adds their own parts to `parts`.

    Nothing is narrowed yet, since the negation of a narrowed part would allow too much.
    """
    conditions, seen = {}, set(map(id, parts))
    is_openapi = "$schema" not in schema
    for part in parts:
        _tidy(part, schema.get("$id"), is_openapi)
    for part in parts:
        if own := take_conditions(part, target):
            conditions[id(part)] = own
        for new in subschemas(own, target):
            if id(new) not in seen:
                seen.add(id(new))
                _tidy(new, schema.get("$id"), is_openapi)
                parts.append(new)
    return conditions


def _tidy(part: Part, own_id: Any, is_openapi: bool) -> None:
    """Rewords what generators of schemas write, and leaves what it means."""
    _check_reference(part, own_id)
    for keyword, value in list(part.items()):
        if (value is None and keyword != "const") or (keyword, value) == ("uniqueItems", False):
            del part[keyword]
    if isinstance(part.get("required"), bool):
        del part["required"]  # as draft 3 had it
    if draft := _DRAFT.fullmatch(str(part.pop("$schema", ""))):
        scheme = "http" if draft[1].startswith("draft-") else "https"
        part["$schema"] = f"{scheme}://json-schema.org/{draft[1]}/schema"
    if is_openapi and part.pop("nullable", None) is True and "type" in part:
        types = [*map(str, listed(part, "type") or [part["type"]]), "null"]
        part["type"] = list(dict.fromkeys(types))
    if "unevaluatedProperties" in part and part.keys().isdisjoint(("$ref", *COMBINE, *_CONDITIONS)):
        part.setdefault("additionalProperties", part.pop("unevaluatedProperties"))


def _drop_notes(part: Part, paths: set[str]) -> None:
    """llguidance refuses a recursive `$ref` beside any keyword that it does not know."""
    if not part.keys().isdisjoint(("$ref", *COMBINE)):
        for keyword in part.keys() - paths:
            if not _KEYWORD.fullmatch(keyword):
                del part[keyword]


def _restate_bounds(part: Part) -> None:
    for keyword in ("minimum", "exclusiveMinimum"):
        if type(part.get(keyword)) in (int, float):
            part[keyword] = max(part[keyword], -_LARGEST_BOUND)
    for keyword in ("maximum", "exclusiveMaximum"):
        if type(part.get(keyword)) in (int, float):
            part[keyword] = min(part[keyword], _LARGEST_BOUND)
    # What no guard has taken, the lexer counts.
    if (least := count(part, "minLength") or 0) > MAX_COUNTED_CHARACTERS:
        raise ValueError(
            f"minLength is {least:,}, and the limit here is {MAX_COUNTED_CHARACTERS:,}"
        )
    if (count(part, "maxLength") or 0) > MAX_COUNTED_CHARACTERS:
        part["maxLength"] = MAX_COUNTED_CHARACTERS


def string_patterns(part: Part, is_lenient: bool) -> list[str]:
    """Takes out its `pattern`, and any format that llguidance lacks. Returns what they say."""
    patterns = []
    if isinstance(part.get("pattern"), str):
        try:
            patterns = rust_patterns(part.pop("pattern"))
        except ValueError:
            if not is_lenient:
                raise
    if isinstance(name := part.get("format", part.get("contentEncoding")), str):
        is_web_url = name == "uri" and part.get("maxLength") == _WEB_URL_LENGTH
        whole = formats.WEB_URL if is_web_url else formats.PATTERNS.get(name)
        # JSON Schema makes a format that is not known a mere note, and a pattern says more.
        if whole and not patterns and "const" not in part and "enum" not in part:
            patterns = [f"^(?:{whole})$"]
        if name not in formats.KNOWN_TO_LLGUIDANCE:
            part.pop("format", None)
    return patterns


def _restate_patterns(part: Part, is_lenient: bool) -> None:
    if patterns := string_patterns(part, is_lenient):
        part["pattern"] = patterns.pop()
    if patterns:
        part["allOf"] = listed(part, "allOf") + [{"pattern": each} for each in patterns]
    if by_pattern := named(part, "patternProperties"):
        keys = (rust_patterns(key, may_split=False)[0] for key in by_pattern)
        part["patternProperties"] = dict(zip(keys, by_pattern.values(), strict=True))


def _parts_to_close(parts: list[Part], style: JsonStyle) -> list[Part]:
    silent = [part for part in parts if part.keys().isdisjoint(_SPEAK_OF_OTHER_KEYS)]
    if style.disable_additional_properties:
        return [part for part in silent if "properties" in part or "patternProperties" in part]
    # Where several parts describe one object, none of them knows all its keys.
    if any(map(_shares_its_object, parts)):
        return []
    return list(filter(_lists_all_it_needs, silent))


def _close(part: Part, keys_of_conditions: list[str]) -> None:
    for key in keys_of_conditions:
        if isinstance(part.setdefault("properties", {}), dict):
            part["properties"].setdefault(key, True)
    part["additionalProperties"] = False


def _options(own: Any, style: JsonStyle, is_inline: bool) -> dict[str, Any]:
    """A schema may have options for llguidance of its own, and they come first."""
    if not isinstance(own, dict):
        raise ValueError("x-guidance must be an object")
    is_compact = style.disable_any_whitespace or style.whitespace_pattern == ""
    options: dict[str, Any] = {"whitespace_flexible": not is_compact} | own
    if options["whitespace_flexible"] and not options.get("whitespace_pattern"):
        options["whitespace_pattern"] = style.whitespace_pattern or DEFAULT_WHITESPACE
    if options.get("whitespace_pattern") and (is_inline or _repeats_whitespace()):
        # Separators are matched once. Whitespace before a comma would force the comma.
        space = f"(?:{options.pop('whitespace_pattern')})?"
        separators = {"item_separator": f",{space}", "key_separator": f":{space}"}
        return separators | options | {"whitespace_flexible": False}
    return options


@functools.cache
def _repeats_whitespace() -> bool:
    """Before 1.8, llguidance takes the pattern any number of times in a row. vLLM needs 1.7."""
    from importlib.metadata import version  # slow to import

    return tuple(map(int, version("llguidance").split(".")[:2])) < (1, 8)


def _check_reference(part: Part, own_id: Any) -> None:
    """This only words the refusal well: llguidance is built with no way to fetch anything."""
    reference = part.get("$ref")
    if isinstance(reference, str):
        document = reference.partition("#")[0]
        if document != own_id and ("://" in document or document.startswith("file:")):
            raise ValueError(
                f"$ref {reference[:100]!r} is remote, and is never fetched. Put it in $defs"
            )


def _shares_its_object(part: Part) -> bool:
    ways = sum(keyword in part for keyword in ("properties", "$ref", *COMBINE))
    is_extended = ways > 1 or (ways and "properties" not in part and "required" in part)
    return bool(is_extended) or (isinstance(part.get("allOf"), list) and len(part["allOf"]) > 1)


def _lists_all_it_needs(part: Part) -> bool:
    properties = named(part, "properties")
    return (
        bool(properties or named(part, "patternProperties"))
        and part.keys().isdisjoint(("minProperties", "propertyNames"))
        and all(name in properties for name in names(part, "required"))
    )
