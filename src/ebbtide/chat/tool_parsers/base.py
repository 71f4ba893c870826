"""What a format of tool calls must say, and what the formats that write calls as JSON share."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from ebbtide.chat.messages import Message
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting, parse_json

# Writes a text as a term of a Lark grammar: a string, or the special token that spells it.
Term: TypeAlias = Callable[[str], str]


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ToolParser(ABC):
    opening: str  # what the model writes before its first call; "" if calls stand bare
    triggers: tuple[str, ...]  # where `read` is tried; none may contain another
    markers: tuple[str, ...]  # all that a tokenizer may have as special tokens
    arguments_key = "arguments"

    @abstractmethod
    def is_taught_by(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""

    @abstractmethod
    def read(self, scanner: Scanner, names: Collection[str]) -> Waiting[list[Call]]:
        """Starts at a trigger and passes at least a character. Raises `MalformedError`."""

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The calls as the model would write them."""

    @abstractmethod
    def calls_rule(self, term: Term, allows_many: bool) -> str:
        """Lark for all that follows `opening`, in terms of the rule `call`."""

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        """Lark for one call of `name`, in terms of the rule that `arguments` names."""
        return f"{term(self._before_arguments(name))} {arguments} {term('}')}"

    def write_results(self, results: Sequence[str]) -> str:
        """As a turn of the user, for a template that has no place for them."""
        return "\n".join(f"<tool_response>{result}</tool_response>" for result in results)

    def new_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"

    def repair(self, conversation: list[Message]) -> list[Message]:
        """Restates what OpenAI's protocol allows and this family's templates refuse."""
        return conversation

    def write_object(self, call: Call) -> str:
        return f"{self._before_arguments(call.name)}{call.arguments}}}"

    def _before_arguments(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


def calls_in(value: Any) -> list[Call]:
    """Takes an object with a name and arguments, or a list of them."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        if not isinstance(item, dict):
            raise MalformedError
        calls.append(checked_call(item.get("name"), item.get("arguments", item.get("parameters"))))
    return calls


def checked_call(name: object, arguments: object) -> Call:
    if isinstance(arguments, str):  # as the protocol has them, which some models have learnt
        arguments = parse_json(arguments or "{}")
    if not (isinstance(name, str) and is_tool_name(name) and isinstance(arguments, dict | None)):
        raise MalformedError
    try:
        text = json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
        text.encode()  # an escape may have left half a surrogate pair
    except (ValueError, RecursionError):
        raise MalformedError from None
    return Call(name, text)


def is_tool_name(name: str) -> bool:
    return bool(name.strip()) and name.isprintable()
