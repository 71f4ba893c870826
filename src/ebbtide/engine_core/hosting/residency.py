"""Decides whose weights are loaded when not all the busy models' fit: they take turns.

A turn is long beside what it took to begin, which is the load and the first tokens. At its end a
model starts nothing new and finishes what runs; what is still running after as long again is
preempted. Models get their turn in the order in which they began to wait. A model that runs dry for
a moment keeps its turn.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ebbtide.engine_core.hosting.background import Lane
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.hosting.kv_sharing import KvSharing

LEAST_TURN_SECONDS = 2.0
_TURN_PER_START = 5  # so that at most a fifth of the time goes to beginning turns


@dataclass(slots=True)
class _Turn:
    start: float
    seconds: float = math.inf  # known once the model has made progress
    draining_since: float | None = None


class Residency:
    def __init__(self, sharing: KvSharing, models: Collection[HostedModel], loads: Lane) -> None:
        """`models` is a live view of the core's."""
        self._sharing = sharing
        self._models = models
        self._loads = loads
        self._turns: dict[str, _Turn] = {}  # by model

    def begin_turn(self, model: HostedModel, now: float) -> None:
        """For a model that is about to be loaded, or was idle until now."""
        self._turns[model.name] = _Turn(now)
        model.engine.admitting = model.loaded

    def note_progress(self, model: HostedModel, now: float) -> None:
        turn = self._turns[model.name]
        if turn.seconds == math.inf:
            turn.seconds = max(LEAST_TURN_SECONDS, _TURN_PER_START * (now - turn.start))

    def forget(self, model: HostedModel) -> None:
        self._turns.pop(model.name, None)

    def next_to_load(self, busy: Sequence[HostedModel], now: float) -> HostedModel | None:
        """The model that has waited longest, once the turns that are in its way have ended."""
        running = [model for model in busy if model.loaded]
        running += [model for model in self._models if model.lingers(now)]
        waiting = [model for model in busy if not (model.loaded or self._loads.is_busy)]
        first = min(waiting, key=lambda model: model.waiting_since, default=None)
        while first is not None and running and not self.fit_together([first, *running]):
            leaving = min(running, key=lambda model: self._turns[model.name].start)
            running.remove(leaving)
            if not self._end_turn(leaving, now):
                first = None
        for model in running:
            model.engine.admitting = True
            self._turns[model.name].draining_since = None
        if first is not None:
            self.begin_turn(first, now)
        return first

    def fit_together(self, models: Sequence[HostedModel]) -> bool:
        needed = 0
        for model in models:
            # Loading beside a favoured sequence that may yet need the room would only be undone.
            favoured = model is self._sharing.favoured and not model.needs.static_blocks
            needed += model.needs.loaded_bytes
            needed += model.needs.sequence_bytes if favoured else model.needs.working_bytes
            needed += model.images.wanted_bytes if model.images else 0
        return needed <= self._sharing.room

    def _end_turn(self, model: HostedModel, now: float) -> bool:
        """Returns whether the model has been unloaded."""
        turn = self._turns[model.name]
        if now < turn.start + turn.seconds:
            return False
        if turn.draining_since is None:
            turn.draining_since = now
            model.engine.admitting = False
        # A prompt's blocks outlast a turn, but an image would be encoded from its start in each.
        is_encoding = model.images is not None and model.images.is_in_use
        if model.engine.num_running and (is_encoding or now < turn.draining_since + turn.seconds):
            return False
        self._loads.start(model.unloading("it is another model's turn"))
        return not self._loads.is_busy
