"""OpenAI's batch format: the request that a line holds, and the line that answers it.

An answer follows from its request and the seed alone. It holds no clock time and no random id.
"""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from ebbtide.server.decoding import decode_object
from ebbtide.server.errors import HttpError
from ebbtide.server.json_pieces import json_parts
from ebbtide.server.openai.requests import ChatRequest, CompletionRequest
from ebbtide.server.routes import POOLING
from ebbtide.types.checks import shown
from ebbtide.types.errors import InvalidRequestError

MAX_CUSTOM_ID_CHARACTERS = 4096
HEAD_BYTES = 16 * 1024  # of a line that cannot be parsed, in which its custom_id is looked for
SHAPES: Mapping[str, type[ChatRequest] | type[CompletionRequest]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": CompletionRequest,
}
RESPONSES_URL = "/v1/responses"
POOLING_SHAPES: Mapping[str, Any] = {operation.path: operation.body for operation in POOLING}
_URLS = (*SHAPES, RESPONSES_URL, *POOLING_SHAPES)

_CUSTOM_ID = re.compile(rb'"custom_id"\s*:\s*("(?:[^"\\]|\\.)*")')


@dataclass(slots=True)
class BatchRequest:
    """With a `fault` it gets an error line, and never reaches the model."""

    custom_id: str | None
    url: str = ""
    body: bytes = b""
    fault: HttpError | None = None
    number: int = 0  # among the lines that are not blank, from 0
    line_number: int = 0  # as an editor counts

    def hashed(self, seed: int, purpose: str) -> bytes:
        """32 bytes that stand in for random ones. A faulty line may share its custom_id."""
        name = self.custom_id if self.fault is None else self.number
        return hashlib.sha256(msgspec.json.encode([purpose, str(seed), name])).digest()

    def own_id(self, seed: int) -> str:
        return self.hashed(seed, "id")[:16].hex()

    def line_id(self, seed: int) -> str:
        return f"batch_req_{self.own_id(seed)}"

    def own_seed(self, seed: int) -> int:
        return int.from_bytes(self.hashed(seed, "seed")[:8], "big") >> 1


class Answer(NamedTuple):
    line: bytes  # without its line break
    failure: str | None  # the message of an error line
    line_number: int  # of the request


class _Envelope(msgspec.Struct):
    custom_id: Any = None
    method: Any = None
    url: Any = None
    body: msgspec.Raw = msgspec.Raw()  # left to the server's own checks


def parse_line(data: bytes) -> BatchRequest:
    try:
        fields = msgspec.json.decode(data, type=_Envelope)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return faulty(_custom_id_in(data), "invalid_json_line", _why_unreadable(data, error))
    return checked_request(fields.custom_id, fields.method, fields.url, bytes(fields.body))


def checked_request(custom_id: Any, method: Any, url: Any, body: bytes) -> BatchRequest:
    """None stands for a field that is missing, and `body` is JSON."""
    if custom_id is None:
        message = "custom_id is missing. Give each request a string of its own."
        return faulty(None, "missing_required_parameter", message, "custom_id")
    if not _is_custom_id(custom_id):
        wanted = f"a string of 1 to {MAX_CUSTOM_ID_CHARACTERS:,} characters"
        message = f"custom_id must be {wanted}, not {shown(custom_id)}."
        return faulty(None, "invalid_custom_id", message, "custom_id")
    if method is not None and str(method).upper() != "POST":
        message = f"method must be POST, not {shown(method)}."
        return faulty(custom_id, "invalid_method", message, "method")
    path = url.removesuffix("/") if isinstance(url, str) else ""
    if path not in _URLS:
        given = "missing" if url is None else repr(url[:200]) if path else shown(url)
        message = f"url is {given}; it must be one of {', '.join(_URLS)}."
        return faulty(custom_id, "invalid_url", message, "url")
    if body in (b"", b"null"):
        message = f"body is missing. It is the object that would be posted to {path}."
        return faulty(custom_id, "missing_required_parameter", message, "body")
    return BatchRequest(custom_id, path, body)


def too_long(head: bytes, limit: int) -> BatchRequest:
    """`head` is the start of the line."""
    return BatchRequest(_custom_id_in(head), fault=too_long_error(limit))


def too_long_error(limit: int) -> HttpError:
    message = f"the request has over {limit:,} bytes. Shorten it, or raise --max-body-bytes."
    return HttpError(413, message, code="request_too_large")


def faulty(
    custom_id: str | None, code: str, message: str, param: str | None = None
) -> BatchRequest:
    return BatchRequest(custom_id, fault=HttpError(400, message, param=param, code=code))


def reply_line(request: BatchRequest, seed: int, reply: msgspec.Struct) -> Iterable[bytes]:
    return _line(request, seed, 200, reply, None)


def error_answer(request: BatchRequest, seed: int, error: HttpError) -> Answer:
    """OpenAI's readers look for the status and its body, and vLLM's for `error`. It has both."""
    reply = error.to_reply()
    detail = reply.error
    summary = {"code": detail.code or detail.type, "message": detail.message}
    line = b"".join(_line(request, seed, error.status, reply, summary))
    return Answer(line, detail.message, request.line_number)


def kind_of_failure(answer: Answer) -> str:
    """For an error line. It holds none of the request's text."""
    line = msgspec.json.decode(answer.line)
    param = line["response"]["body"]["error"].get("param")
    field = " in " + re.split(r"\W", param)[0] if param else ""  # deeper names are the user's
    return f"{line['error']['code']}{field}. The output says more."


def _line(
    request: BatchRequest,
    seed: int,
    status: int,
    body: msgspec.Struct,
    error: dict[str, str] | None,
) -> Iterable[bytes]:
    response = {"status_code": status, "request_id": request.own_id(seed), "body": body}
    return json_parts(
        {
            "id": request.line_id(seed),
            "custom_id": request.custom_id,
            "response": response,
            "error": error,
        }
    )


def _is_custom_id(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_CUSTOM_ID_CHARACTERS


def _custom_id_in(data: bytes) -> str | None:
    if found := _CUSTOM_ID.search(data, 0, HEAD_BYTES):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
            custom_id = msgspec.json.decode(found[1], type=str)
            return custom_id if _is_custom_id(custom_id) else None
    return None


def _why_unreadable(data: bytes, error: Exception) -> str:
    if not data.startswith(b"{"):
        start = data[:40].decode(errors="replace")
        return f"the line is not a JSON object: it starts with {start!r}."
    try:
        decode_object(data)
    except InvalidRequestError as refusal:
        return str(refusal).replace("the body", "the line", 1)
    return f"the line is not valid JSON: {error}."
