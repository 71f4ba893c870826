"""Runs the requests of `LLM`'s calls on the engine's thread, and gives each call its outputs."""

import contextlib
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

from ebbtide.engine_core.core import EngineCore
from ebbtide.engine_core.inproc_client import InprocClient
from ebbtide.engine_core.messages import Abort
from ebbtide.outputs import RequestOutput
from ebbtide.request import AnyRequest, StepOutputs
from ebbtide.serving.output_processor import OutputProcessor
from ebbtide.serving.pooling.results import PoolingState
from ebbtide.serving.request_outputs import OutputCollector
from ebbtide.types.errors import EngineDeadError

Inbox: TypeAlias = queue.SimpleQueue[RequestOutput | int | PoolingState | EngineDeadError]

# A Ctrl-C that lands on another thread, or just before the wait begins, does not end the wait.
_SIGNAL_CHECK_SECONDS = 0.25


class Calls:
    """Any thread may make a call. The requests' state is touched on the engine's thread alone."""

    def __init__(self, core: EngineCore, model_name: str) -> None:
        self._model_name = model_name
        self._outputs = OutputProcessor()
        self._inboxes: dict[
            int, tuple[OutputCollector, Inbox]
        ] = {}  # by the id of each open request
        self._pooling: dict[int, tuple[PoolingState, Inbox]] = {}
        # To the three above. The engine's thread makes them before it hands out outputs.
        self._changes: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._num_running = 0  # calls
        self._has_submitted = False  # so that requests may be open which no call counts
        self._counting = threading.RLock()  # the collector may close a generator at any point
        self.client = InprocClient(core, self._on_step, self._on_death)

    def run(self, collectors: Sequence[OutputCollector]) -> Generator[RequestOutput, None, None]:
        """Yields outputs as they come. Closed or interrupted, it aborts what is still open."""
        num_open = len(collectors)
        requests = [collector.state.request for collector in collectors]
        with self._running(requests, partial(self._open, collectors), lambda: num_open) as take:
            while num_open:
                output: RequestOutput = take()
                num_open -= output.finished
                yield output

    def pool(self, states: Sequence[PoolingState], on_progress: Callable[[int], object]) -> None:
        """Returns once each has its rows. `on_progress` gets the number of inputs newly done."""
        num_open = len(states)
        requests = [state.request for state in states]
        with self._running(requests, partial(self._open_pooling, states), lambda: num_open) as take:
            while num_open:
                news: int | PoolingState = take()
                if isinstance(news, int):
                    on_progress(news)
                else:
                    num_open -= 1
                    news.check_ending()

    def submit(self, collector: OutputCollector, inbox: Inbox) -> None:
        """For a caller that reads its own inbox, and aborts what it no longer wants."""
        self._has_submitted = True
        self._changes.put(partial(self._open, [collector], inbox))
        try:
            self.client.call("add_unless_asleep", self._model_name, [collector.state.request])
        except BaseException:
            self.abort([collector.state.request_id])
            raise

    def abort(self, request_ids: Sequence[int]) -> None:
        """Nothing more of them is put in an inbox."""
        self._changes.put(partial(self._forget, request_ids))
        for request_id in request_ids:
            self.client.post(Abort(request_id))

    @contextlib.contextmanager
    def _running(
        self,
        requests: Sequence[AnyRequest],
        open_with: Callable[[Inbox], None],
        count_open: Callable[[], int],
    ) -> Iterator[Callable[[], Any]]:
        """Queues the requests, and gives a function that waits for the next news of them."""
        inbox: Inbox = queue.SimpleQueue()
        with self._counting:
            self._num_running += 1
        try:
            self._changes.put(partial(open_with, inbox))
            self.client.call("add_unless_asleep", self._model_name, requests)
            yield partial(next_in, inbox)
        finally:
            with self._counting:
                self._num_running -= 1
                if count_open():
                    self._give_up([request.request_id for request in requests])

    def _on_step(self, outputs: StepOutputs) -> None:
        self._make_changes()
        for state in self._outputs.feed(outputs):
            collector, inbox = self._inboxes[state.request_id]
            if (output := collector.take()) is not None:
                inbox.put(output)
                if output.finished:
                    del self._inboxes[state.request_id]
        if self._pooling:
            self._take_pooled(outputs)

    def _take_pooled(self, outputs: StepOutputs) -> None:
        for pooled in outputs.pooled:
            if found := self._pooling.get(pooled.request_id):
                state, inbox = found
                state.add(pooled)
                inbox.put(pooled.num_inputs)
        for end in outputs.finished:
            if found := self._pooling.pop(end.request_id, None):
                state, inbox = found
                state.end = end
                inbox.put(state)

    def _on_death(self, error: EngineDeadError) -> None:
        self._make_changes()
        for inbox in {inbox for _, inbox in (*self._inboxes.values(), *self._pooling.values())}:
            inbox.put(error)
        self._inboxes.clear()
        self._pooling.clear()

    def _give_up(self, request_ids: Sequence[int]) -> None:
        """With no other call open, the step in progress is of no use, and may have far to go."""
        cuts_step = self._num_running == 0 and not self._has_submitted
        if cuts_step:
            self.client.core.set_interrupted(True)
        self.abort(request_ids)
        if cuts_step:
            self.client.tell("set_interrupted", False)

    def _make_changes(self) -> None:
        while not self._changes.empty():
            self._changes.get()()

    def _open(self, collectors: Sequence[OutputCollector], inbox: Inbox) -> None:
        for collector in collectors:
            self._outputs.add(collector.state)
            self._inboxes[collector.state.request_id] = (collector, inbox)

    def _open_pooling(self, states: Sequence[PoolingState], inbox: Inbox) -> None:
        self._pooling.update((state.request_id, (state, inbox)) for state in states)

    def _forget(self, request_ids: Sequence[int]) -> None:
        for request_id in request_ids:
            self._pooling.pop(request_id, None)
            if self._inboxes.pop(request_id, None) is not None:
                self._outputs.discard(request_id)


def next_in(inbox: Inbox) -> object:
    while True:
        try:
            news = inbox.get(timeout=_SIGNAL_CHECK_SECONDS)
        except queue.Empty:
            continue
        if isinstance(news, EngineDeadError):
            raise news
        return news
