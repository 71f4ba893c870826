"""The main program of a tensor-parallel rank other than 0: RANK SOCKET PARENT_PID."""

import logging
import os
import select
import shutil
import socket
import sys
import threading
import time
from typing import NoReturn

from ebbtide.distributed.group import describe
from ebbtide.distributed.messages import Command, Reply, Step
from ebbtide.distributed.worker import Worker
from ebbtide.io.logs import configure_logging
from ebbtide.platform.channel import Channel, typed_arguments
from ebbtide.platform.children import while_parent_lives
from ebbtide.platform.failure import Failure
from ebbtide.types.errors import EbbtideError

logger = logging.getLogger("ebbtide.distributed.rank")

_PARENT_CHECK_SECONDS = 1.0
# A failed exchange is mostly the echo of another rank's end, and then rank 0 ends this one first.
_ECHO_SECONDS = 1.5


class Rank:
    def __init__(self, rank: int, sock: socket.socket) -> None:
        self._rank = rank
        self._channel = Channel(sock, list[Command])
        self._worker = Worker(rank)

    def watch(self, parent_pid: int) -> NoReturn:
        """Ends the process when rank 0 has gone. On a thread, so that it works during a step."""
        for _ in while_parent_lives(self._channel.socket, parent_pid, _PARENT_CHECK_SECONDS):
            pass
        if self._worker.meeting_folder:
            shutil.rmtree(self._worker.meeting_folder, ignore_errors=True)
        os._exit(0)

    def run(self) -> NoReturn:
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        try:
            while True:
                poll.poll()
                for commands in self._channel.receive():
                    for command in commands:
                        self._obey(command)
        except Exception as error:
            if not isinstance(error, EbbtideError):
                time.sleep(_ECHO_SECONDS)
                logger.exception("Tensor-parallel rank %d failed.", self._rank)
            self._send(Reply(failure=Failure("", describe(error)), is_last=True))
        os._exit(1)

    def _obey(self, command: Command) -> None:
        worker = self._worker
        if isinstance(command, Step):
            worker.runners[command.runner].step(command)
            return
        target = worker if command.runner is None else worker.runners[command.runner]
        method = getattr(type(target), command.method)
        try:
            reply = Reply(method(target, *typed_arguments(method, command.args)))
        except (EbbtideError, OSError) as error:
            if not command.may_fail:
                raise
            reply = Reply(failure=Failure.of(error))
        if command.is_question:
            self._send(reply)

    def _send(self, reply: Reply) -> None:
        self._channel.send(reply)
        while self._channel.num_unsent_bytes:
            self._channel.flush()


def main() -> NoReturn:
    number, file, parent_pid = map(int, sys.argv[1:])
    configure_logging("WARNING")
    rank = Rank(number, socket.socket(fileno=file))
    threading.Thread(target=rank.watch, args=(parent_pid,), name="heartbeat", daemon=True).start()
    rank.run()


if __name__ == "__main__":
    main()
