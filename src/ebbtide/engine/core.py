"""All the models of a process, under one memory budget and on one thread pool."""

import gc
import logging
import struct
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Self

from ebbtide.config.engine import EngineSettings
from ebbtide.engine.hosting import housekeeping
from ebbtide.engine.hosting.budget import Budget
from ebbtide.engine.hosting.dispatch import Dispatcher
from ebbtide.engine.hosting.hosted_model import HostedModel
from ebbtide.engine.hosting.reloading import Reloader
from ebbtide.engine.loader import ModelLoader, check_split, open_backend
from ebbtide.engine.messages import FileCheck, ResolvedModel
from ebbtide.engine.resolution import Resolution, fit, resolve
from ebbtide.memory.plan import MemoryPlan
from ebbtide.metrics.core import CoreStats
from ebbtide.metrics.gc_monitor import GCMonitor
from ebbtide.metrics.profiling import Profiler, trace_folder
from ebbtide.models.build import fetch_model
from ebbtide.platform.system import HostLimits, resident_bytes
from ebbtide.request import AdapterRef, EngineRequest, StepOutputs, Vocabulary
from ebbtide.types.errors import EngineDeadError, InvalidRequestError, ModelLoadError, SettingsError
from ebbtide.types.sizes import MIB
from ebbtide.types.step import StepInterrupted
from ebbtide.weights import content
from ebbtide.weights.files import ModelFiles, locate_model

logger = logging.getLogger(__name__)

SLEEP_MODES = ("abort", "wait", "keep")
WAKE_TAGS = ("weights", "kv_cache", "scheduling")
# The most that a model's disk tier gets to write the prefixes that are about to leave memory.
_FLUSH_SECONDS, _FLUSH_SECONDS_WHILE_SERVING = 10.0, 0.25


