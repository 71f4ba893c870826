"""Makes Ctrl-C end the program within a second, with no traceback and no process left.

Ctrl-C raises `KeyboardInterrupt` as usual, so that `finally` blocks run. That alone is not enough:
Python raises it only between bytecodes of the main thread, which may be in a long native call, and
unwinding may wait for threads that are downloading. So a watchdog thread, which the signal wakes
directly, ends the process once the grace has passed.
"""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from ebbtide.platform import owned_files

GRACE_SECONDS = 0.6
_REAP_SECONDS = 0.2
_SHOW_CURSOR = b"\x1b[?25h"  # progress bars hide it


def run_until_ctrl_c(command: Callable[[], int], status: int) -> int:
    """Ctrl-C ends the process with `status`, during the command and for as long as it exits."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return command()  # a shell has it ignored for a job in the background
    guard = _Guard(status)
    try:
        return command()
    finally:
        guard.is_over = True
        # Whatever came of the KeyboardInterrupt: libraries turn it into errors of their own.
        if guard.was_interrupted:
            with contextlib.suppress(OSError, ValueError):
                print(end="", flush=True)
            _end(status)


@contextlib.contextmanager
def ctrl_c_only_raises() -> Iterator[None]:
    """For a command that catches KeyboardInterrupt and goes on. The watchdog hears of none."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    wakeup_fd = signal.set_wakeup_fd(-1)
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup_fd, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, handler)


class _Guard:
    def __init__(self, status: int) -> None:
        self.was_interrupted = False
        self.is_over = False
        self._status = status
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._write_end, False)
        threading.Thread(target=self._watch, name="ctrl-c", daemon=True).start()
        signal.set_wakeup_fd(self._write_end, warn_on_full_buffer=False)
        signal.signal(signal.SIGINT, self._interrupt)

    def _interrupt(self, *_: object) -> None:
        if self.was_interrupted:
            return  # a second Ctrl-C would break into the clean-up, which the watchdog bounds
        self.was_interrupted = True
        if self.is_over:
            _end(self._status)
        _silence_tracebacks()
        os.write(self._write_end, bytes([signal.SIGINT]))  # an event loop may have the wake-up file
        raise KeyboardInterrupt

    def _watch(self) -> None:
        while signal.SIGINT not in os.read(self._read_end, 64):
            pass
        time.sleep(GRACE_SECONDS)
        _end(self._status)


def _silence_tracebacks() -> None:
    """Threads, tasks and finalisers fail as their work is cut short, and none of that is news."""
    threading.excepthook = lambda _: None
    sys.unraisablehook = lambda _: None
    logging.disable(logging.CRITICAL)


def _end(status: int) -> NoReturn:
    try:
        owned_files.remove_all()
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR + b"\n")
        _kill_children()
    finally:
        os._exit(status)


def _kill_children() -> None:
    import psutil

    children = psutil.Process().children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    psutil.wait_procs(children, timeout=_REAP_SECONDS)
