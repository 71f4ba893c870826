"""Fetches one GGUF model from a hub repository that may hold dozens, or only its headers."""

from contextlib import ExitStack

import numpy as np

from ebbtide.types.arrays import ByteArray
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.gguf.header import Source
from ebbtide.weights.gguf.model import GgufModel, open_gguf
from ebbtide.weights.gguf.naming import all_parts, choose_model
from ebbtide.weights.hub.download import Download


def fetch_gguf(download: Download, wanted: str | None, with_weights: bool) -> GgufModel:
    repository, files = download.repository, download.files
    hub_id = repository.hub_id
    parts = all_parts(choose_model(hub_id, files, wanted))
    if not with_weights:
        with ExitStack() as streams:
            return GgufModel([_FileStart(download, name, streams).source(hub_id) for name in parts])
    download.fetch_weights(parts)
    repository.point_at(download.commit)
    if wanted is None and layout.has_only_gguf(files):
        repository.mark_as_one_gguf(download.commit)
    return open_gguf(download.folder / parts[0])


class _FileStart:
    """Takes from a file's download only as much as has been asked for."""

    def __init__(self, download: Download, name: str, streams: ExitStack) -> None:
        self._name = name
        self._size = download.size_of(name)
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
