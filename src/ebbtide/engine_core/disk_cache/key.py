"""The digest of all that the bits of a model's KV depend on, but for what a block's hash covers.

That hash has the tokens, the model's name, the adapter's content, the API key and the salt.
"""

import contextlib
import dataclasses
import hashlib
import os
import pprint
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from ebbtide.backends.interface import Hardware
from ebbtide.config.model import ModelSettings
from ebbtide.ops import Model
from ebbtide.platform.build import build_digest
from ebbtide.weights.content import Stamp, hash_file, settled_stamp
from ebbtide.weights.damage import changed, reading
from ebbtide.weights.files import ModelFiles

DIGESTS_FILE = "weight-digests.json"
MAX_DIGESTS = 4096  # of 140 bytes each
_MOST_DIGESTS_BYTES = 1 << 20
_NUM_SAMPLES, _SAMPLE_BYTES = 64, 4096

# Every other setting of a model is in the key, so a new one is there without a thought.
_WITHOUT_EFFECT = (
    *("model", "served_model_name", "revision", "mmproj", "hf_token", "download_dir"),
    *("quantization_cache_dir", "generation_config", "override_generation_config"),
)


class KvOrigin(NamedTuple):
    model: Model
    files: ModelFiles
    settings: ModelSettings  # with the number formats that it runs in
    hardware: Hardware
    block_size: int


class _Digests(msgspec.Struct):
    """Spares hashing the weights at each start."""

    version: Literal[1]
    by_stamp: dict[str, Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{64}$")]]


def key_of(origin: KvOrigin, folder: Path, other_builds: Sequence[str]) -> bytes:
    """Reads all the weights, unless the folder has their digests. Raises ModelLoadError."""
    model, files, hardware = origin.model, origin.files, origin.hardware
    settings = dataclasses.asdict(origin.settings)
    for name in _WITHOUT_EFFECT:
        del settings[name]
    if origin.settings.load_format != "dummy":
        del settings["seed"]
    parts = {
        "build": build_digest(),
        "other ranks' builds": other_builds,
        "instruction set": hardware.arithmetic,
        "ranks": hardware.ranks.total,
        "weights": _weight_digests(files, folder),
        "config": dict(files.config),
        "settings": settings,
        "dtype": model.dtype,
        "cache": (model.cache_specs, bool(model.mtp_ops), origin.block_size),
    }
    return hashlib.sha256(pprint.pformat(parts).encode(errors="backslashreplace")).digest()


def _weight_digests(files: ModelFiles, folder: Path) -> list[str]:
    """Of the files as they were found. A name in the hub's cache is not taken for a digest."""
    paths = files.weight_files
    if not paths and files.gguf is not None:
        paths = files.gguf.paths  # dummy weights take their shapes from them
    stamps = {path: files.stamps.get(path) or settled_stamp(path) for path in paths}
    names = {path: _fingerprint(path, stamps[path]) for path in paths}
    known = read_digests(folder)
    if unknown := [path for path in paths if names[path] not in known]:
        found = {names[path]: hash_file(path, stamps[path]) for path in unknown}
        _write_digests(folder, read_digests(folder) | found)  # another process may have added some
        known |= found
    return [known[names[path]] for path in paths]


def _fingerprint(path: Path, stamp: Stamp) -> str:
    """The stamp with a sample of the bytes, since a stamp says less on another mount or machine.

    Read-only images with fixed file times give two fine-tunes of one model the same stamp.
    """
    digest = hashlib.sha256(repr(stamp).encode())
    with reading(path), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
        # The model was made after the stamp was taken, and so may be of the file that is there now.
        if Stamp.of(os.fstat(file.fileno())) != stamp:
            raise changed(path)
        for index in range(_NUM_SAMPLES):
            digest.update(
                os.pread(file.fileno(), _SAMPLE_BYTES, stamp.size * index // _NUM_SAMPLES)
            )
    return digest.hexdigest()


def read_digests(folder: Path) -> dict[str, str]:
    """Empty if the file is damaged, or another user's."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError, ValueError, RecursionError):
        descriptor = os.open(folder / DIGESTS_FILE, flags)
        try:
            if os.fstat(descriptor).st_uid == os.geteuid():
                data = os.read(descriptor, _MOST_DIGESTS_BYTES)
                return msgspec.json.decode(data, type=_Digests).by_stamp
        finally:
            os.close(descriptor)
    return {}


def _write_digests(folder: Path, by_stamp: dict[str, str]) -> None:
    """A failure costs only the time of hashing again."""
    newest = dict(list(by_stamp.items())[-MAX_DIGESTS:])
    with contextlib.suppress(OSError):
        descriptor, partial = tempfile.mkstemp(dir=folder, prefix=DIGESTS_FILE)
        try:
            with open(descriptor, "wb") as file:
                file.write(msgspec.json.encode(_Digests(1, newest)))
            os.replace(partial, folder / DIGESTS_FILE)
        finally:
            Path(partial).unlink(missing_ok=True)
