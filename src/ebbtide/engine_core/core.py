"""All the models of a process, under one memory budget and on one thread pool."""

import gc
import struct
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from ebbtide.backends.device import Device
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.device_choice import choose_device
from ebbtide.engine_core.disk_cache.clearing import awaiting_deletion
from ebbtide.engine_core.hosting import housekeeping
from ebbtide.engine_core.hosting.background import (
    Background,
    Eventually,
    Lane,
    Task,
    aside,
    at_once,
    run_now,
)
from ebbtide.engine_core.hosting.budget import Budget
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.hosting.sleep import check_sleep, parts_to_wake
from ebbtide.engine_core.loader import check_split, open_backend
from ebbtide.engine_core.messages import FileCheck, ResolvedModel
from ebbtide.engine_core.model_manager import ModelManager
from ebbtide.memory.plan import MemoryPlan
from ebbtide.metrics.core import CoreStats
from ebbtide.metrics.gc_monitor import GCMonitor
from ebbtide.metrics.profiling import Profiler, trace_folder
from ebbtide.models.build import fetch_model
from ebbtide.platform.system import HostLimits, resident_bytes
from ebbtide.request import AdapterRef, AnyRequest, StepOutputs, Vocabulary
from ebbtide.types.errors import (
    EngineDeadError,
    InvalidRequestError,
    ModelLoadError,
    OverloadedError,
)
from ebbtide.types.sizes import MIB
from ebbtide.types.step import StepInterrupted
from ebbtide.weights import content
from ebbtide.weights.files import ModelFiles, locate_model

_WAIT_SECONDS = 0.01  # for work in the background, before commands are looked for again


