"""The parent's side of the engine's process, for an asyncio event loop."""

import asyncio
import contextlib
import itertools
import select
import time
from collections.abc import Callable
from typing import Any

import msgspec

from ebbtide.engine_core import messages
from ebbtide.engine_core.messages import Command, EngineCoreOutputs, ResolvedModel
from ebbtide.engine_core.process import EngineProcess
from ebbtide.memory.lease import Lease
from ebbtide.metrics.core import CoreStats
from ebbtide.platform.channel import Channel
from ebbtide.types.errors import EngineDeadError


class SocketClient:
    """Construction waits until the models are loaded, and raises the child's error if they fail.

    `on_outputs` and `on_death` are called on the event loop that last called `attach`.
    """

    def __init__(
        self,
        process: EngineProcess,
        on_outputs: Callable[[EngineCoreOutputs], None],
        on_death: Callable[[str], None],
    ) -> None:
        self._process = process
        self._on_outputs = on_outputs
        self._on_death = on_death
        self._channel = Channel(process.messages, EngineCoreOutputs)
        process.heartbeat.setblocking(False)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._call_ids = itertools.count(messages.LOAD_CALL + 1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self.death: str | None = None  # the message of its EngineDeadError

        self.stats: CoreStats  # the latest to have arrived
        self.lease: Lease
        self.models = self._wait_until_loaded()  # those given at launch
        self._last_heartbeat = time.monotonic()

    def attach(self) -> None:
        """Starts to read outputs on the running loop, if it is not doing so yet."""
        loop = asyncio.get_running_loop()
        if loop is self._loop or self.death is not None:
            return
        self._detach()
        self._loop = loop
        loop.add_reader(self._process.messages.fileno(), self._read_outputs)
        loop.add_reader(self._process.heartbeat.fileno(), self._read_heartbeats)
        self._flush()

    def send(self, command: Command) -> None:
        """Commands of one pass of the event loop are written together."""
        if self.death is not None:
            return
        is_first = not self._channel.num_unsent_bytes
        self._channel.send(command)
        if is_first and self._loop is not None and not self._loop.is_closed():
            self._loop.call_soon(self._flush)

    def call(self, method: str, *args: object) -> "asyncio.Future[Any]":
        """Calls a method of `EngineCore`, in order among the commands. It refreshes `stats`."""
        self.attach()
        self.check_alive()
        result = asyncio.get_running_loop().create_future()
        self._calls[self.tell(method, *args)] = result
        return result

    def tell(self, method: str, *args: object) -> int:
        """A call whose result nobody waits for. It needs no event loop. Returns the call's id."""
        call_id = next(self._call_ids)
        self.send(messages.UtilityCall(call_id, method, args))
        return call_id

    def check_alive(self) -> None:
        if self.death is not None:
            raise EngineDeadError(self.death)

    def check_progress(self, most_seconds: float) -> None:
        """Raises EngineDeadError if the engine is dead, or has had work and not advanced it."""
        self.check_alive()
        self._read_heartbeats()  # in case it was this process that was held up
        stalled = time.monotonic() - self._last_heartbeat
        if stalled > most_seconds:
            raise EngineDeadError(f"the engine has made no progress for {stalled:.0f} seconds.")

    def close(self, reason: str = "the engine was shut down.") -> None:
        """Ends the child and fails whatever waits for it. May be called more than once."""
        if self.death is not None:
            return
        self.death = reason
        self._detach()
        self._process.close()
        for waiting in self._calls.values():
            if not waiting.done() and not waiting.get_loop().is_closed():
                waiting.set_exception(EngineDeadError(reason))
        self._calls.clear()
        self._on_death(reason)

    def _wait_until_loaded(self) -> dict[str, ResolvedModel]:
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        models = None
        while models is None:
            poll.poll()
            try:
                received = self._channel.receive()
            except EOFError:
                cause = self._process.cause_of_death()
                raise EngineDeadError(f"the engine ended while loading: {cause}.") from None
            for outputs in received:
                if outputs.fatal is not None:
                    raise outputs.fatal.to_error()
                self._keep_latest(outputs)
                for result in outputs.results:
                    models = msgspec.convert(result.value, dict[str, ResolvedModel])
        return models

    def _keep_latest(self, outputs: EngineCoreOutputs) -> None:
        if outputs.stats is not None:
            self.stats = outputs.stats
            disks = (model.engine.disk for model in self.stats.models.values())
            self._process.keeps_prefixes = any(disk and disk.is_kept for disk in disks)
        if outputs.lease is not None:
            self.lease = outputs.lease

    def _flush(self) -> None:
        if self.death is not None:
            return
        assert self._loop is not None
        self._channel.flush()
        if self._channel.num_unsent_bytes:
            self._loop.add_writer(self._process.messages.fileno(), self._flush)
        else:
            self._loop.remove_writer(self._process.messages.fileno())

    def _read_outputs(self) -> None:
        try:
            received = self._channel.receive()
        except EOFError:
            self.close(f"the engine has died: {self._process.cause_of_death()}.")
            return
        for outputs in received:
            if outputs.fatal is not None:
                self.close(f"the engine has died: {outputs.fatal.message}")
                return
            self._keep_latest(outputs)
            self._on_outputs(outputs)
            for result in outputs.results:
                waiting = self._calls.pop(result.call_id, None)
                if waiting is not None and not waiting.done():
                    result.settle(waiting)

    def _read_heartbeats(self) -> None:
        with contextlib.suppress(OSError):
            while self._process.heartbeat.recv(4096):
                self._last_heartbeat = time.monotonic()

    def _detach(self) -> None:
        if self._loop is not None and not self._loop.is_closed():
            self._loop.remove_reader(self._process.messages.fileno())
            self._loop.remove_writer(self._process.messages.fileno())
            self._loop.remove_reader(self._process.heartbeat.fileno())
        self._loop = None
