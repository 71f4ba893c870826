"""One model's LoRA adapters in memory: loaded when a request needs them, and unloaded when idle.

The plan keeps room for one adapter. What they take beyond that is borrowed from the KV cache.
One is read at a time, in the background, while its requests stay in the queue.
"""

import itertools
import logging
import math
import time
from dataclasses import dataclass
from functools import partial

from ebbtide.backends.interface import AdapterSize, AdapterStore
from ebbtide.config.engine import EngineSettings
from ebbtide.config.lora import PLANNED_RANK
from ebbtide.engine_core.hosting.background import Background, Lane, Task, aside
from ebbtide.lora.deltas import Fitted
from ebbtide.memory.pages import Ledger
from ebbtide.metrics.core import AdapterStats
from ebbtide.models.lora import LoraFitter
from ebbtide.request import AdapterRef
from ebbtide.scheduler.adapters import Hold
from ebbtide.types.errors import EbbtideError, ModelLoadError
from ebbtide.types.sizes import format_bytes
from ebbtide.weights.content import Stamps, current_stamps

logger = logging.getLogger(__name__)

_READ_ERRORS = (EbbtideError, OSError, MemoryError)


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
    last_used: float  # on `time.monotonic`
    num_holders: int = 0

    @property
    def can_be_read_again(self) -> bool:
        return current_stamps(self.stamps) == self.stamps


@dataclass(slots=True)
class _Wanted:
    """An adapter that is not loaded yet. It is asked for again at every step."""

    digest: str
    last_asked: float  # on `time.monotonic`
    sized: tuple[Fitted, AdapterSize] | None = None
    error: Exception | None = None  # for whoever asks next


class AdapterCache:
    """An `AdapterSource`. Adapters with the same content are one, whatever their names."""

    def __init__(
        self,
        store: AdapterStore,
        fitter: LoraFitter,
        settings: EngineSettings,
        ledger: Ledger,
        background: Background | None = None,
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
        self._reading = Lane(background or Background(threaded=False))
        self._incoming_bytes = 0  # that the one being loaded takes meanwhile
        self._numbers = itertools.count()
        self._num_loads = 0

    @property
    def borrowed_bytes(self) -> int:
        return self._ledger.charges.get(self._account, 0)

    @property
    def is_loading(self) -> bool:
        return self._reading.is_busy

    def check(self, ref: AdapterRef, spare_bytes: int) -> None:
        """For any thread. `spare_bytes` is what one whole sequence leaves of the KV room."""
        needed = sum(self._store.size_of(self._fitter.check(ref)))
        if needed > (room := self._room + max(spare_bytes, 0)):
            raise ModelLoadError(
                f"the adapter {ref.name!r} needs {format_bytes(needed)}, and one sequence of the "
                f"whole context leaves {format_bytes(room)}. Raise --memory-limit, lower "
                "--max-model-len, or give its rank as --max-lora-rank."
            )

    def acquire(self, ref: AdapterRef) -> int | Hold:
        while (loaded := self._loaded.get(ref.digest)) is None:
            if self.is_loading:
                return Hold.LATER
            if not self._begin_next_part(ref):
                return Hold.NO_ROOM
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
        if self._wanted is not None and self._wanted.last_asked <= since:
            self._wanted = None
        for digest, loaded in list(self._loaded.items()):
            if not loaded.num_holders and loaded.last_used <= since and loaded.can_be_read_again:
                self._unload(digest)

    def unload_all(self) -> None:
        """None may be held. It waits for one that is being read."""
        self._reading.finish()
        self._wanted = None
        for digest in list(self._loaded):
            self._unload(digest)

    def stats(self) -> AdapterStats:
        return AdapterStats(len(self._loaded), self._num_loads, self.resident_bytes)

    def _begin_next_part(self, ref: AdapterRef) -> bool:
        """Returns False if there is no room. Raises what an earlier part has run into."""
        wanted, now = self._wanted, time.monotonic()
        if wanted is None or wanted.digest != ref.digest:
            wanted = self._wanted = _Wanted(ref.digest, now)
        wanted.last_asked = now
        if wanted.error is not None:
            self._wanted = None
            raise wanted.error
        if wanted.sized is None:
            self._reading.start(self._fitting(ref, wanted))
        elif self._make_room(sum(wanted.sized[1])):
            self._reading.start(self._loading(ref, wanted, *wanted.sized))
        else:
            return False
        return True

    def _fitting(self, ref: AdapterRef, wanted: _Wanted) -> Task[None]:
        def fit() -> tuple[Fitted, AdapterSize]:
            fitted = self._fitter.fit(ref)
            return fitted, self._store.size_of(fitted)

        try:
            wanted.sized = yield from aside(fit)
        except _READ_ERRORS as error:
            wanted.error = error

    def _loading(
        self, ref: AdapterRef, wanted: _Wanted, fitted: Fitted, size: AdapterSize
    ) -> Task[None]:
        number, start = next(self._numbers), time.monotonic()
        self._incoming_bytes, wanted.sized = sum(size), None
        try:
            yield from aside(partial(self._store.load, number, ref, fitted))
            self._store.attach(number)
        except BaseException as error:
            self._store.unload(number)  # another rank may have loaded its part
            if not isinstance(error, _READ_ERRORS):
                raise
            wanted.error = error
        else:
            now = time.monotonic()
            self._loaded[ref.digest] = _Loaded(number, size.resident, fitted.adapter.stamps, now)
            self.resident_bytes += size.resident
            self._num_loads += 1
            logger.debug("Loaded adapter %s in %.3f s", ref.name, now - start)
        finally:
            self._incoming_bytes = 0
            self._settle()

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
        held = self.resident_bytes + self._incoming_bytes
        excess = self.borrowed_bytes - max(held - self._room, 0)
        self._ledger.refund(self._account, excess)
