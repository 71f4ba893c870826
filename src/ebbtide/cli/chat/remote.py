"""A model to chat with behind a server that speaks OpenAI's protocol."""

import contextlib
import os
from collections.abc import Generator, Iterator
from typing import Any

import httpx2
import msgspec

from ebbtide.bench.serve.http_client import Address
from ebbtide.cli.chat.conversation import Messages, most_prompt_tokens
from ebbtide.cli.replies import Delta
from ebbtide.config.server import KEY_VARIABLES
from ebbtide.types.errors import EbbtideError, InvalidRequestError, SettingsError

_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_CONNECT_SECONDS = 10  # a reply has no limit: a model may have to load, or a long prompt to be read


class _Card(msgspec.Struct):
    id: str
    tasks: tuple[str, ...] = ("generate",)
    loaded: bool = True


class _Cards(msgspec.Struct):
    data: list[_Card]


class _Count(msgspec.Struct):
    count: int
    max_model_len: int


class _Part(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None


class _Choice(msgspec.Struct):
    delta: _Part
    finish_reason: str | None = None


class _Cause(msgspec.Struct):
    message: str


class _Chunk(msgspec.Struct):
    choices: list[_Choice] = []
    error: _Cause | None = None


def connect(url: str, api_key: str | None) -> httpx2.Client:
    key = api_key or next(filter(None, map(os.environ.get, KEY_VARIABLES["api_key"])), "")
    if not key.strip().isprintable():
        raise SettingsError("the API key has a line break or a control character.")
    address = Address.from_url(url)
    return httpx2.Client(
        base_url=str(address),
        # A client with a transport of its own ignores $HTTP_PROXY, which leads off this machine.
        transport=httpx2.HTTPTransport() if address.host in _THIS_MACHINE else None,
        headers={b"authorization": f"Bearer {key.strip()}".encode()} if key else {},
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
    )


class RemoteModel:
    def __init__(self, client: httpx2.Client, name: str | None, fields: dict[str, Any]) -> None:
        self._client = client
        self._fields = {key: value for key, value in fields.items() if value is not None}
        self._name = name or self._first_model()

    def has_room_after(self, messages: Messages) -> bool:
        body = {"model": self._name, "messages": messages}
        with self._explained():
            reply = self._client.post("/tokenize", json=body)
            if reply.status_code in (404, 405, 501):  # not every server can count
                return True
            counted = msgspec.json.decode(_checked(reply).content, type=_Count)
        lengths = self._fields.get("max_tokens"), self._fields.get("min_tokens")
        return counted.count <= most_prompt_tokens(counted.max_model_len, *lengths)

    def stream(self, messages: Messages) -> Generator[Delta, None, None]:
        body = {"model": self._name, "messages": messages, "stream": True, **self._fields}
        with (
            self._explained(),
            self._client.stream("POST", "/v1/chat/completions", json=body) as reply,
        ):
            for event in httpx2.EventSource(_checked(reply)):
                if event.data == "[DONE]":
                    return
                chunk = msgspec.json.decode(event.data or "{}", type=_Chunk)
                if chunk.error is not None:
                    raise EbbtideError(chunk.error.message)
                for choice in chunk.choices:
                    part = choice.delta
                    yield Delta(part.content or "", part.reasoning or "", choice.finish_reason)
        raise EbbtideError("the server closed the connection before the reply had ended.")

    def _first_model(self) -> str:
        with self._explained():
            reply = _checked(self._client.get("/v1/models"))
            cards = msgspec.json.decode(reply.content, type=_Cards).data
        able = [card for card in cards if "generate" in card.tasks]
        if not able:
            raise EbbtideError(f"the server at {self._client.base_url} has no model that chats.")
        return max(able, key=lambda card: card.loaded).id

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        url = self._client.base_url
        try:
            yield
        except httpx2.HTTPError as error:
            raise EbbtideError(f"no answer from {url}: {error}. Is the server running?") from None
        except msgspec.DecodeError as error:
            raise EbbtideError(f"{url} does not speak OpenAI's protocol: {error}") from None


def _checked(reply: httpx2.Response) -> httpx2.Response:
    if reply.is_success:
        return reply
    if reply.status_code == 401:
        raise EbbtideError("the server needs another API key. Give it with --api-key.")
    message = f"the server answered with status {reply.status_code}."
    with contextlib.suppress(msgspec.DecodeError):  # a proxy's own errors are not JSON
        if error := msgspec.json.decode(reply.read(), type=_Chunk).error:
            message = error.message
    raise (InvalidRequestError if reply.status_code in (400, 413) else EbbtideError)(message)