class EngineCore:
    """Call it from one thread at a time. A client reaches its public methods by their names."""

    def __init__(
        self,
        settings: EngineSettings,
        *,
        serving: bool = False,
        interactive: bool | None = None,
        limits: HostLimits | None = None,
    ) -> None:
        """Takes the process's settings from those of any model, and holds no model yet.

        With `serving`, the limit also covers an HTTP process and the requests that it holds. An
        `interactive` engine, as a serving one is by default, lets no caller hold up another.
        """
        self._interactive = serving if interactive is None else interactive
        self._closed = False
        self._models: dict[str, HostedModel] = {}
        self._loaders: dict[str, ModelLoader] = {}  # by model
        self._follows_files = True
        models = self._models.values()
        self._backend = backend = open_backend(settings, owns_process=serving)
        try:
            host = backend.limits(limits or HostLimits())
            plan = backend.hardware.memory_plan(settings.budget, host.memory(), serving)
            with backend.placement.bound():  # the ledger's thread touches pages first
                self.budget = Budget(plan, host, models)
        except BaseException:
            self._backend.close()
            raise
        self._reloader = Reloader(self._rebuild, self._load_if_it_fits)
        self._dispatcher = Dispatcher(self.budget.sharing, models, self._reloader.load)
        self._housekeeper = housekeeping.Housekeeper(self.budget.ledger, models)
        self._next_housekeeping = 0.0
        self._asleep: set[str] = set()  # of WAKE_TAGS
        # While open requests are waited for: the level of the sleep to come, and later arrivals.
        self._coming_sleep: int | None = None
        self._sleep_settled: Future[None] = Future()
        self._held: dict[int, tuple[HostedModel, EngineRequest]] = {}
        self._gc_monitor = GCMonitor(in_users_process=not serving)
        self.profiler: Profiler | None = None

    @classmethod
    def for_models(
        cls, models: Sequence[EngineSettings], *, serving: bool = False, interactive: bool = False
    ) -> Self:
        """It holds none of them yet."""
        if models[0].parallel.tensor_parallel_size > 1:
            for settings in models:  # before any rank is started, or any weight downloaded
                check_split(settings, locate_model(settings.model, with_weights=False))
        return cls(models[0], serving=serving, interactive=interactive)

    @property
    def plan(self) -> MemoryPlan:
        return self.budget.plan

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

    def add_models(
        self, models: Mapping[str, tuple[EngineSettings, ModelFiles]]
    ) -> dict[str, ResolvedModel]:
        """Plans the models together, logs the plan, and loads the weights that fit.

        Raises SettingsError or ModelLoadError, and then none has been added.
        """
        self._check_open()
        for name in models.keys() & self._models.keys():
            raise SettingsError(f"a model named {name!r} is served already. Choose another name.")
        self._add([ModelLoader(self._backend, name, *models[name]) for name in models], load=True)
        gc.freeze()
        return {name: self._models[name].resolved for name in models}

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

    def check_files(self, name: str) -> FileCheck:
        """Follows the model's files now, unless it is loaded or asleep."""
        if not (self._model(name).loaded or self._asleep):
            self._reloader.check(self._models[name])
        model = self._models[name]
        return FileCheck(model.files.is_untouched, model.text_version, model.resolved)

    def check_adapter(self, name: str, ref: AdapterRef) -> None:
        """Comes before a LoRA adapter's first request. Raises ModelLoadError. It loads nothing."""
        model = self._model(name)
        assert model.adapters is not None
        spare_bytes = self.plan.kv_bytes_alone(model.needs) - model.needs.least_kv_bytes
        model.adapters.check(ref, spare_bytes)

    def pin_files(self) -> None:
        """From here on a model whose files have changed fails to load, and is not replaced."""
        self._follows_files = False

    def remove_model(self, name: str) -> None:
        """The next step reports its open requests as finished with "abort"."""
        self._discard(self._model(name), _FLUSH_SECONDS_WHILE_SERVING)
        self.budget.remove(name)
        del self._loaders[name]
        gc.unfreeze()  # or its cycles would stay for good
        gc.collect()
        gc.freeze()

    def add(self, name: str, request: EngineRequest) -> None:
        if refusal := self._model(name).text_refusal:
            raise EngineDeadError(refusal)
        if self._coming_sleep is None:
            self._dispatcher.add(self._model(name), request)
        else:
            self._held[request.request_id] = (self._model(name), request)

    def add_unless_asleep(self, name: str, requests: Sequence[EngineRequest]) -> None:
        """For a caller that blocks, and so could never wake the engine."""
        if self._asleep:
            raise InvalidRequestError("This LLM is asleep. Call wake_up() first.")
        for request in requests:
            self.add(name, request)

    def abort(self, request_id: int) -> None:
        """Does nothing for a request that is not open."""
        if request_id in self._held:
            self._dispatcher.add(*self._held.pop(request_id))
        for model in self._models.values():
            model.engine.abort(request_id)
            if model.engine.has_work and (self._asleep or not model.loaded):
                self._dispatcher.outputs += model.take_aborts()

    @property
    def has_work(self) -> bool:
        """Requests that wait for `wake_up` do not count."""
        if self._dispatcher.outputs or self._coming_sleep is not None:
            return True
        return not self._asleep and any(each.engine.has_work for each in self._models.values())

    def step(self) -> list[StepOutputs]:
        """Runs one step of the model whose turn it is, loading it first if need be."""
        dispatcher = self._dispatcher
        if not self._asleep:
            with suppress(StepInterrupted):
                dispatcher.step()
        if self._coming_sleep is not None:
            self.sleep(self._coming_sleep, "wait")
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
                if not model.loaded and (model.failure or not self._asleep):
                    self._reloader.poll(model)
            self.budget.charge_overrun()
            self._backend.keep_up()
        return self._next_housekeeping - now

    def sleep(self, level: int = 1, mode: str = "abort") -> Future[None]:
        """Level 0 pauses; 1 and 2 also give back the weights and the KV. New requests wait.

        Open requests are aborted, waited for, or kept until `wake_up`, as `mode` says. Waiting
        does not block: go on stepping. The result is done when it sleeps, or is woken before.
        """
        if level not in (0, 1, 2):
            raise InvalidRequestError(f"level is {level!r}; it must be 0, 1 or 2.", "level")
        if mode not in SLEEP_MODES:
            raise InvalidRequestError(f"mode is {mode!r}; it must be abort, wait or keep.", "mode")
        models = self._models.values()
        if mode == "wait" and not self._asleep and any(each.has_requests for each in models):
            self._coming_sleep = level
            return self._sleep_settled
        settled = self._sleep_settled
        self._stop_holding()
        for model in models:
            if mode == "abort":
                model.engine.abort_all()
            self._dispatcher.outputs += model.take_aborts()
            if level:
                model.drop_kv(_FLUSH_SECONDS)
                model.unload()
        self._asleep |= {"weights", "kv_cache"} if level else {"scheduling"}
        logger.info("Asleep at level %d", level)
        return settled

    def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        """Takes back what `tags` name, or everything. Returns whether all is awake and at work."""
        for tag in tags or ():
            if tag not in WAKE_TAGS:
                message = f"tags has {tag!r}; each must be one of {', '.join(WAKE_TAGS)}."
                raise InvalidRequestError(message, "tags")
        self._stop_holding()
        waking = self._asleep & set(tags or WAKE_TAGS)
        self._asleep -= waking
        try:
            self._wake(waking)
        except BaseException:
            self._asleep |= waking
            raise
        if waking and self._asleep <= {"scheduling"}:
            self._asleep.clear()
            logger.info("Awake")
        return not self._asleep

    @property
    def is_sleeping(self) -> bool:
        return bool(self._asleep)

    def set_memory_limit(self, limit: int | float) -> int:
        """Takes what `parse_memory_limit` gives, and returns bytes. Raises SettingsError."""
        return self.budget.set_limit(limit)

    def stats(self) -> CoreStats:
        return CoreStats(
            limit=self.plan.limit,
            charged=self.budget.ledger.used,
            shared_memory=self.budget.shared_memory(),
            sleeping=self.is_sleeping,
            gc_pauses=self._gc_monitor.pauses.copy(),
            models={
                name: model.stats(self.plan.kv_bytes_alone(model.needs))
                for name, model in self._models.items()
            },
        )

    def reset_prefix_cache(self) -> bool:
        """Always succeeds: running requests keep their blocks, and add nothing to the cache."""
        for model in self._models.values():
            model.engine.reset_prefix_cache()
        return True

    def start_profile(self, prefix: str | None = None) -> None:
        if self.profiler is not None:
            raise InvalidRequestError("a profile is being recorded already. Stop it first.")
        self.profiler = Profiler(prefix)
        for name, model in self._models.items():
            model.engine.start_profile(self.profiler, name)

    def stop_profile(self, directory: str, output_times: bytes = b"") -> tuple[str, str]:
        """Returns the trace's path, and the table of where the time went.

        `output_times` are the starts and ends of another process's work on outputs, as pairs of
        int64. A folder that is refused leaves the profile on.
        """
        if self.profiler is None:
            raise InvalidRequestError("no profile is being recorded. Start one first.")
        folder = trace_folder(directory)
        profiler, self.profiler = self.profiler, None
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
        self._closed = True
        for model in list(self._models.values()):
            self._discard(model, _FLUSH_SECONDS)
        self._loaders.clear()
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

    def _wake(self, parts: set[str]) -> None:
        """A model that cannot be loaded keeps the engine asleep only if no other can answer."""
        models = self._models.values()
        if "kv_cache" in parts:
            for model in models:
                # The plan keeps the room of a static cache for it.
                if not model.blocks.wake():
                    raise SettingsError(f"there is no room for the KV cache of {model.name}.")
        if "weights" in parts:
            for model in [each for each in models if not each.loaded]:
                self._reloader.load_if_it_fits(model)
            failures = [model.failure for model in models if model.failure]
            if failures and len(failures) == len(models):
                raise ModelLoadError(failures[0])

    def _add(self, loaders: Sequence[ModelLoader], *, load: bool) -> None:
        host = self.budget.host.memory()
        resolution = resolve(loaders, self.plan, host, interactive=self._interactive)
        while not self._try_to_add(loaders, resolution, load):
            logger.info("Planning again: the trial run took more memory than was estimated")
            resolution = fit(loaders, self.plan, host, interactive=self._interactive)
        self._loaders |= {loader.name: loader for loader in loaders}

    def _rebuild(self, old: HostedModel) -> HostedModel:
        """Plans an unloaded model anew from its files. If this raises, it is still in its place."""
        name, plan = old.name, self.plan
        if not (self._follows_files or old.files.has_same_content()):
            raise ModelLoadError("its files have changed, and all answers must be of one model.")
        loader = self._loaders[name].renewed()
        same_text = loader.reads_text_like(self._loaders[name])
        logger.info("Reading %s anew from its files. Its cached prefixes are dropped.", name)
        old.needs_rebuild = True
        old.drop_kv()
        del self._models[name]
        self.budget.remove(name)
        try:
            self._add([loader], load=False)
        except BaseException:
            self._models[name] = old
            self.budget.adopt(plan)
            raise
        new, dispatcher = self._models[name], self._dispatcher
        self._release_held(old)
        dispatcher.outputs += old.take_aborts()
        requests = new.succeed(old, same_text)
        dispatcher.fail_requests(old, f"the files of {name} have changed. Send the request again.")
        old.close()
        for request in requests:
            dispatcher.add(new, request)
        return new

    def _try_to_add(
        self, loaders: Sequence[ModelLoader], resolution: Resolution, load: bool
    ) -> bool:
        """Returns False if they must be planned again, now that their sizes have been measured."""
        with ExitStack() as undo:
            undo.callback(self.budget.adopt, self.plan)
            self.budget.adopt(resolution.plan)
            added, planned = [], self.plan.models[len(self._models) :]
            for loader, needs, settings in zip(loaders, planned, resolution.settings, strict=True):
                if needs.static_blocks:
                    self.budget.sharing.make_room(needs.least_kv_bytes)
                model = self._models[needs.name] = loader.build(needs, settings, self.budget.ledger)
                undo.callback(self._discard, model)
                added.append((model, loader.size))
            if self._backend.hardware.has_trial_run and not self.budget.try_out(added):
                return False
            for line in self.plan.table() + self.plan.cache_sizes():
                logger.info("%s", line)
            for model, _ in added:
                if "weights" in self._asleep:
                    model.unload()
                if "kv_cache" in self._asleep:
                    model.drop_kv()
                if self.profiler is not None:
                    model.engine.start_profile(self.profiler, model.name)
            if load:
                for model, _ in added:
                    for ref in model.resolved.adapters:
                        self.check_adapter(model.name, ref)
                    self._load_if_it_fits(model)
            undo.pop_all()
            return True

    def _load_if_it_fits(self, model: HostedModel) -> None:
        """Otherwise it is loaded when a request asks for it."""
        if model.loaded or "weights" in self._asleep:
            return
        loaded = (each for each in self._models.values() if each.loaded)
        needed = model.needs.loaded_bytes + model.needs.working_bytes
        needed += sum(each.needs.working_bytes for each in loaded)
        if needed <= self.budget.ledger.available:
            model.load()

    def _stop_holding(self) -> None:
        self._coming_sleep = None
        for model, request in self._held.values():
            self._dispatcher.add(model, request)
        self._held.clear()
        settled, self._sleep_settled = self._sleep_settled, Future()
        settled.set_result(None)

    def _release_held(self, model: HostedModel) -> None:
        for request_id in [key for key, (owner, _) in self._held.items() if owner is model]:
            self._dispatcher.add(*self._held.pop(request_id))

    def _discard(self, model: HostedModel, flush_seconds: float = 0.0) -> None:
        self._release_held(model)
        model.engine.abort_all()
        self._dispatcher.outputs += model.take_aborts()
        self._dispatcher.forget(model)
        model.close(flush_seconds)
        del self._models[model.name]
