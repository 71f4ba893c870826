"""/v1/responses: make a response, and get or delete a stored one."""

import dataclasses
import functools
import secrets
from typing import NamedTuple

from ebbtide.server.context import Context
from ebbtide.server.decoding import decode_fields
from ebbtide.server.errors import HttpError, http_error_for
from ebbtide.server.exchange import Exchange
from ebbtide.server.generating import send_generation
from ebbtide.server.openai.responses.events import AnyResponseFraming, ResponseFraming, new_event
from ebbtide.server.openai.responses.history import NOT_STORED, Recall, whole_input
from ebbtide.server.openai.responses.replies import DeletedResponse, Response
from ebbtide.server.openai.responses.requests import checked_request
from ebbtide.server.openai.responses.store import stored_bytes
from ebbtide.server.openai.responses.translation import Caller, brief_of, translate
from ebbtide.server.openai.responses.writer import ResponseWriter
from ebbtide.server.protocol import OPENAI
from ebbtide.types.checks import shown
from ebbtide.types.coercion import as_bool
from ebbtide.types.errors import InvalidRequestError, PromptTooLongError

RESPONSES = dataclasses.replace(OPENAI, framing=AnyResponseFraming())


class _Overflow(NamedTuple):
    """A stream whose prompt is too long. Codex compacts only if it hears of that in the stream."""

    brief: Response
    error: HttpError


async def create(context: Context, exchange: Exchange) -> None:
    """Answer input items, which may continue a stored response."""
    await respond(context, exchange, functools.partial(context.responses.recall, exchange.owner))


async def respond(context: Context, exchange: Exchange, recall: Recall | None) -> None:
    """Without `recall`, what the request names by id is in its input already."""
    caller = Caller(f"resp_{secrets.token_hex(16)}", exchange.arrival, exchange.owner)

    def prepare(body: bytearray) -> ResponseWriter | _Overflow:
        fields = decode_fields(body)
        if recall is not None:
            fields["input"] = whole_input(fields, recall)
        request = checked_request(fields)
        try:
            return translate(request, context, caller)
        except PromptTooLongError as error:
            if not request.stream:
                raise
            model, adapter = context.async_llm.resolve(request.model)
            brief = brief_of(request, caller.response_id, (adapter or model).name)
            return _Overflow(brief, http_error_for(error))

    prepared = await context.from_body(exchange, prepare)
    if isinstance(prepared, ResponseWriter):
        return await send_generation(context, exchange, prepared)
    framing = ResponseFraming(prepared.brief)
    async with exchange.event_stream(framing):
        await exchange.write_events(framing.parts([new_event("created", response=prepared.brief)]))
        raise prepared.error


async def retrieve(context: Context, exchange: Exchange) -> None:
    """Get a stored response."""
    if any(as_bool(value) is True for value in exchange.query("stream")):
        raise InvalidRequestError("a stored response cannot be streamed. Leave it out.", "stream")
    stored = context.responses.get(exchange.owner, exchange.path_fields["response_id"])
    if stored is None:
        raise _not_found(exchange)
    # The store may let go of it while a slow client reads.
    exchange.account.charge("response", stored_bytes(stored.parts))
    parts = stored.parts
    del stored
    await exchange.reply_parts(parts)


async def delete(context: Context, exchange: Exchange) -> None:
    """Delete a stored response."""
    response_id = exchange.path_fields["response_id"]
    if not context.responses.delete(exchange.owner, response_id):
        raise _not_found(exchange)
    await exchange.reply(DeletedResponse(response_id))


def _not_found(exchange: Exchange) -> HttpError:
    message = f"the response {shown(exchange.path_fields['response_id'])} was not found."
    return HttpError(404, f"{message} {NOT_STORED}", param="response_id")
