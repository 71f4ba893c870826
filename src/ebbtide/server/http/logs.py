"""Brings what uvicorn and the event loop report into our log, without what clients sent."""

import asyncio
import logging
from typing import Any

from ebbtide.config.server import ServerSettings

logger = logging.getLogger(__name__)


def route_uvicorn_logs(settings: ServerSettings) -> None:
    ours = logging.getLogger("ebbtide")
    theirs = logging.getLogger("uvicorn")
    theirs.handlers = list(ours.handlers)
    asked = logging.getLevelNamesMapping().get(settings.uvicorn_log_level.upper(), logging.DEBUG)
    level = asked if asked < logging.INFO else max(asked, ours.getEffectiveLevel())
    logging.getLogger("uvicorn.access").setLevel(level)
    logging.getLogger("uvicorn.access").addFilter(_is_no_poll)
    logging.getLogger("uvicorn.access").addFilter(_drop_query)
    # At INFO this one only retells the start and the end.
    logging.getLogger("uvicorn.error").setLevel(logging.WARNING if level == logging.INFO else level)


def log_loop_error(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """asyncio's own handler prints a callback's arguments and an exception's message."""
    logger.error("%s", context["message"].partition("(")[0], exc_info=context.get("exception"))


def _is_no_poll(record: logging.LogRecord) -> bool:
    """The web page and `ebbtide top` read the metrics every second."""
    match record.args:
        case (_, "GET", str(target), _, 200):
            path, _, query = target.partition("?")
            return not (path.endswith("/metrics") and query == "quiet")
    return True


def _drop_query(record: logging.LogRecord) -> bool:
    """Some clients put their key, or a prompt, in the query string."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            part.partition("?")[0] if isinstance(part, str) else part for part in record.args
        )
    return True
