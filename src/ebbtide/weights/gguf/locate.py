"""Finds the GGUF model that a name means: on disk, in the hub's cache, or on the hub."""

import logging
import os
from pathlib import Path

from ebbtide.config.model import ModelSettings
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.gguf.header import MAGIC
from ebbtide.weights.gguf.model import GgufModel, open_gguf
from ebbtide.weights.gguf.naming import all_parts, choose_model, matching_models
from ebbtide.weights.hub.cache import CachedRepository, is_hub_id

logger = logging.getLogger(__name__)


def find_gguf(
    name: str, revision: str | None, settings: ModelSettings, with_weights: bool, insist: bool
) -> GgufModel | None:
    """None if `name` is not known to mean GGUF. With `insist`, any folder or hub id does."""
    path = Path(os.path.expanduser(name)).absolute()
    place, wanted = _split(name)
    folder = Path(os.path.expanduser(place)).absolute()
    if not name:
        return None
    if os.path.isdir(path):
        names = layout.names_in(path)
        if not (insist or layout.has_only_gguf(names)):
            return None
        path /= choose_model(name, names, None)
    elif os.path.lexists(path):
        if not (insist or layout.is_gguf_name(name) or _starts_as_gguf(path)):
            return None
    elif wanted is not None and ":" in name and os.path.isdir(folder):
        path = folder / choose_model(place, _names_under(folder, depth=2), wanted)
    elif is_hub_id(place) and not (wanted and os.path.isdir(folder)):
        repository = CachedRepository(place, revision or "main", settings.download_dir)
        if not (insist or wanted or repository.is_marked_as_one_gguf()):
            return None
        return _from_hub(repository, wanted, settings.hf_token, with_weights)
    elif layout.is_gguf_name(name):
        raise ModelLoadError(
            f"{name} was not found: there is no such file, and it is not OWNER/REPO/FILE.gguf."
        )
    else:
        return None
    if revision is not None and with_weights:
        logger.warning("%s is on disk, so revision %r has no effect.", name, revision)
    return open_gguf(path)


def _split(name: str) -> tuple[str, str | None]:
    """Parts `repo:quant` and `owner/repo/file.gguf`. For any other file, `place` is no hub id."""
    place, colon, wanted = name.rpartition(":")
    if colon and place and wanted:
        return place, wanted
    if not layout.is_gguf_name(name):
        return name, None
    *repository, file = name.split("/", 2)
    if len(repository) == 2:
        return "/".join(repository), file
    return "", None


def _starts_as_gguf(path: Path) -> bool:
    """Some tools keep models under the name of their checksum."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def _names_under(folder: Path, depth: int) -> list[str]:
    """Repositories keep the parts of a large model in a folder of their own."""
    paths = (path for level in range(depth) for path in folder.glob("*/" * level + "*"))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]


def _from_hub(
    repository: CachedRepository, wanted: str | None, token: str | None, with_weights: bool
) -> GgufModel:
    cached = _cached_file(repository, wanted)
    # The cache may hold one model of several, so it cannot tell what a bare hub id means.
    if cached is not None and (wanted or repository.is_marked_as_one_gguf()):
        return open_gguf(cached)
    # The hub's client takes a few tenths of a second to import, which a cached model is spared.
    from ebbtide.weights.gguf.hub import fetch_gguf
    from ebbtide.weights.hub.download import download

    return download(
        repository,
        token,
        fetch=lambda hub: fetch_gguf(hub, wanted, with_weights),
        on_disk=lambda: open_gguf(cached) if cached else None,
    )


def _cached_file(repository: CachedRepository, wanted: str | None) -> Path | None:
    commit = repository.commit()
    if commit is None:
        return None
    folder = repository.snapshot(commit)
    names = _names_under(folder, depth=4)
    matches = matching_models(names, wanted)
    if len(matches) == 1 and set(all_parts(matches[0])) <= set(names):
        return folder / matches[0]
    return None
