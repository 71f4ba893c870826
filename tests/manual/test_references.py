"""What the manual names exists: pages, headings, flags, files, limits and tests."""

import functools
import re

import pytest

from tests.manual.pages import PAGES, ROOT, name_of, prose_of

# Flags of other programs, and those that stand for any flag.
_NOT_OURS = {"--flag", "--help", "--version"}


@functools.cache
def source_of(*patterns):
    paths = (path for pattern in patterns for path in ROOT.glob(pattern))
    return "\n".join(path.read_text() for path in paths if path.is_file())


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.parametrize("index", [ROOT / "README.md", ROOT / "docs" / "README.md"], ids=name_of)
def test_every_page_is_listed(index):
    """The README leaves the internals to the manual's index."""
    links = re.findall(r"\]\(([\w./-]+\.md)[)#]", index.read_text())
    listed = {(index.parent / link).resolve() for link in links}
    pages = {page.resolve() for page in PAGES if page.name != "README.md"}
    if index.parent == ROOT:
        pages = {page for page in pages if page.parent.name != "internals"}
    assert pages <= listed


def test_every_flag_in_the_text_is_in_the_code():
    code = source_of("src/**/*.py", "benchmarks/**/*.py", "scripts/*", "fuzz/*.py")
    known = set(re.findall(r"[\w-]+", code.replace("_", "-")))
    for page in PAGES:
        for flag in set(re.findall(r"(?<![\w!-])--[a-z][a-z0-9-]*", prose_of(page))) - _NOT_OURS:
            assert {flag, flag[2:], flag.removeprefix("--no-")} & known, (name_of(page), flag)


def test_every_source_file_in_the_text_exists():
    folders = ("src", "csrc", "tests", "benchmarks", "scripts", "fuzz")
    paths = "".join(f"{path}\n" for folder in folders for path in (ROOT / folder).rglob("*.*"))
    for page in PAGES:
        for name in re.findall(r"`([\w/]+\.(?:py|cpp|h|sh))\b", prose_of(page)):
            assert f"/{name}\n" in paths, (name_of(page), name)


def test_the_stated_limits_are_the_codes():
    """Several modules may have a constant of one name."""
    values = {}
    for name, text in re.findall(
        r"^(MAX_\w+) = ([\d_.*< ]+)(?:#|$)", source_of("src/**/*.py"), re.M
    ):
        value = eval(text)  # only digits and operators
        values.setdefault(name, []).append(value)
    page = (ROOT / "docs" / "limits.md").read_text()
    stated = re.findall(r"([\d,]+) (?:([KMG])iB )?<!-- (\w+) -->", page)
    assert len(stated) == page.count("<!-- MAX")
    for number, prefix, name in stated:
        assert int(number.replace(",", "")) * 1024 ** " KMG".index(prefix) in values[name], name


def test_every_known_fault_has_its_tests():
    tests = source_of("tests/**/test_*.py", "csrc/tests/*.cpp")
    defined = set(re.findall(r"(?:def|void) (test_\w+)\(", tests))
    table = (ROOT / "tests" / "known_faults.md").read_text().partition("---|\n")[2]
    for row in table.splitlines():
        named = set(re.findall(r"`(test_\w+)`", row))
        assert named
        assert named <= defined, row
