"""A model's next-token distributions over a text, and the file that keeps a reference's.

The file is one line of JSON, then a record for each scored position.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
import numpy as np

from ebbtide.io.output_files import Sources, writing
from ebbtide.types.arrays import Float32Array, Int32Array
from ebbtide.types.errors import EbbtideError, SettingsError

FORMAT = "ebbtide quality reference"
FORMAT_VERSION = 1
_MAX_HEADER_BYTES = 2**20
# 16 bits then span 32 nats, and the rounding adds about 1e-8 to a KL divergence.
_STEPS_PER_NAT = 2048
_LARGEST_STEP = 2**16 - 1


@dataclass(frozen=True)
class Predictions:
    logprobs: Float32Array  # [positions, vocabulary]
    target_logprobs: Float32Array  # [positions] of the token that the text has next
    best_tokens: Int32Array  # [positions]

    @classmethod
    def from_logits(cls, logits: Float32Array, targets: Int32Array) -> Self:
        """Overwrites `logits`."""
        best_tokens = logits.argmax(axis=1).astype(np.int32)
        logprobs = _normalize(logits)
        return cls(logprobs, logprobs[np.arange(len(targets)), targets], best_tokens)


def _normalize(logits: Float32Array) -> Float32Array:
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


class ReferenceFile:
    """`identity` is all that the distributions depend on, by the names that an error shows."""

    def __init__(self, identity: Mapping[str, Any], num_positions: int, vocab_size: int) -> None:
        self._header = {"format": FORMAT, "format_version": FORMAT_VERSION, **identity}
        self.also_accepted: Mapping[str, Any] = {}  # other values of the identity's, when read
        self._record = np.dtype(
            [("target_logprob", "<f4"), ("best_token", "<i4"), ("steps", "<u2", (vocab_size,))]
        )
        self._data_bytes = num_positions * self._record.itemsize

    @contextmanager
    def open(
        self, path: Path | None, predictions: Iterable[Predictions], sources: Sources
    ) -> Iterator[BinaryIO]:
        """Yields the file at its first record. `predictions` is run only if it must be made."""
        if path is not None and not path.exists():
            with writing(path, sources) as draft:
                self._write(draft, path.parent, predictions)
        with tempfile.TemporaryFile() if path is None else _open_regular(path) as file:
            if path is None:
                self._write(file, Path(tempfile.gettempdir()), predictions)
                file.seek(0)
            self._check(file, path)
            yield file

    def read(self, file: BinaryIO, num_positions: int) -> Predictions:
        records = np.frombuffer(file.read(num_positions * self._record.itemsize), self._record)
        logprobs = _normalize(records["steps"] * np.float32(-1 / _STEPS_PER_NAT))
        return Predictions(logprobs, records["target_logprob"].copy(), records["best_token"].copy())

    def _write(self, file: BinaryIO, folder: Path, predictions: Iterable[Predictions]) -> None:
        free = shutil.disk_usage(folder).free
        if free < self._data_bytes:
            raise EbbtideError(
                f"the reference needs {self._data_bytes / 1e6:,.0f} MB, and {folder} has "
                f"{free / 1e6:,.0f} MB free. Lower --last-bytes, or put --reference-file elsewhere."
            )
        file.write(msgspec.json.encode(self._header) + b"\n")
        for chunk in predictions:
            records = np.empty(len(chunk.logprobs), self._record)
            records["target_logprob"] = chunk.target_logprobs
            records["best_token"] = chunk.best_tokens
            below_best = chunk.logprobs.max(axis=1, keepdims=True) - chunk.logprobs
            below_best *= _STEPS_PER_NAT
            records["steps"] = np.rint(below_best.clip(max=_LARGEST_STEP))
            file.write(records.data)

    def _check(self, file: BinaryIO, path: Path | None) -> None:
        advice = "Delete it, or name another --reference-file."
        try:
            header = msgspec.json.decode(file.readline(_MAX_HEADER_BYTES), type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            header = {}
        if header.get("format") != FORMAT:
            raise SettingsError(f"{path} is not a file of `ebbtide bench quality`. {advice}")
        for name, value in self._header.items():
            expected = msgspec.json.decode(msgspec.json.encode(value))
            if header.get(name) not in (expected, self.also_accepted.get(name) or expected):
                what = name.replace("_", " ")
                raise SettingsError(f"{path} was made with another {what}. {advice}")
        if os.fstat(file.fileno()).st_size - file.tell() != self._data_bytes:
            raise SettingsError(f"{path} is truncated or damaged. {advice}")


def _open_regular(path: Path) -> BinaryIO:
    if not path.is_file():
        raise SettingsError(f"--reference-file must name a file, and {path} is not one.")
    return path.open("rb")
