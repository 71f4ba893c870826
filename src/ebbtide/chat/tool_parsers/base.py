"""What a format of tool calls must say, and what the formats that write calls as JSON share."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeGuard

from ebbtide.chat.events import ReplyEvent, ToolCallAbandoned, ToolCallArguments, ToolCallStart
from ebbtide.chat.messages import Message
from ebbtide.chat.readers.json_values import (
    copy_json,
    parse_json,
    read_items,
    read_json,
    read_key,
    spell_json,
)
from ebbtide.chat.scanner import MalformedError, Scanner, Waiting
from ebbtide.chat.tool_parsers.arguments import ANY_PARAMETERS, ArgumentSyntax, ParameterTypes
from ebbtide.outputs import ToolCall

# Writes a text as terms of a Lark grammar: strings, and the special tokens in it.
Term: TypeAlias = Callable[[str], str]

_ARGUMENT_KEYS = ("arguments", "parameters")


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
        self.is_open = False
        self.on_close: Callable[[], object] = lambda: None
        self._types = types
        self._allows_more = True
        self._allows_many = allows_many
        self._emit = emit
        self._call: ToolCall | None = None  # the open one, unless it is one too many
        self._unsent: list[str] = []  # of its arguments
        self._sent: list[str] = []

    def types_of(self, name: str) -> ParameterTypes:
        return self._types.get(name, ANY_PARAMETERS)

    def start(self, name: object) -> None:
        """From here on a client may know of the call, so it cannot be taken back."""
        if not is_tool_name(name):
            raise MalformedError
        self.close()
        self.is_open = True
        if self._allows_more:
            self._call = ToolCall(self.parser.new_id(), name, "")
            self._emit(ToolCallStart(self._call.id, name))
        self._allows_more = self._allows_many

    def write(self, text: str) -> None:
        """Adds to the JSON of the open call's arguments."""
        if text and self._call is not None:
            self._unsent.append(text)

    def flush(self) -> None:
        """A last brace waits, so that arguments are valid JSON only once their call is whole."""
        text = "".join(self._unsent)
        self._unsent = ["}"] if text.endswith("}") else []
        self._send(text.removesuffix("}"))

    def close(self) -> None:
        """The open call, if there is one, is whole."""
        if self._call is not None:
            self._send("".join(self._unsent))
            self._call.arguments = "".join(self._sent)
            self._emit(self._call)
            self.num_calls += 1
        if self.is_open:
            self.on_close()
        self._forget()

    def abandon(self, text: str = "") -> None:
        if self._call is not None:
            self.flush()
            if not self._sent:  # clients take empty arguments for a call that has none
                self._send("{")
            self._emit(ToolCallAbandoned(self._call.id, text))
        self._forget()

    def _send(self, text: str) -> None:
        if text and self._call is not None:
            self._sent.append(text)
            self._emit(ToolCallArguments(self._call.id, text))

    def _forget(self) -> None:
        self.is_open, self._call = False, None
        self._unsent, self._sent = [], []


class ToolParser(ABC):
    opening: str  # what the model writes before its first call; "" if calls stand bare
    triggers: tuple[str, ...]  # where `read` is tried, unless a layout finds the calls
    markers: tuple[str, ...]  # all that a tokenizer may have as special tokens
    bare_start = "{"  # without an opening, `read` is also tried at a reply that starts so
    call_in_thinking = ""  # how a call begins that the model may write without ending its thinking
    arguments_key = "arguments"
    syntax: ArgumentSyntax | None = None  # unless the arguments are one JSON object
    turn_ends: tuple[str, ...] = ()  # tokens that end a reply, which checkpoints at times omit
    message_ends: tuple[str, ...] = ()  # tokens that do not, whatever a checkpoint says
    can_write = True  # or else calls can only be read
    leaves_history_to_template = False  # even to one that has no place for the list of tools
    # Where text that is no call has markers of its own: before the answer, around any text that
    # comes before a call, and those that neither may hold.
    answer_header = ""
    around_preamble = ("", "")
    not_in_answers: tuple[str, ...] = ()

    @abstractmethod
    def is_taught_by(self, template: str) -> bool:
        """Whether a model with this chat template writes this format."""

    def read(self, scanner: Scanner, calls: CallWriter) -> Waiting[None]:
        """Starts at a trigger and passes at least a character. Raises `MalformedError`."""
        yield from scanner.accept_any(self.triggers)
        yield from scanner.skip_space()
        yield from self.read_objects(scanner, calls)

    @abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The calls as the model would write them."""

    @abstractmethod
    def calls_rule(self, term: Term, allows_many: bool) -> str:
        """Lark for all that follows `opening`, in terms of the rule `call`."""

    def call_rule(self, term: Term, name: str, arguments: str) -> str:
        """Lark for one call of `name`, in terms of the rule that `arguments` names."""
        return f"{term(self._before_arguments(name))} {arguments} {term('}')}"

    def is_known_to(self, added_tokens: Collection[str]) -> bool:
        """False if these show that a model has only inherited the template that teaches it."""
        return True

    def can_name(self, name: str) -> bool:
        """Whether a call of this tool would be read back as one."""
        return self.syntax is None or self.syntax.can_write(name)

    def written_name(self, name: str) -> str:
        return name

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

    def with_open_turn(self, prompt: str) -> str:
        """For templates that can leave out the generation prompt that they were asked for."""
        return prompt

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
        calls.close()
        fields: dict[str, Any] = {}
        has_arguments = False

        def is_name(name: object) -> bool:
            return is_tool_name(name) and (not is_bare or name in calls.names)

        def start() -> None:
            if not is_name(fields.get("name")):
                raise MalformedError
            if not calls.is_open:
                calls.start(fields["name"])

        def read_member(_: int) -> Waiting[None]:
            nonlocal has_arguments
            key = yield from read_key(scanner)
            is_due = key in _ARGUMENT_KEYS and not has_arguments and is_name(fields.get("name"))
            if is_due and (yield from scanner.is_at("{")):
                has_arguments = True
                start()
                yield from copy_json(scanner, calls.write)
                return
            fields.setdefault(key, (yield from read_json(scanner)))
            if key == "name" and not is_bare:
                start()

        yield from read_items(scanner, "{}", read_member)
        if has_arguments:
            return
        arguments = fields.get("arguments", fields.get("parameters", ... if is_bare else None))
        if isinstance(arguments, str):  # as the protocol has them, which some models have learnt
            arguments = parse_json(arguments or "{}")
        if not isinstance(arguments, dict | None):
            raise MalformedError
        start()
        calls.write(spell_json(arguments or {}))

    def _before_arguments(self, name: str) -> str:
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '


def is_tool_name(name: object) -> TypeGuard[str]:
    return isinstance(name, str) and bool(name.strip()) and name.isprintable()
