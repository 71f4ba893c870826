"""Finds an adapter on disk or on the hub, and refers to it by its content."""

import logging
import os
from pathlib import Path

from ebbtide.config.model import ModelSettings
from ebbtide.lora.adapter import CONFIG, WEIGHTS, Adapter, check_names, open_adapter, paths_in
from ebbtide.request import AdapterRef
from ebbtide.types.checks import shown
from ebbtide.types.errors import ModelLoadError
from ebbtide.weights import layout
from ebbtide.weights.hub.cache import CachedRepository, is_hub_id

logger = logging.getLogger(__name__)


def locate_adapter(path: str, settings: ModelSettings) -> Path:
    """Downloads it if need be. `settings` are its model's, for the hub's token and cache."""
    if path.isprintable() and os.path.isdir(folder := layout.local_path(path)):
        return folder
    if "/" not in path or not is_hub_id(path):
        raise ModelLoadError(
            f"adapter {shown(path)} was not found: there is no such folder, and it is not a hub id "
            "such as OWNER/NAME."
        )
    repository = CachedRepository(path, "main", settings.download_dir)
    if commit := repository.commit():
        folder = repository.snapshot(commit)
        if all(map(os.path.exists, paths_in(folder))):
            return folder
    # The hub's client takes a few tenths of a second to import.
    from ebbtide.weights.hub.download import Download, explain

    try:
        download = Download(repository, settings.hf_token)
        check_names(path, list(download.files))
        return download.fetch_files([CONFIG, WEIGHTS])
    except ModelLoadError:
        raise
    except Exception as error:  # the client's 1.x raises httpx's errors, and its 2.x httpx2's
        raise ModelLoadError(explain(error, repository)) from None


def refer_to(name: str, path: str, settings: ModelSettings) -> tuple[AdapterRef, Adapter]:
    """Reads all of it once, so that a damaged file is refused now and not by a later request."""
    adapter = open_adapter(locate_adapter(path, settings))
    adapter.check_values()
    if adapter.unknown_keys:
        where, keys = adapter.folder / CONFIG, shown(adapter.unknown_keys)
        logger.warning("%s has keys that are not read: %s", where, keys)
    return AdapterRef(name, path, str(adapter.folder), adapter.digest), adapter


def reopen(ref: AdapterRef, settings: ModelSettings) -> Adapter:
    """Raises ModelLoadError unless it finds the very same content."""
    folder = Path(ref.folder)
    # A rank on another machine may have its hub cache elsewhere.
    if not os.path.isdir(folder) and folder.parent.name == "snapshots":
        folder = locate_adapter(ref.path, settings)
    adapter = open_adapter(folder)
    if adapter.digest != ref.digest:
        raise ModelLoadError(f"the files in {folder} have changed since the adapter was loaded.")
    return adapter
