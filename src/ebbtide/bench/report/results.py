"""Saves a benchmark's result with its format's version, the date and the machine."""

import contextlib
import importlib.util
import itertools
import math
import os
import platform
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import psutil

from ebbtide.io.output_files import Sources, is_stream, refuse_to_overwrite, sources_of, writing
from ebbtide.platform.system import default_num_threads
from ebbtide.types.errors import SettingsError
from ebbtide.version import __version__

FORMAT_VERSION = 1
DATE_FORMAT = "%Y%m%d-%H%M%S"
STANDARD_KEYS = ("format_version", "benchmark", "ebbtide_version", "date", "machine")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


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


def check_plot(path: Path | None) -> None:
    if path is None:
        return
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise SettingsError(f"--plot is {path}; it must end in {', '.join(_PLOT_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise SettingsError("--plot needs matplotlib, which Ebbtide's `plot` extra installs.")


def with_repeats(runs: Sequence[Mapping[str, Any]], key: str) -> dict[str, Any]:
    """The run with the median `key`, and under "repeats" the numbers of every run, in order."""
    median = sorted(runs, key=lambda run: run[key])[len(runs) // 2]
    if len(runs) == 1:
        return dict(median)
    numbers = [{k: v for k, v in run.items() if isinstance(v, int | float)} for run in runs]
    return {**median, "repeats": numbers}


def plain(value: Any) -> Any:
    """A flag's value as JSON can hold it."""
    if isinstance(value, list):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, Path) or value == math.inf else value


# Names the recorded settings that the benchmark chose for its own sake, and the user did not.
OWN_SETTINGS_KEY = "set_by_benchmark"


def write_result(
    path: str | os.PathLike[str],
    kind: str,
    result: Mapping[str, Any],
    sources: Sources = (),
    append: bool = False,
) -> None:
    """Writes one JSON object. With `append` it is added to the file as one line."""
    record = {
        "format_version": FORMAT_VERSION,
        "benchmark": kind,
        "ebbtide_version": __version__,
        "date": time.strftime(DATE_FORMAT),
        **result,
        "machine": describe_machine(),
    }
    data = msgspec.json.encode(record)
    with writing(Path(path), sources, append) as file:
        file.write((data if append else msgspec.json.format(data)) + b"\n")


def describe_machine() -> dict[str, Any]:
    return {
        "cpu": cpu_name(),
        "architecture": platform.machine(),
        "cores": os.cpu_count(),
        "usable_cores": default_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "forced_instruction_set": os.environ.get("EBBTIDE_ISA") or None,
        "python": platform.python_version(),
    }


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
