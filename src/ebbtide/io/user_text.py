"""Reads text as people save it: with a byte-order mark, as UTF-16, or with any line ends."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import webencodings

from ebbtide.types.errors import SettingsError


def read_user_text(path: str | os.PathLike[str], max_bytes: int, what: str) -> str:
    """`what` names the kind of file in errors, such as "config file"."""
    try:
        with open(path, "rb") as file:
            return read_user_stream(file, max_bytes, os.fspath(path))
    except OSError as error:
        raise SettingsError(f"cannot read the {what} {path}: {error.strerror}") from None


def read_user_stream(stream: BinaryIO, max_bytes: int, name: str) -> str:
    return _decode(stream.read(max_bytes + 1), max_bytes, name)


def _decode(data: bytes, max_bytes: int, name: str, first_line: int = 1) -> str:
    if len(data) > max_bytes:
        raise SettingsError(f"{name} is larger than the limit of {max_bytes / 2**20:g} MiB")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + first_line
        raise SettingsError(f"{name}, line {line}: this is not UTF-8; save it as UTF-8") from None
    if "\0" in text:
        raise SettingsError(f"{name} is not UTF-8 text: it holds NUL bytes. Save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def encoding_of(start: bytes) -> str:
    """The codec for a text that starts with these bytes. It keeps the byte-order mark."""
    return str(webencodings.decode(start, "utf-8")[1].name)


def read_user_lines(stream: BinaryIO, max_bytes: int, name: str) -> Iterator[str]:
    """Reads no further than the line that it yields, unless the text is UTF-16."""
    for number, data in enumerate(iter(lambda: stream.readline(max_bytes + 1), b""), start=1):
        if number == 1 and encoding_of(data) != "utf-8":
            data += stream.read(max_bytes)  # there a byte 10 need not end a line
        text = _decode(data, max_bytes, name, first_line=number)
        yield from text.removesuffix("\n").split("\n")
