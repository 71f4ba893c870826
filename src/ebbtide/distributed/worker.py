"""A rank other than 0. It decides nothing: it does what rank 0 says, in order."""

import contextlib
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from ebbtide.backends.device import Device
from ebbtide.backends.interface import AdapterStore, Hardware, KvMemory, StepShape
from ebbtide.config.cpu import CpuSettings
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import MAX_BYTES
from ebbtide.distributed.member import Member, import_collectives
from ebbtide.distributed.messages import Meeting, RankUsage, Seat, Step
from ebbtide.distributed.steps import StepReader
from ebbtide.memory.disk_store import ReadProgress
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.models.build import fetch_model
from ebbtide.models.lora import LoraFitter
from ebbtide.models.speculation import build_for_drafts
from ebbtide.ops import Model, ModelRunner
from ebbtide.platform.build import build_digest
from ebbtide.platform.channel import typed_arguments
from ebbtide.platform.system import HostLimits, trim_heap
from ebbtide.request import AdapterRef
from ebbtide.types.arrays import Int32Array
from ebbtide.types.errors import EbbtideError, ModelLoadError
from ebbtide.types.step import StepInterrupted
from ebbtide.weights.content import Stamps, current_stamps, file_digest, known_digests
from ebbtide.weights.files import ModelFiles


class Worker:
    """A `Call` names one of its public methods."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._member: Member
        self._host = HostLimits()
        # Rank 0 keeps the books. This ledger is only what a backend needs to open a cache.
        self._ledger = Ledger(MAX_BYTES, background=False)
        # By number: the runner, the whole model, and the stamps of its weights when it was made.
        self._made: dict[int, tuple[ModelRunner, Model, Stamps]] = {}
        self.runners: dict[int, WorkerRunner] = {}  # those that have a cache
        self._adapters: dict[int, tuple[AdapterStore, LoraFitter]] = {}  # by runner
        self._jobs: dict[int, Future[object]] = {}  # by number
        self._placed = contextlib.ExitStack()
        self.meeting_folder = ""

    def start(self, seats: list[Seat], cpu: CpuSettings, serving: bool) -> Hardware:
        device = Device.find(seats[self._rank].device)
        self._member = Member(self._rank, seats, cpu, device, serving=serving, owns_process=True)
        self._placed.enter_context(self._member.placement.bound())
        import_collectives()
        return self._member.backend.hardware

    def connect(self, meeting: Meeting) -> None:
        self.meeting_folder = meeting.folder
        self._member.connect(meeting)

    def build_digest(self) -> str:
        return build_digest()

    def measure(self) -> RankUsage:
        return RankUsage(self._host.memory(), self._host.resident())

    def start_job(self, number: int, name: str, args: tuple[Any, ...]) -> None:
        """Calls another of these methods on a thread."""
        method, thread = getattr(Worker, name), ThreadPoolExecutor(1, "ebbtide-job")
        self._jobs[number] = thread.submit(method, self, *typed_arguments(method, args))
        thread.shutdown(wait=False)

    def is_job_done(self, number: int) -> bool:
        return self._jobs[number].done()

    def result_of_job(self, number: int) -> object:
        return self._jobs.pop(number).result()

    def open_cache(
        self,
        number: int,
        settings: EngineSettings,
        folder: str,
        identity: str,
        shape: StepShape,
        context: int,
        max_blocks: tuple[int, ...],
    ) -> None:
        """Relative paths start from `folder`. `identity` is the model's, as rank 0 found it."""
        with contextlib.suppress(OSError):  # another machine need not have it
            os.chdir(folder)
        # A trial run measures a runner only at its first load, so it lasts as long as rank 0's.
        if number not in self._made:
            whole, files = _find_model(settings)
            stamps = current_stamps(whole.weight_files)
            if self._member.identity(whole) != identity:
                raise ModelLoadError(
                    f"its copy of {settings.model.model} differs from rank 0's. Give every machine "
                    "the same files, or name a commit with --revision."
                )
            made = self._member.runner(whole, settings, shape)
            self._made[number] = made, whole, stamps
            if settings.lora.enable_lora:
                store = self._member.backend.adapter_store(made)
                self._adapters[number] = store, LoraFitter(whole, files, settings)
        (runner, whole, _), backend = self._made[number], self._member.backend
        needs = ModelNeeds(
            name=settings.names[0],
            context=context,
            token_budget=shape.max_tokens,
            max_chunk=shape.max_tokens,
            cache=settings.cache,
            specs=tuple(whole.cache_specs),
            tokenizer=0,
            block_caps=max_blocks,
            **backend.footprint(runner, context, 0)._asdict(),
        )
        kv = backend.open_cache(runner, needs, settings, self._ledger)
        self.runners[number] = WorkerRunner(runner, kv, shape, context, len(whole.kv_specs))

    def load_weights(self, number: int, spare_bytes: int, digests: list[str | None]) -> int:
        """Takes what the limit has to spare, and rank 0's hashes. Returns the scratch's bytes."""
        (runner, _, stamps), backend = self._made[number], self._member.backend
        _recognize_copies(stamps, digests)
        if backend.hardware.has_trial_run:
            self._ledger.set_limit(spare_bytes)  # how far it may pass the estimate
        runner.load_weights()
        trim_heap()
        return sum(backend.footprint(runner, self.runners[number].context, 0).scratch.values())

    def load_adapter(self, runner: int, number: int, ref: AdapterRef) -> None:
        store, fitter = self._adapters[runner]
        store.load(number, ref, self._member.shard_of(fitter.fit(ref)))

    def attach_adapter(self, runner: int, number: int) -> None:
        self._adapters[runner][0].attach(number)

    def unload_adapter(self, runner: int, number: int) -> None:
        self._adapters[runner][0].unload(number)

    def close_cache(self, number: int) -> None:
        if number in self.runners:
            self.runners.pop(number).kv.close()

    def forget(self, number: int) -> None:
        self.runners.pop(number, None)
        self._made.pop(number, None)
        self._adapters.pop(number, None)


