"""A model to chat with that runs in this process."""

from collections.abc import Generator
from typing import Any

from ebbtide.cli.chat.conversation import Messages, most_prompt_tokens
from ebbtide.cli.replies import Delta, deltas_of
from ebbtide.llm.offline import LLM


class LocalModel:
    def __init__(self, llm: LLM, fields: dict[str, Any]) -> None:
        self._llm = llm
        self._params = params = llm.get_default_sampling_params(**fields)
        self._most = most_prompt_tokens(llm.max_model_len, params.max_tokens, params.min_tokens)

    def has_room_after(self, messages: Messages) -> bool:
        return self._llm.count_chat_tokens(messages) <= self._most

    def stream(self, messages: Messages) -> Generator[Delta, None, None]:
        return deltas_of(self._llm.stream_chat(messages, self._params))
