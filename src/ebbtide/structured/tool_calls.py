"""Writes the Lark grammar that holds a reply to calls of the offered tools."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ebbtide.chat.tool_parsers.base import ToolParser
from ebbtide.chat.tool_parsers.offer import Tool, ToolOffer
from ebbtide.structured.schema.rewrite import CALL, FOLLOWS, HINT
from ebbtide.structured.terms import Terms, literal
from ebbtide.types.checks import refusal, shown
from ebbtide.types.errors import InvalidRequestError

_ANY_TEXT = "/(?s:.*)/"
_PLACED = re.compile(r"(?:at (\d+)\(\d+\): )?(?:failed to compile JSON schema: )?(.*)")


def tool_grammar(
    tool_parser: ToolParser,
    offer: ToolOffer,
    special_ids: Mapping[str, int],
    answer_schema: Mapping[str, Any] | None,
    follows_thinking: bool,
) -> str:
    """Under "auto" the reply may instead be text, or JSON if there is an `answer_schema`."""
    if not tool_parser.can_write:
        raise InvalidRequestError(
            "No grammar can be made for the calls of this model's response_template. Leave out "
            "strict, allowed_tools and response_format, or set tool_choice to required.",
            "tools",
        )
    term = Terms(special_ids)
    opening, header = term(tool_parser.opening), tool_parser.answer_header
    if follows_thinking and not header:
        opening = rf'("\n" | "\n\n")? {opening}'  # the gap that templates write there
    if offer.choice == "required":
        rules = [f"start: {opening} calls"]
    elif answer_schema is not None:
        rules = [f"start: {opening} calls | {term(header)} answer"]
        rules.append(f"answer: {_json_rule(answer_schema, True, header)}")
    else:
        rules = _text_or_calls(tool_parser, term)
    rules.append(f"calls: {tool_parser.calls_rule(term, offer.allows_many_calls)}")
    alternatives = []
    for index, tool in enumerate(offer.callable_tools):
        is_held = tool.is_strict or offer.choice == "required"
        schema: dict[str, Any] = _arguments_schema(tool) if is_held else {"type": "object"}
        if not tool_parser.can_name(tool.name):
            raise InvalidRequestError(
                f"tools has the name {shown(tool.name)}, which this model's format of calls "
                "cannot write. Use letters, digits, _ and -.",
                "tools",
            )
        if tool_parser.syntax is not None:
            schema[CALL] = (tool_parser.syntax, tool_parser.call_starts(tool.name), {**special_ids})
        rules.append(f"// {literal(tool.name)}")  # for `tool_refusal`
        rule = _json_rule(schema, tool.is_strict, tool_parser.written_name(tool.name))
        rules.append(f"arguments_{index}: {rule}")
        alternatives.append(tool_parser.call_rule(term, tool.name, f"arguments_{index}"))
    rules.append(f"call: {' | '.join(alternatives)}")
    return "\n".join(rules)


def tool_refusal(lark: str, problem: str) -> InvalidRequestError:
    """Words the compiler's complaint for a user who has sent tools, and has seen no grammar."""
    placed = _PLACED.match(problem)
    assert placed is not None
    subject, field = "tools", "tools"
    if placed[1]:
        *_, comment, rule = ["", *lark.split("\n")[: int(placed[1])]]
        if rule.startswith("answer:"):
            subject, field = "the JSON schema", "response_format"
        elif rule.startswith("arguments_"):
            subject = f"in tools, the parameters of {shown(json.loads(comment[2:]))}"
    return InvalidRequestError(f"{subject} cannot be used: {placed[2]}.", field)


def _text_or_calls(tool_parser: ToolParser, term: Terms) -> list[str]:
    """Free text may hold no trigger, since a call that began there would not be held."""
    triggers = "|".join(map(_escaped, tool_parser.triggers + tool_parser.not_in_answers))
    free_text = f"TEXT: {_ANY_TEXT} & ~/(?s:.*)({triggers})(?s:.*)/"
    if tool_parser.answer_header:
        before, after = tool_parser.around_preamble
        calls = f"{term(tool_parser.opening)} calls"
        answer = f"{term(tool_parser.answer_header)} TEXT?"
        start = f"start: {calls} | {answer} | {term(before)} preamble ({calls})?"
        return [start, *_text_before(after, term), free_text]
    if not tool_parser.opening:
        bare_start = re.escape(tool_parser.bare_start)
        return ["start: TEXT? | calls", rf"{free_text} & ~/\s*{bare_start}(?s:.*)/"]
    return ["start: TEXT? | preamble calls", *_text_before(tool_parser.opening, term), free_text]


def _text_before(end: str, term: Terms) -> list[str]:
    """The rule `preamble`, which is free text and its end."""
    plain = term.plain_start(end)
    if not plain:
        return [f"preamble: TEXT? {term(end)}"]
    # A greedy lexeme would run on into the end, and the lexer never steps back.
    return [f"preamble: lead {term(end.removeprefix(plain))}", f"lead[lazy]: TEXT {term(plain)}"]


def _escaped(text: str) -> str:
    """As a part of a regex in Lark."""
    return "".join(each if each.isalnum() else rf"\x{{{ord(each):x}}}" for each in text)


def _arguments_schema(tool: Tool) -> dict[str, Any]:
    given = {key: value for key, value in (tool.parameters or {}).items() if value is not None}
    given.pop(CALL, None)
    schema = {"type": "object", **(given or {"properties": {}})}
    if schema["type"] != "object" and not tool.is_strict:
        schema["type"] = "object"  # a call has no other kind of arguments
    if schema["type"] != "object":
        raise refusal("tools", 'functions whose parameters have the type "object"', schema["type"])
    if schema.get("properties") == {} and not schema.get("required"):
        schema.setdefault("additionalProperties", False)  # the function takes nothing
    return schema


def _json_rule(schema: Mapping[str, Any], is_strict: bool, follows: str = "") -> str:
    """A keyword that cannot be enforced is refused if `is_strict`, and otherwise passed over."""
    options = {} if is_strict else {"x-guidance": HINT}
    return f"%json {json.dumps({**schema, **options, FOLLOWS: follows})}"
