"""The files of results: writes a benchmark's, and reads those and `vllm bench`'s."""

import contextlib
import itertools
import math
import os
import platform
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ebbtide.bench.data.files import DataFileError, read_objects
from ebbtide.io.output_files import Sources, is_stream, refuse_to_overwrite, sources_of, writing
from ebbtide.platform.system import default_num_threads
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError
from ebbtide.version import __version__

FORMAT_VERSION = 1
MAX_RESULTS = 10_000
DATE_FORMAT = "%Y%m%d-%H%M%S"
STANDARD_KEYS = ("format_version", "benchmark", "ebbtide_version", "date", "machine")
# Names the recorded settings that the benchmark chose for its own sake, and the user did not.
OWN_SETTINGS_KEY = "set_by_benchmark"
# vLLM's results do not say what made them.
_KIND_BY_KEY = {
    "request_throughput": "serve",
    "avg_latency": "latency",
    "tokens_per_second": "throughput",
}


def check_outputs(
    outputs: Iterable[Path | None],
    inputs: Iterable[str | Path | None] = (),
    kept_files: Iterable[Path] = (),
) -> Sources:
    """Before a run, so that it neither destroys a file nor loses its result.

    No output may be one of `inputs` or of `kept_files`, such as the model's. Returns what writing
    needs to know of the inputs. None stands for a flag that was not given.
    """
    paths = [path for path in outputs if path is not None]
    read = [Path(path) for path in inputs if path is not None]
    kept = [*read, *kept_files] if paths else []
    for first, second in itertools.combinations(paths, 2):
        if os.path.realpath(first) == os.path.realpath(second):
            raise SettingsError(f"two outputs are both {first}. Name two files.")
    for path in paths:
        refuse_to_overwrite(path, kept)
        _check_writable(path)
    return sources_of(read)


def _check_writable(path: Path) -> None:
    """Makes the file's folder, and changes no file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_fifo():
            with contextlib.suppress(FileNotFoundError):
                os.close(os.open(path, os.O_WRONLY | os.O_APPEND))
        if not is_stream(path):
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise SettingsError(f"cannot write the result to {path}: {error.strerror}") from None


def with_repeats(runs: Sequence[Mapping[str, Any]], key: str) -> dict[str, Any]:
    """The run with the median `key`, and under "repeats" the numbers of every run, in order."""
    median = sorted(runs, key=lambda run: run[key])[len(runs) // 2]
    numbers = [{k: v for k, v in run.items() if isinstance(v, int | float)} for run in runs]
    return {**median, "repeats": numbers} if len(runs) > 1 else dict(median)


def plain(value: Any) -> Any:
    """A flag's value as JSON can hold it."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) or value == math.inf else value


def write_result(
    path: Path | None,
    kind: str,
    result: Mapping[str, Any],
    sources: Sources = (),
    append: bool = False,
) -> None:
    """Writes one JSON object, if there is a path. With `append` it is added as one line."""
    if path is None:
        return
    record = {
        "format_version": FORMAT_VERSION,
        "benchmark": kind,
        "ebbtide_version": __version__,
        "date": time.strftime(DATE_FORMAT),
        **result,
        "machine": {
            "cpu": cpu_name(),
            "architecture": platform.machine(),
            "cores": os.cpu_count(),
            "usable_cores": default_num_threads(),
            "memory_bytes": psutil.virtual_memory().total,
            "system": f"{platform.system()} {platform.release()}",
            "forced_instruction_set": os.environ.get("EBBTIDE_ISA") or None,
            "python": platform.python_version(),
        },
    }
    data = msgspec.json.encode(record)
    with writing(path, sources, append) as file:
        file.write((data if append else msgspec.json.format(data)) + b"\n")


def cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@dataclass
class SavedResult:
    fields: dict[str, Any]
    path: Path
    line: int

    def __post_init__(self) -> None:
        if (version := self.fields.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise self.error(
                f"its format_version is {shown(version)}, and this release reads {FORMAT_VERSION}"
            )
        # With vLLM's --metadata, "benchmark" may be a key of the user's.
        named = self.fields.get("benchmark") if "format_version" in self.fields else None
        kind = named or next(
            (_KIND_BY_KEY[key] for key in _KIND_BY_KEY if key in self.fields), None
        )
        if not isinstance(kind, str):
            raise self.error(
                "this is not a benchmark's result. Save one with --output-json or --save-result"
            )
        self.kind = kind  # the benchmark's name

    def error(self, problem: str) -> DataFileError:
        return DataFileError(self.path, problem, self.line)


def result_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix.lower() in (".json", ".jsonl"))


def read_results(path: Path) -> list[SavedResult]:
    """Those of a file, which may hold several one after another, or of a folder's JSON files."""
    results: list[SavedResult] = []
    for file in result_files(path):
        for line, fields in read_objects(file):
            if len(results) == MAX_RESULTS:
                raise DataFileError(path, f"it holds more than {MAX_RESULTS:,} results")
            results.append(SavedResult(fields, file, line))
    if not results:
        raise DataFileError(path, "the folder has no .json files")
    return results
