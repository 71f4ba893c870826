"""Writes settings as a table to read, or as YAML or JSON that `--config` reads back."""

import itertools
import json
import logging
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from ebbtide.config.display.effective import Effective, Row
from ebbtide.config.parsing.file import FORMAT_VERSION, RECORD_KEY
from ebbtide.io.logs import one_line
from ebbtide.io.redaction import HIDDEN
from ebbtide.version import __version__

logger = logging.getLogger(__name__)

_COLUMNS = 100
_NAME_COLUMNS = 25
_SOURCE_COLUMN = 40
_BARE_TEXT = re.compile(r"[A-Za-z/][\w./-]*", re.ASCII)
_YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off", "y", "n")
# JSON may hold these as they are. YAML refuses them, or takes them for line ends.
_UNSAFE_IN_YAML = re.compile("[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


def key_of(name: str) -> str:
    return name.replace("_", "-")


def shown(value: Any) -> str:
    """A value on one line, as it could be typed."""
    if value is None or value == []:
        return "-"
    if isinstance(value, bool):
        return "on" if value else "off"
    return one_line(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def as_text(effective: Effective) -> str:
    """First what was given or chosen, and then the defaults by their groups."""
    rows_by_title: dict[str, list[Row]] = {}
    for rows in (*effective.models, effective.shared):
        is_one_of_several = len(effective.models) > 1 and rows is not effective.shared
        whose = f" ({one_line(served_name(rows))})" if is_one_of_several else ""
        for row in rows:
            title = f"{row.group} defaults" if row.source == "default" else "Not the default"
            rows_by_title.setdefault(title + whose, []).append(row)
    lines = []
    for title, rows in sorted(
        rows_by_title.items(), key=lambda pair: pair[1][0].source == "default"
    ):
        lines += ["", *textwrap.wrap(title, _COLUMNS)]
        # A user looks for their own settings first.
        for row in sorted(rows, key=lambda row: row.source == "derived"):
            lines += _text_lines(row)
    return "\n".join(lines[1:]) + "\n"


def _text_lines(row: Row) -> list[str]:
    """The source and the reason stand beside a short name and value, and below a long one."""
    name = f"  {key_of(row.name):{_NAME_COLUMNS}}  "
    lines = _wrapped(HIDDEN if row.is_secret else shown(row.value), name) or [name]
    start = lines.pop() if len(lines) == 1 and len(lines[0]) <= _SOURCE_COLUMN - 2 else ""
    return lines + _wrapped(one_line(row.reason), f"{start:{_SOURCE_COLUMN}}{row.source:7}  ")


def _wrapped(text: str, start: str) -> list[str]:
    indent = " " * len(start)
    return textwrap.wrap(
        text, _COLUMNS, initial_indent=start, subsequent_indent=indent, break_on_hyphens=False
    )


def served_name(rows: Sequence[Row]) -> str:
    values = {row.name: row.value for row in rows}
    name: str = (values["served_model_name"] or [values["model"]])[0]
    return name


def as_json(effective: Effective) -> str:
    def section(rows: Sequence[Row]) -> dict[str, Any]:
        record = {
            key_of(row.name): {"value": row.value, "source": row.source, "reason": row.reason}
            for row in rows
        }
        return {key_of(row.name): row.written for row in rows} | {RECORD_KEY: record}

    _warn_of_secrets(effective)
    top, models = _top_level_and_models(effective)
    document = {"version": FORMAT_VERSION, **section(top)}
    if models:
        document["models"] = list(map(section, models))
    return _json(document, indent=2) + "\n"


def as_yaml(effective: Effective, remarks: Sequence[str] = ()) -> str:
    """`remarks` become comments at the top."""
    _warn_of_secrets(effective)
    top, models = _top_level_and_models(effective)
    lines = [f"# {one_line(line)}" for line in (f"Written by Ebbtide {__version__}.", *remarks)]
    lines += [f"version: {FORMAT_VERSION}", *_yaml_section(top)]
    if models:
        lines += ["", "models:"]
    for rows in models:
        lines += ["  -", *(f"    {line}".rstrip() for line in _yaml_section(rows))]
    return "\n".join(lines) + "\n"


def _top_level_and_models(effective: Effective) -> tuple[Sequence[Row], Sequence[Sequence[Row]]]:
    """A file for one model has no list, so that it can be used with any model."""
    if len(effective.models) == 1:
        return [*effective.models[0], *effective.shared], []
    return effective.shared, effective.models


def _yaml_section(rows: Sequence[Row]) -> Iterator[str]:
    for group, members in itertools.groupby(rows, key=lambda row: row.group):
        yield from ("", f"# {group}")
        for row in members:
            reason = "a secret, so it is left out" if row.is_secret else one_line(row.reason)
            yield f"{key_of(row.name)}: {_yaml_value(row.written)}  # {row.source}: {reason}"
    if unstated := [row for row in rows if row.value != row.written]:
        yield from ("", "# What was left to Ebbtide came to this. Only `config --diff` reads it.")
        yield f"{RECORD_KEY}:"
        for row in unstated:
            yield f"  {key_of(row.name)}: {_json({'value': row.value})}"


def _yaml_value(value: Any) -> str:
    is_bare = isinstance(value, str) and _BARE_TEXT.fullmatch(value)
    return str(value) if is_bare and value.lower() not in _YAML_WORDS else _json(value)


def _json(value: Any, indent: int | None = None) -> str:
    """JSON that is also YAML."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _UNSAFE_IN_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _warn_of_secrets(effective: Effective) -> None:
    rows = itertools.chain(effective.shared, *effective.models)
    for name in dict.fromkeys(
        row.name for row in rows if row.is_secret and row.source != "derived"
    ):
        logger.warning(
            "%s is a secret and is not written. Give it again with the file.", key_of(name)
        )
