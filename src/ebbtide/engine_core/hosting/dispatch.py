"""Chooses the model for each step, so that busy models get equal time, and runs it."""

import logging
import time
from collections.abc import Callable, Collection, Sequence

from ebbtide.engine_core.hosting.background import Lane, Task
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.hosting.kv_sharing import KvSharing
from ebbtide.engine_core.hosting.residency import Residency
from ebbtide.request import AnyRequest, StepOutputs
from ebbtide.scheduler.budget.tokens import Neighbours
from ebbtide.types.errors import WeightsReadError

logger = logging.getLogger(__name__)

# Steps in a row in which no model could run, whatever was given up.
_STALLS_BEFORE_REPACKING = 2
_STALLS_BEFORE_FAILING = 500
_STALL_PAUSE_SECONDS = 0.01
_LINGER_PAUSE_SECONDS = 0.001


class Dispatcher:
    def __init__(
        self,
        sharing: KvSharing,
        models: Collection[HostedModel],
        load: Callable[[HostedModel], Task[None]],
        loads: Lane,
    ) -> None:
        """`models` is a live view of the core's. `load` may fail a model, or replace it."""
        self._load = load
        self._loads = loads
        self._sharing = sharing
        self._models = models
        self._residency = Residency(sharing, models, loads)
        self._stalls = 0
        self._compute_floor = 0.0  # the least `compute_seconds` among the models that last ran
        # Outputs wait here, so that none is lost if a later model's step raises.
        self.outputs: list[StepOutputs] = []

    def add(self, model: HostedModel, request: AnyRequest) -> None:
        if not model.has_requests:
            now = model.waiting_since = time.monotonic()
            if not model.lingers(now):
                self._residency.begin_turn(model, now)
        model.add(request)

    def forget(self, model: HostedModel) -> None:
        self._residency.forget(model)

    def has_room_for(self, model: HostedModel) -> bool:
        """Whether it can be loaded without taking memory that a busy model needs."""
        busy = (each for each in self._models if each.loaded and each.has_requests)
        return self._residency.fit_together([model, *busy])

    def fail_requests(self, model: HostedModel, cause: str) -> None:
        model.engine.abort_all(cause)
        self.outputs += model.take_aborts()

    def step(self) -> bool:
        """Returns whether a model ran."""
        busy = []
        for model in self._models:
            if model.has_requests:
                busy.append(model)
            elif model.engine.has_work:
                self.outputs += model.take_aborts()
        if len(busy) == 1 and busy[0].loaded and busy[0].engine.admitting:
            running = busy
        else:
            running = self._choose_running(busy)
        for model in running:
            # Another's step may have unloaded it.
            if model.loaded and self._run(model, running):
                self._stalls = 0
                return True
        # A model that is being loaded or unloaded holds memory that none can take until then.
        is_stuck = all(model.lacks_memory for model in running if model.loaded)
        if running and is_stuck and not self._loads.is_busy:
            self._unstall(running)
        elif busy and not self.outputs:
            # For something that is being read, or the turn is a model's that may get a request.
            time.sleep(_LINGER_PAUSE_SECONDS)
        return False

    def _choose_running(self, busy: Sequence[HostedModel]) -> list[HostedModel]:
        """Starts a load if a model's turn has come. Returns those that can run, neediest first."""
        model = self._residency.next_to_load(busy, time.monotonic())
        if model is not None:
            self._loads.start(self.loading(model))
        running = [model for model in busy if model.loaded]
        for model in running:
            # Time spent idle or waiting for memory earns no right to hold up the others later.
            model.compute_seconds = max(model.compute_seconds, self._compute_floor)
        return sorted(running, key=lambda model: model.compute_seconds)

    def loading(self, model: HostedModel) -> Task[None]:
        yield from self._load(model)
        for failed in self._models:
            if failed.name == model.name and failed.failure is not None:
                self.fail_requests(failed, failed.failure)

    def _run(self, model: HostedModel, running: Sequence[HostedModel]) -> bool:
        """Returns False if the model got no memory to run in, or waits for the disk."""
        self._step(model, running)
        while model.lacks_memory and self._sharing.help_stalled(model):
            self._step(model, [each for each in running if each.loaded])
        return not (model.engine.stalled or model.engine.awaits_disk)

    def _step(self, model: HostedModel, running: Sequence[HostedModel]) -> None:
        self._sharing.before_step(model, running)
        others = [each.engine for each in running if each is not model]
        num_prefilling = sum(engine.is_prefilling for engine in others)
        any_decodes = any(engine.is_decoding for engine in others)
        model.engine.set_neighbours(Neighbours(num_prefilling, any_decodes))
        model.is_tidy = model.has_expired = False
        start = time.monotonic()
        try:
            outputs = model.step()
        except WeightsReadError as error:  # which has ended its open requests
            logger.error("%s cannot go on: %s", model.name, error)
            model.evict("its next request loads it again")
            outputs = model.step()
        now = model.last_used = time.monotonic()
        if not model.engine.stalled:
            self._compute_floor = max(self._compute_floor, model.compute_seconds)
            model.compute_seconds += now - start
        if outputs.finished:
            model.waiting_since = now
        if len(outputs.token_ids) or outputs.finished or outputs.started or outputs.pooled:
            self._residency.note_progress(model, now)
        if outputs.has_updates:
            self.outputs.append(outputs)
        self._sharing.after_step(model, bool(outputs.finished))

    def _unstall(self, running: Sequence[HostedModel]) -> None:
        """The plan leaves room for any one sequence, but its blocks may lie on too many pages."""
        self._stalls += 1
        if self._stalls == _STALLS_BEFORE_REPACKING:
            for model in running:
                model.engine.preempt_all()
                model.engine.drop_swapped()
                model.blocks.drop_cached()
        elif self._stalls == _STALLS_BEFORE_FAILING:
            self._stalls = 0
            model = self._sharing.favoured or running[0]
            logger.error("No memory could be found for the requests of %s", model.name)
            model.engine.abort_all("no memory could be found for this request")
        elif self._stalls > _STALLS_BEFORE_REPACKING:
            time.sleep(_STALL_PAUSE_SECONDS)
