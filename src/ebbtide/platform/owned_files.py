"""Sockets' files and scratch folders, which must go even if the process ends without unwinding."""

import contextlib
import os
import shutil
from collections.abc import Iterator

_owned: set[str] = set()


@contextlib.contextmanager
def owning(path: str) -> Iterator[None]:
    """Removes the file or the folder after the block, or sooner if `remove_all` is called."""
    _owned.add(path)
    try:
        yield
    finally:
        _remove(path)


def remove_all() -> None:
    """Safe on any thread."""
    for path in list(_owned):
        _remove(path)


def _remove(path: str) -> None:
    if path in _owned:  # once it is gone, the name may be another server's
        with contextlib.suppress(OSError):
            if os.path.isdir(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)
        _owned.discard(path)
