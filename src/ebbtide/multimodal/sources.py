"""Gets the bytes that an image's URL stands for: its own data, or a file in the allowed folder."""

import binascii
import os
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

from ebbtide.types import allowance
from ebbtide.types.checks import shown
from ebbtide.types.errors import SettingsError
from ebbtide.types.images import BadImageError

_LONGEST_HEAD = 1024  # of a data URL, before its comma
_LONGEST_PATH = 4096
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def has_scheme(url: str, *schemes: str) -> bool:
    return url[:16].lstrip().lower().startswith(tuple(f"{scheme}:" for scheme in schemes))


def data_of(url: str) -> bytes:
    """Of a data URL. Its media type is not read: clients call every image a JPEG."""
    if (comma := url.find(",", 0, _LONGEST_HEAD)) < 0:
        raise BadImageError("is a data URL with no comma. Write data:image/png;base64,DATA")
    allowance.borrow(len(url) * 7 // 4)  # a copy of the text, and the bytes
    if not url[:comma].rstrip().lower().endswith("base64"):
        raise BadImageError("is a data URL that is not in base64. Write data:image/png;base64,DATA")
    return from_base64(url[comma + 1 :])


def from_base64(text: str) -> bytes:
    """It may be in lines, percent-encoded, in the alphabet for URLs, or without its padding."""
    allowance.keep(len(text) * 3 // 4)
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        allowance.borrow(4 * len(text))
    try:
        given = text.encode("ascii")
        if b"%" in given:
            allowance.borrow(4 * len(text) + 128 * given.count(b"%"))
            given = unquote_to_bytes(given)
        plain = given.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(plain + b"=" * (-len(plain) % 4), strict_mode=True)
    except ValueError:
        raise BadImageError(f"is not valid base64: it begins {shown(text[:24])}") from None


def allowed_folder(setting: str | None) -> Path | None:
    if not setting:
        return None
    folder = Path(os.path.realpath(os.path.expanduser(setting)))
    if not folder.is_dir():
        raise SettingsError(f"--allowed-local-media-path is {setting!r}, which is not a folder.")
    return folder


def read_local(url: str, folder: Path | None, most_bytes: int) -> bytes:
    """Takes a file URL or an absolute path. The refusals say nothing of what lies outside."""
    if folder is None:
        raise BadImageError(
            "names a local file, which needs --allowed-local-media-path. Send a data URL"
        )
    path = url
    if has_scheme(url, "file"):
        address = url[:_LONGEST_PATH].strip().partition(":")[2]
        path = unquote(address.removeprefix("//localhost").removeprefix("//"))
    outside = BadImageError("is not within --allowed-local-media-path")
    if len(url) > _LONGEST_PATH or "\0" in path or not os.path.isabs(path):
        raise outside
    try:
        resolved = Path(os.path.realpath(path))
        if not resolved.is_relative_to(folder):
            raise outside
        with open(_open_within(folder, resolved.relative_to(folder).parts), "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise BadImageError("is not a regular file")
            if status.st_size > most_bytes:
                raise too_many_bytes(status.st_size, most_bytes)
            allowance.keep(status.st_size)
            return file.read(status.st_size)
    except OSError as error:
        raise BadImageError(f"cannot be read: {error.strerror}") from None


def too_many_bytes(size: int, most: int) -> BadImageError:
    return BadImageError(f"has {size:,} bytes or more; the limit is {most:,}. Make it smaller")


def _open_within(folder: Path, names: tuple[str, ...]) -> int:
    """Follows no link, so one that was put there since the path was resolved leads nowhere."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    for name in names:
        parent = descriptor
        try:
            # Opening a pipe would otherwise wait for its writer.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)
        finally:
            os.close(parent)
    if stat.S_ISDIR(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise BadImageError("is a folder")
    return descriptor
