"""Checks a request's `tools`, `tool_choice` and `parallel_tool_calls`."""

from dataclasses import dataclass
from typing import Any, Literal

from ebbtide.chat.messages import plain_data, plain_objects
from ebbtide.chat.tool_parsers.base import is_tool_name
from ebbtide.types.checks import checked_flag, checked_text, refusal, shown
from ebbtide.types.coercion import as_bool
from ebbtide.types.errors import InvalidRequestError

MAX_NAME_CHARACTERS = 256

_CHOICES = 'none, auto, required or {"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    is_strict: bool


@dataclass(frozen=True, slots=True)
class ToolOffer:
    """A named function is a required call, of that tool alone, once."""

    choice: Literal["none", "auto", "required"]
    callable_tools: tuple[Tool, ...] = ()
    allows_many_calls: bool = True
    is_narrowed: bool = False  # the prompt shows tools that may not be called

    @property
    def needs_grammar(self) -> bool:
        has_strict_tool = any(tool.is_strict for tool in self.callable_tools)
        return self.choice == "required" or self.is_narrowed or has_strict_tool


def check_offer(tools: object, tool_choice: object, parallel_tool_calls: object) -> ToolOffer:
    offered = _checked_tools([] if tools is None else plain_objects("tools", tools))
    many = parallel_tool_calls is None or checked_flag("parallel_tool_calls", parallel_tool_calls)
    choice = plain_data("tool_choice", "auto" if tool_choice is None else tool_choice)
    if choice == "none" or (choice == "auto" and not offered):
        return ToolOffer("none")
    if choice not in ("auto", "required") and not isinstance(choice, dict):
        raise refusal("tool_choice", _CHOICES, choice)
    if not offered:
        raise InvalidRequestError(
            f"tool_choice is {shown(choice)}, but there are no tools. Send some.", "tool_choice"
        )
    if not isinstance(choice, dict):
        return ToolOffer(choice, tuple(offered.values()), many)
    if choice.get("type") != "allowed_tools":
        return ToolOffer("required", (_named_tool(choice, offered),), allows_many_calls=False)
    allowed = choice.get("allowed_tools")
    if not isinstance(allowed, dict) or allowed.get("mode") not in ("auto", "required"):
        raise refusal("tool_choice", "allowed_tools whose mode is auto or required", allowed)
    listed = plain_objects("tool_choice", allowed.get("tools"))
    if not listed:
        raise refusal("tool_choice", "allowed_tools with at least one tool", allowed)
    subset = {tool.name: tool for tool in (_named_tool(each, offered) for each in listed)}
    return ToolOffer(allowed["mode"], tuple(subset.values()), many, len(subset) < len(offered))


def _checked_tools(items: list[dict[str, Any]]) -> dict[str, Tool]:
    """Of two with one name, as from two MCP servers, the later counts."""
    tools = (_checked_tool(f"tools[{index}]", item) for index, item in enumerate(items))
    return {tool.name: tool for tool in tools}


def _checked_tool(place: str, item: dict[str, Any]) -> Tool:
    if item.get("type") not in ("function", None):
        raise refusal(f"{place}.type", '"function"', item["type"])
    function = item.get("function", item)  # templates take a function without its wrapper too
    place += ".function"
    if not isinstance(function, dict):
        raise refusal(place, "an object with a name", function)
    name = checked_text(f"{place}.name", function.get("name"))
    if not is_tool_name(name) or len(name) > MAX_NAME_CHARACTERS:
        raise refusal(f"{place}.name", f"1 to {MAX_NAME_CHARACTERS} printable characters", name)
    if function.get("description") is not None:
        checked_text(f"{place}.description", function["description"])
    parameters = function.get("parameters")
    if not isinstance(parameters, dict | None):
        raise refusal(f"{place}.parameters", "a JSON schema, as an object", parameters)
    strict = as_bool(function.get("strict"))
    return Tool(name, parameters, strict is not None and checked_flag(f"{place}.strict", strict))


def _named_tool(choice: dict[str, Any], offered: dict[str, Tool]) -> Tool:
    function = choice.get("function")
    name = function.get("name") if isinstance(function, dict) else None
    if choice.get("type", "function") != "function" or not isinstance(name, str):
        raise refusal("tool_choice", _CHOICES, choice)
    if name not in offered:
        raise InvalidRequestError(
            f"tool_choice names {shown(name)}, which is not in tools.", "tool_choice"
        )
    return offered[name]
