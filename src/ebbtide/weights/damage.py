"""The errors for a weights file that is not what was published, whatever its format."""

from pathlib import Path

from ebbtide.types.errors import ModelLoadError

DOWNLOAD_AGAIN = "Delete it and download it again."


def damaged(file: Path | str, problem: str) -> ModelLoadError:
    return ModelLoadError(f"{file} is damaged: {problem}. {DOWNLOAD_AGAIN}")


def truncated(file: Path | str, size: int, needed: int) -> ModelLoadError:
    return ModelLoadError(
        f"{file} is truncated: it has {size:,} bytes and needs at least {needed:,}. "
        + DOWNLOAD_AGAIN
    )
