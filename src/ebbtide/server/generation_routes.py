"""/v1/completions and /v1/chat/completions: admit a request, run it, and send what it produces."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable

from ebbtide.memory.admission import Ticket
from ebbtide.server.context import Context
from ebbtide.server.decoding import decode_request
from ebbtide.server.exchange import Exchange
from ebbtide.server.generation import Generation, Job
from ebbtide.server.orders import Order, place_order
from ebbtide.server.requests import ChatRequest, CompletionRequest
from ebbtide.server.writers import ChatWriter, CompletionWriter, Writer
from ebbtide.types.errors import OverloadedError

# A reply that is about this large takes a millisecond to write. Larger ones go to a thread.
_INLINE_BYTES = 32 * 1024
_BYTES_PER_TOKEN = 8
_BYTES_PER_SCORE = 64
_BYTES_PER_CHOICE = 256


async def complete(context: Context, exchange: Exchange) -> None:
    """Continue one or more prompts."""
    await _generate(context, exchange, CompletionRequest)


async def chat(context: Context, exchange: Exchange) -> None:
    """Answer a conversation."""
    await _generate(context, exchange, ChatRequest)


async def _generate(
    context: Context, exchange: Exchange, shape: type[CompletionRequest] | type[ChatRequest]
) -> None:
    with context.admission.ticket() as ticket:
        prepare = functools.partial(_prepare, context, exchange, shape)
        order, writer = await context.from_body(exchange, ticket, prepare)
        async with queued(context, ticket, order.generation):
            respond = _stream if order.is_streamed else _reply
            await respond(context, exchange, ticket, order.generation, writer)


def _prepare(
    context: Context,
    exchange: Exchange,
    shape: type[CompletionRequest] | type[ChatRequest],
    body: bytes,
) -> tuple[Order, Writer]:
    request = decode_request(body, shape)
    assert isinstance(request, CompletionRequest | ChatRequest)
    if request.request_id and not exchange.has_own_id:
        exchange.request_id = request.request_id
    return order_and_writer(context, request, exchange.request_id, exchange.arrival)


def order_and_writer(
    context: Context, request: CompletionRequest | ChatRequest, request_id: str, arrival: float
) -> tuple[Order, Writer]:
    """Checks and tokenises a request. For a worker thread."""
    order = place_order(
        request,
        context.model_named(request.model),
        context.settings,
        request_id,
        arrival,
        context.gateway.new_request_id,
    )
    if isinstance(request, ChatRequest):
        return order, ChatWriter(request, order.generation, context.settings, order.reply_form)
    return order, CompletionWriter(request, order.generation, context.settings)


@contextlib.asynccontextmanager
async def queued(context: Context, ticket: Ticket, generation: Generation) -> AsyncIterator[None]:
    """In the block the generation may be started. Leaving it aborts whatever is unfinished."""
    _check_queue(generation, context.settings.max_num_queued_reqs)
    ticket.enqueue(generation.model.name, [job.request for job in generation.jobs])
    with context.gateway.opened(generation):
        await context.grammars.verify(generation)
        yield


def _check_queue(generation: Generation, limit: int) -> None:
    """A request that is larger than the whole queue is taken when the queue is empty."""
    model = generation.model
    sequences = sum(job.request.params.n for job in generation.jobs)
    if model.num_open_sequences and model.num_open_sequences + sequences > limit:
        raise OverloadedError(
            f"the queue is full: {model.name} has {model.num_open_sequences:,} sequences open, and "
            f"--max-num-queued-reqs is {limit:,}. Retry shortly."
        )


async def start(context: Context, ticket: Ticket, generation: Generation) -> None:
    """Waits for room for the reply, and sends the generation to the engine."""
    requests = [job.request for job in generation.jobs]
    await ticket.admit(requests, generation.model.builder.limits, generation.echoed_bytes)
    context.gateway.submit(generation)


async def _reply(
    context: Context, exchange: Exchange, ticket: Ticket, generation: Generation, writer: Writer
) -> None:
    await start(context, ticket, generation)
    await exchange.reply_bytes(await written_whole(context, generation, writer.whole))


async def written_whole(
    context: Context, generation: Generation, write: Callable[[], bytes]
) -> bytes:
    """Calls `write` once a started generation is over."""
    while not generation.is_over:
        await generation.news()
    size = sum(_estimated_bytes(job, with_prompt=True) for job in generation.jobs)
    return write() if size <= _INLINE_BYTES else await context.workers.run(size, write)


async def _stream(
    context: Context, exchange: Exchange, ticket: Ticket, generation: Generation, writer: Writer
) -> None:
    def relay(job: Job) -> bool:
        if not (writer.has_begun(job) and exchange.connection.is_keeping_up()):
            return False
        exchange.write_events_now(writer.chunks(job))
        return True

    params = generation.jobs[0].request.params
    is_scored = params.logprobs is not None or params.prompt_logprobs is not None
    async with exchange.event_stream():
        await start(context, ticket, generation)
        await exchange.write_events(b"")
        while not generation.is_over:
            # While this waits for a slow client, tokens gather and go out as one chunk.
            for job in await generation.news(None if is_scored else relay):
                if is_scored:
                    events = await _scored_chunks(context, writer, job)
                else:
                    events = writer.chunks(job)
                await exchange.write_events(events)
        await exchange.write_events(writer.last_chunk())


async def _scored_chunks(context: Context, writer: Writer, job: Job) -> bytes:
    """These can be large: the first may echo the prompt, and any may hold a backlog."""
    size = _estimated_bytes(job, with_prompt=not writer.has_begun(job))
    if size <= _INLINE_BYTES:
        return writer.chunks(job)
    await context.workers.run(size, functools.partial(writer.prepare_prompt_scores, job))
    taken = writer.take(job)
    return await context.workers.run(size, functools.partial(writer.events, job, taken))


def _estimated_bytes(job: Job, with_prompt: bool) -> int:
    params = job.request.params
    per_choice = _BYTES_PER_CHOICE
    if with_prompt:
        per_choice += len(job.request.prompt_token_ids) * _bytes_per_token(params.prompt_logprobs)
    output = job.renderer.num_untaken_tokens * _bytes_per_token(params.logprobs)
    return params.n * per_choice + output


def _bytes_per_token(num_listed: int | None) -> int:
    return _BYTES_PER_TOKEN if num_listed is None else _BYTES_PER_SCORE * (num_listed + 1)
