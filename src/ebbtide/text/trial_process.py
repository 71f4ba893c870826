"""Starts `grammar_trial` whenever it is needed, and talks to it. It ends itself when it is idle."""

import contextlib
import json
import os
import subprocess
import sys
import threading
import weakref
from typing import Any

from ebbtide.types.errors import OverloadedError


class TrialProcess:
    """Any thread may ask, and they take turns."""

    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._lock = threading.Lock()
        self._children: list[subprocess.Popen[bytes]] = []  # one at most; the finalizer shares it
        weakref.finalize(self, _end, self._children)

    def ask(self, introduction: dict[str, Any], question: dict[str, Any]) -> dict[str, Any]:
        """`introduction` is sent only to a process that has just been started."""
        with self._lock:
            try:
                line = self._exchange(question) if self._children else b""
                if not line:
                    _end(self._children)
                    self._start()
                    line = self._exchange(introduction, question)
            except BaseException:
                _end(self._children)  # or the next question would get this one's answer
                raise
        if not line:
            raise OverloadedError("the process that compiles grammars has ended. Retry.")
        answer: dict[str, Any] = json.loads(line)
        return answer

    def _start(self) -> None:
        child = subprocess.Popen(
            # -P keeps the working directory, which may hold a checkpoint's code, off the path.
            [sys.executable, "-P", "-m", "ebbtide.text.grammar_trial", str(self._idle_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # out of reach of the terminal's Ctrl-C
        )
        self._children.append(child)
        threading.Thread(target=_reap, args=(child,), name="ebbtide-trial", daemon=True).start()

    def _exchange(self, *messages: dict[str, Any]) -> bytes:
        """Empty if the process has ended."""
        [child] = self._children
        assert child.stdin is not None
        assert child.stdout is not None
        try:
            child.stdin.writelines(json.dumps(each).encode() + b"\n" for each in messages)
            child.stdin.flush()
        except BrokenPipeError:
            return b""
        return child.stdout.readline()


def _reap(child: "subprocess.Popen[bytes]") -> None:
    """Or the child would be a zombie from its end until the next question."""
    # `child.wait` would hold a lock meanwhile, on which a fork of this process would hang at exit.
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
    child.poll()


def _end(children: "list[subprocess.Popen[bytes]]") -> None:
    while children:
        with contextlib.suppress(BrokenPipeError), children.pop() as child:
            child.kill()
