"""A job's output. Lines are appended in the input's order, so the file itself says what is done."""

import fcntl
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ebbtide.batch.record import START_AGAIN, Record, load_record, record_path_of
from ebbtide.io.output_files import Sources, is_stream, open_private, restrict
from ebbtide.types.errors import EbbtideError, SettingsError

STANDARD_STREAM = "-"

logger = logging.getLogger(__name__)


class Written(msgspec.Struct):
    """What a resume reads of a line."""

    id: str
    error: Any


class Kept(NamedTuple):
    num_lines: int = 0
    num_failed: int = 0
    num_bytes: int = 0


class Output:
    """Opening it changes nothing that it holds."""

    def __init__(self, name: str, sources: Sources) -> None:
        self._sources = sources
        self.name = "standard output" if name == STANDARD_STREAM else name
        self.record_path: Path | None = None  # a stream has none, and cannot be resumed
        try:
            if name == STANDARD_STREAM:
                self._descriptor = os.dup(1)
            elif is_stream(name):
                self._descriptor = os.open(name, os.O_APPEND | os.O_WRONLY)
            else:
                self._descriptor = open_private(name, os.O_APPEND | os.O_RDWR | os.O_CREAT, sources)
                self.record_path = record_path_of(name)
        except OSError as error:
            raise SettingsError(f"cannot write to {self.name}: {error.strerror}.") from None

    def close(self) -> None:
        os.close(self._descriptor)

    def earlier_record(self) -> Record | None:
        """None if there is nothing to resume."""
        if self.record_path is None or os.fstat(self._descriptor).st_size == 0:
            return None
        if not self.record_path.exists():
            raise SettingsError(
                f"{self.name} is not empty, and {self.record_path.name} is not beside it, so it "
                "cannot be resumed. Name another output, or give --overwrite to replace it."
            )
        return load_record(self.record_path)

    def check_lines(self, expected_ids: Iterator[str]) -> Kept:
        """Takes an id for each whole line. What a crash left unfinished is not counted."""
        num_lines = num_failed = num_bytes = 0
        with open(self._descriptor, "rb", closefd=False) as file:
            for line in file:
                written = _decoded(line)
                # After a loss of power, blocks that never reached the disk read as zeros.
                if written is None and (b"\0" in line or not file.peek(1)):
                    break
                if written is None or written.id != next(expected_ids, None):
                    raise SettingsError(
                        f"cannot resume {self.name}: its line {num_lines + 1:,} is not the one "
                        f"that the job wrote. Remove that line and all after it. {START_AGAIN}"
                    )
                num_lines += 1
                num_failed += written.error is not None
                num_bytes += len(line)
        return Kept(num_lines, num_failed, num_bytes)

    def begin_at(self, num_bytes: int, record: Record) -> None:
        """Drops what follows. This is the first change to a file that was there."""
        if self.record_path is None:
            return
        restrict(self._descriptor, self._sources, self.name)
        if os.fstat(self._descriptor).st_size > num_bytes:
            os.ftruncate(self._descriptor, num_bytes)
            os.fsync(self._descriptor)  # or old lines could come back under a new record
        record.save(self.record_path, self._sources)

    def append(self, data: bytes) -> None:
        unwritten = memoryview(data)
        try:
            while unwritten:
                unwritten = unwritten[os.write(self._descriptor, unwritten) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise self._cannot_write(error) from None

    def finish(self) -> None:
        if self.record_path is None:
            return
        try:
            os.fsync(self._descriptor)  # a network file system may report a full disk only now
        except OSError as error:
            raise self._cannot_write(error) from None
        if not (os.path.exists(self.name) and os.path.samefile(self._descriptor, self.name)):
            raise EbbtideError(f"{self.name} was moved, removed or replaced while the job ran.")

    def _cannot_write(self, error: OSError) -> EbbtideError:
        advice = "" if self.record_path is None else " Fix that, and run again to resume."
        return EbbtideError(f"cannot write to {self.name}: {error.strerror}.{advice}")

    def lock(self) -> None:
        """Against other jobs, until it is closed."""
        if self.record_path is None:
            return
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SettingsError(
                f"another job is writing to {self.name}. Wait for it, or name another output."
            ) from None
        except OSError as error:
            logger.warning(
                "%s cannot be locked (%s). Start no second job on it.", self.name, error.strerror
            )


def _decoded(line: bytes) -> Written | None:
    if not line.endswith(b"\n"):
        return None
    try:
        return msgspec.json.decode(line, type=Written)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
