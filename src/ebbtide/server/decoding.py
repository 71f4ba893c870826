"""Reads a request's body as JSON, and says what is wrong with one that is not."""

import codecs
import contextlib
import functools
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from ebbtide.config.server import ServerSettings
from ebbtide.server.errors import HttpError
from ebbtide.types import allowance
from ebbtide.types.checks import is_nested_deeper, shown
from ebbtide.types.coercion import coerced
from ebbtide.types.errors import InvalidRequestError

MAX_NESTING = 64
_CONTAINER_BYTES = 192  # or a key's place in one
_VALUE_BYTES = 80
_PIECE_BYTES = 1 << 16

Bytes = bytes | bytearray
Body = TypeVar("Body", bound=msgspec.Struct)

# A data URL, or the value of Anthropic's key. Some encoders escape a slash or a plus sign.
_BASE64_START = re.compile(rb'"data(?::[^",]{0,80},|" ?: ?")(?=[\w+/\\]{256})')
_FAULT_OFFSET = re.compile(r"\(byte (\d+)\)")
_FAULT_PATH = re.compile(r" - at `(?:key` in `)?\$\.((\w+).*)`$")
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`$")
_NOT_A_NUMBER = re.compile(rb"-?(NaN|Infinity)")
# Escaped backslashes and whole pairs are matched too, so that the scan steps over them.
_ESCAPE = re.compile(
    rb"\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<lone>ud[89a-f][0-9a-f]{2}))",
    re.IGNORECASE,
)
_type_info = functools.cache(msgspec.inspect.type_info)


def check_body_size(body: Bytes, settings: ServerSettings, takes_images: bool) -> None:
    """Parsing holds up every stream, so only images may bring a body past `max_body_bytes`."""
    if len(body) > settings.max_body_bytes:
        check_size(len(body), settings.most_body_bytes(takes_images))
        of_images = sum(end - start for start, end in _base64_spans(body))
        check_size(len(body) - of_images, settings.max_body_bytes)


def check_size(size: int, limit: int) -> None:
    if size > limit:
        raise HttpError(
            413,
            f"the body is too large: {size:,} bytes, and the limit is {limit:,}. Send less, or "
            "raise --max-body-bytes.",
        )


def decode_fields(body: Bytes) -> dict[str, Any]:
    """Null is "not given"."""
    return {name: value for name, value in decode_object(body).items() if value is not None}


def convert_fields(fields: dict[str, Any], shape: type[Body]) -> Body:
    """Values are coerced as vLLM coerces them, unless the shape is strict about its fields."""
    is_ours = shape.__struct_config__.forbid_unknown_fields  # a body that vLLM does not have
    if not is_ours:
        # Most bodies have the right types, and this spares them a walk in Python.
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(fields, shape)
    try:
        return msgspec.convert(fields if is_ours else coerced(fields, _type_info(shape)), shape)
    except msgspec.ValidationError as error:
        raise _wrong_field(str(error), fields) from None


def decode_object(body: Bytes) -> dict[str, Any]:
    if body.startswith(codecs.BOM_UTF8):  # `removeprefix` would copy any bytearray
        body = body[len(codecs.BOM_UTF8) :]
    if not body or body.isspace():
        raise InvalidRequestError("the body is empty. Send a JSON object.")
    num_containers, parsed_bytes = _measure(body)
    allowance.keep(parsed_bytes)
    try:
        value = msgspec.json.decode(body)
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidRequestError(_why_not_json(body, str(error))) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"the body must be a JSON object, not {shown(value)}.")
    if num_containers > MAX_NESTING and is_nested_deeper(value, MAX_NESTING):
        raise _too_deep()
    return value


def _measure(body: Bytes) -> tuple[int, int]:
    """The most containers in it, and the most that its values take, with their checks' copies.

    Signs within strings count too, even as escapes: a call's arguments and a schema are JSON text.
    """
    num_escapes = body.count(b"\\u") - body.count(b"\\\\u")
    has_escaped_signs = num_escapes > 0 and b"\\u00" in body

    def count(sign: bytes) -> int:
        escapes = {b"\\u%04x" % ord(sign), b"\\u%04X" % ord(sign)} if has_escaped_signs else ()
        return body.count(sign) + sum(map(body.count, escapes))

    # One character outside Latin-1 widens all of its string, and an escape may be such a one.
    text = 2 * len(body)
    if num_escapes or not body.isascii():
        narrow = sum(end - at for at, end in _base64_spans(body) if _is_narrow(body, at, end))
        text = len(body) + narrow + (len(body) - narrow - 5 * num_escapes) * 6
    num_containers = count(b"[") + count(b"{")
    num_keys = min(count(b":"), count(b'"') // 2)
    num_values = count(b",") + num_keys
    objects = _CONTAINER_BYTES * (num_containers + num_keys) + _VALUE_BYTES * num_values
    return num_containers, text + objects


def _base64_spans(body: Bytes) -> Iterator[tuple[int, int]]:
    """The strings that begin as an image's do, each up to its closing quote."""
    end = 0
    while found := _BASE64_START.search(body, end):
        if (end := body.find(b'"', found.end())) < 0:
            return
        if b"\\"[0] not in (body[found.start() - 1], body[end - 1]):  # the quotes are real
            yield found.end(), end


def _is_narrow(body: Bytes, start: int, end: int) -> bool:
    pieces = (body[at : min(at + _PIECE_BYTES, end)] for at in range(start, end, _PIECE_BYTES))
    return body.find(b"\\u", start, end) < 0 and all(piece.isascii() for piece in pieces)


def _too_deep() -> InvalidRequestError:
    return InvalidRequestError(f"the body's JSON is nested too deeply: over {MAX_NESTING} levels.")


def _why_not_json(body: Bytes, complaint: str) -> str:
    try:
        body.decode()
    except UnicodeDecodeError as error:
        return f"the body is not valid UTF-8: byte {error.start:,} is {body[error.start]:#04x}."
    if offset := _FAULT_OFFSET.search(complaint):
        at = int(offset[1])
        if number := _NOT_A_NUMBER.search(body, max(0, at - 2), at + 10):
            return f"the body is not valid JSON: {number[0].decode()} is not a JSON number."
    for escape in _ESCAPE.finditer(body):
        if escape["lone"]:
            return (
                f"the body has a lone surrogate, \\{escape['lone'].decode()}, at byte "
                f"{escape.start():,}. Send valid Unicode."
            )
    return f"the body is not valid JSON: {complaint.removeprefix('JSON is malformed: ')}."


def _wrong_field(complaint: str, fields: dict[str, Any]) -> InvalidRequestError:
    if missing := _MISSING_FIELD.match(complaint):
        return InvalidRequestError(f"{missing[1]} is required.", missing[1])
    if path := _FAULT_PATH.search(complaint):
        name = path[2]
        problem = complaint[: path.start()].replace(" | null", "").replace("`", "")
        message = f"{path[1]} is wrong. {problem}; {name} is {shown(fields[name])}."
        return InvalidRequestError(message, name)
    return InvalidRequestError(f"{complaint[:200]}.")
