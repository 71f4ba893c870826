"""Checks and sizes a model, and puts its parts together on a backend."""

from __future__ import annotations

import copy
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ebbtide.backends.device import Device
from ebbtide.backends.interface import Backend, StepShape
from ebbtide.config.choices import Choice, derived, values_of, with_values
from ebbtide.config.engine import EngineSettings
from ebbtide.config.parsing.checking import flag_of, notice
from ebbtide.config.presets import Costs, Room, preset_choices
from ebbtide.engine_core.base_loader import Loader
from ebbtide.engine_core.disk_cache.attaching import attach_disk
from ebbtide.engine_core.disk_cache.key import KvOrigin
from ebbtide.engine_core.drafting import DraftLoader, mtp_drafter
from ebbtide.engine_core.engine import Engine, table_bytes
from ebbtide.engine_core.hosting.adapters import AdapterCache, kept_room
from ebbtide.engine_core.hosting.background import Background
from ebbtide.engine_core.hosting.hosted_model import HostedModel
from ebbtide.engine_core.hosting.images import EncoderCache
from ebbtide.engine_core.hosting.vision import VisionEncoder
from ebbtide.engine_core.messages import ResolvedModel
from ebbtide.engine_core.step_costs import nominal_costs
from ebbtide.kv_cache.drafting import DraftingBlockManager
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.lora.locate import refer_to
from ebbtide.memory.disk_store import disk_store_bytes
from ebbtide.memory.fitting import Candidate, Sizer
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.memory.plan import MemoryPlan, tokenizer_bytes
from ebbtide.models.build import outline_model
from ebbtide.models.lora import LoraFitter
from ebbtide.models.pooling.registry import is_pooling
from ebbtide.models.speculation import build_for_drafts
from ebbtide.ops import ModelRunner
from ebbtide.ops.trace import count_weights
from ebbtide.platform.thread_layout import Role
from ebbtide.request import MAX_BEAM_CANDIDATES, AdapterRef, ModelLimits
from ebbtide.scheduler.budget.step_times import StepTimes
from ebbtide.scheduler.spec_decode.drafter import Drafter
from ebbtide.scheduler.spec_decode.ngrams import NgramDrafter, index_bytes
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.types.cache import RecurrentStateSpec
from ebbtide.types.errors import SettingsError
from ebbtide.types.sizes import GIB
from ebbtide.weights.content import Stamps
from ebbtide.weights.files import ModelFiles, locate_again

logger = logging.getLogger(__name__)


def open_backend(
    settings: EngineSettings,
    device: Device,
    *,
    owns_process: bool = False,
    only_plans: bool = False,
) -> Backend[Any]:
    """The one that all the models of a process share. `only_plans` starts no other rank."""
    parallel = settings.parallel
    if parallel.tensor_parallel_size == 1:
        if parallel.distributed_executor_backend == "ray":
            notice("distributed_executor_backend ray", "tensor_parallel_size is 1")
        role = Role(serving=owns_process or only_plans)  # a plan is for a server
        return device.open(settings.cpu, role, owns_process=owns_process)
    from ebbtide.distributed.start import plan_ranks, start_ranks

    if only_plans:
        return plan_ranks(settings, device)
    return start_ranks(settings, device, owns_process=owns_process)


def check_split(settings: EngineSettings, files: ModelFiles) -> None:
    """Refuses a tensor-parallel size that does not suit the model. It needs only the config."""
    from ebbtide.distributed.sharding import check_shardable

    size = settings.parallel.tensor_parallel_size
    if not is_pooling(files, settings.model):  # which is not split
        check_shardable(files.name, outline_model(files, settings.model), size)


def loader_for(
    backend: Backend[Any], name: str, settings: EngineSettings, files: ModelFiles
) -> Loader:
    if not is_pooling(files, settings.model):
        return ModelLoader(backend, name, settings, files)
    from ebbtide.engine_core.pooling.loader import PoolingLoader

    return PoolingLoader(backend, name, settings, files)


