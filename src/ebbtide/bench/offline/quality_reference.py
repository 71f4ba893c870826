"""A model's next-token distributions over a text, and the file that keeps a reference's.

The file is one line of JSON, then a record for each scored position.
"""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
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


def through_a_file(
    predictions: Iterable[Predictions],
    counts: list[int],
    vocab_size: int,
    identity: Mapping[str, Any],
    path: Path | None,
    sources: Sources,
) -> Iterator[Predictions]:
    """Saves all the predictions, unless `path` has them, and reads them back by `counts`.

    `identity` is all that they depend on, by the names that an error shows.
    """
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, **identity}
    record = np.dtype([("target", "<f4"), ("best_token", "<i4"), ("steps", "<u2", (vocab_size,))])
    data_bytes = sum(counts) * record.itemsize

    def write(file: BinaryIO, folder: Path) -> None:
        if (free := shutil.disk_usage(folder).free) < data_bytes:
            raise EbbtideError(
                f"the reference needs {data_bytes / 1e6:,.0f} MB, and {folder} has "
                f"{free / 1e6:,.0f} MB free. Lower --last-bytes, or put --reference-file elsewhere."
            )
        file.write(msgspec.json.encode(header) + b"\n")
        for chunk in predictions:
            records = np.empty(len(chunk.logprobs), record)
            records["target"], records["best_token"] = chunk.target_logprobs, chunk.best_tokens
            below_best = chunk.logprobs.max(axis=1, keepdims=True) - chunk.logprobs
            below_best *= _STEPS_PER_NAT
            records["steps"] = np.rint(below_best.clip(max=_LARGEST_STEP))
            file.write(records.data)

    if path and not path.exists():
        with writing(path, sources) as draft:
            write(draft, path.parent)
    if path and not path.is_file():
        raise SettingsError(f"--reference-file must name a file, and {path} is not one.")
    with path.open("rb") if path else tempfile.TemporaryFile() as file:
        if path is None:
            write(file, Path(tempfile.gettempdir()))
            file.seek(0)
        if problem := _mismatch(file, header, data_bytes):
            raise SettingsError(f"{path} {problem}. Delete it, or name another --reference-file.")
        for count in counts:
            records = np.frombuffer(file.read(count * record.itemsize), record)
            logprobs = _normalize(records["steps"] * np.float32(-1 / _STEPS_PER_NAT))
            yield Predictions(logprobs, records["target"].copy(), records["best_token"].copy())


def _mismatch(file: BinaryIO, expected: dict[str, Any], data_bytes: int) -> str | None:
    """Leaves the file at its first record."""
    try:
        header = msgspec.json.decode(file.readline(_MAX_HEADER_BYTES), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        header = {}
    if header.get("format") != FORMAT:
        return "is not a file of `ebbtide bench quality`"
    for name, value in msgspec.json.decode(msgspec.json.encode(expected)).items():
        if header.get(name) != value:
            return f"was made with another {name.replace('_', ' ')}"
    is_whole = os.fstat(file.fileno()).st_size - file.tell() == data_bytes
    return None if is_whole else "is truncated or damaged"
