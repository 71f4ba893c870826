"""`ebbtide chat`: a conversation in the terminal, with a model that runs in this process."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ebbtide.cli import replies
from ebbtide.config.parsing.arguments import add_engine_arguments, read_engine_settings
from ebbtide.io.logs import one_line
from ebbtide.types.errors import InvalidRequestError

if TYPE_CHECKING:
    from ebbtide.llm.offline import LLM

_ROOM_FOR_REPLY = 1024  # tokens, or a quarter of the context if that is less


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system-prompt", "--system", metavar="TEXT", help="the system message")
    parser.add_argument("-q", "--quick", metavar="TEXT", help="answer this one message, and end")
    replies.add_sampling_arguments(parser, default_length="until the model ends it")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    fields = replies.read_sampling_flags(args, settings)

    from ebbtide.llm.offline import LLM  # here, so that --help and a wrong flag answer at once

    with LLM.from_settings(settings) as llm:
        conversation = Conversation(llm, args.system_prompt, fields)
        if args.quick is not None:
            conversation.answer(args.quick)
            return 0
        conversation.check_that_it_can_start()
        return _converse(conversation)


class Conversation:
    """The turns so far. The oldest give way when the context is full; the system message stays."""

    def __init__(self, llm: "LLM", system_prompt: str | None, fields: dict[str, Any]) -> None:
        self._llm = llm
        self._system = [] if system_prompt is None else [_message("system", system_prompt)]
        self._history: list[dict[str, Any]] = []  # user and assistant in turn
        self._params = llm.get_default_sampling_params(**fields)
        room = min(self._params.max_tokens or _ROOM_FOR_REPLY, llm.max_model_len // 4)
        self._max_prompt_tokens = llm.max_model_len - max(room, self._params.min_tokens, 1)

    def check_that_it_can_start(self) -> None:
        """Reports a missing or failing chat template before the user has typed anything."""
        self._llm.count_chat_tokens([*self._system, _message("user", "Hello")])

    def clear(self) -> None:
        self._history.clear()

    def answer(self, text: str) -> None:
        """Prints the reply. A message that is refused leaves the conversation as it was."""
        turns = self._turns_that_fit([*self._history, _message("user", text)])
        reply = replies.print_reply(self._llm.stream_chat(self._system + turns, self._params))
        if forgotten := len(self._history) + 1 - len(turns):
            replies.remark(f"the context is full: the oldest {forgotten} messages were left out")
        if reply.finish_reason == "length":
            replies.remark("cut off at the length limit")
        self._history = [*turns, _message("assistant", reply.text)]

    def _turns_that_fit(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        while len(turns) > 1:
            if self._llm.count_chat_tokens(self._system + turns) <= self._max_prompt_tokens:
                break
            turns = turns[2:]
        return turns


def _message(role: str, content: str) -> dict[str, Any]:
    return {"role": role, "content": content}


def _converse(conversation: Conversation) -> int:
    """Returns 1 if a piped message was refused: nobody was there to put it right."""
    is_interactive = sys.stdin is not None and sys.stdin.isatty()
    status = 0
    for text in _typed_messages() if is_interactive else replies.read_piped_lines():
        command = text.strip()
        if command in ("/exit", "/quit"):
            break
        if command == "/clear":
            conversation.clear()
        elif command:
            try:
                conversation.answer(text)
            except InvalidRequestError as error:
                replies.remark(one_line(str(error)))
                status = 0 if is_interactive else 1
    return status


def _typed_messages() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (importing it gives `input` editing keys and a history)

    replies.remark("/clear starts again; /exit or Ctrl-D ends; a final \\ continues the line")
    while True:
        try:
            lines = [input("> ")]
            while lines[-1].endswith("\\"):
                lines[-1] = lines[-1].removesuffix("\\")
                lines.append(input(". "))
        except EOFError:
            print()
            return
        except UnicodeDecodeError:
            replies.remark("that was not valid text in the terminal's encoding")
            continue
        yield "\n".join(lines)
