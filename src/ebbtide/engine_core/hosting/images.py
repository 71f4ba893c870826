"""One model's images in memory: its tower, the image being encoded, and the encoder cache.

All three are borrowed from the KV cache when an image needs them, and go back when they are idle.
An image's work is charged whole before it begins, so once begun it needs nothing more.

Where the KV cache is a device's, only the tower and its pass lie there. Pixels and encodings are
kept within the room that the plan gives them on the host.
"""

import heapq
import logging
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial

from ebbtide.engine_core.hosting.background import Background, Lane, Task, aside
from ebbtide.engine_core.hosting.vision import ImageSize, VisionEncoder
from ebbtide.memory.needs import ModelNeeds
from ebbtide.memory.pages import Ledger
from ebbtide.metrics.engine import ImageStats
from ebbtide.platform.system import trim_heap
from ebbtide.request import EngineRequest
from ebbtide.scheduler.images import Encoding, EncodingError, ImageKey
from ebbtide.types.arrays import ByteArray
from ebbtide.types.errors import EbbtideError, InvalidRequestError
from ebbtide.types.images import BadImageError, PromptImage
from ebbtide.types.sizes import MIB, format_bytes

logger = logging.getLogger(__name__)

# Of the KV room that is free. The ledger gives up cached prefixes first, which are worth more.
_PART_FOR_IDLE = 1 / 4
_UNTRIMMED_BYTES = 1 * MIB


@dataclass(slots=True)
class _Cached:
    encoding: Encoding
    num_bytes: int
    last_used: float  # on `time.monotonic`
    num_holders: int = 0
    is_new: bool = True  # no sequence has had it yet


@dataclass(slots=True)
class _Job:
    key: ImageKey
    size: ImageSize
    num_bytes: int  # with the tower, until that is loaded
    passes: Generator[None, float, Encoding] | None = None  # once the tiles and the tower are there
    error: EncodingError | None = None
    is_cancelled: bool = False


