"""Runs slow work, such as reading weights, on other threads while the engine goes on stepping.

A task is a generator. Its own code runs on the engine's thread, between steps, and so needs no
locks. It hands each slow part to `aside`, and anything may have happened by the time that returns.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from ebbtide.types.errors import EbbtideError

Result = TypeVar("Result")
Task: TypeAlias = Generator[Callable[[], Any], "Future[Any]", Result]
# The result itself if the task never had to wait.
Eventually: TypeAlias = Result | Future[Result]


def aside(work: Callable[[], Result]) -> Task[Result]:
    """`work` may touch nothing that a step or a command changes."""
    outcome: Future[Result] = yield work
    return outcome.result()


def at_once(action: Callable[[], Result]) -> Task[Result]:
    """For what is quick, but must keep its place among the tasks."""
    yield from ()
    return action()


def run_now(task: Task[Result]) -> Result:
    """All on the calling thread."""
    try:
        work = next(task)
        while True:
            outcome: Future[Any] = Future()
            _settle(outcome, work)
            work = task.send(outcome)
    except StopIteration as end:
        result: Result = end.value
        return result


def _settle(outcome: Future[Result], work: Callable[[], Result]) -> None:
    try:
        outcome.set_result(work())
    except BaseException as error:  # Ctrl-C too, so that the task cleans up
        outcome.set_exception(error)


class Background:
    """All the lanes of an engine. Unless it is `threaded`, each task ends within its `start`."""

    def __init__(self, threaded: bool) -> None:
        self.threaded = threaded
        self.busy_lanes: list[Lane] = []
        self.has_news = threading.Event()

    def poll(self) -> None:
        """Takes every task on whose slow part has ended."""
        if self.busy_lanes:
            self.has_news.clear()
            for lane in list(self.busy_lanes):
                lane.poll()

    def finish(self) -> None:
        while self.busy_lanes:
            self.busy_lanes[0].finish()


class Lane:
    """Tasks that run one after another, in the order in which they were started."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._tasks: deque[tuple[Task[Any], Future[Any]]] = deque()
        self._outcome: Future[Any] | None = None  # of the first task's slow part

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def start(self, task: Task[Result]) -> Eventually[Result]:
        """A future is settled on the engine's thread."""
        if not self._background.threaded:
            return run_now(task)
        future: Future[Result] = Future()
        self._tasks.append((task, future))
        if len(self._tasks) == 1:
            self._background.busy_lanes.append(self)
            self._advance(None)
        return future.result() if future.done() else future

    def poll(self) -> None:
        if self._outcome is not None and self._outcome.done():
            self._advance(self._outcome)

    def finish(self) -> None:
        """Blocks until every task has ended."""
        while self._outcome is not None:
            self._outcome.exception()
            self.poll()

    def _advance(self, outcome: Future[Any] | None) -> None:
        self._outcome = None
        while self._tasks:
            task, future = self._tasks[0]
            try:
                self._begin(next(task) if outcome is None else task.send(outcome))
                return
            except StopIteration as end:
                future.set_result(end.value)
            except (EbbtideError, OSError) as error:
                future.set_exception(error)
            except BaseException:  # a fault, which ends the engine
                self._tasks.clear()
                self._background.busy_lanes.remove(self)
                raise
            self._tasks.popleft()
            outcome = None
        self._background.busy_lanes.remove(self)

    def _begin(self, work: Callable[[], Any]) -> None:
        outcome: Future[Any] = Future()
        self._outcome = outcome
        outcome.add_done_callback(lambda _: self._background.has_news.set())
        name = "ebbtide-background"
        threading.Thread(target=_settle, args=(outcome, work), name=name, daemon=True).start()
