"""Adds a model of the catalog to the engine at its first request.

Its weights then come and go as any model's do. Its tokenizer stays, until another model needs
that memory.
"""

import asyncio
import logging
import math
import time

from ebbtide.config.layers import ServeSettings
from ebbtide.serving.async_llm import AsyncLLM
from ebbtide.serving.catalog import Catalog, ModelOffer, settings_for
from ebbtide.serving.models import NoModelError, ServedModel, listed_names
from ebbtide.types.errors import EbbtideError, InvalidRequestError, OverloadedError
from ebbtide.weights import ollama

logger = logging.getLogger(__name__)

_RESCAN_SECONDS = 1.0
_FAILURE_SECONDS = 5.0  # for so long, a model that could not be added is not tried again
_GRACE_SECONDS = 1.0  # a request for a model may still be in the tokenizer's hands
_PATIENCE_SECONDS = 120.0  # for a busy model to go idle and make room
_POLL_SECONDS = 0.05


class OnDemand:
    def __init__(self, served: ServeSettings, async_llm: AsyncLLM, changing: asyncio.Lock) -> None:
        """`changing` is held by whoever adds or removes a model."""
        self._served = served
        self._async_llm = async_llm
        self._changing = changing
        self._catalog = Catalog(served)
        self._scan: asyncio.Future[None] | None = None
        self._scan_start = -math.inf
        self._additions: dict[str, asyncio.Task[EbbtideError | None]] = {}  # by name

    async def offers(self) -> dict[str, ModelOffer]:
        """By name, as the disk has them now."""
        is_stale = time.monotonic() - self._scan_start > _RESCAN_SECONDS
        if self._scan is None or (self._scan.done() and is_stale):
            self._scan_start = time.monotonic()
            self._scan = asyncio.ensure_future(asyncio.to_thread(self._catalog.scan))
        await asyncio.shield(self._scan)
        return self._catalog.offers

    async def offer_named(self, name: str | None) -> ModelOffer:
        """For a name that the engine does not know. Raises InvalidRequestError."""
        offers = await self.offers()
        offer = offers.get(name or "") or offers.get(f"{name}{ollama.DEFAULT_TAG}")
        # A model that was given at the start may have that name, and not its short form.
        served = self._async_llm.models.get(offer.stored.name) if offer else None
        if offer is None or (served is not None and name not in served.names):
            usable = (each for each, offer in offers.items() if offer.fault is None)
            names = listed_names(dict.fromkeys([*self._async_llm.models, *usable]))
            if not name:
                raise InvalidRequestError(f"model is required. This server has {names}.", "model")
            raise NoModelError(name, names)
        if offer.fault is not None:
            raise InvalidRequestError(f"{offer.stored.name} cannot run: {offer.fault}", "model")
        return offer

    async def add(self, name: str | None) -> None:
        """Requests for one model share its addition, which goes on even if they all leave."""
        offer = await self.offer_named(name)
        name = offer.stored.name
        if name not in self._additions:
            self._additions[name] = asyncio.create_task(self._adding(offer))
        if (error := await asyncio.shield(self._additions[name])) is None:
            return
        message = f"{name} cannot be loaded: {error}"
        if isinstance(error, OverloadedError):
            raise OverloadedError(message)
        raise InvalidRequestError(message, "model")

    async def _adding(self, offer: ModelOffer) -> EbbtideError | None:
        name = offer.stored.name
        try:
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while not await self._try_to_add(offer):
                await self._remove_an_idle_model(deadline)
        except EbbtideError as error:
            logger.warning("%s cannot be loaded: %s", name, error)
            asyncio.get_running_loop().call_later(_FAILURE_SECONDS, self._additions.pop, name)
            return error.with_traceback(None)
        except BaseException:
            del self._additions[name]
            raise
        del self._additions[name]
        return None

    async def _try_to_add(self, offer: ModelOffer) -> bool:
        """Returns False if it would fit only without some other model that came on demand."""
        async_llm, name = self._async_llm, offer.stored.name
        settings = settings_for(offer.stored, self._served, offline=False)
        async with self._changing:
            if name not in async_llm.models:
                try:
                    await async_llm.add_model(settings, on_demand=True)
                except OverloadedError:
                    return False
        return True

    async def _remove_an_idle_model(self, deadline: float) -> None:
        while time.monotonic() < deadline:
            async with self._changing:
                if (idle := self._longest_idle()) is not None:
                    logger.info("Removing %s until its next request, to make room", idle.name)
                    return await self._async_llm.remove_model(idle)
            await asyncio.sleep(_POLL_SECONDS)
        raise OverloadedError("the models that are busy leave it no memory. Retry shortly.")

    def _longest_idle(self) -> ServedModel | None:
        latest = time.monotonic() - _GRACE_SECONDS
        idle = [
            model
            for model in self._async_llm.models.values()
            if model.is_on_demand and model.last_asked < latest and not model.num_open_requests
        ]
        return min(idle, key=lambda model: model.last_asked, default=None)
