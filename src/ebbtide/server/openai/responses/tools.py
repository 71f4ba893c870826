"""Puts a request's tools in a chat's terms, where each is a function with one plain name."""

from typing import Any, NamedTuple

from ebbtide.chat.messages import MAX_ITEMS
from ebbtide.server.notices import give_notice
from ebbtide.types import allowance
from ebbtide.types.checks import check_count, checked_list, checked_text, refusal, shown
from ebbtide.types.errors import InvalidRequestError

CUSTOM_INPUT = "input"  # the one parameter of the function that stands for a custom tool

_FUNCTION_KEYS = ("name", "description", "parameters", "strict")
_TOOL_BYTES = 2048  # the objects around a tool's own


class ToolName(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False

    @property
    def flat(self) -> str:
        """As the model knows it."""
        return f"{self.namespace}__{self.name}" if self.namespace else self.name


def name_in(place: str, fields: dict[str, Any], is_custom: bool = False) -> ToolName:
    namespace = checked_text(f"{place}.namespace", fields.get("namespace") or "")
    return ToolName(checked_text(f"{place}.name", fields.get("name")), namespace or None, is_custom)


class Toolbox:
    """The tools of one request. Of two with one name, the later counts."""

    def __init__(self) -> None:
        self.names: dict[str, ToolName] = {}  # by flat name
        self._functions: dict[str, dict[str, Any]] = {}

    @property
    def for_chat(self) -> list[dict[str, Any]] | None:
        return [{"type": "function", "function": each} for each in self._functions.values()] or None

    def add(
        self, place: str, tools: object, namespace: str | None = None, about: str = ""
    ) -> list[dict[str, Any]]:
        """Returns those that the model is offered, as a response lists them.

        `about` describes the namespace. It goes in front of its first tool's description.
        """
        offered: list[dict[str, Any]] = []
        for index, given in enumerate(checked_list(place, tools, MAX_ITEMS)):
            at = f"{place}[{index}]"
            if not isinstance(given, dict):
                raise refusal(at, "an object with a type and a name", given)
            tool = {key: value for key, value in given.items() if value is not None}
            kind = checked_text(f"{at}.type", tool.setdefault("type", "function"))
            if kind not in ("function", "custom", "namespace"):
                give_notice(f"Passing over tools of the type {shown(kind)}: this server has none.")
                continue
            if "function" in tool and "name" not in tool:
                raise InvalidRequestError(
                    f"{at} has a chat's form. Put name and parameters beside its type.", at
                )
            checked_text(f"{at}.name", tool.get("name"))
            checked_text(f"{at}.description", tool.get("description", ""))
            if kind != "namespace":
                self._add_function(at, tool, namespace, "" if offered else about)
                defaults = {"parameters": None, "strict": None} if kind == "function" else {}
                offered.append(defaults | tool)
            elif namespace is None:
                description = tool.setdefault("description", "")
                inner = self.add(f"{at}.tools", tool.get("tools"), tool["name"], description)
                offered.append(tool | {"tools": inner})
            else:
                raise refusal(f"{at}.type", "function or custom, within a namespace", kind)
        return offered

    def choice(self, given: str | dict[str, Any] | None) -> str | dict[str, Any] | None:
        """`tool_choice`, as a chat has it."""
        if not isinstance(given, dict):
            return given
        if given.get("type") != "allowed_tools":
            return self._chosen(given)
        allowed = []
        for each in checked_list("tool_choice.tools", given.get("tools"), MAX_ITEMS):
            if not isinstance(each, dict):
                raise refusal("tool_choice.tools", "a list of objects", each)
            if each.get("type") == "namespace":
                inside = (one for one in self.names.values() if one.namespace == each.get("name"))
                allowed += [{"function": {"name": one.flat}} for one in inside]
            elif each.get("type") in ("function", "custom"):
                allowed.append(self._chosen(each))
            check_count("tool_choice.tools", len(allowed), MAX_ITEMS)
        mode = given.get("mode") or "auto"
        if not allowed and mode == "auto":
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}

    def _chosen(self, choice: dict[str, Any]) -> dict[str, Any]:
        if choice.get("type") not in ("function", "custom"):
            raise InvalidRequestError(
                f"tool_choice demands a tool of the type {shown(choice.get('type'))}, which this "
                "server does not have. Name a function or a custom tool.",
                "tool_choice",
            )
        wanted = name_in("tool_choice", choice).flat
        if wanted not in self.names:  # OpenAI's form has no place for a namespace
            matches = (flat for flat, name in self.names.items() if name.name == wanted)
            wanted = next(matches, wanted)
        return {"type": "function", "function": {"name": wanted}}

    def _add_function(
        self, place: str, tool: dict[str, Any], namespace: str | None, about: str
    ) -> None:
        name = ToolName(tool["name"], namespace, tool["type"] == "custom")
        allowance.keep(_TOOL_BYTES + 12 * len(name.flat))  # each has copies of its namespace
        earlier = self.names.get(name.flat, name)
        if earlier.namespace != name.namespace:
            raise InvalidRequestError(
                f"{place} and another tool would both be {shown(name.flat)} to the model. "
                "Rename one.",
                place,
            )
        function = _as_function(place, tool) if name.is_custom else tool
        function = function | {"name": name.flat}
        if about:
            function["description"] = f"{about}\n\n{function.get('description', '')}".strip()
        self.names[name.flat] = name
        self._functions[name.flat] = {
            key: function[key] for key in _FUNCTION_KEYS if key in function
        }
        check_count("tools", len(self.names), MAX_ITEMS)


def _as_function(place: str, tool: dict[str, Any]) -> dict[str, Any]:
    """Models know only calls with arguments, so a custom tool's text is one."""
    text = {"type": "string", "description": "The tool's input, as plain text."}
    parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
    function = {"description": tool.get("description", ""), "parameters": parameters}
    form = tool.get("format", {"type": "text"})
    if not isinstance(form, dict) or form.get("type") not in ("text", "grammar"):
        raise refusal(f"{place}.format", "an object whose type is text or grammar", form)
    if form["type"] == "text":
        return function
    definition = checked_text(f"{place}.format.definition", form.get("definition"))
    if form.get("syntax") == "regex":
        text["pattern"] = f"^(?:{definition})$"
        closed = parameters | {"additionalProperties": False}
        return function | {"parameters": closed, "strict": True}
    if form.get("syntax") != "lark":
        raise refusal(f"{place}.format.syntax", "lark or regex", form.get("syntax"))
    give_notice("A custom tool's Lark grammar is shown to the model, but is not enforced.")
    text["description"] += f" It must fit this Lark grammar:\n{definition}"
    return function
