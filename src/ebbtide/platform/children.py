"""Starts one of our modules as a child process, and says how it ended."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

Child: TypeAlias = "subprocess.Popen[bytes]"


def spawn(
    module: str,
    arguments: Sequence[object] = (),
    *,
    files: Sequence[int],
    stdin: int = subprocess.DEVNULL,
    variables: Mapping[str, str] | None = None,
) -> Child:
    """The child inherits `files`, and gets those `variables` that this process does not have."""
    # A terminal or a service manager signals the whole group, yet the child must go on while its
    # parent drains. It inherits this mask, so there is no moment in which it is exposed.
    with signals_blocked(signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        return subprocess.Popen(
            # -P keeps the working directory, which may hold a checkpoint's code, off the path.
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdin=stdin,
            pass_fds=files,
            # NumPy's own threads would never be used, and spin as they start.
            env={**(variables or {}), **os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )


@contextlib.contextmanager
def signals_blocked(*signals: int) -> Iterator[None]:
    """For this thread, and for good in the processes that it starts meanwhile."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def while_parent_lives(sock: socket.socket, parent_pid: int, seconds: float) -> Iterator[None]:
    """For a child. Yields every `seconds`, until the parent has closed `sock` or has ended."""
    poll = select.poll()
    poll.register(sock, select.POLLRDHUP)
    # A fork of the parent may hold the socket open, so the parent itself is watched too.
    while not poll.poll(seconds * 1000) and os.getppid() == parent_pid:
        yield


def cause_of_death(child: Child) -> str:
    """For a child whose messages have ended."""
    try:
        status = child.wait(timeout=1)
    except subprocess.TimeoutExpired:
        return "it closed its socket"
    if status >= 0:
        return f"it exited with status {status}"
    if status == -signal.SIGKILL:
        return "it was killed (SIGKILL); if memory ran out, set a lower --memory-limit"
    return f"it got signal {-status} ({signal.strsignal(-status)})"
