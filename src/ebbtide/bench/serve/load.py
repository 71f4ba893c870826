"""The load generator: sends requests to an OpenAI-compatible server when due, and times them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import uvloop

from ebbtide.bench.data.datasets import SampleRequest
from ebbtide.bench.serve.http_client import Address, HttpClient, RequestFailedError
from ebbtide.bench.serve.replies import RequestResult, read_reply
from ebbtide.server.http.sockets import raise_open_file_limit

# A request may wait for hours behind thousands of others on a small machine.
DEFAULT_TIMEOUT = 6 * 3600.0


@dataclass(frozen=True)
class Target:
    """Where requests go, and what they ask for."""

    address: Address
    model: str
    chat: bool = False
    stream: bool = True
    path: str | None = None  # in place of the standard route
    extra_body: Mapping[str, Any] = field(default_factory=dict)  # ignore_eos, temperature, ...
    timeout: float = DEFAULT_TIMEOUT  # seconds for one request

    def body(self, messages: list[dict[str, str]], max_tokens: int) -> dict[str, Any]:
        body: dict[str, Any] = {"model": self.model, "stream": self.stream}
        if self.chat:
            body |= {"messages": messages, "max_completion_tokens": max_tokens}
        else:
            prompt = "\n\n".join(message["content"] for message in messages)
            body |= {"prompt": prompt, "max_tokens": max_tokens}
        if self.stream:
            body["stream_options"] = {"include_usage": True}
        return body | dict(self.extra_body)


@dataclass(frozen=True)
class LoadResult:
    duration: float  # seconds from the start to the end of the last request
    outcomes: list[RequestResult]  # one for each turn of each request, in order, failed or not


def run_load(
    target: Target,
    requests: Sequence[SampleRequest],
    max_concurrency: int | None = None,
    on_outcome: Callable[[RequestResult], object] = lambda outcome: None,
    time_limit: float | None = None,
) -> LoadResult:
    """Sends each request at its arrival time, or as soon after as `max_concurrency` allows.

    Raises TimeoutError if they have not all ended after `time_limit` seconds.
    """
    raise_open_file_limit()  # each open request holds a socket
    load = _Load(target, max_concurrency or len(requests), on_outcome)
    return uvloop.run(asyncio.wait_for(load.run(requests), time_limit))


class _Load:
    def __init__(
        self, target: Target, concurrency: int, on_outcome: Callable[[RequestResult], object]
    ) -> None:
        self._target = target
        self._path = target.path or ("/v1/chat/completions" if target.chat else "/v1/completions")
        self._client = HttpClient(target.address)
        self._places = asyncio.Semaphore(concurrency)
        self._on_outcome = on_outcome
        self._start = time.perf_counter()

    async def run(self, requests: Sequence[SampleRequest]) -> LoadResult:
        conversations: list[list[RequestResult]] = [[] for _ in requests]
        by_arrival = sorted(zip(requests, conversations, strict=True), key=lambda p: p[0].arrival)
        self._start = time.perf_counter()
        with contextlib.closing(self._client):
            async with asyncio.TaskGroup() as tasks:
                for request, outcomes in by_arrival:
                    await asyncio.sleep(max(0.0, request.arrival - self._now()))
                    await self._places.acquire()
                    tasks.create_task(self._converse(request, outcomes))
        return LoadResult(self._now(), [outcome for turns in conversations for outcome in turns])

    async def _converse(self, request: SampleRequest, outcomes: list[RequestResult]) -> None:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        for question in (request.prompt, *request.follow_ups):
            messages.append({"role": "user", "content": question})
            outcome = RequestResult(start=self._now(), prompt_tokens=request.prompt_len)
            if not outcomes:
                outcome.queue_time = max(0.0, outcome.start - request.arrival)
            if outcomes and outcomes[-1].error:
                outcome.error = "not sent: an earlier turn of its conversation failed"
            else:
                await self._send(self._target.body(messages, request.output_len), outcome)
            messages.append({"role": "assistant", "content": outcome.text})
            outcomes.append(outcome)
            self._on_outcome(outcome)
        self._places.release()

    async def _send(self, body: dict[str, Any], outcome: RequestResult) -> None:
        sent = time.perf_counter()
        try:
            response = await self._client.request("POST", self._path, body, self._target.timeout)
        except RequestFailedError as error:
            outcome.latency = time.perf_counter() - sent
            outcome.error = str(error)
        else:
            read_reply(response, sent, self._target.stream, outcome)

    def _now(self) -> float:
        return time.perf_counter() - self._start
