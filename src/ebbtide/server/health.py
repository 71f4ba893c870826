"""Tells a load balancer whether this server can answer."""

import asyncio
import contextlib

from ebbtide.engine import messages
from ebbtide.engine.client import EngineClient
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.types.errors import EngineDeadError

# A check waits this long for the step in progress, and then goes by the state from before it.
_FRESH_STATS_SECONDS = 0.25


async def health(context: Context, exchange: Exchange) -> None:
    """200 while the engine is idle or making progress, and a model can answer."""
    await check_health(context.gateway.client, context.settings.stall_timeout)
    await exchange.reply_parts([], "text/plain")


async def check_health(client: EngineClient, stall_timeout: float) -> None:
    """Raises EngineDeadError. A model that is asleep or unloaded counts as able to answer."""
    client.check_progress(stall_timeout)
    if any(model.engine.num_running for model in client.stats.models.values()):
        return
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(client.call(messages.ReadStats()), _FRESH_STATS_SECONDS)
    failures = [model.failure for model in client.stats.models.values()]
    if all(failures):
        # The causes name paths, and this route needs no key.
        reason = "The log and the reply to a request say why." if failures else "None is served."
        raise EngineDeadError(f"no model can answer. {reason}")
