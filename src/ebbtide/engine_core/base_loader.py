"""What the loaders of generating and of pooling models share, and what the core asks of either."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ebbtide.backends.interface import Backend, Hardware
from ebbtide.config.choices import Choice, derived, values_of, with_values
from ebbtide.config.engine import EngineSettings
from ebbtide.config.model import ModelSettings
from ebbtide.config.speculation import Speculation
from ebbtide.engine_core.hosting.background import Background
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.memory.fitting import Candidate
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.memory.plan import MemoryPlan
from ebbtide.weights.content import Stamps
from ebbtide.weights.dtype import choose_dtype
from ebbtide.weights.files import ModelFiles, stamps_of_tokenizer
from ebbtide.weights.gguf.notices import growth_notices
from ebbtide.weights.watch import FileWatch, have_same_content

logger = logging.getLogger(__name__)

_TOKENIZER_KEYS = ("model_type", "tokenizer_class")  # of config.json; they can choose its class


def notice_widening(files: ModelFiles, settings: ModelSettings, hardware: Hardware) -> None:
    if files.gguf is not None:
        for notice in growth_notices(files.gguf, settings, hardware.grouped_bits):
            logger.warning("%s", notice)


class Loader(ABC):
    """A model that has been checked, and can be sized without reading a weight."""

    speculation: Speculation | None = None

    def __init__(
        self, backend: Backend[Any], name: str, settings: EngineSettings, files: ModelFiles
    ) -> None:
        self.backend = backend
        self.name = name
        self.settings = self._given_settings = settings
        self.choices: dict[str, Choice] = {}
        self._files = files
        self._tokenizer_stamps = stamps_of_tokenizer(files, settings.text.tokenizer)
        notice_widening(files, settings.model, backend.hardware)

    def choose(self, choices: Mapping[str, Choice]) -> None:
        """The model is sized and built with these from here on."""
        self.choices = {**self.choices, **choices}
        self.settings = with_values(self._given_settings, values_of(self.choices))

    @abstractmethod
    def apply_preset(self, plan: MemoryPlan) -> None:
        """Its settings name one. `plan` is the one that the model is to join."""

    @abstractmethod
    def sized(self) -> "Loader":
        """Does the slow part of planning ahead of time: laying out the weights and the step."""

    @abstractmethod
    def renewed(self) -> "Loader":
        """The same model, made of what its files hold now."""

    @property
    @abstractmethod
    def candidate(self) -> Candidate: ...

    @abstractmethod
    def size(self, context: int, token_budget: int | None = None) -> ModelNeeds: ...

    @abstractmethod
    def build(
        self, needs: ModelNeeds, final: EngineSettings, ledger: Ledger, background: Background
    ) -> HostedModel:
        """Loads no weights."""

    def reads_text_like(self, earlier: "Loader") -> bool:
        """Whether its tokenizer, templates, end tokens and sampling defaults are the same."""
        own, other = self._files, earlier._files
        return (
            own.end_token_ids == other.end_token_ids
            and own.sampling_defaults == other.sampling_defaults
            and all(own.config.get(key) == other.config.get(key) for key in _TOKENIZER_KEYS)
            and have_same_content(earlier._tokenizer_stamps, self._tokenizer_stamps)
        )

    def _defaults(self, settings: EngineSettings) -> dict[str, Choice]:
        hardware = self.backend.hardware
        defaults = hardware.defaults(settings)
        if settings.model.dtype == "auto":
            choice = choose_dtype(self._files, settings.model)
            is_at_risk = choice.value == "float16" and hardware.rounds_activations
            if is_at_risk and not self._fits_float16():
                choice = derived("bfloat16", "this architecture's activations can overflow float16")
            defaults["dtype"] = choice
        return defaults

    @abstractmethod
    def _fits_float16(self) -> bool:
        """Whether the model's activations do."""

    def _watch_files(self) -> FileWatch:
        return FileWatch(self._stamps(), self._weight_files())

    def _stamps(self) -> Stamps:
        return self._files.stamps | self._tokenizer_stamps

    def _weight_files(self) -> tuple[Path, ...]:
        return self._files.weight_files
