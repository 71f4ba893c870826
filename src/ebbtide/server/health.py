"""The route that tells a load balancer whether this server can answer."""

from ebbtide.server.context import Context
from ebbtide.server.http.exchange import Exchange


async def health(context: Context, exchange: Exchange) -> None:
    """200 while the engine is idle or making progress, and a model can answer."""
    await context.async_llm.check_health(context.settings.stall_timeout)
    await exchange.reply_parts([], "text/plain")