class ModelLoader(Loader):
    """Of a model that generates."""

    def __init__(
        self,
        backend: Backend[Any],
        name: str,
        settings: EngineSettings,
        files: ModelFiles,
        draft_files: ModelFiles | None = None,
    ) -> None:
        """`draft_files` are those that were found before, if any were."""
        size, num_ranks = settings.parallel.tensor_parallel_size, backend.hardware.ranks.total
        if size != num_ranks:
            raise SettingsError(
                f"tensor_parallel_size is {size}, but this command or engine runs models on "
                f"{num_ranks}. Leave it out."
            )
        if size > 1:
            check_split(settings, files)
        super().__init__(backend, name, settings, files)
        self._draft_files = draft_files
        self._named_adapters: tuple[AdapterRef, ...] | None = None  # until it is first built
        self._adapter_room: int | None = None
        if settings.model.pooler_config:
            settings.notice("pooler_config", f"{name} generates text, unless --runner is pooling")
        defaults = self._defaults(settings)
        chosen = with_values(settings, values_of(defaults))
        self.model, self.speculation = build_for_drafts(files, chosen)
        self.choose(defaults)
        settings.multimodal.notice_unused(has_images=self.tower is not None)

    def choose(self, choices: Mapping[str, Choice]) -> None:
        super().choose(choices)
        settings = self.settings
        self._runners: dict[int, ModelRunner] = {}  # by token budget
        self.tower: VisionEncoder | None = None
        if self.model.vision is not None:
            on_device = self.backend.hardware.has_own_memory
            self.tower = VisionEncoder(
                self.model.vision, self.backend, settings, on_device=on_device
            )
        self._draft: DraftLoader | None = None
        if (speculation := self.speculation) is not None and speculation.method == "draft_model":
            files, vocab_size = self._files, self.model.vocab_size
            self._draft = DraftLoader(
                self.backend.local, speculation, settings, files, vocab_size, self._draft_files
            )

    def apply_preset(self, plan: MemoryPlan) -> None:
        """A preset must not cost a model any of its context, or stop it from fitting."""
        settings, needs = self.settings, self.size(self.candidate.context)
        alone = replace(plan, models=(needs,), serving=True)
        room = Room(needs.tokens_in(max(alone.kv_bytes, 0)), 1 + max(alone.step_growth(needs), 0))
        if self.tower is not None:
            room = replace(room, least_tokens=self.tower.whole_tile_tokens)
        weight_bytes = needs.weights - needs.draft_weights
        machine = self.backend.hardware.machine(self.model.has_float16)
        costs = Costs.of(machine, weight_bytes, *count_weights(self.model.ops))
        choices = preset_choices(settings, needs.context, costs, room)
        listed = ", ".join(f"{flag_of(name)}={choice.value}" for name, choice in choices.items())
        outcome = listed or "nothing, since the settings that it would choose are given"
        logger.info("For %s, the %s preset sets %s", needs.name, settings.scheduler.preset, outcome)
        self.choose(choices)

    def sized(self) -> ModelLoader:
        if self.settings.scheduler.enable_chunked_prefill:  # otherwise that follows the context
            self.size(self.candidate.context)
        return self

    def renewed(self) -> ModelLoader:
        settings = self._given_settings
        files = locate_again(self._files, settings.model, with_weights=True)
        draft_files = None if self._draft is None else self._draft.files
        loader = ModelLoader(self.backend, self.name, settings, files, draft_files)
        loader._named_adapters = self._named_adapters
        return loader

    def _fits_float16(self) -> bool:
        return outline_model(self._files, self._given_settings.model).fits_float16

    def _stamps(self) -> Stamps:
        return ({} if self._draft is None else self._draft.files.stamps) | super()._stamps()

    def _weight_files(self) -> tuple[Path, ...]:
        of_draft = () if self._draft is None else self._draft.files.weight_files
        return super()._weight_files() + of_draft

    @property
    def candidate(self) -> Candidate:
        asked = self.settings.model.max_model_len
        context = asked or self.model.max_position_embeddings
        formats = self.backend.hardware.smaller_formats
        cap = self.choices.get("kv_cache_memory_bytes")
        cap_reason = cap.reason if cap else ""
        return Candidate(self.size, context, bool(asked), formats, self._in_format, cap_reason)

    def _in_format(self, setting: str, number_format: str) -> Sizer:
        variant = copy.copy(self)
        variant.choose({setting: derived(number_format, "it might fit")})
        if setting == "kv_cache_dtype":  # the model describes its cache, and a runner its weights
            variant.model, _ = build_for_drafts(self._files, variant.settings)
        return variant.size

    def size(self, context: int, token_budget: int | None = None) -> ModelNeeds:
        settings, model = self.settings, self.model
        scheduler = settings.scheduler
        if token_budget is None or not scheduler.enable_chunked_prefill:
            token_budget = scheduler.token_budget(context)
        block_table = scheduler.max_num_seqs * (context // settings.cache.block_size + 1) * 4
        tables = table_bytes(scheduler.max_num_seqs, context) + len(model.kv_specs) * block_table
        if self.speculation is not None and self.speculation.method == "ngram":
            tables += index_bytes(scheduler.max_num_seqs, context)
        footprint = self.backend.footprint(self.runner(token_budget), context, tables)
        if settings.lora.enable_lora:
            store = self.backend.adapter_store(self.runner(token_budget))
            room = self._adapter_room = self._adapter_room or kept_room(store, settings)
            footprint = footprint._replace(scratch={**footprint.scratch, "adapters": room})
        has_tokenizer = not settings.text.skip_tokenizer_init
        ranks = self.backend.hardware.ranks
        needs = ModelNeeds(
            name=self.name,
            context=context,
            token_budget=token_budget,
            max_chunk=token_budget + scheduler.num_lookahead_slots + scheduler.num_scheduler_steps,
            cache=settings.cache,
            specs=tuple(model.cache_specs),
            tokenizer=tokenizer_bytes(model.vocab_size) if has_tokenizer else 0,
            disk_cache=ranks.on_machine * disk_store_bytes(settings.cache, footprint.layouts),
            images=None if self.tower is None else self.tower.needs,
            **footprint._asdict(),
        )
        return needs if self._draft is None else self._draft.added_to(needs, block_table)

    def build(
        self, needs: ModelNeeds, final: EngineSettings, ledger: Ledger, background: Background
    ) -> HostedModel:
        """Reserves the KV cache's addresses, or backs it if it is static. Loads no weights."""
        # Ranks must build the model as it was built here, before the plan set its context.
        settings, cache = self.settings, self.settings.cache
        if self._named_adapters is None:
            self._named_adapters = tuple(
                refer_to(each.name, each.path, settings.model)[0] for each in settings.lora.modules
            )
        runner = self.runner(needs.token_budget)
        adapters = None
        if settings.lora.enable_lora:
            fitter = LoraFitter(self.model, self._files, settings)
            store = self.backend.adapter_store(runner)
            adapters = AdapterCache(store, fitter, settings, ledger, background)
        own = needs.only_groups(slice(len(self.model.cache_specs)))
        kv = self.backend.open_cache(runner, own, settings, ledger)
        options: dict[str, Any] = {
            "block_size": cache.block_size,
            "max_slots": settings.scheduler.max_num_seqs,
            "max_model_len": needs.context,
            "enable_prefix_caching": cache.enable_prefix_caching,
            "model_id": self.name,
        }
        runners, closers, speculation = [runner], ExitStack(), self.speculation
        closers.callback(kv.close)
        blocks: BlockManager
        drafter: Drafter | None = None
        if (draft := self._draft) is not None:
            draft_kv = draft.open_cache(needs, ledger)
            closers.callback(draft_kv.close)
            options |= {"draft_pools": draft_kv.pools, "draft_specs": draft.specs}
            blocks = DraftingBlockManager(kv.pools, own.specs, kv.store, **options)
            drafter = draft.drafter(blocks, needs, final.scheduler)
            draft.attach_disk(blocks.draft, draft_kv, needs)
            runners.append(draft.runner)
        else:
            blocks = BlockManager(kv.pools, own.specs, kv.store, **options)
            if speculation is not None and speculation.method == "mtp":
                drafter = mtp_drafter(self.model, runner, blocks, speculation, needs)
            elif speculation is not None:
                bounds = (speculation.shortest_ngram, speculation.longest_ngram)
                drafter = NgramDrafter(blocks.tables.tokens, speculation.max_draft, *bounds)
        speculator = None
        if speculation is not None and drafter is not None:
            speculator = Speculator(
                drafter,
                speculation.max_draft,
                adaptive=speculation.adaptive,
                overlaps=runner.overlaps,
            )
        limits = ModelLimits(
            max_model_len=needs.context,
            vocab_size=self.model.vocab_size,
            max_num_seqs=settings.scheduler.max_num_seqs,
            max_logprobs=settings.text.most_logprobs(self.model.vocab_size),
            keeps_checkpoints=cache.enable_prefix_caching
            and any(isinstance(spec, RecurrentStateSpec) for spec in needs.specs),
            vision=None if self.tower is None else self.tower.config,
            why_no_images=self.model.why_no_vision,
        )
        images = None
        if self.tower is not None:
            # A device would stand idle while the host decodes.
            must_not_wait = final.scheduler.bounds_step_time or self.tower.on_device
            images = EncoderCache(
                self.tower,
                needs,
                int(settings.multimodal.mm_processor_cache_gb * GIB),
                ledger,
                decodes_aside=background.threaded or must_not_wait,
                loads_aside=background.threaded,
            )
        resolved = ResolvedModel(final, limits, self._named_adapters)
        own_bytes, hardware = needs.weights - needs.draft_weights, self.backend.hardware
        machine = hardware.machine(self.model.has_float16)
        step_times = StepTimes(nominal_costs(self.model, own_bytes, machine))
        origin = KvOrigin(self.model, self._files, settings.model, hardware, cache.block_size)
        attach_disk(blocks, kv.disk, origin, step_times)
        engine = Engine(
            runner,
            blocks,
            final.scheduler,
            limits,
            seed=settings.model.seed,
            speculator=speculator,
            draft_runner=None if draft is None else draft.runner,
            adapters=adapters,
            step_times=step_times if final.scheduler.bounds_step_time else None,
            images=images,
        )
        files = self._watch_files()
        return HostedModel(
            needs, resolved, engine, runners, blocks, files, ledger, closers.close, adapters, images
        )

    def runner(self, token_budget: int) -> ModelRunner:
        if token_budget not in self._runners:
            vocab_size = self.model.vocab_size
            most_listed = max(self.settings.text.most_logprobs(vocab_size), MAX_BEAM_CANDIDATES)
            shape = StepShape(
                max_tokens=token_budget,
                max_slots=self.settings.scheduler.max_num_seqs,
                block_size=self.settings.cache.block_size,
                max_top_logprobs=min(most_listed, vocab_size),
            )
            self._runners[token_budget] = self.backend.runner(self.model, self.settings, shape)
        return self._runners[token_budget]
