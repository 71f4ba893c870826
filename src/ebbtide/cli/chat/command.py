"""The flags of `ebbtide chat`, and its loop over what is typed or piped."""

import argparse
import contextlib
import sys
from collections.abc import Iterator

from ebbtide.cli import replies
from ebbtide.cli.chat.conversation import ChatModel, Conversation
from ebbtide.cli.interrupt import ctrl_c_only_raises
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import is_quantization_name
from ebbtide.config.parsing.arguments import (
    add_engine_arguments,
    given_flags,
    read_engine_settings,
    set_flag,
)
from ebbtide.config.parsing.checking import COMMAND_LINE, Given, flag_of, notice
from ebbtide.io.logs import one_line
from ebbtide.types.errors import EbbtideError, InvalidRequestError, SettingsError

_HELP = """\
/help    show this
/clear   start a new conversation
/exit    end, as Ctrl-D does
Enter sends. Alt-Enter, or a \\ before Enter, starts another line. Pasted lines stay one message.
Up and Down recall earlier messages, and Ctrl-R searches them. Ctrl-C stops a reply."""
_ENDING_COMMANDS = ("/exit", "/quit", "/bye")
_HELP_COMMANDS = ("/help", "/?")
_COMMANDS = ("/clear", *_HELP_COMMANDS, *_ENDING_COMMANDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", help="talk to the server at this address, such as localhost:8000")
    add("--model-name", metavar="NAME", help="the server's model (default: its first that chats)")
    add("--api-key", metavar="KEY", help="the server's key (default: $EBBTIDE_API_KEY)")
    add("--system-prompt", "--system", metavar="TEXT", help="the system message")
    add("--quick", metavar="TEXT", help="answer this one message, and end")
    either = "--quantization if it names a format, such as int8, and otherwise --quick"
    add("-q", dest="short", action="append", default=[], metavar="TEXT", help=either)
    add("--no-history", action="store_true", help="do not keep typed messages for the next time")
    replies.add_sampling_arguments(parser, default_length="until the model ends it")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _read_short_flag(args)
    with _local_model(args) if args.url is None else _remote_model(args) as model:
        conversation = Conversation(model, args.system_prompt)
        if args.quick is not None:
            conversation.answer(args.quick)
            return 0
        conversation.check_that_it_can_start()
        if sys.stdin is not None and sys.stdin.isatty():
            return _converse(conversation, keeps_history=not args.no_history)
        return _answer_piped_lines(conversation)


def _read_short_flag(args: argparse.Namespace) -> None:
    """vLLM's `chat` has -q for --quick, and its other commands have it for --quantization."""
    for word in args.short:
        if is_quantization_name(word):
            set_flag(args, "quantization", word)
        elif args.quick is None:
            args.quick = word
        else:
            raise SettingsError("-q and --quick take one message, and two are given.")


@contextlib.contextmanager
def _local_model(args: argparse.Namespace) -> Iterator[ChatModel]:
    for name in ("model_name", "api_key"):
        if getattr(args, name) is not None:
            notice(flag_of(name), "it is for the server of --url")
    if not (args.models or args.config or given_flags(args)):
        raise SettingsError(
            "no model given. Name one, such as HuggingFaceTB/SmolLM2-360M-Instruct, or talk to a "
            "running server with --url localhost:8000"
        )
    settings = read_engine_settings(args)
    settings.notice_no_profile()
    fields = replies.read_sampling_flags(args, settings)

    # Here, so that --help and a wrong flag answer at once.
    from ebbtide.cli.chat.local import LocalModel
    from ebbtide.llm.offline import LLM

    with LLM.from_settings(settings) as llm:
        yield LocalModel(llm, fields)


@contextlib.contextmanager
def _remote_model(args: argparse.Namespace) -> Iterator[ChatModel]:
    from ebbtide.cli.chat.remote import RemoteModel, connect

    flags = given_flags(args)
    name = args.model_name or flags.pop("model", args.models)
    unused = sorted(flags.keys() - {"seed"}) + (["config"] if args.config else [])
    if unused:
        raise SettingsError(
            f"{flag_of(unused[0])} does nothing with --url, since the server has loaded the model. "
            "Give it to `ebbtide serve`."
        )
    given = {key: Given(value, COMMAND_LINE) for key, value in (flags | {"model": "-"}).items()}
    fields = replies.read_sampling_flags(args, EngineSettings.from_given(given))
    with connect(args.url, args.api_key) as client:
        yield RemoteModel(client, name, fields)


def _obey(conversation: Conversation, text: str) -> bool:
    """Carries out a command, or answers a message. Returns whether to go on."""
    command = text.strip()
    if command == "/clear":
        conversation.clear()
    elif command in _HELP_COMMANDS:
        print(_HELP, file=sys.stderr)
    elif command and command not in _ENDING_COMMANDS:
        conversation.answer(text)
    return command not in _ENDING_COMMANDS


def _answer_piped_lines(conversation: Conversation) -> int:
    """Returns 1 if a message was refused: nobody was there to put it right."""
    status = 0
    for line in replies.read_piped_lines():
        try:
            if not _obey(conversation, line):
                break
        except InvalidRequestError as error:
            replies.remark(one_line(str(error)))
            status = 1
    return status


def _converse(conversation: Conversation, keeps_history: bool) -> int:
    from ebbtide.cli.chat.editor import Editor

    editor = Editor(_COMMANDS, keeps_history)
    replies.remark("/help lists the commands and keys; Ctrl-D ends")
    with ctrl_c_only_raises():
        while True:
            try:
                text = editor.read()
                if text is None:
                    return 0
                word = text.strip()
                if word[:1] == "/" and word[1:].isalpha() and word not in _COMMANDS:
                    replies.remark(f"there is no command {word[:40]}; /help lists them")
                elif not _obey(conversation, text):
                    return 0
            except KeyboardInterrupt:
                replies.remark("stopped; Ctrl-D or /exit ends the chat")
            except EbbtideError as error:
                replies.remark(one_line(str(error)))
