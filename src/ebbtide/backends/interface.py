"""What the engine asks of a backend: defaults, a memory plan, runners and their KV caches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

from ebbtide.config.choices import Choice
from ebbtide.config.engine import EngineSettings
from ebbtide.config.memory import BudgetSettings
from ebbtide.config.presets import Machine
from ebbtide.lora.deltas import Fitted
from ebbtide.memory.disk_store import DiskStore
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger, PageLayout, PagePool
from ebbtide.memory.plan import MemoryPlan, RankCount
from ebbtide.ops import Model, ModelRunner
from ebbtide.ops.encoder import Encoder, EncoderRunner, EncoderShape
from ebbtide.platform.placement import Placement
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.request import AdapterRef
from ebbtide.types.arrays import Float32Array
from ebbtide.types.cache import BlockStore
from ebbtide.types.errors import SettingsError
from ebbtide.types.quantized import GroupFormat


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
    """What a runner takes of the budget, in bytes at their worst. `ModelNeeds` has these too."""

    weights: int
    scratch: Mapping[str, int]  # by use
    tables: int
    layouts: tuple[PageLayout, ...]  # one for each cache group
    on_host: Mapping[str, int] = MappingProxyType({})  # by use, outside a device's budget


class KvMemory(NamedTuple):
    pools: Sequence[PagePool]  # one for each cache group
    store: BlockStore
    close: Callable[[], None]
    disk: DiskStore | None = None  # `close` closes it too


class AdapterSize(NamedTuple):
    resident: int  # bytes
    loading: int  # besides, while it is read


class AdapterStore(Protocol):
    """A runner's LoRA adapters, which a step names by their numbers. Sizing takes no memory."""

    @property
    def scratch_bytes(self) -> int:
        """While any is loaded."""

    def size_at_rank(self, rank: int) -> AdapterSize:
        """The most that one takes which adapts every matrix but the routed experts'."""

    def size_of(self, fitted: Fitted) -> AdapterSize: ...

    def load(self, number: int, ref: AdapterRef, fitted: Fitted) -> None:
        """Another thread may be running a step meanwhile."""

    def attach(self, number: int) -> None:
        """Lets steps name a loaded adapter. Call it between them."""

    def unload(self, number: int) -> None:
        """Safe to repeat. No uncollected step may use it."""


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


@dataclass(frozen=True, kw_only=True)
class Hardware(ABC):
    """What settings and memory are planned for. It is plain data, which ranks send to rank 0."""

    device: ClassVar[str] = "cpu"  # whose memory the limit is for
    # Whether a runner's first load runs its worst case, and its size is as measured from then on.
    has_trial_run: ClassVar[bool] = False
    has_own_memory: ClassVar[bool] = False  # which the limit is for, apart from the host's
    rounds_activations: ClassVar[bool] = False  # to the model's dtype; otherwise they are float32
    # The number formats that would save memory, by setting, the most exact first.
    smaller_formats: ClassVar[Mapping[str, Sequence[str]]] = {}
    # What its default token budget may be lowered to for a model's sake, the largest first.
    smaller_token_budgets: ClassVar[Sequence[int]] = ()

    arithmetic: str  # names how it rounds; ranks that differ in it might choose different experts
    ranks: RankCount = field(default_factory=RankCount)

    @abstractmethod
    def machine(self, has_float16: bool = False) -> Machine:
        """Its nominal speeds, for a model with or without that type."""

    @abstractmethod
    def grouped_bits(
        self, kept: GroupFormat, partner: GroupFormat | None, rounding: str | None
    ) -> float:
        """A weight's in memory, with its share of the scales. `partner` shares its matrix."""

    @property
    @abstractmethod
    def ranks_in_ledger(self) -> int:
        """How many ranks' weights and caches lie in the memory that the limit is for."""

    @abstractmethod
    def with_ranks(self, ranks: RankCount, others: Sequence[Self]) -> Self:
        """Of all the ranks, if this is rank 0's. `others` is empty for a plan without a start."""

    @abstractmethod
    def defaults(self, settings: EngineSettings) -> dict[str, Choice]:
        """For the settings that are left to it. Gives notice of those that have no effect on it."""

    @abstractmethod
    def memory_plan(self, settings: BudgetSettings, host: HostMemory, serving: bool) -> MemoryPlan:
        """With no model in it yet."""


OwnRunner = TypeVar("OwnRunner", bound=ModelRunner)


class Backend(ABC, Generic[OwnRunner]):
    """Owns what the models of a process share on one kind of hardware."""

    hardware: Hardware
    torch_device: Any = None  # where the tensors that go to `TpGroup` lie, if it has tensors
    placement = Placement()  # for the threads that first touch its memory

    @property
    def local(self) -> "Backend[Any]":
        """This process's own part, for a model that is not split."""
        return self

    def limits(self, own: HostLimits) -> HostLimits:
        """Takes this process's, and gives those that hold for all of its processes."""
        return own

    def keep_up(self) -> None:
        """Call it now and then, also while idle. Raises EngineDeadError if a rank is lost."""
        return

    @property
    @abstractmethod
    def progress(self) -> int:
        """Keeps changing during a long step. Any thread may read it."""

    @abstractmethod
    def set_interrupted(self, value: bool) -> None:
        """While set, a step may give up with StepInterrupted. Any thread may call it."""

    @abstractmethod
    def shortage(self, host: HostLimits) -> int:
        """The bytes that its memory is short of because of other programs, whatever the limit."""

    @abstractmethod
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

    def encoder_runner(
        self, encoder: Encoder, settings: EngineSettings, shape: EncoderShape, part: str = ""
    ) -> EncoderRunner:
        """Reads no weight and takes no memory. `part` names an encoder that is only a part of its
        checkpoint, such as a vision tower. An encoder is never split: ask `local` for it."""
        raise SettingsError("This device cannot run encoders. Use --device cpu.")

    @abstractmethod
    def adapter_store(self, runner: OwnRunner) -> AdapterStore:
        """For a runner whose settings enable LoRA."""

    @abstractmethod
    def footprint(self, runner: OwnRunner, context: int, host_tables: int) -> Footprint:
        """`host_tables` is the size of the scheduler's tables, which lie in host memory."""

    @abstractmethod
    def open_cache(
        self, runner: OwnRunner, needs: ModelNeeds, settings: EngineSettings, ledger: Ledger
    ) -> KvMemory:
        """Reserves the cache's addresses and attaches it. Before a trial run its pools sleep."""

    @abstractmethod
    def close(self) -> None: ...
