"""/v1/completions and /v1/chat/completions: admit a request, run it, and send what it produces."""

from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.requests import ChatRequest, CompletionRequest, RequestShape
from ebbtide.server.openai.translation import translate
from ebbtide.server.openai.writers import AnyWriter
from ebbtide.serving.output_processor import RequestState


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

    writer = await context.from_body(exchange, prepare)
    generation = writer.generation
    generation.belong_to(exchange.tenant)
    async with async_llm.running(generation, exchange.account, settings.max_num_queued_reqs):
        if writer.is_streamed:
            await _stream(exchange, writer)
        else:
            await generation.wait_until_over()
            await exchange.reply(writer.reply())


async def _stream(exchange: Exchange, writer: AnyWriter) -> None:
    def relay(state: RequestState) -> bool:
        if not exchange.is_keeping_up() or (events := writer.small_chunks(state)) is None:
            return False
        if events:
            exchange.write_now(events)
        return True

    async with exchange.event_stream():
        while not writer.generation.is_over:
            # While this waits for a slow client, tokens gather and go out as one chunk.
            for state in await writer.generation.updates(relay):
                await exchange.write_events(writer.chunks(state))
        await exchange.write_events(writer.last_chunk())
