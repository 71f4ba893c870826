"""The memory that the running thread may use to parse, render and tokenise one request.

Each stage says what it is about to allocate. Outside `allowed` nothing is counted.
"""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass


class AllowanceExceeded(BaseException):
    """No failure, so no handler of failures may catch it: the work is run again with more."""

    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


@dataclass(slots=True)
class _Allowance:
    total: int
    kept: int = 0


_current: ContextVar[_Allowance | None] = ContextVar("allowance", default=None)


@contextlib.contextmanager
def allowed(num_bytes: int) -> Iterator[None]:
    token = _current.set(_Allowance(num_bytes))
    try:
        yield
    finally:
        _current.reset(token)


def left() -> float:
    """What may still be borrowed."""
    allowance = _current.get()
    return math.inf if allowance is None else allowance.total - allowance.kept


def borrow(num_bytes: int) -> None:
    """For memory that is free again before the next call."""
    allowance = _current.get()
    if allowance is not None and allowance.kept + num_bytes > allowance.total:
        raise AllowanceExceeded(allowance.kept + num_bytes)


def keep(num_bytes: int) -> None:
    """For memory that is held until the work ends."""
    borrow(num_bytes)
    if (allowance := _current.get()) is not None:
        allowance.kept += num_bytes
