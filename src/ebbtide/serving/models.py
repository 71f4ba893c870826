"""A served model on this side of the engine: its names, its tokenizer and its statistics."""

import itertools
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.messages import FileCheck, ResolvedModel
from ebbtide.metrics.engine import EngineStats
from ebbtide.serving.adapters import ServedAdapters
from ebbtide.serving.inputs.processor import InputProcessor
from ebbtide.serving.pooling.processor import PoolingProcessor
from ebbtide.serving.request_stats import RequestStats
from ebbtide.serving.tasks import tasks_of
from ebbtide.tokenizer.tokenizer import Tokenizer, load_tokenizer
from ebbtide.types.errors import EngineDeadError, InvalidRequestError, OverloadedError
from ebbtide.weights.content import Stamps, current_stamps
from ebbtide.weights.files import ModelFiles, locate_again, locate_model, stamps_of_tokenizer

_MOST_LISTED = 20


class UnknownModelError(InvalidRequestError):
    """No served model, or no adapter, has the name."""


class NoModelError(UnknownModelError):
    """The engine has no model for a request. One may yet be found on disk."""

    def __init__(self, name: str | None, served: str) -> None:
        missing = (name or "")[:200]
        super().__init__(
            f"the model {missing!r} does not exist. This server has {served}.", "model"
        )
        self.name = name


def listed_names(names: Collection[str]) -> str:
    listed = ", ".join(map(repr, itertools.islice(names, _MOST_LISTED))) or "no model"
    return listed + (", and more that /v1/models lists" if len(names) > _MOST_LISTED else "")


@dataclass(frozen=True)
class ModelText:
    """What can be loaded while the engine is still loading the weights."""

    files: ModelFiles
    tokenizer: Tokenizer | None
    stamps: Stamps  # of the files that these were read from


def load_text(settings: EngineSettings, files: ModelFiles | None = None) -> ModelText:
    files = files or locate_model(settings.model, with_weights=False)
    stamps = files.stamps | stamps_of_tokenizer(files, settings.text.tokenizer)
    return ModelText(files, load_tokenizer(files, settings), stamps)


class ServedModel:
    def __init__(self, text: ModelText, resolved: ResolvedModel, text_version: int = 0) -> None:
        settings, limits = resolved.settings, resolved.limits
        self.limits = limits
        self.files = text.files
        self.stamps = text.stamps
        self.text_version = text_version
        self.settings = settings
        self.names = settings.names
        self.name = self.names[0]  # in replies, in metrics and to the engine
        if limits.pooling is not None and text.tokenizer is not None:
            # Only the engine knows whether a template that several models share is meant for it.
            text.tokenizer.set_chat_settings(settings.text)
        self.tasks = tasks_of(limits.pooling)
        self.inputs = InputProcessor(text.tokenizer, text.files, limits, settings)
        self.adapters = ServedAdapters(settings, resolved.adapters)
        self.created = int(time.time())
        self.stats = RequestStats(limits.max_model_len)
        self.num_open_sequences = 0
        self.num_open_requests = 0
        self.is_on_demand = False  # it was added by a request, and may be removed while idle
        self.last_asked = time.monotonic()
        self.removed = False
        self.replaced = False  # by another of this class, made of the model's new files

    @cached_property
    def pooling(self) -> PoolingProcessor:
        """For a model whose tasks are not "generate"."""
        return PoolingProcessor(self.inputs.tokenizer, self.limits, self.settings.text)

    def check_is_current(self) -> None:
        """For a request that was made for this model, and is about to be sent."""
        if self.removed and not self.is_on_demand:
            raise InvalidRequestError(f"the model {self.name!r} has just been removed.", "model")
        if self.replaced or self.removed:
            raise EngineDeadError(f"{self.name} has just been replaced. Send the request again.")

    def changed_stamps(self, engine_version: int) -> Stamps | None:
        """None if neither the files nor the engine's `text_version` call for a `check_files`."""
        stamps = current_stamps(self.stamps)
        return None if (stamps, engine_version) == (self.stamps, self.text_version) else stamps

    def after_check(self, check: FileCheck, stamps: Stamps) -> "ServedModel":
        """This model, or a new one if the engine has taken up files with another tokenizer."""
        if check.text_version == self.text_version:
            if check.is_current:
                self.stamps = stamps
            return self
        files = locate_again(self.files, self.settings.model, with_weights=False)
        new = ServedModel(load_text(self.settings, files), check.model, check.text_version)
        new.stats, new.adapters, new.is_on_demand = self.stats, self.adapters, self.is_on_demand
        return new

    def queue_weight(self, num_sequences: int, limit: int) -> int:
        """Raises OverloadedError if the queue is full.

        Its last eighth is kept for single sequences. No request counts for over half of the rest.
        """
        room = limit if num_sequences == 1 else limit - limit // 8
        weight = min(num_sequences, (room + 1) // 2)
        if self.num_open_sequences + weight > room:
            raise OverloadedError(
                f"the queue is full: {self.name} has {self.num_open_sequences:,} sequences open, "
                f"and --max-num-queued-reqs is {limit:,}. Retry shortly."
            )
        return weight

    def running_and_waiting(self, engine: EngineStats) -> tuple[int, int]:
        """The engine's figures may be a step old, and leave out those not yet sent to it."""
        return engine.num_running, max(
            self.num_open_requests - engine.num_running, engine.num_waiting
        )
