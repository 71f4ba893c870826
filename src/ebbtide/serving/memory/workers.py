"""Threads for work that is too long for the event loop: parsing, templates and tokenising."""

import asyncio
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ebbtide.multimodal.downloads import Downloads, DownloadsNeeded, download, downloaded
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.tokenizer.pieces import tokenizing_bytes
from ebbtide.types.allowance import AllowanceExceeded, allowed
from ebbtide.types.sizes import KIB

Result = TypeVar("Result")

# (most bytes of input, threads). Work waits only behind work of about its own size.
_LANES = ((32 * KIB, 2), (256 * KIB, 1), (None, 1))
# The first allowance. Work that needs more is run again, so these need only be usually enough.
_LEAST_BYTES = 128 * KIB
_BYTES_PER_INPUT_BYTE = 8
_TEMPLATE_CHARACTERS = 1024


class Turns:
    """A semaphore for one event loop after another. asyncio's belongs to the first that waits."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._loop: asyncio.AbstractEventLoop | None = None

    def get(self) -> asyncio.Semaphore:
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop, self._semaphore = loop, asyncio.Semaphore(self._count)
        return self._semaphore


class Workers:
    def __init__(self, budget: RequestBudget) -> None:
        self._budget = budget
        self._lanes = [(most, Turns(threads)) for most, threads in _LANES]
        self._threads = ThreadPoolExecutor(sum(threads for _, threads in _LANES), "ebbtide-text")

    async def run(self, input_bytes: int, work: Callable[[], Result]) -> Result:
        """Runs `work` under an allowance of memory, and again with more if it asks for more.

        If it asks for images to be downloaded, they are, and no thread waits meanwhile.
        """
        contents: dict[str, bytes] = {}

        def with_downloads() -> Result | Downloads:
            try:
                with downloaded(contents):
                    return work()
            except DownloadsNeeded as needed:
                return needed.downloads

        with self._budget.open() as account:
            while isinstance(outcome := await self._run(input_bytes, with_downloads), Downloads):
                use = f"downloads after {len(contents)}"
                claim = functools.partial(account.claim, use, advice="Send smaller images")
                contents |= await download(outcome, claim)
        return outcome

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _run(self, input_bytes: int, work: Callable[[], Result]) -> Result:
        lane = next(turns for most, turns in self._lanes if most is None or input_bytes <= most)
        needed = _LEAST_BYTES
        wanted = _LEAST_BYTES + _BYTES_PER_INPUT_BYTE * input_bytes
        wanted += tokenizing_bytes(input_bytes + _TEMPLATE_CHARACTERS)
        while True:
            outcome = await self._attempt(lane.get(), input_bytes, needed, wanted, work)
            if not isinstance(outcome, AllowanceExceeded):
                return outcome
            needed = outcome.needed_bytes
            wanted = 2 * needed

    async def _attempt(
        self,
        turn: asyncio.Semaphore,
        input_bytes: int,
        needed: int,
        wanted: int,
        work: Callable[[], Result],
    ) -> Result | AllowanceExceeded:
        await turn.acquire()
        try:
            advice = "Send fewer or shorter prompts"
            num_bytes = await self._budget.reserve(needed, wanted, advice, input_bytes)
        except BaseException:
            turn.release()
            raise

        def end(done: asyncio.Future[Result | AllowanceExceeded]) -> None:
            turn.release()
            self._budget.release(num_bytes)
            if not done.cancelled():
                done.exception()  # or it would be logged, if its caller has left

        # The thread runs on when its caller leaves, so it keeps its turn and its memory.
        running = asyncio.get_running_loop().run_in_executor(
            self._threads, functools.partial(_within, num_bytes, work)
        )
        running.add_done_callback(end)
        try:
            return await asyncio.shield(running)
        finally:
            del running  # an error's traceback leads here, and the cycle would keep the body


def _within(num_bytes: int, work: Callable[[], Result]) -> Result | AllowanceExceeded:
    try:
        with allowed(num_bytes):
            return work()
    except AllowanceExceeded as shortage:
        return AllowanceExceeded(shortage.needed_bytes)  # without the frames that it holds
