"""The route that tells a load balancer whether this server can answer."""

from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange


async def health(context: Context, exchange: Exchange) -> None:
    """200 while the engine is alive, and idle or making progress."""
    context.gateway.client.check_progress(context.settings.stall_timeout)
    await exchange.reply_bytes(b"", "text/plain")
