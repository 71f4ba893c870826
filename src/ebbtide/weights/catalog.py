"""Finds the models that are on disk: in a folder, in the hub's cache, or in Ollama's store.

It reads the names of files, and Ollama's manifests. Whether a model can run is not its question.
"""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout, ollama
from ebbtide.weights.dtype import usual_type
from ebbtide.weights.files import ModelFiles
from ebbtide.weights.gguf.naming import all_parts, matching_models, quant_of, stem_of
from ebbtide.weights.hub.cache import CachedRepository, cache_folder, is_hub_id
from ebbtide.weights.quantization.registry import read_quantization
from ebbtide.weights.safetensors_file import open_safetensors

logger = logging.getLogger(__name__)

MAX_DEPTH = 4  # folders below the one that is given; LM Studio has publisher/model/quant/
MAX_FOLDERS = 10_000

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


class StoredModel(NamedTuple):
    name: str  # for a request's `model`
    address: str  # for the setting `model`
    files: tuple[Path, ...]  # its config.json if it has one, and its weights
    fault: str = ""  # why it cannot run, if that is known without its config

    @property
    def path(self) -> Path:
        """Its folder, or its first GGUF file."""
        return self.files[0].parent if self.files[0].name == layout.CONFIG else self.files[0]

    @property
    def num_bytes(self) -> int:
        return sum(size for size, _ in self.stamp)

    @property
    def stamp(self) -> tuple[tuple[int, int], ...]:
        """The size and time of each file that is there."""
        stamps = []
        for path in self.files:
            with contextlib.suppress(OSError):
                status = path.stat()
                stamps.append((status.st_size, status.st_mtime_ns))
        return tuple(stamps)


def format_of(stored: StoredModel, files: ModelFiles) -> str:
    """Its quantisation method, or else its number type."""
    if files.gguf is not None:
        return f"GGUF {quant_of(stored.path.name) or usual_type(files.gguf.tensors.values())}"
    if (quantization := read_quantization(stored.name, files.config)) is not None:
        return quantization.method
    shards = map(open_safetensors, layout.find_weight_files(stored.name, files.folder))
    return str(usual_type(tensor for shard in shards for tensor in shard.values()))


def models_in_hub_cache(download_dir: str | None) -> list[StoredModel]:
    cache = cache_folder(download_dir)
    found: list[StoredModel] = []
    for name in _names_in(cache):
        hub_id = name.removeprefix("models--").replace("--", "/")
        if name.startswith("models--") and is_hub_id(hub_id):
            found += _in_repository(CachedRepository(hub_id, "main", str(cache)))
    return found


def models_in_folder(folder: Path) -> list[StoredModel]:
    """Each is named by its path within the folder. Raises ModelLoadError if that cannot be read."""
    names = layout.names_in(folder)
    if {"manifests", "blobs"} <= set(names):
        return [
            StoredModel(name, str(path), (path,), fault)
            for name, path, fault in ollama.models_in(folder)
        ]
    found = []
    for place, names in _folders_under(folder):
        within = place.relative_to(folder)
        if files := _checkpoint_files(place, names):
            found.append(
                StoredModel(within.as_posix() if within.name else folder.name, str(place), files)
            )
        for name in matching_models(names, None):
            files = _gguf_files(place / name)
            found.append(StoredModel(str(within / stem_of(name)), str(place / name), files))
    # The folder may be another cache of the hub's.
    found += [each._replace(address=str(each.path)) for each in models_in_hub_cache(str(folder))]
    return sorted(found)


def _folders_under(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """With the names in each. Links are followed, and no folder comes twice."""
    pending, seen = deque([(top, 0)]), set[str]()
    while pending:
        folder, depth = pending.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        if len(seen) == MAX_FOLDERS:
            logger.warning("Only %s folders under %s are searched.", f"{MAX_FOLDERS:,}", top)
            return
        seen.add(real)
        names = _names_in(folder)
        yield folder, names
        # What lies within a checkpoint is a part of it, such as an embedder's dense layers.
        if depth < MAX_DEPTH and not _checkpoint_files(folder, names):
            inner = (folder / name for name in names if not name.startswith((".", "models--")))
            pending += ((path, depth + 1) for path in inner if os.path.isdir(path))


def _names_in(folder: Path) -> list[str]:
    """Empty for a folder that is gone or unreadable, which must not hide its neighbours."""
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _checkpoint_files(folder: Path, names: list[str]) -> tuple[Path, ...]:
    """Pickled weights count too, so that their owner is told why they cannot run."""
    weights = [name for name in names if name.endswith(_WEIGHT_SUFFIXES)]
    if layout.CONFIG not in names or not weights or layout.has_only_gguf(names):
        return ()
    with contextlib.suppress(ModelLoadError):
        return (folder / layout.CONFIG, *layout.find_weight_files(folder.name, folder))
    return tuple(folder / name for name in (layout.CONFIG, *weights))


def _gguf_files(path: Path) -> tuple[Path, ...]:
    try:
        return tuple(map(path.with_name, all_parts(path.name)))
    except ModelLoadError:
        return (path,)


def _in_repository(repository: CachedRepository) -> Iterator[StoredModel]:
    if (commit := repository.commit()) is None:
        return
    hub_id, folder = repository.hub_id, repository.snapshot(commit)
    if files := _checkpoint_files(folder, _names_in(folder)):
        yield StoredModel(hub_id, hub_id, files)
    for name in matching_models(layout.names_under(folder, depth=2), None):
        address = f"{hub_id}/{name}"
        yield StoredModel(address, address, _gguf_files(folder / name))
