"""Routes that generate nothing: health, models, tokens, settings and metrics."""

import asyncio
import contextlib
import functools
import os
import sys
from typing import TYPE_CHECKING

from ebbtide.config.engine import public_values
from ebbtide.platform.system import proportional_bytes
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.json_pieces import lazy_list, lazy_text
from ebbtide.server.openai import replies
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.logprobs import NUMBERS_PER_BATCH
from ebbtide.server.openai.requests import DetokenizeRequest, TokenizeRequest
from ebbtide.server.openai.response_format import structured_outputs_of
from ebbtide.server.openai.translation import chat_of
from ebbtide.serving.models import NoModelError, ServedModel
from ebbtide.tokenizer.tokenizer import Tokenizer
from ebbtide.types.arrays import Int32Array
from ebbtide.types.errors import InvalidRequestError
from ebbtide.version import __version__

if TYPE_CHECKING:
    from ebbtide.serving.catalog import ModelOffer

# A scrape waits this long for the step in progress, and then shows the statistics from before it.
_FRESH_STATS_SECONDS = 0.5


async def health(context: Context, exchange: Exchange) -> None:
    """200 while the engine is idle or making progress, and a model can answer."""
    await context.async_llm.check_health(context.settings.stall_timeout)
    await exchange.reply_parts([], "text/plain")


async def version(context: Context, exchange: Exchange) -> None:
    """The release of Ebbtide."""
    await exchange.reply(replies.Version(__version__))


async def server_info(context: Context, exchange: Exchange) -> None:
    """The settings of the server and of each model as they are in effect, without secrets."""
    models = {name: model.settings.public() for name, model in context.async_llm.models.items()}
    server = public_values(context.settings) | public_values(context.cluster)
    await exchange.reply(replies.ServerInfo(__version__, server, models))


async def metrics(context: Context, exchange: Exchange) -> None:
    """Prometheus metrics."""
    from ebbtide.server import prometheus  # its library would slow the start

    # Asked for now, measured in a thread meanwhile, and waited for afterwards.
    fresh = context.async_llm.client.call("stats")
    try:
        resident = await asyncio.to_thread(proportional_bytes, os.getpid())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(fresh, _FRESH_STATS_SECONDS)
    finally:
        fresh.cancel()
    body = prometheus.exposition(context, resident)
    exchange.account.charge("reply", len(body))
    await exchange.reply_parts([body], prometheus.CONTENT_TYPE)


def card_of(context: Context, model: ServedModel, name: str) -> replies.ModelCard:
    stats = context.async_llm.client.stats.models.get(model.name)
    card = replies.ModelCard(
        name,
        model.created,
        model.settings.model.model,
        model.limits.max_model_len,
        model.tasks,
        _modalities(model.limits.vision is not None),
        loaded=stats is not None and stats.loaded,
    )
    if adapter := model.adapters.named.get(name):
        card.root, card.parent = adapter.path, model.adapters.parent_of(name)
    return card


def offer_card(offer: "ModelOffer") -> replies.ModelCard:
    stored, modalities = offer.stored, _modalities(offer.takes_images)
    created = max((changed for _, changed in stored.stamp), default=0) // 10**9
    return replies.ModelCard(
        stored.name, created, stored.address, None, offer.tasks, modalities, loaded=False
    )


def _modalities(takes_images: bool) -> tuple[str, ...]:
    return ("text", "image") if takes_images else ("text",)


async def _refresh_stats(context: Context) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(context.async_llm.client.call("stats"), _FRESH_STATS_SECONDS)


async def list_models(context: Context, exchange: Exchange) -> None:
    """Every name that `model` may take."""
    offers = await context.on_demand.offers() if context.on_demand else {}
    await _refresh_stats(context)
    cards = [
        card_of(context, model, name)
        for model in context.async_llm.models.values()
        for name in (*model.names, *model.adapters.named)
    ]
    served = {card.id for card in cards}
    cards += [
        offer_card(each)
        for name, each in offers.items()
        if name not in served and each.fault is None
    ]
    await exchange.reply(replies.ModelList(cards))


async def show_model(context: Context, exchange: Exchange) -> None:
    """One model, by any of its names."""
    name = exchange.path_fields["model"]
    if not name:
        return await list_models(context, exchange)
    await _refresh_stats(context)
    try:
        card = card_of(context, context.async_llm.model_named(name), name)
    except NoModelError:
        if context.on_demand is None:
            raise
        card = offer_card(await context.on_demand.offer_named(name))
    await exchange.reply(card)


async def tokenize(context: Context, exchange: Exchange) -> None:
    """The token ids of a text or a conversation, however long."""
    model, token_ids, with_names = await context.from_body(
        exchange, functools.partial(_tokenize, context)
    )
    await exchange.account.claim("reply", token_ids.nbytes, "Send less text")
    names = map(_tokenizer_of(model).convert_ids_to_tokens, token_ids.data)
    reply = replies.Tokens(
        len(token_ids),
        model.limits.max_model_len,
        lazy_list(token_ids.data, NUMBERS_PER_BATCH),
        lazy_list(names, NUMBERS_PER_BATCH) if with_names else None,
    )
    await exchange.reply(reply)


async def detokenize(context: Context, exchange: Exchange) -> None:
    """The text of token ids."""
    text = await context.from_body(exchange, functools.partial(_detokenize, context))
    await exchange.account.claim("reply", sys.getsizeof(text), "Send fewer tokens")
    await exchange.reply(replies.Text(lazy_text(text)))


def _tokenize(context: Context, body: bytearray) -> tuple[ServedModel, Int32Array, bool]:
    request = decode_request(body, TokenizeRequest)
    model = context.async_llm.model_named(request.model)
    tokenizer = _tokenizer_of(model)
    if (request.prompt is None) == (request.messages is None):
        raise InvalidRequestError("give either prompt or messages.", "prompt")
    if request.prompt is None:
        chat = chat_of(request, context.settings)
        asked, adds = structured_outputs_of(request), bool(request.add_special_tokens)
        token_ids = model.inputs.chat_token_ids(chat, asked, adds)
    else:
        adds = request.add_special_tokens is not False
        token_ids = tokenizer.encode_end(request.prompt, adds, None).token_ids
    return model, token_ids, bool(request.return_token_strs)


def _detokenize(context: Context, body: bytearray) -> str:
    request = decode_request(body, DetokenizeRequest)
    model = context.async_llm.model_named(request.model)
    model.inputs.prompts.check_token_ids("tokens", request.tokens)
    return _tokenizer_of(model).decode(request.tokens)


def _tokenizer_of(model: ServedModel) -> Tokenizer:
    if model.inputs.tokenizer is None:
        raise InvalidRequestError(f"{model.name} was loaded without a tokenizer.", "model")
    return model.inputs.tokenizer
