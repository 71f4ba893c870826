"""Adds, replaces and removes an engine's models, and keeps the memory plan in step with them."""

import gc
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from ebbtide.backends.interface import Backend
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.base_loader import Loader
from ebbtide.engine_core.hosting.background import Background, Lane, Task, aside
from ebbtide.engine_core.hosting.budget import Budget
from ebbtide.engine_core.hosting.dispatch import Dispatcher
from ebbtide.engine_core.hosting.hosted_model import (
    FLUSH_SECONDS,
    FLUSH_SECONDS_WHILE_SERVING,
    HostedModel,
)
from ebbtide.engine_core.hosting.reloading import Reloader
from ebbtide.engine_core.hosting.sleep import Sleep
from ebbtide.engine_core.loader import loader_for
from ebbtide.engine_core.messages import ResolvedModel
from ebbtide.engine_core.resolution import Resolution, fit, is_crowded_out, resolve
from ebbtide.metrics.profiling import Profiler
from ebbtide.request import AdapterRef
from ebbtide.types.errors import (
    ModelLoadError,
    OverloadedError,
    SettingsError,
)
from ebbtide.weights.files import ModelFiles

logger = logging.getLogger(__name__)


class ModelManager:
    """Only it changes `models`. Its tasks must not overlap, so they run in the lane of loads."""

    def __init__(
        self,
        models: dict[str, HostedModel],
        backend: Backend[Any],
        budget: Budget,
        background: Background,
        loads: Lane,
        *,
        interactive: bool,
    ) -> None:
        self.models = models
        self.follows_files = True  # a model whose files have changed is replaced
        self.profiler: Profiler | None = None  # a model that is added joins its profile
        self._loaders: dict[str, Loader] = {}  # by model
        self._backend = backend
        self._budget = budget
        self._background = background
        self._interactive = interactive
        self.reloader = Reloader(self._rebuilding, self._loading_if_it_fits, budget.sharing)
        self.dispatcher = Dispatcher(budget.sharing, models.values(), self.reloader.loading, loads)
        self.sleep = Sleep(self.dispatcher, models.values(), self.reloader.loading_if_it_fits)

    def adding(
        self, models: Mapping[str, tuple[EngineSettings, ModelFiles]], removable: Sequence[str] = ()
    ) -> Task[dict[str, ResolvedModel]]:
        for name in models.keys() & self.models.keys():
            raise SettingsError(f"a model named {name!r} is served already. Choose another name.")
        loaders = yield from aside(
            lambda: [loader_for(self._backend, name, *models[name]).sized() for name in models]
        )
        if removable and is_crowded_out(
            loaders, self._budget.plan, removable, self._budget.host.memory()
        ):
            raise OverloadedError("other models hold the memory that it needs.")
        with ExitStack() as undo:
            undo.callback(self._budget.adopt, self._budget.plan)
            self._add(loaders)
            added = [self.models[name] for name in models]
            for model in added:
                undo.callback(self._loaders.pop, model.name)
                undo.callback(self._discard, model)
            for model in added:
                for ref in model.resolved.adapters:
                    yield from self.checking_adapter(model, ref)
                yield from self._loading_if_it_fits(model)
            undo.pop_all()
        gc.freeze()
        return {model.name: model.resolved for model in added}

    def checking_adapter(self, model: HostedModel, ref: AdapterRef) -> Task[None]:
        assert model.adapters is not None
        spare_bytes = self._budget.plan.kv_bytes_alone(model.needs) - model.needs.least_kv_bytes
        return aside(partial(model.adapters.check, ref, spare_bytes))

    def removing(self, model: HostedModel) -> Task[None]:
        name = model.name
        self._abort_all(model)
        model.forget_files()
        yield from model.unloading()
        self._discard(model, FLUSH_SECONDS_WHILE_SERVING)
        self._budget.remove(name)
        del self._loaders[name]

    def close(self) -> None:
        for model in list(self.models.values()):
            self._discard(model, FLUSH_SECONDS)
        self._loaders.clear()

    def _add(self, loaders: Sequence[Loader]) -> None:
        host = self._budget.host.memory()
        resolution = resolve(loaders, self._budget.plan, host, interactive=self._interactive)
        while not self._try_to_add(loaders, resolution):
            logger.info("Planning again: the trial run took more memory than was estimated")
            resolution = fit(loaders, self._budget.plan, host, interactive=self._interactive)
        self._loaders |= {loader.name: loader for loader in loaders}

    def _rebuilding(self, old: HostedModel) -> Task[HostedModel]:
        """Plans an unloaded model anew from its files. If this raises, it is still in its place."""
        name, earlier = old.name, self._loaders[old.name]
        if not (self.follows_files or (yield from aside(old.files.has_same_content))):
            raise ModelLoadError("its files have changed, and all answers must be of one model.")
        loader = yield from aside(lambda: earlier.renewed().sized())
        same_text = yield from aside(partial(loader.reads_text_like, earlier))
        plan = self._budget.plan
        logger.info("Reading %s anew from its files. Its cached prefixes are dropped.", name)
        old.needs_rebuild = True
        old.drop_kv()
        del self.models[name]
        self._budget.remove(name)
        try:
            self._add([loader])
        except BaseException:
            self.models[name] = old
            self._budget.adopt(plan)
            raise
        new, dispatcher = self.models[name], self.dispatcher
        self.sleep.release_all(old)
        dispatcher.outputs += old.take_aborts()
        requests = new.succeed(old, same_text)
        dispatcher.fail_requests(old, f"the files of {name} have changed. Send the request again.")
        old.close()
        for request in requests:
            dispatcher.add(new, request)
        return new

    def _try_to_add(self, loaders: Sequence[Loader], resolution: Resolution) -> bool:
        """Returns False if they must be planned again, now that their sizes have been measured."""
        with ExitStack() as undo:
            undo.callback(self._budget.adopt, self._budget.plan)
            self._budget.adopt(resolution.plan)
            added, planned = [], self._budget.plan.models[len(self.models) :]
            for loader, needs, settings in zip(loaders, planned, resolution.settings, strict=True):
                if needs.static_blocks:
                    self._budget.sharing.make_room(needs.least_kv_bytes)
                model = loader.build(needs, settings, self._budget.ledger, self._background)
                self.models[needs.name] = model
                if model.images is not None:
                    model.images.room = partial(self._budget.sure_room, needs.name)
                    model.images.host_room = self._budget.host_room_for_images
                undo.callback(self._discard, model)
                added.append((model, loader.size))
            if self._backend.hardware.has_trial_run and not self._budget.try_out(added):
                return False
            for line in self._budget.plan.table() + self._budget.plan.cache_sizes():
                logger.info("%s", line)
            for model, _ in added:
                if "weights" in self.sleep.parts:
                    model.unload()
                if "kv_cache" in self.sleep.parts:
                    model.drop_kv()
                if self.profiler is not None:
                    model.engine.start_profile(self.profiler, model.name)
            undo.pop_all()
            return True

    def _loading_if_it_fits(self, model: HostedModel) -> Task[None]:
        """Otherwise it is loaded when a request asks for it."""
        if model.loaded or "weights" in self.sleep.parts:
            return
        loaded = (each for each in self.models.values() if each.loaded)
        needed = model.needs.loaded_bytes + model.needs.working_bytes
        needed += sum(each.needs.working_bytes for each in loaded)
        if needed <= self._budget.ledger.available:
            yield from model.loading()

    def _abort_all(self, model: HostedModel) -> None:
        self.sleep.release_all(model)
        model.engine.abort_all()
        self.dispatcher.outputs += model.take_aborts()

    def _discard(self, model: HostedModel, flush_seconds: float = 0.0) -> None:
        self._abort_all(model)
        self.dispatcher.forget(model)
        model.close(flush_seconds)
        del self.models[model.name]
