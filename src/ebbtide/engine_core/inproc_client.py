"""Runs the engine's loop on a thread, for callers in the same process.

Python raises KeyboardInterrupt only in the main thread. So here it can never land in the middle of
a step, and the caller gets it at once, however long the step is.
"""

import itertools
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ebbtide.engine_core.core import EngineCore
from ebbtide.engine_core.core_loop import CoreLoop
from ebbtide.engine_core.messages import Command, EngineCoreOutputs, UtilityCall
from ebbtide.request import StepOutputs
from ebbtide.types.errors import EngineDeadError


class InprocClient:
    """Owns the core from here on, and closes it. It is also the loop's `Transport`.

    Any thread may use it. `on_step` and `on_death` are called on the engine's.
    """

    is_congested = False

    def __init__(
        self,
        core: EngineCore,
        on_step: Callable[[StepOutputs], None],
        on_death: Callable[[EngineDeadError], None],
    ) -> None:
        self.core = core
        self._on_step = on_step
        self._on_death = on_death
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()  # None is the end
        self._call_ids = itertools.count()
        self._calls: dict[int, Future[Any]] = {}
        self._death: str | None = None
        self._thread = threading.Thread(target=self._run, name="ebbtide-engine", daemon=True)
        self._thread.start()

    def post(self, command: Command) -> None:
        self._commands.put(command)

    def call(self, method: str, *args: object) -> Any:
        """Calls a method of `EngineCore` between two steps, and returns its result."""
        call_id = next(self._call_ids)
        result = self._calls[call_id] = Future()
        # From here on, an engine that dies fails `result`.
        if not self._thread.is_alive() or self._death:
            raise EngineDeadError(
                self._death or "An LLM does not survive a fork. Make it in the child process."
            )
        self.post(UtilityCall(call_id, method, args))
        return result.result()

    def tell(self, method: str, *args: object) -> None:
        """A call whose result nobody waits for."""
        self.post(UtilityCall(next(self._call_ids), method, args))

    def close(self) -> None:
        """Cuts the step in progress short, and waits for the memory to be given back."""
        self._commands.put(None)
        self.core.set_interrupted(True)
        if threading.current_thread() is not self._thread:  # a finalizer may run on any thread
            self._thread.join()

    def receive(self, timeout: float) -> Sequence[Command]:
        if not timeout and self._commands.empty():  # as before most steps; an exception costs more
            return ()
        try:
            command = self._commands.get(timeout=timeout)
        except queue.Empty:
            return ()
        if command is None:
            raise EOFError
        return (command,)

    def arguments_of(self, call: UtilityCall) -> Sequence[object]:
        return call.args

    def send(self, outputs: EngineCoreOutputs) -> None:
        start_ns = time.monotonic_ns()
        for step in outputs.outputs:
            self._on_step(step)
        if outputs.outputs and self.core.profiler is not None:
            self.core.profiler.add("output", start_ns, time.monotonic_ns())
        for result in outputs.results:
            if waiting := self._calls.pop(result.call_id, None):
                result.settle(waiting)

    def _run(self) -> None:
        try:
            CoreLoop(self.core, self).run()
        except EOFError:
            death = EngineDeadError("This LLM is closed. Make a new one.")
        except BaseException as error:
            death = EngineDeadError(f"The engine has stopped: {error!r}. Make a new LLM.")
            death.__cause__ = error
        self._death = str(death)
        for waiting in self._calls.copy().values():
            waiting.set_exception(death)
        self._on_death(death)
        self.core.close()
