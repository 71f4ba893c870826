"""Which parts of an engine are asleep, and the requests that wait while it is about to be."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future

from ebbtide.engine_core.hosting.background import Task
from ebbtide.engine_core.hosting.dispatch import Dispatcher
from ebbtide.engine_core.hosting.hosted_model import FLUSH_SECONDS, HostedModel
from ebbtide.request import AnyRequest
from ebbtide.types.errors import InvalidRequestError, ModelLoadError, SettingsError

logger = logging.getLogger(__name__)

SLEEP_MODES = ("abort", "wait", "keep")
WAKE_TAGS = ("weights", "kv_cache", "scheduling")


def check_sleep(level: int, mode: str) -> None:
    if level not in (0, 1, 2):
        raise InvalidRequestError(f"level is {level!r}; it must be 0, 1 or 2.", "level")
    if mode not in SLEEP_MODES:
        raise InvalidRequestError(f"mode is {mode!r}; it must be abort, wait or keep.", "mode")


def parts_to_wake(tags: Sequence[str] | None) -> set[str]:
    for tag in tags or ():
        if tag not in WAKE_TAGS:
            message = f"tags has {tag!r}; each must be one of {', '.join(WAKE_TAGS)}."
            raise InvalidRequestError(message, "tags")
    return set(tags or WAKE_TAGS)


class Sleep:
    def __init__(
        self,
        dispatcher: Dispatcher,
        models: Collection[HostedModel],
        load_if_it_fits: Callable[[HostedModel], Task[None]],
    ) -> None:
        """`models` is a live view of the core's. `load_if_it_fits` may fail a model."""
        self.parts: set[str] = set()  # of WAKE_TAGS, that are asleep
        self.coming_level: int | None = None  # while open requests are waited for
        self._dispatcher = dispatcher
        self._models = models
        self._load_if_it_fits = load_if_it_fits
        self._settled: Future[None] = Future()
        self._held: dict[int, tuple[HostedModel, AnyRequest]] = {}

    def add(self, model: HostedModel, request: AnyRequest) -> None:
        """Passes the request on, or holds it if it would put off a sleep."""
        if self.coming_level is None:
            self._dispatcher.add(model, request)
        else:
            self._held[request.request_id] = (model, request)

    def release(self, request_id: int) -> None:
        if request_id in self._held:
            self._dispatcher.add(*self._held.pop(request_id))

    def release_all(self, model: HostedModel) -> None:
        for request_id in [key for key, (owner, _) in self._held.items() if owner is model]:
            self.release(request_id)

    def begin(self, level: int, mode: str) -> Future[None]:
        """No model may be loading. If it has to wait, call it again after each step."""
        if mode == "wait" and not self.parts and any(each.has_requests for each in self._models):
            self.coming_level = level
            return self._settled
        settled = self._settled
        self._stop_holding()
        for model in self._models:
            if mode == "abort":
                model.engine.abort_all()
            self._dispatcher.outputs += model.take_aborts()
            if level:
                model.drop_kv(FLUSH_SECONDS)
                model.unload()
        self.parts |= {"weights", "kv_cache"} if level else {"scheduling"}
        logger.info("Asleep at level %d", level)
        return settled

    def waking(self, parts: set[str]) -> Task[bool]:
        """Returns whether all is awake. Each model goes to work as soon as it is loaded."""
        self._stop_holding()
        before, waking = self.parts, self.parts & parts
        self.parts = before - waking
        if waking and self.parts <= {"scheduling"}:
            self.parts = set()
        try:
            yield from self._taking_back(waking)
        except BaseException:
            self.parts = before
            raise
        if waking and not self.parts:
            logger.info("Awake")
        return not self.parts

    def _taking_back(self, parts: set[str]) -> Task[None]:
        """A model that cannot be loaded keeps the engine asleep only if no other can answer."""
        if "kv_cache" in parts:
            for model in self._models:
                # The plan keeps the room of a static cache for it.
                if not model.blocks.wake():
                    raise SettingsError(f"there is no room for the KV cache of {model.name}.")
        if "weights" in parts:
            for model in [each for each in self._models if not each.loaded]:
                yield from self._load_if_it_fits(model)
            failures = [model.failure for model in self._models if model.failure]
            if failures and len(failures) == len(self._models):
                raise ModelLoadError(failures[0])

    def _stop_holding(self) -> None:
        self.coming_level = None
        for request_id in list(self._held):
            self.release(request_id)
        settled, self._settled = self._settled, Future()
        settled.set_result(None)
