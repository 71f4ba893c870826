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


class Delta(NamedTuple):
    content: str
    reasoning: str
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


def deltas_of(stream: Generator["RequestOutput", None, None]) -> Generator[Delta, None, None]:
    from ebbtide.outputs import ChatOutput

    with contextlib.closing(stream):
        for output in stream:
            [choice] = output.outputs
            if isinstance(choice, ChatOutput):
                yield Delta(choice.content or "", choice.reasoning or "", choice.finish_reason)
            else:
                yield Delta(choice.text, "", choice.finish_reason)


class ReplyPrinter:
    """A chat's thinking goes to standard error, and is no part of the text."""

    def __init__(self) -> None:
        self.finish_reason: str | None = None
        self._pieces: list[str] = []
        self._is_thinking = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def print(self, deltas: Generator[Delta, None, None]) -> None:
        """Ends its line even if it is cut short."""
        try:
            with contextlib.closing(deltas):
                for delta in deltas:
                    self._add(delta)
        finally:
            self._end_thinking()
            if self._pieces:
                print(flush=True)

    def _add(self, delta: Delta) -> None:
        if delta.reasoning:
            _show(("" if self._is_thinking else "[thinking: ") + delta.reasoning, sys.stderr)
            self._is_thinking = True
        if delta.content:
            self._end_thinking()
        self._pieces.append(delta.content)
        self.finish_reason = delta.finish_reason
        _show(delta.content, sys.stdout)

    def _end_thinking(self) -> None:
        if self._is_thinking:
            _show("]\n", sys.stderr)
            self._is_thinking = False


def _show(text: str, file: TextIO) -> None:
    # A model can be led to write escape sequences, which a terminal would obey.
    shown = _CONTROL_CHARACTERS.sub("\ufffd", text) if file.isatty() else text
    print(shown, end="", file=file, flush=True)


def remark(text: str) -> None:
    """Speaks to the user on standard error, so that standard output has the model's words only."""
    print(f"[{text}]", file=sys.stderr)
