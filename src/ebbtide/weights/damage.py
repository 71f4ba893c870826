"""The errors for a model's file that cannot be read or is not what was published."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ebbtide.types.errors import ModelLoadError

_ADVICE = "Delete it and download it again."


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ModelLoadError(f"cannot read {path}: {error.strerror}.") from None


def damaged(file: str, problem: str) -> ModelLoadError:
    return ModelLoadError(f"{file} is damaged: {problem}. {_ADVICE}")


def truncated(file: str, size: int, needed: int) -> ModelLoadError:
    return ModelLoadError(
        f"{file} is truncated: it has {size:,} bytes and needs at least {needed:,}. {_ADVICE}"
    )


def foreign(file: str, expected: str, start: bytes) -> ModelLoadError:
    return ModelLoadError(f"{file} is not a {expected} file: it starts with {start!r}. {_ADVICE}")


def changed(path: Path) -> ModelLoadError:
    return ModelLoadError(f"{path} has changed since it was opened. Try again once it is written.")
