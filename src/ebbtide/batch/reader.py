"""Reads a job's input a line at a time, however it was saved, in memory that does not grow.

The file is read twice: once to count it and take its digest, and once for its requests.
"""

import contextlib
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
_SLACK_CHARACTERS = 16  # for those and the line break, which do not count against the limit
_SKIPPED_CHARACTERS = 1 << 16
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
            for number, line in enumerate(self._lines()):
                self._check_unchanged()
                request = self._parse(line)
                if request.fault is None and not seen.add(request):
                    message = "an earlier request has this custom_id. Each must have its own."
                    request = faulty(request.custom_id, "duplicate_custom_id", message, "custom_id")
                request.number, request.line_number = number, line.line_number
                yield request
        self._check_unchanged()

    def _parse(self, line: _Line) -> BatchRequest:
        if line.is_too_long:
            return too_long(line.data, line.limit)
        return parse_line(line.data)

    def _lines(self) -> Iterator[_Line]:
        # Either way what is not Unicode comes through, and spoils only its own line.
        errors = "surrogateescape" if self._encoding == "utf-8" else "surrogatepass"
        with open(
            self._file.fileno(), encoding=self._encoding, errors=errors, closefd=False
        ) as text:
            text.seek(0)
            for line_number in itertools.count(1):
                try:
                    line, limit, is_cut = self._read_line(text)
                except UnicodeDecodeError as error:
                    raise SettingsError(
                        f"{self.name} starts as {self._encoding.upper()} but is not valid in it "
                        f"({error.reason}). Save it as UTF-8."
                    ) from None
                if not line:
                    return
                data = line.strip().strip(_INVISIBLE).strip().encode(errors=errors)
                if is_cut or len(data) > limit:
                    yield _Line(line_number, data[: min(HEAD_BYTES, limit)], True, limit)
                elif data:
                    yield _Line(line_number, data, False, limit)

    def _read_line(self, text: IO[str]) -> tuple[str, int, bool]:
        """Returns its text, its limit in bytes, and whether its end was skipped."""
        limit = self._max_line_bytes
        line = text.readline(limit + _SLACK_CHARACTERS)
        if ";base64," in line:
            limit = self._with_images
        most = limit + _SLACK_CHARACTERS
        if not line.endswith("\n"):
            line += text.readline(most - len(line))
        if is_cut := len(line) == most and not line.endswith("\n"):
            _skip_line(text)
        return line, limit, is_cut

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


def _outline(line: _Line) -> bytes:
    """The two ends of a line, without spaces."""
    return (line.data[:16] + line.data[16:][-1:]).replace(b" ", b"")


def _skip_line(text: io.TextIOBase) -> None:
    while (rest := text.readline(_SKIPPED_CHARACTERS)) and not rest.endswith("\n"):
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
