"""One model's LoRA adapters in memory: loaded when a request needs them, and unloaded when idle.

The plan keeps room for one adapter. What they take beyond that is borrowed from the KV cache.
"""

import itertools
import logging
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from ebbtide.backends.interface import AdapterSize, AdapterStore
from ebbtide.config.engine import EngineSettings
from ebbtide.config.lora import PLANNED_RANK
from ebbtide.lora.deltas import Fitted
from ebbtide.memory.pages import Ledger
from ebbtide.metrics.core import AdapterStats
from ebbtide.models.lora import LoraFitter
from ebbtide.request import AdapterRef
from ebbtide.types.errors import ModelLoadError
from ebbtide.types.sizes import format_bytes
from ebbtide.weights.content import Stamps, current_stamps

logger = logging.getLogger(__name__)


def kept_room(store: AdapterStore, settings: EngineSettings) -> int:
    """The plan's line. A static KV cache lends nothing, so there it is for a whole step's."""
    size = store.size_at_rank(settings.lora.max_lora_rank or PLANNED_RANK)
    count = 1 if settings.budget.elastic_kv else settings.lora.max_loras or 1
    return store.scratch_bytes + count * size.resident + size.loading


@dataclass(slots=True)
class _Loaded:
    number: int
    num_bytes: int
    stamps: Stamps  # of the files that it was read from
    num_holders: int = 0
    last_used: float = 0.0  # on `time.monotonic`

    @property
    def can_be_read_again(self) -> bool:
        return current_stamps(self.stamps) == self.stamps


class _Wanted(NamedTuple):
    """An adapter that there was no room for. It is asked for again at every step."""

    fitted: Fitted
    size: AdapterSize


class AdapterCache:
    """An `AdapterSource`. Adapters with the same content are one, whatever their names."""

    def __init__(
        self, store: AdapterStore, fitter: LoraFitter, settings: EngineSettings, ledger: Ledger
    ) -> None:
        self.most_in_step = settings.lora.most_in_step
        self.resident_bytes = 0
        self._store = store
        self._fitter = fitter
        self._ledger = ledger
        self._account = f"{settings.names[0]}/adapters"
        self._most_loaded = settings.lora.max_cpu_loras or math.inf
        self._room = kept_room(store, settings) - store.scratch_bytes
        self._loaded: dict[str, _Loaded] = {}  # by digest
        self._wanted: _Wanted | None = None
        self._numbers = itertools.count()
        self._num_loads = 0

    @property
    def borrowed_bytes(self) -> int:
        return self._ledger.charges.get(self._account, 0)

    def check(self, ref: AdapterRef, spare_bytes: int) -> None:
        """Raises ModelLoadError. `spare_bytes` is what one whole sequence leaves of the KV room."""
        needed = sum(self._store.size_of(self._fitter.check(ref)))
        if needed > (room := self._room + max(spare_bytes, 0)):
            raise ModelLoadError(
                f"the adapter {ref.name!r} needs {format_bytes(needed)}, and one sequence of the "
                f"whole context leaves {format_bytes(room)}. Raise --memory-limit, lower "
                "--max-model-len, or give its rank as --max-lora-rank."
            )

    def acquire(self, ref: AdapterRef) -> int | None:
        loaded = self._loaded.get(ref.digest) or self._load(ref)
        if loaded is None:
            return None
        loaded.num_holders += 1
        return loaded.number

    def release(self, ref: AdapterRef) -> None:
        loaded = self._loaded[ref.digest]
        loaded.num_holders -= 1
        loaded.last_used = time.monotonic()

    def give_back(self) -> bool:
        """Unloads idle adapters until the ledger has got something. Returns whether it has."""
        before = self.borrowed_bytes
        while before and self.borrowed_bytes == before and self._unload_one():
            pass
        return self.borrowed_bytes < before

    def unload_idle(self, since: float) -> None:
        """One whose files have gone or changed stays until its memory is needed."""
        self._wanted = None
        for digest, loaded in list(self._loaded.items()):
            if not loaded.num_holders and loaded.last_used <= since and loaded.can_be_read_again:
                self._unload(digest)

    def unload_all(self) -> None:
        """None may be held."""
        self._wanted = None
        for digest in list(self._loaded):
            self._unload(digest)

    def stats(self) -> AdapterStats:
        return AdapterStats(len(self._loaded), self._num_loads, self.resident_bytes)

    def _load(self, ref: AdapterRef) -> _Loaded | None:
        if self._wanted is None or self._wanted.fitted.adapter.digest != ref.digest:
            fitted = self._fitter.fit(ref)
            self._wanted = _Wanted(fitted, self._store.size_of(fitted))
        fitted, size = self._wanted
        if not self._make_room(sum(size)):
            return None
        self._wanted, start = None, time.monotonic()
        loaded = _Loaded(next(self._numbers), size.resident, fitted.adapter.stamps)
        try:
            self._store.load(loaded.number, ref, fitted)
            self._loaded[ref.digest] = loaded
            self.resident_bytes += size.resident
        except BaseException:
            self._store.unload(loaded.number)  # another rank may have loaded its part
            raise
        finally:
            self._settle()
        self._num_loads += 1
        logger.debug("Loaded adapter %s in %.3f s", ref.name, time.monotonic() - start)
        return loaded

    def _make_room(self, num_bytes: int) -> bool:
        def missing() -> int:
            return max(self.resident_bytes + num_bytes - self._room - self.borrowed_bytes, 0)

        def is_crowded() -> bool:
            """The ledger gives up cached prefixes first, so idle adapters would oust them all."""
            takes_over_half = self.borrowed_bytes + 2 * missing() > self._ledger.available
            return len(self._loaded) >= self._most_loaded or (missing() > 0 and takes_over_half)

        while is_crowded() and self._unload_one():
            pass
        if len(self._loaded) >= self._most_loaded:
            return False
        return not missing() or self._ledger.charge(self._account, missing())

    def _unload_one(self) -> bool:
        """The idle one that was used longest ago, of those that can be read again if any can."""
        idle = [digest for digest, loaded in self._loaded.items() if not loaded.num_holders]
        idle.sort(key=lambda digest: self._loaded[digest].last_used)
        if idle:
            readable = (digest for digest in idle if self._loaded[digest].can_be_read_again)
            self._unload(next(readable, idle[0]))
        return bool(idle)

    def _unload(self, digest: str) -> None:
        loaded = self._loaded.pop(digest)
        self._store.unload(loaded.number)
        self.resident_bytes -= loaded.num_bytes
        self._settle()

    def _settle(self) -> None:
        excess = self.borrowed_bytes - max(self.resident_bytes - self._room, 0)
        self._ledger.refund(self._account, excess)
