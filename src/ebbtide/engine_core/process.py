"""Starts the engine's child process.

Nothing heavy is imported here, so that the child loads weights while its parent is still importing.
"""

import contextlib
import logging
import os
import socket
import subprocess
from collections.abc import Mapping

import msgspec

from ebbtide.config.engine import EngineSettings
from ebbtide.platform.children import cause_of_death, spawn

_FINISH_SECONDS = 15.0  # for the step in progress, and for the disk


class ChildArguments(msgspec.Struct):
    """What the child reads from its standard input. Arguments would show secrets to `ps`."""

    models: dict[str, EngineSettings]  # by name
    process: EngineSettings | None  # only if there is no model
    serving: bool
    interactive: bool
    log_level: str
    parent_pid: int
    messages_fd: int
    heartbeat_fd: int


class EngineProcess:
    """The child, and this side of its two sockets.

    `messages` carries commands and outputs. On `heartbeat` the child sends a byte now and then
    while it makes progress, and it exits when this end closes.
    """

    def __init__(
        self,
        models: Mapping[str, EngineSettings],
        process: EngineSettings | None = None,
        *,
        serving: bool,
        interactive: bool = True,
    ) -> None:
        """The other arguments are those of `EngineCore.for_models`."""
        self.is_serving = serving  # whether the limit covers this process too
        self.keeps_prefixes = False  # in a folder, so that it has files to finish when it ends
        self.messages, child_messages = socket.socketpair()
        self.heartbeat, child_heartbeat = socket.socketpair()
        with child_messages, child_heartbeat:
            launch = ChildArguments(
                models=dict(models),
                process=None if models else process,
                serving=serving,
                interactive=interactive,
                log_level=_log_level(),
                parent_pid=os.getpid(),
                messages_fd=child_messages.fileno(),
                heartbeat_fd=child_heartbeat.fileno(),
            )
            files = (launch.messages_fd, launch.heartbeat_fd)
            self._child = spawn("ebbtide.engine_core.child", files=files, stdin=subprocess.PIPE)
        assert self._child.stdin is not None
        # A child that has died already is reported when its messages end.
        with contextlib.suppress(BrokenPipeError), self._child.stdin as stdin:
            stdin.write(msgspec.msgpack.encode(launch))

    def close(self) -> None:
        try:
            if self.keeps_prefixes:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    self.messages.shutdown(socket.SHUT_RDWR)
                    self._child.wait(_FINISH_SECONDS)
        finally:
            self._child.kill()  # it holds nothing else that outlives it
            self._child.wait()
            self.messages.close()
            self.heartbeat.close()

    def cause_of_death(self) -> str:
        """For a child whose messages have ended."""
        return cause_of_death(self._child)


def _log_level() -> str:
    level = logging.getLogger("ebbtide").getEffectiveLevel()
    for name in ("DEBUG", "INFO", "WARNING"):
        if level <= getattr(logging, name):
            return name
    return "ERROR"
