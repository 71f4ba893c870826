"""Finds where later prompts will leave a chat's prompt, so that recurrent state is kept there.

A template is a program, so this is found by trial: the prompt is compared with that of another
conversation with the same system prompt, and with that of this conversation's next turn.
"""

import itertools
import sys
from collections.abc import Callable, Iterator

from ebbtide.chat.messages import CACHE_MARKS, REASONING_KEYS, Message
from ebbtide.types import allowance
from ebbtide.types.errors import InvalidRequestError

MAX_CACHE_MARKS = 4  # each costs a rendering, and a copy of the state

_TEXT = "\ue000"  # of private use, so that no real message begins with it
_QUESTION: Message = {"role": "user", "content": _TEXT}
_ANSWER: Message = {"role": "assistant", "content": _TEXT}
_COMPARED_CHARACTERS = 4096  # at a time


def shared_lengths(
    prompt: str, conversation: list[Message], render: Callable[[list[Message]], str]
) -> tuple[int, ...]:
    """In characters: the ends of the system prompt and of the last user turn, and each mark."""
    allowance.keep(sys.getsizeof(prompt))
    system = itertools.takewhile(lambda m: m["role"] in ("system", "developer"), conversation)
    lengths = set()
    usual = ([*system, _QUESTION], _with_next_turn(conversation))
    for other in itertools.chain(usual, _parting_at_marks(conversation)):
        try:
            lengths.add(_common_length(prompt, render(other)))
        except InvalidRequestError:
            continue  # a checkpoint saves time, and is worth no refusal
    return tuple(sorted(lengths))


def _parting_at_marks(conversation: list[Message]) -> Iterator[list[Message]]:
    """For each of the last marks of `cache_control`, a conversation that differs from there on."""
    marks = [
        (index, length)
        for index, message in enumerate(conversation)
        for length in message.get(CACHE_MARKS, [])[-MAX_CACHE_MARKS:]
    ]
    for index, length in marks[-MAX_CACHE_MARKS:]:
        other = list(conversation)
        other[index] = other[index] | {"content": other[index]["content"][:length] + _TEXT}
        yield other


def _with_next_turn(conversation: list[Message]) -> list[Message]:
    """Where the template keeps this turn's thinking, the client may still drop it."""
    users = (index for index, message in enumerate(conversation) if message["role"] == "user")
    start = max(users, default=0)
    turn = [
        {key: value for key, value in message.items() if key not in REASONING_KEYS}
        for message in conversation[start:]
    ]
    answer = [] if turn[-1]["role"] == "assistant" else [_ANSWER]
    return [*conversation[:start], *turn, *answer, _QUESTION]


def _common_length(one: str, other: str) -> int:
    for start in range(0, len(one), _COMPARED_CHARACTERS):
        piece = one[start : start + _COMPARED_CHARACTERS]
        if not other.startswith(piece, start):
            places = range(start, start + len(piece))
            return next(place for place in places if one[place] != other[place : place + 1])
    return len(one)
