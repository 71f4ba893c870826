"""What a format of tool calls must say, and what the formats that write calls as JSON share."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from ebbtide.chat.events import ReplyEvent, ToolCallAbandoned, ToolCallArguments, ToolCallStart
from ebbtide.chat.json_reader import (
    copy_json,
    parse_json,
    read_items,
    read_json,
    read_key,
    spell_json,
)
from ebbtide.chat.messages import Message
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ANY_PARAMETERS, ArgumentSyntax, ParameterTypes
from ebbtide.outputs import ToolCall

# Writes a text as a term of a Lark grammar: a string, or the special token that spells it.
Term: TypeAlias = Callable[[str], str]


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class CallWriter:
    """Takes the calls that a parser finds in one reply, and makes events of them."""

    def __init__(
        self,
        parser: "ToolParser",
        names: Collection[str],
        types: Mapping[str, ParameterTypes],
        allows_many: bool,
        emit: Callable[[ReplyEvent], None],
    ) -> None:
        self.parser = parser
        self.names = names  # of the tools that may be called
        self.num_calls = 0  # that are whole
        self._types = types
        self._allows_many = allows_many
        self._emit = emit
        self._open: list[ToolCall] = []
        self._unsent: list[str] = []  # of the last call's arguments
        self._sent: list[str] = []
        self._is_dropping = False

    def types_of(self, name: str) -> ParameterTypes:
        return self._types.get(name, ANY_PARAMETERS)

    def start(self, name: object) -> None:
        if not is_tool_name(name):
            raise MalformedError
        self._close_arguments()
        self._is_dropping = not self._allows_many and bool(self.num_calls or self._open)
        if not self._is_dropping:
            self._open.append(ToolCall(self.parser.new_id(), name, ""))
            self._emit(ToolCallStart(self._open[-1].id, name))

    def write(self, text: str) -> None:
        """Adds to the JSON of the last call's arguments."""
        if text and not self._is_dropping:
            self._unsent.append(text)

    def flush(self) -> None:
        if self._unsent:
            self._sent.append("".join(self._unsent))
            self._unsent.clear()
            self._emit(ToolCallArguments(self._open[-1].id, self._sent[-1]))

    def end(self, is_whole: bool) -> None:
        """Ends the calls that have begun since it was last called."""
        self._close_arguments()
        for call in self._open:
            self._emit(call if is_whole else ToolCallAbandoned(call.id))
            self.num_calls += is_whole
        self._open.clear()

    def _close_arguments(self) -> None:
        self.flush()
        if self._sent:
            self._open[-1].arguments = "".join(self._sent)
            self._sent.clear()


class ToolParser(ABC):
    opening: str  # what the model writes before its first call; "" if calls stand bare
    triggers: tuple[str, ...]  # where `read` is tried; none may contain another
    markers: tuple[str, ...]  # all that a tokenizer may have as special tokens
    bare_start = "{"  # without an opening, `read` is also tried at a reply that starts so
    call_in_thinking = ""  # how a call begins that the model may write without ending its thinking
    arguments_key = "arguments"
    syntax: ArgumentSyntax | None = None  # unless the arguments are one JSON object

    @abstractmethod
    def is_taught_by(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""

    @abstractmethod
    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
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

    def call_starts(self, name: str) -> tuple[str, ...]:
        """With a `syntax`: the texts by which a guard knows that a call of `name` has begun."""
        return ()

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

    def read_objects(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        """Reads one call's JSON object, or a list of them."""
        if (yield from scanner.is_at("[")):
            yield from read_items(scanner, "[]", lambda _: self.read_object(scanner, calls))
        else:
            yield from self.read_object(scanner, calls)

    def read_object(
        self, scanner: Scanner, calls: CallWriter, is_bare: bool = False
    ) -> Waiting[None]:
        """Only its arguments and a known name tell a bare call from an answer in JSON."""
        fields: dict[str, Any] = {}
        has_started = False

        def is_name(name: object) -> bool:
            return is_tool_name(name) and (not is_bare or name in calls.names)

        def read_member(_: int) -> Waiting[None]:
            nonlocal has_started
            key = yield from read_key(scanner)
            is_due = key == self.arguments_key and not has_started and is_name(fields.get("name"))
            if is_due and (yield from scanner.is_at("{")):
                has_started = True
                calls.start(fields["name"])
                yield from copy_json(scanner, calls.write)
            else:
                fields[key] = yield from read_json(scanner)

        yield from read_items(scanner, "{}", read_member)
        if has_started:
            return
        arguments = fields.get("arguments", fields.get("parameters", ... if is_bare else None))
        if isinstance(arguments, str):  # as the protocol has them, which some models have learnt
            arguments = parse_json(arguments or "{}")
        if not (is_name(fields.get("name")) and isinstance(arguments, dict | None)):
            raise MalformedError
        calls.start(fields["name"])
        calls.write(spell_json(arguments or {}))

    def _before_arguments(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


def is_tool_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(name.strip()) and name.isprintable()
