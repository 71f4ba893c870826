"""Every example in the manual runs, or says why it cannot. CONTRIBUTING.md has the rules."""

import contextlib
import re

import pytest

from ebbtide.cli.commands import run_command
from tests.manual.pages import PAGES, ROOT, Block, blocks_of, name_of, prose_of
from tests.manual.reader import Reader, Servers


@pytest.fixture(scope="module")
def servers(stand_ins):
    with contextlib.closing(Servers()) as servers:
        yield servers


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks_of(page))], ids=name_of)
def test_the_examples_of_a_page_run_in_order(page, servers):
    with contextlib.closing(Reader(servers)) as reader:
        for block in blocks_of(page):
            try:
                reader.follow(block)
            except Exception as error:
                error.add_note(f"in the example at {block.place}")
                raise


def test_no_example_escapes_by_being_indented_instead_of_fenced():
    for page in PAGES:
        assert not re.search(r"\n\n {4,}(ebbtide|python|curl|from|import) ", prose_of(page)), page


@pytest.mark.parametrize(
    ("mark", "language", "text"),
    [
        ("", "sh", "ebbtide plan my-model --max-model-length 5"),
        ("", "sh", "ebbtide serve my-model --max-model-len 1M"),
        ("", "sh", "curl localhost:8000/v2/nothing"),
        ("not run: slow", "sh", "ebbtide bench serve --num-promts 5"),
        ("", "python", "from ebbtide import NoSuchEngine"),
        ("", "yaml", "modle: my-model"),
        ("output", "text", "what nothing printed"),
        ("", "sh", "make --version"),
        ("", "", "ebbtide serve"),
    ],
)
def test_a_wrong_example_would_be_noticed(servers, mark, language, text):
    with pytest.raises((AssertionError, ImportError, ValueError)):
        Reader(servers).follow(Block("here", mark, language, text + "\n"))


def planned_cells(words, capsys):
    assert run_command(["plan", *words]) == 0
    plan = capsys.readouterr().out
    patterns = (
        r"Weights.*? ([\d,.]+ [GM]iB)",
        r"KV cache size: (\S+)",
        r"concurrency for (\S+)",
        r"per request: ([\d.]+)x",
    )
    return [" and ".join(dict.fromkeys(re.findall(pattern, plan))) for pattern in patterns]


def test_the_tables_of_plans_are_what_plan_prints(stand_ins, capsys):
    page = (ROOT / "docs" / "sizing.md").read_text()
    tables = re.findall(r"<!-- plans: (.*) -->\n.*\n.*\n((?:\|.*\n)+)", page)
    assert len(tables) == page.count("|\n|---")
    stated, planned = [], []
    for shared_words, rows in tables:
        for row in rows.splitlines():
            flags = row.split("`")[1]
            cells = planned_cells(f"{shared_words} {flags}".split(), capsys)
            stated.append(row)
            planned.append(f"| `{flags}` | {' | '.join(cells)} |")
    assert stated == planned, "\n".join(planned)
