"""Puts a model's parts together. The only place that names a backend."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from ebbtide.backends.cuda.discovery import find_gpu, require_extra
from ebbtide.backends.interface import Backend, StepShape
from ebbtide.config.choices import Choice, values_of, with_values
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.engine import EngineSettings
from ebbtide.config.parallel import ONE_RANK, ParallelSettings
from ebbtide.config.parsing.checking import notice
from ebbtide.config.presets import Machine
from ebbtide.engine.choosing import choose_for_preset, derived_choices
from ebbtide.engine.drafting import DraftBlueprint
from ebbtide.engine.engine import Engine, table_bytes
from ebbtide.engine.hosting.hosted_model import HostedModel
from ebbtide.engine.messages import ResolvedModel
from ebbtide.kv_cache.drafting import DraftingBlockManager
from ebbtide.kv_cache.manager import BlockManager
from ebbtide.memory.fitting import Candidate, Sizer
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.memory.plan import RankCount, tokenizer_bytes
from ebbtide.models.build import build_model, outline_model
from ebbtide.ops import ModelRunner
from ebbtide.platform.placement import Placement
from ebbtide.platform.system import HostLimits
from ebbtide.request import MAX_BEAM_CANDIDATES, ModelLimits
from ebbtide.scheduler.spec_decode.drafter import Drafter
from ebbtide.scheduler.spec_decode.ngrams import NgramDrafter, index_bytes
from ebbtide.scheduler.spec_decode.speculator import Speculator
from ebbtide.types.errors import SettingsError
from ebbtide.weights.files import ModelFiles, locate_again, stamps_of_tokenizer
from ebbtide.weights.watch import FileWatch, have_same_content

if TYPE_CHECKING:
    from ebbtide.distributed.backend import ParallelBackend

_TOKENIZER_KEYS = ("model_type", "tokenizer_class")  # of config.json; they can choose its class


def open_backend(cpu: CpuSettings, device: str | int, *, owns_process: bool) -> Backend[Any]:
    gpu = device if isinstance(device, int) else find_gpu(device)
    if gpu is None:
        from ebbtide.backends.cpu.backend import CpuBackend

        return CpuBackend(cpu)
    require_extra()
    from ebbtide.backends.cuda.backend import CudaBackend

    return CudaBackend(gpu, owns_process=owns_process)


def check_split(settings: EngineSettings, files: ModelFiles) -> None:
    """Refuses a tensor-parallel size that does not suit the model. It needs only the config."""
    from ebbtide.distributed.sharding import check_shardable

    size = settings.parallel.tensor_parallel_size
    check_shardable(files.name, outline_model(files, settings.model), size)


class Builder:
    """Chooses the backend that all the models of a process share."""

    def __init__(
        self,
        cpu: CpuSettings,
        device: str | int = "cpu",
        *,
        parallel: ParallelSettings = ONE_RANK,
        owns_process: bool = False,
        only_plans: bool = False,
    ) -> None:
        """`device` is the setting, or the bytes of a GPU that is elsewhere and only planned for.

        `owns_process` says that no user's code runs beside the models, and `only_plans` that no
        other rank is to be started.
        """
        self.backend: Backend[Any]
        self._split: ParallelBackend | None = None
        self.ranks, self.placement = RankCount(), Placement()
        if parallel.tensor_parallel_size == 1:
            if parallel.distributed_executor_backend == "ray":
                notice("distributed_executor_backend ray", "tensor_parallel_size is 1")
            self.backend = self._local = open_backend(cpu, device, owns_process=owns_process)
        else:
            self.backend = self._split = _split(parallel, cpu, device, owns_process, only_plans)
            self._local = self._split.local
            self.ranks, self.placement = self._split.ranks, self._split.placement

    def loaders(self, models: Mapping[str, tuple[EngineSettings, ModelFiles]]) -> list[ModelLoader]:
        for settings, files in models.values():
            if (size := settings.parallel.tensor_parallel_size) != self.ranks.total:
                raise SettingsError(
                    f"tensor_parallel_size is {size}, but this command or host runs models on "
                    f"{self.ranks.total}. Leave it out."
                )
            if size > 1:
                check_split(settings, files)
        return [
            ModelLoader(self.backend, self._local, name, *model) for name, model in models.items()
        ]

    def limits(self, own: HostLimits) -> HostLimits:
        """Takes this process's, and gives those that hold for all the ranks."""
        return own if self._split is None else self._split.limits(own)

    def keep_up(self) -> None:
        """Call it now and then, also while idle. Raises EngineDeadError if a rank is lost."""
        if self._split is not None:
            self._split.keep_up()

    def close(self) -> None:
        self.backend.close()


