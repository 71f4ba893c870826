"""What is kept beside a job's output, and the ways in which a later run may not differ from it."""

import contextlib
import os
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from ebbtide.config.parsing.checking import flag_of
from ebbtide.io.output_files import Sources, replacing
from ebbtide.types.errors import SettingsError

# Raise it when the record's fields change, or the way that its digests, ids or seeds are made.
FORMAT_VERSION = 1
START_AGAIN = "--overwrite starts the job again."

_MAX_BYTES = 16 << 20
_SHOWN_CHARACTERS = 120


class EngineFacts(msgspec.Struct, frozen=True):
    """What is known only once the model has loaded."""

    max_model_len: int
    device: str  # cpu or cuda


class Record(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    release: str
    started: datetime  # the local time, which chat templates get in every run
    input_digest: str
    model: dict[str, str]
    settings: dict[str, Any]
    engine: EngineFacts | None = None

    def differences(self, now: "Record") -> list[str]:
        """Each is a clause of a message."""
        found = []
        if now.input_digest != self.input_digest:
            found.append("the input file changed")
        # A part that the first run's release did not hash cannot be compared.
        if parts := [part for part, new in now.model.items() if self.model.get(part, new) != new]:
            found.append(f"the model differs in its {' and '.join(parts)}")
        values = dict(now.settings)
        if self.engine is not None and values["max_model_len"] == self.engine.max_model_len:
            del values["max_model_len"]  # it spells out what the first run chose by itself
        # A setting that the first run's release did not have cannot be compared.
        return found + _changes(self.settings, values)

    def engine_differences(self, now: EngineFacts) -> list[str]:
        if self.engine is None:
            return []
        return _changes(msgspec.structs.asdict(self.engine), msgspec.structs.asdict(now))

    def save(self, path: Path, sources: Sources) -> None:
        """Whole or not at all, and on the disk before any line that relies on it."""
        with replacing(path, sources) as file:
            file.write(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        _sync_folder(path.parent)


class _Version(msgspec.Struct):
    format_version: int


def record_path_of(output: str) -> Path:
    return Path(os.path.realpath(output) + ".resume")


def load_record(path: Path) -> Record:
    with path.open("rb") as file:
        data = file.read(_MAX_BYTES)
    try:
        version = msgspec.json.decode(data, type=_Version).format_version
        if version == FORMAT_VERSION:
            return msgspec.json.decode(data, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SettingsError(f"{path} is damaged ({error}). {START_AGAIN}") from None
    raise SettingsError(
        f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Resume "
        f"with the release that began the job. {START_AGAIN}"
    )


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"{name if name.isupper() else flag_of(name)} was {_shown(before[name])} and is "
        f"{_shown(value)}"
        for name, value in now.items()
        if name in before and before[name] != value
    ]


def _shown(value: Any) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()[:_SHOWN_CHARACTERS]


def _sync_folder(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some network file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
