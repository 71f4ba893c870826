"""Runs the requests of `LLM`'s calls on the engine's thread, and gives each call its outputs."""

import queue
import threading
from collections.abc import Generator, Sequence
from typing import TypeAlias

from ebbtide.engine.core import EngineCore
from ebbtide.engine.thread import EngineThread
from ebbtide.outputs import RequestOutput
from ebbtide.request import StepOutputs
from ebbtide.serving.output_processor import OutputProcessor
from ebbtide.serving.request_outputs import OutputCollector
from ebbtide.types.errors import EngineDeadError, InvalidRequestError

Job: TypeAlias = OutputCollector
_Inbox: TypeAlias = queue.SimpleQueue[RequestOutput | EngineDeadError]

# A Ctrl-C that lands on another thread, or just before the wait begins, does not end the wait.
_SIGNAL_CHECK_SECONDS = 0.25


class Calls:
    """Any thread may call `run`. The requests' state is touched on the engine's thread alone."""

    def __init__(self, host: EngineCore, model_name: str) -> None:
        self._host = host
        self._model_name = model_name
        self._outputs = OutputProcessor()
        self._inboxes: dict[int, tuple[Job, _Inbox]] = {}  # by the id of each open request
        self._num_running = 0  # calls
        self._counting = threading.RLock()  # the collector may close a generator at any point
        self.thread = EngineThread(host, self)

    def run(self, jobs: Sequence[Job]) -> Generator[RequestOutput, None, None]:
        """Yields outputs as they come. Closed or interrupted, it aborts what is still open."""
        inbox: _Inbox = queue.SimpleQueue()
        num_open = len(jobs)
        with self._counting:
            self._num_running += 1
        try:
            self.thread.call(lambda: self._add(jobs, inbox))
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
                    self._give_up(jobs)

    def on_outputs(self, outputs: StepOutputs) -> None:
        for state in self._outputs.feed(outputs):
            job, inbox = self._inboxes[state.request_id]
            if (output := job.take()) is not None:
                inbox.put(output)
                if output.finished:
                    del self._inboxes[state.request_id]

    def on_end(self, error: EngineDeadError) -> None:
        for inbox in {inbox for _, inbox in self._inboxes.values()}:
            inbox.put(error)
        self._inboxes.clear()

    def _give_up(self, jobs: Sequence[Job]) -> None:
        """With no other call open, the step in progress is of no use, and may have far to go."""
        cuts_step = self._num_running == 0
        if cuts_step:
            self._host.set_interrupted(True)
        self.thread.post(lambda: self._abort(jobs))
        if cuts_step:
            self.thread.post(lambda: self._host.set_interrupted(False))

    def _add(self, jobs: Sequence[Job], inbox: _Inbox) -> None:
        if self._host.is_sleeping:
            raise InvalidRequestError("This LLM is asleep. Call wake_up() first.")
        try:
            for job in jobs:
                self._host.add(self._model_name, job.state.request)
                self._outputs.add(job.state)
                self._inboxes[job.state.request_id] = (job, inbox)
        except Exception:
            self._abort(jobs)
            raise

    def _abort(self, jobs: Sequence[Job]) -> None:
        for request_id in (job.state.request_id for job in jobs):
            if self._inboxes.pop(request_id, None) is not None:
                self._outputs.discard(request_id)
                self._host.abort(request_id)
