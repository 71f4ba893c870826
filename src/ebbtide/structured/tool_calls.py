"""Writes the Lark grammar that holds a reply to calls of the offered tools."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ebbtide.chat.tool_parsers.base import Term, ToolParser
from ebbtide.chat.tool_parsers.offer import Tool, ToolOffer
from ebbtide.structured.schema.rewrite import CALL, FOLLOWS, HINT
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

    def term(text: str) -> str:
        return f"<[{special_ids[text]}]>" if text in special_ids else _quoted(text)

    opening = term(tool_parser.opening) if tool_parser.opening else ""
    if follows_thinking:
        opening = rf'("\n" | "\n\n")? {opening}'  # the gap that templates write there
    if offer.choice == "required":
        rules = [f"start: {opening} calls"]
    elif answer_schema is not None:
        rules = [f"start: {opening} calls | answer", f"answer: {_json_rule(answer_schema, True)}"]
    else:
        rules = _text_or_calls(tool_parser, term, tool_parser.opening in special_ids)
    rules.append(f"calls: {tool_parser.calls_rule(term, offer.allows_many_calls)}")
    alternatives = []
    for index, tool in enumerate(offer.callable_tools):
        is_held = tool.is_strict or offer.choice == "required"
        schema: dict[str, Any] = _arguments_schema(tool) if is_held else {"type": "object"}
        if (syntax := tool_parser.syntax) is not None:
            if not syntax.can_write(tool.name):
                raise InvalidRequestError(
                    f"tools has the name {shown(tool.name)}, which this model's format of calls "
                    "cannot write. Use letters, digits, _ and -.",
                    "tools",
                )
            schema[CALL] = (syntax, tool_parser.call_starts(tool.name))
        rules.append(f"// {_quoted(tool.name)}")  # for `tool_refusal`
        rules.append(f"arguments_{index}: {_json_rule(schema, tool.is_strict, tool.name)}")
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


def _text_or_calls(tool_parser: ToolParser, term: Term, opening_is_special: bool) -> list[str]:
    """Free text may hold no trigger, since a call that began there would not be held."""
    triggers = "|".join(map(re.escape, tool_parser.triggers))
    free_text = f"TEXT: {_ANY_TEXT} & ~/(?s:.*)({triggers})(?s:.*)/"
    if not tool_parser.opening:
        bare_start = re.escape(tool_parser.bare_start)
        return ["start: TEXT? | calls", rf"{free_text} & ~/\s*{bare_start}(?s:.*)/"]
    opening = term(tool_parser.opening)
    if opening_is_special:
        return [f"start: TEXT? ({opening} calls)?", free_text]
    # A greedy lexeme would run on into the opening, and the lexer never steps back.
    return ["start: TEXT? | lead calls", f"lead[lazy]: TEXT {opening}", free_text]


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


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
