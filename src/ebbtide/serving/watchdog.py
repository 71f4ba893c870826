"""Ends an engine that is stuck, where nobody asks /health: under a job, or in a replica."""

import asyncio

from ebbtide.engine_core.socket_client import SocketClient
from ebbtide.types.errors import EngineDeadError

_CHECK_SECONDS = 1.0


async def end_engine_if_stuck(client: SocketClient, stall_timeout: float) -> None:
    """Returns once the engine is dead, for that reason or another."""
    was_stuck = False
    while client.death is None:
        await asyncio.sleep(_CHECK_SECONDS)
        try:
            client.check_progress(stall_timeout)
            was_stuck = False
        except EngineDeadError as error:
            if was_stuck:  # the first time, the whole machine may have been paused
                client.close(f"{error} If it was only slow, raise --stall-timeout.")
            was_stuck = True
