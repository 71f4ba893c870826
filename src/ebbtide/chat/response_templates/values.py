"""Turns a region's whole text into a value, and that into the shape which its field asks for.

Each function raises `MalformedError` where transformers would raise.
"""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from ebbtide.chat.readers.delimited import DelimitedReader
from ebbtide.chat.readers.json_values import parse_json
from ebbtide.chat.response_templates.patterns import MatchingTime
from ebbtide.chat.response_templates.template import Content, Field
from ebbtide.chat.scanner import MalformedError, Scanner, finished

Path: TypeAlias = tuple[str, ...]

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.\w+)*)\}")


def parse(text: str, content: Content | None, time: MatchingTime) -> Any:
    if content is None:
        return text
    stripped = text.strip() if content.strips else text
    try:
        match content.kind:
            case "text":
                return stripped
            case "int":
                return int(stripped)
            case "float":
                return float(stripped)
            case "bool":
                return stripped.lower() in ("true", "1")
            case "json":
                return _from_json(text, content)
            case "xml-inline":
                return _from_tags(text, content, time)
            case "kv-lines":
                return _from_lines(text, content, time)
    except (ValueError, MalformedError):
        if content.kind == "json" and content.allows_text:
            return stripped
    raise MalformedError


def transformed(value: Any, field: Field, captures: Mapping[str, str]) -> Any:
    if field.transform is None:
        return value
    if not field.transforms_each:
        return _filled(field.transform, {**captures, "content": value})
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise MalformedError
    return [_filled(field.transform, {**captures, **item}) for item in value]


def path_of(part: object, *keys: str) -> Path | None:
    """Where a transform takes the value under these keys from. None if it builds that itself."""
    if isinstance(part, dict) and keys:
        return path_of(part.get(keys[0]), *keys[1:])
    found = _PLACEHOLDER.fullmatch(part) if isinstance(part, str) else None
    return None if found is None else (*found[1].split("."), *keys)


def _filled(part: Any, scope: dict[str, Any]) -> Any:
    if isinstance(part, dict):
        return {key: _filled(each, scope) for key, each in part.items()}
    if isinstance(part, list):
        return [_filled(each, scope) for each in part]
    path = path_of(part)
    value: Any = part if path is None else scope
    for key in path or ():
        if not isinstance(value, dict) or key not in value:
            raise MalformedError
        value = value[key]
    return value


def _from_json(text: str, content: Content) -> Any:
    try:
        return parse_json(text)
    except MalformedError:
        if not text.lstrip().startswith(("{", "[", *(opening for opening, _ in content.quotes))):
            raise
    scanner = Scanner()
    scanner.add(text.strip(), is_last=True)
    parts: list[str] = []
    finished(DelimitedReader(scanner, content.quotes).copy_value(parts.append))
    if scanner.take_all():
        raise MalformedError
    return parse_json("".join(parts))


def _from_tags(text: str, content: Content, time: MatchingTime) -> dict[str, Any]:
    assert content.tag is not None
    values: dict[str, list[Any]] = {}
    at = 0
    while at <= len(text) and (found := time.run(content.tag.compiled.search, text, at)):
        at = max(found.end(), found.start() + 1)
        groups = found.groupdict()
        value = parse(groups.get("value") or "", content.value_parser(groups), time)
        values.setdefault(groups["key"] or "", []).append(value)
    merges = content.merges_duplicates
    return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}


def _from_lines(text: str, content: Content, time: MatchingTime) -> dict[str, Any]:
    line_end, separator = content.separators
    values = {}
    for line in text.split(line_end):
        key, found, value = (line.strip() if content.strips else line).partition(separator)
        if found:
            key, value = (key.strip(), value.strip()) if content.strips else (key, value)
            values[key] = parse(value, content.value, time)
    return values
