"""Reads an OpenAI-style reply, streamed or whole, into timings and token counts."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from ebbtide.bench.serve.http_client import RequestFailedError, Response

_MAX_ERROR_CHARACTERS = 300
_CONTROL_CHARACTERS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_WHOLE_EVENT = re.compile(rb"data: (\{.*\})\n\n")  # what nearly every piece of a stream is

_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


@dataclass(slots=True)
class RequestResult:
    """What became of one request. Times are in seconds."""

    start: float  # when it was sent, from the start of the run
    prompt_tokens: int  # the server's count if it gave one, else the data set's
    queue_time: float = 0.0  # how long after its arrival it was sent
    error: str | None = None
    latency: float = 0.0
    ttft: float | None = None  # only a stream has these two
    itls: list[float] = field(default_factory=list)  # gaps between chunks
    output_tokens: int = 0
    cached_tokens: int | None = None
    has_usage: bool = False  # if not, `output_tokens` is the number of chunks
    text: str = ""

    @property
    def tpot(self) -> float | None:
        if self.ttft is None or self.output_tokens < 2:
            return None
        return (self.latency - self.ttft) / (self.output_tokens - 1)


class _Message(msgspec.Struct, gc=False):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Message | None = None
    message: _Message | None = None
    finish_reason: str | None = None

    @property
    def answer(self) -> str:
        message = self.delta or self.message
        return (message.content if message else self.text) or ""

    @property
    def is_empty(self) -> bool:
        delta = self.delta
        has_other = delta and (delta.reasoning or delta.reasoning_content or delta.tool_calls)
        return not (self.answer or has_other)


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: _TokenCount | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: _TokenCount | None = None
    completion_tokens: _TokenCount | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Reply(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None
    object: str | None = None


_decoder = msgspec.json.Decoder(_Reply)


def read_reply(response: Response, sent: float, streamed: bool, outcome: RequestResult) -> None:
    """Fills in `outcome`. `sent` is on the clock of the response's pieces."""
    outcome.latency = response.ended - sent
    try:
        if response.status != 200:
            raise RequestFailedError(describe_failure(response))
        if streamed:
            _read_stream(response, sent, outcome)
        else:
            _read_whole(response, outcome)
    except RequestFailedError as error:
        outcome.error = str(error)


def describe_failure(response: Response) -> str:
    return f"HTTP {response.status}: {_error_message(response.body)}"


def _printable(text: str) -> str:
    """Makes a server's text safe to print: short, with no line break or terminal control."""
    return _CONTROL_CHARACTERS.sub(" ", text[:_MAX_ERROR_CHARACTERS]).strip()


def _read_whole(response: Response, outcome: RequestResult) -> None:
    reply = _decode(response.body)
    if not reply.choices:
        raise RequestFailedError("the reply has no choices")
    _check_finish(reply.choices[0])
    outcome.text = reply.choices[0].answer
    _take_usage(reply.usage, outcome)


def _read_stream(response: Response, sent: float, outcome: RequestResult) -> None:
    chunks: list[tuple[float, _Choice]] = []
    complete = False
    for arrived, data in _events(response):
        if data == b"[DONE]":
            complete = True
            break
        reply = _decode(data)
        _take_usage(reply.usage, outcome)
        if reply.choices:
            chunks.append((arrived, reply.choices[0]))
            if reply.choices[0].finish_reason is not None:
                _check_finish(reply.choices[0])
                complete = True
    if not chunks:
        raise RequestFailedError("the reply is not a stream of tokens")
    if not complete:
        raise RequestFailedError("the stream ended with neither a finish reason nor [DONE]")
    times = _token_times(chunks, outcome.output_tokens)
    outcome.text = "".join(choice.answer for _, choice in chunks)
    outcome.ttft = times[0] - sent
    outcome.itls = [later - earlier for earlier, later in itertools.pairwise(times)]
    outcome.latency = chunks[-1][0] - sent
    if not outcome.has_usage:
        outcome.output_tokens = len(times)


def _check_finish(choice: _Choice) -> None:
    if choice.finish_reason in ("abort", "error"):
        raise RequestFailedError(f"the server cut the answer short: {choice.finish_reason}")


def _token_times(chunks: list[tuple[float, _Choice]], num_tokens: int) -> list[float]:
    """When tokens arrived, leaving out the chunks that only open or close the stream.

    A token can have no text (half a character, say), so an empty first chunk counts as a token
    unless it names the role or there are more chunks than tokens.
    """
    first, end = 0, len(chunks)
    if end > 1 and chunks[-1][1].is_empty and chunks[-1][1].finish_reason:
        end -= 1
    while end - first > 1 and (choice := chunks[first][1]).is_empty:
        if not (choice.delta and choice.delta.role) and end - first <= num_tokens:
            break
        first += 1
    return [arrived for arrived, _ in chunks[first:end]]


def _events(response: Response) -> Iterator[tuple[float, bytes]]:
    """Yields the data of each server-sent event, with the time at which its last line arrived."""
    unfinished: list[bytes] = []
    data: list[bytes] = []
    # The added piece ends an event that the server left open.
    for arrived, piece in [*response.pieces, (response.ended, b"\n\n")]:
        if not (data or unfinished) and (whole := _WHOLE_EVENT.fullmatch(piece)):
            yield arrived, whole[1]
            continue
        unfinished.append(piece)
        if b"\n" not in piece:
            continue
        *lines, rest = b"".join(unfinished).split(b"\n")
        unfinished = [rest] if rest else []
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:].strip())
            elif data and not line.strip():
                if event := b"\n".join(data).strip():
                    yield arrived, event
                data = []


def _decode(data: bytes) -> _Reply:
    try:
        reply = _decoder.decode(data)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError) as error:
        raise RequestFailedError(
            f"the reply is not OpenAI's JSON: {_printable(str(error))}"
        ) from None
    if reply.error or reply.object == "error":
        raise RequestFailedError(f"the server sent an error: {_error_message(data)}")
    return reply


def _take_usage(usage: _Usage | None, outcome: RequestResult) -> None:
    if usage is None or usage.completion_tokens is None:
        return
    outcome.has_usage = True
    outcome.output_tokens = usage.completion_tokens
    outcome.prompt_tokens = usage.prompt_tokens or outcome.prompt_tokens
    if usage.prompt_tokens_details:
        outcome.cached_tokens = usage.prompt_tokens_details.cached_tokens


def _error_message(body: bytes) -> str:
    try:
        found = msgspec.json.decode(body)
    except (msgspec.MsgspecError, UnicodeDecodeError, RecursionError):
        found = body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and key in found:
            found = found[key]
    return _printable(str(found)) or "no message"