class EngineCore:
    """Call it from one thread at a time. A client reaches its public methods by their names.

    An interactive engine loads and unloads in the background, one model at a time. What has to wait
    for that returns a future, which a later `step` settles.
    """

    def __init__(
        self,
        settings: EngineSettings,
        *,
        serving: bool = False,
        interactive: bool | None = None,
        limits: HostLimits | None = None,
        device: Device | None = None,
    ) -> None:
        """Takes the process's settings from those of any model, and holds no model yet.

        With `serving`, the limit also covers an HTTP process and the requests that it holds. An
        `interactive` engine, as a serving one is by default, lets no caller hold up another.
        """
        interactive = serving if interactive is None else interactive
        self._closed = False
        self._models: dict[str, HostedModel] = {}
        models = self._models.values()
        device = device or choose_device(settings, [settings])
        self._backend = backend = open_backend(settings, device, owns_process=serving)
        try:
            host = backend.limits(limits or HostLimits())
            plan = backend.hardware.memory_plan(settings.budget, host.memory(), serving)
            with backend.placement.bound():  # the ledger's thread touches pages first
                self.budget = Budget(plan, host, models)
        except BaseException:
            self._backend.close()
            raise
        # A trial run measures the whole device, so no step may run beside it.
        self._background = Background(interactive and not backend.hardware.has_trial_run)
        self._loads = Lane(self._background)  # and all else that changes the models or the plan
        self._adapter_checks = Lane(self._background)
        self._deletions = Lane(self._background)
        self._manager = ModelManager(
            self._models,
            backend,
            self.budget,
            self._background,
            self._loads,
            interactive=interactive,
        )
        self._dispatcher = self._manager.dispatcher
        self._reloader = self._manager.reloader
        self._sleep = self._manager.sleep
        self._housekeeper = housekeeping.Housekeeper(self.budget.ledger, models, self._loads)
        self._next_housekeeping = 0.0
        self._gc_monitor = GCMonitor(in_users_process=not serving)
        self.only_waits = False  # the last step had nothing to do until background work ends

    @classmethod
    def for_models(
        cls,
        models: Sequence[EngineSettings],
        process: EngineSettings | None = None,
        *,
        serving: bool = False,
        interactive: bool = False,
    ) -> Self:
        """It holds none of them yet. `process` has its settings, if there is no model to."""
        process = process or models[0]
        if process.parallel.tensor_parallel_size > 1:
            for settings in models:  # before any rank is started, or any weight downloaded
                check_split(settings, locate_model(settings.model, with_weights=False))
        device = choose_device(process, models)
        return cls(process, serving=serving, interactive=interactive, device=device)

    @property
    def plan(self) -> MemoryPlan:
        return self.budget.plan

    @property
    def profiler(self) -> Profiler | None:
        return self._manager.profiler

    @property
    def progress(self) -> int:
        """Keeps changing during a long step or load. Any thread may read it."""
        return self._backend.progress + resident_bytes() // MIB + content.hashed_mib

    def set_interrupted(self, value: bool) -> None:
        """While set, a step gives up at once and aborts its model's requests. For any thread."""
        self._backend.set_interrupted(value)

    def add_model(
        self, name: str, settings: EngineSettings, files: ModelFiles | None = None
    ) -> ResolvedModel:
        return self.add_models({name: (settings, files or fetch_model(settings.model))})[name]

    def add_model_between_steps(
        self, name: str, settings: EngineSettings, removable: Sequence[str] | None = None
    ) -> Eventually[ResolvedModel]:
        """`add_model` for an engine that is at work.

        `removable` is given for a model that a request has asked for. That never raises the limit,
        and fails with OverloadedError if it needs some of those models to go.
        """

        def adding() -> Task[ResolvedModel]:
            files = yield from aside(partial(fetch_model, settings.model))
            if removable is not None:
                self.budget.adopt(replace(self.plan, may_raise_limit=False))
            self._check_open()
            added = yield from self._manager.adding({name: (settings, files)}, removable or ())
            return added[name]

        return self._loads.start(adding())

    def add_models(
        self, models: Mapping[str, tuple[EngineSettings, ModelFiles]]
    ) -> dict[str, ResolvedModel]:
        """Plans the models together, logs the plan, and loads the weights that fit.

        Raises SettingsError or ModelLoadError, and then none has been added.
        """
        self._loads.finish()
        self._check_open()
        return run_now(self._manager.adding(models))

    def set_vocabulary(self, name: str, vocabulary: Vocabulary, text_version: int = 0) -> None:
        """Comes before the model's first request, unless it has no tokenizer.

        When the `text_version` in its statistics has risen, requests are refused until this call.
        """
        self._model(name).set_vocabulary(vocabulary, text_version)
        gc.freeze()

    def text_version(self, name: str) -> int:
        """For any thread. It is 0 while the model is being rebuilt."""
        model = self._models.get(name)
        return 0 if model is None else model.text_version

    def check_files(self, name: str) -> Eventually[FileCheck]:
        """Follows the model's files now, unless it is loaded or asleep."""

        def checking() -> Task[FileCheck]:
            if not (self._model(name).loaded or self._sleep.parts):
                yield from self._reloader.checking(self._models[name])
            model = self._models[name]
            return FileCheck(model.files.is_untouched, model.text_version, model.resolved)

        return run_now(checking()) if self._model(name).loaded else self._loads.start(checking())

    def check_adapter(self, name: str, ref: AdapterRef) -> Eventually[None]:
        """Comes before a LoRA adapter's first request. Raises ModelLoadError. It loads nothing."""
        return self._adapter_checks.start(self._manager.checking_adapter(self._model(name), ref))

    def pin_files(self) -> None:
        """From here on a model whose files have changed fails to load, and is not replaced."""
        self._manager.follows_files = False

    def load_model(self, name: str) -> Eventually[None]:
        """Ahead of its next request. Idle models make room for it, and busy ones do not."""

        def loading() -> Task[None]:
            model = self._model(name)
            if self.is_sleeping:
                raise InvalidRequestError("the server is asleep. Wake it up first.")
            if model.loaded:
                return
            if not self._dispatcher.has_room_for(model):
                raise OverloadedError(
                    f"{name} does not fit beside the models that are busy. A request to it would "
                    "wait for its turn."
                )
            yield from self._dispatcher.loading(model)
            if failure := self._models[name].failure:
                raise ModelLoadError(failure)

        return self._loads.start(loading())

    def unload_model(self, name: str) -> Eventually[None]:
        """Its cached prefixes stay, and its next request loads it again."""

        def unloading() -> Task[None]:
            model = self._model(name)
            if model.has_requests:
                message = f"{name} has open requests, which would load it again at once."
                raise InvalidRequestError(message, "model")
            yield from model.unloading("an administrator asked for it")

        return self._loads.start(unloading())

    def remove_model(self, name: str) -> Eventually[None]:
        """The next step reports its open requests as finished with "abort"."""

        def removing() -> Task[None]:
            yield from self._manager.removing(self._model(name))
            gc.unfreeze()  # or its cycles would stay for good
            gc.collect()
            gc.freeze()

        return self._loads.start(removing())

    def add(self, name: str, request: AnyRequest) -> None:
        if refusal := self._model(name).text_refusal:
            raise EngineDeadError(refusal)
        self._model(name).check_kind(request)
        self._sleep.add(self._model(name), request)

    def add_unless_asleep(self, name: str, requests: Sequence[AnyRequest]) -> None:
        """For a caller that blocks, and so could never wake the engine."""
        if self.is_sleeping:
            raise InvalidRequestError("This LLM is asleep. Call wake_up() first.")
        for request in requests:
            self.add(name, request)

    def abort(self, request_id: int) -> None:
        """Does nothing for a request that is not open."""
        self._sleep.release(request_id)
        for model in self._models.values():
            model.engine.abort(request_id)
            if model.engine.has_work and (self.is_sleeping or not model.loaded):
                self._dispatcher.outputs += model.take_aborts()

    @property
    def has_work(self) -> bool:
        """Requests that wait for `wake_up` do not count."""
        if self._dispatcher.outputs or self._background.busy_lanes:
            return True
        if self._sleep.coming_level is not None:
            return True
        return not self.is_sleeping and any(each.engine.has_work for each in self._models.values())

    def step(self) -> list[StepOutputs]:
        """Runs one step of the model whose turn it is, and starts to load one that is needed."""
        dispatcher, background, has_run = self._dispatcher, self._background, False
        background.poll()
        if not self.is_sleeping:
            with suppress(StepInterrupted):
                has_run = dispatcher.step()
        self.only_waits = bool(background.busy_lanes) and not (has_run or dispatcher.outputs)
        if self.only_waits:
            background.has_news.wait(_WAIT_SECONDS)
        if self._sleep.coming_level is not None and not self._loads.is_busy:
            self._sleep.begin(self._sleep.coming_level, "wait")
        if time.monotonic() >= self._next_housekeeping:
            self.maintain()
        outputs, dispatcher.outputs = dispatcher.outputs, []
        return outputs

    def maintain(self) -> float:
        """Gives back idle memory. Returns the seconds until it is next worth calling.

        `step` calls it when it is due; call it while there is no work.
        """
        now = time.monotonic()
        if now >= self._next_housekeeping:
            self._next_housekeeping = now + housekeeping.INTERVAL_SECONDS
            self._housekeeper.run(now, self._backend.shortage(self.budget.host))
            for model in list(self._models.values()):
                # Asleep, the memory is someone else's, and the files may be half written.
                may_read = model.failure or not self.is_sleeping
                if may_read and not model.loaded and not self._loads.is_busy:
                    self._loads.start(self._reloader.polling(model))
            self.budget.charge_overrun()
            self._backend.keep_up()
        return self._next_housekeeping - now

    def sleep(self, level: int = 1, mode: str = "abort") -> Eventually[Future[None]]:
        """Level 0 pauses; 1 and 2 also give back the weights and the KV. New requests wait.

        Open requests are aborted, waited for, or kept until `wake_up`, as `mode` says. Waiting
        does not block: go on stepping. The result is done when it sleeps, or is woken before.
        """
        check_sleep(level, mode)
        return self._loads.start(at_once(partial(self._sleep.begin, level, mode)))

    def wake_up(self, tags: Sequence[str] | None = None) -> Eventually[bool]:
        """Takes back what `tags` name, or everything. Returns whether all is awake and at work."""
        return self._loads.start(self._sleep.waking(parts_to_wake(tags)))

    @property
    def is_sleeping(self) -> bool:
        return bool(self._sleep.parts)

    def set_memory_limit(self, limit: int | float) -> Eventually[int]:
        """Takes what `parse_memory_limit` gives, and returns bytes. Raises SettingsError."""
        return self._loads.start(at_once(partial(self.budget.set_limit, limit)))

    def stats(self) -> CoreStats:
        return CoreStats(
            limit=self.plan.limit,
            charged=self.budget.ledger.used,
            shared_memory=self.budget.shared_memory(),
            device=self._backend.hardware.device,
            sleeping=self.is_sleeping,
            gc_pauses=self._gc_monitor.pauses.copy(),
            models={
                name: model.stats(self.plan.kv_bytes_alone(model.needs))
                for name, model in self._models.items()
            },
        )

    def reset_prefix_cache(self) -> Eventually[bool]:
        """Always succeeds: running requests keep their blocks, and add nothing to the cache."""
        for model in self._models.values():
            model.engine.reset_prefix_cache()
        return self._deletions.start(awaiting_deletion(self._models.values()))

    def start_profile(self, prefix: str | None = None) -> None:
        if self.profiler is not None:
            raise InvalidRequestError("a profile is being recorded already. Stop it first.")
        self._manager.profiler = profiler = Profiler(prefix)
        for name, model in self._models.items():
            model.engine.start_profile(profiler, name)

    def stop_profile(self, directory: str, output_times: bytes = b"") -> tuple[str, str]:
        """Returns the trace's path, and the table of where the time went.

        `output_times` are the starts and ends of another process's work on outputs, as pairs of
        int64. A folder that is refused leaves the profile on.
        """
        if self.profiler is None:
            raise InvalidRequestError("no profile is being recorded. Start one first.")
        folder = trace_folder(directory)
        profiler, self._manager.profiler = self.profiler, None
        profiler.close()  # or gathering the spans would count as pauses
        for start_ns, end_ns in struct.iter_unpack("qq", output_times):
            profiler.add("render and send", start_ns, end_ns)
        for model in self._models.values():
            model.engine.stop_profile()
        report = profiler.finish(folder)
        return str(report.path), report.table

    def close(self) -> None:
        """Gives everything back. Safe to repeat."""
        if self._closed:
            return
        self._background.finish()
        self._closed = True
        self._manager.close()
        if self.profiler is not None:
            self.profiler.close()
        self.budget.ledger.on_pressure = None
        self.budget.ledger.close()
        self._gc_monitor.close()
        self._backend.close()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineDeadError("the engine has been closed.")

    def _model(self, name: str) -> HostedModel:
        self._check_open()
        if name not in self._models:
            raise InvalidRequestError(f"the model {name!r} is not served here.", "model")
        return self._models[name]
