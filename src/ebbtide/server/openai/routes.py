"""/v1/completions and /v1/chat/completions: admit a request, run it, and send what it produces."""

import functools

from ebbtide.server.context import Context
from ebbtide.server.http.exchange import Exchange
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.requests import ChatRequest, CompletionRequest
from ebbtide.server.openai.translation import Order, place_order
from ebbtide.server.openai.writers import AnyWriter, ChatWriter, CompletionWriter
from ebbtide.serving.generation import Generation
from ebbtide.serving.output_processor import RequestState


async def complete(context: Context, exchange: Exchange) -> None:
    """Continue one or more prompts."""
    await _generate(context, exchange, CompletionRequest)


async def chat(context: Context, exchange: Exchange) -> None:
    """Answer a conversation."""
    await _generate(context, exchange, ChatRequest)


async def _generate(
    context: Context, exchange: Exchange, shape: type[CompletionRequest] | type[ChatRequest]
) -> None:
    prepare = functools.partial(_prepare, context, exchange, shape)
    order, writer = await context.from_body(exchange, prepare)
    generation = order.generation
    generation.belong_to(exchange.scope["state"].get("tenant"))
    most_queued = context.settings.max_num_queued_reqs
    async with context.async_llm.running(generation, exchange.account, most_queued):
        if order.is_streamed:
            await _stream(exchange, generation, writer)
        else:
            await generation.wait_until_over()
            await exchange.reply(writer.reply())


def _prepare(
    context: Context,
    exchange: Exchange,
    shape: type[CompletionRequest] | type[ChatRequest],
    body: bytearray,
) -> tuple[Order, AnyWriter]:
    request = decode_request(body, shape)
    assert isinstance(request, CompletionRequest | ChatRequest)
    if request.request_id and not exchange.has_own_id:
        exchange.request_id = request.request_id
    return order_and_writer(context, request, exchange.request_id, exchange.arrival)


def order_and_writer(
    context: Context, request: CompletionRequest | ChatRequest, request_id: str, arrival: float
) -> tuple[Order, AnyWriter]:
    """Checks and tokenises a request. For a worker thread."""
    order = place_order(
        request,
        context.model_named(request.model),
        context.settings,
        request_id,
        arrival,
        context.async_llm.new_request_id,
    )
    if isinstance(request, ChatRequest):
        return order, ChatWriter(request, order.generation, context.settings, order.reply_form)
    return order, CompletionWriter(request, order.generation, context.settings)


async def _stream(exchange: Exchange, generation: Generation, writer: AnyWriter) -> None:
    def relay(state: RequestState) -> bool:
        if not exchange.connection.is_keeping_up():
            return False
        if (events := writer.small_chunks(state)) is None:
            return False
        exchange.write_events_now(events)
        return True

    async with exchange.event_stream():
        while not generation.is_over:
            # While this waits for a slow client, tokens gather and go out as one chunk.
            for state in await generation.news(relay):
                await exchange.write_events(writer.chunks(state))
        await exchange.write_events([writer.last_chunk()])
