"""Starts one of our modules as a child process, and says how it ended."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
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
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
    try:
        return subprocess.Popen(
            # -P keeps the working directory, which may hold a checkpoint's code, off the path.
            [sys.executable, "-P", "-m", module, *map(str, arguments)],
            stdin=stdin,
            pass_fds=files,
            # NumPy's own threads would never be used, and spin as they start.
            env={**(variables or {}), **os.environ, "OPENBLAS_NUM_THREADS": "1"},
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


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
