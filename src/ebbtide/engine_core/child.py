"""The main program of the engine's process, and the thread that ties it to its parent."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable

import msgspec

from ebbtide.engine_core.process import ChildArguments
from ebbtide.io.logs import configure_logging
from ebbtide.platform.children import while_parent_lives
from ebbtide.platform.imports import without_gc

HEARTBEAT_SECONDS = 0.25


class Heartbeat(threading.Thread):
    """Tells the parent while there is progress, and ends the process when the parent has gone.

    It is a thread so that it works in the middle of a long step.
    """

    def __init__(self, sock: socket.socket, parent_pid: int) -> None:
        super().__init__(name="heartbeat", daemon=True)
        sock.setblocking(False)
        self._socket = sock
        self._parent_pid = parent_pid
        # A number that changes while work goes on, or None while there is nothing to do.
        self.read_progress: Callable[[], int | None] = lambda: None

    def run(self) -> None:
        seen = None
        for _ in while_parent_lives(self._socket, self._parent_pid, HEARTBEAT_SECONDS):
            progress = self.read_progress()
            if progress is None or progress != seen:
                with contextlib.suppress(OSError):  # the parent has enough heartbeats unread
                    self._socket.send(b".")
            seen = progress
        os._exit(0)


def main() -> int:
    data = sys.stdin.buffer.read()
    if not data:
        return 0  # the parent ended before it could write
    launch = msgspec.msgpack.decode(data, type=ChildArguments)
    configure_logging(launch.log_level)
    heartbeat = Heartbeat(socket.socket(fileno=launch.heartbeat_fd), launch.parent_pid)
    heartbeat.start()

    with without_gc():
        from ebbtide.engine_core.socket_transport import SocketTransport

    transport = SocketTransport(socket.socket(fileno=launch.messages_fd))
    heartbeat.read_progress = lambda: transport.read_progress()
    return transport.serve(launch)


if __name__ == "__main__":
    os._exit(main())  # nothing here needs an orderly end, and downloads may still have threads
