"""Reads the results that `ebbtide bench` and `vllm bench` save."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebbtide.bench.data.files import DataFileError, read_objects
from ebbtide.bench.report.results import FORMAT_VERSION
from ebbtide.types.checks import shown

MAX_RESULTS = 10_000
# vLLM's results do not say what made them.
_KIND_BY_KEY = {
    "request_throughput": "serve",
    "avg_latency": "latency",
    "tokens_per_second": "throughput",
}


@dataclass(frozen=True)
class SavedResult:
    kind: str  # the benchmark's name
    fields: dict[str, Any]
    path: Path
    line: int

    def error(self, problem: str) -> DataFileError:
        return DataFileError(self.path, problem, self.line)


def result_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(file for file in path.iterdir() if file.suffix.lower() in (".json", ".jsonl"))


def read_results(path: Path) -> list[SavedResult]:
    """Those of a file, which may hold several one after another, or of a folder's JSON files."""
    files = result_files(path)
    if not files:
        raise DataFileError(path, "the folder has no .json files")
    results: list[SavedResult] = []
    for file in files:
        for line, fields in read_objects(file):
            if len(results) == MAX_RESULTS:
                raise DataFileError(path, f"it holds more than {MAX_RESULTS:,} results")
            results.append(SavedResult(_kind_of(fields, file, line), fields, file, line))
    return results


def _kind_of(fields: dict[str, Any], path: Path, line: int) -> str:
    version = fields.get("format_version", FORMAT_VERSION)
    if version != FORMAT_VERSION:
        problem = f"its format_version is {shown(version)}, and this release reads {FORMAT_VERSION}"
        raise DataFileError(path, problem, line)
    # With vLLM's --metadata, "benchmark" may be a key of the user's.
    named = fields.get("benchmark") if "format_version" in fields else None
    kind = named or next((kind for key, kind in _KIND_BY_KEY.items() if key in fields), None)
    if not isinstance(kind, str):
        problem = "this is not a benchmark's result. Save one with --output-json or --save-result"
        raise DataFileError(path, problem, line)
    return kind
