"""The runner's end of a driver: starts it in its engine's environment and gives it jobs."""

import contextlib
import json
import subprocess
import tempfile
from dataclasses import asdict
from pathlib import Path

import psutil
from peers.driver import Job, Report, Setup


class DriverError(Exception):
    pass


class DriverProcess:
    def __init__(
        self, python: Path, script: str, environment: dict[str, str], setup: Setup | dict
    ) -> None:
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self._process = subprocess.Popen(
            [python, Path(__file__).with_name(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            text=True,
        )
        try:
            self.description = self.ask(asdict(setup) if isinstance(setup, Setup) else setup)
        except BaseException:
            self.close()
            raise

    def run(self, job: Job) -> Report:
        """Raises unless every turn got exactly the tokens that it asked for."""
        report = Report(**self.ask(asdict(job)))
        wanted = [[job.output_len] * len(turns) for turns in job.conversations]
        made = [list(map(len, answers)) for answers in report.answers]
        if made != wanted:
            total = sum(map(sum, made))
            raise DriverError(f"it made {total:,} tokens, not {sum(map(sum, wanted)):,}")
        return report

    def cpu_seconds(self) -> float:
        return sum(psutil.Process(self._process.pid).cpu_times()[:2])

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
        self._log.close()

    def ask(self, message: dict):
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(message), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            return json.loads(line)
        status = self._process.wait()
        self._log.seek(0)
        raise DriverError(f"its driver ended with status {status}:\n{self._log.read()[-2000:]}")
