"""What the routes of one server share."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from ebbtide.config.layers import ServeSettings
from ebbtide.metrics.gc_monitor import GCMonitor
from ebbtide.server.decoding import check_body_size
from ebbtide.server.exchange import Exchange
from ebbtide.server.openai.responses.store import ResponseStore
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.memory.account import Spare
from ebbtide.serving.models import NoModelError

if TYPE_CHECKING:
    from ebbtide.serving.on_demand import OnDemand

Result = TypeVar("Result")


class Context:
    def __init__(self, settings: ServeSettings, async_llm: AsyncLLM) -> None:
        self.settings = settings.server
        self.cluster = settings.cluster
        self.replica: int | None = None  # its rank, if this server is one of several
        self.served = settings
        self.async_llm = async_llm
        self.responses = ResponseStore(async_llm.budget)
        self.admin_lock = asyncio.Lock()
        self.gc_monitor = GCMonitor()
        self.on_demand: OnDemand | None = None
        if settings.server.offers_models_on_demand:
            from ebbtide.serving import on_demand  # the models' code would slow other starts

            self.on_demand = on_demand.OnDemand(settings, async_llm, self.admin_lock)
            async_llm.may_have_no_model = True

    @property
    def takes_images(self) -> bool:
        """Whether any of its models does, or one that comes on demand might."""
        models = self.async_llm.models.values()
        return bool(self.on_demand) or any(model.limits.vision is not None for model in models)

    async def from_body(
        self, exchange: Exchange, work: Callable[[bytearray], Result], spare: Spare = Spare.REQUEST
    ) -> Result:
        """Reads the body, and does the work in a thread. The caller charges what that keeps."""
        takes_images = self.takes_images
        exchange.most_body_bytes = self.settings.most_body_bytes(takes_images)
        body = await exchange.read_body(spare)

        def checked_work() -> Result:
            check_body_size(body, self.settings, takes_images)
            return work(body)

        await self.async_llm.follow_files()
        while True:
            try:
                result = await self.async_llm.workers.run(len(body), checked_work)
            except NoModelError as error:
                if self.on_demand is None:
                    raise
                name = error.name
            else:
                exchange.account.charge("body", 0)
                return result
            await self.on_demand.add(name)
