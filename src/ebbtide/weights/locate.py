"""Finds the folder or the GGUF model that a name means: on disk, in the cache, or on the hub."""

import contextlib
import logging
import os
from pathlib import Path

from ebbtide.config.model import ModelSettings
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout, ollama
from ebbtide.weights.gguf.header import MAGIC
from ebbtide.weights.gguf.model import GgufModel, open_gguf
from ebbtide.weights.gguf.naming import choose_model, split_name
from ebbtide.weights.hub.cache import CachedRepository, Need, is_hub_id
from ebbtide.weights.stored import StoredFile

logger = logging.getLogger(__name__)


def locate(
    name: str, revision: str | None, settings: ModelSettings, need: Need
) -> Path | GgufModel:
    kind = "tokenizer" if need is Need.TOKENIZER else "model"
    if not name:
        raise ModelLoadError(f"no {kind} is given. Name a hub id or a folder.")
    wants_gguf = need is not Need.TOKENIZER and settings.load_format == "gguf"
    if (found := _on_disk(name, wants_gguf)) is not None:
        if revision is not None and need is Need.WEIGHTS:
            logger.warning("%s is on disk, so revision %r has no effect.", name, revision)
        return found
    place, wanted = split_name(name)
    if is_hub_id(place) and not (wanted and os.path.isdir(place)):
        repository = CachedRepository(place, revision or "main", settings.download_dir)
        return _on_hub(repository, settings, need, wanted, wants_gguf)
    if layout.is_gguf_name(name):
        raise ModelLoadError(
            f"{name} was not found: there is no such file, and it is not OWNER/REPO/FILE.gguf."
        )
    raise ModelLoadError(
        f"{kind} {name!r} was not found: there is no such folder, and it is not a hub id "
        "such as HuggingFaceTB/SmolLM2-360M-Instruct."
    )


def _on_disk(name: str, wants_gguf: bool) -> Path | GgufModel | None:
    path = layout.local_path(name)
    if os.path.isdir(path):
        names = layout.names_in(path)
        if wants_gguf or layout.has_only_gguf(names):
            return open_gguf(path / choose_model(name, names, None))
        return path
    if os.path.exists(path):
        if wants_gguf or layout.is_gguf_name(name) or _starts_as_gguf(path):
            return open_gguf(path)
        raise ModelLoadError(f"{name} is a file. Name the folder that holds it.")
    place, wanted = split_name(name)
    if wanted and ":" in name and os.path.isdir(folder := layout.local_path(place)):
        return open_gguf(folder / choose_model(place, layout.names_under(folder, depth=2), wanted))
    blob = ollama.blob_named(name)
    return None if blob is None else open_gguf(blob)


def _starts_as_gguf(path: Path) -> bool:
    """Some tools keep models under the name of their checksum."""
    with contextlib.suppress(ModelLoadError):
        return StoredFile.at(path).start(len(MAGIC)) == MAGIC
    return False


def _on_hub(
    repository: CachedRepository,
    settings: ModelSettings,
    need: Need,
    wanted: str | None,
    is_gguf: bool,
) -> Path | GgufModel:
    """With the hub out of reach, makes do with what is in the cache."""
    # The cache may hold one GGUF model of several, so only a mark tells what a bare hub id means.
    if wanted or repository.is_marked_as_one_gguf():
        is_gguf = True
        if path := repository.gguf_file(wanted):
            return open_gguf(path)
    elif not is_gguf and (folder := repository.complete_snapshot(need)):
        return folder
    # The hub's client takes a few tenths of a second to import, which a cached model is spared.
    from ebbtide.weights.hub.download import Download, explain

    try:
        download = Download(repository, settings.hf_token)
        has_tokenizer = need is Need.TOKENIZER and layout.has_tokenizer(download.files)
        is_gguf |= layout.has_only_gguf(download.files) and not has_tokenizer
        if not is_gguf:
            return download.fetch(need)
        return download.fetch_gguf(wanted, need, with_mmproj=settings.mmproj is None)
    except ModelLoadError:
        raise
    except Exception as error:  # the client's 1.x raises httpx's errors, and its 2.x httpx2's
        problem = explain(error, repository)
    path = repository.gguf_file(wanted) if is_gguf else repository.usable_snapshot(need)
    if path is None:
        raise ModelLoadError(problem)
    logger.warning("Using the files of %s that are on disk: %s", repository.hub_id, problem)
    return open_gguf(path) if is_gguf else path
