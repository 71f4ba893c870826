"""Finds out whether the files that a model was made from still hold the same bytes."""

import contextlib
import threading
from collections.abc import Collection
from pathlib import Path

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights.content import (
    Stamps,
    current_stamps,
    file_digest,
    known_digests,
    settled_stamps,
)

# Enough for a small model. A large one's hash goes on for as long as it takes.
_HASH_WAIT_SECONDS = 0.25


class FileWatch:
    """A load hashes nothing. Until `hash_ahead`, a file with a new stamp counts as another file."""

    def __init__(self, stamps: Stamps, weights: Collection[Path]) -> None:
        """`stamps` are from before the files were read. `weights` are the large ones among them."""
        self._stamps = stamps
        self._weights = weights
        self._hashing: threading.Thread | None = None

    def look(self) -> Stamps:
        return current_stamps(self._stamps)

    @property
    def is_untouched(self) -> bool:
        return self.look() == self._stamps

    def hash_ahead(self, with_weights: bool) -> None:
        """Learns what the files hold now, so that a later copy of the same bytes is recognised."""
        unknown = {
            path: stamp
            for path, stamp in sorted(self._stamps.items(), key=lambda it: it[0] in self._weights)
            if stamp and stamp not in known_digests and (with_weights or path not in self._weights)
        }
        if unknown and not (self._hashing and self._hashing.is_alive()):
            self._hashing = threading.Thread(
                target=_hash_all, args=(unknown,), name="ebbtide-hash", daemon=True
            )
            self._hashing.start()

    def wait_for_hash(self) -> None:
        """Briefly."""
        if self._hashing is not None:
            self._hashing.join(_HASH_WAIT_SECONDS)

    def has_same_content(self) -> bool:
        """Hashes the files that have new stamps, and takes those over if the bytes are the same."""
        now = settled_stamps(self._stamps)
        if not have_same_content(self._stamps, now):
            return False
        self._stamps = now
        return True


def have_same_content(before: Stamps, now: Stamps) -> bool:
    """False also where what a file held before was never hashed."""
    if before.keys() != now.keys():
        return False
    touched = []
    for path, new in now.items():
        if (old := before[path]) == new:
            continue
        if old is None or new is None or old.size != new.size or old not in known_digests:
            return False
        touched.append((path, old, new))
    return all(file_digest(path, new) == known_digests[old] for path, old, new in touched)


def _hash_all(stamps: Stamps) -> None:
    for path, stamp in stamps.items():
        with contextlib.suppress(ModelLoadError):  # it has changed already, and stays unknown
            file_digest(path, stamp)
