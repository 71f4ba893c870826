"""Answers a job on Ray Data. The files stay with the driver, which reads and writes in order."""

import contextlib
import functools
import itertools
import logging
import math
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import pyarrow
import ray
import ray.data
from ray.data.block import BlockMetadata

from ebbtide.batch.job import BatchJob
from ebbtide.batch.lines import Answer, Request, error_answer
from ebbtide.batch.record import EngineFacts
from ebbtide.cluster.jobs.engine_pool import BATCHES_PER_ENGINE, EngineWorker, PoolPlan
from ebbtide.cluster.jobs.feed import Feed
from ebbtide.cluster.shares import Share, cluster_nodes
from ebbtide.types.errors import EbbtideError

_CHUNK_BYTES = 4 << 20  # about, where requests are long
_WINDOW_CHUNKS_PER_ENGINE = 2 * BATCHES_PER_ENGINE
_ENGINES_PER_READER = 4
_WATCH_SECONDS = 10.0
_REQUESTS = pyarrow.schema(
    {
        "custom_id": pyarrow.string(),
        "url": pyarrow.string(),
        "body": pyarrow.large_binary(),
        "line_number": pyarrow.int64(),
    }
)
_ANSWERS = pyarrow.schema(
    {
        "line": pyarrow.large_binary(),
        "failure": pyarrow.string(),
        "line_number": pyarrow.int64(),
        "max_model_len": pyarrow.int64(),
        "device": pyarrow.string(),
    }
)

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
        window.advance()
        # Blocks as they come. `iter_batches` may hold one back until the next has arrived.
        for bundle in plan.apply(requests, AnswerChunks, None).iter_internal_ref_bundles():
            for entry in bundle.blocks:
                window.take(ray.get(entry.ref).to_pylist())
            window.advance()


class AnswerChunks(EngineWorker):
    async def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        answers, facts = await self.answer([Request(**row) for row in batch.to_pylist()])
        engine = {"max_model_len": facts.max_model_len, "device": facts.device}
        return pyarrow.Table.from_pylist([each._asdict() | engine for each in answers], _ANSWERS)


class _Window:
    """The chunks that have been offered and are not yet written."""

    def __init__(self, job: BatchJob, feed: Any, chunk_rows: int, most_chunks: int) -> None:
        self._job = job
        self._feed = feed
        self._chunk_rows = chunk_rows
        self._most_chunks = most_chunks
        self._chunks: deque[list[int]] = deque()  # of the requests' line numbers
        self._answers: dict[int, Answer] = {}  # by line number
        self._num_written = 0  # chunks

    def take(self, rows: list[dict[str, Any]]) -> None:
        for facts in {EngineFacts(row["max_model_len"], row["device"]) for row in rows}:
            self._job.confirm(facts)
        for row in rows:
            self._answers[row["line_number"]] = Answer(*(row[name] for name in Answer._fields))

    def advance(self) -> None:
        """Writes what is ready, and offers as much again."""
        self._fill()
        # Faulty lines are ready at once, and must not replace an output before a model has loaded.
        if not self._job.has_begun and len(self._answers) < sum(map(len, self._chunks)):
            return
        while self._chunks and all(number in self._answers for number in self._chunks[0]):
            for number in self._chunks.popleft():
                self._job.write(self._answers.pop(number))
            self._num_written += 1
            self._fill()

    def _fill(self) -> None:
        while len(self._chunks) < self._most_chunks:
            requests = list(itertools.islice(self._job.requests, self._chunk_rows))
            if not requests:
                return
            rows = []
            for request in requests:
                if request.fault is None:
                    rows.append({name: getattr(request, name) for name in _REQUESTS.names})
                else:
                    answer = error_answer(request, self._job.seed, request.fault)
                    self._answers[request.line_number] = answer
            self._feed.offer.remote(self._num_written + len(self._chunks), rows, self._num_written)
            self._chunks.append([request.line_number for request in requests])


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
    return [pyarrow.Table.from_pylist(ray.get(feed.take.remote(index)), _REQUESTS)]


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
