"""What crosses between the engine's process and its parent: commands in, reports out."""

from typing import Any, Literal, TypeAlias

import msgspec

from ebbtide.memory.lease import Lease
from ebbtide.metrics.core import CoreStats
from ebbtide.platform.failure import Failure
from ebbtide.request import EngineRequest, StepOutputs, Vocabulary

SleepMode: TypeAlias = Literal["abort", "wait", "keep"]

LOAD_CALL = 0  # answered, without being made, with the limits of the models given at launch


class _Message(msgspec.Struct, array_like=True, tag=True):
    pass


class AddModel(_Message):
    name: str
    settings: dict[str, Any]  # `EngineSettings.to_wire`


class SetVocabulary(_Message):
    name: str
    vocabulary: Vocabulary
    text_version: int  # of the model, as `CheckFiles` gave it


class CheckFiles(_Message):
    """Answered with a `FileCheck`."""

    name: str


class PinFiles(_Message):
    """From here on a model whose files have changed fails to load, and is not replaced."""


class RemoveModel(_Message):
    name: str


class Sleep(_Message):
    level: int
    mode: SleepMode


class WakeUp(_Message):
    tags: list[str] | None


class SetMemoryLimit(_Message):
    limit: int | float


class ResetPrefixCache(_Message):
    pass


class StartProfile(_Message):
    prefix: str | None  # of the trace's file name


class StopProfile(_Message):
    directory: str
    spans: list[tuple[str, int, int]]  # the parent's output work, for the same timeline


class ReadStats(_Message):
    pass


Action: TypeAlias = (
    AddModel
    | SetVocabulary
    | CheckFiles
    | PinFiles
    | RemoveModel
    | Sleep
    | WakeUp
    | SetMemoryLimit
    | ResetPrefixCache
    | StartProfile
    | StopProfile
    | ReadStats
)


class Call(_Message):
    """The one kind of command that gets an answer."""

    call_id: int
    action: Action


class Add(_Message):
    model: str
    request: EngineRequest


class Abort(_Message):
    request_id: int


class AskLease(_Message):
    num_bytes: int


Command: TypeAlias = Call | Add | Abort | AskLease


class Answer(msgspec.Struct, array_like=True):
    call_id: int
    value: Any = None
    failure: Failure | None = None


class EngineCoreOutputs(msgspec.Struct, omit_defaults=True):
    """All that happened in one turn of the step loop."""

    outputs: list[StepOutputs] = []
    answers: list[Answer] = []
    refused: dict[int, Failure] = {}  # by request id
    lease: Lease | None = None  # only when it has changed
    stats: CoreStats | None = None  # with every answer, and now and then while there is work
    fatal: Failure | None = None  # the process is about to exit
