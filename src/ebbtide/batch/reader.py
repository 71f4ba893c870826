"""Reads a job's input a line at a time, however it was saved, in memory that does not grow.

The file is read twice: once to count it and take its digest, and once for its requests.
"""

import contextlib
import functools
import hashlib
import io
import itertools
import os
import sqlite3
from collections.abc import Generator, Iterator
from typing import IO, NamedTuple

from ebbtide.batch.lines import HEAD_BYTES, BatchRequest, faulty, parse_line, too_long
from ebbtide.io.user_text import encoding_of
from ebbtide.types.errors import EbbtideError, SettingsError

_INVISIBLE = "\ufeff\x1a"  # byte-order and end-of-file marks, on any line if files were joined
_PIECE_CHARACTERS = 1 << 15
_SAMPLED_LINES = 64
_PACKED = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\xfd7zXZ": "xz",
    b"PK\x03\x04": "zip",
}
_PARQUET = b"PAR1"


class _Line(NamedTuple):
    line_number: int
    data: bytes  # only the start of a line that is too long
    is_too_long: bool
    limit: int


class Input:
    """`file` is seekable, and `name` is what messages call it. Construction reads it through."""

    def __init__(
        self, file: IO[bytes], name: str, max_line_bytes: int, with_images: int = 0
    ) -> None:
        """`with_images` is the limit of a line that has an image, where that is higher."""
        self.name = name
        self.status = os.fstat(file.fileno())
        self._file = file
        self._max_line_bytes = max_line_bytes
        self._with_images = max(with_images, max_line_bytes)
        start = os.pread(file.fileno(), 8, 0)
        self._encoding = encoding_of(start)
        self._refuse_other_formats(start)

        self.num_requests = 0
        digest = hashlib.sha256()
        for line in self._lines():
            self.num_requests += 1
            digest.update(b"%d %b\n" % (line.is_too_long, line.data))
        # The same whatever the encoding, the line breaks and the blank lines.
        self.digest = digest.hexdigest()

    def requests(self) -> Generator[BatchRequest, None, None]:
        """One for each line that is not blank."""
        with contextlib.closing(_SeenIds()) as seen:
            # `map` lets go of a line, of which its request has a copy.
            for number, (line_number, request) in enumerate(map(_parsed, self._lines())):
                self._check_unchanged()
                if request.fault is None and not seen.add(request):
                    message = "an earlier request has this custom_id. Each must have its own."
                    request = faulty(request.custom_id, "duplicate_custom_id", message, "custom_id")
                request.number, request.line_number = number, line_number
                yield request
        self._check_unchanged()

    def _lines(self) -> Iterator[_Line]:
        # Either way what is not Unicode comes through, and spoils only its own line.
        errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        with open(
            self._file.fileno(), encoding=self._encoding, errors=errors, closefd=False
        ) as text:
            text.seek(0)
            starts = iter(functools.partial(text.readline, _PIECE_CHARACTERS), "")
            lines = map(
                functools.partial(self._read_line, text, errors), itertools.count(1), starts
            )
            try:
                yield from filter(lambda line: line.data, lines)
            except UnicodeDecodeError as error:
                raise SettingsError(
                    f"{self.name} starts as {self._encoding.upper()} but is not valid in it "
                    f"({error.reason}). Save it as UTF-8."
                ) from None

    def _read_line(self, text: IO[str], errors: str, line_number: int, piece: str) -> _Line:
        """Goes on from its first piece. As one text, an emoji would quadruple its size."""
        limit, start = self._max_line_bytes, io.BytesIO()
        end = piece.lstrip().lstrip(_INVISIBLE).lstrip()
        while True:
            if ";base64," in end:
                limit = self._with_images
            start.write(end[:-_PIECE_CHARACTERS].encode(errors=errors))
            end = end[-_PIECE_CHARACTERS:]
            if piece.endswith("\n") or not piece:
                break
            if start.tell() > limit:
                _skip_line(text)
                break
            piece = text.readline(_PIECE_CHARACTERS)
            end += piece
        start.write(end.rstrip().rstrip(_INVISIBLE).rstrip().encode(errors=errors))
        data = start.getvalue()
        if len(data) > limit:
            return _Line(line_number, data[: min(HEAD_BYTES, limit)], True, limit)
        return _Line(line_number, data.strip(), False, limit)

    def _check_unchanged(self) -> None:
        now, before = os.fstat(self._file.fileno()), self.status
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise EbbtideError(
                f"{self.name} was changed while the job ran. Put it back as it was, and run the "
                "command again to resume."
            )

    def _refuse_other_formats(self, start: bytes) -> None:
        """A file that is not JSON Lines at all gets one message, not an error for each line."""
        wanted = "A batch has one JSON object on each line"
        for mark, packer in _PACKED.items():
            if start.startswith(mark):
                raise SettingsError(f"{self.name} is compressed with {packer}. Unpack it first.")
        if start.startswith(_PARQUET):
            raise SettingsError(f"{self.name} is a Parquet file. {wanted}.")
        outlines = [_outline(line) for line in itertools.islice(self._lines(), _SAMPLED_LINES)]
        num_objects = sum(line.startswith(b"{") and line.endswith(b"}") for line in outlines)
        if not outlines or 2 * num_objects > len(outlines):
            return
        first = outlines[0]
        if b"\0" in first:
            raise SettingsError(
                f"{self.name} holds NUL bytes, so it is not UTF-8. Save it as UTF-8."
            )
        if first == b"[" or first.startswith(b"[{"):
            raise SettingsError(f"{self.name} is a JSON array. {wanted}: see `jq -c '.[]'`.")
        if first == b"{" and len(outlines) > 1:
            raise SettingsError(f"{self.name} is indented JSON. {wanted}: see `jq -c .`.")


def _parsed(line: _Line) -> tuple[int, BatchRequest]:
    request = too_long(line.data, line.limit) if line.is_too_long else parse_line(line.data)
    return line.line_number, request


def _outline(line: _Line) -> bytes:
    """The two ends of a line, without spaces."""
    return (line.data[:16] + line.data[max(16, len(line.data) - 1) :]).replace(b" ", b"")


def _skip_line(text: IO[str]) -> None:
    while (rest := text.readline(_PIECE_CHARACTERS)) and not rest.endswith("\n"):
        pass


class _SeenIds:
    """A set in a nameless temporary file, of which SQLite keeps 2 MB in memory."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.executescript(
            "PRAGMA journal_mode = OFF; CREATE TABLE seen (id BLOB PRIMARY KEY) WITHOUT ROWID"
        )

    def add(self, request: BatchRequest) -> bool:
        """Returns whether its custom_id is new."""
        key = request.hashed(0, "seen")[:16]
        try:
            added = self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (key,))
        except sqlite3.Error as error:
            raise EbbtideError(
                f"cannot keep the custom_ids in a temporary file: {error}. Make room, or set "
                "TMPDIR, and run the command again to resume."
            ) from None
        return added.rowcount == 1

    def close(self) -> None:
        self._database.close()
