"""Keeps weights that were slow to quantise in a file, so that the next load only reads them.

The file is a magic string, its version, the stamp and the digest of each source file, a SHA-256 of
those and the layout, a CRC-32 for each chunk, and then the packed bytes. The digests decide whether
it is still good. The stamps only spare hashing the sources again.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import stat
import struct
import zlib
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

from ebbtide.config.model import ModelSettings
from ebbtide.types.arrays import ByteArray
from ebbtide.weights.content import Stamp, file_digest, known_digests, settled_stamp

logger = logging.getLogger(__name__)

# Raise it when the same weights would be packed into other bytes.
FORMAT_VERSION = 1
_MAGIC = b"ebbtide packed weights\n"
_PREFIX = _MAGIC + struct.pack("<I", FORMAT_VERSION)
_SOURCE = struct.Struct("<3Q2q32s")  # a `Stamp` and a digest
_KEY_BYTES = 32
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
        self._layout = layout
        self._stamps = [settled_stamp(path) for path in origin.files]  # before any is read
        self._header_bytes = len(_PREFIX) + len(origin.files) * _SOURCE.size + _KEY_BYTES
        self._checksums = struct.Struct(f"<{len(self._chunks)}I")

    @property
    def is_kept(self) -> bool:
        """Whether `load` has a file to try."""
        return os.path.exists(self._path)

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

    def _header(self, sources: list[tuple[Stamp, str]]) -> bytes:
        records = b"".join(_SOURCE.pack(*stamp, bytes.fromhex(digest)) for stamp, digest in sources)
        return _PREFIX + records + hashlib.sha256(self._layout.encode() + records).digest()

    def _sources_in(self, header: bytes) -> list[tuple[Stamp, str]]:
        records = _SOURCE.iter_unpack(header[len(_PREFIX) : -_KEY_BYTES])
        return [(Stamp(*stamp), digest.hex()) for *stamp, digest in records]

    def _present_sources(self, threads: Executor) -> list[tuple[Stamp, str]]:
        digests = threads.map(file_digest, self._origin.files, self._stamps)
        return list(zip(self._stamps, digests, strict=True))

    def _follows_sources(self, header: bytes, threads: Executor) -> bool:
        """Whether the source files hold what the copy was made from."""
        kept = self._sources_in(header)
        if header != self._header(kept):
            return False
        known_digests.update(kept)
        present = self._present_sources(threads)
        if [digest for _, digest in present] != [digest for _, digest in kept]:
            return False
        if present != kept:
            # So that the next start need not hash them. The folder may be read-only.
            with contextlib.suppress(OSError), open(self._path, "r+b", buffering=0) as file:
                if file.read(len(header)) == header:  # and not another process's newer copy
                    os.pwrite(file.fileno(), self._header(present), 0)
        return True

    def _mode(self) -> int:
        return 0o644 if all(map(_anyone_can_read, self._origin.files)) else 0o600

    def _restrict(self, file: int) -> None:
        mode = stat.S_IMODE(os.fstat(file).st_mode)
        if mode & ~self._mode() & 0o044:
            os.fchmod(file, mode & self._mode())

    def _read(self, file: int, threads: Executor) -> str | None:
        data_start = self._header_bytes + self._checksums.size
        start = os.pread(file, data_start, 0)
        if not start.startswith(_MAGIC) or len(start) < data_start:
            return "damaged"
        if not self._follows_sources(start[: self._header_bytes], threads):
            return "stale"
        if os.fstat(file).st_size != data_start + len(self._memory):
            return "damaged"
        with contextlib.suppress(OSError):  # it may be another user's
            self._restrict(file)  # the sources may have been made private since

        def read_chunk(index: int) -> int:
            os.preadv(file, [self._chunks[index].data], data_start + index * _CHUNK_BYTES)
            return zlib.crc32(self._chunks[index].data)

        found = tuple(threads.map(read_chunk, range(len(self._chunks))))
        return (
            None if found == self._checksums.unpack_from(start, self._header_bytes) else "damaged"
        )

    def _write(self, threads: Executor) -> None:
        # One name for all writers, so that what a killed one left is used again and not piled up.
        partial = self._path.with_suffix(".partial")
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT, self._mode()), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._path.exists():  # by the writer that held the lock, perhaps from this very file
                partial.unlink(missing_ok=True)
                return
            try:
                self._restrict(file.fileno())
                file.truncate(0)
                file.seek(0)
                header = self._header(self._present_sources(threads))
                checksums = threads.map(zlib.crc32, [chunk.data for chunk in self._chunks])
                file.write(header + self._checksums.pack(*checksums))
                for chunk in self._chunks:
                    file.write(chunk.data)
                file.flush()
                partial.replace(self._path)
            except BaseException:
                partial.unlink(missing_ok=True)
                raise
        logger.info("Kept the quantized weights in %s", self._path)


def _anyone_can_read(path: Path) -> bool:
    target = path.resolve()
    can_reach = all(folder.stat().st_mode & stat.S_IXOTH for folder in target.parents)
    return can_reach and target.stat().st_mode & 0o044 == 0o044
