"""Loads models again from whatever their files hold by then, and knows which cannot answer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from ebbtide.engine_core.hosting.background import Task, aside
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.hosting.kv_sharing import KvSharing
from ebbtide.types.errors import EbbtideError
from ebbtide.weights.content import Stamps

logger = logging.getLogger(__name__)

LOAD_ERRORS = (EbbtideError, OSError, MemoryError)
# A load may also fail for a passing reason, so it is tried again even if no file changes.
FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 15.0
_REST_PER_ATTEMPT = 20  # so that slow attempts take a twentieth of the time at most


@dataclass(slots=True)
class _Sighting:
    stamps: Stamps
    pause: float  # seconds, after the next attempt
    next_attempt: float = 0.0  # on `time.monotonic`


class Reloader:
    def __init__(
        self,
        rebuild: Callable[[HostedModel], Task[HostedModel]],
        load_if_it_fits: Callable[[HostedModel], Task[None]],
        sharing: KvSharing,
    ) -> None:
        """`rebuild` puts a model made of the present files in the given one's place, or raises."""
        self._rebuild = rebuild
        self._load_if_it_fits = load_if_it_fits
        self._sharing = sharing
        self._sightings: dict[str, _Sighting] = {}  # by model

    def loading(self, model: HostedModel) -> Task[None]:
        """It is this model's turn. One that takes its place must wait for a turn of its own."""

        def load(current: HostedModel) -> Task[None]:
            if current is model:
                yield from self._sharing.making_room(model.needs.loaded_bytes)
                yield from model.loading()

        return self._attempt(model, load)

    def loading_if_it_fits(self, model: HostedModel) -> Task[None]:
        return self._attempt(model, self._load_if_it_fits)

    def checking(self, model: HostedModel) -> Task[None]:
        """Follows an unloaded model's files. Only a failed model is loaded, as proof."""
        return self._attempt(model, self._load_if_it_fits if model.failure else None)

    def polling(self, model: HostedModel) -> Task[None]:
        """`checking`, once changed files have been left alone since the last poll."""
        if model.failure is None and model.files.is_untouched:
            self._sightings.pop(model.name, None)
            return
        stamps, seen = model.files.look(), self._sightings.get(model.name)
        if seen is None or seen.stamps != stamps:
            self._sightings[model.name] = _Sighting(stamps, FIRST_RETRY_SECONDS)
        elif (start := time.monotonic()) >= seen.next_attempt:
            yield from self.checking(model)
            now = time.monotonic()
            seen.next_attempt = now + max(seen.pause, _REST_PER_ATTEMPT * (now - start))
            seen.pause = min(2 * seen.pause, _LONGEST_RETRY_SECONDS)

    def _attempt(
        self, model: HostedModel, then: Callable[[HostedModel], Task[None]] | None
    ) -> Task[None]:
        """What goes wrong becomes the model's `failure`. An earlier one stands until the end."""
        earlier = model.failure
        try:
            if model.needs_rebuild or not (yield from aside(model.files.has_same_content)):
                model = yield from self._rebuild(model)
                model.failure = earlier
            if then is not None:
                yield from then(model)
            model.failure = None
            if model.loaded and not model.files.is_untouched:
                yield from model.unloading("its files changed while they were read")
        except LOAD_ERRORS as error:
            model.failure = f"cannot load {model.name} again: {error}"
            if model.failure != earlier:
                logger.error("Cannot load %s again: %s", model.name, error)