def _machine(backend: Backend[Any]) -> Machine:
    if backend.gpu is not None:
        return Machine.of_gpu(backend.gpu.total)
    from ebbtide.backends.cpu.isa import choose_kernels

    return Machine.of_cpu(choose_kernels().name, backend.num_threads)


def _split(
    parallel: ParallelSettings,
    cpu: CpuSettings,
    device: str | int,
    owns_process: bool,
    only_plans: bool,
) -> ParallelBackend:
    from ebbtide.distributed.start import plan_ranks, start_ranks

    size, open_own = parallel.tensor_parallel_size, partial(open_backend, owns_process=owns_process)
    if isinstance(device, int):
        return plan_ranks(size, cpu, "cuda", lambda threads, _: open_own(threads, device))
    gpu = find_gpu(device)
    if only_plans:
        return plan_ranks(size, cpu, "cpu" if gpu is None else f"cuda:{gpu.ordinal}", open_own)
    gpus = None if gpu is None else range(gpu.ordinal, gpu.driver.count_devices())
    return start_ranks(parallel, cpu, gpus, open_own)


class ModelLoader:
    """A model that has been checked, and can be sized without reading a weight."""

    def __init__(
        self,
        backend: Backend[Any],
        local: Backend[Any],
        name: str,
        settings: EngineSettings,
        files: ModelFiles,
        draft_files: ModelFiles | None = None,
    ) -> None:
        """`local` is this process's own part of `backend`. A draft model runs there, whole."""
        self._backend = backend
        self._local = local
        self._name = name
        self._files = files
        self._draft_files = draft_files  # as they were found before, if they have been
        self._given_settings = settings
        self._tokenizer_stamps = stamps_of_tokenizer(files, settings.text.tokenizer)
        settings = backend.adapt(settings)
        self._model = build_model(files, settings.model)
        self._speculation = settings.speculation.chosen()
        self._adopt(settings)
        self._by_preset: dict[str, Choice] = {}
        if settings.scheduler.preset is not None:
            needs, model = self.size(self.candidate.context), self._model
            machine = _machine(backend)
            self._by_preset = choose_for_preset(settings, model, needs, machine, backend.gpu)
            self._adopt(with_values(settings, values_of(self._by_preset)))

    def _adopt(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._runners: dict[int, ModelRunner] = {}  # by token budget
        self._draft: DraftBlueprint | None = None
        if (speculation := self._speculation) is not None and speculation.method == "draft_model":
            files, vocab_size = self._files, self._model.vocab_size
            self._draft = DraftBlueprint(
                self._local, speculation, settings, files, vocab_size, self._draft_files
            )

    def renewed(self) -> ModelLoader:
        """The same model, made of what its files hold now."""
        settings = self._given_settings
        files = locate_again(self._files, settings.model, with_weights=True)
        if settings.parallel.tensor_parallel_size > 1:
            check_split(settings, files)
        draft_files = None if self._draft is None else self._draft.files
        return ModelLoader(self._backend, self._local, self._name, settings, files, draft_files)

    def reads_text_like(self, earlier: ModelLoader) -> bool:
        """Whether its tokenizer, templates, end tokens and sampling defaults are the same."""
        own, other = self._files, earlier._files
        return (
            own.end_token_ids == other.end_token_ids
            and own.sampling_defaults == other.sampling_defaults
            and all(own.config.get(key) == other.config.get(key) for key in _TOKENIZER_KEYS)
            and have_same_content(earlier._tokenizer_stamps, self._tokenizer_stamps)
        )

    def _watch_files(self) -> FileWatch:
        stamps, weights = self._files.stamps | self._tokenizer_stamps, self._files.weight_files
        if self._draft is not None:
            stamps = self._draft.files.stamps | stamps
            weights += self._draft.files.weight_files
        return FileWatch(stamps, weights)

    def choices(self, needs: ModelNeeds) -> dict[str, Choice]:
        """What was chosen for the user, now that the model has its place in a plan."""
        backend, context = self._backend, self.candidate.context
        derived = derived_choices(self._settings, needs, context, backend.num_threads, backend.gpu)
        return derived | self._by_preset

    @property
    def candidate(self) -> Candidate:
        asked = self._settings.model.max_model_len
        context = asked or self._model.max_position_embeddings
        in_format = self._in_format if self._backend.gpu is None else None
        return Candidate(self.size, context, bool(asked), in_format)

    def _in_format(self, setting: str, number_format: str) -> Sizer:
        variant, settings = copy.copy(self), with_values(self._settings, {setting: number_format})
        if setting == "kv_cache_dtype":  # the model describes its cache, and a runner its weights
            variant._model = build_model(self._files, settings.model)
        variant._adopt(settings)
        return variant.size

    def size(self, context: int, token_budget: int | None = None) -> ModelNeeds:
        settings, model = self._settings, self._model
        scheduler = settings.scheduler
        if token_budget is None or not scheduler.enable_chunked_prefill:
            token_budget = scheduler.token_budget(context)
        block_table = scheduler.max_num_seqs * (context // settings.cache.block_size + 1) * 4
        tables = table_bytes(scheduler.max_num_seqs, context) + len(model.cache_specs) * block_table
        if self._speculation is not None and self._speculation.method == "ngram":
            tables += index_bytes(scheduler.max_num_seqs, context)
        footprint = self._backend.footprint(self.runner(token_budget), context, tables)
        has_tokenizer = not settings.text.skip_tokenizer_init
        needs = ModelNeeds(
            name=self._name,
            context=context,
            token_budget=token_budget,
            max_chunk=token_budget + scheduler.num_lookahead_slots + scheduler.num_scheduler_steps,
            cache=settings.cache,
            specs=tuple(model.cache_specs),
            layouts=footprint.layouts,
            weights=footprint.weights,
            scratch=footprint.scratch,
            tables=footprint.tables,
            on_host=footprint.on_host,
            tokenizer=tokenizer_bytes(model.vocab_size) if has_tokenizer else 0,
        )
        return needs if self._draft is None else self._draft.added_to(needs, block_table)

    def build(self, needs: ModelNeeds, ledger: Ledger) -> HostedModel:
        """Reserves the KV cache's addresses, or backs it if it is static. Loads no weights."""
        settings, cache = self._settings, self._settings.cache
        runner = self.runner(needs.token_budget)
        own = needs.only_groups(slice(len(self._model.cache_specs)))
        kv = self._backend.open_cache(runner, own, settings, ledger)
        options: dict[str, Any] = {
            "block_size": cache.block_size,
            "max_slots": settings.scheduler.max_num_seqs,
            "max_model_len": needs.context,
            "enable_prefix_caching": cache.enable_prefix_caching,
            "model_id": self._name,
        }
        runners, closers, speculation = [runner], ExitStack(), self._speculation
        closers.callback(kv.close)
        blocks: BlockManager
        drafter: Drafter | None = None
        if (draft := self._draft) is not None:
            draft_kv = draft.open_cache(needs, ledger)
            closers.callback(draft_kv.close)
            options |= {"draft_pools": draft_kv.pools, "draft_specs": draft.specs}
            blocks = DraftingBlockManager(kv.pools, own.specs, kv.store, **options)
            drafter = draft.drafter(blocks, needs)
            runners.append(draft.runner)
        else:
            blocks = BlockManager(kv.pools, own.specs, kv.store, **options)
            if speculation is not None:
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
            vocab_size=self._model.vocab_size,
            max_num_seqs=settings.scheduler.max_num_seqs,
            max_logprobs=settings.text.most_logprobs(self._model.vocab_size),
        )
        resolved = ResolvedModel(with_values(settings, values_of(self.choices(needs))), limits)
        engine = Engine(
            runner,
            blocks,
            settings.scheduler,
            limits,
            seed=settings.model.seed,
            speculator=speculator,
            draft_runner=None if draft is None else draft.runner,
        )
        files = self._watch_files()
        return HostedModel(needs, resolved, engine, runners, blocks, files, ledger, closers.close)

    def runner(self, token_budget: int) -> ModelRunner:
        if token_budget not in self._runners:
            vocab_size = self._model.vocab_size
            most_listed = max(self._settings.text.most_logprobs(vocab_size), MAX_BEAM_CANDIDATES)
            shape = StepShape(
                max_tokens=token_budget,
                max_slots=self._settings.scheduler.max_num_seqs,
                block_size=self._settings.cache.block_size,
                max_top_logprobs=min(most_listed, vocab_size),
            )
            self._runners[token_budget] = self._backend.runner(self._model, self._settings, shape)
        return self._runners[token_budget]
