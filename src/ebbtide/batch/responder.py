"""Answers requests in OpenAI's protocol, within the server's memory limit, and without HTTP.

Requests go to the engine one by one, in order. A finished answer stays charged until its turn
comes, and a long one is written only then, a piece at a time.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterable
from datetime import datetime
from typing import NamedTuple

import msgspec

from ebbtide.batch import lines
from ebbtide.batch.lines import Answer, BatchRequest
from ebbtide.batch.record import EngineFacts
from ebbtide.config.engine import by_name
from ebbtide.config.layers import ServeSettings
from ebbtide.engine_core.process import EngineProcess
from ebbtide.server.context import Context
from ebbtide.server.decoding import decode_fields
from ebbtide.server.errors import http_error_for
from ebbtide.server.json_pieces import in_pieces
from ebbtide.server.openai.decoding import decode_request
from ebbtide.server.openai.replies import ChatChoice, CompletionChoice
from ebbtide.server.openai.requests import ChatRequest, CompletionRequest
from ebbtide.server.openai.responses import translation as responses
from ebbtide.server.openai.responses.history import named_ids
from ebbtide.server.openai.responses.requests import ResponseRequest, checked_request
from ebbtide.server.openai.responses.writer import ResponseWriter
from ebbtide.server.openai.translation import translate
from ebbtide.server.openai.writers import AnyWriter
from ebbtide.server.pooling import translation as pooling
from ebbtide.server.pooling.requests import decode_pooling_request
from ebbtide.server.pooling.writers import PoolingWriter, RowsWriter
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.memory.account import Account
from ebbtide.serving.pooling.calls import PoolingCall
from ebbtide.serving.watchdog import end_engine_if_stuck
from ebbtide.types.errors import (
    EngineDeadError,
    InvalidRequestError,
    OverloadedError,
)

# For each request in flight, this many may finish ahead of a slow one before the engine runs dry.
WINDOW_PER_INFLIGHT = 16
_WAITING_BYTES = 2048  # the task and the account of a finished answer
_RETRY_SECONDS = 1.0
_MOST_TRIES_ALONE = 5  # with nothing else in flight, whose end would make room
_NO_SEED = (None, -1)


class _Finished(NamedTuple):
    answer: Answer
    rest: Iterable[bytes]  # of the answer's line
    account: Account


_Writer = AnyWriter | ResponseWriter | PoolingWriter
Take = Callable[[Answer, Iterable[bytes]], None]


class Responder:
    """Construction starts an engine and waits for the model. Use it from one event loop.

    `today` is the time that chat templates see.
    """

    def __init__(self, settings: ServeSettings, today: datetime, max_inflight: int | None) -> None:
        self._seed = settings.models[0].model.seed
        process = EngineProcess(by_name(settings.models), serving=True, interactive=False)
        async_llm = AsyncLLM(process, settings.models)
        async_llm.client.tell("pin_files")
        self.context = Context(settings, async_llm)
        model = async_llm.model_named(None)
        # By default a full batch, and as many again that wait to take a place in it.
        max_inflight = max_inflight or 2 * model.limits.max_num_seqs
        if model.inputs.tokenizer is not None:
            model.inputs.tokenizer.chat.stop_clock(today)
        self.facts = EngineFacts(model.limits.max_model_len, model.settings.device.kind)
        self._window = max_inflight * WINDOW_PER_INFLIGHT
        self._places = asyncio.Semaphore(max_inflight)
        self._num_inflight = 0
        self._turn = asyncio.Lock()
        self._one_ended = asyncio.Event()
        self._engine_died = asyncio.Event()
        async_llm.on_death = self._engine_died.set

    def close(self) -> None:
        self.context.async_llm.client.close()
        self.context.async_llm.workers.close()
        self.context.gc_monitor.close()

    async def answer_in_order(self, requests: Iterable[BatchRequest], take: Take) -> None:
        """Reads only a bounded way ahead of `take`. Several calls may run at once.

        If the engine dies or is stuck this raises EngineDeadError, and no request gets an error.
        """
        client = self.context.async_llm.client
        client.attach()
        begun: asyncio.Queue[asyncio.Task[_Finished] | None] = asyncio.Queue(self._window)
        try:
            async with asyncio.TaskGroup() as tasks:
                watches = [
                    tasks.create_task(self._fail_with_engine()),
                    tasks.create_task(
                        end_engine_if_stuck(client, self.context.settings.stall_timeout)
                    ),
                ]
                handing_on = tasks.create_task(self._hand_on(begun, take))
                for request in requests:
                    await begun.put(await self._begin(request, tasks))
                await begun.put(None)
                await handing_on
                for watch in watches:
                    watch.cancel()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _fail_with_engine(self) -> None:
        """A request that waits for memory would not hear of it."""
        await self._engine_died.wait()
        self.context.async_llm.client.check_alive()

    async def _hand_on(
        self, begun: "asyncio.Queue[asyncio.Task[_Finished] | None]", take: Take
    ) -> None:
        while (task := await begun.get()) is not None:
            answer, rest, account = await task
            with account:
                take(answer, rest)
            self._one_ended.set()

    async def _begin(
        self, request: BatchRequest, tasks: asyncio.TaskGroup
    ) -> asyncio.Task[_Finished]:
        """Returns once the engine has the request, or it has failed."""
        async with self._turn:
            await self._places.acquire()
            self._num_inflight += 1
            is_sent = asyncio.Event()

            def end(_: object) -> None:
                is_sent.set()
                self._num_inflight -= 1
                self._places.release()
                self._one_ended.set()

            task = tasks.create_task(self._answer(request, is_sent))
            task.add_done_callback(end)
            await is_sent.wait()
        return task

    async def _answer(self, request: BatchRequest, is_sent: asyncio.Event) -> _Finished:
        fault, tries_alone = request.fault, 0
        while fault is None:
            try:
                return await self._compute(request, is_sent)
            except OverloadedError as error:
                tries_alone = tries_alone + 1 if self._num_inflight == 1 else 0
                self._one_ended.clear()
                try:
                    await asyncio.wait_for(self._one_ended.wait(), _RETRY_SECONDS)
                    tries_alone = 0
                except TimeoutError:
                    fault = http_error_for(error) if tries_alone >= _MOST_TRIES_ALONE else None
            except EngineDeadError:
                raise
            except Exception as error:
                fault = http_error_for(error, request.custom_id)
        answer = lines.error_answer(request, self._seed, fault)
        return self._waiting(answer)

    def _waiting(self, answer: Answer) -> _Finished:
        account = self.context.async_llm.budget.open()
        account.charge("line", len(answer.line) + _WAITING_BYTES)
        return _Finished(answer, (), account)

    async def _compute(self, request: BatchRequest, is_sent: asyncio.Event) -> _Finished:
        async_llm, size = self.context.async_llm, len(request.body)
        if size > (most := self.context.settings.most_body_bytes(self.context.takes_images)):
            raise lines.too_long_error(most)
        with contextlib.ExitStack() as held:
            account = held.enter_context(async_llm.budget.open())
            await account.claim("body", size, "Send less")
            writer = await async_llm.workers.run(size, functools.partial(self._translate, request))
            if isinstance(writer, PoolingWriter):
                await self._pool(writer.call, account, is_sent)
            else:
                async with async_llm.running(writer.generation, account):
                    is_sent.set()
                    account.on_shed = writer.generation.fail
                    await writer.generation.wait_until_over()
            account.on_shed = None
            pieces = in_pieces(self._line(request, writer))
            start, is_long = next(pieces)
            answer = Answer(start, None, request.line_number)
            if not is_long:
                return self._waiting(answer)
            account.charge("line", 4 * len(start))
            held.pop_all()
        return _Finished(answer, (piece for piece, _ in pieces), account)

    async def _pool(self, call: PoolingCall, account: Account, is_sent: asyncio.Event) -> None:
        def on_sent() -> None:
            is_sent.set()
            account.on_shed = call.fail

        await self.context.async_llm.pooling.run(call, account, on_sent=on_sent)

    def _translate_pooling(self, request: BatchRequest) -> PoolingWriter:
        body = decode_pooling_request(request.body, lines.POOLING_SHAPES[request.url])
        request_id = body.request_id or request.own_id(self._seed)
        writer = pooling.translate(body, self.context, request_id, time.monotonic())
        if isinstance(writer, RowsWriter) and writer.is_binary:
            message = "a batch's output is JSON, so encoding_format must be float or base64."
            raise InvalidRequestError(message, "encoding_format")
        return writer

    def _translate(self, request: BatchRequest) -> _Writer:
        if request.url in lines.POOLING_SHAPES:
            return self._translate_pooling(request)
        body = _decoded(request)
        if body.stream:
            raise InvalidRequestError("stream has no place in a batch. Leave it out.", "stream")
        if body.seed in _NO_SEED:
            body.seed = request.own_seed(self._seed)
        if isinstance(body, ResponseRequest):
            caller = responses.Caller(f"resp_{request.own_id(self._seed)}", time.monotonic())
            return responses.translate(body, self.context, caller)
        request_id = body.request_id or request.own_id(self._seed)
        context = self.context
        return translate(body, context.async_llm, context.settings, request_id, time.monotonic())

    def _line(self, request: BatchRequest, writer: _Writer) -> Iterable[bytes]:
        """It leaves out what a reply owes to the clock, to chance, and to what the cache held."""
        if isinstance(writer, PoolingWriter):
            writer.created = 0
            return lines.reply_line(request, self._seed, writer.reply())
        if isinstance(writer, ResponseWriter):
            response = writer.reply(functools.partial(_call_id, request, self._seed, 0))
            response.created_at, response.completed_at = 0, None
            if response.usage is not msgspec.UNSET:
                response.usage.input_tokens_details.cached_tokens = 0
            return lines.reply_line(request, self._seed, response)
        reply = writer.reply(functools.partial(_fix_call_ids, request, self._seed))
        reply.created = 0
        if reply.usage is not msgspec.UNSET:
            reply.usage.prompt_tokens_details = msgspec.UNSET
        return lines.reply_line(request, self._seed, reply)


def _decoded(request: BatchRequest) -> CompletionRequest | ChatRequest | ResponseRequest:
    if request.url != lines.RESPONSES_URL:
        body = decode_request(request.body, lines.SHAPES[request.url])
        assert isinstance(body, CompletionRequest | ChatRequest)
        return body
    fields = decode_fields(request.body) | {"store": False}
    if named_ids(fields):
        raise InvalidRequestError(
            "a batch stores no response, so a request can name none. Put the items in input.",
            "previous_response_id" if fields.get("previous_response_id") else "input",
        )
    return checked_request(fields)


def _fix_call_ids(request: BatchRequest, seed: int, choice: CompletionChoice | ChatChoice) -> None:
    calls = choice.message.tool_calls if isinstance(choice, ChatChoice) else None
    for place, call in enumerate(calls or ()):
        call.id = _call_id(request, seed, choice.index, place, call.id)


def _call_id(request: BatchRequest, seed: int, choice: int, place: int, given: str) -> str:
    """The form stays, because some chat templates take no other back."""
    prefix, separator, random = given.rpartition("_")
    digits = request.hashed(seed, f"call {choice} {place}").hex()
    return prefix + separator + digits[: len(random)]
