"""Writes each kind of constraint in llguidance's Lark. It runs in the trial process."""

import json
import re
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from ebbtide.text.schemas import JsonStyle, prepared_schema

# To force text, llguidance would need the tokenizer's merges, and the engine has only its bytes.
_OPTIONS = '\n%llguidance {"no_forcing": true}\n'
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+\s*::=", re.MULTILINE)
_GBNF_ROOT = re.compile(r"^[ \t]*root\s*::=", re.MULTILINE)
# Strings, comments and regexes are matched too, so that the scan steps over them. So are those that
# never end, or the rest of their line would be scanned again from each quote in it.
_EMBEDDED_SCHEMA = re.compile(
    r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\\n])+/?|(?P<keyword>%json\s*)'
)


def to_lark(kind: str, text: str, style: JsonStyle) -> str:
    """`text` is the request's field `kind`, as JSON if it is no string. Raises ValueError."""
    match kind:
        case "json":
            lark = f"start: %json {prepared_schema(_parsed(text), style)}"
        case "json_object":
            lark = f"start: %json {prepared_schema({'type': 'object'}, style)}"
        case "regex":
            lark = f"start: /{llguidance.regex_to_lark(text, 'dw')}/" if text else 'start: ""'
        case "choice":
            lark = _one_of(json.loads(text))
        case "structural_tag":
            lark = _with_prepared_schemas(_tagged_text(_parsed(text)), style)
        case _:
            lark = _with_prepared_schemas(_from_grammar(text), style)
    return lark + _OPTIONS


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
                grammar=dict(each["schema"]),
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


def _with_prepared_schemas(lark: str, style: JsonStyle) -> str:
    pieces = []
    copied = position = 0
    while found := _EMBEDDED_SCHEMA.search(lark, position):
        position = found.end()
        if found["keyword"]:
            pieces.append(lark[copied:position])
            schema, position = json.JSONDecoder().raw_decode(lark, position)
            try:
                pieces.append(prepared_schema(schema, style))
            except ValueError as error:  # placed as llguidance places its own
                line = lark.count("\n", 0, found.start()) + 1
                raise ValueError(f"at {line}(1): {error}") from None
            copied = position
    return "".join(pieces) + lark[copied:]
