"""One model in a host: its engine, and the loading and unloading of its weights."""

import logging
import time
from collections.abc import Callable, Sequence

from ebbtide.engine_core.hosting.adapters import AdapterCache
from ebbtide.engine_core.hosting.background import Task, aside, run_now
from ebbtide.engine_core.hosting.images import EncoderCache
from ebbtide.engine_core.hosting.protocols import ModelEngine, RequestMemory, Weights
from ebbtide.engine_core.messages import ResolvedModel
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger, PageCounts
from ebbtide.metrics.core import ModelStats
from ebbtide.platform.system import trim_heap
from ebbtide.request import AnyRequest, PoolingRequest, StepOutputs, Vocabulary
from ebbtide.types.errors import InvalidRequestError
from ebbtide.types.sizes import format_bytes
from ebbtide.weights.watch import FileWatch

logger = logging.getLogger(__name__)

MOST_LINGER_SECONDS = 1.0
# The most that a model's disk tier gets to write the prefixes that are about to leave memory.
FLUSH_SECONDS, FLUSH_SECONDS_WHILE_SERVING = 10.0, 0.25


class HostedModel:
    """While it is unloaded its requests wait, and its cached prefixes stay good."""

    def __init__(
        self,
        needs: ModelNeeds,
        resolved: ResolvedModel,
        engine: ModelEngine,
        runners: Sequence[Weights],
        blocks: RequestMemory,
        files: FileWatch,
        ledger: Ledger,
        close_swap: Callable[[], None] = lambda: None,
        adapters: AdapterCache | None = None,
        images: EncoderCache | None = None,
    ) -> None:
        self.name = needs.name
        self.needs = needs
        self.resolved = resolved
        self.engine = engine
        self.blocks = blocks
        self.adapters = adapters
        self.images = images
        self.files = files
        self.failure: str | None = None  # of the last attempt to load it again
        self.needs_rebuild = False  # even if its files hold the same bytes
        self.text_version = 0
        self._front_end_version = 0  # the `text_version` that requests are made for
        self._vocabulary: Vocabulary | None = None
        self._unstarted: dict[int, AnyRequest] = {}  # open requests with no output yet, by id
        self._runners = runners  # the model's, and its draft model's if it has one
        self._ledger = ledger
        self._close_swap = close_swap
        self._account = f"{self.name}/loaded"
        self._num_loads = 0
        self._last_load_seconds = 0.0
        self.loaded = engine.admitting = False
        self.is_loading = False
        self.is_tidy = True  # nothing that only a running step needs is resident
        self.has_expired = True  # nor is what is kept for as long as cached prefixes
        # The times are `time.monotonic`'s.
        self.last_used = time.monotonic()
        self.waiting_since = 0.0  # when it last got work, finished a request or lost its weights
        self.compute_seconds = 0.0  # its steps' time; the busy model with the least goes next

    @property
    def has_requests(self) -> bool:
        return self.engine.num_running + self.engine.num_waiting > 0

    @property
    def lacks_memory(self) -> bool:
        """Whether that is why its last step could run nothing."""
        return self.engine.stalled and not (self.adapters and self.adapters.is_loading)

    @property
    def text_refusal(self) -> str | None:
        """Why no request may be added: its token ids were made for the files of before."""
        if self._front_end_version == self.text_version:
            return None
        return (
            f"the files of {self.name} have been replaced, and its new tokenizer is not loaded "
            "yet. Send the request again."
        )

    def set_vocabulary(self, vocabulary: Vocabulary, text_version: int) -> None:
        if text_version == self.text_version:
            self.engine.set_vocabulary(vocabulary)
            self._vocabulary, self._front_end_version = vocabulary, text_version

    def check_kind(self, request: AnyRequest) -> None:
        pools = self.resolved.limits.pooling is not None
        if isinstance(request, PoolingRequest) != pools:
            kind = "embeds or classifies, and makes no text" if pools else "only generates text"
            raise InvalidRequestError(f"{self.name} {kind}.", "model")

    def add(self, request: AnyRequest) -> None:
        self.engine.add(request)
        self._unstarted[request.request_id] = request

    def step(self) -> StepOutputs:
        outputs = self.engine.step()
        if self._unstarted:
            for start in outputs.started:
                self._unstarted.pop(start.request_id, None)
            for end in outputs.finished:
                self._unstarted.pop(end.request_id, None)
        return outputs

    def succeed(self, old: "HostedModel", same_text: bool) -> list[AnyRequest]:
        """Takes the place of a model whose files have changed, and whose aborts have been taken.

        Returns the requests that it can answer as well, which have left the old one silently.
        """
        self._num_loads += old._num_loads
        self._front_end_version = old._front_end_version
        self.text_version = old.text_version
        if self.resolved != old.resolved or not (same_text or old._vocabulary is None):
            self.text_version += 1
        if self.text_refusal is not None:
            return []
        if old._vocabulary is not None:
            self.set_vocabulary(old._vocabulary, self.text_version)
        requests = list(old._unstarted.values())
        for request in requests:
            old.engine.abort(request.request_id)
        old.take_aborts()
        return requests

    def lingers(self, now: float) -> bool:
        """Whether it has only just run dry, as it does between one client's requests.

        Waiting for the next is worth as long as loading the weights again would take.
        """
        patience = min(self._last_load_seconds, MOST_LINGER_SECONDS)
        was_busy = self.loaded and not self.is_tidy
        return was_busy and not self.has_requests and now - self.last_used < patience

    @property
    def expected_bytes(self) -> int:
        """The most of its charge that can be resident now."""
        if not self.loaded:
            return self._ledger.charges.get(self._account, 0)  # while weights come or go
        if not self.is_tidy:
            return self.charged_bytes + self._pass_bytes
        adapters = self.adapters.resident_bytes if self.adapters else 0
        return self.needs.weights + adapters + self._image_bytes

    @property
    def charged_bytes(self) -> int:
        """What unloading it would give back, besides its KV."""
        borrowed = self.adapters.borrowed_bytes if self.adapters else 0
        return self.needs.loaded_bytes * self.loaded + borrowed + self._image_bytes

    @property
    def _pass_bytes(self) -> int:
        """What running requests hold outside any page."""
        return 0 if self.blocks.pools else self.blocks.live_bytes

    @property
    def _image_bytes(self) -> int:
        return self.images.borrowed_bytes if self.images else 0

    def loading(self) -> Task[None]:
        """The caller has made room in the ledger. If this raises, the room is free again."""
        start = time.monotonic()
        self._ledger.charge(self._account, self.needs.loaded_bytes, force=True)
        self.is_loading = True
        try:
            yield from aside(self._load_weights)
        except BaseException:
            self.needs_rebuild = True  # the cause may be a changed file that only another rank sees
            self._ledger.refund(self._account)
            raise
        finally:
            self.is_loading = False
        self.loaded = self.engine.admitting = True
        self.last_used = time.monotonic()
        self._num_loads += 1
        self._last_load_seconds = self.last_used - start
        size = format_bytes(self.needs.weights)
        logger.info("Loaded %s (%s) in %.2f s", self.name, size, self._last_load_seconds)

    def resize(self, needs: ModelNeeds) -> None:
        """For a loaded model whose size has been measured."""
        self.needs = needs
        self._ledger.refund(self._account)
        self._ledger.charge(self._account, needs.loaded_bytes, force=True)

    def unloading(self, reason: str | None = None) -> Task[None]:
        """Preempts whatever runs. A reason is logged."""
        if self.loaded:
            yield from self._giving_back(reason)
            yield from aside(self.files.wait_for_hash)

    def unload(self) -> None:
        run_now(self.unloading())

    def evict(self, reason: str) -> None:
        """For a loaded model whose memory a step or a request is waiting for."""
        run_now(self._giving_back(reason))

    def tidy(self) -> None:
        """Gives back what a burst left resident. The next step takes it again."""
        for runner in self._runners:
            runner.release_scratch()
        self.engine.trim()
        trim_heap()
        self.is_tidy = True

    def expire(self) -> None:
        """`tidy` for a long rest. It also gives back what is slow to make again."""
        self.engine.drop_grammar_compiler()
        self.tidy()
        self.has_expired = True

    def take_aborts(self) -> list[StepOutputs]:
        """Reports aborted requests without running the model."""
        if self.engine.num_running:
            return []  # its next step will
        admitting, self.engine.admitting = self.engine.admitting, False
        outputs = self.step()
        self.engine.admitting = admitting
        return [outputs] if outputs.finished else []

    def drop_kv(self, flush_seconds: float = 0.0) -> None:
        """Gives back every page, and swap. The disk tier has that long to write what it lacks."""
        self.engine.preempt_all()
        self.engine.drop_swapped()
        if flush_seconds:
            self.blocks.flush(flush_seconds)
        self.blocks.sleep()

    def forget_files(self) -> None:
        """Nothing will be compared with them any more, so unloading need not hash them."""
        self.files = FileWatch({}, ())

    def close(self, flush_seconds: float = 0.0) -> None:
        self.forget_files()
        self.unload()
        self.drop_kv(flush_seconds if self.blocks.outlives_process else 0.0)
        self._close_swap()

    def stats(self, kv_room: int) -> ModelStats:
        needs = self.needs
        memory = {
            "weights": needs.weights,
            "scratch": sum(needs.scratch.values()) + self._pass_bytes,
            "tables": needs.tables,
        }
        if self.adapters is not None:
            memory["scratch"] -= needs.scratch["adapters"]
            memory["adapters"] = needs.scratch["adapters"] + self.adapters.borrowed_bytes
        if self.images is not None:
            memory["vision_tower"] = self.images.stats().tower_bytes
            memory["images"] = self._image_bytes - memory["vision_tower"]
        kv_pages = dict.fromkeys(PageCounts._fields, 0)
        for pool in self.blocks.pools:
            for state, pages in pool.pages._asdict().items():
                kv_pages[state] += pages * pool.layout.page_bytes
        # A pool has far more addresses than the limit could back.
        backed = sum(kv_pages.values()) - kv_pages["unbacked"]
        kv_pages["unbacked"] = min(kv_pages["unbacked"], max(0, kv_room - backed))
        return ModelStats(
            engine=self.engine.stats(),
            loaded=self.loaded,
            loading=self.is_loading,
            num_loads=self._num_loads,
            last_load_seconds=self._last_load_seconds,
            memory=memory if self.loaded else dict.fromkeys(memory, 0),
            kv_pages=kv_pages,
            block_size=self.blocks.block_size,
            num_blocks=max(needs.blocks_in(kv_room), default=0),
            failure=self.failure or self.text_refusal,
            text_version=self.text_version,
            adapters=self.adapters.stats() if self.adapters else None,
        )

    def _giving_back(self, reason: str | None) -> Task[None]:
        self.engine.preempt_all()
        self.loaded = self.engine.admitting = False
        if self.adapters is not None:
            self.adapters.unload_all()
        if self.images is not None:
            self.images.drop_all()
        yield from aside(self._unload_weights)
        self.expire()
        self._ledger.refund(self._account)
        self.files.hash_ahead(with_weights=self.has_requests or self.blocks.cached_blocks > 0)
        self.waiting_since = time.monotonic()
        if reason:
            logger.info("Unloaded %s: %s", self.name, reason)

    def _load_weights(self) -> None:
        try:
            for runner in self._runners:
                runner.load_weights()
        except BaseException:
            self._unload_weights()
            raise
        trim_heap()

    def _unload_weights(self) -> None:
        for runner in self._runners:
            runner.unload_weights()
