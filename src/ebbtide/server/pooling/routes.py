"""Admits a pooling request, runs it, and sends its results."""

from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.pooling import requests
from ebbtide.server.pooling.translation import translate
from ebbtide.server.pooling.writers import PoolingWriter, RowsWriter


async def embed(context: Context, exchange: Exchange) -> None:
    """A vector for each input."""
    await _pool(context, exchange, requests.EmbeddingRequest)


async def classify(context: Context, exchange: Exchange) -> None:
    """The probability of each class, for each input."""
    await _pool(context, exchange, requests.ClassifyRequest)


async def pool(context: Context, exchange: Exchange) -> None:
    """The result of any of a model's pooling tasks, which may have a row for each token."""
    await _pool(context, exchange, requests.PoolRequest)


async def score(context: Context, exchange: Exchange) -> None:
    """How well each document answers its query."""
    await _pool(context, exchange, requests.ScoreRequest)


async def rerank(context: Context, exchange: Exchange) -> None:
    """The documents, in the order of how well they answer the query."""
    await _pool(context, exchange, requests.RerankRequest)


async def _pool(
    context: Context, exchange: Exchange, shape: type[requests.AnyPoolingRequest]
) -> None:
    def prepare(body: bytearray) -> PoolingWriter:
        request = requests.decode_pooling_request(body, shape)
        if request.request_id and not exchange.has_own_id:
            exchange.request_id = request.request_id
        return translate(request, context, exchange.request_id, exchange.arrival)

    writer = await context.from_body(exchange, prepare)
    most_queued = context.settings.max_num_queued_reqs
    await context.async_llm.pooling.run(writer.call, exchange.account, most_queued)
    if isinstance(writer, RowsWriter) and writer.is_binary:
        parts, headers = writer.binary_parts(), writer.binary_headers()
        await exchange.reply_parts(parts, "application/octet-stream", headers=headers)
    else:
        await exchange.reply(writer.reply())
