"""/v1/completions and /v1/chat/completions: admit a request, run it, and send what it produces."""

from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.generating import send_generation
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.requests import ChatRequest, CompletionRequest, RequestShape
from ebbtide.server.openai.translation import translate
from ebbtide.server.openai.writers import AnyWriter


async def complete(context: Context, exchange: Exchange) -> None:
    """Continue one or more prompts."""
    await _generate(context, exchange, CompletionRequest)


async def chat(context: Context, exchange: Exchange) -> None:
    """Answer a conversation."""
    await _generate(context, exchange, ChatRequest)


async def _generate(context: Context, exchange: Exchange, shape: RequestShape) -> None:
    async_llm, settings = context.async_llm, context.settings

    def prepare(body: bytearray) -> AnyWriter:
        request = decode_request(body, shape)
        assert isinstance(request, CompletionRequest | ChatRequest)
        if request.request_id and not exchange.has_own_id:
            exchange.request_id = request.request_id
        return translate(request, async_llm, settings, exchange.request_id, exchange.arrival)

    await send_generation(context, exchange, await context.from_body(exchange, prepare))
