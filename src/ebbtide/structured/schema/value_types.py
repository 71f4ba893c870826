"""Finds what kinds of value a tool's schema allows for each parameter.

It reads a schema that nothing has checked, in time and memory that grow no faster than the schema.
The answer may allow more than the schema does.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ebbtide.chat.tool_parsers.arguments import (
    ALL_KINDS,
    ANY_VALUE,
    ParameterTypes,
    ValueType,
    apparent_kind,
    kind_of,
)
from ebbtide.structured.schema.parts import (
    COMBINE,
    Part,
    constants,
    listed,
    named,
    of_one_value,
    target_in,
)

_MOST_LEVELS = 32  # of references and combinations, for one value
_MOST_STRINGS = 64
# Tools that were made from Python functions at times have Python's names.
_SYNONYMS = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean"},
    **{"list": "array", "tuple": "array", "dict": "object"},
}


def parameter_types(parameters: Mapping[str, Any] | None) -> ParameterTypes:
    root = {**(parameters or {}), "type": "object"}
    target = functools.partial(target_in, root)
    known: dict[int, ValueType] = {}

    def type_of(schema: Any, levels: int = _MOST_LEVELS) -> ValueType:
        if not isinstance(schema, dict) or not levels:
            return _made(frozenset()) if schema is False else ANY_VALUE
        if id(schema) not in known:
            known[id(schema)] = ANY_VALUE  # for a schema that leads back to itself
            types = [
                type_of(each, levels - 1) for each in (target(schema), *listed(schema, "allOf"))
            ]
            for keyword in ("anyOf", "oneOf"):
                if options := listed(schema, keyword):
                    types.append(_any_of([type_of(each, levels - 1) for each in options]))
            strings = filter(_is_ambiguous, constants(schema))
            found = _all_of([_made(own_kinds(schema), strings), *types])
            is_nullable = schema.get("nullable") is True
            known[id(schema)] = (
                _any_of([found, _made(frozenset(["null"]))]) if is_nullable else found
            )
        return known[id(schema)]

    def declared(parts: list[Part]) -> dict[str, list[ValueType]]:
        types: dict[str, list[ValueType]] = {}
        for part in parts:
            for key, schema in named(part, "properties").items():
                types.setdefault(key, []).append(type_of(schema))
        return types

    parts = of_one_value([root], target, (*COMBINE, "then", "else"))
    types = {key: _any_of(each) for key, each in declared(parts).items()}
    # What holds in every case says more than what holds in some.
    for key, each in declared(of_one_value([root], target, ["allOf"])).items():
        if (always := _all_of(each)) != ANY_VALUE:
            types[key] = _made(always.kinds, types[key].strings)
    others = [
        type_of(schema)
        for part in parts
        for schema in (part.get("additionalProperties"), *named(part, "patternProperties").values())
        if isinstance(schema, dict)
    ]
    return ParameterTypes(types, _any_of(others) if others else ANY_VALUE)


def own_kinds(part: Part) -> frozenset[str]:
    """What its `type`, `enum` and `const` allow."""
    kinds = ALL_KINDS
    given = [str(name) for name in listed(part, "type") or [part.get("type")]]
    names = {_SYNONYMS.get(name, name) for name in given}
    if names <= ALL_KINDS:
        kinds = _with_integers(names)
    if values := constants(part):
        kinds &= _with_integers(set(map(kind_of, values)))
    return kinds


def _with_integers(names: set[str]) -> frozenset[str]:
    return frozenset(names | {"integer"} if "number" in names else names)


def _is_ambiguous(value: object) -> bool:
    return isinstance(value, str) and apparent_kind(value, has_python_words=True) != "string"


def _all_of(types: list[ValueType]) -> ValueType:
    kinds = ALL_KINDS.intersection(*(each.kinds for each in types))
    return _made(kinds, (text for each in types for text in each.strings))


def _any_of(types: list[ValueType]) -> ValueType:
    kinds = frozenset[str]().union(*(each.kinds for each in types))
    return _made(kinds, (text for each in types for text in each.strings))


def _made(kinds: frozenset[str], strings: Iterable[str] = ()) -> ValueType:
    kept = sorted(set(strings))[:_MOST_STRINGS]
    return ValueType(kinds, frozenset(kept)) if kept else _plain(kinds)


@functools.cache
def _plain(kinds: frozenset[str]) -> ValueType:
    return ValueType(kinds)
