"""What `generate` and `chat` share: the sampling flags, and printing a reply as it is written."""

import argparse
import contextlib
import re
import sys
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, TextIO

from ebbtide.config.engine import EngineSettings
from ebbtide.io.user_text import read_user_lines, read_user_stream
from ebbtide.sampling_params import SamplingParams

if TYPE_CHECKING:
    from ebbtide.outputs import RequestOutput

MAX_INPUT_BYTES = 16 << 20

_NUMBERS = {
    "temperature": (float, "0 always takes the likeliest token"),
    "top_p": (float, "sample from the likeliest tokens that together have this probability"),
    "top_k": (int, "sample from this many of the likeliest tokens"),
    "min_p": (float, "leave out tokens with less than this share of the best one's probability"),
    "presence_penalty": (float, "taken from the logit of a token that the reply already has"),
    "frequency_penalty": (float, "the same, for each time that the reply has it"),
    "repetition_penalty": (float, "above 1, discourages tokens of the prompt and the reply"),
    "min_tokens": (int, "the fewest tokens in a reply"),
}
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class PrintedReply(NamedTuple):
    text: str
    finish_reason: str | None


def add_sampling_arguments(parser: argparse.ArgumentParser, default_length: str) -> None:
    section = parser.add_argument_group("sampling", "Defaults come from the model.")
    section.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help=f"the most tokens in a reply (default: {default_length})",
    )
    for name, (kind, text) in _NUMBERS.items():
        flag = "--" + name.replace("_", "-")
        section.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=text)
    section.add_argument(
        "--stop", action="append", metavar="TEXT", help="end a reply at this text; may be repeated"
    )
    section.add_argument("--ignore-eos", action="store_true", help="go on past the end token")


def read_sampling_flags(args: argparse.Namespace, settings: EngineSettings) -> dict[str, Any]:
    """None where the model decides. They are checked here, so that no model is loaded in vain."""
    names = (*_NUMBERS, "max_tokens", "stop", "ignore_eos")
    fields = {name: getattr(args, name) for name in names}
    if settings.was_set("seed"):
        fields["seed"] = settings.model.seed
    SamplingParams.from_optional(**fields)
    return fields


def read_piped_input() -> str:
    """All of standard input, without the line end that `echo` and editors add."""
    if sys.stdin is None:  # closed
        return ""
    text = read_user_stream(sys.stdin.buffer, MAX_INPUT_BYTES, "standard input")
    return text.removesuffix("\n")


def read_piped_lines() -> Iterator[str]:
    """Each line as soon as it is whole: a program at the other end may wait for the reply."""
    if sys.stdin is not None:
        yield from read_user_lines(sys.stdin.buffer, MAX_INPUT_BYTES, "standard input")


def print_reply(stream: Generator["RequestOutput", None, None]) -> PrintedReply:
    """A chat's thinking goes to standard error, and is no part of the text."""
    from ebbtide.outputs import ChatOutput

    pieces = []
    finish_reason = None
    is_thinking = False
    with contextlib.closing(stream):
        for output in stream:
            [choice] = output.outputs
            piece, finish_reason = choice.text, choice.finish_reason
            if isinstance(choice, ChatOutput):
                piece = choice.content
                if choice.reasoning:
                    _show(("" if is_thinking else "[thinking: ") + choice.reasoning, sys.stderr)
                    is_thinking = True
            if is_thinking and (piece or finish_reason):
                _show("]\n", sys.stderr)
                is_thinking = False
            pieces.append(piece)
            _show(piece, sys.stdout)
    print(flush=True)
    return PrintedReply("".join(pieces), finish_reason)


def _show(text: str, file: TextIO) -> None:
    # A model can be led to write escape sequences, which a terminal would obey.
    shown = _CONTROL_CHARACTERS.sub("\ufffd", text) if file.isatty() else text
    print(shown, end="", file=file, flush=True)


def remark(text: str) -> None:
    """Speaks to the user on standard error, so that standard output has the model's words only."""
    print(f"[{text}]", file=sys.stderr)
