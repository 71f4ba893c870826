"""What every route that generates does, whatever its protocol: run a request and send its reply."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

import msgspec

from ebbtide.config.server import ServerSettings
from ebbtide.request import GRAMMAR_FAILURE, IMAGE_FAILURE
from ebbtide.server.context import Context
from ebbtide.server.errors import HttpError
from ebbtide.server.exchange import Exchange
from ebbtide.server.framing import Framing
from ebbtide.serving.generation import ONLY_AT_THE_END, Generation
from ebbtide.serving.models import ServedModel
from ebbtide.serving.output_processor import ChoiceDelta, RequestState
from ebbtide.types.checks import INT64_MAX, checked_integer
from ebbtide.types.errors import InvalidRequestError

logger = logging.getLogger(__name__)


class ReplyWriter(ABC):
    """Writes what one generation produces in a protocol's terms, whole or as events."""

    generation: Generation
    is_streamed: bool
    reports_progress = False
    framing: Framing | None = None  # in place of its protocol's, for one that has state

    @abstractmethod
    def reply(self) -> object:
        """For a generation that is over."""

    def first_events(self) -> Iterable[bytes]:
        """They go out as soon as the request is queued."""
        return ()

    @abstractmethod
    def chunks(self, state: RequestState) -> Iterable[bytes]:
        """The events for all that has come of a request since its last."""

    @abstractmethod
    def small_chunks(self, state: RequestState) -> bytes | None:
        """`chunks` at once, for an unfinished request. None if they could be long."""

    def progress_event(self, state: RequestState, num_computed_tokens: int) -> bytes:
        """For a writer that `reports_progress`, while a prompt is being computed."""
        raise NotImplementedError

    def last_events(self) -> Iterable[bytes]:
        return ()


def max_tokens_of(request: object, names: Iterable[str], least: int) -> int | None:
    """The first of these fields that is given. It is only a ceiling, so no value is too large."""
    for name in names:
        if (count := getattr(request, name)) is not None:
            return checked_integer(name, min(count, INT64_MAX), least)
    return None


def new_generation(
    model: ServedModel,
    states: Sequence[RequestState],
    settings: ServerSettings,
    name: str,
    arrival: float,
    is_streamed: bool,
    stream_interval: int | None = None,
    echoes: Sequence[str] = (),
) -> Generation:
    """For a worker thread. Of the prompts' text only `echoes` is kept: it may queue for long."""
    for state in states:
        _check_calls_are_readable(state)
        if settings.enable_log_requests and not settings.disable_log_requests:
            _log_request(name, state, settings.max_log_len)
        state.prompt_text = echoes[state.index] if echoes else None
    interval = stream_interval or model.settings.stream_interval or settings.stream_interval
    wait = min(interval, model.limits.max_model_len) if is_streamed else ONLY_AT_THE_END
    return Generation(model, states, wait, arrival)


async def send_generation(context: Context, exchange: Exchange, writer: ReplyWriter) -> None:
    """Queues it and answers with what it produces. It is aborted if the client leaves."""
    generation, most_queued = writer.generation, context.settings.max_num_queued_reqs
    generation.belong_to(exchange.tenant)
    async with context.async_llm.running(generation, exchange.account, most_queued):
        if writer.is_streamed:
            if any(state.request.images for state in generation.states):
                # Commands are answered in order, so a refusal for lack of memory gets its status.
                await context.async_llm.client.call("stats")
                generation.raise_if_failed()
            await _stream(exchange, writer)
        else:
            await generation.wait_until_over()
            await exchange.reply(writer.reply())


def check_ending(state: RequestState) -> None:
    """Raises if the engine has given up on it."""
    if state.error is None:
        return
    if state.error.startswith(GRAMMAR_FAILURE):  # clients would retry a 503, and fail again
        raise HttpError(400, f"{state.error}.", param="structured_outputs")
    if state.error.startswith(IMAGE_FAILURE):
        raise HttpError(400, f"{state.error.removeprefix(f'{IMAGE_FAILURE}: ')}.")
    raise HttpError(503, f"the engine could not finish: {state.error}")


def take_only_choice(generation: Generation) -> ChoiceDelta:
    """For a protocol with one output, and no ending that says that it was aborted."""
    [state] = generation.states
    check_ending(state)
    delta = generation.take(state, 0)
    if delta.end is not None and delta.end.reason == "abort":
        raise HttpError(503, "the server aborted the request. Send it again.")
    return delta


async def _stream(exchange: Exchange, writer: ReplyWriter) -> None:
    def relay(state: RequestState) -> bool:
        if not exchange.is_keeping_up() or (events := writer.small_chunks(state)) is None:
            return False
        if events:
            exchange.write_now(events)
        return True

    def report(state: RequestState, num_computed_tokens: int) -> None:
        if exchange.is_keeping_up():
            exchange.write_now(writer.progress_event(state, num_computed_tokens))

    if writer.reports_progress:
        writer.generation.on_progress = report
    async with exchange.event_stream(writer.framing):
        await exchange.write_events(writer.first_events())
        while not writer.generation.is_over:
            # While this waits for a slow client, tokens gather and go out as one chunk.
            for state in await writer.generation.updates(relay):
                await exchange.write_events(writer.chunks(state))
        await exchange.write_events(writer.last_events())


def _check_calls_are_readable(state: RequestState) -> None:
    form = state.reply_form
    if form and form.tool_names and form.tool_parser is None:  # they would be taken for text
        raise InvalidRequestError(
            "tool_choice is auto, but the chat template shows no known format of tool calls. Name "
            "one with --tool-call-parser, or set tool_choice to required or to a function.",
            "tool_choice",
        )


def _log_request(name: str, state: RequestState, most: int) -> None:
    text, request = state.prompt_text, state.request
    start = request.prompt_token_ids[:most].tolist() if text is None else text[:most]
    fields = msgspec.json.encode(request.params).decode()
    logger.info("Request %r: prompt %r, sampling %.1000s", name, start, fields)
