"""Checks, sizes and builds what drafts for a model: a draft model, or its own MTP head."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from ebbtide.backends.interface import Backend, KvMemory, StepShape
from ebbtide.config.engine import EngineSettings
from ebbtide.config.scheduler import SchedulerSettings
from ebbtide.config.speculation import Speculation
from ebbtide.engine_core.base_loader import notice_widening
from ebbtide.engine_core.disk_cache.attaching import attach_disk
from ebbtide.engine_core.disk_cache.key import KvOrigin
from ebbtide.engine_core.step_costs import nominal_costs
from ebbtide.kv_cache.drafting import DraftingBlockManager
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.memory.disk_store import disk_store_bytes
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.models.build import build_model, outline_model
from ebbtide.ops import Model, ModelRunner
from ebbtide.ops.trace import count_weights
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.scheduler.spec_decode.draft_model import CatchUp, ModelDrafter
from ebbtide.scheduler.spec_decode.mtp import MtpDrafter
from ebbtide.types.drafts import DraftModelShape
from ebbtide.types.errors import SettingsError
from ebbtide.weights.draft_vocabulary import check_same_vocabulary
from ebbtide.weights.files import ModelFiles, locate_again, locate_model

# Of a prompt, for each of the target's steps. A bound on their time may allow fewer.
_MOST_TOKENS_A_STEP = 512


class DraftLoader:
    """A draft model that has been checked against its target. It runs whole, on rank 0."""

    def __init__(
        self,
        backend: Backend[ModelRunner],
        speculation: Speculation,
        target_settings: EngineSettings,
        target_files: ModelFiles,
        target_vocab_size: int,
        earlier: ModelFiles | None = None,
    ) -> None:
        """`earlier` are the draft's files as they were last found."""
        model_settings = speculation.draft_settings(target_settings.model)
        scheduler = replace(target_settings.scheduler, preemption_mode="recompute")
        self._settings = replace(target_settings, model=model_settings, scheduler=scheduler)
        self._backend = backend
        self._speculation = speculation
        self._target_vocab_size = target_vocab_size

        # A draft that is refused, or only planned for, has no weights downloaded.
        locate = partial(locate_again, earlier) if earlier else locate_model
        files = locate(model_settings, with_weights=False)
        vocab_size = outline_model(files, model_settings).vocab_size
        check_same_vocabulary(target_files, target_vocab_size, files, vocab_size)
        if target_files.weight_files:
            files = locate(model_settings, with_weights=True)
        self.files = files
        self._model = build_model(files, model_settings)
        notice_widening(files, model_settings, backend.hardware)
        self.specs = tuple(self._model.cache_specs)
        self.token_budget = min(_MOST_TOKENS_A_STEP, scheduler.max_num_batched_tokens or 1 << 30)
        shape = StepShape(
            max_tokens=self.token_budget,
            max_slots=scheduler.max_num_seqs,
            block_size=self._settings.cache.block_size,
            max_top_logprobs=0,
        )
        self.runner = self._make_runner(shape)

    def added_to(self, needs: ModelNeeds, block_table_bytes: int) -> ModelNeeds:
        """`block_table_bytes` is for one cache group. The table of tokens is the target's."""
        host_tables = len(self._model.kv_specs) * block_table_bytes
        own = self._backend.footprint(self.runner, needs.context, host_tables)
        return replace(
            needs,
            max_chunk=needs.max_chunk + 2 * self._speculation.max_draft,
            specs=needs.specs + self.specs,
            layouts=needs.layouts + own.layouts,
            weights=needs.weights + own.weights,
            draft_weights=own.weights,
            scratch={**needs.scratch, "draft scratch": sum(own.scratch.values())},
            tables=needs.tables + own.tables,
            disk_cache=needs.disk_cache + disk_store_bytes(needs.cache, own.layouts),
            on_host=Counter(needs.on_host) + Counter(own.on_host),
        )

    def open_cache(self, needs: ModelNeeds, ledger: Ledger) -> KvMemory:
        """`needs` are those of both models."""
        own = needs.only_groups(slice(-len(self.specs), None))
        return self._backend.open_cache(self.runner, own, self._settings, ledger)

    def attach_disk(self, blocks: BlockManager, kv: KvMemory, needs: ModelNeeds) -> None:
        """`blocks` and `kv` are the draft's own."""
        model, settings, hardware = self._model, self._settings, self._backend.hardware
        origin = KvOrigin(model, self.files, settings.model, hardware, settings.cache.block_size)
        machine = hardware.machine(model.has_float16)
        times = StepTimes(nominal_costs(model, needs.draft_weights, machine))
        attach_disk(blocks, kv.disk, origin, times)

    def drafter(
        self, blocks: DraftingBlockManager, needs: ModelNeeds, scheduler: SchedulerSettings
    ) -> ModelDrafter:
        model, speculation = self._model, self._speculation
        context = model.max_position_embeddings
        shape = DraftModelShape(
            context=min(context, speculation.max_model_len or context),
            token_budget=self.token_budget,
            vocab_size=model.vocab_size,
            lacks_ids=model.vocab_size < self._target_vocab_size,
            relative_size=needs.draft_weights / (needs.weights - needs.draft_weights),
        )
        self.runner.set_known_tokens(np.ones(self._target_vocab_size, np.bool_))
        catch_up = None
        if scheduler.bounds_step_time:
            machine = self._backend.hardware.machine(model.has_float16)
            costs = nominal_costs(model, needs.draft_weights, machine)
            catch_up = CatchUp(StepTimes(costs), scheduler.target_step_seconds or 0)
        return ModelDrafter(self.runner, blocks, shape, speculation.max_draft, catch_up=catch_up)

    def _make_runner(self, shape: StepShape) -> ModelRunner:
        """A draft changes no answer, so by default its weights are rounded if the backend can.

        Eight bits halve the time of a pass, and guess as well as sixteen.
        """
        if self._speculation.quantization is None:
            rounded = replace(self._settings.model, quantization="int8")
            with suppress(SettingsError):
                settings = replace(self._settings, model=rounded)
                runner = self._backend.runner(self._model, settings, shape)
                self._settings = settings
                return runner
        return self._backend.runner(self._model, self._settings, shape)


def mtp_drafter(
    model: Model,
    runner: ModelRunner,
    blocks: BlockManager,
    speculation: Speculation,
    needs: ModelNeeds,
) -> MtpDrafter:
    (_, of_head), (_, of_model) = count_weights(model.mtp_ops), count_weights(model.ops)
    shape = DraftModelShape(
        context=speculation.max_model_len or needs.context,
        token_budget=needs.token_budget,
        vocab_size=model.vocab_size,
        lacks_ids=False,
        relative_size=of_head / of_model,
    )
    return MtpDrafter(runner, blocks, shape, speculation.max_draft)
