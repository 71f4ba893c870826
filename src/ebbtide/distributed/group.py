"""Rank 0's hold on the other ranks. If any of them is lost, all are ended."""

import contextlib
import itertools
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import structs

from ebbtide.distributed.messages import Command, RankCall, Reply
from ebbtide.distributed.processes import RankProcesses
from ebbtide.platform.channel import Channel
from ebbtide.types.errors import EbbtideError, EngineDeadError, WeightsReadError
from ebbtide.types.step import StepInterrupted

# A failed exchange is mostly the echo of a rank's end, which is the better thing to report.
_ECHO_SECONDS = 2.0
_JOB_POLL_SECONDS = 0.01


class RankGroup:
    """Any thread may tell and ask, but only one may run steps. Its own watches for a rank's end."""

    def __init__(self, processes: RankProcesses) -> None:
        self._processes = processes
        self._channels = {rank: Channel(sock, Reply) for rank, sock in processes.sockets.items()}
        self._talking = threading.RLock()  # held from a question to its answers
        self._job_numbers = itertools.count()
        self._ending = threading.RLock()
        self._has_ended = threading.Event()
        self._reason = ""
        self._lost_rank: int | None = None
        self._last_words: dict[int, str] = {}
        # Called once, on any thread, when the ranks end.
        self.on_end = contextlib.ExitStack()
        # Gives the commands that must go ahead of any other.
        self.take_news: Callable[[], list[Command]] = list
        self._watcher = threading.Thread(target=self._watch, name="ebbtide-ranks", daemon=True)
        self._watcher.start()

    def tell(self, *commands: Command) -> None:
        """Does nothing once the ranks have ended, so that cleaning up cannot fail."""
        with self._talking:
            message = [*self.take_news(), *commands]
            if self._reason or not message:
                return
            for channel in self._channels.values():
                channel.send(message)
                channel.flush()
            for channel in self._channels.values():
                while channel.num_unsent_bytes and not self._reason:
                    _wait(channel.socket, select.POLLOUT)
                    channel.flush()

    def ask(
        self,
        call: RankCall,
        meanwhile: Callable[[], object] = lambda: None,
        *,
        in_step: bool = False,
    ) -> list[Any]:
        """Returns the answers of ranks 1 and up, or raises the first error of any rank."""
        self.check_alive()
        with self._talking, self._ending_if_interrupted():
            self.tell(structs.replace(call, is_question=True, may_fail=not in_step))
            try:
                with self.in_step() if in_step else contextlib.nullcontext():
                    meanwhile()
            except Exception:
                self._read_replies()
                raise
            replies = self._read_replies()
        for rank, reply in replies.items():
            if reply.failure is not None:
                error = reply.failure.to_error()
                raise type(error)(f"{self._name_of(rank)}: {error}")
        return [reply.value for reply in replies.values()]

    def ask_aside(self, call: RankCall, meanwhile: Callable[[], object]) -> list[Any]:
        """`ask` for slow work. The ranks do it on a thread, and go on with steps."""
        job = (next(self._job_numbers),)
        with self._ending_if_interrupted():
            self.tell(RankCall("start_job", (*job, call.method, call.args)))
            try:
                meanwhile()
            except Exception:
                with contextlib.suppress(EbbtideError):
                    self._finish_job(job)
                raise
            return self._finish_job(job)

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """For work in which the ranks wait for one another, so that none can give up alone."""
        self.check_alive()
        try:
            yield
        except BaseException as error:
            if type(error) in (StepInterrupted, WeightsReadError):
                raise  # they have agreed on it, or have all finished the step
            if not isinstance(error, Exception):
                self.end("the ranks were interrupted")
                raise
            if not self._has_ended.wait(_ECHO_SECONDS) and isinstance(error, EbbtideError):
                self.end(f"{self._name_of(0)} has failed: {error}")
                raise
            self.end(f"{self._name_of(0)} has failed: {describe(error)}")
            raise self._death() from error
        self.check_alive()  # an exchange that was aborted leaves a GPU's results wrong

    def check_alive(self) -> None:
        if self._reason:
            raise self._death()

    def end(self, reason: str) -> None:
        """Safe to repeat: the first reason stays."""
        with self._ending:
            if self._reason:
                return
            self._reason = reason
            for channel in self._channels.values():
                with contextlib.suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_RDWR)
            self._has_ended.set()
            self._processes.kill()
            self.on_end.close()

    def close(self) -> None:
        self.end("the ranks have been closed")
        self._watcher.join()
        self._processes.close()

    @contextlib.contextmanager
    def _ending_if_interrupted(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.end("the ranks were interrupted")  # or their answers would be taken for the next
            raise

    def _finish_job(self, job: tuple[int]) -> list[Any]:
        while not all(self.ask(RankCall("is_job_done", job))):
            time.sleep(_JOB_POLL_SECONDS)
        return self.ask(RankCall("result_of_job", job))

    def _read_replies(self) -> dict[int, Reply]:
        replies = {}
        for rank, channel in self._channels.items():
            while rank not in replies:
                self.check_alive()
                _wait(channel.socket, select.POLLIN)
                try:
                    for reply in self._receive(rank):
                        replies[rank] = reply
                except EOFError:
                    self._has_ended.wait()
        return replies

    def _receive(self, rank: int) -> list[Reply]:
        replies = self._channels[rank].receive()
        for reply in replies:
            if reply.is_last and reply.failure is not None:
                self._last_words[rank] = reply.failure.message
        return [reply for reply in replies if not reply.is_last]

    def _death(self) -> EngineDeadError:
        with self._ending:  # the process may exit on this error, so `end` must have finished
            rank, reason = self._lost_rank, self._reason
        if rank is not None:
            with contextlib.suppress(EOFError, OSError):
                self._receive(rank)
            reason = f"{self._name_of(rank)} has ended: {self._last_words.get(rank, reason)}"
        return EngineDeadError(reason.removesuffix(".") + ".")

    def _name_of(self, rank: int) -> str:
        seats = self._processes.seats
        spans_machines = len({seat.address for seat in seats}) > 1
        where = f" on {seats[rank].address}" if spans_machines else ""
        return f"tensor-parallel rank {rank}{where}"

    def _watch(self) -> None:
        poll = select.poll()
        ranks = {channel.socket.fileno(): rank for rank, channel in self._channels.items()}
        for file in ranks:
            poll.register(file, select.POLLRDHUP)
        rank = ranks[poll.poll()[0][0]]
        if self._reason:
            return
        cause = self._processes.cause_of_death(rank)
        with self._ending:
            if not self._reason:
                self._lost_rank = rank
                self.end(cause)


def describe(error: Exception) -> str:
    """One line."""
    message = str(error).partition("\n")[0]
    return message if isinstance(error, EbbtideError) else f"{type(error).__name__}: {message}"


def _wait(sock: socket.socket, event: int) -> None:
    poll = select.poll()
    poll.register(sock, event)
    poll.poll()
