"""What the routes of one server share."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from ebbtide.config.layers import ServeSettings
from ebbtide.metrics.gc_monitor import GCMonitor
from ebbtide.server.errors import HttpError
from ebbtide.server.http.exchange import Exchange
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.memory.budget import Spare
from ebbtide.serving.models import ServedModel
from ebbtide.types.errors import InvalidRequestError

Result = TypeVar("Result")


class Context:
    def __init__(self, settings: ServeSettings, async_llm: AsyncLLM) -> None:
        self.settings = settings.server
        self.cluster = settings.cluster
        self.replica: int | None = None  # its rank, if this server is one of several
        self.first_model = settings.models[0]  # added models share its budget and threads
        self.async_llm = async_llm
        self.admin_lock = asyncio.Lock()
        self.gc_monitor = GCMonitor()

    def model_named(self, name: str | None) -> ServedModel:
        """A server with one model needs no name. Any thread may call this."""
        models = self.async_llm.models
        if not name and len(models) == 1:
            return next(iter(models.values()))
        if name and (model := self.async_llm.find(name)):
            return model
        offered = ", ".join(repr(name) for model in models.values() for name in model.names)
        if not name and models:
            raise InvalidRequestError(f"model is required. This server has {offered}.", "model")
        missing = (name or "")[:200]
        raise HttpError(
            404,
            f"the model {missing!r} does not exist. This server has {offered or 'no model'}.",
            param="model",
            code="model_not_found",
        )

    async def from_body(
        self, exchange: Exchange, work: Callable[[bytearray], Result], spare: Spare = Spare.REQUEST
    ) -> Result:
        """Reads the body, and does the work in a thread. The caller charges what that keeps."""
        body = await exchange.read_body(spare)
        await self.async_llm.follow_files()
        result = await self.async_llm.workers.run(len(body), lambda: work(body))
        exchange.account.charge("body", 0)
        return result
