"""Says in the log, once, what of requests is passed over."""

import difflib
import logging
from collections.abc import Collection

from ebbtide.types.checks import shown

MAX_NOTICES = 256

_given: set[str] = set()

logger = logging.getLogger(__name__)


def give_notice(message: str) -> None:
    if _is_new(message):
        logger.warning("%s", message)


def warn_of_unknown_field(name: str, known: Collection[str]) -> None:
    name = name[:64]
    message = f"Ignoring the unknown field {name!r} in requests."
    if _is_new(message):
        nearest = difflib.get_close_matches(name, known, n=1)
        logger.warning("%s%s", message, f" Is it {nearest[0]!r}?" if nearest else "")


def note_for_unread_result(kind: str) -> str:
    """What the model reads in place of an image or a file that a tool returned.

    A refusal would end an agent's session, since each later turn sends that result again.
    """
    give_notice(f"Passing over {shown(kind)} in tool results. The model is told so.")
    return f"[The tool returned {shown(kind)}, which is left out: you can read only text.]"


def _is_new(message: str) -> bool:
    if message in _given or len(_given) >= MAX_NOTICES:
        return False
    _given.add(message)
    return True
