"""What passes between the engine's loop and its client: commands in, outputs out."""

from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec

from ebbtide.config.engine import EngineSettings
from ebbtide.memory.lease import Lease
from ebbtide.metrics.core import CoreStats
from ebbtide.platform.failure import Failure
from ebbtide.request import AdapterRef, AnyRequest, ModelLimits, StepOutputs

if TYPE_CHECKING:
    import asyncio

LOAD_CALL = 0  # a child process answers it, unasked, once it has loaded its models


class ResolvedModel(msgspec.Struct, frozen=True):
    """A model as the engine runs it. Front ends read its settings here, and derive none."""

    settings: EngineSettings  # with all that the device, the preset and the memory plan decide
    limits: ModelLimits
    adapters: tuple[AdapterRef, ...] = ()  # of `lora_modules`


class FileCheck(msgspec.Struct):
    is_current: bool  # the model is made of what its files hold now
    text_version: int
    model: ResolvedModel


class _Command(msgspec.Struct, array_like=True, tag=True):
    pass


class UtilityCall(_Command):
    """Calls a method of `EngineCore` between two steps, and is answered with a `UtilityOutput`."""

    call_id: int
    method: str
    args: tuple[Any, ...]


class Add(_Command):
    model: str
    request: AnyRequest


class Abort(_Command):
    request_id: int


class AskLease(_Command):
    num_bytes: int


Command: TypeAlias = UtilityCall | Add | Abort | AskLease


class UtilityOutput(msgspec.Struct, array_like=True):
    call_id: int
    value: Any = None
    failure: Failure | None = None

    def settle(self, future: "asyncio.Future[Any] | Future[Any]") -> None:
        if self.failure is None:
            future.set_result(self.value)
        else:
            future.set_exception(self.failure.to_error())


class EngineCoreOutputs(msgspec.Struct, omit_defaults=True):
    """All that happened in one pass of the loop."""

    outputs: list[StepOutputs] = []
    results: list[UtilityOutput] = []
    refused: dict[int, Failure] = {}  # by request id
    lease: Lease | None = None  # only when it has changed
    stats: CoreStats | None = None  # with every result, and now and then while there is work
    fatal: Failure | None = None  # the process is about to exit