class EncoderCache:
    """An `ImageSource`."""

    def __init__(
        self,
        tower: VisionEncoder,
        needs: ModelNeeds,
        most_idle_bytes: int,
        ledger: Ledger,
        *,
        decodes_aside: bool,
        loads_aside: bool,
    ) -> None:
        """What is done aside is done on another thread, while steps go on."""
        self.config = tower.config
        # What one sequence and its images can count on, whatever else is open.
        self.room: Callable[[], int] = lambda: ledger.limit
        self.host_room: Callable[[], int] = lambda: 0  # beside a device
        self.wanted_bytes = 0  # with the tower, for the image that is encoded or lacks room
        self._tower = tower
        self._needs = needs
        self._most_idle_bytes = most_idle_bytes
        self._ledger = ledger
        self._account = f"{needs.name}/images"
        self._reading = Lane(Background(threaded=decodes_aside))
        self._loads_aside = loads_aside
        self._cached: dict[ImageKey, _Cached] = {}  # the last used comes last
        self._cached_bytes = 0
        self._tower_bytes = 0  # while it is loaded
        self._tower_used = 0.0  # on `time.monotonic`
        self._keeps_tower = False
        self._job: _Job | None = None
        self._num_queries = self._num_hits = self._num_encoded = 0

    @property
    def current(self) -> ImageKey | None:
        return None if self._job is None else self._job.key

    @property
    def _is_reading(self) -> bool:
        return self._reading.is_busy

    @property
    def _free_on_host(self) -> int:
        return max(self.host_room() - self.host_bytes, 0)

    @property
    def borrowed_bytes(self) -> int:
        return self._ledger.charges.get(self._account, 0)

    @property
    def host_bytes(self) -> int:
        """What it holds of `host_room`."""
        if not self._tower.on_device:
            return 0
        return self._cached_bytes + (self._job.size.on_host if self._job else 0)

    @property
    def is_in_use(self) -> bool:
        """Whether an image is being encoded, or its tokens computed."""
        return self._job is not None or any(each.num_holders for each in self._cached.values())

    def check(self, request: EngineRequest) -> None:
        needs, tower, room = self._needs, self._tower, self.room()
        sizes = [tower.size_of(image.file, image.preprocessing) for image in request.images]
        results = [size.result for size in sizes]
        # A step holds the images that it begins and ends in, and those between them.
        in_step = sum(heapq.nlargest(2, results)) + needs.token_budget * tower.token_bytes
        held = min(in_step, sum(results))
        for image, size in zip(request.images, sizes, strict=True):
            longest = max(tile.stop - tile.start for tile in image.tiles)
            if self.config.is_bidirectional and longest > needs.token_budget:
                raise InvalidRequestError(
                    f"{image.place} has {longest:,} tokens that must be computed in one step, and "
                    f"a step takes {needs.token_budget:,}. Raise --max-num-batched-tokens.",
                    image.place,
                )
            kv = needs.kv_bytes_until(min(image.stop + needs.max_chunk, needs.context))
            if tower.on_device:
                _require_room(image, size.alone, room - kv, "memory limit")
                _require_room(image, max(size.on_host, held), self.host_room(), "host memory limit")
            else:
                _require_room(image, max(size.alone, held), room - kv, "memory limit")

    def acquire(self, key: ImageKey) -> Encoding | None:
        if (cached := self._cached.get(key)) is None:
            return None
        self._num_queries += 1
        self._num_hits += not cached.is_new
        cached.is_new = False
        cached.num_holders += 1
        return cached.encoding

    def release(self, key: ImageKey) -> None:
        cached = self._cached[key] = self._cached.pop(key)
        cached.num_holders -= 1
        cached.last_used = time.monotonic()
        idle = sum(each.num_bytes for each in self._cached.values() if not each.num_holders)
        free = self._free_on_host if self._tower.on_device else self._ledger.available
        most = min(self._most_idle_bytes, (free + idle) * _PART_FOR_IDLE)
        while idle > most and (dropped := self._drop_oldest()):
            idle -= dropped

    def begin(self, key: ImageKey, image: PromptImage) -> bool:
        size = self._tower.size_of(image.file, image.preprocessing)
        self.wanted_bytes = size.alone
        while size.on_host > self._free_on_host:
            if not self._drop_oldest():
                return False
        if (num_bytes := self._charge(size)) is None:
            return False
        self._job = job = _Job(key, size, num_bytes)
        self._reading.start(self._preparing(job, image))
        return True

    def advance(self, seconds: float) -> bool:
        self._reading.poll()
        if (job := self._job) is None or self._is_reading:
            return False
        if job.error is not None or job.passes is None:
            self._end_job()
            if job.error is not None:
                raise job.error
            return False
        try:
            job.passes.send(seconds)
        except StopIteration as end:
            self._cached[job.key] = _Cached(end.value, job.size.result, time.monotonic())
            self._cached_bytes += job.size.result
            self._num_encoded += 1
            self._end_job()
        except BaseException:
            self._end_job()
            raise
        return True

    def cancel(self) -> None:
        self.wanted_bytes = 0
        if self._job is not None:
            self._job.is_cancelled = True
            self._reading.poll()
            if not self._is_reading:
                self._end_job()

    def give_back(self) -> bool:
        """Drops one idle thing, an encoding before the tower. Returns whether there was one."""
        if self._job is not None and self._job.is_cancelled:
            self.cancel()
            if self._job is None:
                return True
        has_dropped = not self._tower.on_device and bool(self._drop_oldest())
        return has_dropped or self._unload_tower()

    def drop_idle(self, encodings_since: float, tower_since: float) -> None:
        """Gives back what has not been used since those times."""
        if self._job is not None and self._job.is_cancelled:
            self.cancel()
        while self._drop_oldest(encodings_since):
            pass
        if self._tower_used <= tower_since:
            self._unload_tower()

    def drop_all(self) -> None:
        """No encoding may be held. It waits for an image that is being read."""
        self.cancel()
        self._reading.finish()
        self.drop_idle(time.monotonic(), time.monotonic())

    def stats(self) -> ImageStats:
        return ImageStats(self._num_queries, self._num_hits, self._num_encoded, self._tower_bytes)

    def _charge(self, size: ImageSize) -> int | None:
        """Returns the bytes, or None. The tower gives way if the bitmap needs its room."""
        if self._tower_bytes:
            self._keeps_tower = True  # or the ledger might find its room there
            try:
                num_bytes = max(size.decoding, size.encoding)
                if self._ledger.charge(self._account, num_bytes):
                    return num_bytes
            finally:
                self._keeps_tower = False
            if size.decoding <= size.encoding:
                return None
        return size.alone if self._ledger.charge(self._account, size.alone) else None

    def _preparing(self, job: _Job, image: PromptImage) -> Task[None]:
        try:
            tiles = yield from aside(partial(_decode, image))
            if not (self._tower_bytes or job.is_cancelled):
                yield from self._loading_tower(job)
        except BadImageError as error:
            job.error = EncodingError(str(error), is_own_fault=True)
        except (EbbtideError, OSError, MemoryError) as error:
            logger.error("%s cannot encode an image: %s", self._needs.name, error)
            cause = f"cannot be encoded: {str(error) or 'out of memory'}"
            job.error = EncodingError(cause.removesuffix("."), is_own_fault=False)
        else:
            if self._tower_bytes:
                job.num_bytes, job.passes = job.size.encoding, self._tower.encoding(tiles)
                next(job.passes)
                self._settle()

    def _loading_tower(self, job: _Job) -> Task[None]:
        runner, start = self._tower.runner, time.monotonic()
        try:
            if self._loads_aside:
                yield from aside(runner.load_weights)
            else:
                runner.load_weights()
        except BaseException:
            runner.unload_weights()
            raise
        self._tower_bytes = runner.weight_bytes
        job.num_bytes -= self._tower_bytes
        size, seconds = format_bytes(self._tower_bytes), time.monotonic() - start
        logger.info("Loaded the vision tower of %s (%s) in %.2f s", self._needs.name, size, seconds)

    def _end_job(self) -> None:
        assert self._job is not None
        self._job.passes, self._job, self.wanted_bytes = None, None, 0
        self._tower.runner.release_scratch()
        self._tower_used = time.monotonic()
        self._settle()

    def _drop_oldest(self, unused_since: float = float("inf")) -> int:
        """Returns its bytes, or 0 if none is idle."""
        for key, cached in self._cached.items():
            if not cached.num_holders and cached.last_used <= unused_since:
                del self._cached[key]
                cached.encoding = []
                self._cached_bytes -= cached.num_bytes
                self._settle()
                return cached.num_bytes
        return 0

    def _unload_tower(self) -> bool:
        if not self._tower_bytes or self._job is not None or self._keeps_tower:
            return False
        self._tower.runner.unload_weights()
        self._tower_bytes = 0
        self._settle()
        return True

    def _settle(self) -> None:
        held = self._tower_bytes + (self._job.num_bytes if self._job else 0)
        if not self._tower.on_device:
            held += self._cached_bytes
        if (excess := self.borrowed_bytes - held) > _UNTRIMMED_BYTES:
            trim_heap()  # the KV cache may fill what is refunded
        self._ledger.refund(self._account, excess)


def _require_room(image: PromptImage, work: int, room: int, limit: str) -> None:
    if work > room:
        raise InvalidRequestError(
            f"{image.place}, of {image.file.width:,} by {image.file.height:,} pixels, needs "
            f"{format_bytes(work)} to be decoded and encoded, and the {limit} leaves "
            f"{format_bytes(max(room, 0))}. Send a smaller image, or raise "
            f"--{limit.replace(' ', '-')}.",
            image.place,
        )


def _decode(image: PromptImage) -> list[ByteArray]:
    from ebbtide.multimodal.decoding import decode_tiles

    return decode_tiles(image.file, image.preprocessing)
