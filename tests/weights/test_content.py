"""A file's digest follows its bytes, and is not computed more often than it must be."""

import hashlib
import os

import pytest

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import content
from ebbtide.weights.content import file_digest, settled_stamp


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def test_writes_in_quick_succession_each_give_their_own_digest(tmp_path):
    path = tmp_path / "file"
    for data in (b"", b"one", b"two", b"one"):
        path.write_bytes(data)
        os.utime(path, ns=(0, 0))
        assert file_digest(path) == sha256(data)


@pytest.mark.parametrize(("changed_ns", "tick"), [(5_000_000_001, 0.02), (5_000_000_000, 2.0)])
def test_a_file_is_not_read_within_the_tick_in_which_it_changed(monkeypatch, changed_ns, tick):
    waits = []
    monkeypatch.setattr(content.time, "sleep", waits.append)
    for age_ns in (0, 3 * 10**9):
        monkeypatch.setattr(content.time, "time_ns", lambda now=changed_ns + age_ns: now)
        content._wait_for_next_tick(content.Stamp(0, 0, 0, 0, changed_ns))
    assert waits == [tick]


def test_a_blobs_name_is_its_digest_until_it_is_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "known_digests", {})
    blob, link = tmp_path / "blobs" / ("ab" * 32), tmp_path / "model.safetensors"
    blob.parent.mkdir()
    blob.write_bytes(b"one")
    link.symlink_to(blob)
    assert file_digest(link) == blob.name
    link.write_bytes(b"two")
    assert file_digest(link) == sha256(b"two")


@pytest.mark.parametrize("make", [lambda path: path.write_bytes(b"two"), os.mkfifo, os.mkdir])
def test_what_has_taken_a_files_place_is_not_hashed_as_that_file(tmp_path, make):
    path = tmp_path / "file"
    path.write_bytes(b"one")
    stamp = settled_stamp(path)
    path.unlink()
    make(path)
    with pytest.raises(ModelLoadError):
        file_digest(path, stamp)
