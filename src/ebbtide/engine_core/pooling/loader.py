"""Checks and sizes a pooling model, and puts its parts together on a backend."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebbtide.backends.interface import Backend
from ebbtide.config.choices import Choice, derived, values_of, with_values
from ebbtide.config.engine import EngineSettings
from ebbtide.engine_core.base_loader import Loader
from ebbtide.engine_core.hosting.background import Background
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.messages import ResolvedModel
from ebbtide.engine_core.pooling.engine import PoolingEngine
from ebbtide.engine_core.pooling.memory import BorrowedMemory, PassSizes
from ebbtide.engine_core.pooling.settings import set_aside
from ebbtide.memory.fitting import Candidate, Sizer
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.memory.plan import MemoryPlan, tokenizer_bytes
from ebbtide.models.pooling.build import build_pooling_model, read_pooling_spec
from ebbtide.models.pooling.registry import is_pooling
from ebbtide.ops.encoder import EncoderRunner, EncoderShape
from ebbtide.request import ModelLimits
from ebbtide.types.errors import ModelLoadError, SettingsError
from ebbtide.weights.files import ModelFiles, has_unigram_tokenizer, locate_again


class PoolingLoader(Loader):
    def __init__(
        self, backend: Backend[Any], name: str, settings: EngineSettings, files: ModelFiles
    ) -> None:
        super().__init__(backend, name, settings, files)
        choices = set_aside(settings, name)
        choices |= self._defaults(with_values(settings, values_of(choices)))
        choices.pop("kv_cache_memory_bytes", None)
        own = with_values(settings, values_of(choices)).model
        # A context that all of a server's models share is the chat models', and only caps this.
        cap = own.max_model_len if "max_model_len" in settings.shared else None
        asked = None if cap else own.max_model_len
        self.model = model = build_pooling_model(files, replace(own, max_model_len=asked))
        machine = backend.hardware.machine
        is_slower = machine(has_float16=True).flops < machine().flops
        if settings.model.dtype == "auto" and model.encoder.dtype == "float16" and is_slower:
            reason = "this machine multiplies it faster, and vectors hardly change"
            choices["dtype"] = derived("bfloat16", reason)
            self.model = replace(model, encoder=replace(model.encoder, dtype="bfloat16"))
        if asked and asked > model.context:
            raise SettingsError(
                f"max_model_len is {asked:,}, but {name} has positions for only "
                f"{model.context:,} tokens. Lower it."
            )
        self._context = asked or min(model.usual_length, cap or model.context)
        self._context_was_set = bool(asked or cap)
        if cap and cap > self._context:
            reason = "the longest input of this pooling model"
            choices["max_model_len"] = Choice(self._context, "derived", reason, True)
        self._is_unigram = has_unigram_tokenizer(files)
        self.choose(choices)

    def choose(self, choices: Mapping[str, Choice]) -> None:
        super().choose(choices)
        self._runners: dict[int, EncoderRunner] = {}  # by token budget

    def apply_preset(self, plan: MemoryPlan) -> None:
        """A preset decides only whether its steps are bounded in time."""

    def sized(self) -> PoolingLoader:
        self.size(self._context)
        return self

    def renewed(self) -> PoolingLoader:
        settings = self._given_settings
        files = locate_again(self._files, settings.model, with_weights=True)
        if not is_pooling(files, settings.model):
            raise ModelLoadError("its files now hold a model that generates text. Add it anew.")
        return PoolingLoader(self.backend, self.name, settings, files)

    @property
    def candidate(self) -> Candidate:
        smaller = self.backend.hardware.smaller_formats
        formats = {name: each for name, each in smaller.items() if name == "quantization"}
        return Candidate(self.size, self._context, self._context_was_set, formats, self._in_format)

    def _in_format(self, setting: str, number_format: str) -> Sizer:
        variant = copy.copy(self)
        variant.choose({setting: derived(number_format, "it might fit")})
        return variant.size

    def size(self, context: int, token_budget: int | None = None) -> ModelNeeds:
        settings = self.settings
        token_budget = token_budget or settings.scheduler.token_budget(context)
        sizes = self._sizes(token_budget)
        tokenizer = tokenizer_bytes(self.model.vocab_size, self._is_unigram)
        return ModelNeeds(
            name=self.name,
            context=context,
            token_budget=token_budget,
            max_chunk=token_budget,
            cache=settings.cache,
            specs=(),
            layouts=(),
            weights=self._runner(token_budget).weight_bytes,
            scratch={"activations": sizes.planned},
            tables=0,
            tokenizer=0 if settings.text.skip_tokenizer_init else tokenizer,
            longest_pass=sizes.most_beyond_plan(context),
        )

    def build(
        self, needs: ModelNeeds, final: EngineSettings, ledger: Ledger, background: Background
    ) -> HostedModel:
        runner, memory = self._runner(needs.token_budget), BorrowedMemory(ledger, self.name)
        sizes = self._sizes(needs.token_budget)
        engine = PoolingEngine(self.model, runner, sizes, memory, final.scheduler)
        limits = ModelLimits(
            max_model_len=needs.context,
            vocab_size=self.model.vocab_size,
            max_num_seqs=final.scheduler.max_num_seqs,
            max_logprobs=0,
            pooling=self.model.info,
        )
        resolved, files = ResolvedModel(final, limits), self._watch_files()
        return HostedModel(needs, resolved, engine, [runner], memory, files, ledger)

    def _fits_float16(self) -> bool:
        settings = replace(self._given_settings.model, max_model_len=None)
        return read_pooling_spec(self._files, settings)[0].backbone.fits_float16

    def _weight_files(self) -> tuple[Path, ...]:
        return tuple(self.model.encoder.weight_files)

    def _sizes(self, token_budget: int) -> PassSizes:
        max_inputs = self.settings.scheduler.max_num_seqs
        return PassSizes(self._runner(token_budget), self.model.info, token_budget, max_inputs)

    def _runner(self, token_budget: int) -> EncoderRunner:
        if token_budget not in self._runners:
            settings, encoder = self.settings, self.model.encoder
            shape = EncoderShape(max(token_budget, self._context), settings.scheduler.max_num_seqs)
            self._runners[token_budget] = self.backend.local.encoder_runner(
                encoder, settings, shape
            )
        return self._runners[token_budget]
