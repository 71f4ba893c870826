"""Loads models again from whatever their files hold by then, and knows which cannot answer."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from ebbtide.engine.hosting.hosted_model import HostedModel
from ebbtide.types.errors import EbbtideError
from ebbtide.weights.content import Stamps

logger = logging.getLogger(__name__)

LOAD_ERRORS = (EbbtideError, OSError, MemoryError)
# A load may also fail for a passing reason, so it is tried again even if no file changes.
FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1.0, 15.0
_REST_PER_ATTEMPT = 20  # so that slow attempts take a twentieth of the engine's time at most


@dataclass(slots=True)
class _Sighting:
    stamps: Stamps
    pause: float  # seconds, after the next attempt
    next_attempt: float = 0.0  # on `time.monotonic`


class Reloader:
    def __init__(
        self,
        rebuild: Callable[[HostedModel], HostedModel],
        load_if_it_fits: Callable[[HostedModel], None],
    ) -> None:
        """`rebuild` puts a model made of the present files in the given one's place, or raises."""
        self._rebuild = rebuild
        self._load_if_it_fits = load_if_it_fits
        self._sightings: dict[str, _Sighting] = {}  # by model

    def load(self, model: HostedModel) -> None:
        """The caller has made room for it. A model that takes its place must ask for room anew."""
        self._attempt(model, lambda current: current.load() if current is model else None)

    def load_if_it_fits(self, model: HostedModel) -> None:
        self._attempt(model, self._load_if_it_fits)

    def check(self, model: HostedModel) -> None:
        """Follows an unloaded model's files. Only a failed model is loaded, as proof."""
        self._attempt(model, self._load_if_it_fits if model.failure else lambda _: None)

    def poll(self, model: HostedModel) -> None:
        """`check`, once changed files have been left alone since the last poll."""
        if model.failure is None and model.files.is_untouched:
            self._sightings.pop(model.name, None)
            return
        stamps, seen = model.files.look(), self._sightings.get(model.name)
        if seen is None or seen.stamps != stamps:
            self._sightings[model.name] = _Sighting(stamps, FIRST_RETRY_SECONDS)
        elif (start := time.monotonic()) >= seen.next_attempt:
            self.check(model)
            now = time.monotonic()
            seen.next_attempt = now + max(seen.pause, _REST_PER_ATTEMPT * (now - start))
            seen.pause = min(2 * seen.pause, _LONGEST_RETRY_SECONDS)

    def _attempt(self, model: HostedModel, then: Callable[[HostedModel], None]) -> None:
        """What goes wrong becomes the model's `failure`."""
        earlier = model.failure
        try:
            if model.needs_rebuild or not model.files.has_same_content():
                model = self._rebuild(model)
            model.failure = None
            then(model)
            if model.loaded and not model.files.is_untouched:
                model.unload("its files changed while they were read")
        except LOAD_ERRORS as error:
            model.failure = f"cannot load {model.name} again: {error}"
            if model.failure != earlier:
                logger.error("Cannot load %s again: %s", model.name, error)
