"""Gives memory back as time passes: after a burst, after long idleness, and to a host in need."""

import logging
import math
from collections.abc import Collection

from ebbtide.config.memory import CacheSettings
from ebbtide.engine_core.hosting.background import Lane
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.memory.pages import Ledger
from ebbtide.types.sizes import format_bytes

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 0.5
# A model is idle after this long without a step: longer than the gaps within a burst.
IDLE_SECONDS = 2.0
# Of an adapter or a vision tower. Loading one again takes a fraction of a second.
_MOST_IDLE_PART_SECONDS = 60.0


class Housekeeper:
    def __init__(self, ledger: Ledger, models: Collection[HostedModel], loads: Lane) -> None:
        """`models` is a live view of the core's."""
        self._ledger = ledger
        self._models = models
        self._loads = loads
        self._was_short = False

    def run(self, now: float, shortage: int) -> None:
        """`shortage` is what the backend's memory lacks because of other programs."""
        for model in self._models:
            expiry = IDLE_SECONDS if shortage > 0 else _expiry(model.needs.cache)
            part_used = now - min(expiry, _MOST_IDLE_PART_SECONDS)
            if model.adapters is not None:
                model.adapters.unload_idle(part_used)
            if model.images is not None:
                model.images.drop_idle(now - expiry, part_used)
        idle = [model for model in self._models if model.loaded and not model.engine.has_work]
        for model in idle:
            most_idle = model.needs.cache.unload_after_idle
            if 0 < most_idle <= now - model.last_used and not self._loads.is_busy:
                self._loads.start(model.unloading(f"idle for {most_idle:g} s"))
            elif not model.has_expired and now - model.last_used >= _expiry(model.needs.cache):
                model.expire()
            elif not model.is_tidy and now - model.last_used >= IDLE_SECONDS:
                model.tidy()
        self._give_back(shortage, [each for each in idle if now - each.last_used >= IDLE_SECONDS])

    def _give_back(self, missing: int, idle: list[HostedModel]) -> None:
        was_short, self._was_short = self._was_short, missing > 0
        if missing <= 0:
            return
        if not was_short:
            logger.warning("Memory is short by %s; giving back what is idle", format_bytes(missing))
        missing -= self._ledger.give_back(missing)
        for model in sorted(idle, key=lambda model: model.last_used):
            if missing > 0 and model.loaded:
                model.evict("memory is short")
                missing -= model.needs.weights


def _expiry(cache: CacheSettings) -> float:
    """The idle seconds after which a model has no cached prefix, and so should hold nothing."""
    if not cache.enable_prefix_caching:
        return IDLE_SECONDS
    return max(cache.prefix_cache_ttl or math.inf, IDLE_SECONDS)
