"""What the engine's builder asks of a backend: runners, and the memory of their KV caches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol, TypeVar

from ebbtide.config.engine import EngineSettings
from ebbtide.memory.gpu_plan import GpuMemory
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.ops import Model, ModelRunner
from ebbtide.types.arrays import Float32Array
from ebbtide.types.cache import BlockStore


@dataclass(frozen=True)
class StepShape:
    """The largest step that a runner must take."""

    max_tokens: int
    max_slots: int
    block_size: int  # a multiple of 16
    max_top_logprobs: int

    @property
    def max_outputs(self) -> int:
        return self.max_tokens + self.max_slots


class Footprint(NamedTuple):
    """What a runner takes of the budget, in bytes at their worst."""

    weights: int
    scratch: Mapping[str, int]  # by use
    tables: int
    layouts: tuple[PageLayout, ...]  # one for each cache group
    on_host: Mapping[str, int] = MappingProxyType({})  # by use, if the budget is a GPU's


class KvMemory(NamedTuple):
    pools: Sequence[PagePool]  # one for each cache group
    store: BlockStore
    close: Callable[[], None]


class TpGroup(Protocol):
    """The tensor-parallel ranks of a model. They all make the same calls, in the same order."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def sum(self, values: Float32Array) -> None:
        """In place, and in the order of the ranks, however many values there are."""

    def gather(self, rows: Float32Array, bounds: Sequence[int]) -> None:
        """Brings rank r's leading columns to rank 0's, from `bounds[r]` to `bounds[r + 1]`."""

    # These take a GPU's tensors, and go on the current stream.

    def sum_tensor(self, tensor: Any) -> None: ...

    def gather_tensors(self, tensor: Any) -> Sequence[Any]:
        """Returns every rank's, which have one shape."""

    def broadcast_tensor(self, tensor: Any) -> None:
        """Gives every rank the values of rank 0."""


OwnRunner = TypeVar("OwnRunner", bound=ModelRunner)


class Backend(Protocol[OwnRunner]):
    """Owns what the models of a process share on one kind of hardware."""

    @property
    def num_threads(self) -> int: ...

    @property
    def gpu(self) -> GpuMemory | None:
        """What the budget is for, if not the host's memory."""

    @property
    def torch_device(self) -> Any:
        """Where the tensors that go to `TpGroup` lie. None if it has no tensors."""

    @property
    def arithmetic(self) -> str:
        """Names how it rounds. Ranks that differ in this might choose different experts."""

    @property
    def progress(self) -> int:
        """Keeps changing during a long step. Any thread may read it."""

    def set_interrupted(self, value: bool) -> None:
        """While set, a step may give up with StepInterrupted. Any thread may call it."""

    def take_refused_bytes(self) -> int:
        """The KV pages that a GPU's driver has refused since the last call."""

    def adapt(self, settings: EngineSettings) -> EngineSettings:
        """Fills in the backend's own defaults, and gives notice of what has no effect on it."""

    def runner(
        self,
        model: Model,
        settings: EngineSettings,
        shape: StepShape,
        tp_group: TpGroup | None = None,
    ) -> OwnRunner:
        """Reads no weight and takes no memory. Refuses what the backend cannot run.

        One rank's part of a model can be sized without `tp_group`, but not run.
        """

    def footprint(self, runner: OwnRunner, context: int, host_tables: int) -> Footprint:
        """`host_tables` is the size of the scheduler's tables, which lie in host memory."""

    def open_cache(
        self, runner: OwnRunner, needs: ModelNeeds, settings: EngineSettings, ledger: Ledger
    ) -> KvMemory:
        """Reserves the cache's addresses and attaches it. On a GPU its pools start asleep."""

    def close(self) -> None: ...
