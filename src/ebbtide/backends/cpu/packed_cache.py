"""Keeps weights that were slow to quantise in a file, so that the next load only reads them.

The file is a magic string, its version, a key, a CRC-32 for each chunk, and then the packed bytes.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ebbtide.config.model import ModelSettings
from ebbtide.types.arrays import ByteArray

logger = logging.getLogger(__name__)

# Raise it when the same weights would be packed into other bytes.
FORMAT_VERSION = 1
_MAGIC = b"ebbtide packed weights\n"
_CHUNK_BYTES = 16 << 20
_SPARE_DISK_BYTES = 1 << 30


@dataclass(frozen=True)
class Origin:
    """The files that a model's weights are read from, and where their packed form may be kept."""

    model: str
    files: Sequence[Path]
    cache_dir: Path
    part: str = ""  # which rank's, of a model that is split


def origin_of(settings: ModelSettings, files: Sequence[Path], part: str = "") -> Origin | None:
    """None if nothing is to be kept."""
    folder = settings.quantization_cache_dir
    if not files or str(folder).lower() in ("off", "false"):  # YAML reads off as false
        return None
    if not folder:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ebbtide")
    model = os.path.abspath(settings.model) if os.path.exists(settings.model) else settings.model
    return Origin(model, files, Path(os.path.expanduser(folder)), part)


class PackedCache:
    """A model has one file for each `layout`, which a newer revision of its weights replaces."""

    def __init__(self, origin: Origin, layout: str, memory: ByteArray) -> None:
        layout += origin.part
        self._origin = origin
        self._memory = memory
        self._chunks = [
            memory[at : at + _CHUNK_BYTES] for at in range(0, len(memory), _CHUNK_BYTES)
        ]
        identity = hashlib.sha256(os.fsencode(f"{origin.model}\n{layout}")).hexdigest()[:16]
        label = re.sub(r"[^\w.-]", "_", Path(origin.model).name, flags=re.ASCII)[:64]
        self._path = origin.cache_dir / f"{label}-{identity}.packed"
        key = hashlib.sha256(repr((layout, list(map(_stamp, origin.files)))).encode()).digest()
        self._header = _MAGIC + struct.pack("<I", FORMAT_VERSION) + key
        self._checksums = struct.Struct(f"<{len(self._chunks)}I")

    def load(self, threads: Executor) -> bool:
        """If this returns false, the memory may hold anything."""
        try:
            with open(self._path, "rb", buffering=0) as file:
                problem = self._read(file.fileno(), threads)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError as error:
            problem = f"unreadable ({error.strerror})"
        if problem:
            logger.warning("%s is %s, so the weights are quantized again.", self._path, problem)
            with contextlib.suppress(OSError):
                self._path.unlink()
        return not problem

    def save(self, threads: Executor) -> None:
        """A failure costs only the time of the next load, so it is a warning."""
        try:
            self._origin.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            if (
                shutil.disk_usage(self._origin.cache_dir).free
                < len(self._memory) + _SPARE_DISK_BYTES
            ):
                raise OSError(0, "its disk is nearly full")
            self._write(threads)
        except BlockingIOError:
            return  # another process is writing the same bytes
        except OSError as error:
            logger.warning(
                "The quantized weights are not kept in %s: %s. --quantization-cache-dir names "
                "another folder.",
                self._origin.cache_dir,
                error.strerror,
            )

    def _read(self, file: int, threads: Executor) -> str | None:
        data_start = len(self._header) + self._checksums.size
        start = os.pread(file, data_start, 0)
        if start.startswith(_MAGIC) and not start.startswith(self._header):
            return "stale"
        if not start.startswith(_MAGIC) or os.fstat(file).st_size != data_start + len(self._memory):
            return "damaged"

        def read_chunk(index: int) -> int:
            os.preadv(file, [self._chunks[index].data], data_start + index * _CHUNK_BYTES)
            return zlib.crc32(self._chunks[index].data)

        found = tuple(threads.map(read_chunk, range(len(self._chunks))))
        return None if found == self._checksums.unpack_from(start, len(self._header)) else "damaged"

    def _write(self, threads: Executor) -> None:
        # One name for all writers, so that what a killed one left is used again and not piled up.
        partial = self._path.with_suffix(".partial")
        with open(partial, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._path.exists():  # by the writer that held the lock, perhaps from this very file
                partial.unlink(missing_ok=True)
                return
            try:
                file.truncate(0)
                checksums = threads.map(zlib.crc32, [chunk.data for chunk in self._chunks])
                file.write(self._header + self._checksums.pack(*checksums))
                for chunk in self._chunks:
                    file.write(chunk.data)
                file.flush()
                partial.replace(self._path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
        logger.info("Kept the quantized weights in %s", self._path)


def _stamp(path: Path) -> tuple[str, int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None  # reading the weights will say so
    return str(path.resolve()), status.st_size, status.st_mtime_ns
