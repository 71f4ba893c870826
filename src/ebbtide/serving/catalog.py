"""The models on disk that a server offers, and what their configs say of them."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ebbtide.config.engine import EngineSettings, by_name
from ebbtide.config.layers import ServeSettings
from ebbtide.models.build import pooling_info, read_spec, why_no_tower
from ebbtide.serving.tasks import Task, tasks_of
from ebbtide.types.errors import EbbtideError, ModelLoadError
from ebbtide.weights import ollama
from ebbtide.weights.catalog import StoredModel, models_in_folder, models_in_hub_cache
from ebbtide.weights.files import ModelFiles, locate_model
from ebbtide.weights.layout import local_path

logger = logging.getLogger(__name__)

IDLE_SECONDS = 600  # nobody chose to keep such a model loaded; its prefixes last as long


class ModelOffer(NamedTuple):
    stored: StoredModel
    tasks: tuple[Task, ...] = ()
    takes_images: bool = False
    fault: str | None = None  # why it cannot run


def settings_for(stored: StoredModel, served: ServeSettings, offline: bool) -> EngineSettings:
    """By its hub id a model also gets any small file that another tool left out of the cache."""
    names = list(dict.fromkeys((stored.name, stored.name.removesuffix(ollama.DEFAULT_TAG))))
    keywords: dict[str, object] = {"served_model_name": json.dumps(names)}  # one may start with [
    keywords["model"] = str(stored.path) if offline else stored.address
    if "unload_after_idle" not in served.inherited:
        keywords["unload_after_idle"] = IDLE_SECONDS
    return served.for_added_model(keywords)


def read_offer(stored: StoredModel, served: ServeSettings) -> tuple[ModelOffer, ModelFiles | None]:
    """Reads its config, and neither its tokenizer nor a weight."""
    if stored.fault:
        return ModelOffer(stored, fault=stored.fault), None
    try:
        settings = settings_for(stored, served, offline=True)
        by_name([settings])
        files = locate_model(settings.model, with_weights=False)
        pooling = pooling_info(files, settings.model)
        if pooling is None:
            read_spec(files, settings.model)
        takes_images = pooling is None and why_no_tower(files, settings.model) is None
    except (EbbtideError, OSError) as error:
        return ModelOffer(stored, fault=str(error)), None
    return ModelOffer(stored, tasks_of(pooling), takes_images), files


class Catalog:
    """Use it from one thread at a time."""

    def __init__(self, served: ServeSettings) -> None:
        self._served = served
        self._faults: set[str] = set()  # of folders; each is logged once
        self._stamps: dict[str, object] = {}  # of the files that each offer was read from
        self.offers: dict[str, ModelOffer] = {}  # by name

    def scan(self) -> None:
        """Reads only what is new or has changed. The first of two with one name is offered."""
        offers: dict[str, ModelOffer] = {}
        stamps: dict[str, object] = {}
        for stored in self._stored_models():
            name, stamp = stored.name, (stored, stored.stamp)
            if name in offers:
                continue
            offer = self.offers.get(name)
            if offer is None or self._stamps[name] != stamp:
                offer, _ = read_offer(stored, self._served)
                if offer.fault is not None:
                    logger.warning("%s is not offered: %s", name, offer.fault)
            offers[name], stamps[name] = offer, stamp
        self.offers, self._stamps = offers, stamps

    def _stored_models(self) -> Sequence[StoredModel]:
        server = self._served.server
        return stored_models(server.models_dir, server.cached_models, self._served, self._log_once)

    def _log_once(self, error: ModelLoadError) -> None:
        if str(error) not in self._faults:
            self._faults.add(str(error))
            logger.warning("%s", error)


def stored_models(
    folders: Sequence[str],
    with_hub_cache: bool,
    served: ServeSettings,
    on_error: Callable[[ModelLoadError], None],
) -> list[StoredModel]:
    found = []
    for folder in folders:
        try:
            found += models_in_folder(local_path(folder))
        except ModelLoadError as error:
            on_error(error)
    if with_hub_cache:
        found += models_in_hub_cache(served.for_added_model({"model": "any"}).model.download_dir)
    return found
