"""Answers a job on Ray Data. The files stay with the driver, which reads and writes in order."""

import contextlib
import functools
import itertools
import logging
import math
import threading
from collections.abc import Iterator
from typing import Any

import msgspec
import pyarrow
import ray
import ray.data
from ray.data.block import BlockMetadata

from ebbtide.batch.job import BatchJob
from ebbtide.batch.lines import Answer, BatchRequest, error_answer
from ebbtide.batch.record import EngineFacts
from ebbtide.cluster.jobs.engine_pool import BATCHES_PER_ENGINE, EngineWorker, PoolPlan
from ebbtide.cluster.jobs.feed import Feed
from ebbtide.cluster.shares import Share, cluster_nodes
from ebbtide.types.errors import EbbtideError

_CHUNK_BYTES = 4 << 20  # about, where requests are long
_WINDOW_CHUNKS_PER_ENGINE = 2 * BATCHES_PER_ENGINE
_ENGINES_PER_READER = 4
_WATCH_SECONDS = 10.0
# To Ray Data a chunk is one row, which holds the msgpack of one of these. The number is its index.
_Asked = tuple[int, list[BatchRequest]]
_Answered = tuple[int, list[Answer], EngineFacts]

logger = logging.getLogger(__name__)


def answer_on_ray(job: BatchJob, max_inflight: int | None, can_grow: bool) -> None:
    """For a process that is connected to Ray."""
    settings, nodes = job.settings, cluster_nodes()
    num_engines = settings.cluster.data_parallel_size
    share = Share.of(settings.cluster, settings.models[0], nodes)
    share.check_room(num_engines, nodes, ray.available_resources(), can_grow)
    plan = PoolPlan(settings, share, max_inflight, job.today)
    logger.info("Engines: %d (see --data-parallel-size). Nodes: %d.", num_engines, len(nodes))

    rows = min(plan.batch_rows, math.ceil(job.num_left / num_engines))
    rows = max(1, min(rows, _CHUNK_BYTES // job.mean_request_bytes))
    num_chunks = math.ceil(job.num_left / rows)
    own_node = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
    feed = ray.remote(Feed).options(num_cpus=0, label_selector=own_node).remote()
    window = _Window(job, feed, rows, num_engines * _WINDOW_CHUNKS_PER_ENGINE)
    with _in_our_own_words(), _watching_for_room(share, num_engines):
        requests = ray.data.read_datasource(
            _FeedSource(feed, num_chunks),
            override_num_blocks=num_chunks,
            num_cpus=0,  # the engines may have reserved them all
            compute=ray.data.TaskPoolStrategy(size=math.ceil(num_engines / _ENGINES_PER_READER)),
        )
        # Blocks as they come. `iter_batches` may hold one back until the next has arrived.
        for bundle in plan.apply(requests, AnswerChunks, None).iter_internal_ref_bundles():
            for entry in bundle.blocks:
                for row in ray.get(entry.ref).to_pylist():
                    window.take(*msgspec.msgpack.decode(row["chunk"], type=_Answered))


class AnswerChunks(EngineWorker):
    async def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        answered = []
        for row in batch.to_pylist():
            index, requests = msgspec.msgpack.decode(row["chunk"], type=_Asked)
            answered.append(msgspec.msgpack.encode((index, *await self.answer(requests))))
        return _block_of(answered)


class _Window:
    """The chunks that have been offered and are not yet written."""

    def __init__(self, job: BatchJob, feed: Any, chunk_rows: int, num_chunks: int) -> None:
        self._job = job
        self._feed = feed
        self._chunk_rows = chunk_rows
        self._num_chunks = num_chunks
        self._refused: dict[int, list[Answer]] = {}  # by chunk: of the lines that are faulty
        self._answered: dict[int, list[Answer]] = {}  # of the others, once they are back
        self._next = 0  # the chunk to write
        for index in range(num_chunks):
            self._offer(index)

    def take(self, index: int, answers: list[Answer], facts: EngineFacts) -> None:
        """Writes what is ready, and offers as much again."""
        self._job.confirm(facts)
        self._answered[index] = answers
        while self._next in self._answered:
            whole = self._answered.pop(self._next) + self._refused.pop(self._next)
            for answer in sorted(whole, key=lambda answer: answer.line_number):
                self._job.write(answer)
            self._feed.drop.remote(self._next)
            self._offer(self._next + self._num_chunks)
            self._next += 1

    def _offer(self, index: int) -> None:
        if requests := list(itertools.islice(self._job.requests, self._chunk_rows)):
            self._refused[index] = [
                error_answer(each, self._job.seed, each.fault) for each in requests if each.fault
            ]
            asked = [each for each in requests if not each.fault]
            self._feed.offer.remote(index, msgspec.msgpack.encode((index, asked)))


class _FeedSource(ray.data.Datasource):  # type: ignore[misc]
    def __init__(self, feed: Any, num_chunks: int) -> None:
        super().__init__()
        self._feed = feed
        self._num_chunks = num_chunks

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, **_: Any) -> list[ray.data.ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [
            ray.data.ReadTask(functools.partial(_read_chunk, self._feed, index), unknown)
            for index in range(self._num_chunks)
        ]


def _read_chunk(feed: Any, index: int) -> list[pyarrow.Table]:
    return [_block_of(ray.get(feed.take.remote(index)))]


def _block_of(chunks: list[bytes]) -> pyarrow.Table:
    return pyarrow.table({"chunk": pyarrow.array(chunks, pyarrow.large_binary())})


@contextlib.contextmanager
def _watching_for_room(share: Share, num_engines: int) -> Iterator[None]:
    """Ray keeps a lost engine's requests for its replacement, and waits for room in silence."""
    is_over = threading.Event()

    def watch() -> None:
        told = num_engines
        while not is_over.wait(_WATCH_SECONDS):
            room = share.room_in(cluster_nodes(), ray.cluster_resources())
            if room < num_engines and room != told:
                logger.warning(
                    "The cluster has room for %d of %d engines, and the job may wait for the "
                    "others. If no node will be added, stop it and resume it with a lower -dp.",
                    room,
                    num_engines,
                )
            told = room

    watcher = threading.Thread(target=watch, name="room", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


@contextlib.contextmanager
def _in_our_own_words() -> Iterator[None]:
    """The job shows its own progress, and reports a failure in one line."""
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.raise_original_map_exception = True
    context.execution_no_progress_timeout_s = -1  # a chunk of long answers may take hours
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    try:
        yield
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None)
        if isinstance(cause, EbbtideError):
            raise cause from None
        reason = str(cause or error).strip().removesuffix(".")[:1000]
        raise EbbtideError(f"Ray failed: {reason}. Run the command again to resume.") from None
