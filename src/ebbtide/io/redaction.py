"""Takes secrets out of what is logged, reported or saved."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ebbtide.types.errors import SettingsError

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(
    r"key|token|.*(salt|secret|password|authorization|(api|access)[-_]?key"
    r"|(hf|auth|access|api)[-_]?token)",
    re.IGNORECASE,
)
_URL = re.compile(r"(?<=[A-Za-z0-9]://)\S*[^\s'\".,:;)]")
# A setting whose name and value have run together, and so are taken for something else.
_RUN_TOGETHER = re.compile(r"((?:api[-_]key|hf[-_]token)[:=])[^\s'\"]+", re.IGNORECASE)
# Also their abbreviations. The second group is whatever follows the name in the same word.
_SECRET_FLAG = re.compile(
    r"(--?(?:admin[-_]a(?:pi[-_]key)?|api[-_]?k(?:eys?)?|hf[-_]?t(?:oken)?|headers?))(.*)",
    re.DOTALL,
)


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.fullmatch(name) is not None


def redacted(text: str) -> str:
    """Each URL loses its user, its password and its query, which in a signed one is the key."""
    return _RUN_TOGETHER.sub(rf"\1{HIDDEN}", _URL.sub(_public_part, text))


def redacted_data(value: Any) -> Any:
    """A copy of JSON data in which text is `redacted`, and hidden under a secret's name."""
    if isinstance(value, Mapping):
        return {
            name: HIDDEN if item and is_secret_name(str(name)) else redacted_data(item)
            for name, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [redacted_data(item) for item in value]
    return redacted(value) if isinstance(value, str) else value


def refuse_joined_secrets(words: Sequence[str]) -> None:
    """As one word, `--api-key KEY` would be taken for a model or a prompt, and shown as that."""
    for word in words:
        if (found := _SECRET_FLAG.fullmatch(word)) and found[2].startswith((" ", "\t", ":")):
            raise SettingsError(f"{found[1]} and its value must be two words, or joined by =.")


def without_secret_words(message: str, words: Sequence[str]) -> str:
    """For a complaint about a command line, which may quote any word that it could not place."""
    secrets = []
    place = None  # of this word among those that follow a secret's flag
    for word in words:
        if found := _SECRET_FLAG.fullmatch(word):
            if len(found[2]) > len("-key") and not found[2].startswith("="):  # more than a slip
                message = message.replace(word[:80], found[1] + HIDDEN)
            place = 1 if found[2].startswith("=") else 0
        elif place == 0 or (place and not word.startswith("--")):
            secrets += [word, word.partition("=")[0][:80]]  # a key may start with a dash
            place += 1
        else:
            place = None
    for secret in filter(None, secrets):
        message = re.sub(rf"(?<![\w-]){re.escape(secret)}(?![\w-])", HIDDEN, message)
    return message


def _public_part(found: re.Match[str]) -> str:
    """Of what follows `://`. People leave `/`, `?` and `@` unescaped in passwords and queries."""
    address, *after = re.split(r"[?#]", found[0], maxsplit=1)
    if after and "@" in after[0]:
        return HIDDEN
    return address.rpartition("@")[2]
