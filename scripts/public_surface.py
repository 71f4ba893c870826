"""Writes the snapshot of every default and public name: `python -m scripts.public_surface`.

A test compares the snapshot with the code, so no change is an accident. For each entry that changed
or went, this adds a row to docs/upgrading.md, and the test fails until the row says what to do.
"""

import re
from collections.abc import Mapping
from pathlib import Path

from scripts.surface import declared, running

ROOT = Path(__file__).parent.parent
SNAPSHOT = ROOT / "tests" / "public_surface.txt"
NOTES = ROOT / "docs" / "upgrading.md"
UNWRITTEN = "TODO"

_HEADER = "# Version 1. Written by `make surface`; do not edit.\n"
_SEPARATOR = " = "
_TABLE_HEAD = "| what | was | is | what to do |\n|---|---|---|---|\n"
_NEXT_RELEASE = "## The next release\n\n"


def current_surface() -> dict[str, str]:
    return dict(sorted([*declared.entries(), *running.entries()]))


def read_snapshot(path: Path = SNAPSHOT) -> dict[str, str]:
    lines = [line for line in path.read_text().splitlines() if _SEPARATOR in line]
    return dict(line.split(_SEPARATOR, 1) for line in lines)


def unwritten_notes(path: Path = NOTES) -> list[str]:
    return re.findall(rf"^\| `(.*?)` \|.*\|\s*(?:{UNWRITTEN})?\s*\|$", path.read_text(), re.M)


def update(surface: Mapping[str, str], snapshot: Path = SNAPSHOT, notes: Path = NOTES) -> None:
    before = read_snapshot(snapshot) if snapshot.exists() else {}
    gone = before.keys() - surface.keys()
    rows = [
        _row(name, was, surface.get(name, "gone"))
        for name, was in before.items()
        if surface.get(name) != was and not _parents(name) & gone
    ]
    if rows:
        notes.write_text(_with_rows(notes.read_text(), "".join(rows)))
    lines = (f"{name}{_SEPARATOR}{facts}\n" for name, facts in surface.items())
    snapshot.write_text(_HEADER + "".join(lines))


def _parents(name: str) -> set[str]:
    """A command that goes takes its flags along, and a method its parameters: one note will do."""
    return {name[: found.start()] for found in re.finditer(r"[ .(\[]", name)}


def _row(name: str, was: str, now: str) -> str:
    cells = (f"`{name}`", was, now, UNWRITTEN)
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def _with_rows(page: str, rows: str) -> str:
    """The newest section comes first."""
    head = _NEXT_RELEASE + _TABLE_HEAD
    if head in page:
        return page.replace(head, head + rows)
    newest = re.search(r"^## \d", page, re.M)
    at = newest.start() if newest else len(page)
    return f"{page[:at]}{head}{rows}\n{page[at:]}"


if __name__ == "__main__":
    update(current_surface())
    for entry in unwritten_notes():
        print(f"In {NOTES.relative_to(ROOT)}, say what users should do about: {entry}")
