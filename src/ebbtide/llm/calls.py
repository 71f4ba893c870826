"""Runs the requests of `LLM`'s calls on the engine's thread, and gives each call its outputs."""

import queue
import threading
from collections.abc import Callable, Generator, Sequence
from typing import TypeAlias

from ebbtide.engine.core import EngineCore
from ebbtide.engine.inproc_client import InprocClient
from ebbtide.engine.messages import Abort
from ebbtide.outputs import RequestOutput
from ebbtide.request import StepOutputs
from ebbtide.serving.output_processor import OutputProcessor
from ebbtide.serving.request_outputs import OutputCollector
from ebbtide.types.errors import EngineDeadError

_Inbox: TypeAlias = queue.SimpleQueue[RequestOutput | EngineDeadError]

# A Ctrl-C that lands on another thread, or just before the wait begins, does not end the wait.
_SIGNAL_CHECK_SECONDS = 0.25


class Calls:
    """Any thread may call `run`. The requests' state is touched on the engine's thread alone."""

    def __init__(self, core: EngineCore, model_name: str) -> None:
        self._model_name = model_name
        self._outputs = OutputProcessor()
        self._inboxes: dict[
            int, tuple[OutputCollector, _Inbox]
        ] = {}  # by the id of each open request
        # To the two above. The engine's thread makes them before it hands out outputs.
        self._changes: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._num_running = 0  # calls
        self._counting = threading.RLock()  # the collector may close a generator at any point
        self.client = InprocClient(core, self._on_step, self._on_death)

    def run(self, collectors: Sequence[OutputCollector]) -> Generator[RequestOutput, None, None]:
        """Yields outputs as they come. Closed or interrupted, it aborts what is still open."""
        inbox: _Inbox = queue.SimpleQueue()
        num_open = len(collectors)
        with self._counting:
            self._num_running += 1
        try:
            self._changes.put(lambda: self._open(collectors, inbox))
            requests = [collector.state.request for collector in collectors]
            self.client.call("add_unless_asleep", self._model_name, requests)
            while num_open:
                try:
                    output = inbox.get(timeout=_SIGNAL_CHECK_SECONDS)
                except queue.Empty:
                    continue
                if isinstance(output, EngineDeadError):
                    raise output
                num_open -= output.finished
                yield output
        finally:
            with self._counting:
                self._num_running -= 1
                if num_open:
                    self._give_up(collectors)

    def _on_step(self, outputs: StepOutputs) -> None:
        self._make_changes()
        for state in self._outputs.feed(outputs):
            collector, inbox = self._inboxes[state.request_id]
            if (output := collector.take()) is not None:
                inbox.put(output)
                if output.finished:
                    del self._inboxes[state.request_id]

    def _on_death(self, error: EngineDeadError) -> None:
        self._make_changes()
        for inbox in {inbox for _, inbox in self._inboxes.values()}:
            inbox.put(error)
        self._inboxes.clear()

    def _give_up(self, collectors: Sequence[OutputCollector]) -> None:
        """With no other call open, the step in progress is of no use, and may have far to go."""
        self._changes.put(lambda: self._forget(collectors))
        cuts_step = self._num_running == 0
        if cuts_step:
            self.client.core.set_interrupted(True)
        for collector in collectors:
            self.client.post(Abort(collector.state.request_id))
        if cuts_step:
            self.client.tell("set_interrupted", False)

    def _make_changes(self) -> None:
        while not self._changes.empty():
            self._changes.get()()

    def _open(self, collectors: Sequence[OutputCollector], inbox: _Inbox) -> None:
        for collector in collectors:
            self._outputs.add(collector.state)
            self._inboxes[collector.state.request_id] = (collector, inbox)

    def _forget(self, collectors: Sequence[OutputCollector]) -> None:
        for request_id in (collector.state.request_id for collector in collectors):
            if self._inboxes.pop(request_id, None) is not None:
                self._outputs.discard(request_id)
