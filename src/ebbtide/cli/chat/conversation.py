"""The turns of a conversation, whichever model answers them."""

from collections.abc import Generator
from typing import Protocol, TypeAlias

from ebbtide.cli import replies

Messages: TypeAlias = list[dict[str, str]]

_ROOM_FOR_REPLY = 1024  # tokens, or a quarter of the context if that is less


class ChatModel(Protocol):
    def has_room_after(self, messages: Messages) -> bool:
        """Whether the context holds them and a reply. Raises if the chat template refuses them."""

    def stream(self, messages: Messages) -> Generator[replies.Delta, None, None]:
        """Closing the generator stops the model."""


def most_prompt_tokens(context: int, max_tokens: int | None, min_tokens: int | None) -> int:
    room = min(max_tokens or _ROOM_FOR_REPLY, context // 4)
    return context - max(room, min_tokens or 1)


class Conversation:
    """The oldest turns give way when the context is full; the system message stays."""

    def __init__(self, model: ChatModel, system_prompt: str | None) -> None:
        self._model = model
        self._system = [] if system_prompt is None else [_message("system", system_prompt)]
        self._history: Messages = []  # user and assistant in turn

    def check_that_it_can_start(self) -> None:
        """Reports a missing or failing chat template before the user has typed anything."""
        self._model.has_room_after([*self._system, _message("user", "Hello")])

    def clear(self) -> None:
        self._history.clear()

    def answer(self, text: str) -> None:
        """Prints the reply, and keeps as much as was printed. Without any, nothing changes."""
        turns = self._turns_that_fit([*self._history, _message("user", text)])
        forgotten = len(self._history) + 1 - len(turns)
        reply = replies.ReplyPrinter()
        try:
            reply.print(self._model.stream(self._system + turns))
        finally:
            if reply.text or reply.finish_reason:
                self._history = [*turns, _message("assistant", reply.text)]
        if forgotten:
            replies.remark(f"the context is full: the oldest {forgotten} messages were left out")
        if reply.finish_reason == "length":
            replies.remark("cut off at the length limit")

    def _turns_that_fit(self, turns: Messages) -> Messages:
        while len(turns) > 1 and not self._model.has_room_after(self._system + turns):
            turns = turns[2:]
        return turns


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
