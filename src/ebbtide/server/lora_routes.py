"""The routes that load and unload LoRA adapters while the server runs."""

import functools

from msgspec import Struct

from ebbtide.config.lora import check_adapter_name
from ebbtide.server.admin_routes import in_turn
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.openai.decoding import decode_request
from ebbtide.serving.memory.account import Spare
from ebbtide.types.checks import refusal
from ebbtide.types.errors import InvalidRequestError

MAX_PATH_CHARACTERS = 4096


class LoadAdapterRequest(Struct):
    lora_name: str
    lora_path: str  # a folder on the server, or a hub id
    load_inplace: bool = False  # whether it may replace an adapter of that name
    base_model_name: str | None = None  # needed only if several models take adapters
    is_3d_lora_weight: bool = False  # vLLM's; the layout of experts' weights is recognised


class UnloadAdapterRequest(Struct):
    lora_name: str
    lora_int_id: int | None = None  # vLLM's, which goes by the name too


async def load_adapter(context: Context, exchange: Exchange) -> None:
    """Offer a LoRA adapter under a name. With `load_inplace` it replaces one of that name."""
    decode = functools.partial(decode_request, shape=LoadAdapterRequest)
    request = await context.from_body(exchange, decode, Spare.NOTHING)
    name, path = request.lora_name, request.lora_path
    try:
        check_adapter_name(name)
    except ValueError as problem:
        raise InvalidRequestError(f"lora_name {problem}.", "lora_name") from None
    if not 0 < len(path) <= MAX_PATH_CHARACTERS:
        raise refusal("lora_path", "a folder or a hub id", path)
    load = functools.partial(
        context.async_llm.load_adapter, name, path, request.base_model_name, request.load_inplace
    )
    await in_turn(context, load)
    await _confirm(exchange, name, "added")


async def unload_adapter(context: Context, exchange: Exchange) -> None:
    """Withdraw a LoRA adapter's name. Its open requests go on to their end."""
    decode = functools.partial(decode_request, shape=UnloadAdapterRequest)
    name = (await context.from_body(exchange, decode, Spare.NOTHING)).lora_name
    await in_turn(context, lambda: context.async_llm.unload_adapter(name))
    await _confirm(exchange, name, "removed")


async def _confirm(exchange: Exchange, name: str, change: str) -> None:
    """Clients of vLLM look for these words."""
    text = f"Success: LoRA adapter '{name}' {change} successfully."
    await exchange.reply_parts([text.encode()], "text/plain; charset=utf-8")
