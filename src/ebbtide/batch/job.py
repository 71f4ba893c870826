"""Runs a job from its files: finds what is done already, has the rest answered, and writes it."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from ebbtide.batch import transfer
from ebbtide.batch.identity import describe_model, describe_settings, hub_commit
from ebbtide.batch.lines import Answer, BatchRequest
from ebbtide.batch.output import STANDARD_STREAM, Kept, Output
from ebbtide.batch.progress import JobProgress
from ebbtide.batch.reader import Input
from ebbtide.batch.record import START_AGAIN, EngineFacts, Record, record_path_of
from ebbtide.config.layers import ServeSettings
from ebbtide.config.memory import limit_in_bytes
from ebbtide.io.output_files import refuse_to_overwrite, sources_of
from ebbtide.io.redaction import redacted
from ebbtide.platform.system import HostLimits, HostMemory
from ebbtide.types.errors import EbbtideError, SettingsError
from ebbtide.version import __version__
from ebbtide.weights.files import locate_model
from ebbtide.weights.read_files import files_read_for, template_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobOptions:
    input_file: str
    output_file: str
    tmp_dir: str | None = None
    overwrite: bool = False
    wants_bar: bool = True
    config_file: str | None = None


class BatchJob:
    """What is left to do. Whoever answers it calls `confirm`, and `write` for each request in turn.

    Construction refuses a resume that would mix answers. No file changes until an engine has
    loaded, so a job that cannot run leaves an earlier output whole.
    """

    def __init__(
        self, source: Input, output: Output, settings: ServeSettings, options: JobOptions
    ) -> None:
        self._output = output
        [engine] = settings.models
        earlier = None if options.overwrite else output.earlier_record()
        files = locate_model(engine.model, with_weights=False)
        self._model = describe_model(files, engine)
        self._record = Record(
            release=__version__,
            started=datetime.now(),
            input_digest=source.digest,
            model=self._model,
            settings=describe_settings(files, settings),
        )
        self.requests: Iterator[BatchRequest] = source.requests()
        self.seed = engine.model.seed
        kept = Kept() if earlier is None else self._resume(earlier)
        self._kept_bytes = kept.num_bytes
        self._has_begun = False

        self.today = self._record.started
        self.settings = self._pinned(settings, hub_commit(files))
        self.num_left = source.num_requests - kept.num_lines
        self.mean_request_bytes = source.status.st_size // max(source.num_requests, 1)
        server = settings.server
        logs_requests = server.enable_log_requests and not server.disable_log_requests
        self.progress = JobProgress(
            source.num_requests, kept.num_lines, kept.num_failed, options.wants_bar, logs_requests
        )

    def confirm(self, facts: EngineFacts) -> None:
        """For each engine, before any of its answers is written."""
        self._refuse_if_any(self._record.engine_differences(facts))
        [engine] = self.settings.models
        if describe_model(locate_model(engine.model, with_weights=False), engine) != self._model:
            self._refuse_if_any(["the model's files changed while it was loaded"])
        self._record.engine = facts
        self.begin()
        self.progress.start()

    def begin(self) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._output.begin_at(self._kept_bytes, self._record)

    def write(self, answer: Answer, rest: Iterable[bytes] = ()) -> None:
        """`rest` continues a line that is too long to be held whole."""
        piece = answer.line
        for following in rest:
            self._output.append(piece)
            piece = following
        self._output.append(piece + b"\n")
        self.progress.count(answer)

    def _resume(self, earlier: Record) -> Kept:
        self._refuse_if_any(earlier.differences(self._record))
        kept = self._output.check_lines(request.line_id(self.seed) for request in self.requests)
        if earlier.release != __version__:
            logger.warning("Release %s began this job; results may differ.", earlier.release)
        logger.info("Resuming %s after %s lines.", self._output.name, f"{kept.num_lines:,}")
        self._record = earlier
        return kept

    def _refuse_if_any(self, differences: list[str]) -> None:
        if differences:
            raise SettingsError(
                f"cannot add to {self._output.name}: {'; '.join(differences)}. "
                f"Run it as before, or name another output. {START_AGAIN}"
            )

    def _pinned(self, settings: ServeSettings, commit: str | None) -> ServeSettings:
        """Leaves an engine no choice that another run, or another node, could make differently."""
        [engine] = settings.models
        model = engine.model
        if commit is not None:
            model = dataclasses.replace(model, revision=commit)
        if self._record.engine is not None:
            model = dataclasses.replace(model, max_model_len=self._record.engine.max_model_len)
        return dataclasses.replace(settings, models=(dataclasses.replace(engine, model=model),))


def run_job(
    options: JobOptions, settings: ServeSettings, answer: Callable[[BatchJob], None]
) -> None:
    """`answer` is not called if nothing is left to do."""
    destination = options.output_file
    [engine] = settings.models
    own_files = template_files(engine)
    if options.config_file:
        own_files.append(Path(options.config_file))
    with transfer.opened_input(options.input_file, options.tmp_dir) as file:
        name, most = transfer.input_name(options.input_file), settings.server.max_body_bytes
        source = Input(file, name, most, _most_bytes_with_images(settings))
        if not source.num_requests:
            logger.warning("%s holds no requests.", source.name)
        staged = None
        if transfer.is_url(destination):
            staged = transfer.staging_path(destination, source.digest, options.tmp_dir)
        name = str(staged or destination)
        read = [_path_of(options.input_file, "/dev/stdin"), *own_files]
        for written in (_path_of(name, "/dev/stdout"), record_path_of(name)):
            refuse_to_overwrite(written, itertools.chain(read, files_read_for(engine)))
        with contextlib.closing(Output(name, [source.status, *sources_of(own_files)])) as output:
            output.lock()
            progress = _complete(BatchJob(source, output, settings, options), answer)
            output.finish()
            if staged is not None and output.record_path is not None:
                transfer.upload(staged, destination)
                staged.unlink()
                output.record_path.unlink()
    counts = f"{progress.total:,} lines, of which {progress.num_failed:,} are errors"
    level = logging.WARNING if progress.num_failed else logging.INFO
    name = output.name if staged is None else redacted(destination)
    logger.log(level, "Done: %s has %s.", name, counts)


def _most_bytes_with_images(settings: ServeSettings) -> int:
    """A line is read before it is charged. What is free now is left out, or a resume may differ."""
    [engine] = settings.models
    total = HostLimits().memory().total
    limit = limit_in_bytes(engine.budget.limit, HostMemory(total, total))
    return min(settings.server.most_body_bytes(engine.multimodal.takes_images), limit // 16)


def _complete(job: BatchJob, answer: Callable[[BatchJob], None]) -> JobProgress:
    with contextlib.closing(job.progress) as progress:
        if job.num_left:
            answer(job)
        else:
            job.begin()
    if progress.num_done != progress.total:
        raise EbbtideError(
            f"the job ended after {progress.num_done:,} of {progress.total:,} requests. Run the "
            "command again to resume."
        )
    return progress


def _path_of(name: str, stream: str) -> Path:
    """A standard stream may be redirected to a file."""
    return Path(stream if name == STANDARD_STREAM else name)
