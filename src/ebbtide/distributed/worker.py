"""A rank other than 0. It decides nothing: it does what rank 0 says, in order."""

import contextlib
import os
from collections.abc import Callable
from typing import TypeAlias, assert_never

from ebbtide.backends.interface import KvMemory, StepShape
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import MAX_BYTES
from ebbtide.config.model import ModelSettings
from ebbtide.distributed import messages
from ebbtide.distributed.block_store import FollowingBlockStore
from ebbtide.distributed.member import Member, OpenBackend
from ebbtide.distributed.steps import StepReader
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.ops import Model, ModelRunner
from ebbtide.platform.system import HostLimits, trim_heap
from ebbtide.types.errors import EbbtideError, ModelLoadError
from ebbtide.types.step import StepInterrupted
from ebbtide.weights.content import Stamps, current_stamps, file_digest, known_digests

FindModel: TypeAlias = Callable[[ModelSettings], Model]


class Worker:
    def __init__(self, rank: int, open_backend: OpenBackend, find_model: FindModel) -> None:
        self._rank = rank
        self._open_backend = open_backend
        self._find_model = find_model
        self._member: Member
        self._host = HostLimits()
        # Rank 0 keeps the books. This ledger is only what a backend needs to open a cache.
        self._ledger = Ledger(MAX_BYTES, background=False)
        self._runners: dict[int, tuple[ModelRunner, Model]] = {}
        self._stamps: dict[int, Stamps] = {}  # of each runner's weights, when they were opened
        self._open: dict[int, _OpenRunner] = {}
        self._placed = contextlib.ExitStack()
        self.meeting_folder = ""

    def keeps_others_waiting(self, command: messages.Command) -> bool:
        """Whether a failure of this command leaves no way but to end all the ranks."""
        if isinstance(command, messages.Load):
            return self._member.backend.gpu is not None
        return isinstance(command, messages.Connect) or not isinstance(command, messages.Question)

    def obey(self, command: messages.Command) -> object:
        """Returns the answer, if it is a question."""
        match command:
            case messages.Step(runner):
                self._open[runner].step(command)
            case messages.Pages(runner, group, changes):
                if not self._open[runner].kv.pools[group].follow(changes):
                    raise EbbtideError(
                        "its GPU has no memory for a page of the KV cache. See nvidia-smi for what "
                        "other programs hold, and lower --gpu-memory-utilization."
                    )
            case messages.CopyBlocks(runner, group, sources, targets):
                self._open[runner].store.copy(group, sources, targets)
            case messages.SwapOut(runner, group, blocks, places):
                return self._open[runner].store.swap_out(group, blocks, places)
            case messages.SwapIn(runner, group, places, blocks):
                self._open[runner].store.swap_in(group, places, blocks)
            case messages.DropSwapped(runner, group, places):
                self._open[runner].store.drop(group, places)
            case messages.Measure():
                return messages.Usage(self._host.memory(), self._host.resident())
            case messages.Start(seats, num_threads):
                self._member = Member(self._rank, seats, num_threads, self._open_backend)
                self._placed.enter_context(self._member.placement.bound())
                return self._member.get_ready()
            case messages.Connect(meeting):
                self.meeting_folder = meeting.folder
                self._member.connect(meeting)
            case messages.Open():
                self._open_cache(command)
            case messages.Load(runner, spare_bytes, digests):
                self._recognize_copies(self._stamps[runner], digests)
                return self._load(self._open[runner], spare_bytes)
            case messages.ReleaseScratch(runner):
                self._open[runner].release_scratch()
            case messages.Unload(runner):
                self._open[runner].unload()
            case messages.CloseCache(runner):
                if runner in self._open:
                    self._open.pop(runner).kv.close()
            case messages.Forget(runner):
                self._open.pop(runner, None)
                self._runners.pop(runner, None)
                self._stamps.pop(runner, None)
            case _:
                assert_never(command)
        return None

    def _open_cache(self, command: messages.Open) -> None:
        settings, backend = EngineSettings.from_wire(command.settings), self._member.backend
        with contextlib.suppress(OSError):  # another machine need not have it
            os.chdir(command.folder)
        # A GPU's runner is measured only at its first load, so it must last as long as rank 0's.
        if command.runner not in self._runners:
            whole = self._find_model(settings.model)
            self._stamps[command.runner] = current_stamps(whole.weight_files)
            if self._member.identity(whole) != command.identity:
                raise ModelLoadError(
                    f"its copy of {settings.model.model} differs from rank 0's. Give every machine "
                    "the same files, or name a commit with --revision."
                )
            runner = self._member.runner(whole, settings, command.shape)
            self._runners[command.runner] = runner, whole
        runner, whole = self._runners[command.runner]
        needs = ModelNeeds(
            name=settings.names[0],
            context=command.context,
            token_budget=command.shape.max_tokens,
            max_chunk=command.shape.max_tokens,
            cache=settings.cache,
            specs=tuple(whole.cache_specs),
            layouts=backend.footprint(runner, command.context, 0).layouts,
            weights=0,
            scratch={},
            tables=0,
            tokenizer=0,
            block_caps=command.max_blocks,
        )
        kv = backend.open_cache(runner, needs, settings, self._ledger)
        self._open[command.runner] = _OpenRunner(runner, kv, command.shape, command.context)

    def _recognize_copies(self, opened: Stamps, digests: list[str | None]) -> None:
        """A file that was touched or copied can still be read if it holds what rank 0's does."""
        now = current_stamps(opened)
        for (path, stamp), digest in zip(opened.items(), digests, strict=True):
            if stamp and digest and now[path] != stamp:
                known_digests[stamp] = digest
                file_digest(path)

    def _load(self, opened: "_OpenRunner", spare_bytes: int) -> int:
        backend = self._member.backend
        if backend.gpu is not None:
            self._ledger.set_limit(spare_bytes)  # how far its trial run may pass the estimate
        opened.runner.load_weights()
        trim_heap()
        return sum(backend.footprint(opened.runner, opened.context, 0).scratch.values())


class _OpenRunner:
    """A runner that has a KV cache."""

    def __init__(self, runner: ModelRunner, kv: KvMemory, shape: StepShape, context: int) -> None:
        self.runner = runner
        self.kv = kv
        self.store = FollowingBlockStore(kv.store)
        self.context = context
        self._shape = shape
        self._reader = self._new_reader()
        self._num_uncollected = 0

    def step(self, step: messages.Step) -> None:
        """Waits for no more of the earlier steps than rank 0 has."""
        self._collect(leaving=1 if self.runner.overlaps else 0)
        try:
            self.runner.submit(self._reader.read(step))
        except StepInterrupted as interruption:
            if isinstance(interruption, Exception):
                raise  # this rank's own failure, and not what all have agreed on
        else:
            self._num_uncollected += 1

    def release_scratch(self) -> None:
        self._collect(leaving=0)
        self.runner.release_scratch()
        self._reader = self._new_reader()
        trim_heap()

    def unload(self) -> None:
        self._collect(leaving=0)
        self.runner.unload_weights()

    def _collect(self, leaving: int) -> None:
        while self._num_uncollected > leaving:
            self._num_uncollected -= 1
            self.runner.collect()

    def _new_reader(self) -> StepReader:
        return StepReader(self._shape, self.context, len(self.kv.pools))
