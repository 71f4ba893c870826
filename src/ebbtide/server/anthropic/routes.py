"""/v1/messages and /v1/messages/count_tokens."""

from ebbtide.server.anthropic.replies import TokenCount
from ebbtide.server.anthropic.requests import CountTokensRequest, MessagesRequest, decode_request
from ebbtide.server.anthropic.translation import count_prompt_tokens, translate
from ebbtide.server.anthropic.writer import MessageWriter
from ebbtide.server.context import Context
from ebbtide.server.exchange import Exchange
from ebbtide.server.generating import send_generation


async def create_message(context: Context, exchange: Exchange) -> None:
    """Answer a conversation, in Anthropic's protocol."""

    def prepare(body: bytearray) -> MessageWriter:
        request = decode_request(body, MessagesRequest)
        return translate(request, context, exchange.request_id, exchange.arrival)

    await send_generation(context, exchange, await context.from_body(exchange, prepare))


async def count_tokens(context: Context, exchange: Exchange) -> None:
    """The length of a conversation's prompt, however long."""

    def count(body: bytearray) -> int:
        return count_prompt_tokens(decode_request(body, CountTokensRequest), context)

    await exchange.reply(TokenCount(await context.from_body(exchange, count)))
