"""Finds the manual's pages, and the examples in them."""

import re
import subprocess
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCED = re.compile(
    r"(?:^ *<!-- (?P<mark>[^\n]*) -->\n)?^ *```(?P<language>[^\n]*)\n(?P<text>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
_EBBTIDE = re.compile(r"(?P<variables>(?:\w+=\S+ )*)(?:ebbtide|python -m ebbtide)(?= )")
_QUOTED = re.compile(r"'[^']*'|\"[^\"]*\"|(?<!\S)#.*")


@dataclass(frozen=True)
class Block:
    place: str  # such as docs/server.md:6
    mark: str  # the comment before it
    language: str
    text: str


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks_of(page):
    text = page.read_text()
    for found in FENCED.finditer(text):
        line = text.count("\n", 0, found.start("language")) + 1
        place, content = f"{name_of(page)}:{line}", textwrap.dedent(found["text"])
        yield Block(place, found["mark"] or "", found["language"], content)


def prose_of(page):
    return FENCED.sub("", page.read_text())


def commands_of(block):
    """A command goes on over backslashes, open quotes and here-documents."""
    command = ""
    for line in block.text.splitlines(keepends=True):
        command += line
        if not command.strip() or command.startswith("#"):
            command = ""
        elif not line.endswith("\\\n") and _is_complete(command):
            yield command.strip()
            command = ""
    assert not command, f"{block.place}: this never ends: {command}"


def _is_complete(command):
    checked = subprocess.run(["bash", "-n"], input=command, text=True, capture_output=True)
    return not (checked.returncode or checked.stderr)


def as_ebbtide_command(command):
    """Its variables, and its words as bash expands them. None if it is anything more than that."""
    command = command.removesuffix("&").strip()
    found = _EBBTIDE.match(command)
    if not found or re.search(r"[|<>;&]|\$\(", _QUOTED.sub("", command)):
        return None
    script = "printf '%s\\0'" + command[found.end() :]
    words = subprocess.check_output(["bash", "-c", script], text=True).split("\0")[:-1]
    return dict(pair.split("=", 1) for pair in found["variables"].split()), words
