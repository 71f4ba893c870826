"""Starts `trial` whenever it is needed, and talks to it. It ends itself when it is idle."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

from ebbtide.types.errors import OverloadedError

# A process that has not answered by then is stuck, or the machine is busy. So the question goes to
# a new one, which gets longer. The time is the wall's, on top of a multiple of the trial's own.
TRIAL_TIMEOUT_SECONDS = 3.0
_WALL_PER_CPU_SECOND = 3
_PATIENCE = (1, 2, 8, 32)


class TrialProcess:
    """Any thread may ask, and they take turns."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []  # one at most; the finalizer shares it
        weakref.finalize(self, _end, self._children)

    def ask(self, introduction: dict[str, Any], question: dict[str, Any]) -> dict[str, Any]:
        """`introduction` is sent only to a process that has just been started."""
        timeout = TRIAL_TIMEOUT_SECONDS + _WALL_PER_CPU_SECOND * question["seconds"]
        with self._lock:
            for patience in _PATIENCE:
                line = b""
                try:
                    messages = [question] if self._children else [introduction, question]
                    if not self._children:
                        self._start()
                    line = _exchange(self._children[0], messages, patience * timeout)
                finally:
                    if not line:
                        _end(self._children)  # or the next question would get this one's answer
                if line:
                    answer: dict[str, Any] = json.loads(line)
                    return answer
        raise OverloadedError("the process that compiles grammars does not answer. Retry.")

    def _start(self) -> None:
        child = subprocess.Popen(
            # -P keeps the working directory, which may hold a checkpoint's code, off the path.
            [sys.executable, "-P", "-m", "ebbtide.structured.trial", str(self._idle_seconds)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # out of reach of the terminal's Ctrl-C
        )
        self._children.append(child)
        threading.Thread(target=_reap, args=(child,), name="ebbtide-trial", daemon=True).start()


def _exchange(
    child: "subprocess.Popen[bytes]", messages: list[dict[str, Any]], timeout: float
) -> bytes:
    """Returns a line, or nothing if the process has ended or the time is up."""
    assert child.stdin is not None
    assert child.stdout is not None
    deadline = time.monotonic() + timeout
    unsent = memoryview(b"".join(json.dumps(each).encode() + b"\n" for each in messages))
    line = bytearray()
    os.set_blocking(child.stdin.fileno(), False)
    with selectors.DefaultSelector() as selector, contextlib.suppress(BrokenPipeError):
        selector.register(child.stdin, selectors.EVENT_WRITE)
        while unsent and selector.select(deadline - time.monotonic()):
            unsent = unsent[os.write(child.stdin.fileno(), unsent) :]
        selector.unregister(child.stdin)
        selector.register(child.stdout, selectors.EVENT_READ)
        while selector.select(deadline - time.monotonic()) and (piece := child.stdout.read(2**16)):
            line += piece
            if line.endswith(b"\n"):
                return bytes(line)
    return b""


def _reap(child: "subprocess.Popen[bytes]") -> None:
    """Or the child would be a zombie from its end until the next question."""
    # `child.wait` would hold a lock meanwhile, on which a fork of this process would hang at exit.
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        os.killpg(child.pid, signal.SIGKILL)  # a trial's fork may have outlived it
    child.poll()


def _end(children: "list[subprocess.Popen[bytes]]") -> None:
    while children:
        with children.pop() as child, contextlib.suppress(ProcessLookupError):
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
