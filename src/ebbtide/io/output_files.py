"""How commands write files: never over one that they read, whole, and as private as the sources."""

import contextlib
import errno
import logging
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ebbtide.types.errors import SettingsError

Sources: TypeAlias = Sequence[os.stat_result]  # of the files that an output is made from

# Whatever these lead to belongs to the shell, even if it is a file.
_INHERITED = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")

logger = logging.getLogger(__name__)


def sources_of(paths: Iterable[Path]) -> list[os.stat_result]:
    """Passes over a file that is missing, which its reader will report."""
    return [os.stat(path) for path in paths if os.path.exists(path)]


def is_stream(path: str | Path) -> bool:
    if os.path.abspath(path).startswith(_INHERITED):
        return True
    return os.path.exists(path) and not os.path.isfile(path)


def refuse_to_overwrite(output: str | Path, read: Iterable[Path]) -> None:
    """Sees through symbolic and hard links. `read` is only gone through if the output exists."""
    if not os.path.isfile(output):
        return
    for path in read:
        if os.path.exists(path) and os.path.samefile(output, path):
            other_name = "" if Path(output) == path else f" as {path}"
            raise SettingsError(
                f"{output} is read{other_name}, and would be overwritten. Name another output."
            )


def open_private(path: str | Path, flags: int, sources: Sources) -> int:
    """`os.open`. A file that it creates gives no one access who may not read all the sources."""
    folder = os.stat(os.path.dirname(os.path.realpath(path)))
    group = folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()
    return os.open(path, flags, 0o666 & _widest_mode(sources, group))


def restrict(descriptor: int, sources: Sources, name: str | Path) -> None:
    """Does for a file that exists what `open_private` does for a new one."""
    status = os.fstat(descriptor)
    mode = stat.S_IMODE(status.st_mode)
    narrowed = mode & _widest_mode(sources, status.st_gid)
    if narrowed != mode:
        try:
            os.fchmod(descriptor, narrowed)
        except OSError as error:  # another user's file, or a file system without modes
            logger.warning("%s cannot be made as private as its source: %s.", name, error.strerror)


@contextlib.contextmanager
def replacing(path: Path, sources: Sources = ()) -> Iterator[BinaryIO]:
    """Yields a draft, which takes the path's place if the block ends well, and is never wider."""
    draft = path.with_name(f".ebbtide-{os.urandom(6).hex()}.tmp")
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        with open(open_private(draft, flags, [*sources, *sources_of([path])]), "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _move(draft, path, sources)
    except OSError as error:
        if error.filename is not None and Path(error.filename) != draft:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def writing(path: Path, sources: Sources, append: bool = False) -> Iterator[BinaryIO]:
    """For a path that the user has named, which may be a link, a pipe or a device."""
    if is_stream(path):
        with path.open("ab") as file:
            yield file
    elif append:
        with open(
            open_private(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, sources), "ab"
        ) as file:
            restrict(file.fileno(), sources, path)
            yield file
    else:
        with replacing(path.resolve(), sources) as file:
            yield file


def _move(draft: Path, path: Path, sources: Sources) -> None:
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        # A file that is mounted into a container can be written, but not replaced.
        with draft.open("rb") as finished, path.open("wb") as file:
            restrict(file.fileno(), sources, path)
            shutil.copyfileobj(finished, file)


def _widest_mode(sources: Sources, group: int) -> int:
    """For a file that belongs to `group`."""
    mode = 0o7777
    for source in sources:
        if not source.st_mode & stat.S_IROTH:
            mode &= ~stat.S_IRWXO
        if not source.st_mode & (stat.S_IRGRP if source.st_gid == group else stat.S_IROTH):
            mode &= ~stat.S_IRWXG
    return mode
