"""Makes the package's loggers print one line each to standard error."""

import contextlib
import logging
import os
import sys
import traceback
from collections.abc import Iterator

from ebbtide.io.redaction import redacted
from ebbtide.types.errors import SettingsError

LEVEL_VARIABLE = "EBBTIDE_LOG_LEVEL"
_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
    """For a trial of a model. Its real load gives the notices that hold."""
    logger = logging.getLogger("ebbtide")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def one_line(text: str) -> str:
    """Escapes control characters, so that a user's text cannot forge a line or drive a terminal."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )


def _traceback_without_messages(error: BaseException | None) -> str:
    """Where each exception of a chain was raised, and its type. A message may quote a prompt."""
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.insert(0, error)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    lines = []
    for each in chain:
        lines += ["Traceback (most recent call last):\n", *traceback.format_tb(each.__traceback__)]
        cause = f": {os.strerror(each.errno)}" if isinstance(each, OSError) and each.errno else ""
        lines.append(f"{type(each).__name__}{cause}\n")
    return "".join(lines).rstrip()


class _LineFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        time = self.formatTime(record, "%m-%d %H:%M:%S")
        return f"{record.levelname} {time} {one_line(redacted(record.message))}"


class _StderrHandler(logging.Handler):
    """Looks the stream up for each record, because progress bars replace `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info:  # every formatter takes this text, the embedding program's too
            record.exc_text = _traceback_without_messages(record.exc_info[1])
        if logging.getLogger().handlers:
            return  # the program that embeds the engine prints records in its own way
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


def configure_logging(default_level: str = "INFO") -> None:
    """Only the first call has an effect. `EBBTIDE_LOG_LEVEL` overrides `default_level`."""
    logger = logging.getLogger("ebbtide")
    if any(isinstance(handler, _StderrHandler) for handler in logger.handlers):
        return
    level = os.environ.get(LEVEL_VARIABLE) or default_level
    if level.upper() not in _LEVELS:
        raise SettingsError(f"{LEVEL_VARIABLE} must be one of {', '.join(_LEVELS)}, not {level!r}")
    if logger.level == logging.NOTSET:
        logger.setLevel(level.upper())
    handler = _StderrHandler()
    handler.setFormatter(_LineFormatter())
    logger.addHandler(handler)
