"""Fetches one GGUF model from a hub repository that may hold dozens, or only its headers."""

import logging
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from ebbtide.types.arrays import ByteArray
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.download import HUB_ERRORS, Download, explain
from ebbtide.weights.gguf.header import Source
from ebbtide.weights.gguf.model import GgufModel, open_gguf
from ebbtide.weights.gguf.naming import all_parts, choose_model
from ebbtide.weights.hub_cache import CachedRepository

logger = logging.getLogger(__name__)


def fetch_gguf(
    repository: CachedRepository,
    wanted: str | None,
    token: str | None,
    with_weights: bool,
    cached: Path | None,
) -> GgufModel:
    """With the hub out of reach, makes do with `cached`."""
    try:
        return _fetch(Download(repository, token), repository, wanted, with_weights)
    except ModelLoadError:
        raise
    except HUB_ERRORS as error:
        problem = explain(error, repository)
    if cached is None:
        raise ModelLoadError(problem)
    logger.warning("Using %s, which is on disk: %s", cached, problem)
    return open_gguf(cached)


def _fetch(
    download: Download, repository: CachedRepository, wanted: str | None, with_weights: bool
) -> GgufModel:
    hub_id, files = repository.hub_id, download.files
    parts = all_parts(choose_model(hub_id, files, wanted))
    for name in parts:
        if name not in files:
            raise ModelLoadError(f"{hub_id} lacks {shown(name)}, a part of the model.")
    if not with_weights:
        with ExitStack() as streams:
            return GgufModel([_FileStart(download, name, streams).source(hub_id) for name in parts])
    download.fetch_large_files(parts)
    repository.point_at(download.commit)
    if wanted is None and layout.has_only_gguf(files):
        repository.mark_as_one_gguf(download.commit)
    return open_gguf(repository.snapshot(download.commit) / parts[0])


class _FileStart:
    """Takes from a file's download only as much as has been asked for."""

    def __init__(self, download: Download, name: str, streams: ExitStack) -> None:
        self._name = name
        self._size = download.files[name].size
        self._chunks = streams.enter_context(download.stream(name))
        self._data = bytearray()

    def source(self, hub_id: str) -> Source:
        return Source(f"{hub_id}/{self._name}", self._size, self._read)

    def _read(self, offset: int, size: int) -> ByteArray:
        while len(self._data) < offset + size:
            chunk = next(self._chunks, None)
            if chunk is None:
                raise ModelLoadError(f"the download of {shown(self._name)} ended early. Try again.")
            self._data += chunk
        return np.frombuffer(self._data[offset : offset + size], np.uint8)