class WorkerRunner:
    """A runner with its KV cache. It knows its places in swap by rank 0's names for them."""

    def __init__(
        self, runner: ModelRunner, kv: KvMemory, shape: StepShape, context: int, num_tables: int
    ) -> None:
        self.kv = kv
        self.context = context
        self._runner = runner
        self._shape = shape
        self._num_tables = num_tables
        self._reader = self._new_reader()
        self._num_uncollected = 0
        self._places: dict[tuple[int, int], int] = {}  # by cache group and name

    def step(self, step: Step) -> None:
        """Waits for no more of the earlier steps than rank 0 has."""
        self._collect(leaving=1 if self._runner.overlaps else 0)
        try:
            self._runner.submit(self._reader.read(step))
        except StepInterrupted as interruption:
            if isinstance(interruption, Exception):
                raise  # this rank's own failure, and not what all have agreed on
        else:
            self._num_uncollected += 1

    def follow_pages(self, group: int, changes: list[int]) -> None:
        if not self.kv.pools[group].follow(changes):
            raise EbbtideError(
                "its GPU has no memory for a page of the KV cache. See nvidia-smi for what "
                "other programs hold, and lower --gpu-memory-utilization."
            )

    def follow_disk(self, journal: bytes) -> None:
        """A rank whose machine has no disk keeps nothing, and so makes every read a miss."""
        if self.kv.disk is not None:
            self.kv.disk.native.replay(journal)

    def begin_disk_reads(self, end: int) -> None:
        if self.kv.disk is not None:
            self.kv.disk.native.begin_replayed_reads(end)

    def disk_is_opening(self) -> bool:
        return self.kv.disk is not None and self.kv.disk.is_opening

    def disk_progress(self, read: int) -> ReadProgress:
        return ReadProgress(True, 0, 0) if self.kv.disk is None else self.kv.disk.progress(read)

    def flush_disk(self, seconds: float) -> bool:
        return self.kv.disk is None or self.kv.disk.flush(seconds)

    def copy(self, group: int, sources: Int32Array, targets: Int32Array) -> None:
        self.kv.store.copy(group, sources, targets)

    def swap_out(self, group: int, blocks: Int32Array, names: Int32Array) -> bool:
        """Returns whether the blocks were saved."""
        places = self.kv.store.swap_out(group, blocks)
        if places is not None:
            self._places.update(zip(_keys(group, names), places.tolist(), strict=True))
        return places is not None

    def swap_in(self, group: int, names: Int32Array, blocks: Int32Array) -> None:
        places = [self._places[key] for key in _keys(group, names)]
        self.kv.store.swap_in(group, np.array(places, np.int32), blocks)

    def drop(self, group: int, names: Int32Array) -> None:
        """Rank 0 also drops what this rank failed to save."""
        places = [self._places.pop(key) for key in _keys(group, names) if key in self._places]
        self.kv.store.drop(group, np.array(places, np.int32))

    def release_scratch(self) -> None:
        """It also forgets its tables."""
        self._collect(leaving=0)
        self._runner.release_scratch()
        self._reader = self._new_reader()
        trim_heap()

    def unload_weights(self) -> None:
        self._collect(leaving=0)
        self._runner.unload_weights()

    def _collect(self, leaving: int) -> None:
        while self._num_uncollected > leaving:
            self._num_uncollected -= 1
            self._runner.collect()

    def _new_reader(self) -> StepReader:
        return StepReader(self._shape, self.context, self._num_tables)


def _keys(group: int, names: Int32Array) -> list[tuple[int, int]]:
    return [(group, name) for name in names.tolist()]


def _find_model(settings: EngineSettings) -> tuple[Model, ModelFiles]:
    logging.disable(logging.WARNING)  # rank 0 has given the same notices
    try:
        files = fetch_model(settings.model)
        return build_for_drafts(files, settings)[0], files
    finally:
        logging.disable(logging.NOTSET)


def _recognize_copies(opened: Stamps, digests: list[str | None]) -> None:
    """A file that was touched or copied can still be read if it holds what rank 0's does."""
    now = current_stamps(opened)
    for (path, stamp), digest in zip(opened.items(), digests, strict=True):
        if stamp and digest and now[path] != stamp:
            known_digests[stamp] = digest
            file_digest(path)
