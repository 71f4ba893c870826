"""Divides the memory of one ledger among busy models, and takes it back when it is needed.

Each busy model has a claim on an equal share of the KV room, and may borrow what the others do not
use. A single sequence can need more than a share, and two such could block each other for ever. So
one model at a time that cannot run at all is favoured: it may take anything, until it has finished
a request.
"""

import time
from collections.abc import Collection, Sequence

from ebbtide.engine_core.hosting.background import Task
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.memory.pages import Ledger

_IDLE_REASON = "it is idle, and its memory is needed"


class KvSharing:
    def __init__(self, ledger: Ledger, models: Collection[HostedModel]) -> None:
        """`models` is a live view of the core's."""
        self._ledger = ledger
        self._models = models
        self.favoured: HostedModel | None = None
        self._fair_share = 0
        self._missing = 0  # what the ledger lacked for the model that is stepping
        ledger.on_pressure = self._on_pressure

    @property
    def room(self) -> int:
        """For the weights and the KV of busy models, if all the others gave up theirs."""
        return self._ledger.available + sum(
            _elastic_bytes(model) + model.charged_bytes for model in self._models
        )

    def before_step(self, model: HostedModel, running: Sequence[HostedModel]) -> None:
        """`running` are the models that are loaded and busy, this one among them."""
        self._missing = 0
        if len(running) == 1 or model.needs.static_blocks:
            self._fair_share = 0
            model.blocks.set_share(None)
            return
        room = self.room - sum(each.needs.loaded_bytes for each in running)
        self._fair_share = room // len(running)
        claimed = sum(self._claim(other) for other in running if other is not model)
        model.blocks.set_share(None if model is self.favoured else max(room - claimed, 0))

    def after_step(self, model: HostedModel, finished_one: bool) -> None:
        """A model that was refused memory below its share gets it from those above theirs."""
        if finished_one and model is self.favoured:
            self.favoured = None
        if not self._missing or model.blocks.live_bytes >= self._fair_share:
            return
        wanted = self._ledger.available + self._missing
        for other in self._by_kv_held(sparing=model):
            while (
                self._ledger.available < wanted
                and other.engine.num_running > 1
                and other.blocks.live_bytes > self._fair_share
                and other.engine.preempt_one()
            ):
                pass

    def help_stalled(self, model: HostedModel) -> bool:
        """For a model that could run nothing. Returns whether it is worth stepping again."""
        if self.favoured is not None and not (self.favoured.loaded and self.favoured.has_requests):
            self.favoured = None
        if self.favoured is None:
            stalled = (each for each in self._models if each.loaded and each.lacks_memory)
            busy = [each for each in stalled if each.has_requests]
            self.favoured = min(busy, key=lambda each: each.waiting_since, default=None)
            return model is self.favoured
        return model is self.favoured and self._give_up_one(sparing=model)

    def make_room(self, num_bytes: int, sparing: HostedModel | None = None) -> None:
        """Gives up what it must until `num_bytes` are available, or there is nothing left."""
        while self._ledger.available < num_bytes and self._give_up_one(sparing):
            pass

    def making_room(self, num_bytes: int) -> Task[None]:
        """`make_room` for a caller that can wait while idle models are unloaded."""
        while self._ledger.available < num_bytes:
            if not self._give_back_borrowed():
                if (idle := _longest_idle(self._models)) is None:
                    break
                yield from idle.unloading(_IDLE_REASON)
        self.make_room(num_bytes)

    def _claim(self, model: HostedModel) -> int:
        held = model.blocks.live_bytes
        growth = 2 * sum(layout.page_bytes for layout in model.needs.layouts)
        if model is self.favoured:
            return held + growth
        return (
            self._fair_share if model.engine.num_waiting else min(self._fair_share, held + growth)
        )

    def _give_up_one(self, sparing: HostedModel | None) -> bool:
        """The ledger itself gives up spare and cached pages. This is what comes after them."""
        if self._give_back_borrowed() or self._unload_idle(self._models):
            return True
        holders = self._by_kv_held(sparing)
        # A model's last sequence goes last: without it that model makes no progress.
        holders.sort(key=lambda model: model.engine.num_running <= 1)
        if any(model.engine.preempt_one() for model in holders):
            return True
        before = self._ledger.available
        for model in self._models:
            model.engine.drop_swapped()  # frees memory only where swap is on tmpfs
        if self._ledger.available > before:
            return True
        others = [model for model in self._models if model.loaded and model is not sparing]
        if others:
            max(others, key=lambda model: model.waiting_since).evict("its memory is needed")
        return bool(others)

    def _by_kv_held(self, sparing: HostedModel | None) -> list[HostedModel]:
        holders = (each for each in self._models if each is not sparing and _elastic_bytes(each))
        return sorted(holders, key=_elastic_bytes, reverse=True)

    def _on_pressure(self, missing: int) -> bool:
        if self._give_back_borrowed():
            return True
        now = time.monotonic()
        if self._unload_idle([model for model in self._models if not model.lingers(now)]):
            return True
        self._missing = missing
        return False

    def _give_back_borrowed(self) -> bool:
        """An idle encoding of an image, vision tower or adapter."""
        borrowers = (each for model in self._models for each in (model.images, model.adapters))
        return any(each.give_back() for each in borrowers if each is not None)

    def _unload_idle(self, models: Collection[HostedModel]) -> bool:
        if (idle := _longest_idle(models)) is not None:
            idle.evict(_IDLE_REASON)
        return idle is not None


def _longest_idle(models: Collection[HostedModel]) -> HostedModel | None:
    idle = (model for model in models if model.loaded and not model.engine.has_work)
    return min(idle, key=lambda model: model.last_used, default=None)


def _elastic_bytes(model: HostedModel) -> int:
    """The live KV that preemption would give back to the ledger."""
    return 0 if model.needs.static_blocks else model.blocks.live_bytes
