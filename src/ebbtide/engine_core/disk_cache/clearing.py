"""Waits for cleared prefixes to leave the disk, while the steps go on."""

import time
from collections.abc import Collection
from functools import partial

from ebbtide.engine_core.hosting.background import Task, aside
from ebbtide.engine_core.hosting.hosted_model import HostedModel

_MOST_SECONDS = 2.0  # a disk that takes longer goes on deleting after the caller has its answer
_POLL_SECONDS = 0.005


def awaiting_deletion(models: Collection[HostedModel]) -> Task[bool]:
    """It polls, since only the engine's thread may ask the other ranks. The result is True."""
    deadline = time.monotonic() + _MOST_SECONDS
    while not all(model.blocks.flush(0.0) for model in models) and time.monotonic() < deadline:
        yield from aside(partial(time.sleep, _POLL_SECONDS))
    return True
