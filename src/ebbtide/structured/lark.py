"""Writes each kind of constraint in llguidance's Lark. It runs in the trial process."""

import contextlib
import copy
import json
import re
from typing import Any

import llguidance
import msgspec
from llguidance.gbnf_to_lark import gbnf_to_lark

from ebbtide.chat.tool_parsers.arguments import ANY_PARAMETERS
from ebbtide.structured.argument_rules import CallSyntax, Rules, arguments_rule
from ebbtide.structured.guards.table import Guard, with_guards
from ebbtide.structured.schema.patterns import with_counts_narrowed
from ebbtide.structured.schema.rewrite import (
    CALL,
    FOLLOWS,
    HINT,
    Hints,
    JsonStyle,
    outline,
    prepared_schema,
)
from ebbtide.structured.schema.value_types import parameter_types

# To force text, llguidance would need the tokenizer's merges, and the engine has only its bytes.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
# Strings, comments and regexes are matched too, so that the scan steps over them. So are those that
# never end, or the rest of their line would be scanned again from each quote in it.
_EMBEDDED_SCHEMA = re.compile(
    r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\\n])+/?|(?P<keyword>%json\s*)'
)


def to_lark(kind: str, text: str, style: JsonStyle, hints: Hints = Hints.ALL) -> str:
    """`text` is the request's field `kind`, as JSON if it is no string. Raises ValueError."""
    guards: list[Guard] = []
    match kind:
        case "json" | "json_object":
            schema = _parsed(text) if kind == "json" else {"type": "object"}
            text, guards = prepared_schema(schema, style, follows="")
            lark = f"start: %json {text}"
        case "regex":
            regex = llguidance.regex_to_lark(with_counts_narrowed(text), "dw")
            lark = f"start: /{regex}/" if text else 'start: ""'
        case "choice":
            lark = _one_of(json.loads(text))
        case "structural_tag":
            lark, guards = _with_prepared_schemas(_tagged_text(_parsed(text)), style, hints)
        case _:
            lark, guards = _with_prepared_schemas(_from_grammar(text), style, hints)
    return with_guards(lark + _OPTIONS, guards)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error}") from None


def _one_of(choices: list[str]) -> str:
    """As one terminal, because a rule may have only so many alternatives."""
    literals = (json.dumps(choice, ensure_ascii=False) for choice in choices)
    return f"start: CHOICE\nCHOICE: {' | '.join(literals)}".replace("\x7f", r"\u007f")


def _from_grammar(text: str) -> str:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    if not _GBNF_RULE.search(text):
        return text
    # Any rule but the root becomes a terminal unless it is recursive. As one terminal the whole is
    # quick to follow, and none of its parts is greedy.
    text = _GBNF_ROOT.sub("root ::= whole-of-root\nwhole-of-root ::=", text)
    try:
        return gbnf_to_lark(text)
    except RecursionError:
        raise
    except Exception as error:  # it raises plain ones
        raise ValueError(f"as GBNF, {error}") from None


def _tagged_text(description: Any) -> str:
    """Free text, in which a trigger must go on as one of the structures."""
    try:
        tags = [
            llguidance.StructTag(
                trigger=next(filter(each["begin"].startswith, description["triggers"])),
                begin=each["begin"],
                grammar=dict(each["schema"]) | {FOLLOWS: each["begin"]},
                end=each["end"],
            )
            for each in description["structures"]
        ]
        return llguidance.StructTag.to_grammar(tags, assume_special=False)
    except (AssertionError, AttributeError, KeyError, StopIteration, TypeError, ValueError):
        raise ValueError(
            "it needs triggers, and structures that each have a begin which starts with a "
            "trigger, a schema and an end"
        ) from None


def _with_prepared_schemas(lark: str, style: JsonStyle, hints: Hints) -> tuple[str, list[Guard]]:
    pieces, guards, rules = [], [], Rules()
    copied = position = 0
    while found := _EMBEDDED_SCHEMA.search(lark, position):
        position = found.end()
        if found["keyword"]:
            pieces.append(with_counts_narrowed(lark[copied : found.start()], is_lark=True))
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            try:
                text, own_guards = _embedded(schema, style, hints, rules)
            except ValueError as error:  # placed as llguidance places its own
                line = lark.count("\n", 0, found.start()) + 1
                raise ValueError(f"at {line}(1): {error}") from None
            pieces.append(text)
            guards += own_guards
            copied = position
    pieces.append(with_counts_narrowed(lark[copied:], is_lark=True))
    return "".join(pieces) + rules.lark(), guards


def _embedded(schema: Any, style: JsonStyle, hints: Hints, rules: Rules) -> tuple[str, list[Guard]]:
    """What takes the place of a `%json` and its schema."""
    follows = str(schema.pop(FOLLOWS)) if isinstance(schema, dict) and FOLLOWS in schema else None
    call = None if follows is None else _take_call(schema)
    types = ANY_PARAMETERS if call is None else parameter_types(schema)

    def written(kept: Any) -> tuple[str, list[Guard]]:
        if call is not None:
            return arguments_rule(kept, call, types, style, rules)
        text, guards = prepared_schema(kept, style, follows)
        return f"%json {text}", guards

    if hints == Hints.ALL or follows is None or schema.get("x-guidance") != HINT:
        return written(schema)
    if hints == Hints.THOSE_THAT_COMPILE:
        with contextlib.suppress(ValueError, RecursionError):
            term, guards = written(copy.deepcopy(schema))
            # The pieces of a call's arguments have been tried one by one.
            if call is not None or not llguidance.LLMatcher.validate_grammar(f"start: {term}"):
                return term, guards
    return written(outline({} if hints == Hints.NONE else schema))


def _take_call(schema: dict[str, Any]) -> CallSyntax | None:
    try:
        return msgspec.convert(schema.pop(CALL), CallSyntax) if CALL in schema else None
    except msgspec.ValidationError as error:
        raise ValueError(f"{CALL} is malformed: {error}") from None
