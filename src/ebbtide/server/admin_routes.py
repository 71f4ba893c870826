"""Routes that change the server: models, the memory limit, sleep, the cache and profiles.

A change that has begun goes through even if its caller leaves.
"""

import asyncio
import functools
import logging
import tempfile
from collections.abc import Awaitable, Callable
from typing import TypeVar

from ebbtide.config.memory import parse_memory_limit
from ebbtide.server.context import Context
from ebbtide.server.decoding import decode_object
from ebbtide.server.exchange import Exchange
from ebbtide.server.info_routes import card_of, offer_card
from ebbtide.server.openai import replies
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.requests import MemoryLimitRequest, NamedModel
from ebbtide.serving.memory.account import Spare
from ebbtide.serving.models import NoModelError, ServedModel
from ebbtide.types.checks import refusal, shown
from ebbtide.types.errors import EbbtideError, InvalidRequestError

Result = TypeVar("Result")

logger = logging.getLogger(__name__)


async def add_model(context: Context, exchange: Exchange) -> None:
    """Load a model into the running server. The body holds `model` and any of its settings."""
    keywords = await context.from_body(exchange, decode_object, Spare.NOTHING)
    settings = context.served.for_added_model(keywords)
    model = await in_turn(context, lambda: context.async_llm.add_model(settings))
    await exchange.reply(card_of(context, model, model.name))


async def load_model(context: Context, exchange: Exchange) -> None:
    """Load a served model's weights now, and not at its next request."""

    def find(body: bytearray) -> ServedModel:
        return context.async_llm.model_named(decode_request(body, NamedModel).model)

    model = await context.from_body(exchange, find, Spare.NOTHING)
    await _move_weights(context, exchange, "load_model", model)


async def unload_model(context: Context, exchange: Exchange) -> None:
    """Give back the memory of an idle model's weights. Its next request loads them again."""
    decode = functools.partial(decode_request, shape=NamedModel)
    name = (await context.from_body(exchange, decode, Spare.NOTHING)).model
    try:
        model = context.async_llm.model_named(name)
    except NoModelError:
        if context.on_demand is None:
            raise
        return await exchange.reply(offer_card(await context.on_demand.offer_named(name)))
    await _move_weights(context, exchange, "unload_model", model)


async def _move_weights(
    context: Context, exchange: Exchange, method: str, model: ServedModel
) -> None:
    await in_turn(context, lambda: context.async_llm.client.call(method, model.name))
    await exchange.reply(card_of(context, model, model.name))


async def remove_model(context: Context, exchange: Exchange) -> None:
    """Stop serving a model. Its open requests finish with the reason `abort`."""
    name = exchange.path_fields["model"]
    if not name:
        raise InvalidRequestError("name the model to remove: DELETE /v1/models/NAME.", "model")

    async def remove() -> None:
        model, adapter = context.async_llm.resolve(name, None)
        if adapter is not None:
            message = f"{name!r} is an adapter. Remove it with POST /v1/unload_lora_adapter."
            raise InvalidRequestError(message, "model")
        await context.async_llm.remove_model(model)

    await in_turn(context, remove)
    await exchange.reply(replies.DeletedModel(name))


async def set_memory_limit(context: Context, exchange: Exchange) -> None:
    """Change the memory limit. Running requests are preempted if they no longer fit."""
    decode = functools.partial(decode_request, shape=MemoryLimitRequest)
    given = (await context.from_body(exchange, decode, Spare.NOTHING)).memory_limit
    try:
        limit = parse_memory_limit(given)
    except ValueError as error:
        message = f"memory_limit {error}, not {shown(given)}."
        raise InvalidRequestError(message, "memory_limit") from None
    num_bytes = await context.async_llm.client.call("set_memory_limit", limit)
    context.responses.trim()
    await exchange.reply(replies.MemoryLimit(num_bytes))


async def reset_prefix_cache(context: Context, exchange: Exchange) -> None:
    """Forget every cached prefix."""
    if _query(exchange, "reset_running_requests", "false").lower() not in ("false", "0"):
        raise InvalidRequestError(
            "reset_running_requests is not supported. Wait for them to finish, then reset.",
            "reset_running_requests",
        )
    success = await context.async_llm.client.call("reset_prefix_cache")
    await exchange.reply(replies.Success(success))


async def sleep(context: Context, exchange: Exchange) -> None:
    """Give memory back until /wake_up. Takes `level` (0, 1, 2) and `mode` (abort, wait, keep)."""
    level = _query(exchange, "level", "1")
    if level not in ("0", "1", "2"):
        raise refusal("level", "0, 1 or 2", level)
    await context.async_llm.sleep(int(level), _query(exchange, "mode", "abort"))
    await is_sleeping(context, exchange)


async def wake_up(context: Context, exchange: Exchange) -> None:
    """End a sleep. `tags` (weights, kv_cache, scheduling) wake a part at a time."""
    await context.async_llm.client.call("wake_up", exchange.query("tags"))
    await is_sleeping(context, exchange)


async def is_sleeping(context: Context, exchange: Exchange) -> None:
    """Whether the engine is asleep."""
    await exchange.reply(replies.SleepState(await context.async_llm.is_sleeping()))


async def start_profile(context: Context, exchange: Exchange) -> None:
    """Start to record a trace."""
    await in_turn(context, context.async_llm.start_profile)
    await exchange.reply(replies.Success(True))


async def stop_profile(context: Context, exchange: Exchange) -> None:
    """Write the trace, which Perfetto opens, and say where the time went."""
    directory = context.served.process.profile.folder or tempfile.gettempdir()
    path, table = await context.async_llm.stop_profile(directory)
    for line in (*table.splitlines(), f"The trace is in {path}"):
        logger.info("%s", line)
    await exchange.reply(replies.Profile(path, table))


def _query(exchange: Exchange, name: str, default: str) -> str:
    values = exchange.query(name)
    return values[-1] if values else default


async def in_turn(context: Context, change: Callable[[], Awaitable[Result]]) -> Result:
    async def locked() -> Result:
        async with context.admin_lock:
            return await change()

    task = asyncio.create_task(locked())
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(_log_failure)
        raise


def _log_failure(task: asyncio.Task[Result]) -> None:
    if not task.cancelled() and (error := task.exception()):
        trace = None if isinstance(error, EbbtideError) else error
        logger.warning("A change failed after its caller had left: %s", error, exc_info=trace)
