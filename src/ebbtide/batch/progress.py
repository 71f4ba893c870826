"""Shows how far a job is: as a bar on a terminal, and otherwise as a line in the log."""

import logging
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from ebbtide.batch.lines import Answer, kind_of_failure

MAX_LOGGED_FAILURES = 20
_LOG_SECONDS = 10.0
_ESTIMATE_SECONDS = 600.0  # lines come in bursts, as each waits for those before it

logger = logging.getLogger(__name__)


class JobProgress:
    """The counts include the lines of earlier runs."""

    def __init__(
        self, total: int, num_done: int, num_failed: int, wants_bar: bool, logs_requests: bool
    ) -> None:
        self._logs_requests = logs_requests
        self.total = total
        self.num_done = self._num_resumed = num_done
        self.num_failed = num_failed
        self._num_logged_failures = 0
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(),
            MofNCompleteColumn(),
            console=console,
            refresh_per_second=1,
            speed_estimate_period=_ESTIMATE_SECONDS,
            redirect_stdout=False,
            disable=not (wants_bar and console.is_terminal),
        )
        self._task = self._bar.add_task(self._title(), total=total, completed=num_done)
        self._start_time: float | None = None
        self._last_log_time = 0.0

    def start(self) -> None:
        """Once the model has loaded, since a download draws bars of its own."""
        if self._start_time is None:
            self._start_time = self._last_log_time = time.monotonic()
            self._bar.start()

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def count(self, answer: Answer) -> None:
        self.num_done += 1
        if answer.failure is not None:
            self.num_failed += 1
            self._log_failure(answer)
        if not self._bar.disable:
            self._bar.update(self._task, completed=self.num_done, description=self._title())
        elif self._start_time is not None:
            self._log_progress(self._start_time)

    def _title(self) -> str:
        return f"Requests ({self.num_failed:,} failed)" if self.num_failed else "Requests"

    def _log_failure(self, answer: Answer) -> None:
        self._num_logged_failures += 1
        if self._num_logged_failures <= MAX_LOGGED_FAILURES:
            # The message may quote the request.
            cause = answer.failure if self._logs_requests else kind_of_failure(answer)
            logger.warning("Line %d of the input failed: %s", answer.line_number, cause)
        if self._num_logged_failures == MAX_LOGGED_FAILURES + 1:
            logger.warning("More lines have failed. From here on only the output says why.")

    def _log_progress(self, start_time: float) -> None:
        now = time.monotonic()
        if now - self._last_log_time < _LOG_SECONDS:
            return
        self._last_log_time = now
        rate = (self.num_done - self._num_resumed) / (now - start_time)
        left = timedelta(seconds=round((self.total - self.num_done) / rate))
        counts = f"{self.num_done:,} of {self.total:,} requests done, {self.num_failed:,} failed"
        logger.info("%s; %.1f a second, about %s left.", counts, rate, left)
