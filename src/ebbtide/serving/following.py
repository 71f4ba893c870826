"""Loads a model's tokenizer and limits again when the engine has taken up its new files."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import msgspec

from ebbtide.engine_core.messages import FileCheck
from ebbtide.engine_core.socket_client import SocketClient
from ebbtide.memory.plan import tokenizer_loading_bytes
from ebbtide.serving.memory.budget import RequestBudget
from ebbtide.serving.models import ServedModel
from ebbtide.types.errors import EbbtideError
from ebbtide.weights.content import Stamps

logger = logging.getLogger(__name__)

# A loaded model keeps its old files, and a broken one may stay broken, so this can go on for long.
_REPEAT_SECONDS = 1.0


@dataclass(frozen=True)
class _Attempt:
    state: tuple[Stamps, int]  # the files, and the engine's `text_version`
    start: float
    task: asyncio.Task[None]


class FileFollower:
    def __init__(
        self,
        client: SocketClient,
        budget: RequestBudget,
        replace: Callable[[ServedModel, ServedModel], None],
    ) -> None:
        """`replace` takes the old model and the new."""
        self._client = client
        self._replace = replace
        self._attempts: dict[str, _Attempt] = {}  # the latest, by model
        self._budget = budget

    async def catch_up(self, models: Iterable[ServedModel]) -> None:
        """Call it before a request is tokenised. It waits only if files have changed."""
        for model in models:
            if (task := self._task_for(model)) and not task.done():
                await asyncio.shield(task)

    def _task_for(self, model: ServedModel) -> asyncio.Task[None] | None:
        stats = self._client.stats.models.get(model.name)
        if stats is None or stats.engine.num_running or model.replaced:
            return None
        if (stamps := model.changed_stamps(stats.text_version)) is None:
            return None
        state = stamps, stats.text_version
        last, now = self._attempts.get(model.name), time.monotonic()
        if last is None or (
            last.task.done() and (last.state != state or now - last.start > _REPEAT_SECONDS)
        ):
            task = asyncio.create_task(self._follow(model, stamps))
            last = self._attempts[model.name] = _Attempt(state, now, task)
        return last.task

    async def _follow(self, old: ServedModel, stamps: Stamps) -> None:
        """If this fails, the engine goes on refusing the model's requests."""
        try:
            answer = await self._client.call("check_files", old.name)
            check = msgspec.convert(answer, FileCheck)
            if check.text_version == old.text_version:
                old.after_check(check, stamps)
                return
            vocab_size = check.model.limits.vocab_size
            async with self._budget.borrowed(tokenizer_loading_bytes(vocab_size)):
                self._replace(old, await asyncio.to_thread(old.after_check, check, stamps))
        except (EbbtideError, OSError) as error:
            logger.error("Cannot follow the files of %s: %s", old.name, error)
