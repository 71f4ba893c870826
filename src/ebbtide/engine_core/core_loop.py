"""The engine's one loop: take commands, run a step, send the outputs."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NoReturn, Protocol

from ebbtide.engine_core import messages
from ebbtide.engine_core.core import EngineCore
from ebbtide.engine_core.messages import Command, EngineCoreOutputs, UtilityOutput
from ebbtide.memory.lease import Lease
from ebbtide.platform.failure import Failure
from ebbtide.types.errors import EbbtideError

STATS_SECONDS = 0.5  # while busy; a step may be too long for a client to wait for fresh ones


class Transport(Protocol):
    """The loop's end of the connection to its client."""

    @property
    def is_congested(self) -> bool:
        """Whether steps must wait for the client to read their outputs."""

    def receive(self, timeout: float) -> Sequence[Command]:
        """Waits at most `timeout` seconds for the first. Raises EOFError if the client has gone."""

    def arguments_of(self, call: messages.UtilityCall) -> Sequence[object]:
        """As the types that the method takes."""

    def send(self, outputs: EngineCoreOutputs) -> None: ...


class CoreLoop:
    def __init__(self, core: EngineCore, transport: Transport) -> None:
        self._core = core
        self._transport = transport
        self._unsent = EngineCoreOutputs()
        self._is_waiting = False
        self._num_passes = 0
        self._sent_lease: Lease | None = None
        self._stats_due = 0.0

    def read_progress(self) -> int | None:
        """For another thread: a number that rises while work goes on, or None if there is none."""
        return None if self._is_waiting else self._num_passes + self._core.progress

    def answer(self, call_id: int, value: object) -> None:
        """A future is answered when it is done, which must happen on the loop's thread."""
        if isinstance(value, Future):
            value.add_done_callback(lambda done: self._answer_with(call_id, done.result))
        else:
            self._unsent.results.append(UtilityOutput(call_id, value))

    def run(self) -> NoReturn:
        """Ends with EOFError once the client has gone, or with the error that broke the engine."""
        while True:
            self._num_passes += not self._core.only_waits  # or a load that hangs would not show
            self._run_once()  # a call of its own, so that an idle engine holds no old command

    def _run_once(self) -> None:
        """Obeys the commands that have come, or else runs a step."""
        may_step = self._may_step
        commands = self._transport.receive(0.0) if may_step else self._wait()
        for command in commands:
            self._obey(command)
        steps = may_step and not commands
        if steps:
            self._unsent.outputs = self._core.step()
        self._send(steps)

    @property
    def _may_step(self) -> bool:
        return self._core.has_work and not self._transport.is_congested

    def _wait(self) -> Sequence[Command]:
        """Until a command comes, or there may be something else to do."""
        timeout = self._core.maintain()
        self._send()
        self._is_waiting = not self._may_step
        commands = self._transport.receive(timeout if self._is_waiting else 0.0)
        self._is_waiting = False
        return commands

    def _obey(self, command: Command) -> None:
        match command:
            case messages.Add(model, request):
                try:
                    self._core.add(model, request)
                except EbbtideError as error:
                    self._unsent.refused[request.request_id] = Failure.of(error)
            case messages.Abort(request_id):
                self._core.abort(request_id)
            case messages.AskLease(num_bytes):
                self._core.budget.ask_lease(num_bytes)
            case messages.UtilityCall(call_id, method):
                call, arguments_of = getattr(self._core, method), self._transport.arguments_of
                self._answer_with(call_id, lambda: call(*arguments_of(command)))

    def _answer_with(self, call_id: int, get_value: Callable[[], object]) -> None:
        try:
            self.answer(call_id, get_value())
        except (EbbtideError, OSError) as error:
            self._unsent.results.append(UtilityOutput(call_id, failure=Failure.of(error)))

    def _send(self, has_stepped: bool = False) -> None:
        """Adds the lease and the statistics where they are due. Sends nothing that is empty."""
        core, unsent = self._core, self._unsent
        if core.budget.lease is not self._sent_lease:
            unsent.lease = self._sent_lease = core.budget.lease
        # A step of a long prompt has no outputs, and only the statistics show its progress.
        is_due = has_stepped and (
            time.monotonic() >= self._stats_due or (unsent.outputs and not core.has_work)
        )
        if unsent.results or unsent.refused or is_due:
            unsent.stats = core.stats()
            self._stats_due = time.monotonic() + STATS_SECONDS
        if unsent.outputs or unsent.stats or unsent.lease:
            self._unsent = EngineCoreOutputs()
            self._transport.send(unsent)
