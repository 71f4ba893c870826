"""Stored responses, each of which lies on the replica that made it.

The front asks all replicas for what a request names by id, and puts that into its input. The
request can then go to any of them, and its prefix leads it back to the one that has it cached.
"""

from collections.abc import Mapping, Sequence

import msgspec

from ebbtide.server.context import Context
from ebbtide.server.decoding import decode_fields
from ebbtide.server.exchange import Exchange
from ebbtide.server.json_pieces import json_parts, lazy_json
from ebbtide.server.openai.responses import routes
from ebbtide.server.openai.responses.history import named_ids, whole_input
from ebbtide.server.openai.responses.store import stored_bytes
from ebbtide.server.routes import Operation
from ebbtide.types import allowance

Recalled = dict[str, list[bytes]]  # the JSON of the items, by the id that stands for them


async def _recall(context: Context, exchange: Exchange) -> None:
    """Of the ids in the body, those that this replica has."""
    found, held = {}, 0
    for given_id in msgspec.json.decode(await exchange.read_body(), type=set[str]):
        if (items := context.responses.recall(exchange.owner, given_id)) is not None:
            held += stored_bytes(items)
            await exchange.account.claim("response", held, "Name fewer stored items")
            found[given_id] = list(map(lazy_json, items))
    await exchange.reply_parts(json_parts(found))


async def _create(context: Context, exchange: Exchange) -> None:
    await routes.respond(context, exchange, recall=None)


# Only the front calls these. They have no route.
RECALL = Operation("POST", "recall", _recall)
CREATE_FROM_WHOLE_INPUT = Operation("POST", "create", _create, protocol=routes.RESPONSES)


def ids_in(body: bytes) -> set[str]:
    return set(named_ids(decode_fields(body)))


def recalled_in(reply: bytes) -> Recalled:
    found = msgspec.json.decode(reply, type=dict[str, list[msgspec.Raw]])
    return {given_id: list(map(bytes, items)) for given_id, items in found.items()}


def with_whole_input(body: bytes, recalled: Mapping[str, Sequence[bytes]]) -> bytes:
    fields = decode_fields(body)
    fields["input"] = whole_input(fields, recalled.get)
    whole = msgspec.json.encode(fields)
    allowance.keep(len(whole))
    return whole
