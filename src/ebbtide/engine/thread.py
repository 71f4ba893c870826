"""Runs an `EngineCore` on a thread of its own, for callers in the same process.

Python raises KeyboardInterrupt only in the main thread. So here it can never land in the middle of
a step, and the caller gets it at once, however long the step is.
"""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from ebbtide.engine.core import EngineCore
from ebbtide.request import StepOutputs
from ebbtide.types.errors import EngineDeadError

Result = TypeVar("Result")


class OutputListener(Protocol):
    """Called on the engine's thread."""

    def on_outputs(self, outputs: StepOutputs) -> None: ...

    def on_end(self, error: EngineDeadError) -> None:
        """No more outputs will come."""


class EngineThread:
    """Owns the host from here on, and closes it. Commands run in order, between steps."""

    def __init__(self, host: EngineCore, listener: OutputListener) -> None:
        self._host = host
        self._listener = listener
        self._commands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._commands = queue.SimpleQueue()
        self._ending = threading.Lock()  # no command is queued once `_end_reason` is set
        self._end_reason: str | None = None
        self._thread = threading.Thread(target=self._run, name="ebbtide-engine", daemon=True)
        self._thread.start()

    def call(self, command: Callable[[], Result]) -> Result:
        return self._queue(command).result()

    def post(self, command: Callable[[], object]) -> None:
        """For clean-up: does not wait, and does nothing if the engine has stopped."""
        with contextlib.suppress(EngineDeadError):
            self._queue(command)

    def close(self) -> None:
        """Cuts the step in progress short, and waits for the memory to be given back."""
        self._commands.put(None)
        self._host.set_interrupted(True)
        if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
            self._thread.join()

    def _queue(self, command: Callable[[], Result]) -> Future[Result]:
        if not self._thread.is_alive():
            raise EngineDeadError(
                self._end_reason or "An LLM does not survive a fork. Make it in the child process."
            )
        future: Future[Result] = Future()
        with self._ending:
            if self._end_reason is not None:
                raise EngineDeadError(self._end_reason)
            self._commands.put((command, future))
        return future

    def _run(self) -> None:
        ending = EngineDeadError("This LLM is closed. Make a new one.")
        try:
            while self._obey_commands():
                self._step()
        except BaseException as error:
            ending = EngineDeadError(f"The engine has stopped: {error!r}. Make a new LLM.")
            ending.__cause__ = error
        with self._ending:
            self._end_reason = str(ending)
        while not self._commands.empty():
            if waiting := self._commands.get():
                waiting[1].set_exception(ending)
        self._listener.on_end(ending)
        self._host.close()

    def _obey_commands(self) -> bool:
        """Returns true when there is a step to run and no command waits; false to end."""
        while not (self._commands.empty() and self._host.has_work):
            try:
                timeout = self._host.maintain() if self._commands.empty() else None
                waiting = self._commands.get(timeout=timeout)
            except queue.Empty:
                continue
            if waiting is None:
                return False
            _obey(*waiting)
            del waiting  # or an idle engine would keep the last call's prompts alive
        return True

    def _step(self) -> None:
        all_outputs = self._host.step()
        start_ns = time.monotonic_ns()
        for outputs in all_outputs:
            self._listener.on_outputs(outputs)
        if self._host.profiler is not None:
            self._host.profiler.add("output", start_ns, time.monotonic_ns())


def _obey(command: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(command())
    except Exception as error:
        future.set_exception(error)
