"""The parent's side of the engine's process, for an asyncio event loop."""

import asyncio
import contextlib
import itertools
import select
import time
from collections.abc import Callable
from typing import Any

import msgspec

from ebbtide.engine import messages
from ebbtide.engine.messages import Command, EngineCoreOutputs
from ebbtide.engine.process import EngineProcess
from ebbtide.memory.lease import Lease
from ebbtide.metrics.core import CoreStats
from ebbtide.platform.channel import Channel
from ebbtide.request import ModelLimits
from ebbtide.types.errors import EngineDeadError


class EngineClient:
    """Construction waits until the models are loaded, and raises the child's error if they fail.

    `on_report` and `on_death` are called on the event loop that last called `attach`.
    """

    def __init__(
        self,
        process: EngineProcess,
        on_report: Callable[[EngineCoreOutputs], None],
        on_death: Callable[[str], None],
    ) -> None:
        self._process = process
        self._on_report = on_report
        self._on_death = on_death
        self._channel = Channel(process.messages, EngineCoreOutputs)
        process.heartbeat.setblocking(False)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._commands: list[Command] = []
        self._call_ids = itertools.count(messages.LOAD_CALL + 1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self.death: str | None = None  # the message of its EngineDeadError

        self.stats: CoreStats  # the latest to have arrived
        self.lease: Lease
        self.limits = self._wait_until_loaded()  # of the models given at launch
        self._last_pulse = time.monotonic()

    def attach(self) -> None:
        """Starts to read reports on the running loop, if it is not doing so yet."""
        loop = asyncio.get_running_loop()
        if loop is self._loop or self.death is not None:
            return
        self._detach()
        self._loop = loop
        loop.add_reader(self._process.messages.fileno(), self._read_reports)
        loop.add_reader(self._process.heartbeat.fileno(), self._read_pulses)
        self._flush()

    def send(self, command: Command) -> None:
        """Commands of one pass of the event loop travel as one message."""
        if self.death is not None:
            return
        if not self._commands and self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon(self._flush)
        self._commands.append(command)

    def call(self, action: messages.Action) -> "asyncio.Future[Any]":
        """Takes its place among the commands at once. `stats` is fresh when it is answered."""
        self.attach()
        self.check_alive()
        call_id = next(self._call_ids)
        answer = self._calls[call_id] = asyncio.get_running_loop().create_future()
        self.send(messages.Call(call_id, action))
        return answer

    def tell(self, action: messages.Action) -> None:
        """A call that cannot fail, and whose answer nobody waits for. It needs no event loop."""
        self.send(messages.Call(next(self._call_ids), action))

    def check_alive(self) -> None:
        if self.death is not None:
            raise EngineDeadError(self.death)

    def check_progress(self, most_seconds: float) -> None:
        """Raises EngineDeadError if the engine is dead, or has had work and not advanced it."""
        self.check_alive()
        self._read_pulses()  # in case it was this process that was held up
        stalled = time.monotonic() - self._last_pulse
        if stalled > most_seconds:
            raise EngineDeadError(f"the engine has made no progress for {stalled:.0f} seconds.")

    def close(self, reason: str = "the engine was shut down.") -> None:
        """Ends the child and fails whatever waits for it. May be called more than once."""
        if self.death is not None:
            return
        self.death = reason
        self._detach()
        self._process.close()
        for answer in self._calls.values():
            if not answer.done() and not answer.get_loop().is_closed():
                answer.set_exception(EngineDeadError(reason))
        self._calls.clear()
        self._on_death(reason)

    def _wait_until_loaded(self) -> dict[str, ModelLimits]:
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        limits = None
        while limits is None:
            poll.poll()
            try:
                reports = self._channel.receive()
            except EOFError:
                cause = self._process.cause_of_death()
                raise EngineDeadError(f"the engine ended while loading: {cause}.") from None
            for report in reports:
                if report.fatal is not None:
                    raise report.fatal.to_error()
                self._keep_latest(report)
                for answer in report.answers:
                    limits = msgspec.convert(answer.value, dict[str, ModelLimits])
        return limits

    def _keep_latest(self, report: EngineCoreOutputs) -> None:
        if report.stats is not None:
            self.stats = report.stats
        if report.lease is not None:
            self.lease = report.lease

    def _flush(self) -> None:
        if self.death is not None:
            return
        assert self._loop is not None
        if self._commands:
            commands, self._commands = self._commands, []
            self._channel.send(commands)
        self._channel.flush()
        if self._channel.num_unsent_bytes:
            self._loop.add_writer(self._process.messages.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._process.messages.fileno())

    def _read_reports(self) -> None:
        try:
            reports = self._channel.receive()
        except EOFError:
            self.close(f"the engine has died: {self._process.cause_of_death()}.")
            return
        for report in reports:
            if report.fatal is not None:
                self.close(f"the engine has died: {report.fatal.message}")
                return
            self._keep_latest(report)
            self._on_report(report)
            for answer in report.answers:
                self._settle(answer)

    def _settle(self, answer: messages.Answer) -> None:
        waiting = self._calls.pop(answer.call_id, None)
        if waiting is None or waiting.done():
            return
        if answer.failure is None:
            waiting.set_result(answer.value)
        else:
            waiting.set_exception(answer.failure.to_error())

    def _read_pulses(self) -> None:
        with contextlib.suppress(OSError):
            while self._process.heartbeat.recv(4096):
                self._last_pulse = time.monotonic()

    def _detach(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._process.messages.fileno())
            self._loop.remove_writer(self._process.messages.fileno())
            self._loop.remove_reader(self._process.heartbeat.fileno())
        self._loop = None
